"""The examples of docs/extending.md, run as they stand there, against plain transformers."""

import json
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

from forge.cli import main
from forge.rl import Sample
from tests import plain, tiny
from tests.run.command import Command, tiny_config

pytestmark = pytest.mark.actors

BLOCKS = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.S)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def example(name, folder):
    (folder / name).write_text(next(block for block in BLOCKS if block.startswith(f"# {name}")))
    return str(folder / name)


def sample_of(line):
    prompt, mask = line["prompt_ids"], line.get("loss_mask", [1] * len(line["token_ids"]))
    logprobs = [value for value in line["logprobs"] if value is not None]
    return Sample(prompt + line["token_ids"], [0] * len(prompt) + mask, {"logprobs": logprobs})


def test_a_role_weighs_the_tokens_of_a_rollout_that_branches(model_folder, tmp_path):
    config, program = tiny_config(tmp_path, model_folder()), example("weighted.py", tmp_path)
    settings = (f"rollout={example('revise.py', tmp_path)}:draft_and_revise", "max_policy_age=0", "loss.beta=0")
    run = Command(config, tmp_path / "run", *settings, "steps=2", "copied_weight=0.25", program=[program], env=NO_GPU)
    lines, rows = run.finish().episodes(), run.metrics()
    assert "critic" in {process["role"] for process in run.status()["processes"]}
    assert len(lines) == 3 * 2 * 3 * 4 and len(run.episodes("eval")) == 3 * 2 * 5 and "eval/avg_reward" in rows[2]
    assert max(row["rl_trainer/gen_kl_error"] for row in rows[1:]) < 1e-6

    model, tokenizer, loss, targets = plain.load(model_folder()), tiny.tokenizer(), 0, 0
    for _, own in groupby(lines[:36], lambda line: (line["group"], line["episode"])):
        first, branch, final = own = list(own)
        draft = first["prompt_ids"] + first["token_ids"][: first["loss_mask"].index(0)]
        assert branch["prompt_ids"][: len(draft)] == draft and first["prompt_ids"] != final["prompt_ids"]
        assert final["response"] == tokenizer.decode([one for one in final["token_ids"] if one > tiny.END or not one])
        for line in own:
            logprobs = plain.sample_logprobs(model, sample := sample_of(line))
            assert logprobs.tolist() == pytest.approx(sample.values["logprobs"].tolist(), abs=1e-4)
            weights = torch.tensor(np.where(np.isin(sample.target_ids, first["prompt_ids"]), 0.25, 1))
            loss, targets = loss - (weights * logprobs).sum() * line["advantage"], targets + sample.targets
    (loss / targets).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()
    assert rows[1]["rl_trainer/grad_norm"] == pytest.approx(norm, rel=1e-3) and norm > 0
    assert rows[1]["policy/generate/sum_tokens_generated"] == targets
    assert main(["plan", f"--algorithm={program}", f"--config={config}", "copied_weight=0.25"]) == 0


def test_a_loop_that_would_ignore_dynamic_sampling_is_stopped(model_folder, tmp_path):
    config, program = tiny_config(tmp_path, model_folder()), example("weighted.py", tmp_path)
    settings = ("dynamic_sampling.enabled=true", "max_policy_age=0", "loss.beta=0", "eval.path=null")
    run = Command(config, tmp_path / "run", *settings, program=[program], env=NO_GPU).finish(2)
    assert "needs a loop that calls run.replacement" in run.err


def test_an_objective_of_ones_own_trains_on_another_algorithms_loop(model_folder, tmp_path):
    pair = {"prompt": "w7 w8", "chosen": " w9 w10", "rejected": " w11"}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    settings = {"model": model_folder(), "dataset": {"path": "pairs.jsonl"}, "steps": 2, "prompts_per_step": 1}
    settings |= {"max_sequence_tokens": 64, "trainer": {"lora": {"rank": 4}, "optimizer": {"lr": 1e-3}}}
    (tmp_path / "pairs.yaml").write_text(json.dumps(settings))
    run = Command(tmp_path / "pairs.yaml", tmp_path / "run", program=[example("ipo.py", tmp_path)], env=NO_GPU).finish()
    _, first, second = run.metrics()
    assert (
        (first["ipo/loss"], first["ipo/margin"]) == (25, 0) and second["ipo/margin"] > 0 and "loss 25.0000" in run.out
    )
    assert second["ipo/loss"] == pytest.approx((second["ipo/margin"] - 5) ** 2)


def test_actors_and_services_work_without_a_run():
    program = next(block for block in BLOCKS if "class Judge" in block)
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split("\n")[:4] == ["2", "[1, 1]", "[1, 1]", "6.0"]
