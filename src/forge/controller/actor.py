"""The base class of Forge's actors, and the options that start one."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from forge.cluster.hosts import GpuPool, HostAllocation
from forge.controller.handles import ActorHandle, Service
from forge.controller.provisioner import Provisioner, allocations_in_use
from forge.controller.replica import Replica
from forge.controller.replica_set import ReplicaSet
from forge.controller.restarts import Restarts
from forge.controller.rpc import Ranks, RpcServer
from forge.errors import InputError


class ForgeActor(RpcServer):
    """A Monarch actor that starts with `options(...).as_actor(...)` or `.as_service(...)`."""

    @classmethod
    def options(cls, **options: Any) -> "Options":
        """Takes the fields of `Options`."""
        return Options(cls, **options)

    def setup(self) -> Any:
        """Runs after the constructor and before any call. It may be async if the endpoints are."""

    def teardown(self) -> Any:
        """Runs at `shutdown()` of an idle actor. It may be async if the endpoints are."""


@dataclass(frozen=True)
class Options:
    actor_class: type[ForgeActor]
    procs: int = 1
    """Ranks on each of a replica's hosts. With several in all, `init_process_group()` works in them."""
    num_replicas: int = 1
    with_gpus: bool = False
    """Give each replica a GPU for each rank. Its ranks see them all, and take theirs by LOCAL_RANK."""
    hosts: int | None = None
    """Hosts for each replica, from the provisioner's launcher. Default: the controller's own."""
    mesh_name: str | None = None
    """Actors with one name share hosts. Default: the role."""
    threads: int | None = None
    """CPU threads for each rank. Default: the cores, divided among these processes."""
    role: str | None = None
    """The name in logs and messages. Default: the class's."""
    allocations: Sequence[Sequence[HostAllocation]] | None = None
    """The exact hosts and GPUs of each replica, in place of `num_replicas`, `hosts` and `with_gpus`."""
    restarts: Restarts | None = None
    """Restart replicas that fail, and make their calls again. Default: they stay dead."""
    prepare: Callable[[Replica], Awaitable[None]] | None = None
    """Gives a replica its state, after each `setup` and before any other call."""
    repeatable: bool = True
    """False for an actor whose state a restart loses, so that its calls must fail and not be made again."""

    def __post_init__(self) -> None:
        for name in ("procs", "num_replicas", "hosts"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name}={value} must be at least 1")

    async def as_actor(self, *args: Any, **kwargs: Any) -> ActorHandle:
        """Start one actor mesh. The arguments go to the constructor."""
        if self.num_replicas != 1:
            raise ValueError(f"an actor has one replica; use as_service for num_replicas={self.num_replicas}")
        return ActorHandle(self.actor_class, await self._start_all(args, kwargs), self.repeatable)

    async def as_service(self, *args: Any, **kwargs: Any) -> Service:
        """Start the replicas side by side. The arguments go to each constructor."""
        return Service(self.actor_class, await self._start_all(args, kwargs))

    async def _start_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ReplicaSet:
        provisioner = Provisioner.current()
        role = self.role or self.actor_class.__name__
        allocations = self.allocations or await self._find_allocations(provisioner, role)
        ranks_on = Counter(
            allocation.host for replica in allocations for allocation in replica for _ in range(self.procs)
        )
        threads = self.threads or max(1, min(host.cores // ranks for host, ranks in ranks_on.items()))

        async def set_up(replica: Replica) -> None:
            await replica.rendezvous()
            await replica.ask_sidecars("expect_imports")
            actors = replica.mesh.spawn(replica.name + "actor", self.actor_class, *args, **kwargs)
            replica.actors = Ranks(actors, self.actor_class)
            await replica.call("setup")
            await replica.ask_sidecars("freeze_heap")
            replica.track()
            if self.prepare:
                await self.prepare(replica)

        replica_set = ReplicaSet(provisioner, role, set_up, self.restarts, procs=self.procs, threads=threads)
        starts = [asyncio.ensure_future(replica_set.add(index, own)) for index, own in enumerate(allocations)]
        try:
            await asyncio.gather(*starts)
        except Exception:
            for task in starts:
                task.cancel()
            await asyncio.gather(
                *map(replica_set.remove, list(replica_set.allocations)), return_exceptions=True
            )  # The first cause stands.
            raise
        return replica_set

    async def _find_allocations(self, provisioner: Provisioner, role: str) -> list[list[HostAllocation]]:
        name, each = self.mesh_name or role, self.hosts or 1
        hosts = [provisioner.own_host] * self.num_replicas
        if each > 1 and provisioner.cluster.is_local:
            raise InputError(f"the mesh {name} asks for {each} hosts, but the local launcher has only this one")
        if self.hosts:
            hosts = (await provisioner.cluster.acquire({name: each * self.num_replicas}))[name]
        pool = GpuPool(allocations_in_use())
        allocations = [pool.take(host, self.procs, role) if self.with_gpus else HostAllocation(host) for host in hosts]
        return [allocations[i * each : (i + 1) * each] for i in range(self.num_replicas)]
