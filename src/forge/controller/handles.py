"""What `as_actor` and `as_service` return: the endpoints of one actor mesh, or of several replicas of one."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any

from monarch.actor import ValueMesh

from forge.controller.replica import Replica
from forge.controller.replica_set import ReplicaSet


def require_endpoint(actor_class: type, name: str) -> None:
    if not hasattr(getattr(actor_class, name, None), "_method"):
        raise AttributeError(f"{actor_class.__name__} has no endpoint {name}")


class ActorEndpoint:
    def __init__(self, replica_set: ReplicaSet, name: str, repeatable: bool) -> None:
        self._replica_set = replica_set
        self._name = name
        self._repeatable = repeatable

    async def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call every rank, and return Monarch's `ValueMesh` of their results."""
        shape = (await self._replica()).mesh.extent.region.as_shape()
        return ValueMesh(shape, await self._call(args, kwargs))

    async def call_one(self, *args: Any, **kwargs: Any) -> Any:
        """Call the actor's only rank."""
        if (ranks := len((await self._replica()).processes)) != 1:
            raise ValueError(f"{self._replica_set.role} has {ranks} ranks; use call, not call_one")
        return (await self._call(args, kwargs))[0]

    async def scatter(self, values: Sequence[Any]) -> list[Any]:
        """Call each rank with its own one of `values`, and return the results in rank order. It is never repeated."""
        replica = await self._replica()
        if len(values) != len(replica.processes):
            raise ValueError(
                f"{self._replica_set.role} has {len(replica.processes)} ranks, and got {len(values)} values"
            )
        return await replica.scatter(self._name, values)

    async def _replica(self) -> Replica:
        return await self._replica_set.wait_for_one() if self._repeatable else self._replica_set.choose()

    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if self._repeatable:
            return await self._replica_set.call(self._name, args, kwargs)
        return await self._replica_set.choose().call(self._name, *args, **kwargs)


class ActorHandle:
    """`handle.<endpoint>.call(...)`, `.call_one(...)` and `.scatter([...])`."""

    def __init__(self, actor_class: type, replica_set: ReplicaSet, repeatable: bool) -> None:
        self._class = actor_class
        self._repeatable = repeatable
        self.replica_set = replica_set

    def __getattr__(self, name: str) -> ActorEndpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        require_endpoint(self._class, name)
        return ActorEndpoint(self.replica_set, name, self._repeatable)

    async def shutdown(self) -> None:
        await self.replica_set.shutdown()


class ServiceEndpoint:
    """A replica with several ranks runs a call on all of them, and answers with its first rank's result."""

    def __init__(
        self, replica_set: ReplicaSet, session: ContextVar[Replica | None], name: str, last: list[Replica] | None
    ) -> None:
        self._replica_set = replica_set
        self._session = session
        self._name = name
        self._last = last

    async def route(self, *args: Any, **kwargs: Any) -> Any:
        """Call the session's replica, or else the healthy one with the fewest calls in progress."""
        if replica := self._session.get():
            return (await replica.call(self._name, *args, **kwargs))[0]
        return (await self._replica_set.call(self._name, args, kwargs, self._last))[0]

    async def fanout(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every healthy replica."""
        await self._replica_set.wait_for_one()
        replicas = sorted(self._replica_set.serving, key=lambda replica: replica.index)
        return [ranks[0] for ranks in await asyncio.gather(*(r.call(self._name, *args, **kwargs) for r in replicas))]


class Service:
    """`service.<endpoint>.route(...)` and `.fanout(...)`."""

    def __init__(self, actor_class: type, replica_set: ReplicaSet) -> None:
        self._class = actor_class
        self._session: ContextVar[Replica | None] = ContextVar("forge_session", default=None)
        self._last: list[Replica] | None = None
        self.replica_set = replica_set

    def __getattr__(self, name: str) -> ServiceEndpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        require_endpoint(self._class, name)
        return ServiceEndpoint(self.replica_set, self._session, name, self._last)

    def sticky(self) -> "Service":
        """A handle whose routed calls stay on one replica while that serves, and then move to another."""
        handle = copy(self)
        handle._last = []
        return handle

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        """Routed calls in the block go to one replica, and fail if it does: it may hold the session's state."""
        token = self._session.set(self._session.get() or await self.replica_set.wait_for_one())
        try:
            yield
        finally:
            self._session.reset(token)

    async def shutdown(self) -> None:
        await self.replica_set.shutdown()
