"""Worker processes for the user's code. One that spins or crashes is replaced, and costs one call.

Each has an object whose methods are called one at a time on the main thread, where `signal.alarm` works and a kill is
harmless. It talks to its `WorkerPool` over an inherited socket, in pickles that each follow their length. A reply has
the id of its call, and no process that the user's code forks or starts may ever answer.
"""

import asyncio
import inspect
import math
import os
import pickle
import socket
import struct
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any

import cloudpickle
import psutil

from forge import clock
from forge.config import snapshot
from forge.errors import InputError, RunError
from forge.observability import metrics
from forge.observability.logs import drop_unwritable_output
from forge.observability.metrics import Records

LENGTH = struct.Struct("<Q")

_PID = os.getpid()

_LOST = (asyncio.IncompleteReadError, ConnectionError)
_QUICK_S = 0.001


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def make(pickled_function: bytes) -> Any:
    return pickle.loads(pickled_function)()


def awaited(result: Any) -> Any:
    """What a plain or an async function comes to. All calls share one event loop, so clients can be kept."""
    value = _runner().run(result) if inspect.iscoroutine(result) else result
    _exit_if_forked(0)
    return value


@cache
def _runner() -> asyncio.Runner:
    return asyncio.Runner()


def _exit_if_forked(status: int) -> None:
    """End a child that has left the user's function, as a script ends. Its parent may score by that status."""
    if os.getpid() != _PID:
        sys.stdout.flush()
        os._exit(status)


def main() -> None:
    drop_unwritable_output()
    descriptor = int(sys.argv[1])
    # Only this process holds the socket, and to its very end: when that closes, the pool finds the true exit status.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=cache(partial(os.close, descriptor)))  # Once: a grandchild may reuse the number.
    with open(descriptor, "rb", closefd=False) as reader, open(descriptor, "wb", closefd=False) as writer:

        def receive() -> Any:
            header = reader.read(LENGTH.size)
            return pickle.loads(reader.read(*LENGTH.unpack(header))) if header else None

        def reply(message: Any) -> None:
            _exit_if_forked(1)  # A child that gets here has raised, and the handler has caught that.
            writer.write(frame(message))
            writer.flush()

        ((call_id, make_handler),) = receive()
        try:
            handler = make_handler()
        except InputError as refusal:
            reply((call_id, refusal))
            return
        reply((call_id, "ready"))
        while calls := receive():
            for call_id, (method, arguments) in calls:
                began = time.perf_counter()
                result, records = getattr(handler, method)(*arguments), metrics.drain()
                reply(
                    (
                        call_id,
                        (result, records if records.metrics or records.notices else None, time.perf_counter() - began),
                    )
                )


class WorkerLost(Exception):
    def __init__(self, cause: str, timed_out: bool) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


class _Worker:
    async def start(self, make_handler: Callable[[], Any]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = ["-c", "from forge.workers import main; main()", str(theirs.fileno())]
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, *command, pass_fds=[theirs.fileno()], stdin=asyncio.subprocess.DEVNULL
            )
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        self._call_ids, self._reply_ids = count(), count()
        try:
            # By value, as it may hold classes of the running program; and unpickled only once the snapshot is in use.
            self.send(partial(snapshot.within, snapshot.current(), partial(make, cloudpickle.dumps(make_handler))))
            reply = await self.receive()
        except _LOST:
            raise RunError("a worker ended while it imported your code; see its role's log") from None
        if isinstance(reply, InputError):
            raise reply

    def send(self, *messages: Any) -> None:
        self._writer.write(frame([(next(self._call_ids), message) for message in messages]))

    async def receive(self) -> Any:
        """The reply to the oldest call that has none yet."""
        header = await self._reader.readexactly(LENGTH.size)
        reply_id, reply = pickle.loads(await self._reader.readexactly(*LENGTH.unpack(header)))
        if reply_id != (expected := next(self._reply_ids)):
            raise RunError(f"a worker of your code answered call {reply_id} in place of call {expected}")
        return reply

    async def kill(self) -> int:
        self._writer.close()
        process_tree = []
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(self._process.pid)
            process_tree = [worker, *worker.children(recursive=True)]
        for process in process_tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return await self._process.wait()


class WorkerPool:
    def __init__(self, make_handler: Callable[[], Any], workers: int, timeout_s: float, timeout_key: str) -> None:
        """Each worker calls `make_handler` once. `timeout_key` is the config's name for the timeout."""
        self._make_handler = make_handler
        self._timeout_s, self._timeout_key = timeout_s, timeout_key
        self._workers = [_Worker() for _ in range(workers)]
        self._idle: asyncio.Queue[_Worker] = asyncio.Queue()
        self._quick: set[Hashable] = set()

    async def start(self) -> None:
        await asyncio.gather(*(worker.start(self._make_handler) for worker in self._workers))
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of any worker's handler. Raises `WorkerLost` if that spins or ends its process."""
        (result,) = await self.call_each(method, [arguments], method)
        if isinstance(result, WorkerLost):
            raise result
        return result

    async def call_each(self, method: str, calls: Sequence[tuple[Any, ...]], kind: Hashable) -> list[Any]:
        """The result of each call, or its `WorkerLost`. Calls of one `kind` should take about equally long.

        Waking a worker costs more than a quick call, so those go to one worker together, and slow ones to many.
        """
        untaken = list(range(len(calls)))
        results: dict[int, Any] = {}

        async def use_a_worker(may_take_all: bool) -> None:
            worker = await self._idle.get()
            taken = untaken[: len(untaken) if may_take_all and kind in self._quick else 1]
            del untaken[: len(taken)]
            answers = await self._in_turn(worker, method, [calls[index] for index in taken], kind) if taken else []
            # Not reached on cancellation: that worker still owes a reply, which the next caller must not get.
            self._idle.put_nowait(worker)
            for index, (result, records) in zip(taken, answers, strict=False):
                results[index] = result
                if records:
                    metrics.absorb(records)

        if kind in self._quick:
            await use_a_worker(True)
        await asyncio.gather(*(use_a_worker(True) for _ in untaken))
        untaken += [index for index in range(len(calls)) if index not in results]  # Those behind a lost call.
        await asyncio.gather(*(use_a_worker(False) for _ in untaken))
        return [results[index] for index in range(len(calls))]

    async def _in_turn(
        self, worker: _Worker, method: str, calls: Sequence[tuple[Any, ...]], kind: Hashable
    ) -> list[tuple[Any, Records | None]]:
        """Each call has its own time limit. If the worker is lost it is replaced, and later calls have no result."""
        results, spent = [], 0.0
        try:
            worker.send(*((method, arguments) for arguments in calls))
            async with clock.timeout(self._timeout_s) as limit:
                for _ in calls:
                    result, records, seconds = await worker.receive()
                    results.append((result, records))
                    spent += seconds
                    limit.restart()
        except (TimeoutError, *_LOST) as error:
            status, spent = await worker.kill(), math.inf
            await worker.start(self._make_handler)
            if isinstance(error, TimeoutError):
                results.append((WorkerLost(f"it ran past {self._timeout_key}={self._timeout_s:g}", True), None))
            elif len(calls) == 1:  # Among several, a death may take earlier answers along, and blame the wrong call.
                results.append((WorkerLost(f"it ended its process, with status {status}", False), None))
        (self._quick.add if spent < _QUICK_S * len(calls) else self._quick.discard)(kind)
        return results

    async def close(self) -> None:
        await asyncio.gather(*(worker.kill() for worker in self._workers))
