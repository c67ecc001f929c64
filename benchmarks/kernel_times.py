"""The time that each kernel takes, by torch's profiler, and the kind of work that its name shows."""

import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

REST = "The rest"
# The first that matches wins: FlashAttention's names have "cutlass" in them.
_PATTERNS = {
    "Attention": r"attend|attention|attn|flash|fmha|sdpa|reshape_and_cache|^_(find_prefixes|form_teams|divide)",
    "Matrix products": r"gemm|gemv|nvjet|cutlass|xmma|splitk|matmul|lora_(shrink|expand)|::(add|b)?mm$|linear",
    "Sampling and log-probs": r"^_score|^_differentiate|log_?prob|softmax|gumbel|sampl|argmax|exponential|^_ranks",
    "Adding gradients in float32": r"functor_add<float>|^_accumulate",
    "The optimizer": r"adam|multi_tensor_apply",
}
KINDS = (*_PATTERNS, REST)


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, kernel, re.IGNORECASE)), REST)


@dataclass(frozen=True)
class Column:
    """One piece of work, such as a decode step."""

    title: str
    wall_ms: float
    """From a run without the profiler."""
    kernels: dict[str, tuple[float, float]]
    """Each kernel's milliseconds and launches."""

    def by_kind(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for name, (milliseconds, _) in self.kernels.items():
            totals[kind_of(name)] += milliseconds
        return totals


class KernelTimer:
    """It starts when it is made. Without a GPU, torch's operators stand in for kernels."""

    def __init__(self) -> None:
        self._on_gpu = torch.cuda.is_available()
        self._wait()
        self._profile = profile(activities=[ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU])
        self._profile.start()

    def stop(self, repeats: int = 1) -> dict[str, tuple[float, float]]:
        """Each kernel's milliseconds and launches, in one of the `repeats` since the start."""
        self._wait()
        self._profile.stop()
        return {
            row.key: (microseconds / 1000 / repeats, row.count / repeats)
            for row in self._profile.key_averages()
            if (microseconds := row.self_device_time_total if self._on_gpu else row.self_cpu_time_total)
        }

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
