"""Gives the records that `dataset.path` names: those of files, of the hub, of `task:<name>` or `verifiers:<name>`.

A file's reader is chosen by what the file holds, more than by its extension.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import re
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

from forge.config.paths import expanded
from forge.config.schema import VERIFIERS_PREFIX, DatasetConfig
from forge.data import arrow, reasoning_gym
from forge.data.arrow import read_parquet, read_stream
from forge.data.records import RecordStream, rate_header
from forge.data.repairs import with_chats, without_copied_padding
from forge.data.text_files import read_json, read_table, read_text
from forge.errors import InputError, suggest

TASK_PREFIX = "task:"

_WORDS = (
    "apple river stone cloud tiger bread chair piano ocean lemon "
    "horse candle garden window silver rocket pencil forest button mirror"
)
_NAMES = "Ada Ben Carl Dana Eve Finn Gus Hana Ivan Jill Kim Leo Mia Ned Omar Pia Ray Sue Tom Uma Vic Will Yara Zoe"
_CITIES = "Rome Oslo Lima Cairo Tokyo Delhi Paris Berlin Madrid Vienna Dublin Boston Sydney Seoul Athens Prague"

ARROW_MAGIC = b"ARROW1"
_OTHER_FORMATS = {
    ARROW_MAGIC: "an Arrow file; apps.sft.main alone reads one, and only if forge data prepare wrote it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run git lfs pull",
    b"SQLite format 3\0": "an SQLite database; save its table as Parquet or CSV",
}
_ARROW_FORMATS = {b"PAR1": read_parquet, b"\xff\xff\xff\xff": read_stream}


def _last_word() -> list[dict[str, Any]]:
    generator = random.Random(0)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < 1280:
        words = generator.sample(_WORDS.split(), 5)
        prompt = f"What is the last word in this list: {', '.join(words)}"
        rows[prompt] = {"prompt": prompt, "target": words[-1], "words": words}
    return list(rows.values())


def _last_word_pairs() -> list[dict[str, Any]]:
    """The rejected answer is another word of the list."""
    return [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "chosen": [{"role": "assistant", "content": row["target"]}],
            "rejected": [{"role": "assistant", "content": row["words"][index % 4]}],
        }
        for index, row in enumerate(_last_word())
    ]


def _multiplication() -> list[dict[str, Any]]:
    pairs = random.Random(0).sample([(a, b) for a in range(101, 1000, 7) for b in range(12, 100)], 1280)
    # A small model that is only told of a tool hardly ever calls it. No row has these factors.
    shown = [*_worked_product(312, 47), *_worked_product(865, 23)]
    return [{"prompt": [*shown, _product_question(a, b)], "target": str(a * b)} for a, b in pairs]


def _product_question(a: int, b: int) -> dict[str, str]:
    return {"role": "user", "content": f"What is {a} * {b}?"}


def _worked_product(a: int, b: int) -> list[dict[str, str]]:
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{a} * {b}"}})
    return [
        _product_question(a, b),
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "tool", "name": "calculator", "content": str(a * b)},
        {"role": "assistant", "content": f"The answer is {a * b}."},
    ]


def _directory() -> list[dict[str, Any]]:
    """Each row has a staff of its own, so only its directory tells the answer."""
    generator, rows = random.Random(0), dict[str, dict[str, Any]]()
    while len(rows) < 1280:
        names, cities = generator.sample(_NAMES.split(), 6), generator.sample(_CITIES.split(), 6)
        staff = {name: {"manager": names[(i + 1) % 6], "city": cities[i]} for i, name in enumerate(names)}
        levels = 1 + len(rows) % 2
        prompt = f"Where does {names[0]}" + "'s manager" * levels + " live?"
        rows[repr(staff)] = {"prompt": prompt, "target": cities[levels], "staff": json.dumps(staff)}
    return list(rows.values())


def _circles() -> list[dict[str, Any]]:
    """Red circles among others, each in a square of its own. No two pictures fill the squares alike."""
    generator, rows = random.Random(0), dict[tuple[str, ...], dict[str, Any]]()
    while len(rows) < 2304:
        count, others = 1 + len(rows) % 6, generator.choices(("blue", "green", "orange"), k=generator.randrange(5))
        squares = generator.sample(["red"] * count + others + [""] * (16 - count - len(others)), 16)
        picture = PIL.Image.new("P", (256, 256), "white")
        for place, colour in enumerate(squares):
            x, y = (64 * index + generator.randint(24, 40) for index in divmod(place, 4))
            if colour:
                PIL.ImageDraw.Draw(picture).circle((x, y), generator.randint(15, 21), colour)
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        row = {"prompt": "How many red circles are there?", "target": count, "image": file.getvalue()}
        rows.setdefault(tuple(squares), row)
    return list(rows.values())


_TASKS: dict[str, Callable[[], list[dict[str, Any]]]] = {
    f"{TASK_PREFIX}circles": cache(_circles),
    f"{TASK_PREFIX}directory": _directory,
    f"{TASK_PREFIX}last_word": _last_word,
    f"{TASK_PREFIX}last_word_pairs": _last_word_pairs,
    f"{TASK_PREFIX}multiplication": _multiplication,
}
_SPLITS = {"test": slice(256), "train": slice(256, None)}


def task_records(name: str, split: str) -> list[dict[str, Any]]:
    """A task's rows. No row is in both splits."""
    if name not in _TASKS:
        raise InputError(f"{name} is not a bundled task; {suggest(name, _TASKS)}")
    if split not in _SPLITS:
        raise InputError(f"{name} has no split {split}; {suggest(split, _SPLITS)}")
    return _TASKS[name]()[_SPLITS[split]]


