"""A config as it is written to files and sent to loggers: with no value from the environment or `provisioner.env`."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from forge.config.schema import TrainingConfig

Tree = dict[str, Any]
KeyPath = tuple[Any, ...]

_ENV: KeyPath = ("provisioner", "env")
_PRIVATE = re.compile(r"(?<!\\)\$\{(?=oc\.env:|provisioner\.env\.)")
_UNESCAPED = re.compile(r"(?<!\\)(\\\\)*\$\{")


class _Reference(NamedTuple):
    text: str
    value: Any


# What this process has read from its environment. It is not part of a config, so that no copy of one can lose it.
_references: dict[KeyPath, _Reference] = {}


def note_references(unresolved: Tree, config: TrainingConfig) -> None:
    """Remember the keys of a loaded config whose values come from the environment, also by way of other keys."""

    def hide(path: KeyPath, value: Any) -> Any:
        return MISSING if path == _ENV or (_is_interpolation(value) and "oc.env" in value) else value

    whole, without = OmegaConf.create(unresolved), OmegaConf.create(_mapped(unresolved, hide))
    values = asdict(config)

    def note(path: KeyPath, text: Any) -> Any:
        is_reference = isinstance(text, str) and _UNESCAPED.search(text)
        if is_reference and _resolve(without, path, MISSING) != _resolve(whole, path, None):
            _references[path] = _Reference(text, reduce(getitem, path, values))
        return text

    _references.clear()
    _mapped(unresolved, note)


def references_in(unresolved: Tree) -> dict[KeyPath, Any]:
    """The values that come from the environment or `provisioner.env`, with all other interpolations filled in."""

    def escape(_: KeyPath, value: Any) -> Any:
        return _PRIVATE.sub(r"\\\g<0>", value) if _is_interpolation(value) else value

    filled_in, found = OmegaConf.create(_mapped(unresolved, escape)), {}

    def note(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, dict) and _PRIVATE.search(str(filled := _resolve(filled_in, path, value))):
            found[path] = filled
        return value

    _mapped(unresolved, note)
    return found


def stored(config: TrainingConfig) -> Tree:
    """Each `${oc.env:...}` is as it was typed. A literal in `provisioner.env` is `???`, which must be given again."""

    def store(path: KeyPath, value: Any) -> Any:
        if text := _text_of(path, value):
            return text
        if path[:-1] == _ENV:
            return MISSING
        return escaped(value) if isinstance(value, str) else value

    return _mapped(asdict(config), store)


def escaped(tree: Any) -> Any:
    """A value or a tree in which text that only looks like an interpolation does not become one when it is loaded."""
    return _mapped(tree, lambda _, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if isinstance(text, str) else text)


def resolved(tree: Tree, schema: type) -> Tree:
    """A stored config with the values of this process's environment. A reference to an unset variable stays as text."""
    source, typed = OmegaConf.create(tree), OmegaConf.structured(schema)

    def resolve(path: KeyPath, text: Any) -> Any:
        if not _is_interpolation(text):
            return text
        if (reference := _references.get(path)) and reference.text == text:
            return reference.value
        if (value := _resolve(source, path, text)) != text:
            # Within a list or a dict nothing has a type.
            with suppress(OmegaConfBaseException, LookupError, TypeError):
                OmegaConf.update(typed, ".".join(path), escaped(value), merge=False)
                return _resolve(typed, path, value)
        return value

    return _mapped(tree, resolve)


def environment_digests(config: TrainingConfig) -> dict[str, str]:
    """For each key outside `provisioner` that comes from the environment, a digest that changes with its value."""
    digests = {}

    def digest(path: KeyPath, value: Any) -> Any:
        if _text_of(path, value) and path[0] != "provisioner":
            key = ".".join(map(str, path))
            # A slow hash, as the value may be a password that is short enough to guess.
            digests[key] = hashlib.pbkdf2_hmac("sha256", repr(value).encode(), key.encode(), 200_000).hex()
        return value

    _mapped(asdict(config), digest)
    return digests


def shown(argument: str) -> str:
    """An argument of the command line, without its value if that may be one of `provisioner.env`.

    The key may be misspelt. No key of Forge's has a capital, and nearly every variable's name has.
    """
    key = argument.partition("=")[0]
    return f"{key}=..." if re.search(r"provisioner(\.env|$)|\benv\b|\.[A-Z]", key) else argument


def _text_of(path: KeyPath, value: Any) -> str | None:
    """The reference that gave a key this value. The run may since have settled on another."""
    reference = _references.get(path)
    return reference.text if reference and reference.value == value else None


def _is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _resolve(config: DictConfig, path: KeyPath, otherwise: Any) -> Any:
    try:
        value = reduce(getitem, path, config)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException:
        return otherwise


def _mapped(tree: Tree, change: Callable[[KeyPath, Any], Any]) -> Tree:
    """A copy in which `change` has been applied to each section, list and value, from the top down."""

    def walk(path: KeyPath, node: Any) -> Any:
        if (changed := change(path, node)) is not node:
            return changed
        if isinstance(node, dict):
            return {key: walk((*path, key), item) for key, item in node.items()}
        return [walk((*path, index), item) for index, item in enumerate(node)] if isinstance(node, list) else node

    return cast(Tree, walk((), tree))
