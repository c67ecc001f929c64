"""Flash attention over a packed tree of samples, in Triton. It reads a shared prefix's keys where they lie.

The backward pass has a kernel for the queries and one for the keys, so it needs no atomics and repeats bit for bit.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.models.packing import Span
from forge.models.tree_tiles import key_table, query_table
from forge.moe.kernels import next_power_of_2

_LOG2_E = tl.constexpr(math.log2(math.e))


class _Launch(NamedTuple):
    tile: int
    """The tokens that a program computes."""
    step: int
    """The tokens that it reads in each turn of its loop."""
    warps: int
    stages: int
    mode: int = 0
    regs: int | None = None


_FORWARD, _OF_QUERIES, _OF_KEYS = _Launch(128, 64, 8, 3), _Launch(128, 64, 8, 3), _Launch(64, 64, 4, 2)


class TreeAttention:
    """A `Kernel` for all the layers of a pass that have this `scale` and `window`."""

    def __init__(self, spans: Sequence[Span], scale: float, window: int | None, device: torch.device) -> None:
        self._scale, self._window = scale, window
        self._query_table = cache(partial(query_table, spans, window=window, device=device))
        self._key_table = cache(partial(key_table, spans, window=window, device=device))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        tokens, heads, _ = query.shape
        output, logsumexp = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
        table = self._query_table(_FORWARD.tile)
        tensors = map(_strided, (query, key, value, output))
        _attend_tree[len(table.tiles) * heads,](*table, *tensors, logsumexp, **self._settings(query, key, _FORWARD))
        return output, logsumexp

    def backward(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        query, key, value, output, logsumexp = saved
        of_query, of_key, of_value, means = map(torch.empty_like, (query, key, value, logsumexp))
        given = (*map(_strided, (query, key, value, gradient)), logsumexp, means)
        table, settings = self._query_table(_OF_QUERIES.tile), self._settings(query, key, _OF_QUERIES)
        _of_queries[len(table.tiles) * query.shape[1],](*table, *given, _strided(output), _strided(of_query), **settings)

        heads, settings = key.shape[1], self._settings(query, key, _OF_KEYS)
        table, divided, count = self._key_table(_OF_KEYS.tile, heads=heads)
        parts = key.new_empty(count, heads, 2, _OF_KEYS.tile, settings["BLOCK"], dtype=torch.float32)
        results = _strided(of_key), _strided(of_value), parts
        _of_keys[len(table.tiles) * heads,](*table, *given, *results, **settings)
        _add_parts[len(divided), heads](divided, *results, key.shape[2], settings["BLOCK"], _OF_KEYS.tile, num_warps=8)
        return of_query, of_key, of_value

    def _settings(self, query: Tensor, key: Tensor, launch: _Launch) -> dict[str, Any]:
        tokens, heads, width = query.shape
        return {
            "tokens": tokens,
            "scale": self._scale,
            "heads": heads,
            "sharing": heads // key.shape[1],
            "window": self._window,
            "WIDTH": width,
            "BLOCK": max(16, next_power_of_2(width)),
            "TILE": launch.tile,
            "STEP": launch.step,
            "MODE": launch.mode,
            "num_warps": launch.warps,
            "num_stages": launch.stages,
            "maxnreg": launch.regs,
        }


def _strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    return tensor, tensor.stride(0), tensor.stride(1)


# Compiled once for all their values.
_kernel = triton.jit(do_not_specialize=["tokens", "heads", "sharing"])


@triton.jit
def _places(
    strided: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to one head of the tokens from `start`, and which are in use."""
    tensor, token_stride, head_stride = strided
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    first = tensor + tl.cast(start, tl.int64) * token_stride + head.to(tl.int64) * head_stride
    used = rows < stop - start
    if WIDTH < BLOCK:
        used &= columns < WIDTH
    return first + (rows * token_stride + columns), used


