"""Which columns hold the prompt and the target, in the layouts that data sets usually have."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from forge.config.schema import DatasetConfig
from forge.data.records import Record
from forge.errors import InputError, suggest

PROMPT_KEYS = ("prompt", "question", "problem", "messages", "conversations", "conversation", "instruction")
TARGET_KEYS = ("target", "reward_model.ground_truth", "answer", "ground_truth", "solution", "completion")
ALPACA_PROMPT = ("instruction",)
WHOLE_CHATS = ("messages", "conversations", "conversation")
"""The columns that hold a conversation with its answer."""

Key = tuple[str, ...]
"""A column's name, then the names within it."""

ABSENT: Any = object()


@lru_cache(4096)
def plain_name(name: str) -> str:
    """A name that a parameter can have: ` Final Answer` gives `final_answer`."""
    return re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name).lower()).strip("_")


def with_plain_names(record: Record) -> Record:
    """The record, with each column under its plain name too, unless two columns would share that."""
    aliases = _aliases(tuple(record))
    return record | {plain: record[name] for plain, name in aliases} if aliases else record


@lru_cache(256)
def _aliases(names: tuple[str, ...]) -> list[tuple[str, str]]:
    owners: dict[str, list[str]] = {}
    for name in names:
        owners.setdefault(plain_name(name), []).append(name)
    return [(plain, own[0]) for plain, own in owners.items() if plain and len(own) == 1 and own[0] != plain]


def rate_header(config: DatasetConfig, cells: list[str]) -> int:
    """2 if these names include the prompt's column, and 1 more for the target's. A preference pair has both."""
    names = {plain_name(cell) for cell in cells if len(cell) < 200}
    prompt, target = (
        any(plain_name(key) in names for key in ((given,) if given else usual))
        for given, usual in ((config.prompt_key, PROMPT_KEYS), (config.target_key, TARGET_KEYS))
    )
    return 3 if names >= {"chosen", "rejected"} else 2 * prompt + target


def find_key(record: Record, config: DatasetConfig, setting: str, source: str, usual: tuple[str, ...]) -> Key | None:
    """The key that `setting` names, or else the first of the `usual` ones that the record has."""
    given = getattr(config, setting)
    for name in (given,) if given else usual:
        if name == given and name in record and len(_spellings(record, name)) > 1:
            return (name,)
        # A flat column may have a dot in its name.
        for parts in ([name], name.split(".")):
            if len(spellings := _spellings(record, parts[0])) > 1:
                raise InputError(f"{source}: set dataset.{setting} to one of {' and '.join(map(repr, spellings))}")
            key = (plain_name(parts[0]) or parts[0], *parts[1:])
            if spellings and look_up(with_plain_names(record), key) is not ABSENT:
                return key
    if given:
        nested = [f"{name}.{inner}" for name, value in record.items() if isinstance(value, dict) for inner in value]
        raise InputError(
            f"{source}: there is no column dataset.{setting}={given}; {suggest(given, [*record, *nested])}"
        )
    return None


def _spellings(record: Record, name: str) -> list[str]:
    return [key for key in record if plain_name(key) == plain_name(name)]


def look_up(columns: Record, key: Key) -> Any:
    value = columns.get(key[0], ABSENT)
    for name in key[1:]:
        if not isinstance(value, dict):
            return ABSENT
        value = value[name] if name in value else with_plain_names(value).get(plain_name(name), ABSENT)
    return value


def lacks(key: Key, source: str) -> InputError:
    return InputError(f"{source}: the row has no {'.'.join(key)}, as the first row does")


def about(key: Key, source: str, problem: InputError | str) -> InputError:
    return InputError(f"{source}: {'.'.join(key)} {problem}")
