"""An environment is one object for its whole episode, and is closed however that ends."""

import asyncio
import json
import os
import signal
from collections import Counter
from dataclasses import replace

import pytest

from forge.config.schema import EnvironmentConfig
from forge.data.rows import Row
from forge.errors import RunError
from forge.observability import metrics
from forge.run.batching import LockstepBatcher
from forge.workers import pool
from tests import tiny
from tests.data.formats import CHATML
from tests.environments import live, samples
from tests.processes import wait_until
from tests.rollouts.roles import scripted
from tests.run.command import Command, tiny_config

END = "<|im_end|>"


def config_of(name, group_size=1, **settings):
    config = tiny.config(f"group_size={group_size}", "max_res_tokens=2000")
    return replace(config, environment=EnvironmentConfig(fn=name and f"{live.__file__}:{name}", **settings))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize("name", ["Database", "AsyncDatabase", "Mixed"])
def test_each_keeps_its_connection_and_is_closed_on_every_way_out_while_its_neighbours_go_on(tmp_path, name):
    ways = ["fine", "raise", "hang", "text", "nan", "x" * 3000, "fine"]

    def say(prompt):
        return (prompt.rpartition("way ")[2].partition(END)[0] if "w21" in prompt else "first") + END

    async def main():
        async with scripted(tmp_path, CHATML, say, config_of(name, timeout_s=2), max_tokens=9000) as group:
            rows = (Row(f"way {way}", None, {"folder": str(tmp_path)}, "") for way in ways)
            return await asyncio.gather(*map(group, rows)), live.events(tmp_path)

    groups, events = asyncio.run(main())
    outcomes = [(one.environment_reward, one.environment_failed, one.truncated) for (one,) in groups]
    assert outcomes == [(6, False, False), *[(1, True, False)] * 4, (1, False, True), (6, False, False)]
    assert events == [7, 7] and metrics.drain().results()["environment/count_errors"] == 4


@pytest.mark.parametrize(
    ("name", "workers", "way"),
    [("AsyncDatabase", None, "exit"), ("AsyncDatabase", 1, "crash"), ("Database", 1, "crash")],
)
def test_a_crash_fails_only_its_own_episode_where_others_share_its_process(tmp_path, name, workers, way):
    async def main():
        say = lambda prompt: (way if "fatal" in prompt else "fine") + END  # noqa: E731
        async with scripted(tmp_path, CHATML, say, config_of(name, 4, workers=workers)) as group:
            return await asyncio.gather(
                *(group(Row(text, None, {"folder": str(tmp_path)}, "")) for text in ("fatal", "ok"))
            )

    crashed, others = asyncio.run(main())
    assert all(one.environment_failed for one in crashed)
    assert [(one.environment_reward, one.targets) for one in others] == [(6, 15)] * 4


@pytest.mark.parametrize("name", ["Database", "AsyncDatabase"])
def test_a_cancelled_rollout_interrupts_a_step_and_closes(tmp_path, name):
    async def main():
        async with scripted(tmp_path, CHATML, lambda _: "hang" + END, config_of(name, 2)) as group:
            work = asyncio.create_task(group(Row("?", None, {"folder": str(tmp_path)}, "")))
            while len(list(tmp_path.glob("*.hangs"))) < 2:
                await asyncio.sleep(0.05)
            work.cancel()
            await asyncio.wait([work])
            return live.events(tmp_path)

    assert asyncio.run(main()) == [2, 2]


@pytest.mark.parametrize("name", ["SlowToClose", "AsyncAndSlowToClose"])
@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_close_that_has_begun_is_finished_at_a_cancellation_and_at_the_end_of_the_role(tmp_path, name, is_cancelled):
    async def main():
        async with scripted(tmp_path, CHATML, lambda _: "fine" + END, config_of(name, 2)) as group:
            work = asyncio.create_task(group(Row("?", None, {"folder": str(tmp_path)}, "")))
            while len(list(tmp_path.glob("*.closing"))) < 2:
                await asyncio.sleep(0.02)
            if is_cancelled:
                work.cancel()
                await asyncio.wait([work])
        await asyncio.gather(work, return_exceptions=True)

    asyncio.run(main())
    assert live.events(tmp_path) == [2, 2]


def test_the_end_of_the_role_closes_async_environments_in_their_own_tasks(tmp_path):
    async def main():
        async with scripted(tmp_path, CHATML, lambda _: "hang" + END, config_of("AsyncDatabase", 4)) as group:
            work = asyncio.create_task(group(Row("?", None, {"folder": str(tmp_path)}, "")))
            while len(list(tmp_path.glob("*.hangs"))) < 2:
                await asyncio.sleep(0.02)
        await asyncio.gather(work, return_exceptions=True)

    asyncio.run(main())
    opened, closed = live.events(tmp_path)
    assert opened == closed >= 2


def test_rounds_go_on_without_environments_that_wait_for_each_other(tmp_path):
    async def main():
        config, lockstep = config_of("Locking", 2, timeout_s=6), LockstepBatcher(None)
        async with scripted(tmp_path, CHATML, lambda _: "fine" + END, config, lockstep=lockstep) as group:
            return await group(Row("?", None, {"folder": str(tmp_path)}, ""))

    assert [(one.environment_reward, one.environment_failed) for one in asyncio.run(main())] == [(6, False)] * 2


