"""The pool's end of one worker process: its calls, their time limits, and its death."""

import asyncio
import math
import os
import pickle
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import psutil

from forge.errors import InputError, RunError
from forge.observability import notice
from forge.workers.fork_server import ForkServer
from forge.workers.process import INTERRUPT, LENGTH, PROBE, Answer, frame

_GRACE_S, _BLOCKED_S = 3.0, 5.0


class WorkerLost(Exception):
    """A call has no result."""

    wall_s = cpu_s = 0.0
    """What a call that timed out had used, which shows whether the like of it wait or compute."""

    def __init__(self, cause: str, timed_out: bool = False, is_to_blame: bool = True) -> None:
        """A call that is not to blame may have died of another call, or of a signal from outside."""
        super().__init__(cause)
        self.timed_out, self.is_to_blame = timed_out, is_to_blame


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    key: str
    """Its name in the config."""

    @property
    def tick_s(self) -> float:
        """Time is counted in ticks, so a pause of the whole run costs a call only one."""
        return min(self.seconds / 10, 0.25)

    @property
    def grace_s(self) -> float:
        """How long a call has to end, once it is interrupted."""
        return min(self.seconds, _GRACE_S)


@dataclass
class _Call:
    outcome: asyncio.Future[Answer | WorkerLost]
    is_async: bool
    left_s: float
    is_excused: Callable[[], bool]
    is_stopped: bool = False
    is_interrupted: bool = False
    cpu_s: float = 0.0


