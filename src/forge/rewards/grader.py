"""Scores a group with every reward, gives failures a value, and watches for rewards that cannot teach."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forge.errors import RunError
from forge.observability import Reduce, notice, record_metric
from forge.rewards.functions import JUDGE, Problem, Response, RewardSpec, distinct
from forge.rewards.judge import Judge
from forge.rewards.pool import Outcome, RewardPool

_KEY = "reward/evaluate_response"

# A reward that fails on every response of this many groups in a row stops the run.
FAILED_GROUPS_AT_START = 2
FAILED_GROUPS_LATER = 16
# A reward that has tied within each of this many groups, or of all those of a shorter run, gets a warning.
TIED_GROUPS = 12


class Verdict(NamedTuple):
    """What each reward made of one response, before failures have their values."""

    outcomes: tuple[Outcome, ...]
    environment_failed: bool
    source: str
    """The name of the data, whose rewards the outcomes are in the order of."""


class Score(NamedTuple):
    total: float | None
    """The weighted sum. None where no reward applies, or one with `on_failure: skip` failed."""
    parts: dict[str, float | None]
    """Each reward's own value, by its name."""
    failed: bool


class _Health:
    """One reward's history on one source."""

    def __init__(self, run_groups: float, source: str) -> None:
        self._run_groups = max(int(run_groups), 1)
        self._of_source = source and f" of the source {source}"
        self._groups = 0
        self._failed_groups = 0
        self._has_failed = self._has_worked = self._has_varied = False

    def see(self, spec: RewardSpec, outcomes: Sequence[Outcome], values: Sequence[float | None], trained: bool) -> None:
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if errors and not self._has_failed:
            self._has_failed = True
            if spec.on_failure is None:
                effect = "It scores such episodes no better than 0 or any other of their group; on_failure changes that"
            elif spec.on_failure == "skip":
                effect = "Such episodes get no advantage, and count as failures in evaluation"
            else:
                effect = f"It scores such episodes {spec.on_failure:g}"
            notice(f"the reward {spec.name} failed ({errors[0].splitlines()[-1]}). {effect}")
        if not trained:
            return

        self._groups += 1
        self._failed_groups = self._failed_groups + 1 if len(errors) == len(outcomes) else 0
        self._has_worked |= len(errors) < len(outcomes)
        limit = FAILED_GROUPS_LATER if self._has_worked else min(FAILED_GROUPS_AT_START, self._run_groups)
        if self._failed_groups >= limit:
            raise RunError(f"the reward {spec.name} fails on every response{self._of_source}:\n{errors[-1]}")

        self._has_varied |= _varies(values)
        if not self._has_varied and self._groups == min(TIED_GROUPS, self._run_groups):
            groups = f"every group{self._of_source}"
            notice(f"the reward {spec.name} has been constant within {groups} so far, so it teaches nothing")


def _varies(values: Sequence[float | None]) -> bool:
    return len(set(values) - {None}) > 1


