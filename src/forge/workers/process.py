"""What runs in a worker process: it calls the methods of one object, its handler, as messages ask.

No process that the user's code forks or starts may ever answer, and each answer has the id of its call.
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
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, NamedTuple

from forge.errors import InputError
from forge.observability import metrics

LENGTH = struct.Struct("<Q")

# Real-time signals, which the user's code and schedulers leave alone.
PROBE, INTERRUPT = signal.SIGRTMIN + 5, signal.SIGRTMIN + 6
"""They ask which call holds the main thread, and raise `CancelledError` in it."""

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
    """Answer on the socket until it closes. However the process ends, short of a kill, a handler's `close_all` runs."""
    global _pid
    _pid, server = os.getpid(), _Server(descriptor)
    try:
        server.run()
    except SystemExit:
        if not server.is_terminated:
            raise
    finally:
        server.close()


class _Server:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._cpu_s = descriptor, 0.0
        self._handler: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._queues: dict[int, asyncio.Queue[Coroutine[Any, Any, None] | None]] = {}
        self._leases: dict[int, asyncio.Task[None]] = {}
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
                    case "release" if call_id in self._queues:
                        self._queues[call_id].put_nowait(None)
                    case "ping":
                        self._send("pong", call_id)

    def close(self) -> None:
        if os.getpid() != _pid:
            return
        signal.signal(INTERRUPT, signal.SIG_IGN)
        for task in (tasks := [*self._tasks.values()]):
            task.cancel()
        if self._loop:
            self._loop.remove_reader(self._descriptor)
        if self._loop and tasks:
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=0.5))
        if hasattr(self._handler, "close_all"):
            self._call(-1, "close_all", ())
            if self._loop and -1 in self._tasks:
                self._loop.run_until_complete(self._tasks[-1])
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

    def _call(self, call_id: int, method: str, arguments: tuple[Any, ...], lease: int = 0) -> None:
        """A call begins outside the loop, as a plain function may run its own, and becomes a task if it waits.

        The calls of a `lease` all run in that one's task.
        """
        call, context = self._answer(call_id, partial(getattr(self._handler, method), *arguments)), copy_context()
        if not lease:
            with suppress(StopIteration):
                context.run(call.send, None)
                self._tasks[call_id] = self._event_loop().create_task(call, context=context)
            return
        if lease not in self._queues:
            self._queues[lease] = asyncio.Queue()
            self._leases[lease] = self._event_loop().create_task(self._serve_lease(lease))
        self._tasks[call_id] = self._leases[lease]
        self._queues[lease].put_nowait(call)

    async def _serve_lease(self, lease: int) -> None:
        try:
            while call := await self._queues[lease].get():
                await call
                self._leases[lease].uncancel()
        finally:
            del self._queues[lease], self._leases[lease]

    def _cancel(self, call_id: int) -> None:
        if call_id in self._tasks:
            self._tasks[call_id].cancel()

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
            self._send("answer", call_id, Answer(result, kept, time.perf_counter() - began, self._cpu_since()))
        finally:
            self._tasks.pop(call_id, None)

    def _cpu_since(self) -> float:
        """The seconds that this process and its children have used since the last answer."""
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._cpu_s = self._cpu_s, time.process_time() + children.ru_utime + children.ru_stime
        return self._cpu_s - before

    def _receive(self) -> Any:
        """The next messages, or None at the end. Until they come the event loop runs, if any call has needed one."""
        if self._loop:
            self._loop.add_reader(self._descriptor, self._loop.stop)
            self._loop.run_forever()
            while not self._readable.poll(0):  # The user's code has stopped it.
                self._loop.run_forever()
            self._loop.remove_reader(self._descriptor)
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
            while data:
                data = data[os.write(self._descriptor, data) :]

    def _leave_to_child(self) -> None:
        os.close(self._descriptor)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_probe(self, *_: object) -> None:
        if (call_id := _running.get()) is not None:
            self._send("busy", call_id)

    def _on_interrupt(self, *_: object) -> None:
        if _running.get() is not None:
            _running.set(None)
            raise asyncio.CancelledError

    def _on_termination(self, *_: object) -> None:
        self.is_terminated = True
        raise SystemExit
