"""Whole runs in which a reward fails on some episodes."""

import json
from statistics import fmean

import pytest

from forge.cli import main
from tests.run.command import SAMPLE_REWARDS, Command

pytestmark = pytest.mark.actors

KEY = "reward/evaluate_response"
QUICK = ("loss.beta=0", "max_policy_age=0", "max_req_tokens=32", "max_res_tokens=2", "checkpoint.keep=0")


def test_a_policy_that_can_crash_a_reward_learns_not_to(config, tmp_path):
    overrides = (f"rewards=[{SAMPLE_REWARDS}:chokes_on_odd_words]", "eval.path=null", "steps=12", "group_size=16")
    run = Command(config, tmp_path, *QUICK, *overrides).finish()
    crashes = [row[f"{KEY}/count_errors"] / 48 for row in run.metrics() if row["step"]]
    assert fmean(crashes[:2]) > 0.5 and fmean(crashes[-2:]) < 0.25, crashes
    assert max(episode["advantage"] for episode in run.episodes() if episode["reward"] == 0) <= 0


def test_evaluation_counts_the_programs_that_hang_and_so_the_gate_fails(config, tmp_path):
    for name, hanging in (("train", 0), ("test", 2)):
        rows = [{"prompt": f"w{10 + index}", "hangs": index < hanging} for index in range(6)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = (f"dataset.path={tmp_path / 'train.jsonl'}", f"eval.path={tmp_path / 'test.jsonl'}", "eval.max_prompts=6")
    overrides = (f"rewards=[{SAMPLE_REWARDS}:passes_unless_it_hangs]", "reward_timeout_s=2", "steps=1")
    run = Command(config, tmp_path / "run", *QUICK, *data, *overrides).finish()
    last = run.metrics()[-1]
    means = ("eval/avg_reward", f"eval/{KEY}/avg_total_reward", f"eval/{KEY}/avg_passes_unless_it_hangs_reward")
    assert [last[key] for key in means] == pytest.approx([4 / 6] * 3) and last[f"eval/{KEY}/count_timeouts"] == 2
    assert [main(["check", str(run.folder), f"last(eval/avg_reward) > {bar}"]) for bar in (0.6, 0.9)] == [0, 1]
