"""What runs in a worker process: it calls the methods of one object, its handler, as messages ask.

No process that the user's code forks or starts may ever answer, and each answer has the id of its call. A handler may
keep an object for each lease. However the process ends, short of a kill, the handler's `close(lease)` is called for
each, and then its `close_all()`.
"""

import asyncio
import inspect
import os
import pickle
import resource
import select
import signal
import struct
import sys
import time
import types
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from forge.errors import InputError
from forge.observability import metrics
from forge.workers import usage

LENGTH = struct.Struct("<Q")

# Real-time signals, which the user's code and schedulers leave alone.
PROBE, INTERRUPT = signal.SIGRTMIN + 5, signal.SIGRTMIN + 6
"""They ask which call holds the main thread, and raise `CancelledError` in it."""

QUICK_S = 0.001
"""A call that takes less is not worth waking a worker for, or measuring closely."""

_CLOSING_S = 10

_running: ContextVar[int | None] = ContextVar("forge_call", default=None)
_pid = 0


class Answer(NamedTuple):
    result: Any
    records: metrics.Records | None = None
    wall_s: float = 0
    cpu_s: float = 0


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


async def result_of(value: Any) -> Any:
    """What a plain or an async function has come to. A handler's method runs outside the event loop until it waits."""
    if inspect.isawaitable(value):
        await asyncio.sleep(0)
        value = await value
    _exit_if_forked(0)
    return value


def _exit_if_forked(status: int) -> None:
    """End a child that has left the user's function, as a script ends. Its parent may score by that status."""
    if _pid and os.getpid() != _pid:
        sys.stdout.flush()
        os._exit(status)


def serve(descriptor: int) -> None:
    """Answer on the socket until it closes."""
    global _pid
    _pid, server = os.getpid(), _Server(descriptor)
    try:
        server.run()
    except SystemExit:
        if not server.is_terminated:
            raise
    finally:
        server.close()


@dataclass
class _Lease:
    """All of its calls that wait do so in one task, as anyio needs a connection to be closed where it was opened."""

    context: Context = field(default_factory=copy_context)
    calls: asyncio.Queue[Coroutine[Any, Any, None] | None] = field(default_factory=asyncio.Queue)
    task: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        while call := await self.calls.get():
            await _resumed(call)
            assert self.task
            self.task.uncancel()


@types.coroutine
def _resumed(call: Any) -> Generator[Any, None, None]:
    """`await` refuses a coroutine that has begun."""
    yield from call


