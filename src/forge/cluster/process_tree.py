"""Processes of this host together with their descendants, their states, and ending them."""

import asyncio
import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import psutil

from forge.clock import Stopwatch

State = Literal["running", "frozen", "ended"]

_GRACE_S = 3
# From linux/pidfd.h: the request, its bit for the exit status, and the first and last fields of `struct pidfd_info`.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")


class ProcessTree:
    def __init__(self, pids: Iterable[int]) -> None:
        self._heads: set[psutil.Process] = set()
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                self._heads.add(psutil.Process(pid))
        self._members = set(self._heads)
        self.track()

    def track(self) -> None:
        """Note the children now: once a parent has died, they cannot be found."""
        found: set[psutil.Process] = set()
        for process in [*self._heads, *self._members - self._heads]:
            if process not in found:  # Each search reads every process of the host.
                with suppress(psutil.NoSuchProcess):
                    found.update(process.children(recursive=True))
        self._members |= found

    async def end(self) -> None:
        """Kill the heads, give their reapers time to clean up, then kill whatever is left."""
        self.track()
        for process in self._heads:
            _kill(process)
        left = list(self._members)
        for _ in range(2):
            waited = Stopwatch()
            while (left := [process for process in left if _alive(process)]) and waited.elapsed() < _GRACE_S:
                await asyncio.sleep(0.02)
            for process in left:
                _kill(process)


def newborn(mesh_name: str) -> list[int]:
    """This process's children in a mesh of Monarch's. It can neither list nor stop them if one failed to start."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if mesh_name in child.environ().get("HYPERACTOR_PROCESS_NAME", ""):
                found.append(child.pid)
    return found


def state_of(pid: int) -> State:
    """A process's state in the kernel. A call cannot tell a frozen process from one whose thread holds the GIL."""
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "ended"
    if status == psutil.STATUS_STOPPED:
        return "frozen"
    return "ended" if status == psutil.STATUS_ZOMBIE else "running"


class ExitStatuses:
    """How processes have ended, although Monarch reaps them. Linux keeps that for a pidfd since 6.15."""

    def __init__(self) -> None:
        self._pidfds: dict[int, int] = {}

    def follow(self, pids: Iterable[int]) -> None:
        for pid in set(pids) - self._pidfds.keys():
            with suppress(OSError, AttributeError):  # Python has the call only if it was built for Linux 5.3.
                self._pidfds[pid] = os.pidfd_open(pid)

    def causes(self) -> list[str]:
        """How each process ended, in Monarch's notation, for those whose status is known."""
        codes = []
        for pidfd in self._pidfds.values():
            with suppress(OSError):
                asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                known, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, asked))
                if known & _PIDFD_INFO_EXIT:
                    codes.append(os.waitstatus_to_exitcode(status))
        return [f"Killed(sig={-code})" if code < 0 else f"exit status {code}" for code in codes]

    def close(self) -> None:
        for pidfd in self._pidfds.values():
            os.close(pidfd)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()
