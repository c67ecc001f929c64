"""Prints the peak memory of a forward and backward pass at some length and at ten times that, for tiny models.

    python -m benchmarks.attention_memory [tokens]

The models are so small that anything which grows faster than the tokens would be most of it.
"""

import sys
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import limits
from forge.models.causal_lm import CausalLM
from forge.models.packing import MicroBatch

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_DELTA = {f"linear_{key}": 4 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
_STATE = {"ssm_state_size": 8, "n_groups": 2}
CASES = {
    "plain": ("llama", {}),
    "window": ("mistral", {"sliding_window": 128}),
    "sinks": ("gpt_oss", {"sliding_window": 128, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "soft cap": ("gemma2", {"sliding_window": 128}),
    "wide heads": ("llama", {"head_dim": 512}),
    "delta net": ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"], "num_experts": 0, **_DELTA}),
    "Mamba-2": ("nemotron_h", {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 8, **_STATE}),
}


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most that `work` has asked of torch's allocator at once, the scratch space of kernels included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def peaks(case: str, tokens: int, device: str, dtype: torch.dtype) -> list[int]:
    """The peak bytes of passes over `tokens` and ten times as many: a prompt and two responses, a third each."""
    architecture, settings = CASES[case]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **_SIZES | _HEADS | settings))
    lm = CausalLM(model.to(device, dtype))
    lm.calibrate(10 * tokens)

    def one_pass(length: int) -> None:
        lm(MicroBatch().add([3] * length, [[4] * (length + 1), [5] * (length + 1)]))[0].sum().backward()
        lm.zero_grad()

    one_pass(8)  # Libraries allocate their workspaces once.
    return [peak_bytes(lambda n=n: one_pass(n * (tokens // 3)), device) for n in (1, 10)]


if __name__ == "__main__":
    device, tokens = limits.device().type, int(sys.argv[1]) if sys.argv[1:] else 1536
    print(f"{limits.device_name()}, {tokens} and {10 * tokens} tokens")
    for dtype in [torch.float32, torch.bfloat16] if device == "cuda" else [torch.float32]:
        for case in CASES:
            short, long = peaks(case, tokens, device, dtype)
            print(f"{case:<12}{dtype!s:<16}{short / 1e6:8.1f} MB {long / 1e6:8.1f} MB {long / short:6.2f}×")
