"""From the config's `rewards` list to functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from forge.config.imports import load_callable
from forge.config.schema import Config
from forge.errors import InputError, suggest
from forge.rewards.builtin import BUILT_IN


@dataclass(frozen=True)
class RewardSpec:
    fn: str
    """A built-in name, `file.py:function` or `module:function`."""
    name: str
    """Its name in metrics and messages."""
    weight: float = 1.0
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for every call."""
    on_failure: float | Literal["skip"] | None = None
    """Its value, before the weight, when it fails. `skip` leaves the episode out, and None is the group's worst."""


def configured_rewards(config: Config) -> list[RewardSpec]:
    """The run's rewards, with the options that default to its other settings."""
    specs = parse_rewards(config.rewards)
    if not (config.environment.fn or config.rollout) and any(spec.fn == "environment" for spec in specs):
        raise InputError(
            "the reward environment needs a class in environment.fn, or a rollout; tools alone give no reward"
        )
    return [_with_lengths(spec, config.max_res_tokens) if spec.fn == "length_penalty" else spec for spec in specs]


def parse_rewards(entries: Sequence[Any]) -> list[RewardSpec]:
    specs: list[RewardSpec] = []
    for position, entry in enumerate(entries):
        where = f"rewards[{position}]"
        entry = {"fn": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, dict):
            raise InputError(f"{where}={entry!r} must be a name, or {{fn: name, weight: number}}")
        for key in entry:
            if key not in (keys := ("fn", "name", "weight", "options", "on_failure")):
                raise InputError(f"unknown key {where}.{key}; {suggest(str(key), keys)}")
        fn, weight = entry.get("fn"), entry.get("weight", 1.0)
        if not isinstance(fn, str):
            raise InputError(f"{where}.fn must name a reward")
        if not _is_number(weight):
            raise InputError(f"{where}.weight={weight!r} must be a number")
        options = entry.get("options", {})
        if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
            raise InputError(f"{where}.options={options!r} must be {{parameter: value}}")
        on_failure = entry.get("on_failure")
        if on_failure not in (None, "skip") and not _is_number(on_failure):
            raise InputError(f"{where}.on_failure={on_failure!r} must be skip or a number")
        name = str(entry.get("name") or fn.rpartition(":")[2])
        if name == "total" or any(spec.name == name for spec in specs):
            raise InputError(f"{where}: the name {name} is taken; write {{fn: {fn}, name: another}}")
        specs.append(RewardSpec(fn, name, float(weight), options, on_failure))
    return specs


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _with_lengths(spec: RewardSpec, max_res_tokens: int) -> RewardSpec:
    for key, value in spec.options.items():
        if key in ("max_tokens", "ramp_tokens") and (type(value) is not int or value < 1):
            raise InputError(f"the reward {spec.name}: {key}={value!r} must be a whole number above 0")
    max_tokens = spec.options.get("max_tokens", max_res_tokens)
    # DAPO's ramp is 4,096 of 20,480 tokens.
    options = {"max_tokens": max_tokens, "ramp_tokens": max(1, max_tokens // 5)} | spec.options
    if options["ramp_tokens"] > max_tokens:
        raise InputError(f"the reward {spec.name}: ramp_tokens must be at most max_tokens={max_tokens}")
    return replace(spec, options=options)


def load_reward(fn: str) -> Callable[..., Any]:
    if ":" in fn:
        return load_callable(fn, "the reward")
    if fn not in BUILT_IN:
        raise InputError(f"unknown reward {fn}; {suggest(fn, BUILT_IN)} (your own is file.py:function)")
    return BUILT_IN[fn]
