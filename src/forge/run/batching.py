"""Gathers the calls that wait for a service, so that a replica takes them in one."""

import asyncio
from collections.abc import Awaitable, Callable

from forge.controller.changes import Changes
from forge.rl.types import Group


class Batcher:
    """Nothing waits for a batch to fill: a free replica takes what is there, the earliest slots first."""

    def __init__(
        self, call: Callable[[list[Group]], Awaitable[list[Group]]], size: int, replicas: Callable[[], int]
    ) -> None:
        self._call, self._size, self._replicas = call, size, replicas
        self._waiting: dict[asyncio.Future[Group], Group] = {}
        self._calls = 0
        self._changes = Changes()

    async def __call__(self, group: Group) -> Group:
        """Whoever finds a replica free makes the call, and is the one to raise its error."""
        self._waiting[result := asyncio.get_running_loop().create_future()] = group
        while True:
            await self._changes.until(lambda: result not in self._waiting or self._calls < max(1, self._replicas()))
            if result not in self._waiting:
                return await result
            taken = sorted(self._waiting, key=lambda one: self._waiting[one].prompt.slot)[: self._size]
            self._calls += 1
            try:
                groups = await self._call([self._waiting.pop(one) for one in taken])
            finally:
                self._calls -= 1
                self._changes.notify()
            for waiting, done in zip(taken, groups, strict=True):
                if not waiting.cancelled():
                    waiting.set_result(done)
