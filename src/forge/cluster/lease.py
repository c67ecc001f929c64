"""The controller's hold on a worker's host: what the two compare before a run, and say to each other as JSON Lines."""

import asyncio
import hashlib
import json
import os
import socket
import ssl
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import forge
from forge import clock
from forge.cluster.hosts import Gpu, Host
from forge.cluster.process_tree import State
from forge.errors import InputError, RunError

DEFAULT_PORT = 26600
MAX_MESSAGE_BYTES = 16 << 20

# The kernels probe each other, so a busy process keeps its lease, and a host that has vanished loses it in 20 s.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 3, socket.TCP_USER_TIMEOUT: 20_000}
_COMPARED_BYTES = 1 << 20

_CONNECT_S = 20
_ANSWER_S = 120
# Several times what a worker needs to kill processes.
_SILENCE_S = 60


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.own_address: str = connection.getsockname()[0]
        self.peer_address: str = writer.get_extra_info("peername")[0]

    def send(self, **message: Any) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        """The next message, or None once the connection has ended, in whatever way."""
        try:
            message = json.loads(await self._reader.readline())
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) else None

    @property
    def is_closed(self) -> bool:
        return self._writer.is_closing()

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Close without waiting for the other end."""
        self._writer.transport.abort()


def split_address(text: str) -> tuple[str, int]:
    """`host` or `host:port`."""
    host, _, port = text.partition(":")
    if not host or (port and not (port.isdecimal() and int(port) < 1 << 16)):
        raise InputError(f"{text!r} is not an address; write host or host:port, with a name or an IPv4 address")
    return host, int(port or DEFAULT_PORT)


def version() -> str:
    """Forge's version with a digest of the source, since checkouts of different commits share a version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(forge.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return (
        f"Forge {metadata.version('forge-rl')}+{digest.hexdigest()[:8]} on Monarch {metadata.version('torchmonarch')}"
    )


def fingerprint(path: str) -> str | None:
    """Tells a file from another under the same name, by its size and its start. None if it cannot be read."""
    try:
        if os.path.isdir(path):
            return "a folder"
        with open(path, "rb") as file:
            return f"{os.fstat(file.fileno()).st_size} {hashlib.sha256(file.read(_COMPARED_BYTES)).hexdigest()}"
    except OSError:
        return None


# A host may be taken days into a run, when the source on disk is no longer what the controller runs.
_own_version = cache(version)


class Lease:
    def __init__(self, wire: Wire, host: Host) -> None:
        self.host = host
        self.own_address = wire.own_address
        """The controller's, as this host sees it."""
        self.on_loss: Callable[[], None] = lambda: None
        self._wire = wire
        self._released = False
        self._numbers = count()
        self._asked: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._listening = asyncio.ensure_future(self._listen())

    @staticmethod
    async def take(
        address: str, mesh: str, tls: ssl.SSLContext | None, shared: Mapping[str, Any], env: Mapping[str, str]
    ) -> "Lease":
        """`shared` has the fingerprint of each path that the host must see as the controller does."""
        who = f"the host {address} of the mesh {mesh}"
        connecting = asyncio.open_connection(
            *split_address(address), ssl=tls, family=socket.AF_INET, limit=MAX_MESSAGE_BYTES
        )
        try:
            wire = Wire(*await clock.wait_for(connecting, _CONNECT_S))
        except ssl.SSLCertVerificationError:
            raise InputError(f"{who} has another TLS authority; copy provisioner.authority to it") from None
        except (ssl.SSLError, ConnectionResetError):
            raise InputError(f"{who} does not speak TLS; start its worker without --transport tcp") from None
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "no answer"
            raise RunError(f"{who} cannot be reached ({cause}); is `forge worker` running there?") from None
        try:
            wire.send(version=_own_version(), cwd=os.getcwd(), shared=shared, env=env)
            return Lease(wire, await _offered_host(wire, who, secure=tls is not None))
        except BaseException:
            wire.close()
            raise

    async def end(self, pids: Sequence[int]) -> None:
        """Have the worker kill these processes of the run and their children. A lost host has done so by itself."""
        await self._ask(end=pids)

    async def states(self, pids: Sequence[int]) -> list[State]:
        """The states of these processes of the run. A lost host gives none."""
        return (await self._ask(look=pids)).get("states", [])

    async def _ask(self, **question: Any) -> dict[str, Any]:
        """The worker's answer, which is empty once the host is lost."""
        if self._listening.done():
            return {}
        self._asked[number := next(self._numbers)] = answer = asyncio.get_running_loop().create_future()
        self._wire.send(id=number, **question)
        try:
            return await clock.wait_for(asyncio.shield(answer), _SILENCE_S)
        except TimeoutError:  # The worker is frozen, and only its kernel keeps the connection up.
            self._wire.abort()
            return await answer

    def release(self) -> None:
        self.on_loss = lambda: None
        self._released = True
        self._wire.close()

    @property
    def is_held(self) -> bool:
        return not self._released and not self._listening.done()

    async def _listen(self) -> None:
        try:
            while message := await self._wire.receive():
                self._asked.pop(message["id"]).set_result(message)
            self.on_loss()
        finally:
            for answer in self._asked.values():
                if not answer.done():
                    answer.set_result({})


async def _offered_host(wire: Wire, who: str, secure: bool) -> Host:
    try:
        answer = await clock.wait_for(wire.receive(), _ANSWER_S)
    except TimeoutError:
        raise RunError(f"{who} did not answer for {_ANSWER_S} s") from None
    if not answer:
        hint = "its output may say why" if secure else "it may demand TLS, which provisioner.transport=tcp turns off"
        raise RunError(f"{who} hung up; {hint}")
    if problem := answer.get("problem"):
        raise InputError(f"{who} {problem}")
    fields = answer["host"]
    gpus = tuple(Gpu(**gpu | {"cores": tuple(gpu["cores"])}) for gpu in fields["gpus"])
    return Host(**fields | {"gpus": gpus, "packages": frozenset(fields["packages"])})
