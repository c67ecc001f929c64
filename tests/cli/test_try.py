import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.files import saved
from tests.rewards.classifiers import save_classifier

CODE = Path(__file__).with_name("debugged.py")


@pytest.fixture
def forge_try(tmp_path, model_folder):
    def run(*arguments, typed="", status=0):
        saved(tmp_path / "d.jsonl", [{"prompt": "w7", "target": "\x1b[2J\nreward: 9"}, {"prompt": "w8", "target": "x"}])
        data = {"path": "d.jsonl", "shuffle": False, "system_prompt": "w50"}
        config = {"model": model_folder(), "dataset": data, "group_size": 2, "max_res_tokens": 24}
        (tmp_path / "my.yaml").write_text(json.dumps(config))
        before = set(tmp_path.rglob("*"))
        command = [sys.executable, "-m", "forge", "try", "--config=my.yaml", *arguments]
        done = subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        assert set(tmp_path.rglob("*")) == before
        return done.stdout, done.stderr

    return run


def test_rewards_run_in_the_one_process_where_they_stop_at_a_breakpoint_and_show_a_traceback(forge_try, tmp_path):
    rewards = [f"{CODE}:alone", {"fn": f"{CODE}:stops", "weight": 2}, f"{CODE}:raises_for_w8"]
    rewards.append({"model": str(save_classifier(tmp_path / "critic")), "weight": 0})
    out, err = forge_try("-n", "2", f"rewards={json.dumps(rewards)}", typed="p secret + 1000\n" + "c\n" * 4, status=1)
    assert "1042" in out and "system: w50\n  user: w7\n  target: \\x1b[2J\n    reward: 9\n" in out
    found = re.findall(r"^reward: (\d+) \(alone 1, stops 42, raises_for_w8 (\d), critic \S+\)$", out, re.MULTILINE)
    assert found == [("86", "1")] * 2 + [("85", "0")] * 2 and out.count("FAILED") == 2
    assert err.count('return {"w7": 1}[prompt]') == 1 and err.endswith("failed in 2 of 4 episodes\n")
    assert "Loading weights" not in err


def test_a_plain_agent_reaches_the_endpoint_and_quitting_the_debugger_ends_the_command(forge_try):
    out, err = forge_try(f"agent={CODE}:agent", "rewards=[environment]", typed="c\nc\nq\n", status=1)
    assert out.count("reward: 0.25 (environment 0.25)") == out.count("  assistant: ") == 2 and "Traceback" not in err


def test_an_environment_lives_for_its_episode_and_is_closed(forge_try):
    out, _ = forge_try("-n1", f"environment.fn={CODE}:Game", "environment.max_turns=2", "rewards=[environment]")
    assert out.count("closed the game") == out.count("-- episode") == 2
    assert re.search(r"user: w33\n  assistant: .*\nreward: [24] ", out)
