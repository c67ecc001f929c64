"""Context parallelism: each rank of a group runs the model on its own run of a micro-batch's tokens.

For attention the ranks trade their tokens of all heads for all tokens of their own heads (DeepSpeed-Ulysses), so spans,
shared prompts and windows work as on one rank, and every rank has equal work. Recurrences trade heads in the same way,
and convolutions channels. A layer that runs alone gets every rank's inputs, and runs up to this rank's last token.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from forge.errors import InputError
from forge.models.attention import Attention, Layer
from forge.models.mixers import MixerCall, PackedMixing
from forge.models.recurrence import Recurrence


class TokenSplit:
    """This rank's share of `length` tokens, which are padded at their end to a multiple of the group's size."""

    def __init__(self, length: int, group: dist.ProcessGroup) -> None:
        self._length = length
        self._group = group
        each = math.ceil(length / group.size())
        self.own = range(group.rank() * each, (group.rank() + 1) * each)
        self.rows = [min(index, length - 1) for index in self.own]
        """Which token each of this rank's inputs is. Padding repeats the last, and nothing attends to it."""

    def attention(self, attend: Attention) -> Attention:
        """Turn `attend`, which takes all the tokens, into attention that takes this rank's."""

        def attention(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            own, counts = self.heads(query.shape[1], "attention heads")
            if layer.sinks is not None:
                layer = replace(layer, sinks=layer.sinks[own])
            query, key, value = (self.by_heads(one, counts) for one in (query, key, value))
            return self.by_tokens(attend(query, key, value, layer), counts)

        return attention

    def heads(self, heads: int, name: str) -> tuple[slice, list[int]]:
        """This rank's heads, and how many each rank has."""
        rank, ranks = self._group.rank(), self._group.size()
        if heads < ranks:
            raise InputError(f"trainer.parallelism.cp={ranks} must be at most the model's {heads} {name}")
        edges = [heads * index // ranks for index in range(ranks + 1)]
        return slice(edges[rank], edges[rank + 1]), [end - start for start, end in pairwise(edges)]

    def by_heads(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """Trade [1, heads, own tokens, dim] for [1, own heads, tokens, dim]. `counts` are each rank's heads."""
        # Where a rank's heads end within those that share a key, that key is repeated.
        sharing = sum(counts) // tensor.shape[1]
        if (together := math.gcd(sharing, *counts)) < sharing:
            tensor = tensor.repeat_interleave(sharing // together, dim=1)
        counts = [count // together for count in counts]
        own, ranks = counts[self._group.rank()], len(counts)
        received = _AllToAll.apply(tensor[0], counts, [own] * ranks, self._group).unflatten(0, (ranks, own))
        return received.transpose(0, 1).flatten(1, 2)[None, :, : self._length]

    def by_tokens(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """Trade [1, tokens, own heads, dim] for [1, own tokens, heads, dim]."""
        own, ranks = counts[self._group.rank()], len(counts)
        padded = F.pad(tensor[0], (0, 0, 0, 0, 0, ranks * len(self.own) - self._length))
        outgoing = padded.unflatten(0, (ranks, -1)).transpose(1, 2).flatten(0, 1)
        return _AllToAll.apply(outgoing, [own] * ranks, counts, self._group).transpose(0, 1)[None]

    def gathered(self, tensor: Tensor) -> Tensor:
        """[1, tokens, ...] of [1, own tokens, ...]."""
        each = [1] * self._group.size()
        everyones = _AllToAll.apply(tensor.expand(len(each), *tensor.shape[1:]), each, each, self._group)
        return everyones.flatten(0, 1)[None, : self._length]

    def joined(self, values: Tensor, places: Tensor, length: int) -> Tensor:
        """[length]: every rank's `values` at its `places`.

        Only this rank's have a gradient, so if each rank differentiates the same loss, they sum to its gradient.
        """
        own = values.new_zeros(length).index_copy(0, places, values)
        everyones = own.detach().clone()
        dist.all_reduce(everyones, group=self._group)
        return own + everyones.index_fill(0, places, 0)


class SplitMixing:
    """Turns a `Mixing` that takes all the tokens into one that takes this rank's."""

    def __init__(self, whole: PackedMixing, split: TokenSplit) -> None:
        self._whole, self._split = whole, split

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        own, counts = self._split.heads(len(weight), "convolution channels")
        inputs = self._split.by_heads(inputs[..., None], counts)[..., 0]
        outputs = self._whole.convolve(inputs, weight[own], None if bias is None else bias[own])
        return self._split.by_tokens(outputs.mT[..., None], counts)[..., 0].mT

    def scan(self, inputs: Recurrence) -> Tensor:
        _, counts = self._split.heads(inputs.value.shape[1], "recurrent heads")
        traded = Recurrence(*(self._split.by_heads(one, counts) for one in inputs if one is not None))
        return self._split.by_tokens(self._whole.scan(traded), counts)

    def each_sequence(self, call: MixerCall) -> Tensor:
        rows = self._split.rows
        outputs = self._whole.each_sequence(call.mapped(self._split.gathered), range(rows[0], rows[-1] + 1))
        return F.pad(outputs, (0, 0, 0, len(rows) - outputs.shape[1]))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