class _Server:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._cpu_s, self._descendants_cpu_s = descriptor, 0.0, 0.0
        self._handler: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._leases: defaultdict[int, _Lease] = defaultdict(_Lease)
        self._closes: set[int] = set()
        """The calls of `close` that are under way, which the end of the process lets finish."""
        self._is_closing = False
        self._readable = select.poll()
        self._readable.register(descriptor, select.POLLIN)
        self.is_terminated = False
        # Only this process holds the socket, to its very end: when that closes, the pool finds the true exit status.
        os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=cache(self._leave_to_child))  # Once: a grandchild may reuse the number.
        signal.signal(PROBE, self._on_probe)
        signal.signal(INTERRUPT, self._on_interrupt)
        signal.signal(signal.SIGTERM, self._on_termination)

    def run(self) -> None:
        while messages := self._receive():
            for kind, call_id, *rest in messages:
                match kind:
                    case "start":
                        self._start(call_id, *rest)
                    case "call":
                        self._call(call_id, *rest)
                    case "cancel" if call_id in self._tasks:
                        # Not before the call has had its first turn, or it would never be answered.
                        self._event_loop().call_soon(self._cancel, call_id)
                    case "release" if call_id in self._leases:
                        self._leases.pop(call_id).calls.put_nowait(None)
                    case "ping":
                        self._send("pong", call_id)

    def close(self) -> None:
        if os.getpid() != _pid:
            return
        self._is_closing = True
        if self._loop:
            self._loop.remove_reader(self._descriptor)
        self._cancel_all()
        self._wait_until(lambda: self._tasks.keys() <= self._closes, 0.5)
        for lease in [*self._leases] if hasattr(self._handler, "close") else ():
            self._call(-lease, "close", (lease,), lease)
        self._wait_until(lambda: not self._closes, _CLOSING_S)
        if hasattr(self._handler, "close_all"):
            self._call(-1, "close_all", ())
            self._wait_until(lambda: -1 not in self._tasks, _CLOSING_S)
        if self.is_terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _start(self, call_id: int, make: Callable[[], Any], describe: Callable[[], Any]) -> None:
        try:
            self._handler = make()
        except InputError as refusal:
            self._send("answer", call_id, Answer(refusal))
        else:
            self._send("answer", call_id, Answer(describe(), cpu_s=self._cpu_since()))

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._loop and not condition() and time.monotonic() < deadline:
            self._loop.call_later(0.005, self._loop.stop)  # No task, as the handler may cancel them all.
            self._loop.run_forever()

    def _call(self, call_id: int, method: str, arguments: tuple[Any, ...], key: int = 0) -> None:
        """A call begins outside the loop, as a plain function may run its own. `key` is that of its lease."""
        call = self._answer(call_id, partial(getattr(self._handler, method), *arguments))
        context = self._leases[key].context if key else copy_context()
        self._closes |= {call_id} if key and method == "close" else set()
        try:
            context.run(call.send, None)
        except StopIteration:
            return
        if not key:
            self._tasks[call_id] = self._event_loop().create_task(call, context=context)
            return
        if not (lease := self._leases[key]).task or lease.task.done():
            lease.task = self._event_loop().create_task(lease.serve(), context=context)
        self._tasks[call_id] = lease.task
        lease.calls.put_nowait(call)

    def _cancel(self, call_id: int) -> None:
        if call_id in self._tasks:
            self._tasks[call_id].cancel()

    def _cancel_all(self) -> None:
        for call_id in self._tasks.keys() - self._closes - {_running.get()}:
            self._cancel(call_id)

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop

    async def _answer(self, call_id: int, method: Callable[[], Any]) -> None:
        records, began = metrics.Records(), time.perf_counter()
        try:
            with metrics.metric_scope(records):
                _running.set(call_id)
                result = await made if inspect.iscoroutine(made := method()) else made
                _running.set(None)
        except asyncio.CancelledError:
            _running.set(None)
            self._send("cancelled", call_id)
        else:
            records.merge(metrics.drain())
            kept = records if records.metrics or records.notices else None
            if (wall_s := time.perf_counter() - began) > QUICK_S and call_id not in self._tasks:  # It is a plain call.
                self._descendants_cpu_s = usage.descendants_cpu_s()
            self._send("answer", call_id, Answer(result, kept, wall_s, self._cpu_since()))
        finally:
            self._tasks.pop(call_id, None)
            self._closes.discard(call_id)

    def _cpu_since(self) -> float:
        """The seconds that this process and its children have used since the last answer."""
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        now = time.process_time() + children.ru_utime + children.ru_stime + self._descendants_cpu_s
        before, self._cpu_s = self._cpu_s, now
        return max(now - before, 0)  # An orphan takes its time with it.

    def _receive(self) -> Any:
        """The next messages, or None at the end. Until they come the event loop runs, if any call has needed one."""
        if self._loop and not self.is_terminated:
            self._loop.add_reader(self._descriptor, self._loop.stop)
            self._loop.run_forever()
            while not (self._readable.poll(0) or self.is_terminated):  # The user's code has stopped it.
                self._loop.run_forever()
            self._loop.remove_reader(self._descriptor)
        if self.is_terminated:
            return None
        with suppress(EOFError, ConnectionError):
            return pickle.loads(self._read(*LENGTH.unpack(self._read(LENGTH.size))))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := os.read(self._descriptor, min(size - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data

    def _send(self, *message: Any) -> None:
        _exit_if_forked(1)  # A child that gets here has raised, and the handler has caught that.
        data = memoryview(frame(message))
        with suppress(ConnectionError):
            while data and not self._is_closing:
                data = data[os.write(self._descriptor, data) :]

    def _leave_to_child(self) -> None:
        os.close(self._descriptor)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_probe(self, *_: object) -> None:
        if (call_id := _running.get()) is not None:
            self._send("busy", call_id)

    def _on_interrupt(self, *_: object) -> None:
        if _running.get() is not None and not self._is_closing:
            _running.set(None)
            raise asyncio.CancelledError

    def _on_termination(self, *_: object) -> None:
        self.is_terminated = True
        if self._is_closing:
            return
        is_in_close = _running.get() in self._closes
        if self._loop and self._loop.is_running():  # An exit would end the task in which a lease is to be closed.
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._cancel_all()
            if not is_in_close:
                self._on_interrupt()
        elif not is_in_close:
            raise SystemExit
