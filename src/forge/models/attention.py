"""Forge's entry in transformers' attention interface, and attention over a packed micro-batch.

A forward pass is given an `Attention` object, which every layer calls. That is how one model serves
packed training and cached decoding with no model code here.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from forge.models.attention_kernels import (
    TREE_WIDTH,
    Blockwise,
    Flash,
    Kernel,
    Tile,
    has_tree_kernel,
    joined,
    run,
    tiles_of,
)
from forge.models.device import to_device
from forge.models.packing import Span

IMPLEMENTATION = "forge"
_JOINED_PRODUCTS = 1 << 20  # Queries x queries x heads x dim that take a CPU about as long as a call's overhead.
_JOINED_KEYS = 256  # A joined tile's mask is kept, so it must not grow with the prefix.


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] logits that take part in the softmax and add no value."""
    blocks: Tensor | None = None
    """[tokens] of the whole micro-batch: -1 for text, and a number for each image, which is a run within one span.

    A token also sees the later ones of its image. The window limits only how far back it sees, in an image too.
    """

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


def _by_token(tensor: Tensor) -> Tensor:
    """To [tokens, heads, dim]. The backward pass of indexing would fill a tensor with zeros first."""
    tensor = tensor.squeeze(0).transpose(0, 1)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()  # The fused kernels assume it.


class _Run(NamedTuple):
    """Consecutive queries of a span that are all text, or all of one image."""

    tokens: range
    keys: Tensor
    """The places of its sequence, up to its own last token."""
    causal: bool

    def shared_tile(self, rows: int) -> int | None:
        """The number of the tile of about `rows` queries that it shares with its neighbours, if it is short."""
        short = len(self.tokens) <= rows // 2 and len(self.keys) <= _JOINED_KEYS
        return self.tokens.start // rows if short else None


