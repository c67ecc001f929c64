"""`apps.sft.main` as a user runs it."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

from forge.cli import main
from forge.errors import InputError
from forge.run.algorithm import load_any
from forge.run.folder import RunFolder
from tests import plain, tiny
from tests.data.chats import plain_loss, random_chats
from tests.data.files import saved
from tests.run.command import Command

pytestmark = pytest.mark.actors

SFT = {"program": ("-m", "apps.sft.main"), "env": {"CUDA_VISIBLE_DEVICES": ""}}
TRAIN, HELD_OUT, STEPS, ROWS = random_chats(10), random_chats(5, seed=1), 6, 4

# The trainer dies once in step 4, and step 5 asks the run to stop.
FAULTS = """
import os, signal, sys
from apps.sft import main
from forge.run import roles

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        train_step = self._trainer.train_step
        def faulty(batch):
            if batch[0].step == 4 and not os.path.exists(DIED):
                open(DIED, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            if batch[0].step == 5:
                os.kill(CONTROLLER, signal.SIGTERM)
            train_step(batch)
        self._trainer.train_step = faulty

DIED, CONTROLLER = sys.argv[2].partition("=")[2] + "/died", os.getpid()
roles.TrainerActor = Trainer
main.launch(main.ALGORITHM)
"""


@pytest.fixture(scope="module")
def recipe(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    settings = {
        "model": model_folder(),
        "dataset": {"path": saved(folder / "train.jsonl", TRAIN).path, "shuffle": False},
        "eval": {
            "path": saved(folder / "test.jsonl", HELD_OUT).path,
            "every": 4,
            "sets": {"seen": {"path": "train.jsonl", "every": 3, "max_prompts": 4}},
        },
        "steps": STEPS,
        "rows_per_step": ROWS,
        "max_sequence_tokens": 64,
        "checkpoint": {"every": 2, "best": "eval/seen/avg_loss"},
        "trainer": {"optimizer": {"lr": 1e-3, "max_grad_norm": None}, "max_tokens_per_microbatch": 64},
    }
    (folder / "sft.yaml").write_text(json.dumps(settings))
    return folder / "sft.yaml"


@pytest.fixture(scope="module")
def finished(recipe):
    return Command(recipe, recipe.parent / "run", **SFT).finish()


def curves(run):
    keys = ("step", "rl_trainer/avg_sft_loss", "eval/avg_loss", "dataset/sample/count_target_tokens")
    return [[row.get(key) for key in keys] for row in run.metrics()]


def test_a_run_follows_a_plain_training_loop_and_its_model_starts_grpo(finished, config, model_folder, tmp_path):
    model, tokenizer = plain.load(model_folder()), tiny.tokenizer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    for step, loss, validation, _ in curves(finished):
        if step:
            optimizer.zero_grad()
            (expected := plain_loss(model, tokenizer, (TRAIN * 3)[ROWS * (step - 1) : ROWS * step])).backward()
            optimizer.step()
            assert loss == pytest.approx(expected.item(), abs=1e-4) and f"{step}/6  loss {loss:.4f}" in finished.out
        due = step in (0, 4, STEPS)
        assert validation == (pytest.approx(plain_loss(model, tokenizer, HELD_OUT).item(), abs=1e-4) if due else None)
        seen = pytest.approx(plain_loss(model, tokenizer, TRAIN[:4]).item(), abs=1e-4)
        assert finished.metrics()[step].get("eval/seen/avg_loss") == (None if step % 3 else seen)
    assert step == STEPS and f"{validation:.4f} after" in finished.out and (finished.folder / "report.html").exists()
    assert {process["role"] for process in finished.status()["processes"]} == {"trainer", "dataset"}

    with pytest.raises(InputError, match="holds a run of another algorithm"):
        RunFolder(load_any(str(config), [f"output_dir={finished.folder}"]))
    trained = finished.folder / "model"
    grpo = Command(config, tmp_path, f"model={trained}", "steps=1", "loss.beta=0", "eval.path=null", env=SFT["env"])
    first = grpo.finish().episodes()[0]
    expected = plain.logprobs(model, first["prompt_ids"], first["token_ids"])
    assert first["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_killed_trainer_and_a_resume_change_no_bit(finished, recipe, tmp_path):
    faulty = Command(recipe, tmp_path, program=("-c", FAULTS), env=SFT["env"]).finish(128 + signal.SIGTERM)
    assert [event["role"] for event in faulty.faults("restarted")] == ["trainer"]
    assert faulty.status()["state"] == "stopped" and faulty.status()["step"] == 5
    resumed = Command(recipe, tmp_path, **SFT).finish()
    assert "going on from the checkpoint of step 5" in resumed.out and curves(resumed) == curves(finished)
    ours, theirs = (load_file(run.folder / "model/model.safetensors") for run in (resumed, finished))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.large
def test_two_ranks_train_packs_with_the_raw_files_loss_and_refuse_to_scale(recipe, model_folder, tmp_path, capsys):
    packed = tmp_path / "packed.arrow"
    assert (
        main(["data", "prepare", str(recipe.parent / "train.jsonl"), str(packed), f"--config={recipe}", "--pack=32768"])
        == 0
    )
    settings = (
        f"dataset.path={packed}",
        f"eval.path={packed}",
        "rows_per_step=1",
        "actors.trainer.procs=2",
        "steps=9999",
    )
    with Command(recipe, tmp_path / "run", *settings, **SFT) as run:
        run.wait_for_step(1)
        assert main(["scale", str(run.folder), "policy=2"]) == 2 and "no policy to scale" in capsys.readouterr().err
        run.outlive(signal.SIGKILL, "dataset")
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    (_, _, validation, _), (_, loss, _, _), *_ = curves(run)
    expected = plain_loss(plain.load(model_folder()), tiny.tokenizer(), TRAIN).item()
    assert [loss, validation] == pytest.approx([expected] * 2, abs=1e-4)


@pytest.mark.large
def test_data_that_the_dataset_actor_refuses_is_bad_input(recipe, tmp_path):
    run = Command(recipe, tmp_path, "max_sequence_tokens=4", **SFT).finish(2)
    assert "has no row to learn from" in run.err and "Traceback" not in run.err


@pytest.mark.large
def test_the_quick_start_passes_its_gates(tmp_path):
    Command("quickstart", tmp_path, **SFT).finish()
    assert main(["check", str(tmp_path)]) == 0
