"""What the trainer minimises. The controller makes an objective too, so torch loads only once one is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from forge.config.schema import REFERENCE, Config
from forge.errors import InputError, suggest
from forge.rl.types import Episode, Sample, Totals

if TYPE_CHECKING:
    from torch import Tensor, device

Unit = Literal["sample", "episode", "group"]


@dataclass(frozen=True)
class ModelOutput:
    """A forward pass. Each tensor is float32, with an entry for each target of each sample, one after another."""

    logprobs: Tensor
    entropy: Tensor
    samples: Sequence[Sample]
    episodes: Sequence[Episode]
    """The episode of each sample."""
    version: int | None
    """The version of the weights. None after the first update of a batch, as no sampler has had those."""
    to_device: Callable[[np.ndarray], Tensor]
    computed: dict[str, Tensor] = field(default_factory=dict)
    """The values that the trainer has computed itself: with LoRA, the reference's."""
    recorded: list[tuple[str, Tensor]] = field(default_factory=list)

    def values(self, name: str) -> Tensor:
        """The samples' values of this name."""
        if name in self.computed:
            return self.computed[name]
        for sample in self.samples:
            if name not in sample.values:
                raise InputError(f"the objective reads {name}, which a sample lacks; {suggest(name, sample.values)}")
        return self.to_device(np.concatenate([sample.values[name] for sample in self.samples]))

    def for_each_target(self, values: Iterable[Any]) -> Tensor:
        """From a number for each sample, or an array for each, to a number for each target."""
        pairs = zip(values, self.samples, strict=True)
        return self.to_device(np.concatenate([np.broadcast_to(value, sample.targets) for value, sample in pairs]))

    def sum_by_sample(self, values: Tensor) -> Tensor:
        """From a number for each target to their sum in each sample."""
        import torch

        return torch.stack([part.sum() for part in values.split([sample.targets for sample in self.samples])])

    def record(self, metric: str, values: Tensor) -> None:
        """Report the mean of such values over the whole step. It does not wait for the device."""
        self.recorded.append((metric, values.detach().flatten()))


class Objective:
    """A loss, apart from how ranks and micro-batches share the work."""

    unit: Unit = "group"
    """Packing never splits one, so a call gets all of its samples, side by side and in order."""
    metric = "rl_trainer/avg_loss"
    """The name under which a step's loss is reported."""
    entropy_gradient = True
    """Whether `ModelOutput.entropy` has a gradient, which takes more memory."""
    needs_advantages = False
    """Whether only advantages teach it anything, so that a run which has none is stopped."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def setup(self, device: device) -> None:
        """Runs in each rank of the trainer, before the model loads."""

    def __call__(self, output: ModelOutput, samples: Sequence[Sample], totals: Totals) -> Tensor:
        """These samples' part of the step's loss. The parts are summed, so divide by one of the `totals`."""
        raise NotImplementedError

    def is_masked(self, episode: Episode) -> bool:
        """Whether an episode carries no loss, so that `Totals.tokens` leaves its tokens out."""
        return False

    def has_gradient(self, episode: Episode) -> bool:
        """Whether an episode can move the gradient. The trainer computes only those that can."""
        return not self.is_masked(episode)


class PolicyObjective(Objective):
    """The policy gradient, as the config's `loss` describes it."""

    metric = "rl_trainer/avg_grpo_loss"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._settings = loss = config.loss.resolved()
        # Nothing is known of a user's loss or subclass, which may well have a gradient without an advantage.
        is_custom = loss.is_custom or type(self) is not PolicyObjective
        self.entropy_gradient = bool(loss.entropy_bonus) or is_custom
        self.needs_advantages = not self.entropy_gradient
        whole = loss.is_custom or loss.type == "gspo" or loss.off_policy_mask_threshold is not None
        if type(self) is PolicyObjective or self.unit == "sample":
            self.unit = "episode" if whole else "sample"

    def setup(self, device: device) -> None:
        from forge.rl.losses import Loss

        self._loss = Loss(self.config.loss_for_sampler(), device)

    def is_masked(self, episode: Episode) -> bool:
        return self._settings.mask_truncated and episode.truncated

    def has_gradient(self, episode: Episode) -> bool:
        acts = not self.needs_advantages or self._settings.beta or episode.has_advantage
        return bool(acts) and not self.is_masked(episode)

    def advantages(self, output: ModelOutput) -> Tensor:
        """The advantage of each target."""
        pairs = zip(output.samples, output.episodes, strict=True)
        return output.for_each_target(sample.values.get("advantages", one.advantage) for sample, one in pairs)

    def __call__(self, output: ModelOutput, samples: Sequence[Sample], totals: Totals) -> Tensor:
        from forge.rl.losses import Tokens

        settings, lengths = self._settings, list[int]()
        for index, (sample, episode) in enumerate(zip(samples, output.episodes, strict=True)):
            goes_on = index and episode is output.episodes[index - 1]
            lengths.append(sample.targets + (lengths.pop() if goes_on else 0))
        sampler, reference = output.values("logprobs"), output.values(REFERENCE.value) if settings.beta else None
        on_policy = output.values("policy_versions") == (-1 if output.version is None else output.version)
        advantages = self.advantages(output)
        tokens = Tokens(output.logprobs, output.entropy, sampler, advantages, reference, tuple(lengths), on_policy)
        losses, statistics = self._loss(tokens)
        for name, values in statistics.items():
            # After an update, the gap to the sampler would no longer show whether the two agree.
            if output.version is not None or not name.endswith("_error"):
                output.record(f"rl_trainer/{name}", values)
        losses = losses * output.for_each_target(self._weight(episode, totals) for episode in output.episodes)
        if settings.entropy_bonus:  # It is on the mean over tokens under every average, so its size means the same.
            bonus = (0 if self.is_masked(one) else settings.entropy_bonus / totals.tokens for one in output.episodes)
            losses = losses - output.entropy * output.for_each_target(bonus)
        return losses.sum()

    def _weight(self, episode: Episode, totals: Totals) -> float:
        """The weight of each of an episode's tokens."""
        if self.is_masked(episode):
            return 0.0
        if self._settings.average == "tokens":
            return 1 / totals.tokens
        length = episode.targets if self._settings.average == "episodes" else self.config.max_res_tokens
        return 1 / (totals.episodes * length)


def sole_divisor(objective: Objective) -> Literal["tokens", "episodes"] | None:
    """The one of the `Totals` that divides the whole loss, if the loss is known to use them in no other way."""
    kind = type(objective)
    if not isinstance(objective, PolicyObjective) or any(
        getattr(kind, name) is not getattr(PolicyObjective, name) for name in ("__call__", "_weight")
    ):
        return None
    if objective._settings.average == "tokens":
        return "tokens"
    return None if objective._settings.entropy_bonus else "episodes"
