"""A small step whose log-probs are given, so that a loss can be worked out with no model."""

import math
from dataclasses import replace
from functools import partial

import torch

from forge.models.device import to_device
from forge.models.packing import shard_batch
from forge.rl.objective import ModelOutput, PolicyObjective
from forge.rl.types import Batch
from tests import tiny

MAX_LENGTH = 4
# Between them: ratios inside and outside each loss's range, on either side, under both signs of the advantage.
RATIOS = ([1.0, 1.25, 8.0], [0.5, 1.5], [0.5], [2.0, 1.0, 0.7, 1.1])
ADVANTAGES = (2.0, -1.0, 0.5, -0.5)
TRUNCATED = (False, False, False, True)
LOGPROBS = ([-1.0, -2.0, -0.5], [-3.0, -1.0], [-2.0], [-0.5, -1.5, -1.0, -2.0])
REFERENCE = ([-1.2, -1.5, -0.5], [-2.0, -1.1], [-2.5], [-0.7, -1.0, -1.0, -3.0])
ENTROPY = ([0.3, 1.0, 2.0], [0.1, 0.7], [1.5], [0.2, 0.4, 0.9, 1.1])
SAMPLER = [[p - math.log(r) for p, r in zip(*rows, strict=True)] for rows in zip(LOGPROBS, RATIOS, strict=True)]


def flat(rows):
    return torch.tensor([value for row in rows for value in row])


def evaluate(*overrides):
    """The step's loss, its gradient for each log-prob, and the statistics."""
    config, cpu = tiny.config(f"max_res_tokens={MAX_LENGTH}", *overrides), torch.device("cpu")
    (objective := PolicyObjective(config)).setup(cpu)
    episodes = tuple(
        tiny.episode([0], [0] * len(sampler), sampler, ref_logprobs=reference, advantage=advantage, truncated=cut)
        for sampler, reference, advantage, cut in zip(SAMPLER, REFERENCE, ADVANTAGES, TRUNCATED, strict=True)
    )
    group, logprobs = replace(tiny.group(1, [1]), episodes=episodes), flat(LOGPROBS).requires_grad_()
    ((work,),) = shard_batch(Batch(0, (group,)), objective, config.trainer, 1)
    on_cpu = partial(to_device, dtype=torch.float32, device=cpu)
    # A later version than the one that sampled.
    output = ModelOutput(logprobs, flat(ENTROPY), group.samples, episodes, 1, on_cpu)
    (loss := objective(output, group.samples, work.totals)).backward()
    statistics = {name.removeprefix("rl_trainer/"): values for name, values in output.recorded}
    return loss.item(), logprobs.grad.tolist(), statistics
