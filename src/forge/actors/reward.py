"""The role that scores groups, with the user's rewards in worker processes."""

from array import array
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from forge.config import snapshot
from forge.config.keys import REQUIRED
from forge.config.model import find_tokenizer
from forge.config.schema import Config
from forge.controller import ForgeActor, concurrent_endpoint
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError
from forge.observability.metrics import Records, metric_scope
from forge.rewards.functions import Problem, Response, TrainerState, distinct, rewards_by_source
from forge.rewards.grader import Grader, Score, Verdict
from forge.rewards.pool import Outcome, RewardPool
from forge.rl.types import Episode, Group


@dataclass(frozen=True)
class Answers:
    """All that rewards read of a group, which is a small part of its bytes."""

    problem: Problem
    prompt_ids: tuple[int, ...]
    responses: list[Response]
    model_outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    """What each reward model made of the responses, by the reward's name."""

    @classmethod
    def of(cls, group: Group, steps: int) -> "Answers":
        prompt, row = group.prompt, group.prompt.row
        state = TrainerState(prompt.slot.step - (0 if prompt.held_out else 1), steps)  # Evaluation follows its step.
        problem = Problem(
            row.prompt, row.target, row.columns, trainer_state=state, system=row.system, source=prompt.source
        )
        return cls(problem, prompt.token_ids, [*map(_response, group.episodes)])


def _response(one: Episode) -> Response:
    ids = array("i", b"".join(sample.target_ids.tobytes() for sample in one.samples))
    outcome = (one.environment_reward, one.environment_failed)
    return Response(one.response, ids, one.truncated, one.messages, *outcome, one.answer, one.reasoning)


def with_scores(group: Group, scores: list[Score]) -> Group:
    pairs = zip(group.episodes, scores, strict=True)
    episodes = (one.changed(reward=own.total, rewards=own.parts, reward_failed=own.failed) for one, own in pairs)
    return Group(group.prompt, tuple(episodes))


class RewardActor(ForgeActor):
    """Scores groups. Each endpoint returns the metrics of its work too, so that they count once."""

    def __init__(self, config: Config, workers: int, tokenizer_folder: str | None = None) -> None:
        """The tokenizer is for rewards that name `prompt_text`."""
        rewards, replicas = rewards_by_source(config), config.services.reward_actor.num_replicas
        weights = {source.name: source.weight for source in config.training_sources()}
        each = config.steps * config.prompts_per_step / replicas / sum(weights.values())
        functions = [spec for spec in distinct(rewards) if spec.is_function]
        grows = bool(functions) and not config.services.reward_actor.threads
        options = {"grows": grows, "max_calls": config.reward_concurrency}
        self._pool = RewardPool(functions, workers if functions else 1, config.reward_timeout_s, **options)
        self._grader = Grader(rewards, self._pool, {name: each * own for name, own in weights.items()}, replicas)
        self._config = config
        self._tokenizer_folder = tokenizer_folder
        self._tokenizer: Any = None

    async def setup(self) -> None:
        await self._pool.start()
        # Responses can be scored with no model, and then have no templated prompt.
        if self._config.model != REQUIRED and any(needs.prompt_text for needs in self._pool.needs):
            folder = self._tokenizer_folder or find_tokenizer(self._config.tokenizer or self._config.model)
            self._tokenizer = _decoder(folder, self._config.trust_remote_code)

    async def teardown(self) -> None:
        await self._pool.close()
        await self._grader.close()

    @concurrent_endpoint
    async def score(self, answers: Answers) -> tuple[list[Score], Records]:
        with metric_scope(records := Records()):
            return self._grader.scores(await self._verdicts(answers), trained=True), records

    @concurrent_endpoint
    async def verdicts(self, answers: Answers) -> tuple[list[Verdict], Records]:
        """The first half of `score`, for `held_out_scores`."""
        with metric_scope(records := Records()):
            return await self._verdicts(answers), records

    @concurrent_endpoint
    async def held_out_scores(self, verdicts: list[Verdict]) -> tuple[list[Score], Records]:
        """A whole evaluation counts as one group, so that a failure outranks none of its answers."""
        with metric_scope(records := Records()):
            return self._grader.scores(verdicts, trained=False), records

    async def _verdicts(self, answers: Answers) -> list[Verdict]:
        problem, is_given = answers.problem, any(one.environment_reward is not None for one in answers.responses)
        giver = "agent" if self._config.agent else "rollout" if self._config.rollout else None
        if giver and is_given and not self._grader.environment_readers(problem.source):
            where = f"the rewards of {problem.source.rstrip('/')}" if problem.source else "rewards"
            raise InputError(
                f"the {giver} gives its episodes a reward, which no reward reads; add environment to {where}"
            )
        if self._tokenizer is not None:
            text = self._tokenizer.decode(list(answers.prompt_ids), skip_special_tokens=False)
            problem = replace(problem, prompt_text=text)
        return await self._grader.verdicts(problem, answers.responses, answers.model_outcomes)


def _decoder(folder: str, trust_remote_code: bool) -> Any:
    """Where it can, without `transformers`, which would cost this process seconds and 300 MB."""
    file = Path(snapshot.model_folder(folder), "tokenizer.json")
    return Tokenizer.from_file(str(file)) if file.is_file() else load_tokenizer(folder, None, trust_remote_code)
