"""How a command reaches a live run: through files in a folder that only the run's owner can open.

So it works from any host that shares the filesystem, and the run listens on no port for it.
"""

import asyncio
import json
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from forge.clock import Stopwatch
from forge.errors import InputError, RunError

FOLDER = ".control"

_LOOK_EVERY_S = 1
# A lock would not show on other hosts, so the controller keeps rewriting a file. NFS may show an old one for a minute.
_PULSE, _SILENCE_S = "pulse", 90
_ERRORS = {kind.__name__: kind for kind in (InputError, RunError)}


@dataclass(frozen=True)
class ControlRequest:
    content: dict[str, Any]
    path: Path

    def say(self, text: str) -> None:
        """Tell the sender what it is waiting for."""
        self.reply(news=text)

    def reply(self, **reply: str) -> None:
        with suppress(OSError):
            if self.path.exists():
                _write(self.path.with_suffix(".reply"), reply)

    async def withdrawn(self) -> None:
        """Wait until the sender has given up."""
        while self.path.exists():
            await asyncio.sleep(_LOOK_EVERY_S)


class ControlChannel:
    """The controller's end. It drops whatever an earlier run left."""

    def __init__(self, run: Path) -> None:
        self._folder = run / FOLDER
        self._looking = threading.Lock()  # A look outlives the task that was cancelled, and must leave no file.
        self.close()
        self._folder.mkdir(0o700)
        self._owner = self._folder.stat().st_uid  # As the filesystem knows this user.
        self._beat()

    def close(self) -> None:
        with self._looking:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def serve(self, handle: Callable[[ControlRequest], Awaitable[str]]) -> None:
        """Answer requests one at a time, in order, until cancelled. An error of `handle` goes to the sender alone."""
        seen: set[Path] = set()
        turn = asyncio.Lock()
        async with asyncio.TaskGroup() as tasks:
            while True:
                with suppress(OSError):  # A full disk, say, must not end the run.
                    for path in sorted(set(await asyncio.to_thread(self._look)) - seen):
                        seen.add(path)
                        tasks.create_task(self._answer(path, handle, turn))
                await asyncio.sleep(_LOOK_EVERY_S)

    def _look(self) -> list[Path]:
        with self._looking:
            self._beat()
            return list(self._folder.glob("*.request"))

    def _beat(self) -> None:
        _write(self._folder / _PULSE, {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()})

    async def _answer(self, path: Path, handle: Callable[[ControlRequest], Awaitable[str]], turn: asyncio.Lock) -> None:
        request = ControlRequest({}, path)
        if turn.locked():
            request.say("waiting for an earlier request")
        async with turn:
            try:
                request.reply(result=await handle(self._open(path)))
            except Exception as error:
                request.reply(error=str(error), kind=type(error).__name__)

    def _open(self, path: Path) -> ControlRequest:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_uid != self._owner:
                raise InputError("the request is not from the run's owner")
            return ControlRequest(json.load(file), path)


def ask(run: Path, content: dict[str, Any], say: Callable[[str], None]) -> str:
    """Send a request, and wait for the result or raise the run's error. `say` gets its news."""
    folder = run / FOLDER
    try:
        if not (run / "status.json").exists():
            raise InputError(f"{run} is not a run's output_dir")
        owner = folder.stat().st_uid
    except FileNotFoundError:
        raise _not_live(run) from None
    except OSError as error:
        raise InputError(f"{run} cannot be read: {error.strerror}") from None
    if owner != os.getuid():
        raise InputError(f"only the owner of the run in {run} can change it, who is the user {owner}")
    path, said = folder / f"{time.time_ns()}-{uuid.uuid4().hex}.request", None
    try:
        _write(path, content)
        for _ in _while_alive(folder):
            reply = _read(path.with_suffix(".reply"))
            if "result" in reply:
                return reply["result"]
            if "error" in reply:
                raise _ERRORS.get(reply["kind"], RunError)(reply["error"])
            if reply.get("news", said) != said:
                say(said := reply["news"])
    except OSError as error:
        if folder.exists():
            raise RunError(f"{folder} cannot be used: {error.strerror}") from None
    finally:
        for own in (path, path.with_suffix(".reply")):
            with suppress(OSError):
                own.unlink()
    raise _not_live(run)


def _while_alive(folder: Path) -> Iterator[None]:
    last, silence = None, Stopwatch()
    while folder.exists() and silence.elapsed() < _SILENCE_S:
        if (pulse := _read(folder / _PULSE)) != last:
            last, silence = pulse, Stopwatch()
        # Two containers may have one name and not see each other's processes, so a fresh pulse wins.
        is_here = pulse.get("host") == socket.gethostname()
        if is_here and silence.elapsed() > 3 * _LOOK_EVERY_S and not psutil.pid_exists(pulse["pid"]):
            return
        yield
        time.sleep(0.1)


def _not_live(run: Path) -> RunError:
    state = _read(run / "status.json").get("state")
    if state in ("finished", "failed", "stopped"):
        why = f"it has {state}"
    else:
        why = "its controller does not answer" if (run / FOLDER).exists() else "it is ending, or has not yet begun"
    return RunError(f"the run in {run} is not live: {why}")


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _write(path: Path, content: dict[str, Any]) -> None:
    """A reader sees all of it or nothing."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            json.dump(content, file)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
