"""The embedded engine's keys and values: a row for each running sample, with no gaps between rows."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from forge.training.attention import Attention, Layer, PackedAttention, attend, visible_keys
from forge.training.packing import Span


class KVCache:
    """Hands out the `Attention` for a forward pass. Layers are told apart by the order of their calls."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[Tensor] = []  # Key, value, key, value, ...: [rows, heads, tokens, dim]
        self.rows = self.tokens = 0

    def reserve(self, rows: int, tokens: int) -> bool:
        """Returns whether its memory has moved."""
        if rows <= self.rows and tokens <= self.tokens:
            return False
        held_rows, held_tokens = self.rows, self.tokens
        self.rows, self.tokens = max(rows, held_rows), max(tokens, held_tokens)
        for index, old in enumerate(self._tensors):
            self._tensors[index] = self._allocate(old)
            self._tensors[index][:held_rows, :, :held_tokens] = old
        return True

    def prefill(self, spans: Sequence[Span], prompts: Sequence[Span], rows: Sequence[range]) -> Attention:
        """Attends over packed `spans`, and copies the keys and values of each of `prompts` into all of its rows."""
        packed, calls = PackedAttention(spans, self._device), count()
        places = torch.tensor([i for prompt in prompts for i in (*prompt.prefix, *prompt.tokens)], device=self._device)
        lengths = [len(prompt.prefix) + len(prompt.tokens) for prompt in prompts]

        def attention(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            for new in (key, value):
                if (index := next(calls)) == len(self._tensors):
                    self._tensors.append(self._allocate(new))
                for prompt, own in zip(new.index_select(2, places).split(lengths, 2), rows, strict=True):
                    self._tensors[index][own.start : own.stop, :, : prompt.shape[2]] = prompt
            return packed(query, key, value, layer)

        return attention

    def decode(self, positions: Tensor, longest: int) -> Attention:
        """Attends from one new token in each of the first rows, at `positions`, all below `longest`."""
        rows, tensors = torch.arange(len(positions), device=self._device), iter(self._tensors)
        masks: dict[tuple[int | None, bool], Tensor] = {}

        def attention(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            keys, values = next(tensors), next(tensors)
            keys[rows, :, positions], values[rows, :, positions] = key[:, :, 0], value[:, :, 0]
            if (kind := (layer.window, layer.plain)) not in masks:
                visible = visible_keys(positions, longest, layer.window)[:, None, None]
                # As 0 and -inf, which torch would otherwise make of it in every layer.
                masks[kind] = visible.to(query.dtype).log() if layer.plain else visible
            # The query heads that share a key head become its queries, so the cache is read once.
            folded = query.reshape(len(rows), key.shape[1], -1, query.shape[-1])
            keys, values = keys[: len(rows), :, :longest], values[: len(rows), :, :longest]
            output = attend(folded, keys, values, masks[kind], layer)
            return output.reshape(len(rows), 1, query.shape[1], -1)

        return attention

    def move(self, sources: list[int], targets: list[int]) -> None:
        source, target = (torch.tensor(rows, device=self._device) for rows in (sources, targets))
        for tensor in self._tensors:
            tensor[target] = tensor[source]

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a masked NaN would still spoil the sum.
        return like.new_zeros(self.rows, like.shape[1], self.tokens, like.shape[3])
