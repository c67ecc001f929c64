"""One rank of the frozen starting model, which the KL term holds the policy to."""

import torch

from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.observability import Tracer
from forge.rl.types import Group
from forge.training.compiling import warm_up
from forge.training.packing import episodes_of
from forge.training.parallel import check_exchanges, load_sharded, own_microbatches
from forge.training.world import World


class Reference:
    def __init__(self, config: Config, spec: ModelSpec, world: World) -> None:
        self._config = config
        self._world = world
        self._lm = load_sharded(spec, config.trainer, world, trained=False)
        if config.trainer.compile:
            budget, temperature = config.trainer.max_tokens_per_microbatch, config.policy.sampling_params.temperature
            torch.no_grad()(warm_up)(self._lm, spec.max_tokens, budget, temperature)

    @torch.no_grad()
    def score(self, group: Group) -> Group:
        """The group with `ref_logprobs`, at the sampling temperature. All ranks call it together."""
        own: dict[int, tuple[float, ...]] = {}
        with Tracer("reference_perf/forward", track_memory=True):
            for microbatch in own_microbatches(self._lm, [group], self._config.trainer, self._world):
                logprobs, _ = self._lm(microbatch, self._config.policy.sampling_params.temperature)
                if lengths := [len(episode.token_ids) for episode in episodes_of(microbatch, [group])]:
                    for (_, index), part in zip(microbatch.episodes, logprobs.cpu().split(lengths), strict=True):
                        own[index] = tuple(part.tolist())
        check_exchanges(self._lm)
        scored = {index: part for rank in self._world.gather(own) for index, part in rank.items()}
        return group.with_each("ref_logprobs", [scored[index] for index in range(len(group.episodes))])
