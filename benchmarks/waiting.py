"""Times a run's 256 episodes, each with a live SQLite connection, three steps that wait 1 s and a judge that waits 1 s.

    python -m benchmarks.waiting [--only WAY] [key=value ...]

Each way is the first step of the real command, with a tiny random model. The time runs from the first environment's
construction to the last verdict. With `steps=2 max_policy_age=0` it also times a step whose workers have all started.
"""

import argparse
import asyncio
import json
import math
import sqlite3
import sys
import tempfile
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

from forge.environments import Step

PROMPTS, GROUP_SIZE, STEPS, WAIT_S = 32, 8, 3, 1.0
WAYS = {"async": ("Async", False), "plain": ("Plain", False), "all-plain": ("Plain", True)}
"""The environment, and whether the judge is a plain function in place of the built-in one."""
IDEAL_S = (STEPS + 1) * WAIT_S


class Plain:
    def __init__(self, log):
        self._log, self._connection = log, sqlite3.connect(":memory:")
        self._connection.execute("create table turns (reply)")
        self._note("opened")

    def step(self, reply):
        time.sleep(WAIT_S)
        return self._count(reply)

    def close(self):
        self._connection.close()
        self._note("closed")

    def _count(self, reply):
        self._connection.execute("insert into turns values (?)", [reply])
        (turns,) = self._connection.execute("select count(*) from turns").fetchone()
        self._note("stepped")
        return Step("w9" if turns < STEPS else None, reward=len(reply) % 2)

    def _note(self, event):
        with open(self._log, "a") as file:
            print(event, time.time(), file=file)


class Async(Plain):
    async def step(self, reply):
        await asyncio.sleep(WAIT_S)
        return self._count(reply)


def plain_judge(response, url):
    body = json.dumps({"messages": [{"role": "user", "content": response + "N"}]}).encode()
    with urllib.request.urlopen(f"{url}/chat/completions", body) as reply:
        return len(reply.read()) % 2


async def measure(way: str, folder: Path, overrides: list[str]) -> None:
    from tests import tiny
    from tests.rewards.judge_server import serving, verdict

    verdicts, log = [], folder / "events"

    async def judge(question: str) -> str:
        await asyncio.sleep(WAIT_S)
        verdicts.append(time.time())
        return verdict(question, len(question) % 10)

    tiny.save_model("llama", model := folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(50, 64)]}))  # Turns are short.
    rows = ({"prompt": f"w{7 + index}", "log": str(log)} for index in range(PROMPTS))
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    async with serving(judge) as (url, _):
        reward = {"fn": "judge", "options": {"url": url, "model": "any", "rubric": "Is it good?"}}
        if WAYS[way][1]:
            reward = {"fn": "benchmarks.waiting:plain_judge", "options": {"url": url}}
        config = {"model": str(model), "dataset": {"path": "data.jsonl"}, "output_dir": str(folder / "run")}
        config |= {"steps": 1, "prompts_per_step": PROMPTS, "group_size": GROUP_SIZE}
        config |= {"environment": {"fn": f"benchmarks.waiting:{WAYS[way][0]}"}, "rewards": ["environment", reward]}
        (folder / "config.yaml").write_text(json.dumps(config))
        command = ("-m", "apps.grpo.main", f"--config={folder / 'config.yaml'}", *overrides)
        run = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.DEVNULL)
        if await run.wait():
            sys.exit(run.returncode)
    events = [line.split() for line in log.read_text().splitlines()]
    opened, stepped, closed = (
        [float(at) for event, at in events if event == kind] for kind in ("opened", "stepped", "closed")
    )
    starts = sorted(opened)[:: PROMPTS * GROUP_SIZE]
    for step, (start, end) in enumerate(pairwise([*starts, math.inf]), start=1):
        seconds = max(at for at in verdicts if at < end) - start
        print(f"{way}, step {step}: {seconds:.1f} s, {seconds / IDEAL_S:.2f} times the ideal {IDEAL_S:g} s")
    print(f"{way}: {len(opened)} opened, {len(stepped)} steps, {len(closed)} closed, {len(verdicts)} verdicts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=WAYS)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    for way in [arguments.only] if arguments.only else WAYS:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(way, Path(folder), arguments.overrides))


if __name__ == "__main__":
    main()
