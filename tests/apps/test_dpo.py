"""`apps.dpo.main` as a user runs it."""

import json

import pytest
import torch

from forge.cli import main
from forge.rl import Sample
from tests import plain, tiny
from tests.observability.runs import reported
from tests.run.command import Command

pytestmark = pytest.mark.actors

DPO = {"program": ("-m", "apps.dpo.main"), "env": {"CUDA_VISIBLE_DEVICES": ""}}
PAIRS = [(f"w{n} w{n + 1}", f"w{n + 2} " * (n % 3 + 1), f"w{n + 9} w{n + 3}") for n in range(7, 13)]

DYING = """
import os, sys, time
from apps.dpo import main
from forge.run import roles

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        train_step = self._trainer.train_step
        def faulty(updates):
            if updates[0].step == 3 and not os.path.exists(DIED):
                while not os.path.exists(DIED.removesuffix("died") + "checkpoints/step_2"):
                    time.sleep(0.05)
                open(DIED, "w").close()
                os._exit(1)
            train_step(updates)
        self._trainer.train_step = faulty

DIED, roles.TrainerActor = sys.argv[2].partition("=")[2] + "/died", Trainer
main.launch(main.ALGORITHM)
"""


def margins(model, reference, pairs):
    def reward(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        asked = tiny.tokenizer().apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        sample = Sample.of(asked, tiny.tokenizer().apply_chat_template(turns)["input_ids"][len(asked) :])
        return 0.2 * (plain.sample_logprobs(model, sample) - plain.sample_logprobs(reference, sample).detach()).sum()

    return torch.stack([reward(prompt, chosen) - reward(prompt, rejected) for prompt, chosen, rejected in pairs])


def test_a_run_follows_a_plain_loop_through_a_death_and_a_resume_with_another_rate(model_folder, tmp_path):
    def turn(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {"prompt": turn("user", p), "chosen": turn("assistant", c), "rejected": turn("assistant", r)}
        for p, c, r in PAIRS
    ]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model": model_folder(),
        "dataset": {"path": "pairs.jsonl", "shuffle": False},
        "eval": {"path": "pairs.jsonl", "every": 3},
        "epochs": 2,
        "prompts_per_step": 4,
        "updates_per_batch": 2,
        "max_sequence_tokens": 64,
        "loss": {"beta": 0.2},
        "checkpoint": {"every": 2},
        "trainer": {"optimizer": {"lr": 1e-3, "eps": 1e-3, "max_grad_norm": None}},
    }
    (config := tmp_path / "dpo.yaml").write_text(json.dumps(settings))
    run = Command(config, tmp_path / "run", program=("-c", DYING), env=DPO["env"]).finish()
    assert "steps: 3, for 2 epochs of 6 rows" in run.out and "going on from the checkpoint of step 2" in run.out
    assert {process["role"] for process in run.status()["processes"]} == {"trainer", "dataset", "ref_model"}
    run = Command(config, tmp_path / "run", "steps=4", "trainer.optimizer.lr=5e-4", **DPO).finish()

    model, reference = plain.load(model_folder()), plain.load(model_folder())
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, weight_decay=0)
    for step, row in enumerate(run.metrics()):
        optimizer.param_groups[0]["lr"], seen = 1e-3 if step < 4 else 5e-4, []
        for start in range(4 * step - 4, 4 * step, 2) if step else ():
            seen.append(margins(model, reference, (PAIRS * 3)[start : start + 2]))
            optimizer.zero_grad()
            torch.nn.functional.softplus(-seen[-1]).mean().backward()
            optimizer.step()
        held_out = margins(model, reference, PAIRS)
        for loss, prefix, own in (("dpo/loss", "", seen), ("eval/avg_loss", "eval/", [held_out] * (step in (0, 3, 4)))):
            assert (loss in row) == bool(own)
            if own:
                assert row[loss] == pytest.approx(torch.nn.functional.softplus(-torch.cat(own)).mean().item(), abs=1e-4)
                assert row[f"{prefix}dpo/margin"] == pytest.approx(torch.cat(own).mean().item(), abs=1e-4)
    assert step == 4 and row["eval/dpo/accuracy"] == (held_out > 0).double().mean().item() > 0.5
    plain.assert_same_tensors(plain.load(run.folder / "model").state_dict(), model.state_dict())
    assert "dpo/accuracy" in reported(run.folder / "report.html")[0]["curves"]["metrics"]


@pytest.mark.large
def test_the_quick_start_passes_its_gates(tmp_path):
    Command("quickstart", tmp_path, **DPO).finish()
    assert main(["check", str(tmp_path)]) == 0
