"""What a worker and its descendants do with the cores. psutil would read every process of the machine to find them."""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil


def is_asleep(pid: int) -> bool:
    """Whether no thread of the process or of its descendants is on a core, or queues for one."""
    stats = (stat for one in (pid, *_descendants(pid)) for stat in _of_each_thread(one, "stat"))
    return not any(stat.rpartition(b") ")[2].startswith(b"R") for stat in stats)


def descendants_cpu_s() -> float:
    """The CPU time of this process's living descendants, which `getrusage` leaves out."""
    seconds = 0.0
    for pid in _descendants(os.getpid()):
        with suppress(psutil.Error):
            seconds += sum(psutil.Process(pid).cpu_times()[:4])
    return seconds


def _descendants(pid: int) -> Iterator[int]:
    for child in map(int, b" ".join(_of_each_thread(pid, "children")).split()):
        yield child
        yield from _descendants(child)


def _of_each_thread(pid: int, name: str) -> Iterator[bytes]:
    """The file of that name in /proc. The process, or any of its threads, may end meanwhile."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/{name}", "rb", buffering=0) as file:
                yield file.read()
