"""Environments that hold something for their whole episode. Each notes in its folder when it opens and closes."""

import asyncio
import fcntl
import functools
import os
import sqlite3
import subprocess
import time
import uuid
from contextlib import AsyncExitStack
from pathlib import Path

import anyio

from forge.environments import Step


def events(folder):
    """How many were opened, and how many of those were closed."""
    return [len(list(Path(folder).glob(f"*.{event}"))) for event in ("opened", "closed")]


class Database:
    """Counts its turns in a connection, which cannot be pickled and works on one thread only."""

    def __init__(self, folder):
        self.connection, self.mark = sqlite3.connect(":memory:"), Path(folder, uuid.uuid4().hex)
        self.connection.execute("create table turns (reply)")
        self.mark.with_suffix(".opened").touch()

    def step(self, reply):
        match reply:
            case "raise":
                raise KeyError(reply)
            case "hang":
                self.mark.with_suffix(".hangs").touch()
                time.sleep(600)
            case "crash":
                os.abort()
            case "exit":
                raise SystemExit
            case "text":
                return reply
            case "nan":
                return Step(reward=float("nan"))
        self.connection.execute("insert into turns values (?)", [reply])
        (count,) = self.connection.execute("select count(*) from turns").fetchone()
        return Step(f"w{20 + count}" if count < 3 else None, reward=count)

    def close(self):
        self.connection.close()
        self.mark.with_suffix(".closed").touch()


class AsyncDatabase(Database):
    """As a client of the Model Context Protocol does, it stays within a task group from `reset` to `close`."""

    async def reset(self):
        self.stack = AsyncExitStack()
        await self.stack.enter_async_context(anyio.create_task_group())

    async def step(self, reply):
        await asyncio.sleep(0.05)
        return super().step(reply)

    async def close(self):
        await self.stack.aclose()
        super().close()


class Mixed(AsyncDatabase):
    step = Database.step


class SlowToClose(Database):
    def close(self):
        self.mark.with_suffix(".closing").touch()
        time.sleep(1)
        super().close()


class AsyncAndSlowToClose(AsyncDatabase):
    async def close(self):
        self.mark.with_suffix(".closing").touch()
        await asyncio.sleep(1)
        await super().close()


class Locking(Database):
    """Only one at a time gets past `reset`."""

    def reset(self, folder):
        self.lock = os.open(folder, os.O_RDONLY)
        fcntl.flock(self.lock, fcntl.LOCK_EX)

    def close(self):
        os.close(self.lock)


@functools.cache
def _index():
    return os.urandom(20_000_000)


class Heavy(Database):
    def step(self, reply):
        self.mark.with_name(f"{os.getpid()}.loaded").touch()
        _index()
        return super().step(reply)


class Gated(Database):
    """Its second step waits for as long as the folder has a file `hold`. The reward tells replies apart."""

    def step(self, reply):
        step = super().step("")
        while step.reward == 2 and (self.mark.parent / "hold").exists():
            self.mark.with_name(f"{os.getpid()}.held").touch()
            time.sleep(0.05)
        return Step(step.say, len(reply) % 5)


class Shell:
    """Has no step, so its public methods are the tools, as in TRL."""

    def reset(self, target, **others):
        self.target, self.child = target, subprocess.Popen(["cat"], stdin=-1, stdout=-1, text=True, bufsize=1)
        return "You have a shell."

    def echo(self, text: str) -> str:
        """Have the shell repeat a text.

        Args:
            text: What to repeat.
        """
        time.sleep(600 * (text == "hang"))
        print(text, file=self.child.stdin)
        return self.child.stdout.readline().strip()

    def submit(self, answer: str):
        """End the episode.

        Args:
            answer: The final answer.
        """
        return Step(reward=answer == self.target)

    def get_reward(self):
        return 0.5 * (self.child.poll() is None)

    def close(self):
        self.child.communicate()
