"""Adds up what the roles of a placed run need of each device, and says the same in words."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from forge.cluster.hosts import Gpu, Host
from forge.config.model import ModelSpec, find_model
from forge.config.schema import Config, TrainingConfig
from forge.planning.advice import Changes, describe
from forge.planning.memory import GIB, Compute, Memory, reference_memory, trainer_memory
from forge.planning.mesh import ParallelDims
from forge.planning.placement import Assignment, Placement
from forge.planning.reward_models import reward_model_memory
from forge.planning.serving import MERGED, CacheNeeds, Sync, cache_needs, plan_sync, policy_memory
from forge.planning.shape import Shape, read_shape
from forge.rewards.reward_model import model_rewards
from forge.weights.manifest import LIVE_SNAPSHOTS

# Assumed, not measured: a CUDA context with its kernels, NCCL's buffers, and what torch's allocator holds unused.
_CONTEXT = 0.75 * GIB
_COLLECTIVES = 1.5 * GIB
_UNUSED_SHARE = 0.1
_HOPPER = re.compile(r"\bG?H\d", re.IGNORECASE)  # H100, H200, H800, H20 and GH200.


@dataclass(frozen=True)
class Role:
    memory: Memory
    """The memory of one rank."""
    mesh: ParallelDims
    on_gpu: bool
    self_sizing: bool = False
    """Whether the role sizes its cache to a share of the GPU, within which its overheads fall."""

    @property
    def unused(self) -> float:
        """What torch's allocator holds between the tensors that come and go."""
        return _UNUSED_SHARE * (self.memory.peak - self.memory.certain - self.memory.parts.get("KV cache", 0))

    @property
    def overhead(self) -> float:
        """What a rank takes of its GPU beside its tensors."""
        if not self.on_gpu or self.self_sizing:
            return 0
        return _CONTEXT + _COLLECTIVES * (self.mesh.ranks > 1) + self.unused

    @property
    def total(self) -> float:
        return self.memory.peak + self.overhead


@dataclass(frozen=True)
class Device:
    """Stands for all those with the same memory and tenants."""

    name: str
    capacity: int
    """0 where it is not known."""
    tenants: Mapping[str, int]
    """How many ranks of each role it holds."""
    snapshots: int = 0
    """Bytes of the weights on their way to the policy."""
    is_gpu: bool = True


@dataclass(frozen=True)
class Estimate:
    roles: Mapping[str, Role]
    devices: Sequence[Device]
    sync: Sync | None

    def need(self, device: Device) -> float:
        return device.snapshots + sum(self.roles[role].total * ranks for role, ranks in device.tenants.items())

    def over(self, device: Device) -> float:
        return max(0, self.need(device) - device.capacity) if device.capacity else 0

    @property
    def excess(self) -> float:
        """Bytes that do not fit, on each role's worst device."""
        worst = (max(self.over(d) for d in self.devices if role in d.tenants) for role in self.roles)
        return sum(worst) + sum(role.memory.lacking for role in self.roles.values())

    @property
    def surely_fails(self) -> bool:
        """Whether weights and the optimizer's state alone overflow a device, which no estimate goes into."""
        return any(
            0 < device.capacity < sum(self.roles[role].memory.certain * n for role, n in device.tenants.items())
            for device in self.devices
        )

    def problems(self) -> list[str]:
        found = [self.account(device) for device in self.devices if self.over(device)]
        for name, role in self.roles.items():
            if role.memory.lacking and not any(self.over(d) for d in self.devices if name in d.tenants):
                found.append(f"{name} lacks {size(role.memory.lacking)} for the least KV cache with which it starts")
        return found

    def _load(self, device: Device) -> str:
        *others, last = (role if ranks == 1 else f"{ranks} ranks of {role}" for role, ranks in device.tenants.items())
        who = f"{', '.join(others)} and {last}" if others else last
        has = f", which has {size(device.capacity)}{' free' * device.is_gpu}" if device.capacity else ""
        return f"{who} need{'s' * (sum(device.tenants.values()) == 1)} {size(self.need(device))} of {device.name}{has}"

    def account(self, device: Device) -> str:
        """What it must hold, with a line for one rank of each tenant, and the largest parts first."""
        texts = [self._load(device)]
        for name in device.tenants:
            parts = {**self.roles[name].memory.parts, "overhead": self.roles[name].overhead}
            ordered = sorted((part for part in parts if parts[part]), key=lambda part: -parts[part])
            texts.append(f"{name}: " + ", ".join(f"{part} {size(parts[part])}" for part in ordered))
        return "\n  ".join(texts + [f"snapshots for the policy: {size(device.snapshots)}"] * bool(device.snapshots))


def remedies(advice: Sequence[Changes], promise: str = "makes it fit") -> str:
    if not advice:
        return "No change of the layout or the memory options that was tried is enough; use more or larger GPUs."
    return "\n".join([f"Each line {promise}:", *(f"  {describe(changes)}" for changes in advice)])


