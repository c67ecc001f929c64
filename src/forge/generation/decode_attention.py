"""Attention from one new token of each sequence to a paged cache, which reads a shared prefix once for its group.

It is one launch of a Triton kernel. A program takes one key head over one part of the `Schedule`, and leaves a partial
result for each of the part's queries. Whichever program is the last for a query merges that query's partial results.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.generation.decode_schedule import PART_FIELDS, Schedule, schedule
from forge.models.attention import Layer
from forge.moe.kernels import cdiv, next_power_of_2

_LEAST = 16  # Of each side of a `tl.dot`.
_TEAM = 8
# What a program keeps in registers: the bytes of a team's queries, and the numbers that it merges at once.
_QUERY_BYTES, _MERGED = 16 << 10, 4 << 10
_PROGRAMS_AN_SM = 4
# The bytes of a tile of keys and the stages of its pipeline, by whether a team has 64 lanes. Tuned on an H100.
_PIPELINES = {False: (32 << 10, 2), True: (16 << 10, 5)}
# Those take up to this much shared memory. GPUs with less, such as the T4 and Ada's, get a small pipeline.
_AMPLE_SHARED_BYTES, _SMALL_PIPELINE = 160 << 10, (16 << 10, 2)
_LOG2_E = tl.constexpr(1.4426950408889634)


class DecodeAttention:
    """Serves the layers of one decode step that have the same table, one after another."""

    def __init__(self, table: Tensor, lengths: Tensor, rows: Tensor | None = None) -> None:
        """Sequence i has `lengths[i]` tokens, in the pages `table[rows[i]]`. One without tokens gets zeros."""
        self._table, self._lengths, self._rows = table, lengths, rows
        self._schedules: dict[tuple[object, ...], tuple[Schedule, Tensor]] = {}

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, layer: Layer, output: Tensor | None = None
    ) -> Tensor:
        """[sequences, heads, dim] in and out. `keys` and `values` are [pages, tokens of a page, key heads, dim]."""
        (sequences, heads, key_width), (_, page, key_heads, value_width) = query.shape, values.shape
        query = query if query.stride(2) == 1 else query.contiguous()
        output = query.new_empty(sequences, heads, value_width) if output is None else output
        sharing = heads // key_heads
        own, key_block, value_block = (max(_LEAST, next_power_of_2(n)) for n in (sharing, key_width, value_width))
        row_bytes = max(key_block, value_block, 128) * keys.itemsize
        # In float32, which the tensor cores do not multiply, more lanes would spill registers.
        most = _QUERY_BYTES // row_bytes if keys.itemsize < 4 else own
        together = max(own, min(next_power_of_2(_TEAM * sharing), most))

        multiprocessors, shared_bytes = _resources(query.device)
        if (kind := (page, layer.window, together // sharing, key_heads, heads)) not in self._schedules:
            parts = cdiv(_PROGRAMS_AN_SM * multiprocessors, key_heads)
            planned = schedule(self._table, self._rows, self._lengths, page, layer.window, together // sharing, parts)
            self._schedules[kind] = planned, planned.parts.new_zeros(sequences, heads)
        planned, arrived = self._schedules[kind]
        means = query.new_empty(planned.most_partials, heads, value_width, dtype=torch.float32)
        logsumexps = query.new_empty(planned.most_partials, heads, dtype=torch.float32)
        tile_bytes, stages = _PIPELINES[together >= 64] if shared_bytes >= _AMPLE_SHARED_BYTES else _SMALL_PIPELINE

        _attend_in_decode[len(planned.parts) * key_heads,](
            *(query, keys, values, layer.sinks, output),
            *(planned.table, planned.parts, planned.teams, planned.partials, arrived, means, logsumexps),
            *(planned.table.stride(0), layer.scale, layer.softcap or 0),
            *(query.stride()[:2], keys.stride()[:3], values.stride()[:3], output.stride()[:2]),
            *(page, key_heads, sharing, key_width, value_width, key_block, value_block),
            *(own, together, next_power_of_2(sharing), _MERGED),
            max(_LEAST, tile_bytes // row_bytes),
            num_stages=stages,
        )
        return output


@cache
def _resources(device: torch.device) -> tuple[int, int]:
    """The number of multiprocessors, and the bytes of shared memory that a program may have."""
    if device.type != "cuda":  # Triton's interpreter.
        return 1, _AMPLE_SHARED_BYTES
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, getattr(properties, "shared_memory_per_block_optin", 0)  # NVIDIA only.


@triton.jit(do_not_specialize=["table_width"])
def _attend_in_decode(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    teams: tl.tensor,
    partials: tl.tensor,
    arrived: tl.tensor,
    means: tl.tensor,
    logsumexps: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    output_strides: tl.tuple,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    TOGETHER: tl.constexpr,
    SHARING_BLOCK: tl.constexpr,
    MERGED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`SHARING` query heads have each key head. A part has `OWN` lanes for one row's, or `TOGETHER` for a team's."""
    part, key_head = parts + tl.program_id(0) // KEY_HEADS * PART_FIELDS, tl.program_id(0) % KEY_HEADS
    row, team, in_table = tl.load(part), tl.load(part + 1), tl.load(part + 2)
    start, end, place = tl.load(part + 3), tl.load(part + 4), tl.load(part + 5)
    table += in_table.to(tl.int64) * table_width
    keys += key_head.to(tl.int64) * key_strides[2]
    values += key_head.to(tl.int64) * value_strides[2]
    HEADS: tl.constexpr = KEY_HEADS * SHARING

    for is_team in tl.static_range(2):
        if (team > 1) if is_team else (team == 1):
            mates = teams + row * (TOGETHER // SHARING)
            rows, heads, used = _lanes(row, mates, team, key_head, is_team, SHARING, TOGETHER if is_team else OWN)
            dims = tl.arange(0, KEY_BLOCK)[None, :]
            queries = query + (rows * query_strides[0] + heads * query_strides[1])[:, None] + dims
            queries = tl.load(queries, used[:, None] & (dims < KEY_WIDTH), 0.0)
            slots = (tl.load(partials + 2 * rows, used, 0) + place) * HEADS + heads
            mean, logsumexp = _attend(
                queries, keys, values, table, start, end, scale, key_strides, value_strides,
                SOFTCAP, PAGE, KEY_WIDTH, VALUE_WIDTH, VALUE_BLOCK, TILE,
            )  # fmt: skip
            dims = tl.arange(0, VALUE_BLOCK)[None, :]
            tl.store(means + slots[:, None] * VALUE_WIDTH + dims, mean, used[:, None] & (dims < VALUE_WIDTH))
            tl.store(logsumexps + slots, logsumexp, used)

            rows, heads, used = _lanes(
                row, mates, team, key_head, is_team, SHARING, TOGETHER if is_team else SHARING_BLOCK
            )
            _merge_if_last(
                rows, heads, used, sinks, output, partials, arrived, means, logsumexps, output_strides,
                HEADS, VALUE_WIDTH, VALUE_BLOCK, MERGED,
            )  # fmt: skip


@triton.jit
def _lanes(
    row: tl.tensor,
    mates: tl.tensor,
    team: tl.tensor,
    key_head: tl.tensor,
    IS_TEAM: tl.constexpr,
    SHARING: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The row and the query head of each lane, and whether it has any."""
    lanes = tl.arange(0, LANES)
    used = lanes < team * SHARING
    rows = tl.load(mates + lanes // SHARING, used, 0) if IS_TEAM else row + lanes * 0
    return rows, key_head * SHARING + lanes % SHARING, used


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The weighted mean of the values from `start` to `end`, and the log-sum-exp in base 2, by a running softmax."""
    key_dims, value_dims = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    top, total = tl.full([queries.shape[0]], -1e30, tl.float32), tl.zeros([queries.shape[0]], tl.float32)
    summed = tl.zeros([queries.shape[0], VALUE_BLOCK], tl.float32)
    for first in range(start, end, TILE):
        places = first + tl.arange(0, TILE)
        is_key = places < end
        pages, offsets = tl.load(table + places // PAGE, is_key, 0).to(tl.int64), places % PAGE
        tile = keys + (pages * key_strides[0] + offsets * key_strides[1])[:, None] + key_dims
        tile = tl.load(tile, is_key[:, None] & (key_dims < KEY_WIDTH), 0.0)
        held = values + (pages * value_strides[0] + offsets * value_strides[1])[:, None] + value_dims
        held = tl.load(held, is_key[:, None] & (value_dims < VALUE_WIDTH), 0.0)
        scores = tl.dot(queries, tl.trans(tile), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(is_key[None, :], scores * _LOG2_E, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        summed = tl.dot(weights.to(held.dtype), held, summed * fading[:, None], input_precision="ieee")
        top, total = higher, total * fading + tl.sum(weights, 1)
    total = tl.where(start < end, total, 1.0)
    return summed / total[:, None], top + tl.log2(total)


@triton.jit
def _merge_if_last(
    rows: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    arrived: tl.tensor,
    means: tl.tensor,
    logsumexps: tl.tensor,
    output_strides: tl.tuple,
    HEADS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    MERGED: tl.constexpr,
) -> None:
    first, number = tl.load(partials + 2 * rows, used, 0), tl.load(partials + 2 * rows + 1, used, 0)
    counters = arrived + rows * HEADS + heads
    tl.debug_barrier()  # Every thread has stored its share before any says so.
    is_last = used & (tl.atomic_add(counters, 1, used, sem="acq_rel") == number - 1)
    number = tl.where(is_last, number, 0)
    tl.debug_barrier()

    most = tl.max(number)
    if most > 0:
        merged = _merge(
            first[:, None], number[:, None], heads[:, None], most, sinks, means, logsumexps,
            HEADS, VALUE_WIDTH, VALUE_BLOCK, MERGED,
        )  # fmt: skip
        dims = tl.arange(0, VALUE_BLOCK)[None, :]
        results = output + rows[:, None] * output_strides[0] + heads[:, None] * output_strides[1] + dims
        tl.store(results, merged, is_last[:, None] & (dims < VALUE_WIDTH))
        tl.store(counters, 0, is_last)  # For the next layer.


@triton.jit
def _merge(
    first: tl.tensor,
    number: tl.tensor,
    heads: tl.tensor,
    most: tl.tensor,
    sinks: tl.tensor,
    means: tl.tensor,
    logsumexps: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    MERGED: tl.constexpr,
) -> tl.tensor:
    """Each lane's partial results, one by one in their own order.

    `tl.sum` would round by the number of lanes, and so by whether a team's program or a row's is the last.
    """
    LANES: tl.constexpr = heads.shape[0]
    AT_ONCE: tl.constexpr = max(1, min(32, MERGED // (LANES * VALUE_BLOCK)))
    dims = tl.arange(0, VALUE_BLOCK)[None, :]
    top, total = tl.full([LANES, 1], -1e30, tl.float32), tl.zeros([LANES, 1], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + heads).to(tl.float32) * _LOG2_E, total + 1
    summed = tl.zeros([LANES, VALUE_BLOCK], tl.float32)
    for done in range(0, most, AT_ONCE):
        loaded: tl.tuple = ()  # All are asked for before any is used, so that the loads overlap.
        for ahead in tl.static_range(AT_ONCE):
            slots, is_partial = (first + done + ahead) * HEADS + heads, done + ahead < number
            is_value = is_partial & (dims < VALUE_WIDTH)
            # Other multiprocessors wrote them, so they must not come from this one's own cache.
            log = tl.load(logsumexps + slots, is_partial, float("-inf"), cache_modifier=".cg")
            mean = tl.load(means + slots * VALUE_WIDTH + dims, is_value, 0.0, cache_modifier=".cg")
            loaded += ((log, mean),)
        for ahead in tl.static_range(AT_ONCE):
            log, mean = loaded[ahead]
            higher = tl.maximum(top, log)
            weight, fading = tl.exp2(log - higher), tl.exp2(top - higher)
            summed = tl.fma(summed, fading, weight * mean)
            top, total = higher, tl.fma(total, fading, weight)
    return summed / tl.where(number > 0, total, 1.0)
