"""A verifiers environment is played as it is written, on this host."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from forge.config.loading import load_config
from forge.config.schema import DatasetConfig
from forge.data.rows import read_rows
from forge.errors import InputError
from forge.observability import metrics
from forge.run.inputs import take_snapshot
from tests import tiny
from tests.data.formats import JSON_CALLS
from tests.rollouts.roles import scripted
from tests.run.command import Command

TASKSETS = Path(__file__).with_name("tasksets")
END, ONE = "<|im_end|>", {"select": {"limit": 1}}
LOCAL_MODEL = {"model": "other", "client": {"type": "eval", "base_url": "http://127.0.0.1:1/v1"}}

needs_verifiers = pytest.mark.verifiers


@pytest.fixture(autouse=True)
def beside_the_tasksets(monkeypatch):
    monkeypatch.chdir(TASKSETS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[2])]))


def rows(name, **options):
    return list(read_rows(DatasetConfig(f"verifiers:{name}", options=options)))


def config_of(*overrides):
    return load_config(os.devnull, ["model=m", "rewards=[environment]", "dataset.path=verifiers:sums", *overrides])


def say(prompt):
    if "Count." in prompt:
        call = json.dumps({"name": "counter_add", "arguments": {"amount": 3}})
        return ("Done." if "total 6" in prompt else f"<tool_call>{call}</tool_call>") + END
    return ("1" if "Game 1." in prompt else str(4 + prompt.count("Higher.")) if "Game" in prompt else "14") + END


@needs_verifiers
def test_single_turns_conversations_and_tools_get_their_own_rewards_and_an_error_fails_its_episode(tmp_path):
    sums, log = rows("sums", select={"limit": 2}), tmp_path / "log"
    played = [*sums, *rows("guessing", log=str(log)), *rows("counter")]
    failing = [
        *rows("sums", taskset={"fault": "raise"}, **ONE),
        *rows("sums", taskset={"fault": "hang"}, agent={"timeout": {"scoring": 0.1}}, **ONE),
        *rows("sums", id="best-of-n", n=2, **ONE),
    ]
    config = replace(tiny.config("group_size=2", "max_res_tokens=2000"), agent=config_of().agent)
    config.environment.workers = 1

    async def main():
        async with scripted(tmp_path, JSON_CALLS, say, config) as group:
            groups = await asyncio.gather(*map(group, played))
            recorded = metrics.drain().results()
            return groups, recorded, [await group(row) for row in failing], group.tokenizer

    groups, recorded, failed, tokenizer = asyncio.run(main())
    rewards = [[one.environment_reward for one in group] for group in groups]
    assert rewards == [[2.5] * 2, [0.5] * 2, [0.5] * 2, [0] * 2, [6] * 2]
    assert not any(one.environment_failed for group in groups for one in group)
    assert (recorded["environment/rewards/right"], recorded["environment/metrics/characters"]) == (0.5, 2)
    # Each turn continues the ids of the last, and the model saw only what the environment said.
    texts = [tokenizer.decode(sample.token_ids) for group in groups for sample in group[0].samples]
    assert [text.count("<|im_start|>assistant") for text in texts] == [1, 1, 2, 3, 3]
    assert "w5" in texts[0] and "verifiers:" not in texts[2] and "Add to the total." in texts[4]
    assert "bash" not in texts[4]
    assert [(one.environment_reward, one.environment_failed) for group in failed for one in group] == [(None, True)] * 6
    assert log.read_text().split() == ["start", "stop"]


@needs_verifiers
@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("absent", {}, "verifiers:absent: it is neither installed nor in"),
        ("sums.py", {}, "write the name of its package"),
        ("old_api", {}, "load_environment API"),
        ("sums", {}, "never end"),
        ("sums", {"taskset": {"falt": "x"}}, "taskset.falt"),
        ("sums", {"taskset": {"split": "test"}}, "differs from split=train"),
        ("sums", {"taskset": {"image": "python"}, **ONE}, "requires image"),
        ("sums", {"agent": {"runtime": {"type": "prime"}}}, "agent.runtime.type is prime, a remote service"),
        ("sums", {"agent": {"harness": {"id": "bash"}}}, "runs the model's commands"),
        ("sums", {"agent": {"model": "other"}}, "the policy plays that agent"),
        ("sums", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "taskset.task.judges.0.base_url would"),
        ("sums", {"taskset": {"task": {"judges": [{"id": "decision"}]}}}, "taskset.task.judges.0.base_url would"),
        ("sums", {"id": "user-sim"}, "exactly one agent.* assistant, user"),
    ],
)
def test_what_cannot_work_or_would_leave_the_host_is_refused_at_load(name, options, error):
    with pytest.raises(InputError, match=error):
        rows(name, **options)


@needs_verifiers
def test_other_models_load_once_they_have_a_url_and_none_defaults_to_a_hosted_one():
    import verifiers.v1 as vf

    judge = {"id": "reference", "base_url": LOCAL_MODEL["client"]["base_url"]}
    assert rows("sums", id="user-sim", user=LOCAL_MODEL, taskset={"task": {"judges": [judge]}}, **ONE)
    assert vf.JudgeConfig().base_url.startswith("unset://")


@needs_verifiers
def test_a_held_out_set_has_its_own_split_and_keeps_the_options_that_it_does_not_give():
    options = ["dataset.options={select: {limit: 3}, taskset: {fault: x}}", "eval.options.select.limit=2"]
    sources = config_of("eval.path=verifiers:sums", *options).data_sources()
    tasks = [[row.columns["task"] for row in read_rows(source)] for source in sources]
    assert [[task["answer"] for task in own] for own in tasks] == [[14, 16, 18], [40, 42]]
    assert tasks[1][0]["fault"] == "x"


def test_the_environment_counts_as_the_users_code_on_resume():
    assert str(TASKSETS / "sums.py") in take_snapshot(config_of(), []).files


@pytest.mark.parametrize("override", ["agent=a.py:f", "environment.tools=[calculator]", "eval.path=task:last_word"])
def test_nothing_else_may_play_its_tasks(override):
    with pytest.raises(InputError, match="verifiers:sums plays and scores its own episodes"):
        config_of(override)


def test_a_held_out_set_alone_is_played_too():
    assert config_of("dataset.path=''", "eval.sets.sums.path=verifiers:sums").agent == config_of().agent is not None


def test_other_data_takes_no_options():
    with pytest.raises(InputError, match="takes no options"):
        next(read_rows(DatasetConfig("task:last_word", options=ONE)))


def test_without_the_package_the_error_names_the_extra(tmp_path):
    (tmp_path / "verifiers.py").touch()
    arguments = ["--config=quickstart", "dataset.path=verifiers:sums", "eval.path=null", "rewards=[environment]"]
    command = [sys.executable, "-m", "apps.grpo.main", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "forge-rl[verifiers]" in done.stderr and "Traceback" not in done.stderr


@needs_verifiers
@pytest.mark.actors
def test_a_run_trains_and_evaluates_on_an_environment(tmp_path, model_folder):
    config = {
        "model": model_folder(),
        "dataset": {"path": "verifiers:sums", "options": {"select": {"limit": 4}}},
        "eval": {"path": "verifiers:sums"},
        "rewards": ["environment"],
        "environment": {"workers": 1},
        "steps": 2,
        "max_res_tokens": 8,
        "max_policy_age": 0,
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    with Command(tmp_path / "config.yaml", tmp_path / "run") as run:
        run.finish()
    last = run.metrics()[-1]
    assert last["environment/count_errors"] == 0 and last["eval/avg_reward"] >= 0
    assert last["reward/evaluate_response/avg_total_reward"] == pytest.approx(
        0.5 * last["environment/rewards/even_words"]
    )
    assert last["environment/rewards/even_words"] > 0
