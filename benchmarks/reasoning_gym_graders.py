"""Checks every generator of Reasoning Gym, and prints those that are exceptions.

    python -m benchmarks.reasoning_gym_graders [NAME ...]

Gold answers and nonsense go through the reward pool. An audit hook shows which graders run an answer as code, and a
second process which generators make other problems under another hash seed.
"""

import asyncio
import json
import multiprocessing
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

from forge.config.schema import DatasetConfig
from forge.data.rows import Row, read_rows
from forge.rewards.functions import Problem, Response, parse_rewards
from forge.rewards.pool import RewardPool
from forge.rewards.reasoning_gym import reasoning_gym_reward

_ROWS, _SECONDS = 30, 0.1
_EXAMPLES = ("possible_answer", "example_answer", "example_correct_answer")
_MARK = "mark_of_an_answer"


def _rows(name: str) -> list[Row]:
    """As many as come in a moment, and at least two."""
    rows: list[Row] = []
    for row in islice(read_rows(DatasetConfig(f"reasoning_gym:{name}")), _ROWS):
        if not rows:
            began = time.monotonic()
        rows.append(row)
        if time.monotonic() > began + _SECONDS:
            break
    return rows


def _questions(name: str, count: int) -> list[object]:
    return [(row.prompt, row.target) for row in islice(read_rows(DatasetConfig(f"reasoning_gym:{name}")), count)]


async def exceptions(names: list[str]) -> dict[str, list[str]]:
    found, run, graded = defaultdict(list), [], 0
    sys.addaudithook(lambda event, arguments: event == "exec" and run.append(arguments[0]))
    await (pool := RewardPool(parse_rewards(["reasoning_gym"]), 1, 60)).start()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        for name in names:
            rows, notes = _rows(name), set()
            for row in rows:
                examples = (row.columns["metadata"].get(key) for key in _EXAMPLES)
                gold = row.target if row.target is not None else next(filter(None, examples), None)
                gold = gold if gold is None or isinstance(gold, str) else json.dumps(gold)
                answers = [Response(f"<think>Well.</think><answer>{one}</answer>") for one in (gold, "I do not know")]
                right, wrong = await pool.score(0, Problem(row.prompt, row.target, row.columns), answers)
                notes |= {"no gold answer" if gold is None else "gold is not 1"} if right.value != 1 else set()
                notes |= {"nonsense is above 0.5"} if wrong.error or wrong.value > 0.5 else set()
                graded += gold is not None
            run.clear()
            reasoning_gym_reward(f"<answer>{_MARK}</answer>", rows[0].columns["reasoning_gym"])
            if any(_MARK in (*code.co_names, *code.co_consts) for code in run if hasattr(code, "co_names")):
                notes.add("runs answers as code")
            if other.submit(_questions, name, len(rows)).result() != [(row.prompt, row.target) for row in rows]:
                notes.add("differs between processes")
            for note in notes:
                found[note].append(name)
    await pool.close()
    print(f"{len(names)} generators, {graded} gold answers")
    return found


if __name__ == "__main__":
    from reasoning_gym.factory import DATASETS

    for note, names in asyncio.run(exceptions(sys.argv[1:] or sorted(DATASETS.keys() - {"composite"}))).items():
        print(f"{note}: {', '.join(names)}")
