"""Proves, before a run trains, that the policy's engine and the trainer compute the same model."""

import asyncio
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forge.config.schema import Config
from forge.controller.replica import Replica, ReplicaFailure
from forge.errors import RunError
from forge.generation.engine import Request, all_of
from forge.rl.types import Episode, Group, Prompt, Slot
from forge.run.preflight import Plan

_SAMPLES, _TOKENS = 8, 24
_LONGEST_ON_GPUS, _LONGEST_ON_CPUS = 8192, 512
# The limit of the mean gap is a multiple of the model's own rounding, plus what other kernels add.
# A confident policy's gap comes from a token or two, which may round alike in the trainer's two passes by chance. In
# bfloat16 a logit above 16 moves by 0.125 at least, and the floor allows a few such moves in a sample.
_ROUNDINGS, _FLOORS = 3, {"float32": 2e-3, "bfloat16": 2e-2}
# FP8 has four bits fewer than bfloat16.
_FP8_ROUNDINGS, _FP8_FLOOR = 16, 0.1


async def check_parity(plan: Plan, roles: Mapping[str, Any], step: int) -> str:
    """Raise unless every replica agrees with the trainer, which both hold version `step`. Returns what it found."""
    prompts = _probes(plan, await roles["dataset"].prompt.call_one(Slot(step + 1, 0)))
    sampled: list[tuple[Replica, Group]] = []
    while not sampled:
        await roles["policy"].replica_set.wait_for_one()
        answers = await asyncio.gather(
            *(_sample(plan, replica, prompts) for replica in roles["policy"].replica_set.serving)
        )
        sampled = [pair for pairs in answers for pair in pairs]
    measured, *_ = (await roles["trainer"].measure_parity.call([group for _, group in sampled])).values()

    found = []
    for (replica, group), (gap, rounding) in zip(sampled, measured, strict=True):
        limit = limit_of(plan.config, plan.model.dtype, rounding)
        found.append(f"{gap:.2g} after {len(group.prompt.token_ids)} tokens (limit {limit:.2g})")
        if not gap <= limit:
            engine = plan.placement.engine.name
            advice = (
                "check policy.engine_args, or set policy.engine=torch" if engine == "vllm" else "it cannot be trained"
            )
            raise RunError(
                f"the policy and the trainer hold the same weights, but do not compute the same model: the log-probs "
                f"of replica {replica.index} differ from the trainer's by a mean of {found[-1]}, which rounding does "
                f"not explain. The {engine} engine loads or runs {plan.config.model} in another way; {advice}"
            )
    return f"the policy's log-probs differ from the trainer's by a mean of {', '.join(found)}"


def limit_of(config: Config, dtype: str, rounding: float) -> float:
    """The largest mean gap that rounding explains, given the one that the trainer has measured against itself."""
    roundings, floor = (_FP8_ROUNDINGS, _FP8_FLOOR) if _quantizes(config) else (_ROUNDINGS, _FLOORS[dtype])
    return roundings * rounding + floor


def _probes(plan: Plan, first: Prompt) -> list[Prompt]:
    """A real prompt, and its tokens shuffled to a length at which sliding windows and scaled positions act."""
    most = _LONGEST_ON_GPUS if plan.placement.roles["trainer"].on_gpus else _LONGEST_ON_CPUS
    length = min(most, _context(plan)) - _TOKENS
    if length <= len(first.token_ids):
        return [first]
    return [first, replace(first, token_ids=tuple(random.Random(0).choices(first.token_ids, k=length)))]


def _context(plan: Plan) -> int:
    asked = plan.config.policy.engine_args.get("max_model_len")
    return min(asked, plan.model.max_tokens) if isinstance(asked, int) and asked > 0 else plan.model.max_tokens


async def _sample(plan: Plan, replica: Replica, prompts: list[Prompt]) -> list[tuple[Replica, Group]]:
    requests = (Request(p.token_ids, _SAMPLES, min(_TOKENS, _context(plan) - len(p.token_ids))) for p in prompts)
    try:
        answers = await all_of(replica.call("sample", request) for request in requests)
    except ReplicaFailure:  # Its successor loads its weights as the others have.
        return []
    episodes = (tuple(Episode.of([completion]) for completion in ranks[0]) for ranks in answers)
    return [(replica, group) for group in map(Group, prompts, episodes)]


def _quantizes(config: Config) -> bool:
    """Whether the user has asked for coarser rounding than `trainer.dtype`'s."""
    arguments = config.policy.engine_args
    cache = arguments.get("kv_cache_dtype", "auto")
    weights = config.policy.quantization or arguments.get("quantization")
    return config.trainer.backend.fp8_dispatch or bool(weights) or cache != "auto"
