"""Attention from one token of each sequence to keys that lie anywhere in the cache, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from forge.models.attention import Layer
from forge.moe.kernels import next_power_of_2

_TILE_BYTES = 16 << 10
_LEAST = 16  # Of each side of a `tl.dot`.


def attend_to_slots(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, rows: Tensor, positions: Tensor, layer: Layer
) -> Tensor:
    """[sequences, heads, dim] in and out. `table[row, :position + 1]` are a sequence's slots of `keys` and `values`."""
    (sequences, heads, key_width), (_, key_heads, value_width) = query.shape, values.shape
    output = query.new_empty(sequences, heads, value_width)
    blocks = [max(_LEAST, next_power_of_2(size)) for size in (heads // key_heads, key_width, value_width)]
    tile = min(128, max(_LEAST, _TILE_BYTES // (max(blocks[1:]) * keys.itemsize)))
    tensors = (query.contiguous(), keys, values, table, rows, positions, layer.sinks, output)
    sizes = (key_heads, heads // key_heads, key_width, value_width, *blocks, tile)
    _attend[sequences, key_heads](*tensors, table.stride(0), layer.scale, layer.window or 0, layer.softcap or 0, *sizes)
    return output


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["rows", "positions"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One key head of one sequence, with the query heads that share it, by a running softmax."""
    sequence, key_head = tl.program_id(0), tl.program_id(1)
    table += tl.load(rows + sequence) * table_width
    end = tl.load(positions + sequence).to(tl.int32) + 1
    start = tl.maximum(end - WINDOW, 0) if WINDOW > 0 else end * 0

    sharers, key_dims, value_dims = tl.arange(0, HEAD_BLOCK), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    heads, is_head = key_head * SHARING + sharers, sharers < SHARING
    in_key, in_value = key_dims[None, :] < KEY_WIDTH, value_dims[None, :] < VALUE_WIDTH
    own = (sequence * KEY_HEADS * SHARING + heads)[:, None]
    queries = tl.load(query + own * KEY_WIDTH + key_dims[None, :], is_head[:, None] & in_key, 0.0)

    top, total = tl.full([HEAD_BLOCK], float("-inf"), tl.float32), tl.zeros([HEAD_BLOCK], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + heads, is_head, 0.0).to(tl.float32), total + 1
    summed = tl.zeros([HEAD_BLOCK, VALUE_BLOCK], tl.float32)
    for first in range(start, end, TILE):
        places = first + tl.arange(0, TILE)
        slots = (tl.load(table + places, places < end, 0).to(tl.int64) * KEY_HEADS + key_head)[:, None]
        tile = tl.load(keys + slots * KEY_WIDTH + key_dims[None, :], in_key, 0.0)
        scores = tl.dot(queries, tl.trans(tile), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where((places < end)[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        held = tl.load(values + slots * VALUE_WIDTH + value_dims[None, :], in_value, 0.0)
        summed = summed * fading[:, None] + tl.dot(weights.to(held.dtype), held, input_precision="ieee")
        top, total = higher, total * fading + tl.sum(weights, 1)
    tl.store(output + own * VALUE_WIDTH + value_dims[None, :], summed / total[:, None], is_head[:, None] & in_value)
