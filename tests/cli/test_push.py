"""`forge export --push`, through the real client of the hub, to a stand-in for it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from huggingface_hub import ModelCard

from forge.rl.types import Batch
from forge.training import checkpoint
from forge.training import checkpoint_format as disk
from forge.training.world import World
from tests import tiny
from tests.cli.hub import TOKEN, Hub, Repo
from tests.trainers import Trainer

ALONE = World(0, 1, torch.device("cpu"))

# The client reads HF_ENDPOINT as it is imported, so the commands share one new process.
COMMANDS = """
import contextlib, io, json, sys
from forge.cli import main

results = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        results[command] = main(["export", *command.split()]), said.getvalue()
print(json.dumps(results))
"""
REPLACED = {"model.safetensors", "model-00001-of-00002.safetensors", "config.json"}
OTHERS = {"LICENSE", "adapter_notes.md", "adapter_v1/adapter_model.safetensors", "models/sft/model.safetensors"}
PUSHES = {
    "whole": "local --merge --push whole --output kept",
    "adapter": "hub --push me/used --public",
    "local adapter": "local --push me/local",
    "public": "hub --push me/public",
    "forbidden": "hub --push other/name",
    "bad name": "hub --push a/b/c",
}


def save_run(run, name, folder):
    """A LoRA run of one step, whose `model` is `name` and was read from `folder`."""
    secrets = ("provisioner.env.KEY=s3cret", "dataset.system_prompt=s3cret", f"dataset.path={run}/s3cret.jsonl")
    config = tiny.config(f"model={name}", "trainer.lora.rank=4", *secrets)
    trainer = Trainer(config, tiny.spec(folder), ALONE)
    trainer.train_step(Batch(1, tiny.groups()))
    (path := run / "checkpoints/step_1").mkdir(parents=True)
    files = checkpoint.Writer(ALONE).write(checkpoint.Save(trainer.state(), copy=False), path)
    inputs = {"model": folder, "tokenizer": folder, "chat_template": None}
    disk.seal(path, disk.State(1, 1, 0, asdict(config), inputs), [], files)
    row = {"step": 1, "eval/hard/pass@8": 0.75, "eval/hard/pass@8_stderr": 0.125, "eval/s3cret": 1}
    (run / "metrics.jsonl").write_text(json.dumps(row) + "\n")


@pytest.fixture(scope="module")
def pushed(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("push")
    save_run(root / "hub", "org/base", str(shutil.copytree(model_folder(), root / "models--org--base/snapshots/0")))
    save_run(root / "local", "s3cret/base", str(shutil.copytree(model_folder(), root / "s3cret/base")))
    with Hub() as hub:
        hub.repos["me/public"] = Repo(False)
        hub.repos["me/used"] = Repo(False, dict.fromkeys(REPLACED | OTHERS, b"old"))
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(root / "home"), "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", COMMANDS, *PUSHES.values()]
        results = json.loads(subprocess.check_output(command, cwd=root, env=os.environ | settings))
    return root, hub.repos, {name: results[command] for name, command in PUSHES.items()}


def test_a_push_uploads_the_export_to_a_private_repository_with_a_card(pushed):
    root, repos, results = pushed
    assert results["whole"][0] == 0 and results["whole"][1].endswith("/me/whole\n") and repos["me/whole"].private
    files = repos["me/whole"].files
    assert (
        files == {path.name: path.read_bytes() for path in (root / "kept").iterdir()} and "model.safetensors" in files
    )
    card = ModelCard(files["README.md"].decode())
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert "| `eval/hard/pass@8` | 0.7500 | 0.1250 |" in card.text and "| `trainer.lora.rank` | 4 |" in card.text


def test_an_adapter_names_its_base_and_replaces_only_earlier_weights(pushed):
    root, repos, results = pushed
    files = repos["me/used"].files
    assert results["adapter"][0] == 0 and ModelCard(files["README.md"].decode()).data.base_model == "org/base"
    assert {"adapter_model.safetensors", *OTHERS} <= files.keys() and not REPLACED & files.keys()
    assert sorted(os.listdir(root / "hub")) == ["checkpoints", "metrics.jsonl"]


def test_nothing_that_is_uploaded_holds_a_secret_or_a_local_path(pushed):
    root, repos, _ = pushed
    uploaded = b"".join(content for repo in repos.values() for content in repo.files.values())
    assert [text for text in ("s3cret", str(root.parent), TOKEN, "Forge") if text.encode() in uploaded] == ["Forge"]


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("local adapter", 2, "push with --merge"),
        ("public", 2, "me/public exists and is public; add --public"),
        ("forbidden", 1, "hf auth login"),
        ("bad name", 2, "is not the name of a repository"),
    ],
)
def test_a_push_that_is_refused_says_why_and_uploads_nothing(pushed, name, status, message):
    _, repos, results = pushed
    assert results[name][0] == status and message in results[name][1] and TOKEN not in results[name][1]
    assert repos.keys() == {"me/public", "me/used", "me/whole"} and not repos["me/public"].files
