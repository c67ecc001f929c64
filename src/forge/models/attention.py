"""Forge's entry in transformers' attention interface, and attention over a packed micro-batch.

A forward pass is given an `Attention` object, which every layer calls. That is how one model serves
packed training and cached decoding with no model code here.

With context parallelism each rank of a group runs the model on its own run of a micro-batch's tokens. Only attention
looks across tokens. For it the ranks trade their tokens of all heads for all tokens of their own heads
(DeepSpeed-Ulysses), so spans, shared prompts and windows work as on one rank, and every rank has equal work.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from forge.errors import InputError
from forge.models.device import to_device
from forge.models.packing import Span

IMPLEMENTATION = "forge"


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] logits that take part in the softmax and add no value."""

    @property
    def plain(self) -> bool:
        """Whether torch's own kernels compute its softmax."""
        return self.softcap is None and self.sinks is None


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """[batch, heads, tokens, dim] in, with fewer heads for key and value; [batch, tokens, heads, dim] out."""


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, layer: Layer) -> Tensor:
    """Attention in [batch, heads, tokens, dim]; `visible` broadcasts to [batch, heads, queries, keys].

    For a plain layer it may also be what is added to the scores.
    """
    if layer.plain:
        return F.scaled_dot_product_attention(
            query, key, value, visible, scale=layer.scale, enable_gqa=query.shape[1] != key.shape[1]
        )
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = (query @ key.mT).float() * layer.scale
    if layer.softcap is not None:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        total = torch.logaddexp(total, layer.sinks.float().view(1, query.shape[1], -1, 1))
    return (scores - total).exp().to(value.dtype) @ value


