"""What one rank of each role holds at its peak, by part."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from forge.config.schema import Config, LoraConfig
from forge.config.sft import SftConfig
from forge.planning.activations import Activations
from forge.planning.families import count_experts
from forge.planning.mesh import Mesh
from forge.planning.shape import Count, Shape
from forge.planning.workload import fullest_pass

GIB = 1 << 30
WIDTHS = {"float32": 4, "bfloat16": 2}
# The fused dispatcher sizes its buffer with this much to spare.
_BOX_HEADROOM = 1.25


@dataclass(frozen=True)
class Memory:
    parts: Mapping[str, float]
    """Bytes of tensors on the rank's device."""
    certain: float
    """As many of them as it holds whatever the data."""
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


def trainer_memory(config: Config | SftConfig, shape: Shape, compute: Compute, merges: bool = False) -> Memory:
    """At the fullest of a backward pass's moments: at the head, in a block, and as it ends.

    A trainer that `merges` its adapters into the weights for a sync may hold more then.
    """
    trainer, width = config.trainer, compute.width
    mesh = Mesh.of(trainer.parallelism, config.actors.trainer.ranks, count_experts(shape.settings))
    kept = _activations(config, shape, mesh, compute, trainer.lora)
    work, lora = kept.work, trainer.lora
    trained = shape.adapters(lora) if lora.rank else shape.parameters
    state = {
        "frozen weights": mesh.stored(shape.parameters) * width if lora.rank else 0,
        "master weights": mesh.stored(trained) * 4,
        "gradients": mesh.stored(trained) * 4,
        "optimizer moments": mesh.stored(trained) * 2 * WIDTHS[trainer.optimizer.moments_dtype],
    }
    inputs = shape.layers * kept.stream
    offloaded = dict(state) if trainer.offload.state and compute.on_gpu else {}
    held = {name: 0 if offloaded else size for name, size in state.items()}
    if trainer.offload.activations and compute.on_gpu:
        offloaded, inputs = offloaded | {"activations": inputs}, 0
    certain = sum(held.values())

    sharded = mesh.ranks > 1 or width < 4 or trainer.offload.state
    held["compute copies"] = _copies(config, shape, mesh) * width if sharded else 0
    held["dispatch buffers"] = _dispatch_buffers(config, kept, mesh, compute)
    if deferred := sharded and trainer.defer_fsdp_grad_sync and work.accumulates:
        held["gradients"] = mesh.gathered(trained) * 4
    early = held if work.accumulates else held | {"gradients": 0}

    def reducing(count: Count, freed: float) -> dict[str, float]:
        """Gradients are copied to float32, and then reduced into a shard. FSDP2 first frees their weights' copies."""
        whole, shard = mesh.gathered(count), mesh.stored(count) * work.accumulates
        transit = max(whole * (width + 4), (whole + shard) * 4) if sharded else whole * width
        freed *= mesh.ranks > 1 or trainer.offload.state
        return held | {"compute copies": max(0, held["compute copies"] - freed), "gradients in transit": transit}

    head = 0 if lora.rank else shape.vocabulary * shape.hidden * width
    recomputes = trainer.activation_checkpointing
    saved = inputs if recomputes else sum(kept.saved(block) * count for block, count in shape.blocks.items())
    entropy = isinstance(config, Config) and (config.loss.entropy_bonus or config.loss.is_users)
    at_head = {"activations": saved + kept.around_the_head(), "logits": kept.logits(20 if entropy else 12)}
    moments = [early | at_head | {"gradients in transit": head}]
    moments += [reducing(Count(0 if lora.rank else shape.outside), freed=held["compute copies"])]
    for block in shape.blocks:
        own = block.adapters(lora) if lora.rank else block.parameters
        # The buffer of one reduction is freed only when the next begins.
        waiting = head + mesh.gathered(own) * 4 * (sharded and recomputes and not deferred)
        alive = saved + kept.saved(block) * recomputes
        reduced = reducing(own, freed=mesh.gathered(block.parameters) * width)
        moments += [
            early | {"activations": alive + kept.passing(block), "gradients in transit": waiting},
            early | {"activations": alive, "gradients in transit": waiting + mesh.gathered(own) * width},
            reduced
            | {"activations": saved * recomputes, "gradients in transit": head + reduced["gradients in transit"]},
        ]
    if merges and not trainer.offload.state:
        moments.append(held | {"gradients": 0, "merged weights": mesh.stored(shape.parameters) * width})
    return _memory(max(moments, key=lambda parts: sum(parts.values())), certain, offloaded)


def reference_memory(config: Config, shape: Shape, compute: Compute) -> Memory:
    mesh = Mesh.of(config.trainer.parallelism, config.services.ref_model.ranks, count_experts(shape.settings))
    kept = _activations(config, shape, mesh, compute, LoraConfig(), groups=1)
    weights = mesh.stored(shape.parameters) * compute.width
    in_blocks, at_head = max(map(kept.unsaved, shape.blocks), default=0), kept.logits(12)
    parts = {
        "weights": weights,
        "compute copies": _copies(config, shape, mesh) * compute.width if mesh.ranks > 1 else 0,
        "dispatch buffers": _dispatch_buffers(config, kept, mesh, compute),
        **({"activations": in_blocks} if in_blocks > at_head else {"activations": kept.stream, "logits": at_head}),
    }
    return _memory(parts, weights)


def checkpoint_bytes(config: Config | SftConfig, shape: Shape) -> int:
    trainer = config.trainer
    trained = shape.adapters(trainer.lora) if trainer.lora.rank else shape.parameters
    return trained.total * (4 + 2 * WIDTHS[trainer.optimizer.moments_dtype])


def _memory(parts: Mapping[str, float], certain: float, offloaded: Mapping[str, float] | None = None) -> Memory:
    on_device, on_host = ({name: size for name, size in held.items() if size} for held in (parts, offloaded or {}))
    return Memory(on_device, certain, on_host)


def _activations(
    config: Config | SftConfig, shape: Shape, mesh: Mesh, compute: Compute, lora: LoraConfig, groups: int | None = None
) -> Activations:
    fused = compute.on_gpu and compute.width == 2 and config.trainer.backend.experts != "torch"
    work = fullest_pass(config, mesh, groups)
    return Activations(shape, work, lora, compute.width, compute.on_gpu, fused, config.trainer.compile)


def _copies(config: Config | SftConfig, shape: Shape, mesh: Mesh) -> float:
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


def _dispatch_buffers(config: Config | SftConfig, kept: Activations, mesh: Mesh, compute: Compute) -> float:
    """The fused dispatcher has a slot for each token of each peer. DeepEP's buffers are taken to be as large."""
    if mesh.ep == 1 or not compute.on_gpu or config.trainer.backend.dispatcher == "torch":
        return 0
    hosts = math.ceil(mesh.ep / compute.gpus_per_host)
    return _BOX_HEADROOM * min(mesh.ep, compute.gpus_per_host) * min(hosts, kept.shape.top_k) * kept.stream