def read_records(config: DatasetConfig) -> RecordStream:
    if config.is_reasoning_gym:
        return reasoning_gym.records(config)
    if config.path.startswith(VERIFIERS_PREFIX):
        from forge.environments.verifiers_env.tasks import environment_records  # An optional extra.

        return environment_records(config)
    if config.options:
        raise InputError(f"{config.path} takes no options; those are for reasoning_gym:NAME and {VERIFIERS_PREFIX}NAME")
    if config.path.startswith(TASK_PREFIX):
        numbered = enumerate(task_records(config.path, config.split), start=1)
        return ((f"{config.path}:{number}", record) for number, record in numbered)
    if not config.path:
        raise InputError("dataset.path is empty")
    if _is_data_set(config.path):
        return arrow.read_data_set(config, partial(_read_file, config))
    return _read_file(config, config.path)


def data_files(config: DatasetConfig) -> list[str]:
    """The files that `read_records` reads, in order. A built-in task or an environment has none."""
    if config.path.startswith((TASK_PREFIX, VERIFIERS_PREFIX)):
        return []
    if config.is_reasoning_gym:
        return [reasoning_gym.release()]
    return arrow.files_of_split(config) if _is_data_set(config.path) else [str(expanded(config.path).absolute())]


def _is_data_set(name: str) -> bool:
    return (path := expanded(name)).is_dir() or (not path.exists() and arrow.is_hub_name(name))


def _read_file(config: DatasetConfig, name: str) -> RecordStream:
    path = expanded(name)
    if path.exists() and not path.is_file():
        raise InputError(f"{name} is not a regular file; a run reads its data more than once")
    try:
        with path.open("rb") as file:
            head = file.peek(32)
            for magic, kind in _OTHER_FORMATS.items():
                if head.startswith(magic):
                    raise InputError(f"{name} is {kind}")
            for magic, read in _ARROW_FORMATS.items():
                if head.startswith(magic):
                    yield from read(path, name)
                    return
            with _unpacked(file, head, name) as text:
                yield from without_copied_padding(_read_text(text, config, name))
    except FileNotFoundError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}{_nearest(path)}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _unpacked(file: Any, head: bytes, name: str) -> Any:
    """The file within, for each kind of compression that `datasets` and pandas write."""
    for magic, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
        if head.startswith(magic):
            return module.open(file)
    if not head.startswith(b"PK\x03\x04"):
        return file
    with suppress(zipfile.BadZipFile, RuntimeError):  # The latter is for one with a password.
        archive = zipfile.ZipFile(file)
        if len(members := [member for member in archive.namelist() if not member.startswith("__MACOSX/")]) == 1:
            return archive.open(members[0])
    raise InputError(f"{name} is an Excel workbook or a zip archive; save the sheet as CSV, or unpack it")


def _read_text(file: io.BufferedIOBase, config: DatasetConfig, name: str) -> RecordStream:
    rest = read_text(file, name)
    first = next(rest, "")
    pieces = chain([first], rest)
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", name.lower())).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', first):
        return read_json(pieces, name, config.split)
    rows = read_table(pieces, name, partial(rate_header, config), "\t" if suffix == ".tsv" else ",")
    return ((source, with_chats(record)) for source, record in rows)


def _nearest(path: Path) -> str:
    neighbours = os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []
    return "".join(f"; did you mean {path.parent / name}?" for name in get_close_matches(path.name, neighbours, 1, 0.8))
