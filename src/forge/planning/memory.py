"""What one rank of each role holds at its peak, by part."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from forge.config.keys import given
from forge.config.schema import LoraConfig, TrainingConfig
from forge.models.layer_sizes import count_experts
from forge.planning.activations import Activations
from forge.planning.mesh import ParallelDims
from forge.planning.shape import Count, Shape
from forge.planning.workload import fullest_passes

GIB = 1 << 30
WIDTHS = {"float32": 4, "bfloat16": 2}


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
    tree_kernel: bool = False
    """Whether attention reads a shared prompt's keys in place, as on a Hopper GPU whose host can compile."""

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
    trained = shape.trained(lora)
    state = {
        "frozen weights": mesh.stored(shape.parameters if lora.rank else Count(shape.frozen)) * width,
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
    at_head = {"activations": saved + kept.around_the_head(), "logits": _logits(config, kept, recomputed)}
    moments: list[dict[str, float]] = [early | at_head | {"gradients in transit": head}]
    moments += [reducing(Count(0 if lora.rank else shape.outside - shape.frozen), freed=held["compute copies"])]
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


def _logits(config: TrainingConfig, kept: Activations, recomputed: int) -> float:
    online = config.online
    chunk = kept.logits(20 if online and (online.loss.entropy_bonus or online.loss.is_custom) else 12)
    if recomputed or not kept.kept_logits():
        return chunk
    truncates = online and (online.policy.sampling_params.top_k or online.policy.sampling_params.top_p < 1)
    return kept.kept_logits() + chunk * bool(truncates)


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
    return shape.trained(trainer.lora).total * (4 + 2 * WIDTHS[trainer.optimizer.moments_dtype])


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
    settings = (lora, compute.width, compute.on_gpu, fused, config.trainer.compile, compute.tree_kernel)
    return [Activations(shape, work, *settings) for work in fullest_passes(config, mesh, groups)]


def _copies(config: TrainingConfig, shape: Shape, mesh: ParallelDims) -> float:
    """How many parameters FSDP2 holds gathered at once."""
    trainer = config.trainer
    whole = shape.parameters
    if mesh.ranks == 1 and not trainer.offload.state:  # Frozen weights are used where they are.
        return shape.trained(trainer.lora).total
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
