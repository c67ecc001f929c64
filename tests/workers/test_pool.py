import asyncio
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from forge.config.schema import EnvironmentConfig
from forge.environments import Reply, ToolCall
from forge.environments.handlers import EnvironmentCode
from forge.errors import RunError
from forge.rewards.functions import Problem, Response, parse_rewards
from forge.rewards.pool import RewardPool
from forge.workers import WorkerPool
from tests.processes import wait_until

CODE = "tests.workers.user_code"
# As Python ends a script that raises, returns or exits.
STATUSES = {"raises": 1, "returns": 0, "exits": 7}
ENDINGS = list(enumerate([*STATUSES] * 3))


def score(function, texts, timeout_s=60, **options):
    async def main():
        pool = RewardPool(parse_rewards([f"{CODE}:{function}"]), 2 if options else 1, timeout_s, **options)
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
        pool = WorkerPool(partial(EnvironmentCode, config), 1, 60, "timeout_s")
        await pool.start()
        try:
            for number, ending in ENDINGS:
                text, expected = f"{ending} {number}", 100 * number + STATUSES[ending]
                assert (await pool.call("call_tool", ToolCall("forks", {"response": text}))).say == str(expected)
                await pool.call("open", 1, {})
                step = await pool.call("step", 1, Reply(text, text))
                assert step.reward == expected
        finally:
            await pool.close()

    asyncio.run(main())


def test_a_reply_to_another_call_is_never_taken_for_a_reward():
    with pytest.raises(RunError, match="answered call 0, which it does not owe"):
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
        paused = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for one in paused:
            one.send_signal(signal.SIGSTOP)
        time.sleep(5)
        paused[0].send_signal(signal.SIGCONT)
        time.sleep(0.2)  # Processes do not all wake at once.
        (tmp_path / "go").touch()
        for one in paused[1:]:
            one.send_signal(signal.SIGCONT)
        assert process.stdout.read() == "1.0\n"


def test_hundreds_of_async_calls_run_at_once_in_few_processes(tmp_path):
    assert {one.value for one in score("meets_async", [f"{tmp_path} 300"] * 300, grows=True)} == {1}
    assert len({path.name.split()[0] for path in tmp_path.iterdir()}) == 2


def test_calls_beyond_the_limit_wait_for_their_turn(tmp_path):
    outcomes = score("meets_async", [f"{tmp_path} 5"] * 5, timeout_s=1, grows=True, max_calls=4)
    assert outcomes[0].timed_out and outcomes[-1].value == 1


def test_plain_calls_that_wait_get_a_process_each_and_share_no_state(tmp_path):
    assert {one.value for one in score("meets", ["", "", *[f"{tmp_path} 24"] * 24], grows=True)} == {1}
    pids_connections_and_draws = zip(*(path.name.split() for path in tmp_path.iterdir()), strict=True)
    assert [len(set(values)) for values in pids_connections_and_draws] == [24] * 4


@pytest.mark.parametrize(
    "work", ["0 0.03 in a program", "0 0.03 in a thread", "0.05 0.05 in a helper that lives on", "0.4 0.1 itself"]
)
def test_plain_calls_that_compute_do_not_crowd_the_cores(work):
    pids = {one.value for one in score("works", [work] * 80, grows=True)}
    assert None not in pids and len(pids) < 16


def test_calls_that_compute_where_earlier_ones_waited_do_not_time_each_other_out():
    async def main():
        await (pool := RewardPool(parse_rewards([f"{CODE}:works"]), 2, 3, grows=True)).start()
        try:
            for texts in (["1 0 itself"] * 50, [*["0 0.1 itself"] * 47, "0 600 itself"]):
                outcomes = await pool.score(0, Problem("p", "t"), [Response(text) for text in texts])
            return outcomes
        finally:
            await pool.close()

    assert [one.timed_out for one in asyncio.run(main())] == [*[False] * 47, True]


@pytest.mark.parametrize("fault", ["waits", "spins", "sleeps", "holds the interpreter", "crashes"])
def test_an_async_call_that_hangs_or_crashes_costs_no_neighbour_its_result(fault):
    outcomes = score("hangs_async", [*["fine"] * 5, fault, *["fine"] * 5], timeout_s=1.5, grows=True)
    expected = "it ended its process, with status -6" if fault == "crashes" else "it ran past reward_timeout_s=1.5"
    assert [one.error for one in outcomes] == [*[None] * 5, expected, *[None] * 5]
    if fault in ("waits", "spins", "sleeps"):  # It was ended alone, so nothing was run twice.
        assert len({one.value for one in outcomes} - {None}) == 2


def test_a_call_whose_worker_is_killed_from_outside_is_made_again(tmp_path):
    assert score("is_killed_once", [str(tmp_path / "killed")])[0].value == 1


def test_a_quick_reward_that_then_hangs_in_every_call_is_not_waited_for_in_turn(tmp_path):
    async def main():
        pool = RewardPool(parse_rewards([f"{CODE}:hangs_unless_empty"]), 2, 1, grows=True)
        await pool.start()
        try:
            for texts in ([""] * 8, [""] * 8, [str(tmp_path)] * 12):
                outcomes = await pool.score(0, Problem("p", "t"), [Response(text) for text in texts])
            return outcomes
        finally:
            await pool.close()

    assert all(one.timed_out for one in asyncio.run(main()))
    assert max(int(path.read_text()) for path in tmp_path.glob("*.saw")) > 2


def test_forked_workers_draw_other_numbers_from_torch(tmp_path):
    (tmp_path / "draws.py").write_text("import time, torch\ndef draw():\n    time.sleep(0.3)\n    return torch.rand(1)")

    async def main():
        await (pool := RewardPool(parse_rewards([f"{tmp_path}/draws.py:draw"]), 4, 60)).start()
        try:
            return await pool.score(0, Problem("p", "t"), [Response("")] * 4)
        finally:
            await pool.close()

    assert len({one.value for one in asyncio.run(main())}) == 4