@triton.jit
def _load(strided: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    places, used = _places(strided, head, start, stop, ROWS, BLOCK, WIDTH)
    return tl.load(places, used, 0.0)


@triton.jit
def _store(
    strided: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    places, used = _places(strided, head, start, stop, ROWS, BLOCK, WIDTH)
    tl.store(places, values, used)


@triton.jit
def _three(row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(row), tl.load(row + 1), tl.load(row + 2)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, onto, input_precision="ieee")


@triton.jit
def _masked(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, gap: tl.tensor, window: tl.tensor) -> tl.tensor:
    """`rows` and `columns` are the tokens of the queries and of the keys."""
    visible = columns <= rows
    if window is not None:
        visible &= columns > rows - gap - window
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _scores(
    queries: tl.tensor,
    keys: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    last: tl.tensor,
    gap: tl.tensor,
    window: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:
    """Unscaled [queries from `start`, keys from `column`]. Most tiles lie on no edge, and skip the mask."""
    scores = _dot(queries, tl.trans(keys))
    on_edge = column + keys.shape[0] > tl.minimum(last, start + 1)
    if window is not None:
        on_edge |= column < start + queries.shape[0] - gap - window
    if MODE == 1:
        on_edge = True
    if on_edge:
        rows = tl.minimum(start + tl.arange(0, queries.shape[0]), last - 1)[:, None]
        columns = column + tl.arange(0, keys.shape[0])[None, :]
        visible = columns <= rows
        if window is not None:
            visible &= columns > start + tl.arange(0, queries.shape[0])[:, None] - gap - window
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@_kernel
def _attend_tree(
    tiles: tl.tensor,
    ranges: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    output: tl.tuple,
    logsumexp: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    window: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """One head of a tile of queries, by a running softmax in base 2."""
    tile, head = tiles + tl.program_id(0) // heads * 5, tl.program_id(0) % heads
    start, stop, first_range = _three(tile)
    queries, factor = _load(query, head, start, stop, TILE, BLOCK, WIDTH), scale * _LOG2_E
    # The top starts finite, as a window may hide all of a step's keys from a query.
    top, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    summed = tl.zeros([TILE, BLOCK], tl.float32)
    for index in range(first_range, tl.load(tile + 3)):
        first, last, gap = _three(ranges + index * 3)
        for column in range(first, last, STEP):
            keys = _load(key, head // sharing, column, last, STEP, BLOCK, WIDTH)
            scores = _scores(queries, keys, start, column, last, gap, window, MODE)
            higher = tl.maximum(top, tl.max(scores, 1) * factor)
            weights, fading = tl.exp2(scores * factor - higher[:, None]), tl.exp2(top - higher)
            values = _load(value, head // sharing, column, last, STEP, BLOCK, WIDTH)
            summed = _dot(weights, values, summed * fading[:, None])
            top, total = higher, total * fading + tl.sum(weights, 1)
    rows = start + tl.arange(0, TILE)
    total = tl.where(rows < stop, total, 1.0)
    _store(output, head, start, stop, TILE, BLOCK, WIDTH, summed * (1 / total)[:, None])
    tl.store(logsumexp + head * tokens + rows, (top + tl.log2(total)) / _LOG2_E, rows < stop)


@_kernel
def _of_queries(
    tiles: tl.tensor,
    ranges: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    gradient: tl.tuple,
    logsumexp: tl.tensor,
    means: tl.tensor,
    output: tl.tuple,
    of_query: tl.tuple,
    tokens: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    window: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """The gradient of one head of a tile of queries. It leaves `means`, of each query's weights' gradients."""
    tile, head = tiles + tl.program_id(0) // heads * 5, tl.program_id(0) % heads
    start, stop, first_range = _three(tile)
    queries, upstream = _load(query, head, start, stop, TILE, BLOCK, WIDTH), _load(gradient, head, start, stop, TILE, BLOCK, WIDTH)
    rows = start + tl.arange(0, TILE)
    mean = tl.sum(upstream.to(tl.float32) * _load(output, head, start, stop, TILE, BLOCK, WIDTH).to(tl.float32), 1)
    tl.store(means + head * tokens + rows, mean, rows < stop)
    total = tl.load(logsumexp + head * tokens + rows, rows < stop, 0.0) * _LOG2_E
    summed = tl.zeros([TILE, BLOCK], tl.float32)
    for index in range(first_range, tl.load(tile + 3)):
        first, last, gap = _three(ranges + index * 3)
        for column in range(first, last, STEP):
            keys = _load(key, head // sharing, column, last, STEP, BLOCK, WIDTH)
            values = _load(value, head // sharing, column, last, STEP, BLOCK, WIDTH)
            of_weights = _dot(upstream, tl.trans(values))
            scores = _scores(queries, keys, start, column, last, gap, window, MODE)
            weights = tl.exp2(scores * (scale * _LOG2_E) - total[:, None])
            summed = _dot(weights * (of_weights - mean[:, None]), keys, summed)
    _store(of_query, head, start, stop, TILE, BLOCK, WIDTH, summed * scale)


@_kernel
def _of_keys(
    tiles: tl.tensor,
    ranges: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    gradient: tl.tuple,
    logsumexp: tl.tensor,
    means: tl.tensor,
    of_key: tl.tuple,
    of_value: tl.tuple,
    parts: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    window: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """The gradients of one head of a tile of keys and values, from all the query heads that share it.

    Queries past the end of a range are read as zeros, as are their gradients, so they add nothing.
    """
    key_heads = heads // sharing
    tile, key_head = tiles + tl.program_id(0) // key_heads * 5, tl.program_id(0) % key_heads
    start, stop, first_range = _three(tile)
    keys, values = _load(key, key_head, start, stop, TILE, BLOCK, WIDTH), _load(value, key_head, start, stop, TILE, BLOCK, WIDTH)
    of_keys, of_values = tl.zeros([TILE, BLOCK], tl.float32), tl.zeros([TILE, BLOCK], tl.float32)
    for index in range(first_range, tl.load(tile + 3)):
        first, last, gap = _three(ranges + index * 3)
        steps = tl.cdiv(last - first, STEP)
        for turn in range(steps * sharing):
            head, row = key_head * sharing + turn // steps, first + turn % steps * STEP
            rows = row + tl.arange(0, STEP)
            queries, upstream = _load(query, head, row, last, STEP, BLOCK, WIDTH), _load(gradient, head, row, last, STEP, BLOCK, WIDTH)
            total = tl.load(logsumexp + head * tokens + rows, rows < last, 0.0) * _LOG2_E
            mean = tl.load(means + head * tokens + rows, rows < last, 0.0)
            scores = _dot(keys, tl.trans(queries))
            if MODE >= 2:
                of_weights = _dot(values, tl.trans(upstream))
            on_edge = row < stop - 1
            if window is not None:
                on_edge |= start < row + STEP - gap - window
            if MODE % 2 == 1:
                on_edge = True
            if on_edge:
                scores = _masked(scores, rows[None, :], start + tl.arange(0, TILE)[:, None], gap, window)
            weights = tl.exp2(scores * (scale * _LOG2_E) - total[None, :])
            of_values = _dot(weights, upstream, of_values)
            if MODE < 2:
                of_weights = _dot(values, tl.trans(upstream))
            of_keys = _dot(weights * (of_weights - mean[None, :]), queries, of_keys)
    part = tl.load(tile + 4)
    if part < 0:
        _store(of_key, key_head, start, stop, TILE, BLOCK, WIDTH, of_keys * scale)
        _store(of_value, key_head, start, stop, TILE, BLOCK, WIDTH, of_values)
    else:
        places = _part(parts, part * key_heads + key_head, TILE, BLOCK)
        tl.store(places, of_keys * scale)
        tl.store(places + TILE * BLOCK, of_values)


@triton.jit
def _part(parts: tl.tensor, index: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Pointers to a part of a tile's keys' gradient. That of its values follows."""
    first = parts + index.to(tl.int64) * (2 * TILE * BLOCK)
    return first + (tl.arange(0, TILE)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :])


@triton.jit
def _add_parts(
    divided: tl.tensor,
    of_key: tl.tuple,
    of_value: tl.tuple,
    parts: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile, head = divided + tl.program_id(0) * 4, tl.program_id(1)
    start, stop, first_part = _three(tile)
    of_keys, of_values = tl.zeros([TILE, BLOCK], tl.float32), tl.zeros([TILE, BLOCK], tl.float32)
    for part in range(first_part, tl.load(tile + 3)):
        places = _part(parts, part * tl.num_programs(1) + head, TILE, BLOCK)
        of_keys += tl.load(places)
        of_values += tl.load(places + TILE * BLOCK)
    _store(of_key, head, start, stop, TILE, BLOCK, WIDTH, of_keys)
    _store(of_value, head, start, stop, TILE, BLOCK, WIDTH, of_values)
