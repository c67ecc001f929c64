"""The README's first command, on the real model, from the checkout and from an installed package."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from forge.data.sources import task_records
from tests.run.command import Command

pytestmark = pytest.mark.actors

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("recipe", ["quickstart", pytest.param("quickstart_lora", marks=pytest.mark.large)])
def test_the_quick_start_learns_and_plain_transformers_gets_the_same_accuracy(tmp_path, recipe):
    run = Command(recipe, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).finish()
    before, *_, after = (row["eval/avg_reward"] for row in run.metrics() if "eval/avg_reward" in row)
    assert after >= before + 0.3
    assert f"Held-out accuracy: {before:.3f} before, {after:.3f} after" in run.out and run.out.count("after: ") == 2

    if recipe == "quickstart_lora":
        # An adapter records no dtype for its base, whose own is bfloat16.
        model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model", padding_side="left")
    rows = task_records("task:last_word", "test")[:64]
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        outputs = model.generate(**inputs, max_new_tokens=10, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert answers == [episode["response"] for episode in run.episodes("eval")[-64:]]
    named = [set(re.findall(r"\w+", text.lower())) & set(row["words"]) for text, row in zip(answers, rows, strict=True)]
    assert sum(words == {row["target"]} for words, row in zip(named, rows, strict=True)) / 64 == after


def environment_without_forge_or_torchstore(folder):
    """A new environment that borrows this one's other packages, which saves downloading them again."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("forge|torchstore|pygtrie", entry.name):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.large)])
def test_the_installed_package_trains_outside_the_checkout(tmp_path, source):
    checkout = tmp_path / "checkout"
    for name in ("src", "apps"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, checkout], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *arguments.split()], cwd=checkout, check=True)
        package = f"git+{checkout.as_uri()}"
    python = environment_without_forge_or_torchstore(tmp_path / "venv")
    subprocess.run([python, "-m", "pip", "install", "--no-deps", package], check=True)
    shutil.rmtree(checkout)

    def train(*overrides):
        return Command("quickstart", tmp_path / "run", *overrides, python=python, cwd=tmp_path)

    assert "pip install --no-deps torchstore" in train("weight_sync.transport=torchstore").finish(2).err
    run = train("steps=1", "prompts_per_step=2", "eval.path=null", "loss.beta=0").finish()
    assert run.metrics()[1]["rl_trainer/grad_norm"] > 0 and (tmp_path / "run/model/model.safetensors").exists()
    doctor = subprocess.check_output([python.with_name("forge"), "doctor"], text=True, cwd=tmp_path)
    assert re.search(r"torchstore +not installed", doctor)
