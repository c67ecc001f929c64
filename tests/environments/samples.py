"""Tools and environments as users write them, and a tiny model that can call tools."""

import asyncio
import json
import os

from forge.environments import Step
from tests import tiny

# The last words of the vocabulary become tool calls, so a random model makes some.
CALLS = {f"w{n}": json.dumps({"name": "look_up", "arguments": {"n": n - 50}}, separators=",:") for n in (61, 62, 63)}
TEMPLATE = tiny.TEMPLATE.replace("<s>", "<s>{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}")


def save_caller(architecture, folder):
    tiny.save_model(architecture, folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"] = {CALLS.get(word, word): index for word, index in stored["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def look_up(n: int) -> str:
    """Look a word up.

    Args:
        n: Its number.
    """
    while n == -1:
        pass
    if n == -2:
        os.abort()
    if n == -3:
        raise SystemExit(3)
    return f"w{n} w{n + 1}" if n else 1 / n


def undocumented(n):
    return n


class Countdown:
    """Asks twice more, and pays for short turns."""

    def __init__(self, prompt, turns=3):
        self.prompt, self.left = prompt, turns

    async def step(self, reply):
        await asyncio.sleep(0)
        self.left -= 1
        return Step(f"{self.prompt} w{20 + self.left}" if self.left else None, reward=1 / (1 + len(reply.split())))


class Moody:
    def step(self, reply):
        return {"good": Step(reward=2), "text": "again", "nan": Step(reward=float("nan"))}[reply]


class Guessing:
    """As in the docs."""

    def __init__(self, target):
        self.number = int(target)

    def step(self, reply):
        if not reply.strip().isdigit():
            return Step("Answer with a number alone.", reward=-0.1)
        if int(reply) == self.number:
            return Step(reward=1)
        return Step("Higher." if int(reply) < self.number else "Lower.")


class Echo:
    def step(self, reply, reasoning_text, response):
        return Step(f"{reply}|{reasoning_text}|{response}")
