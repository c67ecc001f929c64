"""The peer of `grpo_step`: TRL's GRPOTrainer on a workload. It adds a line to a file as each step ends."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.peer import add_row, read_prompts, wait_for_turn
from benchmarks.reward import checksum
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, Workload

VLLM_SHARE = 0.2
"""Of the GPU, with the weights. On 80 GB its cache then holds a whole step."""
COMMON = {
    "model_init_kwargs": {"dtype": "float32"},
    "optim": "adamw_torch_fused",
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
ON_A_GPU = {
    "bf16": True,
    "use_liger_kernel": True,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_gpu_memory_utilization": VLLM_SHARE,
    # It takes another forward pass. Forge's loss has the sampler's log-probs without one.
    "vllm_importance_sampling_correction": False,
    # TRL decodes the text itself. It cannot do without the log-probs.
    "generation_kwargs": {"detokenize": False, "flat_logprobs": True},
}


def compile_block_by_block(dynamic: bool) -> None:
    """With `torch_compile`, each block is then compiled on its own, as Forge's are, and not all as one graph."""
    os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "1"
    os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = str(dynamic)


def make_trainer(work: Workload, folder: Path, steps: int, others: dict[str, Any], **arguments: Any) -> Any:
    """With float32 master weights and Forge's compute dtype, and a `Stopwatch`.

    `others` are `GRPOConfig`'s settings, or `bf16_reference`, for which it has none.
    """
    stopping = {"ignore_eos": True, "stop_token_ids": work.stop_ids}
    on_gpu = ON_A_GPU | {
        "vllm_max_model_length": work.prompt_tokens + work.response_tokens,
        "generation_kwargs": ON_A_GPU["generation_kwargs"] | stopping,
    }
    on_cpu = {"use_cpu": True, "bf16": False, "generation_kwargs": {"min_new_tokens": work.response_tokens}}
    settings = COMMON | (on_gpu if work.on_gpu else on_cpu) | work.settings["trl"] | others
    bf16_reference = settings.pop("bf16_reference", False)
    compile_block_by_block(dynamic=bool(work.stops))  # With random lengths, each step pads to another one.
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        num_generations=GROUP_SIZE,
        gradient_accumulation_steps=work.prompts * GROUP_SIZE // settings["per_device_train_batch_size"],
        max_completion_length=work.response_tokens,
        beta=work.beta,
        learning_rate=LEARNING_RATE,
        **settings,
    )
    stopwatch = Stopwatch(folder / "trl.jsonl")

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        stopwatch.tokens += sum(map(len, completion_ids))
        return list(map(checksum, completions))

    prompts = Dataset.from_list([{"prompt": prompt} for prompt in read_prompts(folder)])
    trainer = GRPOTrainer(
        str(folder / "model"), reward, config, train_dataset=prompts, callbacks=[stopwatch], **arguments
    )
    for weight in trainer.ref_model.parameters() if bf16_reference and trainer.ref_model else ():
        weight.data = weight.data.bfloat16()
    # Compiling block by block copies the outer module. Were this one left in eval mode, TRL would not split a batch.
    trainer.model.train()
    # It has the sync of the weights, generation, rewards and the reference.
    trainer._generate_and_score_completions = stopwatch.sampling(trainer._generate_and_score_completions)
    return trainer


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
        add_row(self._path, row)
        self.tokens, self._sampling = 0, 0.0


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    folder, steps, others = wait_for_turn()
    make_trainer(Workload.read(folder), folder, steps, others).train()


if __name__ == "__main__":
    main()
