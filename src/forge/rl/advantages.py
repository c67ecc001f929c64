"""Baselines: an episode is judged against the others of its group."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from forge.config.schema import LossConfig
from forge.config.user_code import load_callable
from forge.errors import InputError
from forge.rl.types import Batch, Episode, Group

# Keeps rewards that differ only by rounding from getting advantages of full size.
EPSILON = 1e-4

Rewards = Sequence[float | None]


def advantages(rewards: Rewards, scale: float | None = None, leave_one_out: bool = False) -> list[float]:
    """(reward - mean) / scale, by default their standard deviation. Exactly 0 for ties and for a missing reward.

    With `leave_one_out` the mean is that of the other rewards, as in RLOO.
    """
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, scale = math.fsum(known) / len(known), scale or _standard_deviation(known)
    scale *= (len(known) - 1) / len(known) if leave_one_out else 1
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def with_advantages(group: Group, config: LossConfig | None = None) -> Group:
    """Under `advantage_scale=batch` they are only centred, until `with_batch_scale` sees the whole step."""
    config = (config or LossConfig()).resolved()
    if ":" in config.advantage:
        return _with_custom(group, config.advantage)
    return _scaled(group, None if config.advantage_scale == "group" else 1.0, config)


def with_batch_scale(batch: Batch, config: LossConfig) -> Batch:
    """It starts from the rewards, so a second call changes nothing."""
    if config.resolved().advantage_scale != "batch":
        return batch
    scale = _standard_deviation([episode.reward for group in batch.groups for episode in group.episodes])
    return replace(batch, groups=tuple(_scaled(group, scale, config) for group in batch.groups))


def _scaled(group: Group, scale: float | None, config: LossConfig) -> Group:
    rewards = [episode.reward for episode in group.episodes]
    return group.with_each("advantage", advantages(rewards, scale, config.advantage == "rloo"))


def _standard_deviation(rewards: Rewards) -> float:
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return EPSILON
    return math.dist(known, [math.fsum(known) / len(known)] * len(known)) / math.sqrt(len(known) - 1) + EPSILON


def _with_custom(group: Group, name: str) -> Group:
    """The user's function gives each episode a number, or a number for each of its targets."""

    def with_advantage(episode: Episode, given: Any) -> Episode:
        values = np.asarray(given, float)
        if values.shape not in ((), (episode.targets,)) or not np.isfinite(values).all():
            raise ValueError(f"{given!r:.80} is neither a finite number nor {episode.targets} of them")
        if not values.ndim or not episode.samples:
            return replace(episode, advantage=float(values.sum()))
        parts = np.split(values, np.cumsum([sample.targets for sample in episode.samples])[:-1])
        samples = (one.with_values(advantages=part) for one, part in zip(episode.samples, parts, strict=True))
        return replace(episode, samples=tuple(samples), advantage=float(values.mean()))

    result = load_callable(name, "the advantage function")(group)
    try:
        if isinstance(result, Mapping | Set):
            raise TypeError(f"it gave a {type(result).__name__}, not a list in their order")
        episodes = tuple(with_advantage(*pair) for pair in zip(group.episodes, result, strict=True))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the advantage function {name} must return an advantage for each of the {len(group.episodes)} episodes "
            f"of a group: {error}"
        ) from None
    return replace(group, episodes=episodes)