class Grader:
    def __init__(
        self,
        rewards: Mapping[str, Sequence[RewardSpec]],
        pool: RewardPool,
        run_groups: Mapping[str, float],
        replicas: int = 1,
    ) -> None:
        """`rewards` are by source, and the `pool` has those of the `distinct` ones that are functions.

        `run_groups` is how many training groups of each source this grader will see, as one of the run's `replicas`.
        """
        self._rewards, self._pool, specs = rewards, pool, distinct(rewards)
        self._in_pool = {spec.name: index for index, spec in enumerate(one for one in specs if one.is_function)}
        self._judges = {spec.name: Judge(spec, replicas) for spec in specs if spec.fn == JUDGE}
        # Held-out sets share that of the source with no name, so that a run with no mixture warns of a reward once.
        self._health = {
            (spec.name, source): _Health(run_groups.get(source, 0), source)
            for spec in specs
            for source in ("", *run_groups)
        }

    async def close(self) -> None:
        await asyncio.gather(*(judge.close() for judge in self._judges.values()))

    async def verdicts(
        self, problem: Problem, responses: Sequence[Response], model_outcomes: Mapping[str, list[Outcome]] | None = None
    ) -> list[Verdict]:
        """`model_outcomes` are those of each reward model, by the reward's name."""
        names = [spec.name for spec in self._rewards[problem.source]]
        calls = {n: self._pool.score(self._in_pool[n], problem, responses) for n in names if n in self._in_pool}
        calls |= {name: self._judges[name].score(problem, responses) for name in names if name in self._judges}
        by_name = dict(zip(calls, await asyncio.gather(*calls.values()), strict=True), **model_outcomes or {})
        return [
            Verdict(tuple(by_name[name][i] for name in names), one.environment_failed, problem.source)
            for i, one in enumerate(responses)
        ]

    def scores(self, verdicts: Sequence[Verdict], trained: bool) -> list[Score]:
        """The verdicts are of one source.

        Evaluation's answers are not `trained`: each gets a number, and none shows whether a reward can teach.
        """
        terms: list[list[float]] = [[] for _ in verdicts]
        parts: list[dict[str, float | None]] = [{} for _ in verdicts]
        skipped: set[int] = set()
        readers = self.environment_readers(source := verdicts[0].source)
        crashed = {i for i, verdict in enumerate(verdicts) if verdict.environment_failed}
        for index, spec in enumerate(specs := self._rewards[source]):
            outcomes = [verdict.outcomes[index] for verdict in verdicts]
            failed = {i for i, outcome in enumerate(outcomes) if outcome.error}
            if spec in (readers or specs):  # Or else a crash would cost nothing.
                failed |= crashed
            stand_ins: dict[int, float | None] = dict.fromkeys(failed, _failure_value(spec, outcomes))
            if spec.on_failure == "skip" and trained:
                excused = failed if readers else failed - crashed  # A skip for a judge's outage excuses no crash.
                skipped |= excused
                stand_ins |= dict.fromkeys(excused)
            values = [stand_ins.get(i, outcome.value) for i, outcome in enumerate(outcomes)]
            self._health[spec.name, source if trained else ""].see(spec, outcomes, values, trained)
            _record(spec.name, outcomes, [value for value in values if value is not None])
            for own, named, value in zip(terms, parts, values, strict=True):
                named[spec.name] = value
                own += [] if value is None else [spec.weight * value]
        totals = [sum(own, 0.0) if (own or not trained) and i not in skipped else None for i, own in enumerate(terms)]
        for key in (_KEY, f"reward/{source}") if source and trained else (_KEY,):
            _record_mean(f"{key}/avg_total_reward", [total for total in totals if total is not None])
        if trained:
            record_metric(f"{_KEY}/tied_group_fraction", not _varies(totals))
        failures = (one.environment_failed or any(outcome.error for outcome in one.outcomes) for one in verdicts)
        return [*map(Score, totals, parts, failures)]

    def environment_readers(self, source: str) -> list[RewardSpec]:
        """The source's rewards that read the environment's, and so fail with it."""
        functions = (spec for spec in self._rewards[source] if spec.is_function)
        return [spec for spec in functions if self._pool.needs[self._in_pool[spec.name]].environment_reward]


def _failure_value(spec: RewardSpec, outcomes: Sequence[Outcome]) -> float:
    """The user's number, or else the worst, once weighted, of 0 and the values that the reward gave in the group.

    Those include what an environment gave before it failed, so a crash never clears a penalty.
    """
    if isinstance(spec.on_failure, int | float):
        return spec.on_failure
    worst = max if spec.weight < 0 else min
    return worst([0.0, *(outcome.value for outcome in outcomes if outcome.value is not None)])


def _record(name: str, outcomes: Sequence[Outcome], values: Sequence[float]) -> None:
    record_metric(f"{_KEY}/count_errors", sum(bool(one.error) and not one.timed_out for one in outcomes), Reduce.SUM)
    record_metric(f"{_KEY}/count_timeouts", sum(one.timed_out for one in outcomes), Reduce.SUM)
    if values:
        _record_mean(f"{_KEY}/avg_{name}_reward", values)
        record_metric(f"{_KEY}/sum_{name}_reward", sum(values), Reduce.SUM)
    for value in values:
        record_metric(f"{_KEY}/std_{name}_reward", value, Reduce.STD)
    for metric, value in (pair for outcome in outcomes for pair in outcome.metrics):
        record_metric(f"{_KEY}/{name}/{metric}", value)


def _record_mean(key: str, values: Sequence[float]) -> None:
    if values:
        record_metric(key, sum(values) / len(values), count=len(values))
