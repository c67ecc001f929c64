"""A group as a line of JSON. It follows the dataclasses' fields and types, so a new field needs no change here."""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID

import numpy as np

from forge.images import Image
from forge.rl.types import Group

_field_types = cache(get_type_hints)

# What a data set's cell may be besides JSON, with the way there and back. It is stored as {_TAG: [type, value]}.
_TAG = "__forge_type__"
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    tuple: (list, tuple),
    frozenset: (list, frozenset),
    dict: (lambda value: [*map(list, value.items())], dict),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda value: [value.days, value.seconds, value.microseconds], lambda parts: timedelta(*parts)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    Image: (lambda value: [*vars(value).values()], lambda fields: Image(*fields)),
}
_DECODERS = {kind.__name__: decode for kind, (_, decode) in _CODECS.items()}


def dump_group(group: Group) -> str:
    """Raises TypeError for a value that would not come back as it is."""
    # A group's samples share the prompt's routing and images, so each is written once and named by its place.
    arrays: dict[int, tuple[int, np.ndarray]] = {}
    images: dict[Image, int] = {}

    def plain(kind: Any, value: Any) -> Any:
        kind, origin, arguments = _parts(kind)
        if value is None:
            return None
        if kind is np.ndarray:
            return arrays.setdefault(id(value), (len(arrays), value))[0]
        if kind is Image:
            return images.setdefault(value, len(images))
        if origin in (tuple, list):
            return value if arguments[0] in (int, float) else [plain(arguments[0], item) for item in value]
        if origin in (dict, Mapping):
            return {key: plain(arguments[1], item) for key, item in _with_text_keys(value).items()}
        if isinstance(kind, type) and is_dataclass(kind):
            return {name: plain(own, getattr(value, name)) for name, own in _field_types(kind).items()}
        return value.value if isinstance(kind, type) and issubclass(kind, Enum) else _tagged(value)

    stored = plain(Group, group)
    table = [[base64.b64encode(one.tobytes()).decode(), one.dtype.str, one.shape] for _, one in arrays.values()]
    return json.dumps({"group": stored, "arrays": table} | ({"images": _tagged([*images])} if images else {}))


def load_group(line: str | bytes) -> Group:
    stored = json.loads(line, object_hook=_untagged)
    table = stored["routings"] if "routings" in stored else stored["arrays"]
    arrays = [np.frombuffer(base64.b64decode(data), dtype).reshape(shape) for data, dtype, shape in table]
    for episode in stored["group"]["episodes"] if "routings" in stored else ():
        episode["samples"] = [_sample_of_format_1(stored["group"]["prompt"]["token_ids"], episode)]

    def typed(kind: Any, value: Any) -> Any:
        kind, origin, arguments = _parts(kind)
        if value is None:
            return None
        if kind is np.ndarray:
            return arrays[value] if isinstance(value, int) else value
        if kind is Image:
            return stored["images"][value]
        if origin in (tuple, list):
            return origin(value if arguments[0] in (int, float) else (typed(arguments[0], item) for item in value))
        if origin in (dict, Mapping):
            return {key: typed(arguments[1], item) for key, item in value.items()}
        if isinstance(kind, type) and is_dataclass(kind):
            return kind(**{name: typed(own, value[name]) for name, own in _field_types(kind).items() if name in value})
        return kind(value) if isinstance(kind, type) and issubclass(kind, Enum) else value

    return typed(Group, stored["group"])


def _sample_of_format_1(prompt_ids: list[int], episode: dict[str, Any]) -> dict[str, Any]:
    """There an episode held its sampled tokens, and apart from them the observations between its turns."""
    ids, mask = list(episode["token_ids"]), [True] * len(episode["token_ids"])
    for observed in reversed(episode.get("observations") or ()):
        place = slice(observed["after"], observed["after"])
        ids[place], mask[place] = observed["token_ids"], [False] * len(observed["token_ids"])
    kinds = {"logprobs": np.float32, "policy_versions": np.int32, "ref_logprobs": np.float32}
    return {
        "token_ids": prompt_ids + ids,
        "loss_mask": [False] * len(prompt_ids) + mask,
        "values": {name: np.array(episode[name], kind) for name, kind in kinds.items() if episode.get(name)},
        "routing": [episode[name] for name in ("prompt_routing", "routing") if episode.get(name) is not None],
    }


@cache
def _parts(kind: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """A type without its `| None`, with its origin and arguments. Any other union, or a fixed tuple, counts as Any."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        first, *others = (option for option in arguments if option is not NoneType)
        return _parts(Any if others else first)
    if (origin is tuple and ... not in arguments) or (origin is dict and arguments[0] is not str):
        return _parts(Any)
    return kind, origin, arguments


def _with_text_keys(value: dict[Any, Any]) -> dict[str, Any]:
    if _TAG in value or not all(isinstance(key, str) for key in value):
        raise TypeError(f"the keys {[*value]!r:.200} cannot be stored")
    return value


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) is list:
        return [*map(_tagged, value)]
    if type(value) is dict and _TAG not in value and all(isinstance(key, str) for key in value):
        return {key: _tagged(item) for key, item in value.items()}
    if type(value) not in _CODECS:
        raise TypeError(f"a value of the type {type(value).__name__} cannot be stored")
    return {_TAG: [type(value).__name__, _tagged(_CODECS[type(value)][0](value))]}


def _untagged(stored: dict[str, Any]) -> Any:
    return _DECODERS[stored[_TAG][0]](stored[_TAG][1]) if _TAG in stored else stored
