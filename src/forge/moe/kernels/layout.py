"""A stable counting sort of the pairs of token and expert, with no atomics: it is the same every time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels import cdiv, next_power_of_2

# One pair for each thread. The sums below run down axis 0, which keeps them within a thread and in few registers.
_CHUNK = 128


def sort_by_expert(experts: Tensor, weights: Tensor, own: range) -> tuple[Tensor, Tensor, Tensor]:
    """Give each pair whose expert is in `own` a row. `experts` and `weights` are [tokens, top_k].

    Returns each pair's row or -1 [tokens, top_k], the weights by row [tokens * top_k], and each expert's count.
    """
    pairs = experts.numel()
    positions, by_row = experts.new_empty(experts.shape, dtype=torch.int32), weights.new_empty(pairs)
    if not pairs:
        return positions, by_row, experts.new_zeros(len(own), dtype=torch.int64)
    chunks = cdiv(pairs, _CHUNK)
    tallies, counts = positions.new_empty(len(own) * chunks), experts.new_empty(len(own), dtype=torch.int64)
    experts, sizes = experts.contiguous(), (pairs, own.start, len(own), next_power_of_2(len(own)), _CHUNK)
    _tally[(chunks,)](experts, tallies, *sizes)
    ends = tallies.cumsum(0, dtype=torch.int32)
    _place[(chunks,)](experts, weights.contiguous(), ends, positions, by_row, counts, *sizes)
    return positions, by_row, counts


@triton.jit
def _own_experts(
    experts: tl.tensor, pairs: tl.tensor, first: tl.tensor, OWN: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The pairs of this program's chunk, and each one's expert among this rank's, or -1."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(experts + pair, pair < pairs, other=-1).to(tl.int32) - first
    return pair, tl.where((expert >= 0) & (expert < OWN), expert, -1)


@triton.jit(do_not_specialize=["pairs", "first"])
def _tally(
    experts: tl.tensor,
    tallies: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    OWN: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`tallies` is [experts, chunks], so its running sum is where each chunk's rows of each expert end."""
    _, expert = _own_experts(experts, pairs, first, OWN, CHUNK)
    bins = tl.arange(0, BINS)
    tally = tl.sum((expert[:, None] == bins[None, :]).to(tl.int32), 0)
    tl.store(tallies + bins * tl.num_programs(0) + tl.program_id(0), tally, bins < OWN)


@triton.jit(do_not_specialize=["pairs", "first"])
def _place(
    experts: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    by_row: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    OWN: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    pair, expert = _own_experts(experts, pairs, first, OWN, CHUNK)
    chunks = tl.num_programs(0)
    to_the_end = tl.sum(((expert[:, None] == expert[None, :]) & (pair[:, None] >= pair[None, :])).to(tl.int32), 0)
    position = tl.load(ends + expert * chunks + tl.program_id(0), expert >= 0, other=0) - to_the_end
    tl.store(positions + pair, tl.where(expert >= 0, position, -1), pair < pairs)
    tl.store(by_row + position, tl.load(weights + pair, expert >= 0), position >= 0)
    if tl.program_id(0) == 0:
        bins = tl.arange(0, BINS)
        start = tl.load(ends + bins * chunks - 1, (bins > 0) & (bins < OWN), other=0)
        tl.store(counts + bins, tl.load(ends + (bins + 1) * chunks - 1, bins < OWN) - start, bins < OWN)