class Worker:
    def __init__(self, server: ForkServer, start: tuple[Any, Any], limit: TimeLimit) -> None:
        """`start` has the functions that make the process's handler, and say what it has imported."""
        self._server, self._limit = server, limit
        self._calls: dict[int, _Call] = {}
        self._ids = count()
        self._pinged, self._busy_with, self._silent_s, self._blocked_s = False, -1, 0.0, 0.0
        self._end: WorkerLost | None = None
        self.pid = 0
        self.users = 0
        """The calls and leases that it has been chosen for."""
        self.is_surplus = False
        """The pool has too many, so its episodes are to begin again on others."""
        self.is_retired = False
        """It is dead, or a call was interrupted in it, which may have left threads and processes behind."""
        self.started = asyncio.create_task(self._start(start))

    @property
    def is_dead(self) -> bool:
        return self._end is not None

    async def _start(self, start: tuple[Any, Any]) -> Answer | None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = await self._server.fork(theirs)
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._writer.write(frame([("start", -1, *start)]))
        try:
            answer = (await _receive(reader))[2]
        except (asyncio.IncompleteReadError, ConnectionError):
            if await self._bury() in (-signal.SIGKILL, -signal.SIGTERM):
                return None
            raise RunError("a worker ended while it imported your code; see its role's log") from None
        if isinstance(answer.result, InputError):
            await self._bury()
            raise answer.result
        self._reading = asyncio.create_task(self._read(reader))
        return answer

    async def call(
        self,
        method: str,
        calls: Sequence[tuple[Any, ...]],
        is_async: bool,
        is_excused: Callable[[], bool] = bool,
        lease: int = 0,
    ) -> list[Answer | WorkerLost]:
        """Each call has its own time limit, which stands still while `is_excused`. Cancelling it interrupts them."""
        if not self.started.done():
            await asyncio.wait([self.started])
        self.started.result()
        if self._end:
            return [self._end] * len(calls)
        loop, seconds = asyncio.get_running_loop(), self._limit.seconds + self._limit.tick_s
        made = {next(self._ids): _Call(loop.create_future(), is_async, seconds, is_excused) for _ in calls}
        self._writer.write(frame([("call", key, method, own, lease) for key, own in zip(made, calls, strict=True)]))
        self._calls |= made
        try:
            # Plain calls end in order, so this waits about once.
            return [await asyncio.shield(call.outcome) for call in reversed(made.values())][::-1]
        except asyncio.CancelledError:
            for call in made.values():
                call.left_s = min(call.left_s, 0)
            await asyncio.wait([call.outcome for call in made.values()])
            raise

    def release(self, lease: int) -> None:
        if hasattr(self, "_reading") and not self._end:
            self._writer.write(frame([("release", lease)]))

    def tick(self, crowding: float) -> None:
        """Charge the calls that have had the process since the last tick, and stop those whose time is up.

        `crowding` is the number of the pool's plain calls that compute on each core, and at least 1.
        """
        if not self._calls:
            self._silent_s = 0
            return
        plain = next((key for key, call in self._calls.items() if not call.is_async), None)
        if plain is not None:
            self._charge(plain, holds_thread=True, crowding=crowding)
        elif not self._pinged:
            self._pinged, self._silent_s, self._blocked_s = True, 0, 0
            self._writer.write(frame([("ping", -1)]))
            for key in [*self._calls]:
                self._charge(key, holds_thread=False)
        else:  # Some call blocks the event loop, and the others are not to pay for that.
            self._silent_s += self._limit.tick_s
            if self._busy_with in self._calls:
                self._silent_s = 0
                self._blocked_s += self._limit.tick_s
                self._charge(self._busy_with, holds_thread=True)
            if self._blocked_s - self._limit.tick_s < _BLOCKED_S <= self._blocked_s:
                notice(
                    "an async function of yours blocks its event loop, and so its neighbours; write it as a plain def"
                )
            self._busy_with = -1
            self._signal(PROBE)
            if self._silent_s > self._limit.seconds:
                if len(self._calls) == 1:
                    next(iter(self._calls.values())).is_stopped = True
                self.kill()

    def _charge(self, key: int, holds_thread: bool, crowding: float = 1) -> None:
        call = self._calls[key]
        if call.left_s <= 0:
            call.left_s -= self._limit.tick_s
        elif not call.is_excused():
            call.left_s -= self._limit.tick_s / crowding
        if call.left_s < 0 and not call.is_stopped:
            call.is_stopped = self.is_retired = True
            self._writer.write(frame([("cancel", key)]))
        if call.is_stopped and holds_thread and not call.is_interrupted:
            call.is_interrupted, call.cpu_s = True, self._cpu_s()
            self._signal(INTERRUPT)
        elif call.left_s < -self._limit.grace_s:
            self.kill() if holds_thread else self._resolve(key, WorkerLost("it cannot be cancelled"))

    def _resolve(self, key: int, outcome: Answer | WorkerLost) -> None:
        if (call := self._calls.pop(key, None)) and not call.outcome.done():
            if call.is_stopped:
                outcome = WorkerLost(f"it ran past {self._limit.key}={self._limit.seconds:g}", timed_out=True)
                outcome.wall_s, outcome.cpu_s = self._limit.seconds, min(call.cpu_s, self._limit.seconds)
            call.outcome.set_result(outcome)
            if call.is_stopped and self._calls and self.users == 1:  # Or they might hang one after the other.
                self.kill()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                match await _receive(reader):
                    case "answer", key, _ if key not in self._calls and not self.is_retired:
                        self._distrust(RunError(f"a worker of your code answered call {key}, which it does not owe"))
                    case "answer", key, answer:
                        self._resolve(key, answer)
                    case "cancelled", key:
                        self._resolve(key, WorkerLost("it raised CancelledError", is_to_blame=False))
                    case "busy", key:
                        self._busy_with = key
                    case "pong", _:
                        self._pinged = False
        await self._bury()

    def _distrust(self, error: RunError) -> None:
        """Something else writes to the socket, so no answer can be believed."""
        for call in self._calls.values():
            if not call.outcome.done():
                call.outcome.set_exception(error)
        self.kill()

    async def _bury(self) -> int:
        self.kill()
        self._writer.close()
        status, self.pid = await self._server.wait(self.pid), 0
        cause = f"it ended its process, with status {status}"
        is_own_doing = len(self._calls) == self.users == 1 and status not in (-signal.SIGKILL, -signal.SIGTERM)
        self._end = WorkerLost(cause, is_to_blame=False)
        for key in [*self._calls]:
            self._resolve(key, WorkerLost(cause, is_to_blame=is_own_doing))
        return status

    def kill(self) -> None:
        """End the process, and all that it has started."""
        self.is_retired = True
        for process in self._process_tree():  # Some may have left its process group.
            with suppress(psutil.Error):
                process.kill()
        if self.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _process_tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.pid:
                own = psutil.Process(self.pid)
                return [own, *own.children(recursive=True)]
        return []

    def own_bytes(self) -> int:
        """The memory that it shares with no other process."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).memory_full_info().uss if self.pid else 0
        return 0

    def _cpu_s(self) -> float:
        """In the whole life of the process and its children, which is at least what one call has used."""
        with suppress(psutil.Error):
            return sum(sum(process.cpu_times()[:4]) for process in self._process_tree())
        return math.inf

    def hang_up(self) -> None:
        """Have the process close its environments, and end."""
        self.started.cancel()
        if hasattr(self, "_writer"):
            self._writer.transport.abort()
        if hasattr(self, "_reading"):
            self._reading.cancel()
        self._end = WorkerLost("its pool was closed")
        for key in [*self._calls]:
            self._resolve(key, self._end)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.pid:
                os.kill(self.pid, number)


async def _receive(reader: asyncio.StreamReader) -> Any:
    header = await reader.readexactly(LENGTH.size)
    return pickle.loads(await reader.readexactly(*LENGTH.unpack(header)))
