"""Samples a run's metrics and texts, which are too large for a page.

A long file of metrics is sampled by seeking, and never read whole.
"""

import json
import math
import os
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from forge.observability.run_files import METRICS, Row, number, parse_step, read_config

MAX_CHARACTERS = 6000

MAX_CURVE_STEPS = 1500
MAX_EVALUATIONS = 200
MAX_METRICS = 400
_FIRST = ("reward/", "eval/", "rl_trainer/", "policy/", "environment", "faults/", "main_perf/", "policy_perf/")
_BLOCK_BYTES = 4096


def spread(values: Sequence[int], count: int) -> list[int]:
    """At most `count` of the values, evenly apart, with the first and the last."""
    if len(values) <= count:
        return list(values)
    return [values[round(place * (len(values) - 1) / (count - 1))] for place in range(count)]


def steps_in(folder: Path) -> list[int]:
    """The steps that have a file of episodes."""
    with suppress(FileNotFoundError):
        return sorted(
            int(found[1]) for found in map(re.compile(r"step_(\d+)\.jsonl").fullmatch, os.listdir(folder)) if found
        )
    return []


def clipped(value: Any, limit: int = MAX_CHARACTERS) -> str:
    """A value as text. A long one loses its middle, since an answer and an error's cause come last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if (extra := len(text) - limit) <= 0:
        return text
    return f"{text[: limit // 2]}\n[… {extra:,} characters left out …]\n{text[extra + limit // 2 :]}"


def finite(value: Any) -> float | None:
    return None if math.isnan(result := number(value)) else result


def read_curves(folder: Path) -> Row:
    """Each metric has an entry for each of `steps`: a number, null if it has no value, or "NaN" if not finite."""
    rows: dict[int, Row] = {}
    sampled = False
    with suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        size = file.seek(0, 2)
        last = _last_row(file, size)
        if sampled := bool(last and last["step"] > MAX_CURVE_STEPS):
            found = [_row_after(file, offset) for offset in spread(range(size), MAX_CURVE_STEPS)]
            # Evaluations are few, and an even sample would miss them.
            evaluated = steps_in(folder / "eval") or _validated(folder, last["step"] if last else 0)
            found += [_find(file, size, step) for step in (1, *spread(evaluated, MAX_EVALUATIONS))]
        else:
            file.seek(0)
            found = list(map(parse_step, file))
        rows = {row["step"]: row for row in (*found, last) if row}

    steps = sorted(rows)
    names = sorted(set().union(*rows.values()) - {"step"}, key=lambda name: (not name.startswith(_FIRST), name))
    return {
        "steps": steps,
        "metrics": {name: [_entry(rows[step], name) for step in steps] for name in names[:MAX_METRICS]},
        "sampled": sampled,
        "metrics_left_out": len(names[MAX_METRICS:]),
    }


def _validated(folder: Path, last: int) -> range:
    """The steps with a validation loss, which leaves no file."""
    with suppress(LookupError, TypeError, ValueError):
        if (settings := read_config(folder)["eval"])["path"] or settings["sets"]:
            return range(0, last, settings["every"])
    return range(0)


def _entry(row: Row, name: str) -> float | str | None:
    if name not in row:
        return None
    return "NaN" if (value := finite(row[name])) is None else float(f"{value:.6g}")


def _row_after(file: BinaryIO, offset: int) -> Row | None:
    """The first whole row that starts after `offset`, or at 0."""
    if file.seek(offset):
        file.readline()
    return next(filter(None, map(parse_step, file)), None)


def _last_row(file: BinaryIO, size: int) -> Row | None:
    reach = _BLOCK_BYTES
    while not _row_after(file, start := max(size - reach, 0)) and start:
        reach *= 2
    file.seek(start)
    return next(filter(None, map(parse_step, reversed(file.readlines()))), None)


def _find(file: BinaryIO, size: int, step: int) -> Row | None:
    def reached(offset: int) -> bool:
        return (row := _row_after(file, offset)) is None or row["step"] >= step

    offsets = range(0, size, _BLOCK_BYTES)
    file.seek(offsets[max(bisect_left(offsets, True, key=reached) - 1, 0)])
    return next((row for row in map(parse_step, file) if row and row["step"] >= step), None)
