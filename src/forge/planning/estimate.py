"""What a run needs of each device, and the same in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forge.planning.advice import Changes, describe
from forge.planning.memory import GIB, Memory
from forge.planning.mesh import Mesh
from forge.planning.serving import Sync

# Assumed, not measured: a CUDA context with its kernels, NCCL's buffers, and what torch's allocator holds unused.
_CONTEXT = 0.75 * GIB
_COLLECTIVES = 1.5 * GIB
_UNUSED_SHARE = 0.1


@dataclass(frozen=True)
class Role:
    memory: Memory
    """Of one rank."""
    mesh: Mesh
    on_gpu: bool
    self_sizing: bool = False
    """It sizes its cache to a share of the GPU, within which its overheads fall."""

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
                found.append(f"{name} lacks {size(role.memory.lacking)} for the KV cache of its longest sequence")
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
