"""Waiting: for a condition, and with time limits that count only the time in which this process runs.

A whole run may be paused, by SIGSTOP, a scheduler or a sleeping machine. The system's clocks go on meanwhile, and
every plain time limit would then expire at once, although nothing is stuck.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

NEVER_S = 180 * 24 * 3600
"""The value for a library's own time limit, which would count a pause and cannot be turned off."""

_LONGEST_GAP_S = 1.0


class Stopwatch:
    """Counts the time that this process runs. Read it several times a second: it takes a longer gap for a pause."""

    def __init__(self, longest_gap_s: float = _LONGEST_GAP_S) -> None:
        self._longest_gap_s = longest_gap_s
        self.restart()

    def restart(self) -> None:
        self._read_at, self._elapsed = time.monotonic(), 0.0

    def elapsed(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._elapsed += min(self._read_at - before, self._longest_gap_s)
        return self._elapsed


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[Stopwatch]:
    """A time limit like `asyncio.timeout`.

    A pause uses up at most a second of it, and at most a fifth. It can be restarted.
    """
    loop, gap_s = asyncio.get_running_loop(), min(seconds / 5, _LONGEST_GAP_S)
    stopwatch = Stopwatch(gap_s)
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        if (left := seconds - stopwatch.elapsed()) > 0:
            timer = loop.call_later(min(left, gap_s / 2), look)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(gap_s / 2, look)
        try:
            yield stopwatch
        finally:
            timer.cancel()


async def wait_for(work: Awaitable[T], seconds: float) -> T:
    async with timeout(seconds):
        return await work


class Changes:
    """Waits for a condition on shared state. Unlike `asyncio.Condition` it has no lock, so any function can notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()
