"""A small step whose log-probs are given, so that a loss can be worked out with no model."""

import math

import torch
from forge.rl.averaging import Average, totals_of

from forge.rl.losses import Loss, Tokens
from forge.rl.types import Episode, Group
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
    config = tiny.config(*overrides).loss
    episodes = [Episode((0,) * len(row), (), (), cut) for row, cut in zip(RATIOS, TRUNCATED, strict=True)]
    groups = [Group(None, episodes)]
    average, lengths = Average(totals_of(groups, groups, config), config, MAX_LENGTH), tuple(map(len, RATIOS))

    def each_token(values):
        return flat([value] * length for value, length in zip(values, lengths, strict=True))

    logprobs, entropy = flat(LOGPROBS).requires_grad_(), flat(ENTROPY)
    reference = flat(REFERENCE) if config.beta else None
    tokens = Tokens(logprobs, entropy, flat(SAMPLER), each_token(ADVANTAGES), reference, lengths)
    losses, statistics = Loss(config, torch.device("cpu"))(tokens)
    loss = losses @ each_token(map(average.weight, episodes))
    loss = loss - entropy @ each_token(map(average.entropy_weight, episodes))
    loss.backward()
    return loss.item(), logprobs.grad.tolist(), statistics
