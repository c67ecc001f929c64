"""The records that every reader yields: their limits, their cells' values, and which columns hold prompt and target."""

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from forge.config.schema import DatasetConfig
from forge.errors import InputError, suggest

Record = dict[str, Any]
RecordStream = Iterator[tuple[str, Record]]
"""Each with its place, such as `train.csv:12`."""

MAX_ROW_SIZE = 16_000_000
"""Characters of text, or bytes of Parquet once it is unpacked."""
MAX_DEPTH = 64

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${]+))")

PROMPT_KEYS = ("prompt", "question", "problem", "messages", "conversations", "conversation", "instruction")
TARGET_KEYS = ("target", "reward_model.ground_truth", "answer", "ground_truth", "solution", "completion")
ALPACA_PROMPT = ("instruction",)
WHOLE_CHATS = ("messages", "conversations", "conversation")
"""The columns that hold a conversation with its answer."""

Key = tuple[str, ...]
"""A column's name, then the names within it."""

ABSENT: Any = object()


def too_large(source: str) -> InputError:
    return InputError(f"{source}: the row is larger than the limit of {MAX_ROW_SIZE // 1_000_000} MB")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list | tuple)]):
            return False
    return True


def refuse_repeats(names: Iterable[str], source: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f"{source}: two columns are named {name}; rename one")


def decoded(cell: Any) -> Any:
    """The value that a cell holds as JSON, or in Python's notation as pandas writes it. Any other cell as it is."""
    if isinstance(cell, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def flag(cell: Any) -> Any:
    """The value of a cell that should be true or false. A table has `FALSE` and `0` as text."""
    return decoded(cell.lower()) if isinstance(cell, str) else cell


def final_answer(cell: Any, column: str) -> Any:
    """The answer at the end of a worked solution. Any other cell is its own answer."""
    if isinstance(cell, str) and column in ("answer", "solution", "completion", "output"):
        if "####" in cell:
            work, _, answer = cell.rstrip().rpartition("####")
            if answer and "\n" not in answer.strip() and not work.endswith("#"):
                return plain(answer.strip())
        if column != "answer" and (boxed := _last_boxed(cell)):
            return plain(boxed)
    return plain(cell)


def _last_boxed(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    if boxes[-1][1]:
        return boxes[-1][1]
    start, depth = boxes[-1].end(), 1
    for token in re.finditer(r"\\.|[{}]", text[start:]):
        if not (depth := depth + {"{": 1, "}": -1}.get(token[0], 0)):
            return text[start : start + token.start()].strip()
    raise InputError("has a \\boxed{ that is never closed")


def plain(value: Any) -> Any:
    """Dates and decimals become text, and NaN becomes None."""
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeError as error:
            raise InputError(f"holds half of a character, {value[error.start]!a}") from None  # type: ignore[attr-defined]
        return value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, dict):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise InputError("holds bytes that are not text") from None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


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
