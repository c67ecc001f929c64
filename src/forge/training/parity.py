"""Measures how far a sampler's log-probs are from the trainer's, and how far rounding alone would move them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from forge.rl.types import Group
from forge.training.trainer import Trainer


def measure(trainer: Trainer, groups: Sequence[Group]) -> list[tuple[float, float]]:
    """For each group, sampled at temperature 1: its mean absolute gap, and that of rounding. All ranks call it.

    Models differ tenfold in how they amplify rounding, most of all through their routers. So the trainer scores the
    tokens again with its embeddings moved by their last bit, after which every layer rounds in another way.
    """
    embeddings = trainer.lm.model.get_input_embeddings()
    generator = torch.Generator(trainer.lm.device).manual_seed(0)
    with torch.compiler.set_stance("force_eager"):  # A pass without gradients would be compiled for this alone.
        scored = trainer.passes.logprobs(groups)
        with embeddings.register_forward_hook(partial(_jittered, generator)):
            again = trainer.passes.logprobs(groups)
    return [
        (_gap(own, [sample.values["logprobs"] for sample in group.samples]), _gap(own, other))
        for group, own, other in zip(groups, scored, again, strict=True)
    ]


def _jittered(generator: torch.Generator, module: object, inputs: object, output: Tensor) -> Tensor:
    noise = torch.empty_like(output, dtype=torch.float32).uniform_(-1, 1, generator=generator)
    return (output * (1 + torch.finfo(output.dtype).eps * noise)).to(output.dtype)


def _gap(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    return float(np.abs(np.concatenate(first) - np.concatenate(second)).mean())
