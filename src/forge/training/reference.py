"""One rank of a frozen model that scores tokens: the starting model, which is the reference, or another."""

from collections.abc import Sequence

import torch

from forge.config.model import ModelSpec
from forge.config.schema import REFERENCE, FrozenModel, TrainingConfig
from forge.models.truncation import UNTRUNCATED, distribution_of
from forge.observability import Tracer
from forge.rl.types import Group
from forge.training.parallel import load_sharded
from forge.training.passes import Passes
from forge.training.world import World


class Reference:
    def __init__(self, config: TrainingConfig, spec: ModelSpec, world: World, frozen: FrozenModel = REFERENCE) -> None:
        self._value = frozen.value
        self._temperature, truncation = distribution_of(config)
        # Top-k and top-p are part of the policy. Another model's own nucleus may well lack the policy's tokens.
        self._truncation = UNTRUNCATED if frozen.model else truncation
        self._lm = load_sharded(spec, config.trainer, world, trained=False)
        self.passes = Passes(self._lm, config.trainer, world)
        with torch.no_grad():
            self.passes.warm_up(spec.max_tokens, self._temperature, False, self._truncation)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """The groups with this model's log-probs, under the sampling settings. All ranks call it together."""
        with Tracer("reference_perf/forward", track_memory=True):
            scored = self.passes.logprobs(groups, temperature=self._temperature, truncation=self._truncation)
        return [group.with_values(self._value, own) for group, own in zip(groups, scored, strict=True)]
