"""What the controller knows of a host, and a replica's share of one."""

import socket
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil

from forge.config.env import has_compiler
from forge.controller.devices import Gpu, usable_cores, usable_gpus, usable_memory
from forge.errors import InputError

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


class GpuPool:
    """Hands out each host's least used GPUs, so they are shared only once all are taken."""

    def __init__(self, in_use: Iterable[Seat]) -> None:
        self._users = Counter((seat.host.name, gpu) for seat in in_use for gpu in seat.gpu_ids)

    def users(self, host: Host) -> dict[str, int]:
        """The number of replicas on each GPU of a host."""
        return {gpu.id: self._users[host.name, gpu.id] for gpu in host.gpus}

    def take(self, host: Host, ranks: int, who: str) -> Seat:
        """A GPU for each rank, or all of them when there are more ranks than GPUs."""
        if not (users := self.users(host)):
            raise InputError(
                f"{who} has with_gpus=true, but there is no GPU that torch can use on {host.name}; see `forge doctor`"
            )
        chosen = tuple(sorted(users, key=users.__getitem__)[:ranks])
        self._users.update((host.name, gpu) for gpu in chosen)
        return Seat(host, chosen)


def rdma_nics() -> list[str]:
    return sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
