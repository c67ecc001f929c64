"""The work that a config can give: a rank's fullest forward passes, and the length of the run."""

import math
from dataclasses import dataclass

from forge.config.schema import Config
from forge.config.sft import SftConfig
from forge.errors import InputError
from forge.planning.families import Settings, count_experts
from forge.planning.mesh import Mesh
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


def longest_sequence(config: Config | SftConfig) -> int:
    return config.max_req_tokens + config.max_res_tokens if isinstance(config, Config) else config.max_sequence_tokens


def group_tokens(config: Config | SftConfig) -> int:
    """The most inputs that a group, or a row of SFT, can have."""
    if isinstance(config, Config):
        return config.max_req_tokens + config.group_size * config.max_res_tokens
    return config.max_sequence_tokens


def step_tokens(config: Config | SftConfig) -> int:
    if isinstance(config, Config):
        return config.prompts_per_step * group_tokens(config)
    return config.rows_per_step * group_tokens(config)


def run_seconds(config: Config | SftConfig, shape: Shape) -> float:
    """Roughly, on recent GPUs and uncompiled, with sequences of half the greatest length."""
    count, experts = shape.parameters, count_experts(shape.settings)
    active = count.dense + (count.experts * shape.top_k / experts if experts else 0)
    training = 8 * active * step_tokens(config) / 2 / (_FLOPS * config.actors.trainer.ranks)
    decoding = config.max_res_tokens / 2 * shape.layers * _DECODED_BLOCK_S if isinstance(config, Config) else 0
    return config.steps * (training + decoding)


def context_length(settings: Settings) -> int | None:
    return settings.get("max_position_embeddings") or settings.get("n_positions")


def check_positions(config: Config | SftConfig, settings: Settings) -> None:
    limit, longest = context_length(settings), longest_sequence(config)
    if limit and longest > limit:
        keys = "max_req_tokens + max_res_tokens" if isinstance(config, Config) else "max_sequence_tokens"
        raise InputError(f"{keys} is {longest}, but {config.model} has {limit} positions")


def fullest_passes(config: Config | SftConfig, mesh: Mesh, groups: int | None = None) -> list[Workload]:
    """Every prompt and response is as long as it may be, and micro-batches fill the budget if `groups` can.

    A sequence over the budget goes alone, which is a second kind of pass. `groups` defaults to a step's.
    """
    longest, budget = longest_sequence(config), config.trainer.max_tokens_per_microbatch * mesh.cp
    if isinstance(config, Config):
        prompt, response, episodes = config.max_req_tokens, config.max_res_tokens, config.group_size
        groups = groups or config.prompts_per_step
    else:
        prompt, response, episodes, groups = 0, longest, 1, config.rows_per_step
        if not config.dataset.path.startswith("task:"):  # A row may be a pack, of a size that only the data knows.
            groups = max(groups, 2 * mesh.ranks * math.ceil(budget / longest))
    # A group over the budget is split, and each part repeats the prompt.
    together = min(episodes, max(1, (budget - prompt) // response))
    part = prompt + together * response
    total = part * math.ceil(groups * math.ceil(episodes / together) / (mesh.ranks // mesh.cp))

    def of(tokens: int) -> Workload:
        keys, targets = tokens * (prompt + together * longest) / part, tokens * together * response / part
        own = (math.ceil(count / mesh.cp) for count in (tokens, keys, targets))
        return Workload(next(own), next(own), next(own), min(longest, tokens), accumulates=total > tokens)

    return [of(min(total, budget)), *[of(longest)] * (longest > budget)]
