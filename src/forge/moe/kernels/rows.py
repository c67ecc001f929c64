"""Sorts rows by expert, copies them to their places, and sums them back.

The pairs of token and expert go through a stable counting sort with no atomics, so it is the same every time.

`positions[i, j]` is the row that holds the j-th copy of row i, or -1 where there is none. With `shifts`, the j-th
copy is in peer j's memory, which starts `shifts[j]` units of `ALIGNMENT` bytes from this rank's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels import cdiv, next_power_of_2

# One pair for each thread. The sums below run down axis 0, which keeps them within a thread and in few registers.
_CHUNK = 128

ALIGNMENT = 256
FP8_GROUP = 128

# Elements for each program: twice 16 bytes of bfloat16 for each of its 128 threads.
_TILE = 2048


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


def tiling(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the constants of a kernel that covers [rows, width] in tiles. Narrow rows share a tile."""
    columns = min(next_power_of_2(width), _TILE)
    grid = (cdiv(rows, _TILE // columns), cdiv(width, columns))
    return grid, {"WIDTH": width, "ROWS": _TILE // columns, "COLUMNS": columns}


def spread(source: Tensor, positions: Tensor, out: Tensor, shifts: Tensor | None = None) -> Tensor:
    """Write each row of `source` to its positions in `out`. It is read once."""
    return _launch_spread(source, None, positions, out, shifts)


def spread_fp8(codes: Tensor, scales: Tensor, positions: Tensor, out: Tensor) -> Tensor:
    """Do what `spread` does, for rows that `quantize` made."""
    return _launch_spread(codes, scales, positions, out, None)


def gather(
    source: Tensor, positions: Tensor, out: Tensor, weights: Tensor | None = None, shifts: Tensor | None = None
) -> Tensor:
    """Row i of `out` becomes the sum of the rows of `source` at `positions[i]`, each times its entry of `weights`.

    The sum is in float32 and in the order of the positions, so it is the same every time.
    """
    if len(out):
        grid, constants = tiling(*out.shape)
        weights = None if weights is None else weights.contiguous()
        sizes = (len(out), positions.shape[1], ALIGNMENT // source.itemsize)
        _gather[grid](source.contiguous(), weights, positions, shifts, out, *sizes, **constants)
    return out


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows as bytes of FP8 (e4m3), and a float32 scale for each `FP8_GROUP` channels."""
    groups = cdiv(rows.shape[1], FP8_GROUP)
    codes, scales = (
        rows.new_empty(rows.shape, dtype=torch.uint8),
        rows.new_empty(len(rows), groups, dtype=torch.float32),
    )
    if len(rows):
        tile = _TILE // FP8_GROUP
        grid = (cdiv(len(rows), tile), groups)
        _quantize[grid](rows.contiguous(), codes, scales, len(rows), rows.shape[1], groups, tile, FP8_GROUP)
    return codes, scales


def _launch_spread(
    source: Tensor, scales: Tensor | None, positions: Tensor, out: Tensor, shifts: Tensor | None
) -> Tensor:
    if len(source) and len(out):
        grid, constants = tiling(*source.shape)
        sizes = (len(source), positions.shape[1], ALIGNMENT // out.itemsize, FP8_GROUP)
        _spread[grid](source.contiguous(), scales, positions, shifts, out, *sizes, **constants)
    return out


@triton.jit
def tile(count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, and which of its elements exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < count) & (column < WIDTH)


# The count of rows changes with every call, and Triton would compile anew for 1 and for multiples of 16.
@triton.jit(do_not_specialize=["count"])
def _spread(
    source: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    COPIES: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    values = tl.load(source + row * WIDTH + column, inside)
    if scales is not None:
        scale = tl.load(scales + row * ((WIDTH + GROUP - 1) // GROUP) + column // GROUP, inside)
        values = (values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * scale).to(out.dtype.element_ty)
    for copy in tl.static_range(COPIES):
        position = tl.load(positions + row * COPIES + copy, row < count, other=-1).to(tl.int64)
        target = out + position * WIDTH + column
        if shifts is not None:
            target += tl.load(shifts + copy) * UNIT
        tl.store(target, values, inside & (position >= 0))


@triton.jit(do_not_specialize=["count"])
def _gather(
    source: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    COPIES: tl.constexpr,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for copy in tl.static_range(COPIES):
        position = tl.load(positions + row * COPIES + copy, row < count, other=-1).to(tl.int64)
        origin = source + position * WIDTH + column
        if shifts is not None:
            origin += tl.load(shifts + copy) * UNIT
        values = tl.load(origin, inside & (position >= 0), other=0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + position, position >= 0, other=0).to(tl.float32)
        total += values
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _quantize(
    source: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, column, inside = tile(count, WIDTH, ROWS, GROUP)
    values = tl.load(source + row * WIDTH + column, inside, other=0).to(tl.float32)
    # 448 is the largest e4m3. The floor keeps a group of zeros from dividing by zero.
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) / 448
    # Rounded here, to three bits and ties to even: Triton 3.7's interpreter loses the carry when its cast rounds up.
    bits = (values / scale).to(tl.int32, bitcast=True)
    rounded = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 << 20).to(tl.float32, bitcast=True)
    rounded = tl.where(values == values, rounded, values)  # The sum would turn a GPU's NaN into -0.
    tl.store(codes + row * WIDTH + column, rounded.to(tl.float8e4nv).to(tl.uint8, bitcast=True), inside)
    tl.store(scales + row * GROUPS + tl.program_id(1), scale, row < count)
