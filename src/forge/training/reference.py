"""One rank of the frozen starting model, which the KL term holds the policy to."""

from collections.abc import Sequence

import torch

from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.observability import Tracer
from forge.rl.types import Group
from forge.training.packing import episodes_of
from forge.training.parallel import load_sharded
from forge.training.passes import Passes
from forge.training.world import World


class Reference:
    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        self._temperature = config.policy.sampling_params.temperature
        self._world = world
        self._lm = load_sharded(spec, config.trainer, world, trained=False)
        self.passes = Passes(self._lm, config.trainer, world)
        with torch.no_grad():
            self.passes.warm_up(spec.max_tokens, self._temperature)

    @torch.no_grad()
    def score(self, groups: Sequence[Group]) -> list[Group]:
        """The groups with `ref_logprobs`, at the sampling temperature. All ranks call it together."""
        own: dict[tuple[int, int], tuple[float, ...]] = {}
        with Tracer("reference_perf/forward", track_memory=True):
            results = self.passes.run(groups, lambda one: (one, self._lm(one, self._temperature)[0]))
            for microbatch, logprobs in results:
                parts = logprobs.cpu().split([len(episode.token_ids) for episode in episodes_of(microbatch, groups)])
                own |= {place: tuple(part.tolist()) for place, part in zip(microbatch.episodes, parts, strict=True)}
        scored = {place: part for rank in self._world.gather(own) for place, part in rank.items()}
        return [
            group.with_each("ref_logprobs", [scored[number, index] for index in range(len(group.episodes))])
            for number, group in enumerate(groups)
        ]
