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


# The fastest on an H100 for heads of width 128.
_FORWARD, _OF_QUERIES, _OF_KEYS = _Launch(64, 64, 4, 3), _Launch(128, 64, 8, 3), _Launch(64, 32, 4, 3)


class TreeAttention:
    """A `Kernel` for all the layers of a pass that have this `scale` and `window`."""

    def __init__(self, spans: Sequence[Span], scale: float, window: int | None, device: torch.device) -> None:
        self._scale, self._window = scale, window
        self._query_table = cache(partial(query_table, spans, window=window, device=device))
        self._key_table = cache(partial(key_table, spans, window=window, device=device))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        tokens, heads, _ = query.shape
        output, logsumexp = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
        table, tensors = self._query_table(_FORWARD.tile), _strided(query, key, value, output)
        _attend_tree[len(table.tiles) * heads,](*table, *tensors, logsumexp, **self._settings(query, key, _FORWARD))
        return output, logsumexp

    def backward(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        query, key, value, output, logsumexp = saved
        heads, key_heads = query.shape[1], key.shape[1]
        of_query, of_key, of_value = map(_empty_by_head, (query, key, value))
        given = *_strided(query, key, value, gradient), logsumexp.new_empty(*logsumexp.shape, 2)

        table, settings = self._query_table(_OF_QUERIES.tile), self._settings(query, key, _OF_QUERIES)
        _attention_of_queries[len(table.tiles) * heads,](
            *table, *given, logsumexp, *_strided(output, of_query), **settings
        )

        table, divided, count = self._key_table(_OF_KEYS.tile, heads=key_heads)
        settings = self._settings(query, key, _OF_KEYS)
        results = *_strided(of_key, of_value), logsumexp.new_empty(count, key_heads, 2, *settings["OWN"][:2])
        _attention_of_keys[len(table.tiles) * key_heads,](*table, *given, *results, **settings)
        _add_attention_parts[len(divided), key_heads](divided, *results, settings["OWN"], num_warps=8)
        return of_query, of_key, of_value

    def _settings(self, query: Tensor, key: Tensor, launch: _Launch) -> dict[str, Any]:
        """`OWN` and `READ` are the shapes of a program's tile and of a step: rows, columns, and the columns in use."""
        tokens, heads, width = query.shape
        columns = max(16, next_power_of_2(width))
        return {
            "tokens": tokens,
            "heads": heads,
            "sharing": heads // key.shape[1],
            "scale": self._scale,
            "window": self._window,
            "OWN": (launch.tile, columns, width),
            "READ": (launch.step, columns, width),
            "num_warps": launch.warps,
            "num_stages": launch.stages,
        }


def _empty_by_head(tensor: Tensor) -> Tensor:
    """Compiled code takes its gradients head by head, and would copy any others (torch 2.11, 2.13)."""
    tokens, heads, width = tensor.shape
    return tensor.new_empty(heads, tokens, width).transpose(0, 1)


def _strided(*tensors: Tensor) -> list[tuple[Tensor, int, int]]:
    return [(tensor, tensor.stride(0), tensor.stride(1)) for tensor in tensors]


_kernel = triton.jit(do_not_specialize=["tokens", "heads", "sharing"])


@triton.jit
def _places(strided: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Pointers to one head of the tokens from `start`, and the mask of those in use."""
    tensor, token_stride, head_stride = strided
    rows, columns = tl.arange(0, SHAPE[0])[:, None], tl.arange(0, SHAPE[1])[None, :]
    first = tensor + tl.cast(start, tl.int64) * token_stride + head.to(tl.int64) * head_stride
    used = rows < stop - start
    if SHAPE[2] < SHAPE[1]:
        used &= columns < SHAPE[2]
    return first + (rows * token_stride + columns), used


@triton.jit
def _load(strided: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    places, used = _places(strided, head, start, stop, SHAPE)
    return tl.load(places, used, 0.0)


@triton.jit
def _store(
    strided: tl.tuple, head: tl.tensor, start: tl.tensor, stop: tl.tensor, SHAPE: tl.constexpr, values: tl.tensor
) -> None:
    places, used = _places(strided, head, start, stop, SHAPE)
    tl.store(places, values, used)


@triton.jit
def _three(row: tl.tensor) -> tl.tuple:
    return tl.load(row), tl.load(row + 1), tl.load(row + 2)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, onto, input_precision="ieee")


@triton.jit
def _visible(queries: tl.tensor, keys: tl.tensor, gap: tl.tensor, window: tl.tensor) -> tl.tensor:
    """Whether the queries at these places see the keys at those."""
    visible = keys <= queries
    if window is not None:
        visible &= keys > queries - gap - window
    return visible


@triton.jit
def _scores(
    queries: tl.tensor,
    keys: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    last: tl.tensor,
    gap: tl.tensor,
    window: tl.tensor,
) -> tl.tensor:
    """Unscaled [queries from `row`, keys from `column`], in a range that ends at `last`. Most steps need no mask."""
    scores = _dot(queries, tl.trans(keys))
    on_edge = column + keys.shape[0] > tl.minimum(last, row + 1)
    if window is not None:
        on_edge |= column < row + queries.shape[0] - gap - window
    if on_edge:
        rows, columns = row + tl.arange(0, queries.shape[0])[:, None], column + tl.arange(0, keys.shape[0])[None, :]
        scores = tl.where(_visible(rows, columns, gap, window) & (columns < last), scores, float("-inf"))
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
    heads: tl.tensor,
    sharing: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    OWN: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    """One head of a tile of queries, by a running softmax in base 2."""
    tile, head = tiles + tl.program_id(0) // heads * 5, tl.program_id(0) % heads
    start, stop, first_range = _three(tile)
    queries, factor = _load(query, head, start, stop, OWN), scale * _LOG2_E
    # The top starts finite, as a window may hide all of a step's keys from a query.
    top, total = tl.full([queries.shape[0]], -1e30, tl.float32), tl.zeros([queries.shape[0]], tl.float32)
    summed = tl.zeros(queries.shape, tl.float32)
    for index in range(first_range, tl.load(tile + 3)):
        first, last, gap = _three(ranges + index * 3)
        for column in range(first, last, READ[0]):
            keys = _load(key, head // sharing, column, last, READ)
            scores = _scores(queries, keys, start, column, last, gap, window)
            higher = tl.maximum(top, tl.max(scores, 1) * factor)
            weights, fading = tl.exp2(scores * factor - higher[:, None]), tl.exp2(top - higher)
            summed = _dot(weights, _load(value, head // sharing, column, last, READ), summed * fading[:, None])
            top, total = higher, total * fading + tl.sum(weights, 1)
    rows = start + tl.arange(0, OWN[0])
    total = tl.where(rows < stop, total, 1.0)
    _store(output, head, start, stop, OWN, summed * (1 / total)[:, None])
    tl.store(logsumexp + head * tokens + rows, (top + tl.log2(total)) / _LOG2_E, rows < stop)


@_kernel
def _attention_of_queries(
    tiles: tl.tensor,
    ranges: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    gradient: tl.tuple,
    statistics: tl.tensor,
    logsumexp: tl.tensor,
    output: tl.tuple,
    of_query: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    OWN: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    """The gradient of one head of a tile of queries.

    It leaves `statistics` [heads, tokens, 2]: the log-sum-exp in base 2, and the mean of the weights' gradients.
    """
    tile, head = tiles + tl.program_id(0) // heads * 5, tl.program_id(0) % heads
    start, stop, first_range = _three(tile)
    queries, upstream = _load(query, head, start, stop, OWN), _load(gradient, head, start, stop, OWN)
    rows = start + tl.arange(0, OWN[0])
    total = tl.load(logsumexp + head * tokens + rows, rows < stop, 0.0) * _LOG2_E
    mean = tl.sum(upstream.to(tl.float32) * _load(output, head, start, stop, OWN).to(tl.float32), 1)
    tl.store(statistics + (head * tokens + rows) * 2, total, rows < stop)
    tl.store(statistics + (head * tokens + rows) * 2 + 1, mean, rows < stop)
    summed = tl.zeros(queries.shape, tl.float32)
    for index in range(first_range, tl.load(tile + 3)):
        first, last, gap = _three(ranges + index * 3)
        for column in range(first, last, READ[0]):
            keys = _load(key, head // sharing, column, last, READ)
            of_weights = _dot(upstream, tl.trans(_load(value, head // sharing, column, last, READ)))
            scores = _scores(queries, keys, start, column, last, gap, window)
            weights = tl.exp2(scores * (scale * _LOG2_E) - total[:, None])
            summed = _dot(weights * (of_weights - mean[:, None]), keys, summed)
    _store(of_query, head, start, stop, OWN, summed * scale)


@triton.jit
def _pairs(first: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Both float32 halves of the pairs at `places`. One load of 64 bits takes fewer registers than two of 32."""
    bits = tl.load(first.to(tl.pointer_type(tl.int64)) + places, mask, 0)
    return bits.to(tl.int32).to(tl.float32, bitcast=True), (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@_kernel
def _attention_of_keys(
    tiles: tl.tensor,
    ranges: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    gradient: tl.tuple,
    statistics: tl.tensor,
    of_key: tl.tuple,
    of_value: tl.tuple,
    parts: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    OWN: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    """The gradients of one head of a tile of keys and values, from all the query heads that share it.

    Queries past the end of a range are read as zeros, as are their gradients, so they add nothing.
    """
    key_heads = heads // sharing
    tile, key_head = tiles + tl.program_id(0) // key_heads * 5, tl.program_id(0) % key_heads
    start, stop, first_range = _three(tile)
    keys, values = _load(key, key_head, start, stop, OWN), _load(value, key_head, start, stop, OWN)
    of_keys, of_values = tl.zeros(keys.shape, tl.float32), tl.zeros(keys.shape, tl.float32)
    for index in range(first_range, tl.load(tile + 3)):
        first, last, gap = _three(ranges + index * 3)
        steps = tl.cdiv(last - first, READ[0])
        for turn in range(steps * sharing):
            head, row = key_head * sharing + turn // steps, first + turn % steps * READ[0]
            rows = row + tl.arange(0, READ[0])
            queries, upstream = _load(query, head, row, last, READ), _load(gradient, head, row, last, READ)
            total, mean = _pairs(statistics, head * tokens + rows, rows < last)
            scores, of_weights = _dot(keys, tl.trans(queries)), _dot(values, tl.trans(upstream))
            visible = _visible(rows[None, :], start + tl.arange(0, OWN[0])[:, None], gap, window)
            weights = tl.exp2(tl.where(visible, scores * (scale * _LOG2_E) - total[None, :], float("-inf")))
            of_values = _dot(weights, upstream, of_values)
            of_keys = _dot(weights * (of_weights - mean[None, :]), queries, of_keys)
    part = tl.load(tile + 4)
    if part < 0:
        _store(of_key, key_head, start, stop, OWN, of_keys * scale)
        _store(of_value, key_head, start, stop, OWN, of_values)
    else:
        for_keys, for_values = _part(parts, part * key_heads + key_head, OWN)
        tl.store(for_keys, of_keys * scale)
        tl.store(for_values, of_values)


@triton.jit
def _part(parts: tl.tensor, index: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    """Pointers to one head of a part of a divided tile: to its keys' gradient, and to its values'."""
    first = parts + index.to(tl.int64) * (2 * OWN[0] * OWN[1])
    places = first + (tl.arange(0, OWN[0])[:, None] * OWN[1] + tl.arange(0, OWN[1])[None, :])
    return places, places + OWN[0] * OWN[1]


@triton.jit
def _add_attention_parts(
    divided: tl.tensor, of_key: tl.tuple, of_value: tl.tuple, parts: tl.tensor, OWN: tl.constexpr
) -> None:
    tile, head = divided + tl.program_id(0) * 4, tl.program_id(1)
    start, stop, first_part = _three(tile)
    for_keys, for_values = _part(parts, first_part * tl.num_programs(1) + head, OWN)
    of_keys, of_values = tl.load(for_keys), tl.load(for_values)
    for part in range(first_part + 1, tl.load(tile + 3)):
        for_keys, for_values = _part(parts, part * tl.num_programs(1) + head, OWN)
        of_keys += tl.load(for_keys)
        of_values += tl.load(for_values)
    _store(of_key, head, start, stop, OWN, of_keys)
    _store(of_value, head, start, stop, OWN, of_values)
