"""A host's cores, memory and GPUs, found without importing torch, and a replica's allocation of them."""

import ctypes
import math
import os
import runpy
import socket
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil

from forge.config.env import has_compiler
from forge.errors import InputError

LOOPBACK = "127.0.0.1"
OPTIONAL_PACKAGES = frozenset({"vllm", "torchstore", "pygtrie", "deep_ep", "triton"})


@dataclass(frozen=True)
class Gpu:
    id: str
    """The GPU's entry in CUDA_VISIBLE_DEVICES."""
    name: str
    memory: int
    cores: tuple[int, ...] = ()
    """The cores on its NUMA node, where the system says."""
    bus_id: str = ""
    free: int | None = field(default=None, compare=False)
    """What other programs left of its memory when the host was described, where the driver says."""

    @property
    def available(self) -> int:
        return self.memory if self.free is None else max(1, min(self.memory, self.free))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No such control group, or the quota is "max".
        return cores


def usable_memory() -> int:
    """The host's, within its container's limit."""
    total = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # As for the cores.
        return total


@cache
def torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    """What the CUDA driver shows this process. Asking creates no context, so it takes no GPU memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = []
    for index in range(count.value):
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGetName(name, len(name), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), index)
        bus_id = ctypes.create_string_buffer(32)
        driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), index)
        cores = cores_near(Path("/sys/bus/pci/devices", bus_id.value.decode().lower()))
        gpu_id = listed.split(",")[index].strip() if listed else str(index)
        gpus.append(Gpu(gpu_id, name.value.decode(), memory.value, cores, bus_id.value.decode()))
    return tuple(gpus)


def cores_near(device: Path) -> tuple[int, ...]:
    """The cores on the NUMA node of a PCI device, given its folder in /sys."""
    try:
        runs = [run.split("-") for run in (device / "local_cpulist").read_text().strip().split(",") if run]
    except OSError:  # Containers and virtual machines may hide it.
        return ()
    return tuple(core for run in runs for core in range(int(run[0]), int(run[-1]) + 1))


def usable_gpus() -> tuple[Gpu, ...]:
    return tuple(replace(gpu, free=_free_memory(gpu)) for gpu in visible_gpus()) if torch_has_cuda() else ()


def _free_memory(gpu: Gpu) -> int | None:
    """A GPU's free bytes. They come from NVML, as CUDA tells only a process that has a context."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    handle, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    failed = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu.bus_id.encode(), ctypes.byref(handle))
        or nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used)
    )
    return None if failed else total_free_used[1]


@dataclass(frozen=True)
class Host:
    name: str
    """No other host of the run has it."""
    cores: int
    gpus: tuple[Gpu, ...] = ()
    rdma: bool = False
    """Whether the host claims an RDMA NIC, which may yet fail."""
    packages: frozenset[str] = OPTIONAL_PACKAGES
    """The `OPTIONAL_PACKAGES` that the host has."""
    address: str = LOOPBACK
    """Where the other hosts reach it."""
    interface: str = "lo"
    python: str = sys.executable
    url: str | None = None
    """The address of its Monarch host. The controller's own has none."""
    memory: int = field(default=0, compare=False)
    """0 where it is not known."""
    compiles: bool = True
    """Whether the host has what `torch.compile` needs for a GPU."""

    @staticmethod
    def here(address: str = LOOPBACK) -> "Host":
        """This machine, as others see it at `address`."""
        interfaces = psutil.net_if_addrs().items()
        interface = next((name for name, found in interfaces if address in (one.address for one in found)), "lo")
        packages = frozenset(filter(find_spec, OPTIONAL_PACKAGES))
        devices = (usable_cores(), usable_gpus(), bool(rdma_nics()))
        return Host(
            socket.gethostname(),
            *devices,
            packages,
            address,
            interface,
            memory=usable_memory(),
            compiles=has_compiler(),
        )


@dataclass(frozen=True)
class HostAllocation:
    """A replica's share of one host."""

    host: Host
    gpu_ids: tuple[str, ...] = ()
    """The replica's GPUs. Its ranks on this host see them all, and take theirs by LOCAL_RANK."""

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.host.gpus if gpu.id in self.gpu_ids]

    def cores_near(self, local_rank: int, procs: int) -> frozenset[int]:
        """The cores on the NUMA node of a rank's GPU. A lone process drives all of the allocation's GPUs."""
        own = self.gpu_ids if procs == 1 or not self.gpu_ids else [self.gpu_ids[local_rank % len(self.gpu_ids)]]
        return frozenset(core for gpu in self.host.gpus if gpu.id in own for core in gpu.cores)


class GpuPool:
    """Hands out each host's least used GPUs, so they are shared only once all are taken."""

    def __init__(self, in_use: Iterable[HostAllocation]) -> None:
        self._users = Counter((allocation.host.name, gpu) for allocation in in_use for gpu in allocation.gpu_ids)

    def users(self, host: Host) -> dict[str, int]:
        """The number of replicas on each GPU of a host."""
        return {gpu.id: self._users[host.name, gpu.id] for gpu in host.gpus}

    def take(self, host: Host, ranks: int, who: str) -> HostAllocation:
        """A GPU for each rank, or all of them when there are more ranks than GPUs."""
        if not (users := self.users(host)):
            raise InputError(
                f"{who} has with_gpus=true, but there is no GPU that torch can use on {host.name}; see `forge doctor`"
            )
        chosen = tuple(sorted(users, key=users.__getitem__)[:ranks])
        self._users.update((host.name, gpu) for gpu in chosen)
        return HostAllocation(host, chosen)


def rdma_nics() -> list[str]:
    return sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
