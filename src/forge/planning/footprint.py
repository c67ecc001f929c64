"""Adds up what the roles of a placed run hold on each device."""

from collections import Counter, defaultdict
from functools import cache

from forge.config.model import find_model
from forge.config.schema import Config, TrainingConfig
from forge.controller.devices import Gpu
from forge.controller.hosts import Host
from forge.planning.estimate import Device, Estimate, Role
from forge.planning.memory import Compute, Memory, reference_memory, trainer_memory
from forge.planning.mesh import Mesh
from forge.planning.placement import Placement, Seating
from forge.planning.serving import MERGED, CacheNeeds, cache_needs, plan_sync, policy_memory
from forge.planning.shape import Shape, read_shape
from forge.weights.channel import LIVE_SNAPSHOTS


@cache
def _shape_of(name: str) -> Shape:
    return read_shape(find_model(name, with_weights=False))


class Footprint:
    """Estimates one placement under any settings of speed and memory."""

    def __init__(self, config: TrainingConfig, shape: Shape, seating: Seating, max_tokens: int) -> None:
        """`max_tokens` is the longest sequence that the policy may get, which evaluation can make longer."""
        self._shape, self._seating, self._max_tokens = shape, seating, max_tokens
        self._frozen = {
            role: _shape_of(one.model) if one.model else shape for role, one in config.frozen_models().items()
        }
        self._ranks = {role: config.roles()[role].ranks for role in ("trainer", *self._frozen)}
        self._sync = None
        if config.online and isinstance(seating, Placement):
            self._sync = plan_sync(config.online, shape, self._compute("policy"), seating.engine, seating.channel)
        self._devices = self._kinds_of_device(config)

    def cache_needs(self, config: Config) -> CacheNeeds:
        assert isinstance(self._seating, Placement)
        capacity = min(device.capacity for device in self._devices if "policy" in device.tenants)
        settings = (self._compute("policy"), self._seating.engine, capacity, self._max_tokens)
        return cache_needs(config, self._shape, *settings)

    def estimate(self, config: TrainingConfig, cache_bytes: float = 0) -> Estimate:
        """`cache_bytes` are those of the KV cache of one rank of the policy."""

        def sharded(name: str, memory: Memory) -> Role:
            return Role(memory, Mesh.of(config.trainer.parallelism, self._ranks[name]), self._compute(name).on_gpu)

        shape, merges = self._shape, bool(self._sync and self._sync.holds == MERGED)
        roles = {"trainer": sharded("trainer", trainer_memory(config, shape, self._compute("trainer"), merges))}
        if (online := config.online) and isinstance(self._seating, Placement):
            engine, serving = self._seating.engine, self._compute("policy")
            memory = policy_memory(online, shape, serving, engine, self.cache_needs(online), cache_bytes)
            fills = engine.name == "vllm" and not engine.gpu_sharers
            roles["policy"] = Role(memory, Mesh(engine.tensor_parallel), serving.on_gpu, fills)
        for role, own in self._frozen.items():
            roles[role] = sharded(role, reference_memory(config, own, self._compute(role), self._ranks[role]))
        return Estimate(roles, self._devices, self._sync)

    def _compute(self, name: str) -> Compute:
        own = self._seating.roles[name]
        return Compute(self._seating.dtype, own.on_gpus, max(1, len(own.seats[0][0].gpu_ids)))

    def _kinds_of_device(self, config: TrainingConfig) -> list[Device]:
        """The first of each kind. Ranks take their seat's GPUs in turn; those with none share their host's memory."""
        seating, procs = self._seating, {"trainer": config.actors.trainer.procs}
        if isinstance(seating, Placement):
            procs["policy"] = seating.engine.tensor_parallel
        procs |= {role: config.roles()[role].procs for role in self._frozen}
        tenants: dict[tuple[Host, Gpu | None], Counter[str]] = defaultdict(Counter)
        for name, count in procs.items():
            for seat in seating.roles[name].all_seats:
                gpus = seat.gpus
                for rank in range(count):
                    tenants[seat.host, gpus[rank % len(gpus)] if gpus else None][name] += 1
        on_gpu = isinstance(seating, Placement) and seating.channel.on_gpu
        snapshots = LIVE_SNAPSHOTS * self._sync.bytes if self._sync else 0
        kinds: dict[object, Device] = {}
        for (host, gpu), own in tenants.items():
            name = f"GPU {gpu.id} on {host.name}" if gpu else f"the memory of {host.name}"
            capacity = gpu.available if gpu else host.memory
            held = snapshots * own["trainer"] // self._ranks["trainer"] if on_gpu or not gpu else 0
            kinds.setdefault((capacity, *own.items()), Device(name, capacity, dict(own), held, bool(gpu)))
        return list(kinds.values())
