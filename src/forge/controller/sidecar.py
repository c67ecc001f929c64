"""An actor beside the role's own in every process. It has its own thread, so it answers while the role works."""

import copyreg
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from monarch.actor import ActorError, endpoint

from forge.cluster.hosts import HostAllocation
from forge.config import snapshot
from forge.config.paths import following
from forge.controller import reaper
from forge.controller.rpc import RpcServer
from forge.observability import metrics
from forge.observability.logs import redirect_output


@dataclass(frozen=True)
class ProcessInfo:
    role: str
    replica: int
    rank: int
    host: str
    pid: int


def _bind(cores: frozenset[int]) -> None:
    """Keep this process on those of `cores` that it may use. Linux then takes its memory from their NUMA node."""
    if allowed := cores & os.sched_getaffinity(0):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)


def _reduce_error(error: ActorError) -> tuple[Any, ...]:
    """An exception that does not survive pickling would reach the caller as pickle's own, or not at all."""
    try:
        cause = pickle.loads(cloudpickle.dumps(error.exception))
    except Exception:
        cause = RuntimeError(f"{type(error.exception).__name__}: {error.exception}")
    return ActorError, (cause,), vars(error) | {"exception": cause}


class Sidecar(RpcServer):
    def __init__(
        self,
        role: str,
        replica: int,
        allocations: Sequence[HostAllocation],
        log_dir: Path | None,
        inputs: snapshot.InputSnapshot,
    ) -> None:
        self._held = ExitStack()  # For the life of the process.
        logs = self._held.enter_context(following(log_dir)) if log_dir else None
        snapshot.use(inputs.with_logs(logs))
        rank, procs = int(os.environ["RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        allocation = allocations[rank // procs]
        self._info = ProcessInfo(role, replica, rank, allocation.host.name, os.getpid())
        _bind(allocation.cores_near(rank % procs, procs))
        copyreg.pickle(ActorError, _reduce_error)
        if log_dir:
            redirect_output(log_dir / f"{role}-{replica}-{rank}.log")
        if os.getpgrp() != os.getpid():
            os.setpgrp()
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @endpoint
    async def info(self) -> ProcessInfo:
        return self._info

    @endpoint
    async def drain(self, step: float) -> metrics.Records:
        return metrics.drain(step)

    @endpoint
    async def serve_store(self, address: str) -> int:
        """Host the store where the ranks meet, and return its port."""
        from forge.rendezvous import serve_store

        self._store = serve_store(address)
        return self._store.port

    @endpoint
    async def expect_imports(self) -> None:
        """Collect garbage rarely until `freeze_heap`. Importing torch and transformers is a quarter faster so."""
        self._thresholds = gc.get_threshold()
        gc.set_threshold(200_000)

    @endpoint
    async def freeze_heap(self) -> None:
        """Keep what start-up loaded out of garbage collections, each of which would walk torch and transformers."""
        gc.collect()
        gc.freeze()
        gc.set_threshold(*self._thresholds)

    @endpoint
    async def set_environment(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
