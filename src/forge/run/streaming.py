"""Has the trainer compute a step's finished groups while its longest answers are still being sampled.

    policy    ├─ most answers ─┼────────── the long tail ──────────┤
    trainer            ├ part ┤├ part ┤  ├ part ┤                  ├ rescale, the rest, the optimizer ┤

This only saves time. The batch that the loop gives to `train_step` decides the gradient, and unless it has each group
just as that was sent ahead, the trainer starts again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from forge.clock import Changes
from forge.config.keys import given
from forge.config.schema import Config
from forge.models.packing import shard_batch, shard_part
from forge.observability import Tracer, notice
from forge.rl.objective import Objective, sole_divisor
from forge.rl.types import Batch, Group, RankBatch, Slot
from forge.run.preflight import Plan


def can_stream(plan: Plan, objective: Objective) -> bool:
    """Whether a group's gradient is known, but for a factor, before its batch is, and nothing else forbids it."""
    config = plan.config
    needs_the_batch = config.updates_per_batch > 1 or config.loss.resolved().advantage_scale == "batch"
    takes_turns = plan.in_lockstep or given(config.policy.pause_for_training, False)
    is_known = sole_divisor(objective) is not None and "trainer" not in plan.algorithm.actors
    return is_known and not needs_the_batch and not takes_turns


def pays(plan: Plan) -> bool:
    """On one device the trainer would only take time from the tail, unless the policy waits for an environment."""
    return not beside_the_trainer(plan, "policy") or "environment" in plan.config.roles()


def beside_the_trainer(plan: Plan, role: str) -> bool:
    """Whether a role shares a GPU with the trainer, or without one a host."""
    own, trainers = (
        {(one.host.name, gpu) for one in plan.assignment.roles[name].all_allocations for gpu in one.gpu_ids or [None]}
        for name in (role, "trainer")
    )
    return not own.isdisjoint(trainers)


@dataclass
class _Arrivals:
    """The groups of one step that have gone into the buffer."""

    slots: set[Slot] = field(default_factory=set)
    waiting: list[Group] = field(default_factory=list)
    tokens: int = 0
    """The number of tokens that the trainer would compute of the `waiting` groups, or fewer."""
    sent: list[Group] = field(default_factory=list)
    """Copies, which the loop cannot change."""
    parts: int = 0


class Streamer:
    """If it is offered no group, every step is computed whole."""

    def __init__(self, config: Config, objective: Objective, trainer: Any) -> None:
        self.version = 0
        """The version of the trainer's weights. Only the step that trains it is sent ahead."""
        self._config, self._objective, self._trainer = config, objective, trainer
        self._steps: defaultdict[int, _Arrivals] = defaultdict(_Arrivals)
        self._loop_changes_batches = False
        self._changes = Changes()

    def offer(self, group: Group) -> None:
        if self._loop_changes_batches:
            return
        if (slot := group.prompt.slot) in self._steps[slot.step].slots:  # The buffer died, and the step comes again.
            del self._steps[slot.step]
        arrivals = self._steps[slot.step]
        arrivals.slots.add(slot)
        if samples := [
            sample for one in filter(self._objective.has_gradient, group.episodes) for sample in one.samples
        ]:
            arrivals.waiting.append(group)
            arrivals.tokens += samples[0].prompt_length + sum(sample.targets for sample in samples)
        self._changes.notify()

    async def during(self, step: int, wait: Awaitable[Batch]) -> Batch:
        """Await the step's batch, and meanwhile send groups ahead, a part at a time."""
        batch = asyncio.ensure_future(wait)
        batch.add_done_callback(lambda _: self._changes.notify())
        try:
            while True:
                await self._changes.until(lambda: batch.done() or self._has_a_part(step))
                if batch.done():
                    return batch.result()
                await self._send(step, self._steps[step])
        finally:
            batch.cancel()

    def _has_a_part(self, step: int) -> bool:
        """A part fills a micro-batch on each rank. Once the last group is there, the rest goes with the batch."""
        config, arrivals = self._config, self._steps[step]
        if step != self.version + 1 or not arrivals.waiting or len(arrivals.slots) == config.prompts_per_step:
            return False
        return arrivals.tokens >= config.trainer.resolved().max_tokens_per_microbatch * config.actors.trainer.ranks

    async def _send(self, step: int, arrivals: _Arrivals) -> None:
        config = self._config
        part = Batch(step, tuple(Group(group.prompt, deepcopy(group.episodes)) for group in arrivals.waiting))
        shards = shard_part(part, self._objective, config.trainer, config.actors.trainer.ranks, arrivals.parts)
        # Before the call, which goes on even if this task is cancelled.
        arrivals.sent += part.groups
        arrivals.waiting, arrivals.tokens, arrivals.parts = [], 0, arrivals.parts + 1
        with Tracer("main_perf/training_ahead"):
            await self._trainer.accumulate.scatter(shards)

    def shard(self, batch: Batch) -> list[list[RankBatch]]:
        """What each rank has yet to compute of a batch."""
        config, arrivals = self._config, self._steps.pop(batch.step, _Arrivals())
        if not _has_unchanged(batch, arrivals.sent):
            notice("the loop changes batches after run.take, so from now on each step is trained once it is whole")
            self._loop_changes_batches, arrivals = True, _Arrivals()
            self._steps.clear()
        ranks, updates = config.actors.trainer.ranks, config.updates_per_batch
        done = {group.prompt.slot for group in arrivals.sent}
        return shard_batch(batch, self._objective, config.trainer, ranks, updates, done, arrivals.parts)

    def forget(self, step: int) -> None:
        """For a loop that calls the trainer itself."""
        self._steps.pop(step, None)


def _has_unchanged(batch: Batch, groups: list[Group]) -> bool:
    """Whether each of the groups is in the batch, alone in its slot."""
    by_slot = defaultdict(list)
    for group in batch.groups:
        by_slot[group.prompt.slot].append(group.episodes)
    with suppress(ValueError, RuntimeError):  # A rollout's messages may hold arrays, which `==` cannot compare.
        return all(by_slot[group.prompt.slot] == [group.episodes] for group in groups)
    return False
