"""The process that workers are forked from. It has imported their libraries, so that a worker takes milliseconds.

It never imports the user's own code, whose connections and other state no two workers may share. multiprocessing's
fork server would not do: a process has only one, and it leaves its children behind when the parent dies.
"""

import asyncio
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import psutil

from forge.config.user_code import library_modules
from forge.observability.logs import drop_unwritable_output
from forge.workers import process

# Less than the provisioner gives the children of a replica that has died.
_CLOSING_S = 2.5


@dataclass(frozen=True)
class Imports:
    """What a worker has imported, and the settings that its code may have changed for that."""

    modules: list[str]
    path: list[str]
    variables: dict[str, str]

    @classmethod
    def here(cls) -> "Imports":
        return cls(library_modules(), sys.path, dict(os.environ))


class ForkServer:
    """The pool's end. It starts the process when it is first needed, and again if that has been killed."""

    def __init__(self) -> None:
        self._imports: Imports | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()

    async def preload(self, imports: Imports) -> None:
        self._imports = imports
        with suppress(EOFError, OSError):  # Its successor is told.
            async with self._lock:
                await self._preload()

    async def fork(self, end: socket.socket) -> int:
        """The pid of a new worker, which answers on `end` and leads a process group."""
        async with self._lock:
            if self._process:
                with suppress(EOFError, OSError):
                    return await self._ask("fork", None, end)
            await self._start()
            await self._preload()
            return await self._ask("fork", None, end)

    async def wait(self, pid: int) -> int:
        """The status of a worker that has been killed. Until it is asked for, the pid is not used again."""
        async with self._lock:
            with suppress(EOFError, OSError):
                return await self._ask("wait", pid)
        return -signal.SIGKILL

    async def close(self) -> None:
        if self._process:
            with socket.socket(fileno=os.dup(self._connection.fileno())) as ours, suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)  # A thread may be reading.
            await self._process.wait()
            self._process = None

    async def _start(self) -> None:
        await self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", f"from {__name__} import main; main()", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # So that it outlives its role for a moment.
            )
        self._connection = Connection(ours.detach())

    async def _preload(self) -> None:
        if self._imports and not await self._ask("preload", self._imports):
            self._imports = None
            await self._start()

    async def _ask(self, command: str, argument: Any, end: socket.socket | None = None) -> Any:
        def exchange(connection: Connection) -> Any:
            connection.send((command, argument))
            if end:
                send_handle(connection, end.fileno(), 0)
            return connection.recv()

        return await asyncio.to_thread(exchange, self._connection)


def main() -> None:
    drop_unwritable_output()
    connection, workers, descriptor = Connection(int(sys.argv[1])), set[int](), None
    with suppress(EOFError, ConnectionError):
        while descriptor is None:
            match connection.recv():
                case "preload", imports:
                    connection.send(_preload(imports))
                case "wait", pid:
                    is_own = pid in workers  # Or else it is a predecessor's.
                    workers.discard(pid)
                    connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if is_own else -signal.SIGKILL)
                case "fork", _:
                    descriptor = recv_handle(connection)
                    if pid := os.fork():
                        os.setpgid(pid, pid)
                        workers.add(pid)
                        os.close(descriptor)
                        descriptor = None
                        connection.send(pid)
    connection.close()
    if descriptor is None:
        _end(workers)
        os._exit(0)
    if random := sys.modules.get("numpy.random"):  # Python reseeds its own after a fork.
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    sys.argv[1] = str(descriptor)
    process.serve(descriptor)


def _preload(imports: Imports) -> bool:
    """Whether it is still safe to fork: no library has started a thread, or opened a connection or a GPU."""
    descriptors, path, variables = psutil.Process().num_fds(), [*sys.path], dict(os.environ)
    sys.path[:] = imports.path
    os.environ.update(imports.variables)
    for name in imports.modules:
        with suppress(Exception):  # It may exist only by another module's doing.
            importlib.import_module(name)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(variables)
    gc.collect()
    gc.freeze()  # Or each worker's collections would copy every page.
    return threading.active_count() == 1 and psutil.Process().num_fds() <= descriptors


def _end(workers: set[int]) -> None:
    """The pool has gone. Each worker has a moment to close its environments."""
    deadline = time.monotonic() + _CLOSING_S
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    for pid in workers:
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline:
            time.sleep(0.005)
        os.killpg(pid, signal.SIGKILL)
    for pid in workers:
        os.waitpid(pid, 0)