def visible_keys(query_positions: Tensor, keys: int, window: int | None) -> Tensor:
    """[..., keys]: which of the positions 0 to `keys` - 1 each query may see."""
    distance = query_positions[..., None] - torch.arange(keys, device=query_positions.device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


class PackedAttention:
    """Each span's keys are gathered behind its prefix's, which makes it an ordinary causal sequence."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._device = device
        self._queries = [len(span.tokens) for span in spans]
        self._keys = [len(span.prefix) + len(span.tokens) for span in spans]
        self.sources = to_device(np.concatenate([span.places for span in spans]), torch.long, device)
        """The token that each gathered key is a copy of."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        # To [tokens, heads, dim]. The backward pass of indexing would fill a tensor with zeros first.
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        key, value = (_Gather.apply(tensor, self) for tensor in (key, value))
        kernel = self._flash if _flash_serves(query, value, layer) else self._span_by_span
        return kernel(query, key, value, layer)[None]

    def _span_by_span(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        outputs = []
        for q, k, v in zip(query.split(self._queries), key.split(self._keys), value.split(self._keys), strict=True):
            visible = visible_keys(torch.arange(len(k) - len(q), len(k), device=self._device), len(k), layer.window)
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
            outputs.append(attend(q, k, v, visible, layer)[0].transpose(0, 1))
        return torch.cat(outputs)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        width = value.shape[-1]
        if width < query.shape[-1]:
            value = F.pad(value, (0, query.shape[-1] - width))
        window = {} if layer.window is None else {"window_size_left": layer.window - 1, "window_size_right": 0}
        # torch's public `varlen_attn` has another signature in 2.11 and in 2.13; this is what both call.
        # Its causal mask is aligned to the last key, which is what a span behind a prefix needs.
        sizes = (*self._boundaries, max(self._queries), max(self._keys))
        output = torch.ops.aten._flash_attention_forward(
            query, key, value, *sizes, 0.0, True, False, scale=layer.scale, **window
        )[0]
        return output[..., :width]

    @cached_property
    def _boundaries(self) -> Tensor:
        both = [[0, *accumulate(lengths)] for lengths in (self._queries, self._keys)]
        return to_device(both, torch.int32, self._device)

    @cached_property
    def copies(self) -> tuple[Tensor, Tensor]:
        """The gathered keys in the order of their tokens, and where each token's begin among them."""
        tokens, places = self.sources.sort(stable=True)
        return places, torch.searchsorted(tokens, torch.arange(sum(self._queries), device=self._device))


class _Gather(torch.autograd.Function):
    """On a GPU, `index_select` would add a prompt's gradients slowly, in any order, and round after each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: PackedAttention) -> Tensor:
        ctx.packed, ctx.shape = packed, rows.shape
        return rows.index_select(0, packed.sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        places, starts = ctx.packed.copies
        return F.embedding_bag(places, gradient.flatten(1), starts, mode="sum").view(ctx.shape), None


def _flash_serves(query: Tensor, value: Tensor, layer: Layer) -> bool:
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and layer.plain
        and query.shape[-1] % 8 == 0
        and value.shape[-1] <= query.shape[-1] <= 256
        and torch.cuda.get_device_capability() >= (8, 0)
    )


class _Window:
    """Stands in for the mask. The model builds one for each kind of layer and hands it to the right ones."""

    def __init__(self, local_size: int | None = None, **_: Any) -> None:
        self.size = local_size


@torch.compiler.disable  # Its spans differ in every pass.
def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    forge_attention: Attention | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if forge_attention is None:
        raise NotImplementedError("its layers do not pass arguments on to attention")
    extra = {name for name, item in others.items() if isinstance(item, Tensor)} - {
        "position_ids",
        "cache_position",
    }
    if extra or not isinstance(attention_mask, _Window):
        raise NotImplementedError(f"its attention needs {', '.join(extra) or 'a mask of its own'}")
    layer = Layer(scaling or query.shape[-1] ** -0.5, attention_mask.size, softcap, s_aux)
    return forge_attention(query, key, value, layer).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, _Window)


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
            heads, rank, ranks = query.shape[1], self._group.rank(), self._group.size()
            if heads < ranks:
                raise InputError(f"trainer.parallelism.cp={ranks} must be at most the model's {heads} attention heads")
            edges = [heads * index // ranks for index in range(ranks + 1)]
            counts = [end - start for start, end in pairwise(edges)]
            # Where a rank's heads end within those that share a key, that key is repeated.
            sharing = heads // key.shape[1]
            together = math.gcd(sharing, *edges)
            if together < sharing:
                key, value = (tensor.repeat_interleave(sharing // together, dim=1) for tensor in (key, value))
            key, value = (self._by_heads(tensor, [n // together for n in counts]) for tensor in (key, value))
            if layer.sinks is not None:
                layer = replace(layer, sinks=layer.sinks[edges[rank] : edges[rank + 1]])
            return self._by_tokens(attend(self._by_heads(query, counts), key, value, layer), counts)

        return attention

    def _by_heads(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """Trade [1, heads, own tokens, dim] for [1, own heads, tokens, dim]. `counts` are each rank's heads."""
        own, ranks = counts[self._group.rank()], len(counts)
        received = _AllToAll.apply(tensor[0], counts, [own] * ranks, self._group).unflatten(0, (ranks, own))
        return received.transpose(0, 1).flatten(1, 2)[None, :, : self._length]

    def _by_tokens(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """Trade [1, tokens, own heads, dim] for [1, own tokens, heads, dim]."""
        own, ranks = counts[self._group.rank()], len(counts)
        padded = F.pad(tensor[0], (0, 0, 0, 0, 0, ranks * len(self.own) - self._length))
        outgoing = padded.unflatten(0, (ranks, -1)).transpose(1, 2).flatten(0, 1)
        return _AllToAll.apply(outgoing, [own] * ranks, counts, self._group).transpose(0, 1)[None]

    def joined(self, values: Tensor, places: Tensor, length: int) -> Tensor:
        """[length]: every rank's `values` at its `places`.

        Only this rank's have a gradient, so if each rank differentiates the same loss, they sum to its gradient.
        """
        own = values.new_zeros(length).index_copy(0, places, values)
        everyones = own.detach().clone()
        dist.all_reduce(everyones, group=self._group)
        return own + everyones.index_fill(0, places, 0)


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
