"""The work that a config can give: a rank's fullest forward passes, and the length of the run."""

import math
from dataclasses import dataclass

from forge.config.schema import TrainingConfig
from forge.errors import InputError
from forge.models.layer_sizes import Settings
from forge.planning.mesh import ParallelDims
from forge.planning.shape import Shape

_FLOPS = 400e12
_DECODED_BLOCK_S = 2e-4


@dataclass(frozen=True)
class Workload:
    tokens: int
    """Inputs of one rank."""
    keys: int
    """More than `tokens`, as each episode gets its own copy of its prompt's keys and values."""
    targets: int
    longest: int
    """Sequence, before `cp` splits it."""
    accumulates: bool
    """Whether a step may have several micro-batches, so that gradients and activations are held together."""
    cp: int = 1


def step_tokens(config: TrainingConfig) -> int:
    return config.batch_shape().groups * config.batch_shape().group_tokens


def run_seconds(config: TrainingConfig, shape: Shape) -> float:
    """Roughly, on recent GPUs and uncompiled, with sequences of half the greatest length."""
    training = 8 * shape.active * step_tokens(config) / 2 / (_FLOPS * config.actors.trainer.ranks)
    decoding = config.online.max_res_tokens / 2 * shape.layers * _DECODED_BLOCK_S if config.online else 0
    return config.steps * (training + decoding)


def context_length(settings: Settings) -> int | None:
    return settings.get("max_position_embeddings") or settings.get("n_positions")


def check_positions(config: TrainingConfig, settings: Settings) -> None:
    limit, longest = context_length(settings), config.batch_shape().longest
    if limit and longest > limit:
        keys = "max_req_tokens + max_res_tokens" if config.online else "max_sequence_tokens"
        raise InputError(f"{keys} is {longest}, but {config.model} has {limit} positions")


def fullest_passes(config: TrainingConfig, mesh: ParallelDims, groups: int | None = None) -> list[Workload]:
    """Every prompt and response is as long as it may be, and micro-batches fill the budget if `groups` can.

    A sequence over the budget goes alone, which is a second kind of pass. `groups` defaults to a step's.
    """
    longest, budget = config.batch_shape().longest, config.trainer.max_tokens_per_microbatch * mesh.cp
    batch = config.batch_shape()
    prompt, response, episodes, groups = (
        batch.prompt_tokens,
        batch.response_tokens,
        batch.samples,
        groups or batch.groups,
    )
    if batch.packed:
        groups = max(groups, 2 * mesh.ranks * math.ceil(budget / longest))
    # A group over the budget is split, and each part repeats the prompt.
    together = min(episodes, max(1, (budget - prompt) // response))
    part = prompt + together * response
    total = part * math.ceil(groups * math.ceil(episodes / together) / (mesh.ranks // mesh.cp))

    def of(tokens: int) -> Workload:
        keys, targets = tokens * (prompt + together * longest) / part, tokens * together * response / part
        own = (math.ceil(count / mesh.cp) for count in (tokens, keys, targets))
        return Workload(next(own), next(own), next(own), min(longest, tokens), total > tokens, mesh.cp)

    return [of(min(total, budget)), *[of(longest)] * (longest > budget)]