def size(nbytes: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes / 1024:.1f} KiB"


@cache
def _shape_of(name: str, like: ModelSpec) -> Shape:
    return read_shape(replace(like, folder=find_model(name, with_weights=False)))


class Footprint:
    """Estimates one placement under any settings of speed and memory."""

    def __init__(self, config: TrainingConfig, shape: Shape, assignment: Assignment, max_tokens: int) -> None:
        """`max_tokens` is the longest sequence that the policy may get, which evaluation can make longer."""
        self._shape, self._assignment, self._max_tokens = shape, assignment, max_tokens
        self._frozen = {
            role: _shape_of(one.model, shape.model) if one.model else shape
            for role, one in config.frozen_models().items()
        }
        self._ranks = {role: config.roles()[role].ranks for role in ("trainer", *self._frozen)}
        self._reward_models = None
        if specs := model_rewards(config):
            compute = self._compute("reward_model")
            self._reward_models = Role(
                reward_model_memory(specs, compute, max_tokens, config.trust_remote_code),
                ParallelDims(1),
                compute.on_gpu,
            )
        self._sync = None
        if config.online and isinstance(assignment, Placement):
            self._sync = plan_sync(config.online, shape, self._compute("policy"), assignment.engine, assignment.channel)
        self._devices = self._kinds_of_device(config)

    def cache_needs(self, config: Config) -> CacheNeeds:
        assert isinstance(self._assignment, Placement)
        capacity = min(device.capacity for device in self._devices if "policy" in device.tenants)
        settings = (self._compute("policy"), self._assignment.engine, capacity, self._max_tokens)
        return cache_needs(config, self._shape, *settings)

    def estimate(self, config: TrainingConfig, cache_bytes: float = 0) -> Estimate:
        """`cache_bytes` are those of the KV cache of one rank of the policy."""

        def sharded(name: str, memory: Memory) -> Role:
            return Role(
                memory, ParallelDims.of(config.trainer.parallelism, self._ranks[name]), self._compute(name).on_gpu
            )

        shape, merges = self._shape, bool(self._sync and self._sync.holds == MERGED)
        roles = {"trainer": sharded("trainer", trainer_memory(config, shape, self._compute("trainer"), merges))}
        if (online := config.online) and isinstance(self._assignment, Placement):
            engine, serving = self._assignment.engine, self._compute("policy")
            memory = policy_memory(online, shape, serving, engine, self.cache_needs(online), cache_bytes)
            fills = engine.name == "vllm" and not engine.gpu_sharers
            roles["policy"] = Role(memory, ParallelDims(engine.tensor_parallel), serving.on_gpu, fills)
        for role, own in self._frozen.items():
            roles[role] = sharded(role, reference_memory(config, own, self._compute(role), self._ranks[role]))
        if self._reward_models:
            roles["reward_model"] = self._reward_models
        return Estimate(roles, self._devices, self._sync)

    def _compute(self, name: str) -> Compute:
        own = self._assignment.roles[name]
        tree_kernel = all(
            one.host.compiles and _HOPPER.search(gpu.name) for one in own.all_allocations for gpu in one.gpus
        )
        return Compute(self._assignment.dtype, own.on_gpus, max(1, len(own.allocations[0][0].gpu_ids)), tree_kernel)

    def _kinds_of_device(self, config: TrainingConfig) -> list[Device]:
        """The first of each kind.

        Ranks take their allocation's GPUs in turn; those with none share their host's memory.
        """
        assignment, procs = self._assignment, {"trainer": config.actors.trainer.procs}
        if isinstance(assignment, Placement):
            procs["policy"] = assignment.engine.tensor_parallel
        procs |= {role: config.roles()[role].procs for role in self._frozen}
        procs |= {"reward_model": 1} if self._reward_models else {}
        tenants: dict[tuple[Host, Gpu | None], Counter[str]] = defaultdict(Counter)
        for name, count in procs.items():
            for allocation in assignment.roles[name].all_allocations:
                gpus = allocation.gpus
                for rank in range(count):
                    tenants[allocation.host, gpus[rank % len(gpus)] if gpus else None][name] += 1
        on_gpu = isinstance(assignment, Placement) and assignment.channel.on_gpu
        snapshots = LIVE_SNAPSHOTS * self._sync.bytes if self._sync else 0
        kinds: dict[object, Device] = {}
        for (host, gpu), own in tenants.items():
            name = f"GPU {gpu.id} on {host.name}" if gpu else f"the memory of {host.name}"
            capacity = gpu.available if gpu else host.memory
            held = snapshots * own["trainer"] // self._ranks["trainer"] if on_gpu or not gpu else 0
            kinds.setdefault((capacity, *own.items()), Device(name, capacity, dict(own), held, bool(gpu)))
        return list(kinds.values())
