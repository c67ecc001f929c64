"""Writes trl.json: what TRL's own loss code gives on `example`. Needs `pip install trl`.

python -m tests.rl.record_trl
"""

import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
import trl
from accelerate import Accelerator
from torch.nn.utils.rnn import pad_sequence

from tests.rl import example

LOSSES = {
    "grpo": {"loss_type": "grpo", "epsilon_low": 0.2, "epsilon_high": 0.2},
    "dapo": {"loss_type": "dapo", "epsilon_low": 0.2, "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon_low": 0.2, "epsilon_high": 0.2},
    "gspo": {"loss_type": "grpo", "epsilon_low": 3e-4, "epsilon_high": 4e-4, "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo", "epsilon_low": 0.2, "epsilon_high": 5.0},
}
OPTIONS = {
    "": {},
    "loss.beta=0.1 loss.entropy_bonus=0.05": {"beta": 0.1, "entropy_coef": 0.05},
    "loss.beta=0.1 loss.entropy_bonus=0.05 loss.mask_truncated=true": {"beta": 0.1, "entropy_coef": 0.05, "mask": True},
    "loss.beta=0.1 loss.max_importance_weight=1.4": {"beta": 0.1, "use_vllm": True},
    "loss.beta=0.1 loss.off_policy_mask_threshold=0.1": {"beta": 0.1, "off_policy_mask_threshold": 0.1},
}


def padded(rows):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def trl_loss(mask=False, **settings):
    sampled = padded([[1] * len(row) for row in example.RATIOS])
    trained = sampled * ~torch.tensor(example.TRUNCATED)[:, None] if mask else sampled
    logprobs = padded(example.LOGPROBS).requires_grad_()
    trainer = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, padded(example.ENTROPY), None),
        _metrics=defaultdict(lambda: defaultdict(list)),
        _entropy_bonus_enabled="entropy_coef" in settings,
        accelerator=Accelerator(cpu=True),
        args=SimpleNamespace(delta=None, use_bias_correction_kl=False, steps_per_generation=1),
        model=SimpleNamespace(training=True),
        aux_loss_enabled=False,
        beta=0.0,
        current_gradient_accumulation_steps=1,
        get_off_policy_mask=trl.GRPOTrainer.get_off_policy_mask,
        importance_sampling_level="token",
        max_completion_length=example.MAX_LENGTH,
        off_policy_mask_threshold=None,
        top_entropy_quantile=1.0,
        use_adaptive_entropy=False,
        use_vllm=False,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=1.4,
    )
    vars(trainer).update(settings)
    inputs = {
        **dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids"), sampled),
        "completion_mask": trained,
        "num_items_in_batch": trained.sum(),
        "advantages": torch.tensor(example.ADVANTAGES),
        "ref_per_token_logps": padded(example.REFERENCE),
        "sampling_per_token_logps" if trainer.use_vllm else "old_per_token_logps": padded(example.SAMPLER),
    }
    loss = trl.GRPOTrainer._compute_loss(trainer, None, inputs)
    loss.backward()
    return [round(value, 7) for value in (loss.item(), *logprobs.grad[sampled.bool()].tolist())]


if __name__ == "__main__":
    cases = {
        f"loss.type={name} {overrides}".strip(): trl_loss(**loss, **options)
        for name, loss in LOSSES.items()
        for overrides, options in OPTIONS.items()
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(values)}" for key, values in cases.items())
    text = f'{{"trl": "{trl.__version__}", "loss_then_gradients": {{\n{lines}\n}}}}\n'
    Path(__file__).with_name("trl.json").write_text(text)
