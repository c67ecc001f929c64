import asyncio
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from forge.config.schema import EnvironmentConfig
from forge.environments import Reply, ToolCall, UserCode
from forge.errors import RunError
from forge.rewards.functions import Problem, Response, parse_rewards
from forge.rewards.pool import RewardPool
from forge.workers import WorkerPool
from tests.processes import wait_until

CODE = "tests.workers.user_code"
# As Python ends a script that raises, returns or exits.
STATUSES = {"raises": 1, "returns": 0, "exits": 7}
ENDINGS = list(enumerate([*STATUSES] * 3))


def score(function, texts, timeout_s=60):
    async def main():
        pool = RewardPool(parse_rewards([f"{CODE}:{function}"]), 1, timeout_s)
        await pool.start()
        try:
            return await pool.score(0, Problem("p", "t"), [Response(text) for text in texts])
        finally:
            await pool.close()

    return asyncio.run(main())


@pytest.mark.parametrize("function", ["forks", "forks_in_c", "forks_in_a_coroutine"])
def test_each_episode_gets_its_own_reward_however_a_forked_child_ends(function):
    outcomes = score(function, [f"{ending} {number}" for number, ending in ENDINGS])
    assert [outcome.value for outcome in outcomes] == [100 * number + STATUSES[ending] for number, ending in ENDINGS]


def test_each_tool_call_and_environment_step_gets_its_own_result_however_a_forked_child_ends():
    async def main():
        config = EnvironmentConfig(tools=[f"{CODE}:forks"], fn=f"{CODE}:Forking")
        pool = WorkerPool(partial(UserCode, config), 1, 60, "timeout_s")
        await pool.start()
        try:
            for number, ending in ENDINGS:
                text, expected = f"{ending} {number}", 100 * number + STATUSES[ending]
                assert await pool.call("call_tool", ToolCall("forks", {"response": text})) == str(expected)
                step, _ = await pool.call("step", {}, Reply(text, text))
                assert step.reward == expected
        finally:
            await pool.close()

    asyncio.run(main())


def test_a_reply_to_another_call_is_never_taken_for_a_reward():
    with pytest.raises(RunError, match="answered call 1 in place of call 2"):
        score("answers_by_itself", ["text"])


def test_a_reward_that_exits_is_reported_with_its_own_status_even_if_its_child_lives_on(tmp_path):
    (file := tmp_path / "file").touch()
    try:
        outcomes = score("exits", [f"0 alone {file}", f"3 forked {file}", f"4 started {file}"])
    finally:
        file.unlink()
    assert [outcome.error for outcome in outcomes] == [f"it ended its process, with status {n}" for n in (0, 3, 4)]


def test_a_pause_of_all_processes_does_not_count_against_a_rewards_time_limit(tmp_path):
    call = f"score('waits_for_a_file', [{str(tmp_path / 'go')!r}], timeout_s=4)"
    program = f"from tests.workers.test_pool import score; print({call}[0].value)"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as process:
        wait_until((tmp_path / "go.begun").exists, 120)
        paused = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        for one in paused:
            one.send_signal(signal.SIGSTOP)
        time.sleep(5)
        paused[0].send_signal(signal.SIGCONT)
        time.sleep(0.2)  # Processes do not all wake at once.
        (tmp_path / "go").touch()
        paused[1].send_signal(signal.SIGCONT)
        assert process.stdout.read() == "1.0\n"
