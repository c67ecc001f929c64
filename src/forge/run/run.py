"""What an algorithm's loop calls."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

from forge.actors.reward import Answers, with_scores
from forge.config.keys import given
from forge.config.user_code import load_callable
from forge.controller.replica import Replica, ReplicaFailure
from forge.errors import InputError
from forge.observability import Tracer, metrics
from forge.rl.types import Batch, Episode, Group, Prompt, Rollout, Slot
from forge.rl.zero_variance import DynamicSampling, IdleSteps
from forge.rollouts.sampler import PolicySampler, record_episodes, single_turn
from forge.run import streaming
from forge.run.batches import Batches
from forge.run.batching import Batcher, LockstepBatcher
from forge.run.checkpoints import Checkpoints
from forge.run.episodes import RemoteEpisodes
from forge.run.evaluation import HeldOutAnswers, HeldOutLoss, due_sets
from forge.run.logger import RunLogger
from forge.run.preflight import Plan
from forge.run.rewards import RewardService
from forge.run.weight_sync import Snapshot, WeightSync


class Run:
    """Holds the handle of each role in `roles`. The methods from `admitted_slots` on are for a run with a policy.

    Calls to all but the trainer outlast faults. When the trainer fails the algorithm is cancelled, and then called
    again with a new `Run` that starts from the last checkpoint.
    """

    def __init__(
        self,
        plan: Plan,
        roles: Mapping[str, Any],
        batches: Batches,
        weights: WeightSync | None,
        checkpoints: Checkpoints,
        logger: RunLogger,
    ) -> None:
        self.config: Any = plan.config
        self.roles, self.dataset, self.trainer = roles, roles["dataset"], cast(Any, roles.get("trainer"))
        self.policy = cast(Any, roles.get("policy"))
        self.reference: Any = roles.get("ref_model")
        self.buffer: Any = batches
        self._weights: Any = weights
        self._plan, self._checkpoints, self._logger = plan, checkpoints, logger
        self._objective = plan.algorithm.objective(self.config)
        self._streamer = streaming.Streamer(self.config, self._objective, self.trainer)
        if weights and streaming.can_stream(plan, self._objective) and streaming.pays(plan):
            batches.on_add, self._streamer.version = self._streamer.offer, self.step
        self._pauses = bool(self.policy and self.trainer and given(self.config.policy.pause_for_training, False))
        self._trainers_device = asyncio.Lock()
        self._scorers = {role: self._batcher(role) for role in self.config.frozen_models() if role in roles}
        self._lockstep = None
        if plan.in_lockstep:  # A user's rollouts or agents may wait for each other, as behind a semaphore.
            self._lockstep = LockstepBatcher(self.policy, 1 if self.config.rollout or self.config.agent else None)
        self._rewards: Any = RewardService(self.config, roles) if "reward_actor" in roles else None
        self._unjudged: set[Slot] = set()
        self._prompts: dict[int, asyncio.Future[list[Prompt | None]]] = {}
        if config := plan.config.online:
            self._rollout = self._choose_rollout()
            self._dynamic_sampling = DynamicSampling(config)
            self._idle_steps = IdleSteps(config, self._objective.needs_advantages)

    def _batcher(self, name: str) -> Batcher:
        """Where the policy pauses, a frozen model takes turns with the trainer too, as time-slicing slows both."""
        role, size = self.roles[name], given(self.config.reference.groups_per_call, 1)
        is_alone = len(self._plan.assignment.roles[name].allocations) == 1
        takes_turns = self._pauses and is_alone and streaming.beside_the_trainer(self._plan, name)

        async def score(groups: list[Group]) -> list[Group]:
            async with self._trainers_device if takes_turns else nullcontext():
                return await role.score_together.route(groups)

        return Batcher(score, size, lambda: len(role.replica_set.serving))

    def _choose_rollout(self) -> Rollout:
        if self.config.rollout:
            return load_callable(self.config.rollout, "the rollout")
        if environment := self.roles.get("environment"):
            return RemoteEpisodes(self.config, environment, self._lockstep)
        return single_turn

    @property
    def step(self) -> int:
        """The last step that is complete."""
        return max(self._logger.step, 0)

    def steps(self) -> range:
        return range(self.step + 1, self.config.steps + 1)

    async def take(self, step: int) -> Batch:
        """The step's batch, from the replay buffer if the run has one, or else from the data set.

        Meanwhile the trainer may compute the gradient of the groups that are there.
        """
        batch = await self._streamer.during(step, self.buffer.take(step))
        if any(slot.step == step for slot in self._unjudged):
            raise InputError("dynamic_sampling.enabled=true needs a loop that calls run.replacement for every group")
        return batch

    async def with_logprobs(self, role: str, group: Group) -> Group:
        """The group with the log-probs of one of the config's `frozen_models`. Groups that wait are scored together."""
        return await self._scorers[role](group)

    async def with_reference(self, group: Group) -> Group:
        """The group with the reference's log-probs, if the run has that role."""
        return await self.with_logprobs("ref_model", group) if self.reference else group

    async def train_step(self, batch: Batch) -> None:
        """Send each rank of the trainer only what it has yet to compute, and then begin a checkpoint if one is due."""
        config, step = self.config, batch.step
        self._logger.unwritten[step] = batch
        with metrics.metric_scope(step):
            shards = self._streamer.shard(batch)
        async with self._trainers_device:
            pausing = self.policy.replica_set.serving if self._pauses else []
            try:
                await _set_paused(pausing, True)
                await self.trainer.train_step.scatter(shards)
                self._streamer.version = step
            finally:
                # Also after a cancellation, as a roll-back waits for the requests that are in flight.
                await asyncio.shield(_set_paused(pausing, False))
        # The last step's is saved once the trainer is idle, which needs no copy.
        if step < config.steps and self._checkpoints.due(step):
            await self._checkpoints.begin(step, await self.buffer.after(step), partial(self._logger.written, step))

    async def finish_step(self, batch: Batch) -> None:
        """Evaluate if it is due, admit more slots, and write the step down."""
        step = batch.step
        # Evaluation goes first, so that at age 0 it never shares a batch with training prompts.
        if names := due_sets(step, self.config):
            with metrics.metric_scope(step), Tracer("main_perf/evaluation"):
                self._logger.note_evaluation(step, [await self.evaluate(step, name) for name in names])
        self.buffer.advance(step)
        self._prompts.pop(step, None)
        self._streamer.forget(step)
        results = await self._logger.write(self._logger.unwritten.get(step, batch))
        if self.policy:
            self._idle_steps.check(batch, results.get("rl_trainer/grad_norm"))

    async def evaluate(self, step: int, name: str) -> HeldOutAnswers | HeldOutLoss:
        """Evaluate on one held-out set. Sets take turns, so that none changes another's batches."""
        held_out = await self.dataset.held_out.call_one(step, name)
        if not self.policy:
            for scorer in self._scorers.values():
                held_out = await asyncio.gather(*map(scorer, held_out))
            return await HeldOutLoss.of(Batch(step, tuple(held_out)), self.trainer)
        if self._lockstep:
            self._lockstep.active.update(prompt.slot for prompt in held_out)
        groups = await asyncio.gather(*map(self.generate, held_out))
        return await HeldOutAnswers.of(groups, self._rewards, self.config.steps, self.config.eval.of(name))

    async def admitted_slots(self) -> AsyncIterator[Slot]:
        """Each slot that is empty, as soon as the policy is fresh enough to fill it. It ends with the last batch."""
        async for slot in self.buffer.slots():
            if self._lockstep:
                self._lockstep.active.add(slot)
            yield slot

    async def prompt(self, slot: Slot) -> Prompt:
        """The slot's prompt. Those of a step come from the data set in one call."""
        if slot.step not in self._prompts:
            self._prompts[slot.step] = asyncio.ensure_future(self.dataset.prompts.call_one(slot.step))
        prompts = await self._prompts[slot.step]
        prompt, prompts[slot.index] = prompts[slot.index], None  # A second try must not get the first one's metrics.
        return prompt or await self.dataset.prompt.call_one(slot)

    async def generate(self, prompt: Prompt) -> Group:
        """Make a group with the run's rollout. At age 0 a step's calls are batched the same way every time."""
        policy, lockstep, slot = self.policy.sticky(), self._lockstep, prompt.slot
        generate = (lambda call: lockstep.join(slot, call, call.seed)) if lockstep else policy.generate.route
        sampler = PolicySampler(prompt, self.config, self._plan.model.max_tokens, policy, generate)
        with prompt.metric_scope():
            episodes = await made if inspect.isawaitable(made := self._rollout(prompt.row, sampler)) else made
            if self.config.rollout and not _are_episodes(episodes):
                raise InputError(
                    f"the rollout {self.config.rollout} must return a list of episodes, each with a sample, "
                    f"and returned {episodes!r:.200}"
                )
            record_episodes(episodes)
        if self.config.dynamic_sampling.enabled and not prompt.held_out:
            self._unjudged.add(slot)
        elif lockstep:
            lockstep.leave(slot)
        return Group(prompt, tuple(episodes))

    async def score(self, group: Group) -> Group:
        """The group with its rewards, if the run has any."""
        if not self._rewards:
            if any(episode.environment_reward for episode in group.episodes):
                raise InputError("the episodes come with a reward, which no reward reads; add environment to rewards")
            return group
        scores, records = await self._rewards.score.route(Answers.of(group, self.config.steps))
        group.prompt.metrics.merge(records)
        return with_scores(group, scores)

    async def replacement(self, group: Group) -> Prompt | None:
        """The slot's next prompt, if dynamic sampling discards this scored group. Ask once for every group."""
        self._unjudged.discard(group.prompt.slot)
        if self._dynamic_sampling.discards(group):
            return await self.dataset.prompt.call_one(group.prompt.slot, group.prompt.attempt + 1)
        if self._lockstep:
            self._lockstep.leave(group.prompt.slot)
        return None

    async def push_weights(self) -> Snapshot:
        """Snapshot the trainer's weights. Training may go on when it returns."""
        return await self._weights.push()

    async def update_weights(self, snapshot: Snapshot) -> None:
        """Have every replica serve a snapshot, once the step before it is finished: evaluation needs its version."""
        await self._logger.written(snapshot.version - 1)
        with metrics.metric_scope(snapshot.version):
            await self._weights.update(snapshot)


def _are_episodes(made: object) -> bool:
    return isinstance(made, list | tuple) and bool(made) and all(isinstance(e, Episode) and e.samples for e in made)


async def _set_paused(replicas: list[Replica], paused: bool) -> None:
    async def tell(replica: Replica) -> None:
        with suppress(ReplicaFailure):  # Its successor starts unpaused.
            await replica.call("set_paused", paused)

    await asyncio.gather(*map(tell, replicas))
