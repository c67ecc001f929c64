"""Where a run's batches come from: the data set, or the replay buffer, whose slots are admitted here."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from forge.clock import Changes
from forge.config.schema import Config
from forge.controller.replica import Replica, ReplicaFailure
from forge.observability import Reduce, record_metric
from forge.rl.types import Batch, Group, Slot

# A message costs both sides more than a group does, and the buffer needs no group before its step is whole.
_GROUPS_A_MESSAGE = 32


class Batches:
    """Batches from the data set, which can give any step's again."""

    def __init__(self, roles: Mapping[str, Any]) -> None:
        """`roles` is filled as they start."""
        self.taken = 0
        """The last step whose batch has gone to the algorithm."""
        self.closed = False
        """No more batches go out, as the run is stopping."""
        self.on_add: Callable[[Group], None] = lambda _: None
        """It is shown each group that goes into the replay buffer."""
        self._roles = roles
        self._changes = Changes()

    async def take(self, step: int) -> Batch:
        """Wait for the step's batch. It never comes once the run is stopping."""
        batch = await self._fetch(step)
        if self.closed:
            await asyncio.Future()
        self.taken = step
        self._changes.notify()
        return batch

    async def _fetch(self, step: int) -> Batch:
        return await self._roles["dataset"].batch.call_one(step)

    async def reset(self, step: int, groups: Sequence[Group]) -> None:
        """Go back to just after `step`, whose checkpoint kept `groups`."""
        self.taken = step

    async def after(self, step: int) -> list[Group]:
        """The work on later steps, which a checkpoint keeps."""
        return []

    def advance(self, version: int) -> None:
        """The step that made `version` is finished."""

    def lacking(self) -> str:
        """What the next batch waits for, as the end of a message."""
        return ""


class ReplayBuffer(Batches):
    """The controller's end of the buffer. It knows which slots are filled, and keeps no group that it has sent.

    Staleness is bounded before any work is done, so that nothing is generated only to be thrown away.
    """

    def __init__(self, roles: Mapping[str, Any], config: Config) -> None:
        super().__init__(roles)
        self._config = config
        self._begin(0, ())

    def _begin(self, step: int, groups: Sequence[Group]) -> None:
        self.taken = step
        self._version: int | None = None
        self._admitted = step
        self._awaited: defaultdict[int, set[int]] = defaultdict(set)
        """For each step, the slots that are admitted, and whose groups have not been added."""
        self._unsent: list[Group] = []
        self._in_flight: Counter[int] = Counter()
        """For each step, the slots that are admitted and whose groups the buffer does not hold yet."""
        self._lost: set[int] = set()
        """The steps of which a buffer that has died held groups."""
        self._filled: defaultdict[int, set[int]] = defaultdict(set)
        for group in groups:
            self._filled[group.prompt.slot.step].add(group.prompt.slot.index)

    async def reset(self, step: int, groups: Sequence[Group]) -> None:
        await self._roles["replay_buffer"].restore.call_one(groups)
        self._begin(step, groups)

    async def note_restart(self, replica: Replica) -> None:
        self._lost |= {step for step, indices in self._filled.items() if indices}
        self._changes.notify()

    def advance(self, version: int) -> None:
        """Every replica of the policy now holds `version`."""
        self._version = version
        self._filled.pop(version, None)
        self._awaited.pop(version, None)
        self._changes.notify()

    async def slots(self) -> AsyncIterator[Slot]:
        """Each empty slot, once the policy is fresh enough to fill it. A step that lost groups comes again, whole."""
        while self.taken < self._config.steps:
            await self._changes.until(lambda: self._due() or self.taken == self._config.steps)
            if (step := self._due()) in self._lost:
                self._lost.remove(step)
                self._filled.pop(step)
                await self._roles["replay_buffer"].discard.call_one(step)
            if step:
                self._admitted = max(self._admitted, step)
                empty = [index for index in range(self._config.prompts_per_step) if index not in self._filled[step]]
                self._in_flight[step], self._awaited[step] = len(empty), set(empty)
                for index in empty:
                    yield Slot(step, index)

    def _due(self) -> int:
        """The step to admit now, or 0. Step n trains version n - 1."""
        lost = (
            step for step in sorted(self._lost) if self.taken < step <= self._admitted and not self._in_flight[step]
        )
        is_fresh = self._version is not None and self._admitted - self._version <= self._config.max_policy_age
        return next(lost, self._admitted + 1 if is_fresh and self._admitted < self._config.steps else 0)

    async def add(self, group: Group) -> None:
        slot = group.prompt.slot
        if slot.index not in (awaited := self._awaited[slot.step]):
            raise ValueError(f"{slot} was filled twice, or was never admitted")
        awaited.remove(slot.index)
        with group.prompt.metric_scope():  # Here, as a checkpoint may keep a group that is not sent yet.
            record_metric("buffer/add/count_episodes_added", len(group.episodes), Reduce.SUM)
        self._unsent.append(group)
        self.on_add(group)
        if len(self._unsent) == _GROUPS_A_MESSAGE or not awaited:
            await self._send()

    async def _send(self) -> None:
        groups, self._unsent = self._unsent, []
        await self._roles["replay_buffer"].add.call_one(groups)
        for slot in (group.prompt.slot for group in groups):
            self._filled[slot.step].add(slot.index)
            self._in_flight[slot.step] -= 1
        self._in_flight = +self._in_flight
        self._changes.notify()

    async def _fetch(self, step: int) -> Batch:
        return await self._roles["replay_buffer"].take.call_one(step)

    async def after(self, step: int) -> list[Group]:
        # The buffer answers in order, so it has all that were sent before now, and no later one.
        unsent = [*self._unsent]
        with suppress(ReplicaFailure):  # Its groups have then gone with it, and a resumed run samples them again.
            return (await self._roles["replay_buffer"].replica_set.choose().call("after", step))[0] + unsent
        return unsent

    def lacking(self) -> str:
        empty = ", ".join(map(str, sorted(self._awaited[step := self.taken + 1])[:8]))
        return empty and f". The trainer waits for the buffer, which lacks group {empty} of step {step}"
