"""The first groups of some steps. The data's order is shuffled by default, so they are a fair sample."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from forge.observability.report.sampling import clipped, finite, spread, steps_in
from forge.observability.run_files import Row, parse_line

MAX_STEPS = {"rollouts": 20, "eval": 6}
# For each step. Ids and log-probs make a file far larger than its text.
MAX_READ_BYTES = 2_000_000
MAX_CHARACTERS = 150_000
MAX_EPISODES = 256
_MAX_LINE_BYTES = 16_000_000
_MAX_TURNS = 40
_OF_EACH_TOKEN = ("logprobs", "policy_versions")


def read_groups(folder: Path) -> Row:
    samples = {}
    for kind, count in MAX_STEPS.items():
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
            more = file.tell() - len(line) > MAX_READ_BYTES or characters > MAX_CHARACTERS or episodes >= MAX_EPISODES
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
