"""The cores, memory and GPUs of this host, found without importing torch."""

import ctypes
import math
import os
import runpy
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Gpu:
    id: str
    """Its entry in CUDA_VISIBLE_DEVICES."""
    name: str
    memory: int
    cores: tuple[int, ...] = ()
    """Those on its NUMA node, where the system says."""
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
    """From NVML, as CUDA tells only a process that has a context."""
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
