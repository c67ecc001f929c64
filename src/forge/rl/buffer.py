"""The replay buffer: the one owner of the groups that are sampled and not yet trained."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from forge.observability import Reduce, record_metric
from forge.rl.types import Batch, Group


class Buffer:
    """Admission bounds staleness, so nothing here is thrown away, and a stale group is a fault."""

    def __init__(self, prompts_per_step: int, max_policy_age: int, restored: Iterable[Group] = ()) -> None:
        self._prompts_per_step = prompts_per_step
        self._max_policy_age = max_policy_age
        self._steps: defaultdict[int, dict[int, Group]] = defaultdict(dict)
        self._filled = asyncio.Condition()
        for group in restored:
            self._steps[group.prompt.slot.step][group.prompt.slot.index] = group

    async def add(self, group: Group) -> None:
        slot, staleness = group.prompt.slot, group.staleness()
        if len(staleness):
            least, most = int(staleness.min()), int(staleness.max())
            if not 0 <= least <= most <= self._max_policy_age:
                raise ValueError(
                    f"{slot} holds tokens of staleness {least} to {most}, with max_policy_age={self._max_policy_age}"
                )
            record_metric("buffer/evict/avg_policy_staleness", staleness.mean(), count=len(staleness))
            record_metric("buffer/evict/max_policy_staleness", most, Reduce.MAX)
        self._steps[slot.step][slot.index] = group
        if len(self._steps[slot.step]) == self._prompts_per_step:
            async with self._filled:
                self._filled.notify_all()

    async def take(self, step: int) -> Batch:
        """Wait for the step's groups. They stay until the next step is asked for, as a checkpoint may yet need them."""
        self.discard(step - 1)
        async with self._filled:
            await self._filled.wait_for(lambda: len(self._steps[step]) == self._prompts_per_step)
        capacity = self._prompts_per_step * (self._max_policy_age + 1)
        record_metric("buffer/sample/avg_buffer_utilization_pct", 100 * sum(map(len, self._steps.values())) / capacity)
        return Batch(step, self._groups(step))

    def discard(self, step: int) -> None:
        self._steps.pop(step, None)

    def after(self, step: int) -> list[Group]:
        return [group for later in sorted(self._steps) if later > step for group in self._groups(later)]

    def _groups(self, step: int) -> tuple[Group, ...]:
        return tuple(group for _, group in sorted(self._steps[step].items()))