def test_what_an_environment_loads_at_its_first_step_is_not_loaded_in_more_processes_than_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_MEMORY_BYTES", 130_000_000)

    async def main():
        async with scripted(tmp_path, CHATML, lambda _: "fine" + END, config_of("Heavy", 20)) as group:
            return await group(Row("?", None, {"folder": str(tmp_path)}, ""))

    assert [one.environment_reward for one in asyncio.run(main())] == [6] * 20
    opened, closed = live.events(tmp_path)
    assert opened == closed > 20 and len(list(tmp_path.glob("*.loaded"))) < 14


def test_methods_are_tools_and_the_object_outlives_one_that_hangs(tmp_path):
    turns = [call("echo", text="hang"), call("echo", text="hi") + call("close"), call("submit", answer="18")]

    async def main():
        config = config_of("Shell", max_turns=3, timeout_s=2)
        async with scripted(tmp_path, CHATML, [turn + END for turn in turns], config) as group:
            return await group(), group.tokenizer.decode(group.engine.requests[0].prompt_ids)

    (episode,), prompt = asyncio.run(main())
    assert "Guess.\n\nYou have a shell." in prompt and "Have the shell repeat" in prompt and "get_reward" not in prompt
    results = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert results[:2] == ["Error: it ran past environment.timeout_s=2", "hi"] and "no tool close" in results[2]
    assert (episode.environment_reward, episode.truncated, episode.environment_failed) == (1.5, False, False)


def test_a_tool_that_fails_tells_the_model(tmp_path):
    calls = "".join(call("look_up", n=n) for n in (0, -1, -2, -3, 7)) + call("f") + "<tool_call>{oops</tool_call>"

    async def main():
        config = config_of(None, tools=[f"{samples.__file__}:look_up"], timeout_s=2)
        async with scripted(tmp_path, CHATML, [calls + END, END], config) as group:
            return await group()

    *said, malformed = (message["content"] for message in asyncio.run(main())[0].messages[1:-1])
    assert said == [
        "Error: ZeroDivisionError: division by zero",
        "Error: it ran past environment.timeout_s=2",
        "Error: it ended its process, with status -6",
        "Error: it ended its process, with status 3",
        "w7 w8",
        "Error: there is no tool f; there is look_up",
    ]
    assert malformed.startswith("Error: ") and metrics.drain().results()["environment/count_tool_errors"] == 6


def test_an_environment_that_always_fails_stops_the_run_with_its_traceback(tmp_path):
    async def main():
        async with scripted(tmp_path, CHATML, lambda _: "raise" + END, config_of("Database", 4)) as group:
            await group(row := Row("?", None, {"folder": str(tmp_path)}, ""))
            with pytest.raises(RunError, match=r"(?s)fails in every episode.*KeyError: 'raise'"):
                await group(row)

    asyncio.run(main())


@pytest.mark.actors
def test_kills_during_episodes_lose_no_slot_and_train_no_token_twice_and_a_stop_closes_all(tmp_path, model_folder):
    config, hold = tiny_config(tmp_path, model_folder()), tmp_path / "hold"
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "w7", "folder": str(tmp_path)}))
    overrides = [f"environment.fn={live.__file__}:Gated", "rewards=[environment]", "eval.path=null", "loss.beta=0"]
    overrides += ["max_res_tokens=200", "policy.sampling_params.stop=[w1,w2,w3]", "max_policy_age=0", "steps=3"]

    def held():
        """The pid of a worker whose episode waits in its second turn."""
        for mark in tmp_path.glob("*.held"):
            mark.unlink()
        hold.touch()
        wait_until(lambda: [*tmp_path.glob("*.held")], 120)
        return int(next(tmp_path.glob("*.held")).stem)

    hold.touch()
    with Command(config, tmp_path / "killed", *overrides) as run:
        os.kill(held(), signal.SIGKILL)
        wait_until(lambda: live.events(tmp_path)[0] > 12)
        held()
        os.kill(run.pid("environment"), signal.SIGKILL)
        wait_until(lambda: run.faults("restarted"), 300)
        held()
        os.kill(run.pid("policy"), signal.SIGKILL)
        hold.unlink()
        run.finish()
    opened, closed = live.events(tmp_path)
    assert opened > 36 and closed == opened - 1  # But for the one whose own process was killed.

    with Command(config, tmp_path / "calm", *overrides, "steps=999", "environment.timeout_s=600") as calm:
        calm.wait_for_step(3)
        held()
        calm.process.terminate()
        calm.finish(143)
    opened, closed = live.events(tmp_path)
    assert closed == opened - 1

    killed, undisturbed = (
        [(e["step"], e["group"], e["episode"], e["token_ids"], e["reward"]) for e in one.episodes() if e["step"] <= 3]
        for one in (run, calm)
    )
    assert killed == undisturbed and set(Counter(one[:3] for one in killed).values()) == {1} and len(killed) == 36
    assert not any(row["environment/count_errors"] for row in run.metrics()[1:])
