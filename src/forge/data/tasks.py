"""Generated tasks that ship with Forge, named `task:<name>` in a config."""

import json
import random
from typing import Any

from forge.errors import InputError, suggest

PREFIX = "task:"

_WORDS = (
    "apple river stone cloud tiger bread chair piano ocean lemon "
    "horse candle garden window silver rocket pencil forest button mirror"
)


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


_TASKS = {
    f"{PREFIX}last_word": _last_word,
    f"{PREFIX}last_word_pairs": _last_word_pairs,
    f"{PREFIX}multiplication": _multiplication,
}
_SPLITS = {"test": slice(256), "train": slice(256, None)}


def task_records(name: str, split: str) -> list[dict[str, Any]]:
    """A task's rows. No prompt is in both splits."""
    if name not in _TASKS:
        raise InputError(f"{name} is not a bundled task; {suggest(name, _TASKS)}")
    if split not in _SPLITS:
        raise InputError(f"{name} has no split {split}; {suggest(split, _SPLITS)}")
    return _TASKS[name]()[_SPLITS[split]]
