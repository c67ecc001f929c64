"""The peer of `grpo_step`: TRL's GRPOTrainer on a workload. It adds a line to a file as each step ends."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.reward import checksum
from benchmarks.workloads import BETA, GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload


def settings(work: Workload, folder: Path, steps: int, others: dict[str, Any]) -> Any:
    """Float32 master weights and the same compute dtype as Forge, and never a stop before the full length."""
    microbatch = others.pop("per_device_train_batch_size", work.trl_microbatch)
    on_vllm = {
        "use_liger_kernel": True,
        # It takes another forward pass. Forge's loss has the sampler's log-probs without one.
        "vllm_importance_sampling_correction": False,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.12,
        "vllm_max_model_length": work.prompt_tokens + work.response_tokens,
        # TRL decodes the text itself. It cannot do without the log-probs.
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": [], "detokenize": False, "flat_logprobs": True},
    }
    on_cpu = {"use_cpu": True, "generation_kwargs": {"min_new_tokens": work.response_tokens}}
    return GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=work.prompts * GROUP_SIZE // microbatch,
        gradient_checkpointing=others.pop("gradient_checkpointing", False),
        max_completion_length=work.response_tokens,
        beta=BETA,
        learning_rate=LEARNING_RATE,
        bf16=work.on_gpu,
        model_init_kwargs={"dtype": "float32"},
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **(on_vllm if work.on_gpu else on_cpu) | others,
    )


class Stopwatch(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sampling = 0.0
        self.tokens = 0

    def sampling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = _now()
            result = function(*args, **kwargs)
            self._sampling += _now() - began
            return result

        return timed

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = _now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        step = _now() - self._began
        row = {"step": step, "sampling": self._sampling, "training": step - self._sampling, "tokens": self.tokens}
        with self._path.open("a") as file:
            print(json.dumps(row), file=file)
        self.tokens, self._sampling = 0, 0.0


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main(name: str, where: str, steps: str, others: str = "{}") -> None:
    folder, work = Path(where), WORKLOADS[name]
    stopwatch = Stopwatch(folder / "trl.jsonl")

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        stopwatch.tokens += sum(map(len, completion_ids))
        return list(map(checksum, completions))

    prompts = Dataset.from_list([json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()])
    config = settings(work, folder, int(steps), json.loads(others))
    trainer = GRPOTrainer(str(folder / "model"), reward, config, train_dataset=prompts, callbacks=[stopwatch])
    # It has the sync of the weights, generation, rewards and the reference.
    trainer._generate_and_score_completions = stopwatch.sampling(trainer._generate_and_score_completions)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
