"""Reads a run's folder, which may be in use: a file may be missing, and its last line half written."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from forge.config.paths import expanded
from forge.errors import InputError

METRICS = "metrics.jsonl"
THUMBNAILS = "thumbnails"
PLACEMENT = "placement.json"

Row = dict[str, Any]


def find_run(name: str) -> Path:
    folder = expanded(name)
    if not any((folder / file).is_file() for file in ("status.json", METRICS)):
        raise InputError(f"{name} holds no run; give the output_dir of one")
    return folder


def read_status(folder: Path) -> Row:
    return read_object(folder / "status.json")


def read_object(path: Path) -> Row:
    with suppress(FileNotFoundError):
        return parse_line(path.read_bytes()) or {}
    return {}


def read_config(folder: Path) -> Row:
    with suppress(FileNotFoundError, yaml.YAMLError):
        if isinstance(config := yaml.safe_load((folder / "config.yaml").read_bytes()), dict):
            return config
    return {}


def parse_line(line: bytes) -> Row | None:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    return None


def parse_step(line: bytes) -> Row | None:
    """A line of the metrics file."""
    row = parse_line(line)
    return row if row and isinstance(row.get("step"), int) else None


def read_steps(folder: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError), (folder / METRICS).open("rb") as lines:
        yield from filter(None, map(parse_step, lines))


def read_tail(path: Path, max_bytes: int) -> tuple[list[Row], bool]:
    """The last rows of a file, and whether there are earlier ones."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = file.seek(max(file.seek(0, 2) - max_bytes, 0))
        lines = file.read(max_bytes).split(b"\n")
        return list(filter(None, map(parse_line, lines[bool(start) :]))), bool(start)
    return [], False


def number(value: Any) -> float:
    """NaN for anything but a finite number. The metrics file has null in its place."""
    return float(value) if isinstance(value, (int, float)) and abs(value) <= sys.float_info.max else math.nan
