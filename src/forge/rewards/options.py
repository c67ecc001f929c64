"""Reads the `options` of a judge or a reward model into a dataclass whose fields are config keys."""

import math
from dataclasses import fields
from typing import Any, TypeVar

from forge.config.keys import REQUIRED, Rule
from forge.errors import InputError, suggest

T = TypeVar("T")

TEXT = Rule("text that is not empty", lambda value: isinstance(value, str) and bool(value.strip()))
SWITCH = Rule("true or false", lambda value: isinstance(value, bool))


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def read_options(schema: type[T], options: dict[str, Any], reward: str) -> T:
    """No message shows a value, which may be a secret in the wrong place."""
    known = {one.name: one for one in fields(schema)}  # type: ignore[arg-type]
    for name in options.keys() - known.keys():
        raise InputError(f"the reward {reward} has no option {name}; {suggest(name, known)}")
    for name, one in known.items():
        rule, value = one.metadata["allowed"], options.get(name)
        if value is None and one.default == REQUIRED:
            raise InputError(f"the reward {reward} needs options.{name}, which is {rule.expected}")
        if value is not None and not rule.holds(value):
            raise InputError(f"the reward {reward}: options.{name} must be {rule.expected}")
    return schema(**{name: value for name, value in options.items() if value is not None})
