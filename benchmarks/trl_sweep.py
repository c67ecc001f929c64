"""Finds TRL's fastest settings for a workload of `grpo_step`, whose `Workload.settings` holds the best on 80 GB.

    python -m benchmarks.trl_sweep [WORKLOAD ...]

None of these settings changes sampling. So the answers are made up, vLLM's memory is only set aside, and a step has a
quarter of the prompts. What is timed is the reference and training.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.trl_step import VLLM_SHARE, make_trainer
from benchmarks.watching import read_lines
from benchmarks.workloads import WORKLOADS, Workload

_STEPS = 4


def candidates(work: Workload) -> list[dict[str, Any]]:
    """Around micro-batches of 8,192 tokens at the full length."""
    key, plain = "per_device_train_batch_size", {"torch_compile": False, "use_liger_kernel": work.on_gpu}
    size = 1 << (8192 * 5 // 4 // (work.prompt_tokens + work.response_tokens)).bit_length() - 1
    size, best = min(size, 8), plain | {"bf16_reference": bool(work.beta)}
    return [
        *[plain | {key: size, "bf16_reference": False}] * bool(work.beta),
        best | {key: size},
        best | {key: 2 * size},
        best | {key: size, "torch_compile": True, "use_liger_kernel": False},
        best | {key: size, "torch_compile": True},
    ]


def seconds(work: Workload, folder: Path, settings: dict[str, Any]) -> float | str:
    """Of the fastest step, or why there is none."""
    generator = random.Random(0)

    def made_up(prompts: list[str], trainer: Any) -> dict[str, Any]:
        # The first is at the limit, which the settings must survive.
        lengths = [work.response_tokens, *(work.response_length(generator) for _ in prompts[1:])]
        answers = [generator.choices(range(work.sizes["vocab_size"]), k=length) for length in lengths]
        return {"prompt_ids": trainer.processing_class(prompts).input_ids, "completion_ids": answers, "logprobs": None}

    if work.on_gpu:
        torch.cuda.set_per_process_memory_fraction(0.98 - VLLM_SHARE)
    (log := folder / "trl.jsonl").unlink(missing_ok=True)
    try:
        make_trainer(work, folder, _STEPS, settings | {"use_vllm": False}, rollout_func=made_up).train()
    except Exception as error:  # Whatever a setting makes of TRL, the others are still to be tried.
        return f"{type(error).__name__}: {str(error)[:200]}"
    return min(row["step"] for row in read_lines(log))


def sweep(name: str) -> None:
    work = replace(WORKLOADS[name], prompts=max(2, WORKLOADS[name].prompts // 4))
    tried = candidates(work)
    # A process for each, since Liger and compiling change their process for good. They all import at once.
    pool = multiprocessing.get_context("spawn").Pool(len(tried), maxtasksperchild=1)
    with pool, tempfile.TemporaryDirectory() as where:
        work.write_inputs(folder := Path(where), _STEPS)
        torch.cuda.empty_cache()
        results = [pool.apply(seconds, (work, folder, settings)) for settings in tried]
    for settings, result in zip(tried, results, strict=True):
        print(f"{name}: {json.dumps(settings)}: {result if isinstance(result, str) else f'{result:.3f} s'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    for chosen in parser.parse_args().names or [
        name for name, work in WORKLOADS.items() if work.on_gpu and "trl" in work.rows
    ]:
        sweep(chosen)
