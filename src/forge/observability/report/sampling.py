"""Samples a run's metrics and groups, which are too large for a page.

A long file of metrics is sampled by seeking, and never read whole. The groups are the first of some steps: the data's
order is shuffled by default, so they are a fair sample.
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

from forge.observability.run_files import METRICS, Row, number, parse_line, parse_step, read_config

MAX_CHARACTERS = 6000

MAX_CURVE_STEPS = 1500
MAX_EVALUATIONS = 200
MAX_METRICS = 400
_FIRST = ("reward/", "eval/", "rl_trainer/", "policy/", "faults/", "main_perf/")
_BLOCK_BYTES = 4096

MAX_GROUP_STEPS = {"rollouts": 20, "eval": 6}
# For each step. Ids and log-probs make a file far larger than its text.
MAX_READ_BYTES = 2_000_000
MAX_STEP_CHARACTERS = 150_000
MAX_EPISODES = 256
_MAX_LINE_BYTES = 16_000_000
_MAX_TURNS = 40
_OF_EACH_TOKEN = ("logprobs", "policy_versions")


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


def clipped(value: Any) -> str:
    """A value as text. A long one loses its middle, since an answer and an error's cause come last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if (extra := len(text) - MAX_CHARACTERS) <= 0:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[… {extra:,} characters left out …]\n{text[-half:]}"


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


def read_groups(folder: Path) -> Row:
    samples = {}
    for kind, count in MAX_GROUP_STEPS.items():
        steps = steps_in(folder / kind)
        shown = [_read_step(folder / kind / f"step_{step:06}.jsonl", step) for step in spread(steps, count)]
        samples[kind] = {"total": len(steps), "steps": [step for step in shown if step["groups"]]}
    return samples


def _read_step(path: Path, step: int) -> Row:
    groups: list[Row] = []
    characters = episodes = 0
    more, previous = False, Row()
    with suppress(FileNotFoundError), path.open("rb") as file:  # A roll-back may have just removed it.
        while not more and (line := file.readline(_MAX_LINE_BYTES)):
            more = (
                file.tell() - len(line) > MAX_READ_BYTES or characters > MAX_STEP_CHARACTERS or episodes >= MAX_EPISODES
            )
            if not (record := parse_line(line)):
                continue
            continues = bool(groups) and groups[-1]["index"] == finite(record.get("group"))
            if more:
                if continues and len(groups) > 1:  # Advantages make sense only in a whole group.
                    groups.pop()
                elif continues:
                    groups[-1]["cut"] = True
                break
            if not continues:
                groups.append(_group(record))
                characters += _size(groups[-1]["prompt"])
            if continues and "episode" in record and record["episode"] == previous.get("episode"):  # A further sample.
                previous |= {name: [*previous.get(name, ()), *record.get(name, ())] for name in _OF_EACH_TOKEN}
                groups[-1]["episodes"][-1] = _episode(previous)
                continue
            groups[-1]["episodes"].append(episode := _episode(previous := record))
            characters, episodes = characters + _size(episode["turns"]), episodes + 1
    return {"step": step, "groups": groups, "more": more}


def _group(record: Row) -> Row:
    target = record.get("target")
    return {
        "index": finite(record.get("group")),
        "prompt": _turns(record.get("prompt", "")),
        "target": None if target is None else clipped(target),
        "episodes": [],
        "cut": False,
    }


def _episode(record: Row) -> Row:
    # An environment's tokens have null in both.
    logprobs = [value for value in record.get("logprobs") or () if value is not None]
    versions = set(record.get("policy_versions") or ()) - {None}
    return {
        "turns": _turns(record.get("messages") or record.get("response", "")),
        "reward": finite(record.get("reward")),
        "advantage": finite(record.get("advantage")),
        "truncated": bool(record.get("truncated")),
        "tokens": len(logprobs),
        "logprob": finite(sum(logprobs) / len(logprobs)) if logprobs else None,
        "versions": [min(versions), max(versions)] if versions else None,
    }


def _turns(content: Any) -> list[tuple[str, str]]:
    """Each is a role and its text. Plain text has no role."""
    if not isinstance(content, list) or not all(isinstance(message, dict) for message in content):
        return [("", clipped(content))]
    turns = [(clipped(message.get("role", "")), _text(message)) for message in content]
    if (extra := len(turns) - _MAX_TURNS) > 0:
        turns[_MAX_TURNS // 2 : -_MAX_TURNS // 2] = [("", f"[… {extra} turns left out …]")]
    return turns


def _text(message: Row) -> str:
    return "\n".join(clipped(message[key]) for key in ("content", "tool_calls") if message.get(key) not in (None, ""))


def _size(turns: list[tuple[str, str]]) -> int:
    return sum(len(text) for _, text in turns)
