"""What held-out data shows of a version of the weights, and what the console says of that."""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from forge.actors.reward import Answers, with_scores
from forge.config import env
from forge.config.schema import EvalSetConfig, TrainingConfig
from forge.controller.handles import ActorHandle, Service
from forge.errors import InputError, suggest
from forge.observability import metrics, notice, record_metric
from forge.rewards.functions import rewards_by_source
from forge.rl.types import Batch, Episode, Group, eval_prefix

_SHOWN_CHARACTERS = 200
# Weighted rewards such as 0.7 + 0.2 + 0.1 fall short of their sum by rounding.
_ROUNDING = 1e-9
_FOR_SAMPLING = ("samples", "temperature", "pass_threshold", "pass_reward", "source", "rewards")


def due_sets(step: int, config: TrainingConfig) -> list[str]:
    """The names of the held-out sets to evaluate after a step."""
    every = {name: config.eval.of(name).every for name in config.eval.names}
    return [name for name, own in every.items() if step in (0, config.steps) or (own and step % own == 0)]


def scores_checkpoint(step: int, config: TrainingConfig) -> bool:
    """Whether the step's evaluation has the set of `checkpoint.best`."""
    if not (best := config.checkpoint.best):
        return False
    name = max((name for name in config.eval.names if best.startswith(eval_prefix(name))), key=len, default=None)
    return name in due_sets(step, config)


def check_evaluation(config: TrainingConfig) -> None:
    """Refuse keys of the held-out sets, and a `checkpoint.best`, that the run could not honour."""
    sets = {name: config.eval.of(name) for name in config.eval.names}
    for name, settings in sets.items():
        own = config.eval.sets.get(name, {})
        keys = {key: f"eval.sets.{name}.{key}" if key in own else f"eval.{key}" for key in _FOR_SAMPLING}
        if not config.online:
            for key in (key for key in keys if getattr(settings, key) != getattr(EvalSetConfig, key)):
                raise InputError(f"{keys[key]} is for sampled answers, and this run's evaluation is a loss")
            continue
        rewards = [spec.name for spec in rewards_by_source(config.online)[config.eval_source(name).name]]
        if (reward := settings.pass_reward) and reward not in rewards:
            raise InputError(f"{keys['pass_reward']}={reward} is none of the rewards; {suggest(reward, rewards)}")
        sharers = [settings] if "temperature" in own else sets.values()
        if settings.temperature and all(one.samples == 1 for one in sharers):
            notice(f"{keys['temperature']} has no effect, as one sample is greedy; raise {keys['samples']}")
    if config.checkpoint.best is not None:
        _check_best(config.checkpoint.best, config, sets)


def _check_best(best: str, config: TrainingConfig, sets: dict[str, EvalSetConfig]) -> None:
    obstacles = {
        "an evaluation; set eval.path or eval.sets": not sets,
        "a checkpoint.keep above 0": not config.checkpoint.keep,
        f"metrics, which {env.DISABLE_METRICS.name} turns off": env.DISABLE_METRICS.is_on,
    }
    for lacking in filter(obstacles.get, obstacles):
        raise InputError(f"checkpoint.best needs {lacking}")
    known = [
        eval_prefix(name) + figure
        for name, one in sets.items()
        for figure in (["avg_reward", *(f"pass@{k}" for k in ks_of(one.samples))] if config.online else ["avg_loss"])
    ]
    # The first evaluation shows whether a reward or the objective records any other.
    other = r"\w+/.+" if config.online else r".+"
    is_other = any(re.fullmatch(eval_prefix(name) + other, best) for name in sets)
    if best not in known and (not is_other or re.search(r"/(avg_reward|avg_loss|pass@\d+)$", best)):
        raise InputError(f"checkpoint.best={best} is not a metric of this run's evaluation; {suggest(best, known)}")


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of a prompt's samples, drawn without replacement, include one that passed.

    It is the unbiased estimator of Chen et al. (2021), in whole numbers, so that nothing overflows.
    """
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - passed, k)) / draws


def ks_of(samples: int) -> list[int]:
    """The k of each pass@k that is reported: the powers of two, and `samples`."""
    return sorted({*(1 << power for power in range(samples.bit_length())), samples})


class Figure(NamedTuple):
    """A mean over prompts."""

    mean: float
    stderr: float | None
    """The standard error of the mean. One prompt gives none."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Figure":
        return cls(fmean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None)

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.stderr is None else f" +/- {self.stderr:.3f}")


