"""The activations of one pass, block by block. Each term is a tensor that autograd saves, or that a layer makes."""

from dataclasses import dataclass

from forge.config.schema import LoraConfig
from forge.models.layer_sizes import AttentionSizes, RecurrenceSizes
from forge.planning.shape import Block, Shape
from forge.planning.workload import Workload

# As `forge.models.causal_lm.CHUNK_LOGITS`, which cannot be imported without torch.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
TREE_WIDTH = 128  # As `forge.models.attention_kernels.TREE_WIDTH`.
# How many float32 tensors as wide as its output a scan makes while it is differentiated. With `fla` it makes fewer.
_SCAN_TENSORS = 20
_QUERIES_AT_ONCE, _TILE_SCORES = 256, 1 << 27


@dataclass(frozen=True)
class Activations:
    shape: Shape
    work: Workload
    lora: LoraConfig
    width: int
    """Bytes of a number in the compute dtype."""
    on_gpu: bool
    fused_experts: bool
    compiled: bool = False
    tree_kernel: bool = False

    @property
    def stream(self) -> int:
        """One block's input. With hyper-connections it is several copies of the hidden state."""
        return self.work.tokens * self.shape.hidden * self.shape.settings.get("hc_mult", 1) * self.width

    def saved(self, block: Block) -> float:
        each = self._norms(block) + self._feed_forward(block) + self._experts(block) + self._inputs(block)
        each += self._recurrence(block.recurrence) if block.recurrence else 0
        return self.work.tokens * each + self._attention(block) + self._hyper_connections()

    def passing(self, block: Block) -> float:
        """What a block's backward pass makes and frees beside that: gradients of its widest tensors."""
        dense = (2 + self._recomputes_inputs(block)) * self._inner(block)
        row = self.shape.hidden + (self.shape.hidden if self.lora.experts else self._expert_inner(block))
        routed = self.shape.top_k * row if block.expert_matrices else 0
        return max(self.work.tokens * self.width * max(dense, routed), self._recomputed(block)) + 2 * self.stream

    def unsaved(self, block: Block) -> float:
        """The most that a block holds at once in a pass without gradients."""
        routed = self.shape.top_k * (2 * self.shape.hidden + 3 * self._expert_inner(block))
        widest = max(3 * self._inner(block), routed if block.expert_matrices else 0)
        mixing = self._attention(block) + self._recomputed(block, differentiated=False)
        return max(self.work.tokens * self.width * widest, mixing) + 4 * self.stream

    def around_the_head(self) -> float:
        """The last norm's tensors, the states that predict the targets, and per-layer embeddings with their norm's."""
        hidden = self.shape.hidden
        per_layer = self.shape.layers * (self.shape.settings.get("hidden_size_per_layer_input") or 0)
        each = hidden * self._norm_bytes + per_layer * (self._norm_bytes + self.width)
        return self.work.tokens * each + self.work.targets * hidden * self.width

    def logits(self, bytes_each: int) -> int:
        """A chunk's bytes. Compiled code makes at most one such tensor in float32, and two in the compute dtype."""
        chunk = min(CHUNK_LOGITS["cuda" if self.on_gpu else "cpu"], self.work.targets * self.shape.vocabulary)
        return chunk * (4 + 2 * self.width if self.compiled else bytes_each)

    def kept_logits(self) -> int:
        """The bytes of all targets' logits, which the log-prob kernel keeps in a pass that recomputes no block."""
        by_kernel = self.compiled and self.on_gpu and not self.shape.settings.get("final_logit_softcapping")
        return self.work.targets * self.shape.vocabulary * self.width if by_kernel else 0

    @property
    def _norm_bytes(self) -> int:
        """A norm keeps its input in float32, and its output too if its weight is trained. Compiled, just its input."""
        return self.width if self.compiled else 4 + (0 if self.lora.rank else self.width)

    def _norms(self, block: Block) -> int:
        normed = 0
        for name, size in block.sizes:
            if "norm" in name and name.endswith(".weight"):
                heads, layer = 1, block.attention
                if layer and size == (layer.key_width,) and name.endswith((".q_norm.weight", ".k_norm.weight")):
                    heads = layer.heads if "q_norm" in name else layer.key_heads
                normed += size[0] * heads
        return normed * self._norm_bytes

    def _attention(self, block: Block) -> float:
        """Queries, keys, values and outputs; no kernel keeps scores. Compressed attention keeps all ranks' inputs."""
        if not (layer := block.attention):
            return 0
        if layer.compression:
            return self.work.tokens * self.work.cp * self.shape.hidden * self.width
        # Values are padded to the width of the keys, and the output is then cut and copied.
        copied = layer.value_width if layer.value_width < layer.key_width else 0
        # Qwen3.5's queries come with a gate, which is kept after its sigmoid, as is the gated output.
        gate = block.linears.get("self_attn.q_proj", (0,))[0] == 2 * layer.heads * layer.key_width
        queries = self.work.tokens * layer.heads * ((2 + 2 * gate) * layer.key_width + copied)
        gathers = self._is_flash(layer) and not (self.tree_kernel and layer.key_width <= TREE_WIDTH)
        keys = self.work.keys if gathers else self.work.tokens
        return (queries + keys * layer.key_heads * 2 * layer.key_width) * self.width

    def _is_flash(self, layer: AttentionSizes) -> bool:
        is_capped = self.shape.settings.get("attn_logit_softcapping")
        return self.on_gpu and self.width == 2 and not is_capped and layer.key_width <= 256

    def _tile(self, layer: AttentionSizes) -> float:
        """Without the flash kernel a few queries attend at a time, in float32. A CPU's own kernel makes no scores."""
        queries = min(self.work.longest, _QUERIES_AT_ONCE)
        keys = min(self.work.longest, queries + (layer.window or self.work.longest))
        scores = 3 * min(queries * keys * layer.heads, _TILE_SCORES) if self.on_gpu else 0
        copies = 2 * layer.key_width * (4 * queries * layer.heads + (4 + self.width) * keys * layer.key_heads)
        return copies + 4 * (queries * keys + scores)

    def _recomputed(self, block: Block, differentiated: bool = True) -> float:
        """What a scan or attention makes and does not keep, so that one layer's exists at a time."""
        if (recurrence := block.recurrence) and recurrence.state:
            return self.work.tokens * recurrence.outputs * 4 * _SCAN_TENSORS * (1 if differentiated else 0.75)
        if not (layer := block.attention):
            return 0
        if not layer.compression:
            return 0 if self._is_flash(layer) else self._tile(layer)
        # It takes a whole sequence, whatever `cp` is, through its cache in pieces.
        tokens, piece = self.work.longest, min(self.work.longest, _QUERIES_AT_ONCE)
        compressed = tokens / layer.compression
        keys = (layer.window or 0) + piece + compressed
        # The indexer's float32 scores exist three times: before and after their ReLU, and scaled.
        indexing = 3 * 4 * piece * layer.index_heads * compressed
        attending = keys * layer.heads * (4 * piece + 2 * layer.key_width) * self.width
        # Every piece keeps its queries, before their norm in float32, its outputs, and the mask and keys that it saw.
        seen = (keys - compressed / 2) * (1 + layer.key_width / piece) * self.width
        kept = layer.heads * layer.key_width * (4 + 2 * self.width) + seen
        return max(indexing, attending) + kept * (tokens if differentiated else piece)

    def _recurrence(self, layer: RecurrenceSizes) -> float:
        """A token's bytes around the scan: the convolution's tensors, and the gated norm's, most in float32."""
        return 2 * layer.channels * self.width + layer.outputs * (12 + self.width)

    def _hyper_connections(self) -> float:
        """Each of a block's two keeps the streams, two float32 copies of them, and each step of Sinkhorn's."""
        if not (streams := self.shape.settings.get("hc_mult")):
            return 0
        steps = 2 * self.shape.settings.get("hc_sinkhorn_iters", 0) * streams * (streams + 1)
        return 2 * (self.stream * (1 + 8 / self.width) + 4 * steps * self.work.tokens)

    def _feed_forward(self, block: Block) -> int:
        """The gate before and after its activation, and what it multiplies. Compiled code does the activation again."""
        return (1 if _is_ungated(block) else 2 if self.compiled else 3) * self._inner(block) * self.width

    def _inputs(self, block: Block) -> int:
        """The inputs that linear layers keep, only for a weight that is trained. Attention keeps its output anyway."""
        trained = block.adapted(self.lora) if self.lora.rank else block.linears
        # Layers of one parent and one input size read the same tensor, as q, k and v do.
        inputs = {(name.partition(".")[0], size[1]) for name, size in trained.items() if not name.endswith("o_proj")}
        inputs |= {("mlp", self.shape.hidden)} if block.expert_matrices and not self.lora.rank else set()
        kept = sum(size for parent, size in inputs if not (parent == "mlp" and self._recomputes_inputs(block)))
        return (kept + self.lora.rank * len(trained)) * self.width

    def _recomputes_inputs(self, block: Block) -> bool:
        """Whether the backward pass makes the feed-forward layer's inputs again. One with experts is not compiled."""
        return self.compiled and not block.expert_matrices

    def _experts(self, block: Block) -> float:
        """What the experts keep. With even routing a rank gets as many rows as it sends."""
        if not block.expert_matrices:
            return 0
        inner, hidden = self._expert_inner(block), self.shape.hidden
        settings = self.shape.settings
        # A clamped gate keeps its halves before and after the clamp. Only a plain SwiGLU has a fused kernel.
        fused = self.fused_experts and settings.get("hidden_activation", settings.get("hidden_act", "silu")) == "silu"
        row = inner * (6 if settings.get("swiglu_limit") else 2 if fused or _is_ungated(block) else 4)
        row += hidden * any(name.endswith("down_proj_bias") for name, _ in block.sizes)  # Its weight comes last.
        row += hidden + inner if not self.lora.rank or self.lora.experts else 0
        scores = 4 * block.expert_matrices[0][0]
        return self.shape.top_k * (row * self.width + 16) + scores

    def _inner(self, block: Block) -> int:
        """The width of the dense feed-forward layer, or of the shared experts."""
        others = [size for name, size in block.linears.items() if "att" not in name and "mixer" not in name]
        gated = [size[1] for name, size in block.linears.items() if name.endswith("down_proj")]
        return sum(gated) or max(map(max, others), default=0)

    def _expert_inner(self, block: Block) -> int:
        return min((rows * columns for _, rows, columns in block.expert_matrices), default=0) // self.shape.hidden


def _is_ungated(block: Block) -> bool:
    """Whether its feed-forward layers have only an up and a down projection, as Nemotron's."""
    names = {part for name, _ in block.sizes for part in name.split(".")}
    return "up_proj" in names and "gate_proj" not in names
