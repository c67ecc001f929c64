import io
import json
import os
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import psutil
import pytest

from forge.cli import main
from forge.observability import report as page
from forge.observability.console import Console
from forge.observability.report import conversations, groups, sampling, write_at_exit
from tests.observability.runs import REWARD, episode, reported, write_lines, write_run


def report_of(folder):
    assert main(["report", str(folder)]) == 0
    return reported(folder / "report.html")[0]


def test_both_commands_go_without_torch_and_monarch(tmp_path):
    script = f"""
import sys
from forge.cli import main
assert main(["report", sys.argv[1]]) == main(["check", sys.argv[1], "last({REWARD}) > 0"]) == 0
assert not {{"torch", "monarch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, write_run(tmp_path)], check=True)


def test_a_live_run_is_read_as_far_as_it_is_whole(tmp_path):
    write_run(tmp_path, state="running")
    Console(io.StringIO(), 3, folder=tmp_path).warn("the reward is constant")
    whole = report_of(tmp_path)
    for name in ("metrics", "timeline", "faults", "warnings", "rollouts/step_000003"):
        with (tmp_path / f"{name}.jsonl").open("ab") as file:
            file.write(b'\0\0\n[1]\n{"step": 4, "text": "\xc3')
    assert report_of(tmp_path) == whole
    assert whole["curves"]["metrics"][REWARD] == [None, 0.1, 0.2, 0.3]
    assert [warning["text"] for warning in whole["warnings"]] == ["the reward is constant"]


def test_a_long_run_is_sampled_without_being_read_and_keeps_its_evaluations(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_CURVE_STEPS", 100)
    evaluated, padding = (0, 33_333, 99_999), json.dumps({f"metric/{n}": 0.5 for n in range(50)})[1:]
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(100_001):
            file.write(f'{{"step": {step}, "{"eval/x" if step in evaluated else "x"}": {step}, {padding}\n')
    for step in evaluated:
        write_lines(tmp_path / f"eval/step_{step:06}.jsonl", [episode()])
    huge = [episode(group, logprobs=[-0.123456789] * 10_000) for group in range(40) for _ in range(4)]
    write_lines(tmp_path / "rollouts/step_000001.jsonl", huge)
    for step in range(2, 1001):
        os.link(tmp_path / "rollouts/step_000001.jsonl", tmp_path / f"rollouts/step_{step:06}.jsonl")
    monkeypatch.setitem(groups.MAX_GROUP_STEPS, "rollouts", 3)

    before = psutil.Process().io_counters().read_chars
    report = report_of(tmp_path)
    assert psutil.Process().io_counters().read_chars - before < 15e6 < (tmp_path / "metrics.jsonl").stat().st_size / 5
    steps, metrics = report["curves"]["steps"], report["curves"]["metrics"]
    assert report["curves"]["sampled"] and 100 <= len(steps) <= 105 and {0, 1, 100_000} <= set(steps)
    assert tuple(value for value in metrics["eval/x"] if value is not None) == evaluated
    assert metrics["x"] == [None if step in evaluated else step for step in steps]
    rollouts = report["samples"]["rollouts"]
    assert rollouts["total"] == 1000 and [step["step"] for step in rollouts["steps"]] == [1, 501, 1000]
    assert all(step["more"] and [len(g["episodes"]) for g in step["groups"]] == [4] * 3 for step in rollouts["steps"])


def test_long_text_keeps_both_ends_and_a_group_that_is_too_large_says_so(tmp_path):
    write_run(tmp_path, steps=1)
    write_lines(tmp_path / "rollouts/step_000001.jsonl", [episode(response=f"So{'.' * 50_000}42")] * 64)
    ((group,),) = (step["groups"] for step in report_of(tmp_path)["samples"]["rollouts"]["steps"])
    ((_, _, ((_, text),)),) = group["episodes"][0]["turns"]
    assert text.startswith("So") and text.endswith("42") and "44,004 characters left out" in text
    assert group["cut"] and len(group["episodes"]) < 64


def test_a_long_conversation_keeps_its_short_texts_whole_and_leaves_room_for_other_episodes(tmp_path):
    call = {"id": "a", "function": {"name": "read", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [call] * 20}, {"role": "tool", "content": "x" * 9000}] * 50
    messages[-1] = {"role": "assistant", "content": "The answer is 42"}
    lines = [episode(episode=index, messages=messages) for index in range(4)]
    write_lines(write_run(tmp_path, 1) / "rollouts/step_000001.jsonl", lines)
    ((group,),) = (step["groups"] for step in report_of(tmp_path)["samples"]["rollouts"]["steps"])
    assert len(group["episodes"]) == 4 and not group["cut"]
    parts = [part for _, _, own in group["episodes"][0]["turns"] for part in own]
    assert parts[0] == ["call", "read({})"] and parts[-1] == ["text", "The answer is 42"]
    assert ["gap", "4 calls left out"] in parts and ["gap", "40 messages left out"] in parts
    assert 1 < sum(len(text) for _, text in parts) / conversations.MAX_CONVERSATION_CHARACTERS < 1.1


@pytest.mark.parametrize(
    ("message", "parts"),
    [
        (
            {"content": "<think>Hm</think>4", "reasoning_content": "Hm"},
            [("reasoning", "<think>Hm"), ("text", "</think>4")],
        ),
        (
            {"content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": "data:"}]},
            [("text", "See\n[image_url]")],
        ),
        ({"tool_calls": [{"function": {"name": "f", "arguments": '{"a": "\\u00fc"}'}}]}, [("call", 'f({"a": "ü"})')]),
        (
            {"tool_calls": [{"name": "f", "arguments": "{broken"}, 7, {}]},
            [("call", "f({broken)"), ("call", "7"), ("call", "{}")],
        ),
    ],
)
def test_a_message_of_any_form_is_shown_once(message, parts):
    assert conversations.read_turns([{"role": "assistant", **message}]) == [("assistant", "", parts)]


def test_the_limit_of_bytes_never_parts_an_episodes_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "MAX_READ_BYTES", 100)
    lines = [episode(episode=index) for index in (0, 0, 0, 1)]
    write_lines(write_run(tmp_path, 1) / "rollouts/step_000001.jsonl", lines)
    ((group,),) = (step["groups"] for step in report_of(tmp_path)["samples"]["rollouts"]["steps"])
    assert group["cut"] and [(one["samples"], one["tokens"]) for one in group["episodes"]] == [(3, 6)]


def test_every_evaluation_set_is_shown_however_large_the_one_before(tmp_path):
    lines = [episode(group, episode=0) for group in range(1000)]
    lines += [
        episode(episode=index, set=name, prompt=name) for name, size in [("a", 1), ("b", 2)] for index in range(size)
    ]
    write_lines(write_run(tmp_path, 1) / "eval/step_000001.jsonl", lines)
    shown = report_of(tmp_path)["samples"]["eval"]["steps"]
    counts = [(one["set"], one["more"], sum(len(group["episodes"]) for group in one["groups"])) for one in shown]
    assert counts == [(None, True, groups.MAX_EPISODES), ("a", False, 1), ("b", False, 2)]


def test_a_folder_of_release_0_1_is_reported(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "run/samples/release_0_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    report = report_of(tmp_path / "run")
    assert report["timeline"]["bottleneck"].startswith("Waiting for generation") and not report["timeline"]["advice"]
    lines = (tmp_path / "run/rollouts/step_000001.jsonl").read_text().splitlines()
    shown = [
        one["reward"] for group in report["samples"]["rollouts"]["steps"][0]["groups"] for one in group["episodes"]
    ]
    assert shown == [json.loads(line)["reward"] for line in lines]


def test_settings_that_may_hold_credentials_stay_out(tmp_path):
    secret = {"provisioner": {"env": {"TOKEN": "hunter2"}}, "policy": {"engine_args": {"hf_token": "hunter2"}}}
    assert report_of(write_run(tmp_path, config=secret))["settings"] == {"model": "tiny", "steps": "3"}


def test_several_runs_get_names_that_differ_and_a_page_outside_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [str(write_run(Path(name))) for name in ("low/seed0", "high/seed0")]
    assert main(["report", *runs]) == 0
    assert [run["name"] for run in reported(Path("report.html"))] == runs
    assert main(["report", runs[0], "--output", "one.html"]) == 0 and reported(Path("one.html"))[0]["name"] == "seed0"

    for arguments, reason in [(["low"], "low holds no run"), ([*runs, "-o", "gone/x"], "cannot be written to gone/x")]:
        assert main(["report", *arguments]) == 2 and reason in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "reason"), [("error", "IsADirectoryError"), ("hang", "more than 0.1 s")])
def test_a_report_that_cannot_be_written_does_not_hold_up_an_exit(tmp_path, monkeypatch, fault, reason):
    (write_run(tmp_path) / "report.html").mkdir()
    released = threading.Event()
    if fault == "hang":
        monkeypatch.setattr(page, "EXIT_WAIT_S", 0.1)
        monkeypatch.setattr(page, "summarise", lambda *_: released.wait())
    assert reason in write_at_exit(tmp_path)
    released.set()
