"""A run reads one version of its model's config, tokenizer and chat template."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forge.config import snapshot
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError
from forge.generation.engine import stop_token_ids
from forge.models.loading import load_model
from forge.rl import PolicyObjective
from forge.run.inputs import take_snapshot
from forge.training.trainer import Trainer
from forge.training.world import World
from tests import plain, tiny

ALONE = World(0, 1, torch.device("cpu"))


@pytest.fixture
def begin(model_folder, tmp_path, monkeypatch):
    """Puts this process in a run whose project holds the starting model."""
    start = shutil.copytree(model_folder(), tmp_path / "project/start")
    monkeypatch.chdir(start.parent)

    def begin(*overrides):
        config, spec = tiny.config("model=start", *overrides), tiny.spec(str(start))
        monkeypatch.setattr(snapshot, "_current", take_snapshot(config, (), spec))
        return config, spec

    return begin


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("chat_template.jinja", lambda spec: load_tokenizer(spec.tokenizer_folder)),
        ("tokenizer.json", lambda spec: load_tokenizer(spec.tokenizer_folder)),
        ("added_tokens.json", lambda spec: load_tokenizer(spec.tokenizer_folder)),
        ("config.json", lambda spec: load_model(spec, torch.float32)),
        ("generation_config.json", lambda spec: stop_token_ids(spec.folder, None)),
    ],
)
def test_a_role_that_would_read_another_version_stops_the_run(begin, name, read):
    _, spec = begin()
    (file := Path("start", name)).write_text(file.read_text() + "\n" if file.exists() else "{}")
    with pytest.raises(InputError, match=f"start/{name} has changed during the run"):
        read(spec)


def test_files_that_the_run_does_not_use_may_change(begin):
    Path("own.jinja").write_text("own")
    _, spec = begin("chat_template=own.jinja")
    for name in ("chat_template.jinja", "README.md", "results.json"):
        Path("start", name).write_text("other")
    Path("start/config.json").touch()
    assert load_tokenizer(spec.tokenizer_folder, "own.jinja").chat_template == "own"


@pytest.mark.parametrize("rank", [0, 2])
def test_a_trainer_starts_and_exports_in_a_renamed_project(begin, rank):
    config, spec = begin(f"trainer.lora.rank={rank}")
    Path("../project").rename("../renamed")
    Trainer(config, spec, ALONE, PolicyObjective(config)).export(Path("tuned").absolute())
    assert AutoTokenizer.from_pretrained("tuned").chat_template == tiny.TEMPLATE
    tuned = AutoModelForCausalLM.from_pretrained("tuned", dtype=torch.float32)  # It reads an adapter too.
    assert torch.equal(tuned.lm_head.weight, plain.load("start").lm_head.weight)


def test_a_model_that_is_gone_is_named_as_the_cause(begin):
    config, spec = begin()
    trainer = Trainer(config, spec, ALONE, PolicyObjective(config))
    Path("start").rename("elsewhere")
    with pytest.raises(InputError, match="project/start has been moved or deleted during the run"):
        trainer.export(Path("tuned").absolute())