@dataclass(frozen=True)
class HeldOutLoss:
    """The objective on the sequences of a held-out set."""

    name: str
    loss: float | None
    """None where metrics are off."""
    tokens: int
    groups = ()

    @classmethod
    async def of(cls, batch: Batch, trainer: ActorHandle) -> "HeldOutLoss":
        records, prefix = metrics.Records(), eval_prefix(name := batch.groups[0].prompt.eval_set)
        for own in (await trainer.evaluate.call(batch)).values():
            records.merge(own, prefix)
        metrics.absorb(records)
        tokens = sum(sample.targets for group in batch.groups for sample in group.samples)
        return cls(name, records.results().get(f"{prefix}avg_loss"), tokens)

    def describe(self) -> str:
        return f"validation loss{_on(self.name)} {self._figure} ({self.tokens:,} tokens)"

    def summary(self, before: "HeldOutLoss | None") -> list[str]:
        earlier = f"{before._figure} before, " if before else ""
        return [f"Validation loss{_on(self.name)}: {earlier}{self._figure} after"]

    @property
    def _figure(self) -> str:
        return "not recorded" if self.loss is None else f"{self.loss:.4f}"


@dataclass(frozen=True)
class HeldOutAnswers:
    """The rollout's episodes on the prompts of a held-out set, with their rewards."""

    groups: list[Group]
    settings: EvalSetConfig = field(default_factory=EvalSetConfig)

    @classmethod
    async def of(
        cls, groups: Sequence[Group], reward: Service, steps: int, settings: EvalSetConfig
    ) -> "HeldOutAnswers":
        groups = [
            group.with_each("environment_failed", [one.environment_failed or not one.samples for one in group.episodes])
            for group in groups
        ]
        graded = await asyncio.gather(*(reward.verdicts.route(Answers.of(group, steps)) for group in groups))
        scores, totals = await reward.held_out_scores.route([one for verdicts, _ in graded for one in verdicts])
        in_turn, records = iter(scores), metrics.Records()
        answers = cls([with_scores(group, [next(in_turn) for _ in group.episodes]) for group in groups], settings)
        for own in (totals, *(own for _, own in graded)):
            records.merge(own, eval_prefix(answers.name))
        for own in (records, *(group.prompt.metrics for group in groups)):
            metrics.absorb(own)
        for key, value in answers.results().items():
            record_metric(key, value)
        return answers

    @property
    def name(self) -> str:
        return self.groups[0].prompt.eval_set

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The mean reward, and each pass@k for which every prompt has enough episodes."""
        values = {"avg_reward": [fmean(one.reward or 0.0 for one in group.episodes) for group in self.groups]}
        counts = [(len(group.episodes), sum(map(self._passes, group.episodes))) for group in self.groups]
        for k in ks_of(min(self.settings.samples, min(counts)[0])):
            values[f"pass@{k}"] = [pass_at_k(samples, passed, k) for samples, passed in counts]
        return {name: Figure.of(own) for name, own in values.items()}

    def _passes(self, episode: Episode) -> bool:
        value = episode.rewards.get(name) if (name := self.settings.pass_reward) else episode.reward
        return not episode.reward_failed and value is not None and value >= self.settings.pass_threshold - _ROUNDING

    @property
    def failed(self) -> int:
        """The number of episodes in which a reward, the environment or the agent failed."""
        return sum(episode.reward_failed for group in self.groups for episode in group.episodes)

    def results(self) -> dict[str, float]:
        """The figures and their standard errors, as metrics."""
        found: dict[str, float | None] = {"count_prompts": len(self.groups), "count_failed": self.failed}
        for name, figure in self.figures.items():
            found |= {name: figure.mean, f"{name}_stderr": figure.stderr}
        return {eval_prefix(self.name) + key: value for key, value in found.items() if value is not None}

    def describe(self) -> str:
        return f"held-out {_measure(self.groups)}{_on(self.name)} {self._score} ({self._size})"

    def summary(self, before: "HeldOutAnswers | None") -> list[str]:
        """The score before and after training. For `eval.path`, two answers: ones whose reward changed, if any did."""
        if not before:
            return [f"After training: {self.describe()}"]
        measure = _measure([*before.groups, *self.groups]) + _on(self.name)
        lines = [f"Held-out {measure}: {before._score} before, {self._score} after ({self._size})"]
        pairs = () if self.name else zip(before.groups, self.groups, strict=True)
        for old, new in sorted(pairs, key=lambda pair: pair[0].episodes[0].reward == pair[1].episodes[0].reward)[:2]:
            prompt = old.prompt.row.prompt
            lines += [
                f"  prompt: {_shortened(prompt if isinstance(prompt, str) else prompt[-1]['content'])}",
                f"  before: {_shortened(old.episodes[0].response)}",
                f"  after:  {_shortened(new.episodes[0].response)}",
            ]
        return lines

    @property
    def _size(self) -> str:
        return f"{len(self.groups)} prompts" + f", {self.settings.samples} samples each" * (self.settings.samples > 1)

    @property
    def _score(self) -> str:
        """A failure's score is a stand-in, so a mean never stands without their number."""
        last, figure = [*self.figures.items()][-1]
        text = f"{self.figures['avg_reward'].mean:.3f}" + f" and {last} {figure.mean:.3f}" * (last != "pass@1")
        return text + (f" with {self.failed} failed" if self.failed else "")


def _on(name: str) -> str:
    return name and f" on {name}"


def _measure(groups: list[Group]) -> str:
    return "accuracy" if {one.reward for group in groups for one in group.episodes} <= {0, 1} else "reward"


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
