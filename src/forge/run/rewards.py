"""The way from the controller to a group's rewards: through the reward models, if any, to the reward actor."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from forge.actors.reward import Answers
from forge.config.schema import Config
from forge.rewards.functions import rewards_by_source


class _Endpoint(NamedTuple):
    route: Callable[[Answers], Awaitable[Any]]


class RewardService:
    """Has the endpoints of the reward actor's service. They first give `Answers` all that a group alone does not."""

    def __init__(self, config: Config, roles: Mapping[str, Any]) -> None:
        self._models, actor = roles.get("reward_model"), roles["reward_actor"]
        self._sources = {source.name: source for source in config.data_sources()}
        self._with_models = {name for name, own in rewards_by_source(config).items() if any(one.model for one in own)}
        self.score = _Endpoint(partial(self._route, actor.score))
        self.verdicts = _Endpoint(partial(self._route, actor.verdicts))
        self.held_out_scores = actor.held_out_scores

    async def _route(self, endpoint: Any, answers: Answers) -> Any:
        answers = replace(answers, problem=answers.problem.within(self._sources[answers.problem.source]))
        if self._models and answers.problem.source in self._with_models:
            answers = replace(answers, model_outcomes=await self._models.score.route(answers))
        return await endpoint.route(answers)
