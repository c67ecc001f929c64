"""A peer of `grpo_step`: TRL's AsyncGRPOTrainer with LoRA, beside a vLLM server on the same GPU, at staleness 1.

It adds a line to a file as each step ends. Its steps are filled with tokens and not with prompts, so they are sized to
hold the workload's on average.
"""

import math
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

from benchmarks.peer import CHAT_TEMPLATE, add_row, leave_the_network, read_prompts, wait_for_turn
from benchmarks.reward import checksums_of_messages
from benchmarks.trl_step import COMMON, compile_block_by_block
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, Workload

_STALENESS = 1
_PASS_TOKENS = 8192
_FASTEST = COMMON | {
    # The frozen weights in bfloat16 and the adapters in float32, as Forge has them.
    "model_init_kwargs": {"dtype": "bfloat16"},
    "bf16": True,
    "torch_compile": True,
    # It would have vLLM send eight log-probs a token. Without it the loss is the clipped one, as Forge's is.
    "score_centering": False,
    "vllm_cache_bytes": 20 << 30,
}


def start_server(work: Workload, folder: Path, cache_bytes: int) -> str:
    """The server's URL. It is still starting."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    options = {
        "host": host,
        "port": port,
        "dtype": work.dtype,
        "max-model-len": work.prompt_tokens + work.response_tokens,
        "max-num-seqs": (1 + _STALENESS) * work.prompts * GROUP_SIZE,
        "max-lora-rank": work.lora_rank,
        "max-loras": _STALENESS + 2,
        # TRL 1.20 deletes an old adapter's files while a long answer may still use it. vLLM dies if it must reload it.
        "max-cpu-loras": 64,
        "kv-cache-memory-bytes": cache_bytes,
        "gpu-memory-utilization": 0.01,  # With a cache of a given size, this is only checked to be free.
        "logprobs-mode": "processed_logprobs",
        "distributed-executor-backend": "mp",
    }
    # Without the statistics TRL has all its rollouts in flight from the start, which it would take many steps to reach.
    flags = ["--enable-lora", "--disable-log-stats", "--disable-uvicorn-access-log"]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder / "model"), *flags]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    subprocess.Popen([*command, *(f"--{name}={value}" for name, value in options.items())], env=environment)
    return f"http://{host}:{port}"


def choose_attention() -> None:
    """TRL 1.20 takes FlashAttention 3 from the hub. Where it cannot, it gets the FlashAttention 2 that is in torch."""

    def attend(query: Any, key: Any, value: Any, *, causal: bool, softmax_scale: float, **rows: Any) -> torch.Tensor:
        sizes = (rows[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
        forward = torch.ops.aten._flash_attention_forward
        return forward(query, key, value, *sizes, 0.0, causal, False, scale=softmax_scale)[0]

    try:
        async_grpo_trainer._flash_attn()
    except Exception as error:  # The package `kernels` may be missing, or the hub, or a build for this torch.
        print(f"warning: TRL trains with torch's attention, as it cannot get its own: {error!r}", file=sys.stderr)
        kernel = SimpleNamespace(flash_attn_varlen_func=attend)
        async_grpo_trainer._flash_attn = lambda: kernel


class Stopwatch(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "batch/samples_per_step" not in logs:
            return
        began, self._last = self._last, time.perf_counter()
        row = {"step": self._last - began, "sampling": logs["perf/rollout_wait_s"]}
        row |= {"training": logs["perf/fwd_bwd_s"] + logs["perf/optimizer_s"]}
        row |= {"tokens": logs["batch/trained_tokens_per_step"], "episodes": logs["batch/samples_per_step"]}
        add_row(self._path, row | {"dropped": logs.get("sample/dropped_stale_count", 0)})


def main() -> None:
    folder, steps, others = wait_for_turn()
    work = Workload.read(folder)
    settings = _FASTEST | work.settings.get("trl-async", {}) | others
    choose_attention()
    leave_the_network()
    compile_block_by_block(dynamic=True)
    url = start_server(work, folder, settings.pop("vllm_cache_bytes"))
    distinct = work.prompts * (work.prompt_tokens + GROUP_SIZE * work.mean_response_tokens)
    passes = math.ceil(distinct / _PASS_TOKENS)
    # On average a pass ends one answer short of its budget, and repeats the prompt of the group that it splits.
    budget = distinct // passes + work.mean_response_tokens + work.prompt_tokens
    config = AsyncGRPOConfig(
        output_dir=str(folder / "trl-async"),
        max_steps=steps,
        num_generations=GROUP_SIZE,
        max_completion_length=work.response_tokens,
        max_staleness=_STALENESS,
        gradient_accumulation_steps=passes,
        token_budget=max(budget, work.prompt_tokens + work.response_tokens),
        learning_rate=LEARNING_RATE,
        vllm_server_base_url=url,
        **settings,
    )
    prompts = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in read_prompts(folder)]
    AsyncGRPOTrainer(
        str(folder / "model"),
        checksums_of_messages,
        config,
        Dataset.from_list(prompts),
        AutoTokenizer.from_pretrained(folder / "model", chat_template=CHAT_TEMPLATE),
        [Stopwatch(folder / "trl-async.jsonl")],
        peft_config=LoraConfig(r=work.lora_rank, lora_alpha=2 * work.lora_rank, target_modules="all-linear"),
    ).train()


if __name__ == "__main__":
    main()
