"""How a config key is declared, and how a config is checked against its keys."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, fields, is_dataclass
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

from forge.errors import InputError, suggest

# OmegaConf's mark for a value that the user must give.
REQUIRED: Any = "???"
AUTO = "auto"


class Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


POSITIVE = Rule("above 0 and finite", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)


def key(default: Any, allowed: Rule | tuple[str, ...] | Mapping[str, Rule] | None = None, **facts: Any) -> Any:
    """A config key. A `default` that is callable makes the value, as for a list or a section.

    `allowed` is a rule, the choices, or for a section the rules of its keys. Null and `auto` are not put to it.
    The `facts`: a resume `may_change` it; it names a `path`, or the user's `code`; an `auto` is `kept` on resume;
    it lists entries or maps names to them, `each` of which holds some of the keys of that dataclass.
    """
    metadata = {"allowed": allowed, **facts}
    if callable(default):
        return field(default_factory=default, metadata=metadata, repr=not facts.get("secret"))
    return field(default=default, metadata=metadata)


def auto(*types: type, allowed: Rule = POSITIVE, may_change: bool = True, kept: bool = False) -> Any:
    """A key that Forge settles before the run starts, unless the user gives a value of one of `types`."""
    return key(AUTO, None if types == (bool,) else allowed, types=types, may_change=may_change, kept=kept)


def given(value: Any, otherwise: Any) -> Any:
    return otherwise if value == AUTO else value


def all_keys(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key of a schema with its dataclass field, a section before its keys."""
    for one in fields(schema):
        yield prefix + one.name, one
        if is_dataclass(one.type):
            yield from all_keys(one.type, f"{prefix}{one.name}.")


def keys_with(schema: Any, *facts: str) -> list[str]:
    """The keys that have any of these facts."""
    return [name for name, one in all_keys(schema) if any(map(one.metadata.get, facts))]


def validate(config: Any) -> None:
    """Refuse values that the schema does not allow. Checks that need files or devices are in `forge.run`."""
    sections = []
    for name, one in all_keys(config):
        allowed = one.metadata.get("allowed")
        sections += [attrgetter(name)(config)] * is_dataclass(one.type)
        rules = {f"{name}.{own}": allowed[own] for own in allowed} if isinstance(allowed, dict) else {name: allowed}
        may_be_null = one.type is not Any or NoneType in one.metadata.get("types", ())  # OmegaConf checks the others.
        for checked, rule in rules.items():
            if not rule or ((value := attrgetter(checked)(config)) is None and may_be_null):
                continue
            if not isinstance(rule, Rule):
                if value not in rule:
                    raise InputError(f"{checked}={value} is not known; {suggest(value, rule)}")
            elif value != AUTO and not rule.holds(value):
                raise InputError(f"{checked}={value} must be {rule.expected}")
    for section in (*sections, config):
        if hasattr(section, "check"):
            section.check()
