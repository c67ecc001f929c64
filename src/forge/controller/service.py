"""What `as_service` returns: replicas of an actor behind one set of endpoints."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from copy import copy
from typing import Any

from forge.controller.crew import Crew
from forge.controller.handle import require_endpoint
from forge.controller.replica import Replica


class ServiceEndpoint:
    """A replica with several ranks runs a call on all of them, and answers with its first rank's result."""

    def __init__(self, crew: Crew, session: ContextVar[Replica | None], name: str, last: list[Replica] | None) -> None:
        self._crew = crew
        self._session = session
        self._name = name
        self._last = last

    async def route(self, *args: Any, **kwargs: Any) -> Any:
        """Call the session's replica, or else the healthy one with the fewest calls in progress."""
        if replica := self._session.get():
            return (await replica.call(self._name, *args, **kwargs))[0]
        return (await self._crew.call(self._name, args, kwargs, self._last))[0]

    async def fanout(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every healthy replica."""
        await self._crew.wait_for_one()
        replicas = sorted(self._crew.serving, key=lambda replica: replica.index)
        return [ranks[0] for ranks in await asyncio.gather(*(r.call(self._name, *args, **kwargs) for r in replicas))]


class Service:
    """`service.<endpoint>.route(...)` and `.fanout(...)`."""

    def __init__(self, actor_class: type, crew: Crew) -> None:
        self._class = actor_class
        self._session: ContextVar[Replica | None] = ContextVar("forge_session", default=None)
        self._last: list[Replica] | None = None
        self.crew = crew

    def __getattr__(self, name: str) -> ServiceEndpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        require_endpoint(self._class, name)
        return ServiceEndpoint(self.crew, self._session, name, self._last)

    def sticky(self) -> "Service":
        """A handle whose routed calls stay on one replica while that serves, and then move to another."""
        handle = copy(self)
        handle._last = []
        return handle

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        """Routed calls in the block go to one replica, and fail if it does: it may hold the session's state."""
        token = self._session.set(self._session.get() or await self.crew.wait_for_one())
        try:
            yield
        finally:
            self._session.reset(token)

    async def shutdown(self) -> None:
        await self.crew.shutdown()
