"""Samples a run's groups for the page: the first of some steps, which is fair as the data is shuffled by default."""

import base64
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from forge.observability.report.conversations import read_turns, size
from forge.observability.report.sampling import clipped, finite, spread, steps_in
from forge.observability.run_files import THUMBNAILS, Row, parse_line

MAX_GROUP_STEPS = {"rollouts": 20, "eval": 6}
MAX_SETS = 6
# For each step, or each set of an evaluation. Ids and log-probs make a file far larger than its text.
MAX_READ_BYTES = 2_000_000
MAX_STEP_CHARACTERS = 150_000
MAX_STEP_THUMBNAIL_BYTES = 300_000
MAX_EPISODES = 256
MAX_IMAGES = 16
_MAX_THUMBNAIL_BYTES = 50_000
_MAX_EPISODE_BYTES = 16_000_000
_MAX_REWARDS = 32
_MAX_NAME = 200


def read_groups(folder: Path) -> Row:
    samples = {}
    for kind, count in MAX_GROUP_STEPS.items():
        steps, shown = steps_in(folder / kind), []
        for step in spread(steps, count):
            # A roll-back may have just removed it.
            with suppress(FileNotFoundError), (folder / kind / f"step_{step:06}.jsonl").open("rb") as file:
                starts = list(islice(_set_starts(file), MAX_SETS)) if kind == "eval" else [0]
                shown += [{"step": step, **_read_set(file, start, folder / THUMBNAILS)} for start in starts]
        samples[kind] = {"total": len(steps), "steps": [step for step in shown if step["groups"]]}
    return samples


def _set_starts(file: BinaryIO) -> Iterator[int]:
    """Where each evaluation set's lines start. They lie together, so the file is searched and not read."""

    def is_past(name: Any, offset: int) -> bool:
        file.seek(offset - 1)
        file.readline(_MAX_EPISODE_BYTES)
        return (record := next(_records(file), None)) is None or record.get("set") != name

    start, end = 0, file.seek(0, 2)
    file.seek(0)
    while record := next(_records(file), None):
        yield start
        offsets = range(start + 1, end + 1)
        file.seek(offsets[bisect_left(offsets, True, key=partial(is_past, record.get("set")))] - 1)
        file.readline(_MAX_EPISODE_BYTES)
        start = file.tell()


def _records(file: BinaryIO) -> Iterator[Row]:
    """The lines from here on, each with its `offset`, as far as one step may be read."""
    limit = file.tell() + MAX_READ_BYTES + _MAX_EPISODE_BYTES
    while (offset := file.tell()) < limit and (line := file.readline(_MAX_EPISODE_BYTES)):
        if record := parse_line(line):
            yield record | {"offset": offset}


def _episode_key(record: Row) -> tuple[Any, ...]:
    """Lines without `episode` are an episode each."""
    return record.get("set"), record.get("group"), record.get("episode", -1 - record["offset"])


def _read_set(file: BinaryIO, start: int, folder: Path) -> Row:
    groups: list[Row] = []
    thumbnails: dict[str, str] = {}
    characters = episodes = 0
    name, more = None, False
    file.seek(start)
    for (own_name, index, _), lines in groupby(_records(file), _episode_key):
        if groups and own_name != name:
            break
        name, samples = own_name, list(lines)
        continues = bool(groups) and groups[-1]["index"] == finite(index)
        if (
            more := samples[0]["offset"] - start > MAX_READ_BYTES
            or characters > MAX_STEP_CHARACTERS
            or episodes >= MAX_EPISODES
            or sum(map(len, thumbnails.values())) > MAX_STEP_THUMBNAIL_BYTES
        ):
            if continues and len(groups) > 1:  # Advantages make sense only in a whole group.
                groups.pop()
            elif continues:
                groups[-1]["cut"] = True
            break
        if not continues:
            groups.append(_group(samples[0]))
            characters += size(groups[-1]["prompt"])
        groups[-1]["episodes"].append(episode := _episode(samples))
        characters, episodes = characters + size(episode["turns"]), episodes + 1
        thumbnails |= {
            digest: _thumbnail(folder, digest) for digest, _ in episode["images"] if digest not in thumbnails
        }
    else:
        if more := bool(file.read(1)) and bool(groups):  # The last episode is too long to read.
            groups[-1]["cut"] = True
    return {"set": name and clipped(name, _MAX_NAME), "groups": groups, "more": more, "thumbnails": thumbnails}


def _thumbnail(folder: Path, digest: str) -> str:
    """A JPEG in base64, or nothing."""
    path = folder / f"{digest}.jpg"
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]+", digest) and path.is_file() and path.stat().st_size <= _MAX_THUMBNAIL_BYTES:
            return base64.b64encode(path.read_bytes()).decode()
    return ""


def _images(samples: list[Row]) -> list[tuple[str, str]]:
    """The digest and a caption of each image that an episode was shown."""
    shown = {str(one.get("digest")): one for sample in samples for one in sample.get("images") or ()}
    return [
        (
            clipped(digest, _MAX_NAME),
            clipped(f"{one.get('width')} × {one.get('height')} {one.get('path', '')}".strip(), _MAX_NAME),
        )
        for digest, one in islice(shown.items(), MAX_IMAGES)
    ]


def _group(record: Row) -> Row:
    target = record.get("target")
    return {
        "index": finite(record.get("group")),
        "prompt": read_turns(record.get("prompt", "")),
        "target": None if target is None else clipped(target),
        "episodes": [],
        "cut": False,
    }


def _episode(samples: list[Row]) -> Row:
    record = samples[0]
    # An environment's tokens have null in both.
    logprobs = [value for one in samples for value in one.get("logprobs") or () if value is not None]
    versions = {value for one in samples for value in one.get("policy_versions") or ()} - {None}
    rewards = islice((record.get("rewards") or {}).items(), _MAX_REWARDS)
    return {
        "turns": read_turns(record.get("messages") or record.get("response", "")),
        "images": _images(samples),
        "reward": finite(record.get("reward")),
        "rewards": [(clipped(name, _MAX_NAME), finite(value)) for name, value in rewards],
        "failed": bool(record.get("reward_failed")),
        "advantage": finite(record.get("advantage")),
        "truncated": bool(record.get("truncated")),
        "samples": sum(one.get("token_ids") != [] for one in samples),
        "tokens": len(logprobs),
        "logprob": finite(sum(logprobs) / len(logprobs)) if logprobs else None,
        "versions": [min(versions), max(versions)] if versions else None,
    }
