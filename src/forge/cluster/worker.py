"""Lends this host to one controller at a time.

A controller holds its lease by holding a connection. The worker starts a Monarch host for it, and when the
connection ends, however it ends, kills that host with all that it started. Monarch itself would leave them for minutes.
"""

import asyncio
import os
import signal
import socket
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from forge import clock
from forge.cluster.hosts import Host
from forge.cluster.lease import MAX_MESSAGE_BYTES, Wire, fingerprint, version
from forge.cluster.process_tree import ProcessTree, state_of
from forge.cluster.tls import Authority, Identity
from forge.errors import InputError, RunError

_GREETING_S = 30
# Longer than it takes to clear a run away, so that the next can follow at once.
_HANDOVER_S = 10
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")

# Ends with its input, and so with the worker. Monarch's processes end with their host.
_MONARCH_HOST = """
import os, sys
from monarch._src.actor.bootstrap import start_worker_loop_forever
ready = os.dup(1)
os.dup2(2, 1)
start_worker_loop_forever(address=sys.argv[1], ca="trust_all_connections")
os.write(ready, b"!")
sys.stdin.read()
os._exit(0)
"""


class Worker:
    def __init__(self, authority: Authority | None, say: Callable[[str], None]) -> None:
        """With no authority the worker speaks plain TCP, and runs anyone's code."""
        self._authority = authority
        self._say = say
        self._caches = _local_caches()
        self._held = asyncio.Lock()
        self._holder = ""
        self._leases: set[asyncio.Task[Any]] = set()
        self._was_leased, self._was_released = asyncio.Event(), asyncio.Event()

    async def serve(self, address: str, port: int, announce: Path | None, once_within_s: float | None) -> None:
        """Serve until a signal; or with `once_within_s`, for one lease, which must begin within that time."""
        identity = Identity(self._authority) if self._authority else None
        context = identity.context(server=True) if identity else None
        try:
            server = await asyncio.start_server(
                self._attend, address, port, ssl=context, family=socket.AF_INET, limit=MAX_MESSAGE_BYTES
            )
        except OSError as error:
            raise InputError(f"cannot listen on {address}:{port}: {error.strerror}") from None
        name = f"{socket.gethostname() if address == '0.0.0.0' else address}:{server.sockets[0].getsockname()[1]}"
        self._say(f"listening on {name}" + (f", with the authority {self._authority.path}" if self._authority else ""))
        if announce:
            partial = announce / f".{uuid.uuid4().hex}"
            partial.write_text(name)
            partial.rename(announce / f"{partial.name[1:]}.address")

        waiting = asyncio.ensure_future(self._wait_for_the_end(once_within_s))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, waiting.cancel)
        with suppress(asyncio.CancelledError):
            await waiting
        server.close()
        for lease in self._leases:
            lease.cancel()
        await asyncio.gather(*self._leases, return_exceptions=True)

    async def _wait_for_the_end(self, once_within_s: float | None) -> None:
        if once_within_s is None:
            await asyncio.Future()
        else:
            try:
                await clock.wait_for(self._was_leased.wait(), once_within_s)
            except TimeoutError:
                raise RunError(f"no controller came within {once_within_s:g} s") from None
            await self._was_released.wait()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        wire, task = Wire(reader, writer), asyncio.current_task()
        assert task
        self._leases.add(task)
        try:
            if request := await clock.wait_for(wire.receive(), _GREETING_S):
                if problem := _objection(request) or await self._take(wire.peer_address):
                    self._say(f"refused {wire.peer_address}: this host {problem}")
                    wire.send(problem=problem)
                else:
                    await self._lend(wire, request)
        except (TimeoutError, asyncio.CancelledError):
            pass
        finally:
            wire.close()
            self._leases.discard(task)

    async def _take(self, holder: str) -> str | None:
        try:
            await clock.wait_for(self._held.acquire(), _HANDOVER_S)
        except TimeoutError:
            return f"is in use by a run on {self._holder}"
        self._holder = holder
        return None

    async def _lend(self, wire: Wire, request: dict[str, Any]) -> None:
        self._was_leased.set()
        self._say(f"serving a run on {wire.peer_address}")
        try:
            identity = Identity(self._authority, wire.own_address) if self._authority else None
            url, monarch = await self._start_monarch(wire.own_address, identity, request)
            try:
                host = replace(Host.here(wire.own_address), url=url)
                if not (monarch.stdout and await monarch.stdout.read(1)):
                    wire.send(problem="could not start Monarch; the worker's output says why")
                    return
                wire.send(host=asdict(host) | {"packages": sorted(host.packages)})
                await _obey(wire, monarch)
            finally:
                await ProcessTree([monarch.pid, *_children(monarch.pid)]).end()
        finally:
            self._say("the run has gone, and so have its processes")
            self._held.release()
            self._was_released.set()

    async def _start_monarch(
        self, address: str, identity: Identity | None, request: dict[str, Any]
    ) -> tuple[str, asyncio.subprocess.Process]:
        prefix = f"{'tls' if identity else 'tcp'}://{address}"
        # Without this, Monarch's processes would open their own channels at the controller's address.
        environment = self._caches | os.environ | request["env"] | {"HYPERACTOR_MESH_DEFAULT_TRANSPORT": f"{prefix}:0"}
        with socket.create_server((address, 0)) as listener:
            monarch = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _MONARCH_HOST, f"{prefix}:fd{listener.fileno()}"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=[listener.fileno()],
                cwd=request["cwd"],
                env=environment | (identity.environment() if identity else {}),
                start_new_session=True,
            )
            return f"{prefix}:{listener.getsockname()[1]}", monarch


async def _obey(wire: Wire, monarch: asyncio.subprocess.Process) -> None:
    """Look at processes of the run or end them, as the controller asks, until it goes or the Monarch host dies."""

    async def answer(message: dict[str, Any]) -> None:
        if "end" in message:
            await ProcessTree(set(message["end"]) & set(_children(monarch.pid))).end()
        while state_of(monarch.pid) == "frozen" and not wire.is_closed:  # Silence makes the controller give it up.
            await asyncio.sleep(0.2)
        wire.send(id=message["id"], states=[*map(state_of, message.get("look", ()))])

    death = asyncio.ensure_future(monarch.wait())
    death.add_done_callback(lambda _: wire.close())
    async with asyncio.TaskGroup() as answers:
        while message := await wire.receive():
            answers.create_task(answer(message))
        wire.close()


def _children(pid: int) -> list[int]:
    with suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def _objection(request: dict[str, Any]) -> str | None:
    """Why this host cannot serve a run, as the end of a sentence about it."""
    if request.get("version") != (own := version()):
        return f"has {own}, and the controller has {request.get('version')}; install the same on both"
    for path, expected in request["shared"].items():
        if (found := fingerprint(path)) != expected:
            return (
                f"{'has another' if found else 'cannot read'} {path}; the working directory, the model, data, reward "
                "files and output_dir must be on a filesystem that all hosts share"
            )
    return None


def _local_caches() -> dict[str, str]:
    """Compilers cache under the home folder by default, where hosts that share it trip over each other's files."""
    root = Path(tempfile.gettempdir(), f"forge-cache-{os.getuid()}-{socket.gethostname()}")
    root.mkdir(0o700, exist_ok=True)
    if (status := root.lstat()).st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o022:
        raise InputError(f"{root} would hold compiled code, and others can write to it; remove it, or set TMPDIR")
    return {name: str(root / name.lower()) for name in _CACHES}
