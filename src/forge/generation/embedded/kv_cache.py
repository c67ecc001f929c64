"""The embedded engine's keys and values: a slot for each token that it holds, in any order.

    table     row 1:  4 5 6 1 7       two samples of one prompt, which is in the slots 4, 5 and 6
              row 2:  4 5 6 2

Slot 0 and row 0 take what the padding of a CUDA graph writes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from forge.config.env import has_compiler
from forge.models.attention import Attention, Layer, PackedAttention, attend, visible_keys
from forge.models.device import to_device
from forge.models.packing import Span


@dataclass
class Entry:
    """A sequence in the cache."""

    row: int
    slots: list[int]


class KVCache:
    """Hands out the `Attention` for a forward pass. Layers are told apart by the order of their calls.

    It doubles as tokens come, up to `limit` of them.
    """

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        self._device = device
        self._limit = limit or math.inf
        self._tensors: list[Tensor] = []  # Key, value, key, value, ...: [slots, heads, dim]
        self._users = np.ones(1, np.int32)  # How many entries hold each slot.
        self._free_slots: list[int] = []
        self._free_rows: list[int] = []
        self.table = torch.zeros(1, 1, dtype=torch.int32, device=device)
        self.moves = 0
        """How often its memory has moved, which a CUDA graph must know."""
        self.reads_in_place = device.type == "cuda" and has_compiler()
        """A kernel reads the slots where they are. Otherwise every row is gathered to the length of the longest."""

    @property
    def capacity(self) -> int:
        return len(self._users) - 1

    @property
    def room(self) -> float:
        """How many more tokens it may hold."""
        return max(self._limit - self.capacity, 0) + len(self._free_slots)

    def prefill(self, spans: Sequence[Span], prompts: Sequence[Span], longest: int) -> tuple[Attention, list[Entry]]:
        """Attends over packed `spans`, and gives each of `prompts` an entry that may grow to `longest` tokens."""
        self._reserve_rows(len(prompts), longest)
        slots = self._take(sum(len(span.tokens) for span in spans))
        entries = [Entry(self._free_rows.pop(), [slots[i] for i in one.places]) for one in prompts]
        rows = np.zeros((len(entries), max(len(entry.slots) for entry in entries)), np.int32)
        for row, entry in zip(rows, entries, strict=True):
            row[: len(entry.slots)] = entry.slots
            self._users[entry.slots] += 1
        own = to_device([entry.row for entry in entries], torch.long, self._device)
        self.table[own, : rows.shape[1]] = to_device(rows, torch.int32, self._device)
        packed, places, calls = (
            PackedAttention(spans, self._device),
            to_device(slots, torch.long, self._device),
            count(),
        )

        def attention(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            for new in (key[0].transpose(0, 1), value[0].transpose(0, 1)):
                if (index := next(calls)) == len(self._tensors):
                    self._tensors.append(_zeros(new, len(self._users)))
                self._tensors[index][places] = new
            return packed(query, key, value, layer)

        return attention, entries

    def extend(self, entries: Sequence[Entry]) -> None:
        """Give each a slot for one more token."""
        slots = self._take(len(entries))
        self._users[slots] = 1
        for entry, slot in zip(entries, slots, strict=True):
            entry.slots.append(slot)

    def release(self, entry: Entry) -> None:
        slots = np.array(entry.slots)
        self._users[slots] -= 1
        self._free_slots += slots[self._users[slots] == 0].tolist()
        self._free_rows.append(entry.row)

    def decode(self, rows: Tensor, positions: Tensor, slots: Tensor, longest: int) -> Attention:
        """Attends from one new token in each of `rows`, at `positions`, all below `longest`, and kept in `slots`."""
        self.table[rows, positions] = slots.int()
        tensors = iter(self._tensors)
        masks: dict[tuple[int | None, bool], Tensor] = {}
        if self.reads_in_place:
            from forge.generation.decode_attention import DecodeAttention

            in_place = DecodeAttention(self.table, positions + 1, rows)
        else:
            gathered = self.table[rows, :longest].flatten()

        def attention(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            keys, values = next(tensors), next(tensors)
            keys[slots], values[slots] = key[:, :, 0], value[:, :, 0]
            if self.reads_in_place:
                return in_place(query[:, :, 0], keys[:, None], values[:, None], layer)[:, None]
            if (kind := (layer.window, layer.plain)) not in masks:
                visible = visible_keys(positions, longest, layer.window)[:, None, None]
                # As 0 and -inf, which torch would otherwise make of it in every layer.
                masks[kind] = visible.to(query.dtype).log() if layer.plain else visible
            # The query heads that share a key head become its queries, so the cache is read once.
            folded = query.reshape(len(rows), key.shape[1], -1, query.shape[-1])
            keys, values = (
                held.index_select(0, gathered).unflatten(0, (len(rows), -1)).transpose(1, 2) for held in (keys, values)
            )
            return attend(folded, keys, values, masks[kind], layer).reshape(len(rows), 1, query.shape[1], -1)

        return attention

    def _take(self, tokens: int) -> list[int]:
        if (lacking := tokens - len(self._free_slots)) > 0:
            held, size = len(self._users), 1 + int(max(min(2 * self.capacity, self._limit), self.capacity + lacking))
            for index, old in enumerate(self._tensors):
                self._tensors[index] = _zeros(old, size)
                self._tensors[index][:held] = old
            self._users = np.pad(self._users, (0, size - held))
            self._free_slots += reversed(range(held, size))
            self.moves += 1
        return [self._free_slots.pop() for _ in range(tokens)]

    def _reserve_rows(self, rows: int, longest: int) -> None:
        held, width = self.table.shape
        more = max(rows, held) if rows > len(self._free_rows) else 0
        wider = max(longest, 2 * width) - width if longest > width else 0
        if more or wider:
            self.table = torch.nn.functional.pad(self.table, (0, wider, 0, more))
            self._free_rows += range(held, held + more)
            self.moves += 1


def _zeros(like: Tensor, slots: int) -> Tensor:
    # Zeros, because a masked NaN would still spoil the sum.
    return like.new_zeros(slots, *like.shape[1:])
