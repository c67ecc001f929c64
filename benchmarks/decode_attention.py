"""Times the decode kernel on a GPU with Qwen3-1.7B's heads, against the copy rate and, if vLLM is there, its own.

    python -m benchmarks.decode_attention [--heads N]

A CUDA graph holds a step's 28 layers and its schedule. The layers take turns at caches that exceed the GPU's L2 cache,
with their pages in random order. The limit counts each distinct key and value once.
"""

import argparse
import random
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks import limits
from forge.generation.decode_attention import DecodeAttention
from forge.models.attention import Layer

_LAYERS, _KEY_HEADS, _WIDTH, _PAGE = 28, 8, 128, 16
_ROTATED_BYTES, _REPLAYS = 1 << 29, 5
_DRAW = random.Random(0)
# The tokens of each group's prompt, and of each answer so far.
CASES: dict[str, tuple[int, list[list[int]]]] = {
    "16 × 8, 256 + 256": (256, [[256] * 8] * 16),
    "16 × 8, 2,048 + 128": (2048, [[128] * 8] * 16),
    "16 × 8, 8,192 + 256": (8192, [[256] * 8] * 16),
    "32 ragged groups": (256, [[int(_DRAW.expovariate(1 / 512)) + 1 for _ in range(1 + n % 6)] for n in range(32)]),
    "4 alone, 256 + 1,792": (256, [[1792]] * 4),
    "1 alone, 256 + 2,560": (256, [[2560]]),
}


class Step:
    def __init__(self, prompt: int, groups: list[list[int]], heads: int) -> None:
        rows, pages = [], 0
        for answers in groups:
            shared = range(pages, pages := pages + prompt // _PAGE)
            for answer in answers:
                rows.append(torch.tensor([*shared, *range(pages, pages := pages - (-answer // _PAGE))]))
        with torch.device("cuda"):
            self.table = torch.randperm(pages)[torch.nn.utils.rnn.pad_sequence(rows, True)].int()
            self.lengths = torch.tensor([prompt + answer for answers in groups for answer in answers]).int()
            self.starts = torch.arange(len(rows) + 1).int()
            self.bytes = (len(groups) * prompt + sum(map(sum, groups))) * _KEY_HEADS * 2 * _WIDTH * 2
            shape, copies = (pages, _PAGE, _KEY_HEADS, 2 * _WIDTH), min(_LAYERS, 1 + _ROTATED_BYTES // self.bytes)
            caches = [torch.randn(shape, dtype=torch.bfloat16).split(_WIDTH, -1) for _ in range(copies)]
            self.caches = [caches[layer % copies] for layer in range(_LAYERS)]
            self.query = torch.randn(len(rows), heads, _WIDTH, dtype=torch.bfloat16)

    def forge(self) -> Tensor:
        attention = DecodeAttention(self.table, self.lengths)
        return [attention(self.query, *cache, Layer(_WIDTH**-0.5)) for cache in self.caches][-1]

    def flash(self) -> Tensor:
        """As vLLM calls it in a CUDA graph."""
        from vllm.v1.attention.backends.fa_utils import (
            flash_attn_varlen_func,
            get_flash_attn_version,
            get_scheduler_metadata,
        )

        (rows, heads, _), longest = self.query.shape, self.table.shape[1] * _PAGE
        options = {"cu_seqlens_q": self.starts, "causal": True, "max_seqlen_q": 1, "max_seqlen_k": longest}
        if (version := get_flash_attn_version()) == 3:
            sizes = {"num_heads_q": heads, "num_heads_kv": _KEY_HEADS, "headdim": _WIDTH, "page_size": _PAGE}
            options["num_splits"] = 32
            options["scheduler_metadata"] = get_scheduler_metadata(rows, cache_seqlens=self.lengths, **sizes, **options)
        options |= {"seqused_k": self.lengths, "block_table": self.table, "fa_version": version}
        return [flash_attn_varlen_func(self.query, *cache, **options) for cache in self.caches][-1]


def layer_seconds(step: Callable[[], Tensor]) -> tuple[float, Tensor]:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    return limits.seconds(lambda: [graph.replay() for _ in range(_REPLAYS)]) / _REPLAYS / _LAYERS, output


def main(heads: int) -> None:
    rate = limits.copy_rate()
    print(f"{limits.device_name()} copies {rate / 1e12:.2f} TB/s. Times are for a layer.")
    for name, case in CASES.items():
        step = Step(*case, heads)
        seconds, output = layer_seconds(step.forge)
        line = f"{name:22}{seconds * 1e6:7.1f} µs, {step.bytes / seconds / rate:4.0%} of the copy rate"
        if find_spec("vllm"):
            theirs, expected = layer_seconds(step.flash)
            torch.testing.assert_close(output, expected, atol=0.01, rtol=0.02)
            line += f"; FlashAttention {theirs * 1e6:6.1f} µs, {theirs / seconds:.2f} times as long"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, default=16, help="of the queries; Qwen3-8B has 32 and Qwen3-32B 64")
    main(parser.parse_args().heads)
