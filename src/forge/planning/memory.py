"""What one rank of each role holds at its peak, by part. Each term of `Activations` is a tensor that autograd saves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from forge.config.keys import given
from forge.config.schema import LoraConfig, TrainingConfig
from forge.planning.mesh import ParallelDims
from forge.planning.shape import Block, Count, Shape, count_experts
from forge.planning.workload import Workload, fullest_passes

# As `forge.models.causal_lm.CHUNK_LOGITS`, which cannot be imported without torch.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}

GIB = 1 << 30
WIDTHS = {"float32": 4, "bfloat16": 2}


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
        """A chunk's bytes. Compiled code makes at most one such tensor in float32, and two in the compute dtype."""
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
        """The inputs that linear layers keep, only for a weight that is trained. Attention keeps its output anyway."""
        trained = block.adapted(self.lora) if self.lora.rank else block.linears
        # Layers of one parent and one input size read the same tensor, as q, k and v do.
        inputs = {(name.partition(".")[0], size[1]) for name, size in trained.items() if not name.endswith("o_proj")}
        inputs |= {("mlp", self.shape.hidden)} if block.expert_matrices and not self.lora.rank else set()
        return (sum(size for _, size in inputs) + self.lora.rank * len(trained)) * self.width

    def _experts(self, block: Block) -> float:
        """What the experts keep. With even routing a rank gets as many rows as it sends."""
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


@dataclass(frozen=True)
class Memory:
    parts: Mapping[str, float]
    """Bytes of tensors on the rank's device."""
    certain: float
    """The bytes that the rank holds whatever the data."""
    offloaded: Mapping[str, float] = field(default_factory=dict)
    """Bytes that a rank on a GPU keeps in its host's memory."""
    lacking: float = 0
    """Bytes by which vLLM's cache is too small for the longest sequence."""
    cached_sequences: int | None = None
    """How many of the longest it holds."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Compute:
    """Where and how a role runs the model."""

    dtype: str
    on_gpu: bool
    gpus_per_host: int = 1

    @property
    def width(self) -> int:
        return WIDTHS[self.dtype]


def trainer_memory(config: TrainingConfig, shape: Shape, compute: Compute, merges: bool = False) -> Memory:
    """A trainer rank's memory at the fullest of a backward pass's moments: at the head, in a block, and as it ends.

    A trainer that `merges` its adapters into the weights for a sync may hold more then.
    """
    config = replace(config, trainer=config.trainer.resolved())
    mesh = ParallelDims.of(config.trainer.parallelism, config.actors.trainer.ranks, count_experts(shape.settings))
    passes = _activations(config, shape, mesh, compute, config.trainer.lora)
    buffers = _dispatch_buffers(config, passes[-1], mesh, compute)
    return max((_in_a_pass(config, kept, mesh, compute, buffers, merges) for kept in passes), key=lambda one: one.peak)


def _in_a_pass(
    config: TrainingConfig, kept: Activations, mesh: ParallelDims, compute: Compute, buffers: float, merges: bool
) -> Memory:
    trainer, width, shape, work, lora = config.trainer, compute.width, kept.shape, kept.work, config.trainer.lora
    trained = shape.adapters(lora) if lora.rank else shape.parameters
    state = {
        "frozen weights": mesh.stored(shape.parameters) * width if lora.rank else 0,
        "master weights": mesh.stored(trained) * 4,
        "gradients": mesh.stored(trained) * 4,
        "optimizer moments": mesh.stored(trained) * 2 * WIDTHS[trainer.optimizer.moments_dtype],
    }
    recomputed = trainer.recomputed_blocks(shape.layers, work.tokens)
    inputs = recomputed * kept.stream
    offloaded = dict(state) if trainer.offload.state and compute.on_gpu else {}
    held: dict[str, float] = {name: 0 if offloaded else size for name, size in state.items()}
    if trainer.offload.activations and compute.on_gpu:
        offloaded, inputs = offloaded | {"activations": inputs}, 0
    certain = sum(held.values())

    sharded = mesh.ranks > 1 or trainer.offload.state
    held["compute copies"] = _copies(config, shape, mesh) * width if sharded or width < 4 else 0
    held["dispatch buffers"] = buffers
    if deferred := sharded and trainer.defer_fsdp_grad_sync and work.accumulates:
        held["gradients"] = mesh.gathered(trained) * 4
    early = held if work.accumulates else held | {"gradients": 0}

    def reducing(count: Count, freed: float) -> dict[str, float]:
        """Gradients are copied to float32, and then reduced into a shard. FSDP2 first frees their weights' copies."""
        whole, shard = mesh.gathered(count), mesh.stored(count) * work.accumulates
        transit = max(whole * (width + 4), (whole + shard) * 4) if sharded else whole * width
        freed *= sharded
        return held | {"compute copies": max(0, held["compute copies"] - freed), "gradients in transit": transit}

    head = 0 if lora.rank else shape.vocabulary * shape.hidden * width
    whole = sum(kept.saved(block) * count for block, count in shape.blocks.items())
    saved = inputs + whole * (1 - recomputed / max(shape.layers, 1))
    entropy = config.online and (config.online.loss.entropy_bonus or config.online.loss.is_custom)
    at_head: dict[str, float] = {
        "activations": saved + kept.around_the_head(),
        "logits": kept.logits(20 if entropy else 12),
    }
    moments: list[dict[str, float]] = [early | at_head | {"gradients in transit": head}]
    moments += [reducing(Count(0 if lora.rank else shape.outside), freed=held["compute copies"])]
    for block in shape.blocks:
        own = block.adapters(lora) if lora.rank else block.parameters
        # The buffer of one reduction is freed only when the next begins.
        waiting = head + mesh.gathered(own) * 4 * bool(sharded and recomputed and not deferred)
        alive = max(saved, inputs + kept.saved(block))
        reduced = reducing(own, freed=mesh.gathered(block.parameters) * width)
        moments += [
            early | {"activations": alive + kept.passing(block), "gradients in transit": waiting},
            early | {"activations": alive, "gradients in transit": waiting + mesh.gathered(own) * width},
            reduced | {"activations": inputs, "gradients in transit": head + reduced["gradients in transit"]},
        ]
    if merges and not trainer.offload.state:
        moments.append(held | {"gradients": 0, "merged weights": mesh.stored(shape.parameters) * width})
    return _memory(max(moments, key=lambda parts: sum(parts.values())), certain, offloaded)


