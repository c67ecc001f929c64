"""The controller's side of moving weights.

    push ──▶ the trainer is free ──▶ update: send ──▶ one replica of each host fetches ──▶ all its replicas load

Two snapshots live at most: the one that is served, which deltas and late replicas need, and the one on its way.
"""

import asyncio
import logging
import shutil
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from monarch.actor import ActorError

from forge.actors.rdma_probe import probe_rdma
from forge.cluster.hosts import Host, HostAllocation
from forge.config import env
from forge.controller import Provisioner
from forge.controller.handles import ActorHandle
from forge.controller.replica import Replica, ReplicaFailure
from forge.controller.replica_set import TRIES, ReplicaSet
from forge.controller.restarts import FaultEvent, Restarts
from forge.errors import RunError
from forge.observability import Reduce, record_metric
from forge.weights.channel import ChannelSpec
from forge.weights.manifest import Manifest, MissingBase, WeightsError


@dataclass(frozen=True)
class Snapshot:
    version: int
    publication: int
    """Never used twice, as `version` is when the trainer goes back to an earlier step."""


class WeightSync:
    """Call `start`, and `connect` once the roles are up."""

    def __init__(
        self,
        provisioner: Provisioner,
        channel: ChannelSpec,
        folder: Path,
        trainer_hosts: Sequence[Host],
        trainer_procs: int,
        policy_hosts: Sequence[Host],
        warn: Callable[[str], None],
        restarts: Restarts | None = None,
    ) -> None:
        """`folder` is for DCP files, and is removed. `policy_hosts` are probed; `catch_up` adds each replica."""
        self.channel = replace(channel, folder=folder.resolve())
        self._folder = folder
        self._provisioner = provisioner
        self._readers = [*policy_hosts, *trainer_hosts]
        self._replicas: list[Replica] = []  # On each host the first of them fetches.
        self._served: Snapshot | None = None
        self._publisher: Any = None  # The trainer's replica that took the last snapshot.
        self._volume_hosts = [provisioner.own_host] if channel.one_volume else trainer_hosts
        procs = 1 if channel.one_volume else trainer_procs
        self._volumes = ReplicaSet(provisioner, "storage_volume", self._open_store, restarts, procs=procs)
        self._warn = warn
        self._restarts = restarts
        self._publications = count()
        self._room = asyncio.Event()
        self._room.set()
        self._moving = asyncio.Lock()
        self._sending = asyncio.Lock()
        # What the store holds, by publication and base.
        self._sent: dict[tuple[int, int | None], Manifest] = {}

    async def start(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.reset())
            tasks.create_task(self._probe())

    def connect(self, trainer: ActorHandle) -> None:
        self._trainer = trainer

    async def reset(self) -> None:
        """Forget every snapshot, which has gone with the trainer's processes, and start an empty store."""
        async with self._moving:
            self._served = None
            self._room.set()
        if self.channel.transport == "torchstore":
            await self._volumes.shutdown()
            await self._volumes.add(0, [HostAllocation(host) for host in self._volume_hosts])
        else:
            await self._open_store(None)

    async def _open_store(self, volumes: Replica | None) -> None:
        """Under a new name, in place of any earlier one. What is needed is sent again."""
        name = f"forge_{uuid.uuid4().hex[:8]}"
        if volumes:
            ends = filter(None, (self._publisher, *self._replicas))
            await asyncio.gather(*(end.call("give_up_on", self.channel) for end in ends), return_exceptions=True)
            # It loads torch, which would keep the controller from all else for seconds.
            module = await asyncio.to_thread(import_module, "forge.weights.torchstore")
            await volumes.wait("start_store", [module.start_store(name, volumes.mesh)])
        async with self._moving:
            self.channel = replace(self.channel, store_name=name)
            self._sent.clear()
            await asyncio.to_thread(self.remove_files)
            if self.channel.transport == "dcp":
                (self._folder / name).mkdir(parents=True)

    def remove_files(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    async def push(self) -> Snapshot:
        """Snapshot the trainer's weights, once the `update` of the last snapshot has ended."""
        while not self._room.is_set():
            await self._room.wait()
        self._room.clear()
        publication, self._publisher = next(self._publications), self._trainer.replica_set.choose()
        try:
            versions = await self._publisher.call("push_weights", publication)
        except BaseException:
            self._room.set()
            raise
        return Snapshot(versions[0], publication)

    async def update(self, snapshot: Snapshot) -> None:
        """Have every replica serve a snapshot, then free all others."""
        try:
            await self._despite_faults(partial(self._update, snapshot))
        finally:
            self._room.set()

    async def catch_up(self, replica: Replica) -> None:
        """Give a new replica of the policy the weights that the others serve, and all later ones."""
        async with self._moving:
            self._replicas = [*(other for other in self._replicas if other.healthy), replica]
            if not self._served:
                return
            publisher = self._publisher
        try:
            await self._despite_faults(partial(self._catch_up, replica))
        except (ActorError, RunError):
            if publisher.healthy:  # Or else the roll-back gives it weights, before any prompt is admitted.
                raise

    async def _despite_faults(self, move: Callable[[], Awaitable[None]]) -> None:
        """Try again without the replicas that have died, or with a new store. A dead trainer is not for it to cure."""
        errors = 0
        while True:
            volumes = [await self._volumes.wait_for_one()] if self._volumes.allocations else []
            async with self._moving:
                self.channel = replace(self.channel, folder=self._folder.resolve())  # It may have been renamed.
                involved = [*volumes, *(replica for replica in self._replicas if replica.healthy)]
                try:
                    return await move()
                except (ActorError, ReplicaFailure) as error:
                    await asyncio.gather(*(replica.probe() for replica in (self._publisher, *involved)))
                    errors += all(replica.healthy for replica in involved)
                    if errors == TRIES or not self._publisher.healthy:
                        raise
                    self._sent.clear()
                    logging.getLogger("forge").warning("the weights are moved again, after: %s", error)
                    if self._restarts and isinstance(error, ActorError):
                        text = f"the weights are moved again, after {error.exception!r}"
                        self._restarts.tell(FaultEvent("retried", "weight_sync", 0, text))

    async def _update(self, snapshot: Snapshot) -> None:
        base = self._served.publication if self._served and self.channel.delta else None
        await self._send(snapshot, base)
        # Every host ends before an error is raised, so that none still fetches when the next update begins.
        deliveries = (self._deliver(snapshot, base, own[0], own) for own in self._by_host().values())
        for error in filter(None, await asyncio.gather(*deliveries, return_exceptions=True)):
            raise error
        self._served = snapshot
        self._sent = {key: sent for key, sent in self._sent.items() if key[0] == snapshot.publication}
        await self._publisher.call("release_weights", snapshot.publication)

    async def _catch_up(self, replica: Replica) -> None:
        if self._served and replica.healthy:
            # A host that still holds the version fetches nothing, so nothing more need be sent for it.
            base = next((base for own, base in self._sent if own == self._served.publication), None)
            await self._deliver(self._served, base, self._by_host()[replica.allocations[0].host][0], [replica])

    def _by_host(self) -> dict[Host, list[Replica]]:
        by_host: dict[Host, list[Replica]] = {}
        for replica in self._replicas:
            if replica.healthy:
                by_host.setdefault(replica.allocations[0].host, []).append(replica)
        return by_host

    async def _deliver(self, snapshot: Snapshot, base: int | None, fetcher: Replica, replicas: list[Replica]) -> None:
        """Bring a snapshot to one host. What arrives damaged is sent once more, whole."""
        damaged = False
        while True:
            sent = await self._send(snapshot, base)
            try:
                (fetched,) = await fetcher.call("fetch_weights", self.channel, sent)
                break
            except ActorError as error:
                if not isinstance(cause := error.exception, WeightsError):
                    raise
                if not isinstance(cause, MissingBase):
                    name = fetcher.allocations[0].host.name
                    if damaged:
                        raise RunError(f"the weights did not reach {name} in two tries: {cause}") from None
                    self._warn(f"the weights for {name} are sent again: {cause}")
                    if self._sent.get((snapshot.publication, base)) is sent:
                        del self._sent[snapshot.publication, base]
                    damaged = True
                base = None
        loads = (replica.call("update_weights", fetched) for replica in replicas)
        for result in await asyncio.gather(*loads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _send(self, snapshot: Snapshot, base: int | None) -> Manifest:
        """Once, however many hosts ask."""
        async with self._sending:
            if (key := (snapshot.publication, base)) not in self._sent:
                self._sent[key] = Manifest.merge(await self._publisher.call("send_weights", self.channel, *key))
                record_metric("weight_sync/bytes", self._sent[key].nbytes, Reduce.SUM)
            return self._sent[key]

    async def _probe(self) -> None:
        if not self.channel.rdma or not any(host.rdma for host in (*self._volume_hosts, *self._readers)):
            return
        if failure := await probe_rdma(self._provisioner, self._volume_hosts, self._readers):
            if env.RDMA.value():
                raise RunError(f"{env.RDMA.name}=1, but {failure}. Unset it to fall back to RPC")
            self._warn(f"the weights go through TorchStore over RPC, as {failure}")
            self.channel = replace(self.channel, rdma=False)
