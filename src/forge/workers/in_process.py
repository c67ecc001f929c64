"""The stand-in for worker processes, in which `breakpoint()` works.

The main thread serves as the one worker of every pool, and the program that calls it runs in another thread. So the
user's code is called as in a worker, and a plain agent can wait for the endpoint. Nothing is ended for its time.
"""

import asyncio
import math
import os
import socket
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any, TypeVar

from forge.errors import InputError
from forge.observability.console import printable
from forge.workers.fork_server import ForkServer
from forge.workers.process import Answer, serve
from forge.workers.worker import TimeLimit, Worker, WorkerLost

T = TypeVar("T")

is_on = False
"""Set it before the user's code is first needed, to start no process for that code."""
_worker: Worker
_keys = count()


def run(program: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """As `asyncio.run`, for a program with worker pools. Call it in the main thread."""
    main_thread, stop = _MainThread(), Future[None]()

    async def beside() -> T:
        global _worker
        _worker = Worker(main_thread, (_Handlers, bool), TimeLimit(math.inf, ""))
        await _worker.started
        work = asyncio.create_task(program())
        asyncio.wrap_future(stop).add_done_callback(lambda _: work.cancel())
        try:
            return await work
        finally:
            _worker.hang_up()

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, beside())
        try:
            serve(descriptor := main_thread.descriptor.result())
        except BaseException:
            stop.set_result(None)
            raise
        finally:
            os.close(descriptor)
    return result.result()


def show_exception() -> None:
    """Call it where an exception of the user's code is caught. A run only counts those."""
    if is_on:
        if isinstance(sys.exception(), BdbQuit):
            raise SystemExit(1)
        _show_once(traceback.format_exc())


@cache
def _show_once(text: str) -> None:
    print(printable(text), end="", file=sys.stderr)


class _MainThread(ForkServer):
    """Where a `Worker` asks for a process, it gets the main thread, whose pid of 0 is never sent a signal."""

    def __init__(self) -> None:
        self.descriptor = Future[int]()

    async def fork(self, end: socket.socket) -> int:
        self.descriptor.set_result(os.dup(end.fileno()))
        return 0

    async def wait(self, pid: int) -> int:
        return 1


class _Handlers(dict[int, Any]):
    """The handler of each pool."""

    def add(self, key: int, make: Callable[[], Any]) -> InputError | None:
        try:
            self[key] = make()
        except InputError as refusal:
            return refusal
        return None

    def call(self, key: int, method: str, *arguments: Any) -> Any:
        return getattr(self[key], method)(*arguments)

    async def close(self, lease: int) -> None:
        for handler in self.values():
            if hasattr(handler, "close"):
                await handler.close(lease)

    async def close_all(self) -> None:
        for handler in self.values():
            if hasattr(handler, "close_all"):
                await handler.close_all()


class InProcessWorker:
    """What a pool and its leases use of a `Worker`."""

    is_surplus = False

    def __init__(self) -> None:
        self._key = next(_keys)

    async def start(self, make: Callable[[], Any]) -> None:
        (answer,) = await _worker.call("add", [(self._key, make)], False)
        if refusal := answer if isinstance(answer, WorkerLost) else answer.result:
            raise refusal

    @property
    def is_dead(self) -> bool:
        return _worker.is_dead

    async def call(self, method: str, calls: Sequence[tuple[Any, ...]], *options: Any) -> list[Answer | WorkerLost]:
        """A call cannot be interrupted, so one that is cancelled is not waited for."""
        return await asyncio.shield(_worker.call("call", [(self._key, method, *own) for own in calls], *options))

    def release(self, lease: int) -> None:
        _worker.release(lease)
