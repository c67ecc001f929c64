"""What is written or printed when there is no room."""

import asyncio
import os
import resource

import pytest

from forge.observability.sinks import JsonLinesSink
from forge.rewards.functions import Problem, Response, parse_rewards
from forge.rewards.pool import RewardPool


def test_a_row_that_does_not_fit_leaves_nothing_and_can_be_written_again(tmp_path):
    sink, limits = JsonLinesSink(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    sink.write(0, {"a": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            sink.write(1, {"a": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    sink.write(1, {"a": 2})
    sink.close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 0, "a": 1}\n{"step": 1, "a": 2}\n'


def test_a_reward_that_prints_to_a_full_log_keeps_its_value(tmp_path):
    (tmp_path / "reward.py").write_text("def talks(response):\n    print(response, flush=True)\n    return 3")

    async def score():
        pool = RewardPool(parse_rewards([f"{tmp_path}/reward.py:talks"]), 1, 60)
        try:
            await pool.start()
            return await pool.score(0, Problem("p", "t"), [Response("text")])
        finally:
            await pool.close()

    with open("/dev/full", "wb") as full, open(os.dup(1), "wb") as own:
        os.dup2(full.fileno(), 1)
        try:
            (outcome,) = asyncio.run(score())
        finally:
            os.dup2(own.fileno(), 1)
    assert (outcome.value, outcome.error) == (3, None)
