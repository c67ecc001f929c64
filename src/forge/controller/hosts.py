"""What the controller knows of a host, and a replica's share of one."""

import socket
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil

from forge.config.env import has_compiler
from forge.controller.devices import Gpu, usable_cores, usable_gpus, usable_memory

LOOPBACK = "127.0.0.1"
OPTIONAL_PACKAGES = frozenset({"vllm", "torchstore", "pygtrie", "deep_ep", "triton"})


@dataclass(frozen=True)
class Host:
    name: str
    """No other host of the run has it."""
    cores: int
    gpus: tuple[Gpu, ...] = ()
    rdma: bool = False
    """It claims an RDMA NIC, which may yet fail."""
    packages: frozenset[str] = OPTIONAL_PACKAGES
    """Those of `OPTIONAL_PACKAGES` that it has."""
    address: str = LOOPBACK
    """Where the other hosts reach it."""
    interface: str = "lo"
    python: str = sys.executable
    url: str | None = None
    """Of its Monarch host. The controller's own has none."""
    memory: int = field(default=0, compare=False)
    """0 where it is not known."""
    compiles: bool = True
    """It has what `torch.compile` needs for a GPU."""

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
class Seat:
    """A replica's share of one host."""

    host: Host
    gpu_ids: tuple[str, ...] = ()
    """Its ranks there see them all, and take theirs by LOCAL_RANK."""

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.host.gpus if gpu.id in self.gpu_ids]

    def cores_near(self, local_rank: int, procs: int) -> frozenset[int]:
        """The cores on the NUMA node of a rank's GPU. A lone process drives all of the seat's GPUs."""
        own = self.gpu_ids if procs == 1 or not self.gpu_ids else [self.gpu_ids[local_rank % len(self.gpu_ids)]]
        return frozenset(core for gpu in self.host.gpus if gpu.id in own for core in gpu.cores)


def rdma_nics() -> list[str]:
    return sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
