"""Writes trl_dpo.json: what TRL's DPOTrainer gives on one batch in each of its layouts. Needs `pip install trl`.

python -m tests.training.record_trl_dpo
"""

import json
import tempfile

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from tests import tiny
from tests.training import pairs

BETA = 0.1
# The turns of a prompt, of the chosen answer and of the rejected one. Two pairs have answers that start alike.
PAIRS = [
    (["w7 w8 w9"], ["w10 w11 w12 w13 w14 w15 w16"], ["w17"]),
    (["w18"], ["w19"], ["w20 w21 w22 w23 w24 w25 w26 w27 w28 w29 w30"]),
    (["w31 w32", "w33 w34 w35", "w36 w37 w38 w39"], ["w40 w41 w42"], ["w40 w41 w53 w44"]),
    (["w45 w46 w47 w48 w49 w50 w51 w52 w53 w54 w55 w56"], ["w57 w58"], ["w57 w58 w59 w60"]),
    (["w61 w62"], ["w63 w7", "w9", "w11 w13"], ["w25 w17 w19"]),
]


def text(prompt, chosen, rejected):
    return {"prompt": " ".join(prompt), "chosen": " ".join(["", *chosen]), "rejected": " ".join(["", *rejected])}


def messages(prompt, chosen, rejected):
    def turns(contents, first):
        return [{"role": ("user", "assistant")[i % 2], "content": one} for i, one in enumerate(contents, first)]

    return {"prompt": turns(prompt, 0), "chosen": turns(chosen, 1), "rejected": turns(rejected, 1)}


def implicit(row):
    return {name: row["prompt"] + row[name] for name in ("chosen", "rejected")}


LAYOUTS = {
    "standard": [text(*pair) for pair in PAIRS],
    "standard_implicit": [implicit(text(*pair)) for pair in PAIRS],
    "conversational": [messages(*pair) for pair in PAIRS],
    "conversational_implicit": [implicit(messages(*pair)) for pair in PAIRS],
}


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.fingerprint = pairs.fingerprint({name: weight.grad for name, weight in model.named_parameters()})


def trl_step(rows, folder):
    policy, reference = map(AutoModelForCausalLM.from_pretrained, pairs.save_models(folder))
    config = trl.DPOConfig(
        folder,
        beta=BETA,
        max_length=None,
        max_steps=1,
        per_device_train_batch_size=len(rows),
        max_grad_norm=0.0,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    gradients = Gradients()
    trainer = trl.DPOTrainer(
        policy,
        reference,
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        callbacks=[gradients],
    )
    ids = [{name: row[f"{name}_ids"] for name in ("prompt", "chosen", "rejected")} for row in trainer.train_dataset]
    loss = trainer.train().training_loss
    metrics = {name: trainer.state.log_history[0][name] for name in ("rewards/accuracies", "rewards/margins")}
    rounded = {name: [float(f"{value:.7g}") for value in own] for name, own in gradients.fingerprint.items()}
    return {"rows": rows, "ids": ids, "loss": loss, **metrics, "gradients": rounded}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: trl_step(rows, folder) for name, rows in LAYOUTS.items()}
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    pairs.RECORD.write_text(f'{{"trl": "{trl.__version__}", "beta": {BETA}, "layouts": {{\n{lines}\n}}}}\n')
