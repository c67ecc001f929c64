"""Losses as users write them, and as they break them."""

import os
from pathlib import Path

import torch

from forge.rl.losses import clipped


def sequence_level(tokens, config):
    """GSPO, written for one episode."""
    ratio = (tokens.logprobs - tokens.old_logprobs).mean().exp()
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -torch.minimum(ratio * tokens.advantages, bounded * tokens.advantages)


def exploring(tokens, config):
    """DAPO with an entropy bonus of 0.2, which has a gradient where the advantage is 0."""
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    plain, bounded = (r * tokens.advantages for r in (ratio, ratio.clamp(1 - config.clip_low, 1 + config.clip_high)))
    return -torch.minimum(plain, bounded) - 0.2 * tokens.entropy, bounded < plain


def averaged(tokens, config):
    return -(tokens.logprobs * tokens.advantages).mean()


def detached(tokens, config):
    return -tokens.old_logprobs * tokens.advantages


def forgetful(tokens, config):
    pass


def misspelt(tokens, config):
    return tokens.log_probs


def too_few(tokens):
    return tokens.logprobs


def too_large_once(tokens, config):
    """DAPO, which runs out of memory in its first call on a real episode, also across restarts of the trainer."""
    mark = Path(os.environ["FORGE_TEST_FAILED_ONCE"])
    if tokens.old_logprobs.tolist() != [-1.0, -2.0, -0.5] and not mark.exists():
        mark.touch()
        raise torch.OutOfMemoryError("CUDA out of memory, as planted")
    return clipped(tokens, config)
