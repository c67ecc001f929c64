"""The bytes that a forward pass keeps for its backward pass. Each term is a tensor that autograd saves."""

from dataclasses import dataclass

from forge.config.schema import LoraConfig
from forge.planning.shape import Block, Shape
from forge.planning.workload import Workload

# As `forge.training.causal_lm.CHUNK_LOGITS`, which cannot be imported without torch.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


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

    @property
    def stream(self) -> int:
        """One block's input."""
        return self.work.tokens * self.shape.hidden * self.width

    def saved(self, block: Block) -> float:
        each = self._norms(block) + self._feed_forward(block) + self._experts(block) + self._inputs(block)
        return self.work.tokens * each + self._attention()

    def passing(self, block: Block) -> float:
        """What a block's backward pass makes and frees beside that: gradients of its widest tensors."""
        dense = 2 * self._inner(block)
        row = self.shape.hidden + (self.shape.hidden if self.lora.experts else self._expert_inner(block))
        routed = self.shape.top_k * row if block.expert_matrices else 0
        return self.work.tokens * self.width * max(dense, routed) + 2 * self.stream

    def unsaved(self, block: Block) -> float:
        """The most that a block holds at once in a pass without gradients."""
        routed = self.shape.top_k * (2 * self.shape.hidden + 3 * self._expert_inner(block))
        widest = max(3 * self._inner(block), routed if block.expert_matrices else 0)
        return max(self.work.tokens * self.width * widest, self._attention()) + 4 * self.stream

    def around_the_head(self) -> float:
        """The last norm's tensors, and the states that predict the targets."""
        hidden = self.shape.hidden
        return self.work.tokens * hidden * self._norm_bytes + self.work.targets * hidden * self.width

    def logits(self, bytes_each: int) -> int:
        """Of one chunk. Compiled code makes at most one float32 tensor of that size, and two in the compute dtype."""
        chunk = min(CHUNK_LOGITS["cuda" if self.on_gpu else "cpu"], self.work.targets * self.shape.vocabulary)
        return chunk * (4 + 2 * self.width if self.compiled else bytes_each)

    @property
    def _norm_bytes(self) -> int:
        """A norm keeps its input in float32, and its output too if its weight is trained. Compiled, just its input."""
        return self.width if self.compiled else 4 + (0 if self.lora.rank else self.width)

    def _norms(self, block: Block) -> int:
        normed = 0
        for name, size in block.sizes:
            if "norm" in name and name.endswith(".weight"):
                of_a_head = size == (self.shape.key_width,) and name.endswith(("q_norm.weight", "k_norm.weight"))
                normed += size[0] * (
                    (self.shape.heads if "q_norm" in name else self.shape.key_heads) if of_a_head else 1
                )
        return normed * self._norm_bytes

    def _attention(self) -> float:
        shape, work = self.shape, self.work
        # The flash kernel pads values to the width of the keys, and its output is then cut and copied.
        copied = shape.value_width if shape.value_width < shape.key_width or not self._flash else 0
        queries = work.tokens * shape.heads * (2 * shape.key_width + copied)
        kept = (queries + work.keys * shape.key_heads * 2 * shape.key_width) * self.width
        if self._flash:
            return kept
        # Without it each sequence has a mask; and where torch has no fused kernel either, scores for each head.
        fused = not self.on_gpu and not self._own_softmax
        return kept + work.tokens * work.longest * (
            self.width if fused else shape.heads * (12 if self._own_softmax else 4)
        )

    @property
    def _own_softmax(self) -> bool:
        settings = self.shape.settings
        return bool(settings.get("attn_logit_softcapping")) or settings.get("model_type") == "gpt_oss"

    @property
    def _flash(self) -> bool:
        return self.on_gpu and self.width == 2 and not self._own_softmax and self.shape.key_width <= 256

    def _feed_forward(self, block: Block) -> int:
        """The gate before and after its activation, and what it multiplies. Compiled code does the activation again."""
        return (2 if self.compiled else 3) * self._inner(block) * self.width

    def _inputs(self, block: Block) -> int:
        """Of linear layers, which keep them only for a weight that is trained. Attention keeps its output anyway."""
        trained = block.adapted(self.lora) if self.lora.rank else block.linears
        # Layers of one parent and one input size read the same tensor, as q, k and v do.
        inputs = {(name.partition(".")[0], size[1]) for name, size in trained.items() if not name.endswith("o_proj")}
        inputs |= {("mlp", self.shape.hidden)} if block.expert_matrices and not self.lora.rank else set()
        return (sum(size for _, size in inputs) + self.lora.rank * len(trained)) * self.width

    def _experts(self, block: Block) -> float:
        """With even routing a rank gets as many rows as it sends."""
        if not block.expert_matrices:
            return 0
        inner, hidden = self._expert_inner(block), self.shape.hidden
        row = (2 if self.fused_experts else 4) * inner
        row += hidden + inner if not self.lora.rank or self.lora.experts else 0
        scores = 4 * block.expert_matrices[0][0]
        return self.shape.top_k * (row * self.width + 16) + scores

    def _inner(self, block: Block) -> int:
        """The width of the dense feed-forward layer, or of the shared experts."""
        others = [size for name, size in block.linears.items() if "att" not in name]
        gated = [size[1] for name, size in block.linears.items() if name.endswith("down_proj")]
        return sum(gated) or max(map(max, others), default=0)

    def _expert_inner(self, block: Block) -> int:
        return min((rows * columns for _, rows, columns in block.expert_matrices), default=0) // self.shape.hidden
