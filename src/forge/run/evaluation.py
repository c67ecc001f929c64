"""What held-out data shows of a version of the weights, and what the console says of that."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from forge.actors.reward import Answers, with_scores
from forge.config.schema import TrainingConfig
from forge.controller.handles import ActorHandle, Service
from forge.observability import metrics, record_metric
from forge.rl.types import Batch, Group

_SHOWN_CHARACTERS = 200


def is_due(step: int, config: TrainingConfig) -> bool:
    every = config.eval.every
    return bool(config.eval.path and (step in (0, config.steps) or (every and step % every == 0)))


@dataclass(frozen=True)
class HeldOutLoss:
    """The objective on held-out sequences."""

    loss: float | None
    """None where metrics are off."""
    tokens: int
    groups = ()

    @classmethod
    async def of(cls, batch: Batch, trainer: ActorHandle) -> "HeldOutLoss":
        records = metrics.Records()
        for own in (await trainer.evaluate.call(batch)).values():
            records.merge(own, "eval/")
        metrics.absorb(records)
        tokens = sum(sample.targets for group in batch.groups for sample in group.samples)
        return cls(records.results().get("eval/avg_loss"), tokens)

    def describe(self) -> str:
        return f"validation loss {self._figure} ({self.tokens:,} tokens)"

    def summary(self, before: "HeldOutLoss | None") -> list[str]:
        return [f"Validation loss: {f'{before._figure} before, ' if before else ''}{self._figure} after"]

    @property
    def _figure(self) -> str:
        return "not recorded" if self.loss is None else f"{self.loss:.4f}"


@dataclass(frozen=True)
class HeldOutAnswers:
    """The rollout's greedy episodes on held-out prompts, with their rewards."""

    groups: list[Group]

    @classmethod
    async def of(cls, groups: Sequence[Group], reward: Service, steps: int) -> "HeldOutAnswers":
        graded = await asyncio.gather(*(reward.verdicts.route(Answers.of(group, steps)) for group in groups))
        scores, totals = await reward.held_out_scores.route([one for verdicts, _ in graded for one in verdicts])
        in_turn, records = iter(scores), metrics.Records()
        answers = cls([with_scores(group, [next(in_turn) for _ in group.episodes]) for group in groups])
        for own in (totals, *(own for _, own in graded)):
            records.merge(own, "eval/")
        for own in (records, *(group.prompt.metrics for group in groups)):
            metrics.absorb(own)
        for mean in answers.rewards:
            record_metric("eval/avg_reward", mean)
        return answers

    @property
    def rewards(self) -> list[float]:
        """Each prompt's mean."""
        return [fmean(episode.reward or 0.0 for episode in group.episodes) for group in self.groups]

    def describe(self) -> str:
        return f"held-out {_measure(self.groups)} {self._score} ({len(self.groups)} prompts)"

    def summary(self, before: "HeldOutAnswers | None") -> list[str]:
        """The score before and after training, and two answers: ones whose reward changed, if any did."""
        if not before:
            return [f"After training: {self.describe()}"]
        measure = _measure([*before.groups, *self.groups])
        lines = [f"Held-out {measure}: {before._score} before, {self._score} after ({len(self.groups)} prompts)"]
        pairs = zip(before.groups, self.groups, strict=True)
        for old, new in sorted(pairs, key=lambda pair: pair[0].episodes[0].reward == pair[1].episodes[0].reward)[:2]:
            prompt = old.prompt.row.prompt
            lines += [
                f"  prompt: {_shortened(prompt if isinstance(prompt, str) else prompt[-1]['content'])}",
                f"  before: {_shortened(old.episodes[0].response)}",
                f"  after:  {_shortened(new.episodes[0].response)}",
            ]
        return lines

    @property
    def _score(self) -> str:
        """A failure's score is a stand-in, so a mean never stands without their number."""
        failed = sum(episode.reward_failed for group in self.groups for episode in group.episodes)
        return f"{fmean(self.rewards):.3f}" + (f" with {failed} failed" if failed else "")


def _measure(groups: list[Group]) -> str:
    return "accuracy" if {one.reward for group in groups for one in group.episodes} <= {0, 1} else "reward"


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
