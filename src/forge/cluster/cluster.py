"""The hosts of a program: its own, and those that a launcher provides."""

import asyncio
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.config import reload_config_from_env
from monarch._src.actor.bootstrap import attach_to_workers

from forge import clock
from forge.cluster.hosts import Host
from forge.cluster.launchers import Deadline, MeshRequest, load_launcher
from forge.cluster.launchers.slurm_commands import own_deadline
from forge.cluster.lease import Lease, fingerprint
from forge.cluster.monarch_setup import own_host_mesh
from forge.cluster.tls import Authority, Identity
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError, RunError

_ATTACH_S = 60


class Cluster:
    def __init__(
        self,
        config: ProvisionerConfig,
        folder: Path | None,
        say: Callable[[str], None],
        on_loss: Callable[[Host], None],
    ) -> None:
        """`folder` is shared with the hosts, and gets a folder for each mesh."""
        self.own_host = Host.here()
        self._config, self._folder, self._say, self._on_loss = config, folder, say, on_loss
        self._launcher = load_launcher(config)
        self._authority = Authority(config.authority) if self._launcher and config.transport == "tls" else None
        self._meshes: dict[str, asyncio.Future[list[Host]]] = {}
        self._shared: dict[str, Sequence[Path]] = {}
        self._addresses: dict[str, list[str]] = {}
        """Each mesh's addresses, from when the launcher gives them."""
        self._taking: dict[str, asyncio.Future[Host]] = {}
        self._leases: dict[Host, Lease] = {}
        self._added: set[Host] = set()
        self._attached: dict[tuple[Host, ...], Any] = {}

    @property
    def is_local(self) -> bool:
        return self._launcher is None

    async def acquire(self, sizes: Mapping[str, int], shared: Sequence[Path] = ()) -> dict[str, list[Host]]:
        """That many hosts for each name, all of which see the paths `shared` as this one does.

        A name keeps its hosts. With the local launcher they are all this one.
        """
        if not self._launcher:
            return {name: [self.own_host] * size for name, size in sizes.items()}
        self._launcher.check(sizes)
        for name in sizes.keys() - self._meshes.keys():
            self._shared[name], self._addresses[name] = shared, []
            self._meshes[name] = asyncio.ensure_future(self._start(name, sizes[name], self._say, None))
        meshes = dict(zip(sizes, await asyncio.gather(*map(self._meshes.__getitem__, sizes)), strict=True))
        for name, hosts in meshes.items():
            if len(hosts) < sizes[name]:
                raise InputError(f"the mesh {name} has {len(hosts)} hosts, and cannot grow to {sizes[name]}")
        return meshes

    async def add_hosts(self, name: str, number: int, say: Callable[[str], None]) -> list[Host]:
        """More for a mesh that has been acquired. Each is asked for by itself, so that it can be given back."""

        async def add() -> Host:
            (host,) = await self._start(name, 1, say, tuple(self._held(name)))
            return host

        for address in self._taking.keys() - {held for mesh in self._addresses for held in self._held(mesh)}:
            del self._taking[address]  # Its host was lost, unfit or given back, and may be taken anew.
        self._addresses = {mesh: [one for one in own if one in self._taking] for mesh, own in self._addresses.items()}
        known, starts = set(self._leases), [asyncio.ensure_future(add()) for _ in range(number)]
        try:
            return await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
            self._added |= self._leases.keys() - known

    def give_back_added(self, keep: Collection[Host]) -> None:
        """Release hosts that `add_hosts` got. A scheduler's worker then exits, which ends its job."""
        for host in self._added.difference(keep):
            self._added.remove(host)
            self._leases[host].release()

    def live_hosts(self, name: str) -> list[Host] | None:
        """A mesh's hosts that are neither lost nor given back. None if the launcher provides no such mesh."""
        if name not in self._addresses:
            return None
        return [self._taking[address].result() for address in self._held(name) if self._taking[address].done()]

    async def deadline(self) -> Deadline | None:
        """The earliest time limit, as it is now, of the launcher's jobs and of a SLURM job that this process is in."""
        found = [await asyncio.to_thread(own_deadline)]
        if look := getattr(self._launcher, "deadline", None):
            found.append(await look())
        return min(filter(None, found), key=lambda deadline: deadline.end, default=None)

    async def host_mesh(self, hosts: Sequence[Host]) -> Any:
        """Monarch's mesh of these hosts."""
        if not (urls := [host.url for host in hosts if host.url]):
            return own_host_mesh()
        if (key := tuple(hosts)) not in self._attached:
            # Monarch takes its certificates from the environment, and `ca` must have this value whatever they are.
            self._attached[key] = attach_to_workers(workers=urls, ca="trust_all_connections")
        try:
            # Spawning on a mesh that fails to attach would end Monarch's client.
            await clock.wait_for(self._attached[key].initialized, _ATTACH_S)
        except (RuntimeError, TimeoutError):
            raise RunError(
                f"the workers of {', '.join(host.name for host in hosts)} answer, but Monarch at {', '.join(urls)} "
                "does not; the controller and all hosts must be able to reach each other on any TCP port"
            ) from None
        return self._attached[key]

    def lease(self, host: Host) -> Lease | None:
        return self._leases.get(host)

    async def release(self) -> None:
        starts: list[asyncio.Future[Any]] = [*self._meshes.values(), *self._taking.values()]
        for start in starts:
            start.cancel()
        await asyncio.gather(*starts, return_exceptions=True)
        for lease in self._leases.values():
            lease.release()
        if self._launcher:
            await self._launcher.stop()

    def _held(self, name: str) -> list[str]:
        """The addresses of a mesh whose hosts are leased, or about to be."""

        def is_held(taking: asyncio.Future[Host]) -> bool:
            if not taking.done():
                return True
            return not taking.cancelled() and not taking.exception() and self._leases[taking.result()].is_held

        return [address for address in self._addresses[name] if is_held(self._taking[address])]

    async def _start(
        self, name: str, size: int, say: Callable[[str], None], held: tuple[str, ...] | None
    ) -> list[Host]:
        assert self._launcher
        parent = (self._folder or Path(".forge")).resolve()
        parent.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-hosts-", dir=parent))
        # A host that finds this file with this content shares the folder, and has not just one of the same name.
        (probe := folder / "probe").write_text(uuid.uuid4().hex)
        prints = {str(path): fingerprint(str(path)) for path in (Path.cwd(), *self._shared[name], probe)}
        addresses = await self._launcher.start(MeshRequest(name, size, folder, self._config, say, held))
        if again := set(addresses).intersection(self._addresses[name]):
            raise InputError(f"the mesh {name} cannot grow: the launcher offers {again.pop()}, which it has")
        self._addresses[name] += addresses
        for address in addresses:
            if address not in self._taking:  # Two meshes may list one host.
                self._taking[address] = asyncio.ensure_future(self._take(address, name, prints))
        return await asyncio.gather(*(self._taking[address] for address in addresses))

    async def _take(self, address: str, mesh: str, shared: Mapping[str, Any]) -> Host:
        tls = Identity(self._authority).context(server=False) if self._authority else None
        lease = await Lease.take(address, mesh, tls, shared, self._config.env)
        taken = lease.host.name in (self.own_host.name, *(h.name for h in self._leases if self._leases[h].is_held))
        host = replace(lease.host, name=address) if taken else lease.host
        lease.on_loss = partial(self._on_loss, host)
        self._leases[host] = lease
        if len(self._leases) == 1:
            _listen_on(lease.own_address, self._authority.path if self._authority else None)
        return host


@cache  # Keeps the identity for as long as the process, which is how long Monarch listens.
def _listen_on(address: str, authority: Path | None) -> Identity | None:
    identity = Identity(Authority(str(authority)), address) if authority else None
    try:
        monarch.actor.enable_transport(f"{'tls' if identity else 'tcp'}://{address}:0")
    except RuntimeError:
        raise RunError("Monarch already listens elsewhere; get other hosts before starting any actor") from None
    os.environ.update(identity.environment() if identity else {})
    reload_config_from_env()
    return identity