class PackedAttention:
    """Each span attends to its prefix, and causally to itself.

    Forge's own kernel reads the keys in place. For torch's they are gathered, which makes each span a whole sequence.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self._trees: dict[tuple[float, int | None], Kernel] = {}
        self._gathered: dict[int | None, _GatheredKeys] = {}
        self._runs: dict[Tensor | None, list[_Run]] = {}
        self._joined: dict[tuple[Tensor | None, int | None], list[_Run | Tile]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        query, key, value = map(_by_token, (query, key, value))
        if not Flash.serves(query, value, layer.softcap):
            runs = self._short_runs_joined(query, layer) if query.is_cpu else self._runs_of(layer.blocks)
            return _blockwise(query, key, value, layer, runs)[None]
        in_place = query.shape[-1] <= TREE_WIDTH and has_tree_kernel(query.device)
        output = (self._tree if in_place else self._flash)(query, key, value, layer)
        if layer.blocks is not None and (images := [one for one in self._runs_of(layer.blocks) if not one.causal]):
            rows = to_device(np.concatenate([image.tokens for image in images]), torch.long, self._device)
            output = output.index_copy(0, rows, _blockwise(query.index_select(0, rows), key, value, layer, images))
        return output[None]

    def _tree(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        from forge.models.tree_attention import TreeAttention

        if (kind := (layer.scale, layer.window)) not in self._trees:
            self._trees[kind] = TreeAttention(self._spans, *kind, self._device)
        return run(self._trees[kind], query, key, value, layer.sinks)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys = self._keys(layer.window)
        kernel = Flash(keys.boundaries, max(keys.queries), max(keys.lengths), layer.scale, layer.window)
        return run(kernel, query, _Gather.apply(key, keys), _Gather.apply(value, keys), layer.sinks)

    def _keys(self, window: int | None) -> "_GatheredKeys":
        if window not in self._gathered:
            self._gathered[window] = _GatheredKeys(self._spans, window, self._device)
        return self._gathered[window]

    def _runs_of(self, blocks: Tensor | None) -> list[_Run]:
        """The spans, cut where an image begins or ends. Reading `blocks` waits for the device, so it is done once."""
        if blocks not in self._runs:
            keys, runs = self._keys(None), []
            numbers = [-1] * sum(keys.queries) if blocks is None else blocks.tolist()
            for span, places in zip(self._spans, keys.sources.split(keys.lengths), strict=True):
                stop = span.tokens.start
                for number, tokens in groupby(numbers[stop : span.tokens.stop]):
                    start, stop = stop, stop + len(list(tokens))
                    runs.append(_Run(range(start, stop), places[: len(places) - span.tokens.stop + stop], number < 0))
            self._runs[blocks] = runs
        return self._runs[blocks]

    def _short_runs_joined(self, query: Tensor, layer: Layer) -> list[_Run | Tile]:
        """A call costs more than a short run's arithmetic, so neighbours share a tile, which later layers use too."""
        if (kind := (layer.blocks, layer.window)) not in self._joined:
            pieces = self._joined[kind] = []
            rows = math.isqrt(_JOINED_PRODUCTS // query[0].numel())
            for place, runs in groupby(self._runs_of(layer.blocks), lambda one: one.shared_tile(rows)):
                own = list(runs)
                pieces += own if place is None else [joined(list(_tiles(own, layer.window, query)))]
        return self._joined[kind]


def _tiles(runs: Iterable[_Run | Tile], window: int | None, query: Tensor) -> Iterator[Tile]:
    for one in runs:
        yield from [one] if isinstance(one, Tile) else tiles_of(query, one.keys, len(one.tokens), window, one.causal)


def _blockwise(query: Tensor, key: Tensor, value: Tensor, layer: Layer, runs: Sequence[_Run | Tile]) -> Tensor:
    kernel = Blockwise(partial(_tiles, runs, layer.window), layer.scale, layer.softcap)
    return run(kernel, query, key, value, layer.sinks)


class _GatheredKeys:
    """The keys of every span in turn, each behind as much of its prefix as `window` lets it see."""

    def __init__(self, spans: Sequence[Span], window: int | None, device: torch.device) -> None:
        places = [span.places[-(len(span.tokens) + window - 1) if window else 0 :] for span in spans]
        self.queries, self.lengths = [len(span.tokens) for span in spans], [len(own) for own in places]
        self.sources = to_device(np.concatenate(places), torch.long, device)
        """The token that each gathered key is a copy of."""

    @cached_property
    def boundaries(self) -> Tensor:
        both = [[0, *accumulate(lengths)] for lengths in (self.queries, self.lengths)]
        return to_device(both, torch.int32, self.sources.device)

    @cached_property
    def copies(self) -> tuple[Tensor, Tensor]:
        """The gathered keys in the order of their tokens, and where each token's begin among them."""
        tokens, places = self.sources.sort(stable=True)
        return places, torch.searchsorted(tokens, torch.arange(sum(self.queries), device=tokens.device))


class _Gather(torch.autograd.Function):
    """On a GPU, `index_select` would add a prompt's gradients slowly, in any order, and round after each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, keys: _GatheredKeys) -> Tensor:
        ctx.keys, ctx.shape = keys, rows.shape
        return rows.index_select(0, keys.sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        places, starts = ctx.keys.copies
        return F.embedding_bag(places, gradient.flatten(1), starts, mode="sum").view(ctx.shape), None


class MaskRequest:
    """Stands in for the mask. The model builds one for each kind of layer and hands it to the right ones."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self.window: int | None = arguments.get("local_size")

    def __getitem__(self, _: Any) -> "MaskRequest":
        """Gemma 4 takes the rows of the tokens that it wants logits for, which are all of them."""
        return self

    def allows(self, query: int, key: int) -> bool:
        zero = torch.zeros((), dtype=torch.long, device=self._arguments["device"])
        return bool(self._arguments["mask_function"](zero, zero, zero + query, zero + key))

    def build(self, implementation: str, queries: range, keys: int, first_key: int) -> Tensor:
        """The mask itself, as that implementation of attention takes it, for one sequence without padding."""
        sizes = {"q_length": len(queries), "q_offset": queries.start, "kv_length": keys, "kv_offset": first_key}
        whole = {"batch_size": 1, "attention_mask": None, "allow_is_causal_skip": False}
        return AttentionMaskInterface()[implementation](**self._arguments | sizes | whole)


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
    if extra or not isinstance(attention_mask, MaskRequest):
        raise NotImplementedError(f"its attention needs {', '.join(extra) or 'a mask of its own'}")
    layer = Layer(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, s_aux)
    return forge_attention(query, key, value, layer).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, MaskRequest)
