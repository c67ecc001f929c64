import json
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from benchmarks import grpo_step
from benchmarks.kernel_times import REST, kind_of
from benchmarks.watching import watch
from benchmarks.workloads import WORKLOADS

TINY = replace(WORKLOADS["cpu"].with_sizes(num_hidden_layers=1, intermediate_size=32, vocab_size=64), prompt_tokens=4)
# It writes steps that have the tokens in its settings.
PEER = """
from benchmarks.peer import add_row, wait_for_turn
folder, steps, settings = wait_for_turn()
for step in range(steps):
    add_row(folder / settings["log"], {"step": 1.0 + step, "tokens": settings["tokens"]})
"""


def test_a_row_that_samples_other_work_fails_and_the_next_is_still_timed(tmp_path, monkeypatch, capfd):
    (tmp_path / "made_up.py").write_text(PEER)
    launch = grpo_step.launch
    monkeypatch.setattr(
        grpo_step, "launch", lambda line, *rest: launch([line[0], str(tmp_path / "made_up.py"), line[-1]], *rest)
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(grpo_step.__file__).parents[1]))
    tokens = 2 * 8 * 32
    lazy = json.dumps({"log": "trl-async.jsonl", "tokens": tokens - 1})
    fair = json.dumps({"log": "trl.jsonl", "tokens": tokens})
    _, arguments = grpo_step.parse(["--workload=cpu", "--trl-async", lazy, "--trl", fair])

    assert not grpo_step.compare({"tiny": replace(TINY, rows=("trl-async", "trl"), steps=2)}, arguments)

    failed, timed = (json.loads(line) for line in capfd.readouterr().out.splitlines() if line.startswith("{"))
    assert "511 tokens" in failed["error"]
    assert (timed["row"], timed["step"], timed["each_step"]) == ("trl", 2.5, [1, 2, 3])


def test_steps_with_the_right_tokens_in_other_episodes_are_refused():
    work = WORKLOADS["gpu-lora"]
    grpo_step.check_work(work, {"tokens": 63_000, "episodes": 131})
    with pytest.raises(SystemExit, match="256 episodes"):
        grpo_step.check_work(work, {"tokens": 65_536, "episodes": 256})


def test_a_stopped_row_leaves_no_process_behind(tmp_path):
    log = tmp_path / "steps.jsonl"
    program = f"""
import subprocess, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(child.pid, file=open({str(log)!r}, "w"), flush=True)
time.sleep(600)
"""
    watch([sys.executable, "-c", program], False, log, first_line=1, last_line=1)
    pid = int(log.read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<", "Attention"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "Matrix products"),
        ("_differentiate", "Sampling and log-probs"),
        ("triton_poi_fused_mul_silu_0", REST),
    ],
)
def test_a_kernel_is_of_the_kind_that_its_name_shows(kernel, kind):
    assert kind_of(kernel) == kind
