"""Finds changes to a config that make it fit, by planning it again with each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from forge.config.keys import given
from forge.config.schema import SameConfig, TrainingConfig
from forge.planning.hardware import USUAL_GPUS_PER_HOST

GPUS_PER_HOST = "--gpus-per-host"
Changes = dict[str, Any]

_HOSTS = (*range(2, 9), *(step * n for step in (2, 4, 8, 16, 32) for n in range(5, 9)))
_FEWEST_TOKENS = 1024
_COSTS = {
    "trainer.activation_checkpointing": "computes each block twice",
    "trainer.optimizer.moments_dtype": "rounds AdamW's state",
    "trainer.offload.activations": "needs host memory",
    "trainer.offload.state": "needs host memory, and is slower",
    GPUS_PER_HOST: "needs a host with that many",
    "trainer.lora.rank": "trains only adapters",
}


def advise(config: TrainingConfig, gpus: int, excess: Callable[[Changes], float]) -> list[Changes]:
    """Sets of changes, each of which is enough.

    `excess` plans with some changes, and gives the bytes that do not fit, or infinity if they are not allowed. `gpus`
    are a host's.
    """
    knobs = _knobs(config, gpus)
    alone = [next(({key: v} for v in values if not excess({key: v})), None) for key, values in knobs.items()]
    found = [changes for changes in alone if changes]
    # LoRA changes what is trained, so it is never the only way that is looked for.
    knobs.pop("trainer.lora.rank", None)
    same_hardware = {key: values for key, values in knobs.items() if key not in (GPUS_PER_HOST, "actors.trainer.hosts")}
    for together in (_combined(same_hardware, excess), _combined(knobs, excess)):
        if together and together not in found:
            found.insert(0, together)
    return found


def describe(changes: Changes) -> str:
    """The changes as they are typed on a command line."""
    text = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
    costs = "; ".join(_COSTS[key] for key in changes if key in _COSTS)
    return f"{text}  ({costs})" if costs else text


def changed(config: SameConfig, changes: Changes) -> SameConfig:
    """A copy, which shares the sections that have no change."""
    for key, value in changes.items():
        config = config if key == GPUS_PER_HOST else _with(config, key, value)
    return config


def _with(section: Any, key: str, value: Any) -> Any:
    if isinstance(section, dict):
        return section | {key: value}
    name, _, rest = key.partition(".")
    return replace(section, **{name: _with(getattr(section, name), rest, value) if rest else value})


def _combined(knobs: Mapping[str, list[Any]], excess: Callable[[Changes], float]) -> Changes | None:
    """Turn each knob in turn as far as it helps, and then each back as far as the others allow."""
    changes: Changes = {}
    left = excess(changes)
    for key in [*knobs, *knobs]:  # One may help only after a later one, as more ranks do after more GPUs.
        for value in knobs[key]:
            if left and (tried := excess(changes | {key: value})) < left:
                changes, left = changes | {key: value}, tried
    if left:
        return None
    for key in reversed(list(changes)):
        without = {other: value for other, value in changes.items() if other != key}
        milder = [without, *(changes | {key: value} for value in knobs[key])]
        changes = next(tried for tried in milder if not excess(tried))
    return changes


def _knobs(config: TrainingConfig, gpus: int) -> dict[str, list[Any]]:
    """Each key with the values to try, from the least change. The keys that cost least come first."""
    trainer, ranks = config.trainer, config.actors.trainer
    local, most = config.provisioner.launcher == "local", max(gpus, USUAL_GPUS_PER_HOST)

    def doubled(value: int, limit: int) -> list[int]:
        return [value << n for n in range(1, limit.bit_length()) if value << n <= limit]

    def halved(value: Any, limit: int) -> list[int]:
        value = given(value, 0)  # The plan has already tried an `auto` at its least.
        return [value >> n for n in range(1, value.bit_length()) if value >> n >= limit]

    knobs: dict[str, list[Any]] = {
        "trainer.defer_fsdp_grad_sync": [False],
        "trainer.reshard_after_forward": [True],
        "trainer.reshard_experts_after_forward": [True],
        "trainer.activation_checkpointing": [True],
        "trainer.max_tokens_per_microbatch": halved(trainer.max_tokens_per_microbatch, _FEWEST_TOKENS),
        "trainer.parallelism.dp_replicate": halved(trainer.parallelism.dp_replicate, 1),
        "trainer.parallelism.ep": doubled(trainer.parallelism.ep, max(ranks.ranks, most)),
        "trainer.parallelism.cp": doubled(trainer.parallelism.cp, max(ranks.ranks, most)),
        GPUS_PER_HOST: list(range(gpus + 1, most + 1)) if local else [],
        "actors.trainer.procs": list(range(ranks.procs + 1, most + 1)),
    }
    for role in config.frozen_models():
        knobs[f"services.{role}.procs"] = doubled(config.roles()[role].procs, most)
    if online := config.online:
        procs, arguments = online.services.policy.procs, online.policy.engine_args
        by_args = "tensor_parallel_size" in arguments and procs == 1
        key = "policy.engine_args.tensor_parallel_size" if by_args else "services.policy.procs"
        knobs[key] = doubled(arguments.get("tensor_parallel_size", procs), most)
        knobs["policy.max_batch_size"] = halved(online.policy.max_batch_size, online.group_size)
        knobs["policy.engine_args.gpu_memory_utilization"] = [0.05, 0.25, 0.5, 0.9, 0.95]
    return knobs | {
        "actors.trainer.hosts": [] if local else [hosts for hosts in _HOSTS if hosts > (ranks.hosts or math.inf)],
        "trainer.optimizer.moments_dtype": ["bfloat16"],
        "trainer.offload.activations": [True],
        "trainer.offload.state": [True],
        "trainer.lora.rank": [] if trainer.lora.rank else [16],
    }
