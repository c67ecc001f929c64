"""Runs the rewards in worker processes. One that spins or crashes is replaced, and costs one outcome."""

import importlib
import math
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from forge.rewards.functions import Needs, Problem, Response, RewardFunction, RewardSpec
from forge.workers import WorkerLost, WorkerPool, result_of, show_exception

# These take seconds, which must not count against the first call's time limit.
_SLOW_IMPORTS = {"math": "forge.rewards.maths.symbolic", "reasoning_gym": "reasoning_gym"}


@dataclass(frozen=True)
class Outcome:
    """One reward's verdict on one response. No value and no error: the reward does not apply."""

    value: float | None = None
    error: str | None = None
    timed_out: bool = False
    metrics: tuple[tuple[str, float], ...] = ()
    """The numbers that the reward returned beside its score, each with its name."""


class Scorer:
    def __init__(self, specs: Sequence[RewardSpec]) -> None:
        self._functions = [RewardFunction(spec) for spec in specs]
        for name in _SLOW_IMPORTS.keys() & {spec.fn for spec in specs}:
            importlib.import_module(_SLOW_IMPORTS[name])

    def needs(self) -> list[Needs]:
        return [function.needs for function in self._functions]

    async def score(self, index: int, problem: Problem, responses: Sequence[Response]) -> list[Outcome]:
        return await _evaluate(self._functions[index], problem, responses)


async def _evaluate(function: RewardFunction, problem: Problem, responses: Sequence[Response]) -> list[Outcome]:
    """An outcome for each response. Only a reward that takes whole groups gets more than one."""
    try:
        result = await result_of(function(problem, responses))
        if not function.needs.whole_group:
            # Some of verl's graders return a tuple, of which it takes the first.
            return [_outcome(result[0] if function.is_verl and isinstance(result, tuple) else result)]
        if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
            error = f"it returned {result!r:.200}, and not a list with a reward for each completion"
        elif len(results := list(result)) != len(responses):
            error = f"it returned {len(results)} rewards for {len(responses)} completions"
        else:
            return [_outcome(value) for value in results]
    except Exception:
        show_exception()
        error = traceback.format_exc().rstrip()
    return [Outcome(error=error)] * len(responses)


def _outcome(result: Any) -> Outcome:
    score, metrics = result, []
    if isinstance(result, Mapping):
        if "score" not in result:
            return Outcome(error=f"it returned {result!r:.200}, which has no score")
        score = result["score"]
        metrics = [(str(name), float(value)) for name, value in result.items() if name != "score" and _is_finite(value)]
    if score is not None and not _is_finite(score):
        return Outcome(error=f"it returned {score!r:.200}, which is not a finite number")
    return Outcome(None if score is None else float(score), metrics=tuple(metrics))


def _is_finite(value: Any) -> bool:
    """Numbers of numpy and torch count, and text such as a `pred` of "18" does not."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return not isinstance(value, str | bytes) and math.isfinite(value)
    return False


class RewardPool:
    def __init__(self, specs: Sequence[RewardSpec], workers: int, timeout_s: float, **options: Any) -> None:
        """The `options` are `WorkerPool`'s."""
        self._workers = WorkerPool(partial(Scorer, list(specs)), workers, timeout_s, "reward_timeout_s", **options)
        self.needs: list[Needs] = []
        """What each reward needs, once the workers have imported them."""

    async def start(self) -> None:
        await self._workers.start()
        self.needs = await self._workers.call("needs")

    async def score(self, index: int, problem: Problem, responses: Sequence[Response]) -> list[Outcome]:
        """Run the reward at `index` of the specs on a group's responses."""
        calls = [responses] if self.needs[index].whole_group else [[response] for response in responses]
        arguments = [(index, problem, call) for call in calls]
        results = await self._workers.call_each("score", arguments, index, self.needs[index].is_async)
        outcomes: list[Outcome] = []
        for call, result in zip(calls, results, strict=True):
            lost = isinstance(result, WorkerLost)
            outcomes += [Outcome(error=str(result), timed_out=result.timed_out)] * len(call) if lost else result
        return outcomes

    async def close(self) -> None:
        await self._workers.close()
