"""`apps.distill.main` as a user runs it."""

import json
import shutil
import signal
from pathlib import Path
from statistics import fmean

import pytest

from forge.cli import main
from forge.config.model import ModelSpec
from forge.data.tokenizer import require_same_vocabulary
from forge.errors import InputError
from tests import plain
from tests.run.command import Command, tiny_config

DISTILL = {"program": ("-m", "apps.distill.main"), "env": {"CUDA_VISIBLE_DEVICES": ""}}


@pytest.mark.actors
def test_a_lora_student_nears_its_teacher_with_no_reward_through_a_death_and_a_resume(model_folder, tmp_path):
    config, teacher = tiny_config(tmp_path, model_folder()), model_folder("qwen3")
    settings = (f"teacher={teacher}", "rewards=[]", "eval.path=null", "loss.beta=0", "trainer.lora.rank=8")
    settings += ("max_res_tokens=4", "group_size=8", "checkpoint.every=0")
    with Command(config, tmp_path / "run", *settings, "steps=9999", **DISTILL) as run:
        run.wait_for_step(20)
        run.outlive(signal.SIGKILL, "teacher")
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    roles = {process["role"] for process in run.status()["processes"]}
    assert roles == {"trainer", "policy", "teacher", "dataset", "replay_buffer"} and "warning" not in run.out
    steps = run.status()["step"] + 2
    run = Command(config, tmp_path / "run", *settings, f"steps={steps}", **DISTILL).finish()

    kl, model = [row["distill/kl"] for row in run.metrics()[1:]], plain.load(teacher)
    first = [line for line in run.episodes() if line["step"] == 1]
    theirs = [
        value for line in first for value in plain.logprobs(model, line["prompt_ids"], line["token_ids"]).tolist()
    ]
    assert kl[0] == pytest.approx(
        fmean(value for line in first for value in line["logprobs"]) - fmean(theirs), abs=1e-4
    )
    assert len(kl) == steps and fmean(kl[-5:]) < 0.75 * fmean(kl[:5]) and f"teacher kl {kl[-1]:.4f}" in run.out
    assert (run.folder / "model/adapter_model.safetensors").exists()


@pytest.mark.large
@pytest.mark.actors
def test_a_rollouts_reward_is_not_dropped_for_lack_of_rewards(model_folder, tmp_path):
    (tmp_path / "paid.py").write_text(
        "from forge.rl import Episode\n"
        "async def roll(row, sampler): return [Episode.of(await sampler(row.prompt), reward=1)]"
    )
    settings = (f"teacher={model_folder()}", "rewards=[]", "eval.path=null", f"rollout={tmp_path}/paid.py:roll")
    run = Command(tiny_config(tmp_path, model_folder()), tmp_path / "run", *settings, **DISTILL).finish(2)
    assert "which no reward reads" in run.err


def test_a_teacher_with_another_tokenizer_is_refused(model_folder, tmp_path):
    require_same_vocabulary(ModelSpec(model_folder("qwen3"), model_folder()), "teacher")
    other = Path(shutil.copytree(model_folder(), tmp_path / "other"), "tokenizer.json")
    stored = json.loads(other.read_text())
    stored["model"]["vocab"] |= {"w7": 8, "w8": 7}
    other.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"teacher has another tokenizer.* 2 differ, the first being 'w7'"):
        require_same_vocabulary(ModelSpec(str(other.parent), model_folder()), "teacher")


@pytest.mark.large
@pytest.mark.actors
def test_the_quick_start_passes_its_gates(tmp_path):
    Command("quickstart", tmp_path, program=DISTILL["program"]).finish()
    assert main(["check", str(tmp_path)]) == 0
