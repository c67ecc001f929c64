"""The role that holds a run's reward models."""

import asyncio
from collections.abc import Sequence
from itertools import islice

from forge.actors.reward import Answers
from forge.config.schema import Config
from forge.controller import ForgeActor, concurrent_endpoint
from forge.observability import Tracer
from forge.rewards.functions import rewards_by_source
from forge.rewards.pool import Outcome
from forge.rewards.reward_model import RewardModelSpec

Outcomes = dict[str, list[Outcome]]


class RewardModelActor(ForgeActor):
    """Nothing waits for a batch to fill: the groups that arrive during one are the next."""

    def __init__(self, config: Config, specs: Sequence[RewardModelSpec], dtype: str, in_lockstep: bool) -> None:
        """A run `in_lockstep` repeats bit for bit, so no group's rounding may depend on when the others arrive."""
        self._specs, self._dtype = specs, dtype
        self._names = {source: {spec.name for spec in own} for source, own in rewards_by_source(config).items()}
        self._most_groups = 1 if in_lockstep else config.prompts_per_step
        self._waiting: dict[object, Answers] = {}
        self._scored: dict[object, Outcomes] = {}
        self._turn = asyncio.Lock()

    async def setup(self) -> None:
        from forge.models.reward_model import RewardModel

        self._models = [RewardModel(spec, self._dtype) for spec in self._specs]

    @concurrent_endpoint
    async def score(self, answers: Answers) -> Outcomes:
        """Each reward model's outcomes for a group, by the reward's name."""
        return await self.score_in_turn(answers)

    async def score_in_turn(self, answers: Answers) -> Outcomes:
        self._waiting[call := object()] = answers
        try:
            async with self._turn:  # Calls take it in the order of `_waiting`, so this one is the first there.
                if call in self._waiting:
                    taken = dict(islice(self._waiting.items(), self._most_groups))
                    outcomes = await asyncio.to_thread(self._score, [*taken.values()])
                    self._scored |= zip(taken, outcomes, strict=True)
                    self._waiting = {one: own for one, own in self._waiting.items() if one not in taken}
                return self._scored.pop(call)
        finally:
            self._waiting.pop(call, None)

    def _score(self, groups: list[Answers]) -> list[Outcomes]:
        scored: list[Outcomes] = [{} for _ in groups]
        with Tracer("reward_model_perf/score", track_memory=True):
            for model in self._models:
                if own := [i for i, one in enumerate(groups) if model.spec.name in self._names[one.problem.source]]:
                    inputs = [(groups[i].problem, groups[i].responses) for i in own]
                    for index, outcomes in zip(own, model.score(inputs), strict=True):
                        scored[index][model.spec.name] = outcomes
        return scored