def reference_memory(config: TrainingConfig, shape: Shape, compute: Compute, ranks: int) -> Memory:
    config = replace(config, trainer=config.trainer.resolved())
    mesh = ParallelDims.of(config.trainer.parallelism, ranks, count_experts(shape.settings))
    kept = _activations(config, shape, mesh, compute, LoraConfig(), given(config.reference.groups_per_call, 1))[-1]
    weights = mesh.stored(shape.parameters) * compute.width
    in_blocks, at_head = max(map(kept.unsaved, shape.blocks), default=0), kept.logits(12)
    parts = {
        "weights": weights,
        "compute copies": _copies(config, shape, mesh) * compute.width if mesh.ranks > 1 else 0,
        "dispatch buffers": _dispatch_buffers(config, kept, mesh, compute),
        **({"activations": in_blocks} if in_blocks > at_head else {"activations": kept.stream, "logits": at_head}),
    }
    return _memory(parts, weights)


def checkpoint_bytes(config: TrainingConfig, shape: Shape) -> int:
    trainer = config.trainer.resolved()
    trained = shape.adapters(trainer.lora) if trainer.lora.rank else shape.parameters
    return trained.total * (4 + 2 * WIDTHS[trainer.optimizer.moments_dtype])


def _memory(parts: Mapping[str, float], certain: float, offloaded: Mapping[str, float] | None = None) -> Memory:
    on_device, on_host = ({name: size for name, size in held.items() if size} for held in (parts, offloaded or {}))
    return Memory(on_device, certain, on_host)


def _activations(
    config: TrainingConfig,
    shape: Shape,
    mesh: ParallelDims,
    compute: Compute,
    lora: LoraConfig,
    groups: int | None = None,
) -> list[Activations]:
    fused = compute.on_gpu and compute.width == 2 and config.trainer.backend.experts != "torch"
    settings = (lora, compute.width, compute.on_gpu, fused, config.trainer.compile)
    return [Activations(shape, work, *settings) for work in fullest_passes(config, mesh, groups)]


def _copies(config: TrainingConfig, shape: Shape, mesh: ParallelDims) -> float:
    """How many parameters FSDP2 holds gathered at once."""
    trainer = config.trainer
    whole = shape.parameters
    if mesh.ranks == 1 and not trainer.offload.state:  # Frozen weights are used where they are.
        return (shape.adapters(trainer.lora) if trainer.lora.rank else whole).total
    # One block is in use while the next arrives. Split experts arrive on their own, between the two.
    dense = 2 * max((block.parameters.dense for block in shape.blocks), default=0) + shape.outside
    experts = (2 if mesh.ep == 1 else 1) * max((block.parameters.experts for block in shape.blocks), default=0)
    frees_experts = trainer.reshard_experts_after_forward if mesh.ep > 1 else trainer.reshard_after_forward
    return mesh.gathered(
        Count(dense if trainer.reshard_after_forward else whole.dense, experts if frees_experts else whole.experts)
    )


def _dispatch_buffers(config: TrainingConfig, kept: Activations, mesh: ParallelDims, compute: Compute) -> float:
    """The fused dispatcher has a slot for each token of each peer. DeepEP's buffers are taken to be as large."""
    if mesh.ep == 1 or not compute.on_gpu or config.trainer.backend.dispatcher == "torch":
        return 0
    tokens = max(config.trainer.max_tokens_per_microbatch, math.ceil(config.batch_shape().longest / mesh.cp))
    return mesh.ep * tokens * kept.shape.hidden * compute.width
