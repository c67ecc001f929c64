"""The peer of `gsm8k`: TRL's GRPOTrainer on the experiment that a Forge run's config.yaml states, for some seconds."""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.trl_step import COMMON, ON_A_GPU
from forge.config.loading import load_config
from forge.config.schema import Config
from forge.data.rows import read_rows
from forge.rewards import math_reward

_MICROBATCH = 32


def settings(config: Config, folder: Path) -> Any:
    optimizer, loss, episodes = (
        config.trainer.optimizer,
        config.loss.resolved(),
        config.prompts_per_step * config.group_size,
    )
    on_gpu = ON_A_GPU | {
        "vllm_max_model_length": config.max_req_tokens + config.max_res_tokens,
        "vllm_gpu_memory_utilization": 0.35,
    }
    return GRPOConfig(
        output_dir=str(folder / "trl"),
        seed=config.seed,
        max_steps=config.steps,
        num_generations=config.group_size,
        per_device_train_batch_size=min(_MICROBATCH, episodes),
        gradient_accumulation_steps=max(1, episodes // _MICROBATCH),
        max_completion_length=config.max_res_tokens,
        temperature=config.policy.sampling_params.temperature,
        loss_type=loss.type,
        beta=loss.beta,
        epsilon=loss.clip_low,
        epsilon_high=loss.clip_high,
        scale_rewards=loss.advantage_scale,
        learning_rate=optimizer.lr,
        adam_beta1=optimizer.betas[0],
        adam_beta2=optimizer.betas[1],
        max_grad_norm=optimizer.max_grad_norm or 0,
        warmup_steps=optimizer.warmup_steps,
        lr_scheduler_type="constant_with_warmup" if optimizer.decay == "constant" else optimizer.decay,
        **COMMON | (on_gpu if torch.cuda.is_available() else {"use_cpu": True, "bf16": False}),
    )


def main(config_file: str, where: str, seconds: str) -> None:
    config, folder, rewards = load_config(config_file), Path(where), []
    deadline = psutil.Process().create_time() + float(seconds)
    system = [{"role": "system", "content": config.dataset.system_prompt}] if config.dataset.system_prompt else []
    rows = [
        {"prompt": [*system, {"role": "user", "content": row.prompt}], "target": row.target}
        for row in read_rows(config.dataset)
    ]

    def math(completions: list[Any], completion_ids: list[list[int]], target: list[str], **_: Any) -> list[float]:
        rewards[:] = (
            math_reward("", messages[0]["content"], gold, truncated=ids[-1] != trainer.processing_class.eos_token_id)
            for messages, ids, gold in zip(completions, completion_ids, target, strict=True)
        )
        return list(rewards)

    class Recorder(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            with (folder / "trl.jsonl").open("a") as file:
                print(json.dumps({"reward": fmean(rewards)}), file=file)
            control.should_training_stop |= time.time() > deadline

    dataset = Dataset.from_list(rows)
    trainer = GRPOTrainer(config.model, math, settings(config, folder), train_dataset=dataset, callbacks=[Recorder()])
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
