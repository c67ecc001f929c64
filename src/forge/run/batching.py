"""Gathers calls to a service, so that a replica takes several in one."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from forge.clock import Changes
from forge.controller.handles import Service
from forge.rl.types import Completion, Group, Slot
from forge.rollouts.sampler import SamplerCall

_Member = tuple[tuple[Slot, int], SamplerCall, asyncio.Future[list[Completion]]]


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
            _resolve(taken, groups)


class LockstepBatcher:
    """Makes the rollouts' calls enter the engine together and in order, however they arrived.

    A matmul's rounding depends on what else is in its batch, so a run that repeats bit for bit needs this. A round
    waits until each slot in `active` has a call in it. It is one call, so after a fault all of it is sampled again.
    """

    def __init__(self, policy: Service, patience_s: float | None = None) -> None:
        """After `patience_s` a round goes ahead with the calls that it has, as the other slots may wait for them."""
        self.active: set[Slot] = set()
        self._policy, self._patience_s = policy, patience_s
        self._waiting: list[_Member] = []
        self._expected: dict[Slot, int | None] = {}
        self._changes = Changes()

    async def join(self, slot: Slot, call: SamplerCall, place: int = 0) -> list[Completion]:
        """A slot's calls are ordered by their `place`, and then as they came."""
        if not self._waiting:  # A task of its own, as a rollout may cancel the call that opens the round.
            self._round = asyncio.create_task(self._sample_round(self._waiting))
        members, task = self._waiting, self._round
        members.append(((slot, place), call, result := asyncio.get_running_loop().create_future()))
        self._changes.notify()
        try:
            return await result
        finally:
            if all(one.cancelled() for *_, one in members):
                task.cancel()
                members.clear()

    def expect(self, slot: Slot, calls: int | None) -> None:
        """Have rounds wait for this many calls of a slot whose episodes call one by one. None is for the usual one."""
        self._expected[slot] = calls
        self._changes.notify()

    def leave(self, slot: Slot) -> None:
        self.active.discard(slot)
        self._expected.pop(slot, None)
        self._changes.notify()

    def _is_whole(self, members: list[_Member]) -> bool:
        calls = Counter(slot for (slot, _), *_ in members)
        return all(calls[slot] >= (1 if (n := self._expected.get(slot)) is None else n) for slot in self.active)

    async def _sample_round(self, members: list[_Member]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience_s):
                await self._changes.until(lambda: self._is_whole(members))
        self._waiting = []
        members.sort(key=lambda member: member[0])
        calls, results = [call for _, call, _ in members], [result for *_, result in members]
        size = -(-len(calls) // max(len(self._policy.replica_set.serving), 1))  # The run may have been given replicas.
        parts = (self._policy.generate_together.route(calls[i : i + size]) for i in range(0, len(calls), size))
        try:
            _resolve(results, [completions for part in await asyncio.gather(*parts) for completions in part])
        except Exception as error:
            for result in (result for result in results if not result.done()):
                result.set_exception(error)


def _resolve(futures: list[asyncio.Future[Any]], results: list[Any]) -> None:
    for future, result in zip(futures, results, strict=True):
        if not future.cancelled():
            future.set_result(result)
