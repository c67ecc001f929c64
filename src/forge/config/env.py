"""The environment variables that Forge reads. Every process of a run gets the controller's values."""

import os
import shutil
import sysconfig
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

from forge.errors import InputError

_WORDS = {"1": True, "true": True, "yes": True, "on": True}
_WORDS |= {"0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Flag:
    name: str
    effect: str

    def value(self) -> bool | None:
        """The flag's value, or None when the variable is unset or empty."""
        text = os.environ.get(self.name, "").strip().lower()
        if text and text not in _WORDS:
            raise InputError(f"the environment variable {self.name}={text} must be 1 or 0")
        return _WORDS.get(text)

    @cached_property
    def is_on(self) -> bool:
        """Read once in a process, for flags that every metric asks about."""
        return bool(self.value())


DISABLE_METRICS = Flag("FORGE_DISABLE_METRICS", "record no metrics")
DISABLE_TIMERS = Flag("DISABLE_PERF_METRICS", "record no timers")
GPU_TIMERS = Flag("METRIC_TIMER_USES_GPU", "time with CUDA events in processes that use a GPU")
RDMA = Flag("TORCHSTORE_RDMA_ENABLED", "move weights through TorchStore over RDMABuffer; 0: never use RDMA")
HOSTMESH_V1 = Flag("MONARCH_HOSTMESH_V1", "a storage volume beside each trainer rank; 0: one beside the controller")

FLAGS = (DISABLE_METRICS, DISABLE_TIMERS, GPU_TIMERS, RDMA, HOSTMESH_V1)


def exported() -> dict[str, str]:
    """The flags that are set, checked and spelled as 1 or 0, for another process's environment."""
    return {flag.name: str(int(value)) for flag in FLAGS if (value := flag.value()) is not None}


def has_compiler() -> bool:
    """Whether Triton, and so `torch.compile` on a GPU, can run: it builds a launcher in C for each kernel."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and find_spec("triton") and os.path.isfile(f"{sysconfig.get_path('include')}/Python.h"))
