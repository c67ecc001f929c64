"""Attention kernels whose memory is linear in the tokens, on [tokens, heads, dim], with fewer heads for key and value.

A kernel keeps no scores. It returns each query's log-sum-exp, from which its backward pass computes them again.
A sink only adds to that sum, so no kernel has to know of sinks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from forge.config.env import has_compiler

TREE_WIDTH = 128
_MOST_ROWS, _LEAST_ROWS = 256, 32
_TILE_SCORES = {"cpu": 1 << 23, "cuda": 1 << 27}


class Kernel(Protocol):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """The output, the log-sum-exp in float32 [heads, queries], and whatever else `backward` needs."""

    def backward(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """The gradients of query, key and value. `saved` is those three, and then what `forward` returned."""


def run(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """The output of `kernel`, differentiable, with `sinks` [heads] in its softmax."""
    width = value.shape[-1]
    if width >= query.shape[-1]:
        return _WithSinks.apply(kernel, query, key, value, sinks)
    # torch's fused kernels take one width for all three.
    return _WithSinks.apply(kernel, query, key, F.pad(value, (0, query.shape[-1] - width)), sinks)[..., :width]


class _WithSinks(torch.autograd.Function):
    """Given the output and the log-sum-exp that include the sinks, a kernel's backward pass is exact as it is."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        output, logsumexp, *others = kernel.forward(query, key, value)
        if sinks is not None:
            logits = sinks.float()[:, None]
            output *= (logsumexp - logits).sigmoid().T[..., None]
            logsumexp = torch.logaddexp(logsumexp, logits).contiguous()
        ctx.kernel = kernel
        ctx.save_for_backward(sinks, query, key, value, output, logsumexp, *others)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        of_sinks = None
        if ctx.needs_input_grad[-1]:
            output, logsumexp = saved[3:5]
            weights = (sinks.float()[:, None] - logsumexp).exp()
            of_sinks = -(weights * (gradient * output).sum(-1, dtype=torch.float32).T).sum(1)
        return None, *ctx.kernel.backward(gradient.contiguous(), *saved), of_sinks


@cache
def has_tree_kernel(device: torch.device) -> bool:
    """Whether `TreeAttention` takes the place of `Flash`, up to `TREE_WIDTH`. Its tiles are sized for Hopper."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9 and has_compiler()


@dataclass(frozen=True)
class Flash:
    """Variable-length flash attention. Its causal mask is aligned to each sequence's last key.

    torch's public `varlen_attn` has another signature in 2.11 and in 2.13; these operators are what both call.
    """

    boundaries: Tensor
    """int32 [2, sequences + 1]: where each sequence's queries begin, and its keys."""
    most_queries: int
    most_keys: int
    scale: float
    window: int | None

    @staticmethod
    def serves(query: Tensor, value: Tensor, softcap: float | None) -> bool:
        return (
            query.is_cuda
            and query.dtype == torch.bfloat16
            and softcap is None
            and query.shape[-1] % 8 == 0
            and value.shape[-1] <= query.shape[-1] <= 256
            and torch.cuda.get_device_capability() >= (8, 0)
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.aten._flash_attention_forward(query, key, value, *self._arguments, False, **self._options)[:4]

    def backward(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        *tensors, rng_state, unused = saved
        return torch.ops.aten._flash_attention_backward(
            gradient, *tensors, *self._arguments, rng_state, unused, **self._options
        )

    @property
    def _arguments(self) -> tuple[Any, ...]:
        dropout, causal = 0.0, True
        return *self.boundaries, self.most_queries, self.most_keys, dropout, causal

    @property
    def _options(self) -> dict[str, float]:
        window = {} if self.window is None else {"window_size_left": self.window - 1, "window_size_right": 0}
        return {"scale": self.scale, **window}


class Tile(NamedTuple):
    """Consecutive queries, with all the keys that any of them sees."""

    keys: Tensor
    """The index of each key, none twice."""
    bias: Tensor
    """float32 [queries, keys]: 0 where the query sees the key, and -inf elsewhere."""


def tiles_of(query: Tensor, keys: Tensor, queries: int, window: int | None, causal: bool = True) -> Iterator[Tile]:
    """The tiles of a sequence whose last `queries` keys are its queries. `query` gives the heads and the device."""
    length = len(keys)
    reach = min(window or length, length)
    rows = min(queries, _MOST_ROWS, max(_LEAST_ROWS, _TILE_SCORES[query.device.type] // (query.shape[1] * reach)))
    # Each tile's bias is a view of this one, in which the first query's own key is column `behind`.
    behind = min(reach - 1, length - rows)
    filled = partial(torch.full, (rows, behind + (rows if causal else queries)), device=query.device)
    bias = filled(-torch.inf).triu_(behind + 1) if causal else filled(0.0)
    if reach < length:
        bias += filled(-torch.inf).tril_(behind - reach)
    start = length - queries
    # The short tile comes first, so that the largest grows in proportion to the keys.
    for stop in reversed(range(length, start, -rows)):
        first, last = max(0, start - behind), stop if causal else length
        yield Tile(keys[first:last], bias[: stop - start, behind + first - start : behind + last - start])
        start = stop


def bias_of(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


def joined(tiles: Sequence[Tile]) -> Tile:
    """One tile for the queries of several."""
    keys, columns = torch.cat([tile.keys for tile in tiles]).unique(return_inverse=True)
    apart = torch.block_diag(*(tile.bias == 0 for tile in tiles)).float()
    return Tile(keys, bias_of(apart.new_zeros(len(apart), len(keys)).index_add_(1, columns, apart) > 0))


@dataclass(frozen=True)
class Blockwise:
    """Attention one tile at a time, for any device, dtype, width and mask. The softmax is in float32."""

    tiles: Callable[[Tensor], Iterator[Tile]]
    """Makes the tiles of the queries that it is given, in order. Kept, their masks would be tokens x tokens."""
    scale: float
    softcap: float | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        logsumexp = query.new_empty(query.shape[:2], dtype=torch.float32)
        attend = self._fused if self._fuses(query, value) else self._unfused
        for rows, tile in self._placed(query):
            tensors = query[rows], key.index_select(0, tile.keys), value.index_select(0, tile.keys)
            output[rows], logsumexp[rows] = attend(*tensors, tile.bias)
        return output, logsumexp.T

    def backward(self, gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        query, key, value, output, logsumexp = saved
        of_query = torch.empty_like(query)
        of_key, of_value = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value))
        differentiate = self._fused_backward if self._fuses(query, value) else self._unfused_backward
        for rows, tile in self._placed(query):
            tensors = query[rows], key.index_select(0, tile.keys), value.index_select(0, tile.keys), output[rows]
            of_query[rows], keys, values = differentiate(gradient[rows], *tensors, logsumexp[:, rows], tile.bias)
            of_key.index_add_(0, tile.keys, keys)
            of_value.index_add_(0, tile.keys, values)
        return of_query, of_key, of_value

    def _placed(self, query: Tensor) -> Iterator[tuple[slice, Tile]]:
        stop = 0
        for tile in self.tiles(query):
            start, stop = stop, stop + len(tile.bias)
            yield slice(start, stop), tile

    def _fuses(self, query: Tensor, value: Tensor) -> bool:
        """Whether torch's CPU kernel serves. `scaled_dot_product_attention` calls it, but drops its log-sum-exp."""
        return query.is_cpu and self.softcap is None and query.shape[-1] == value.shape[-1]

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *map(_batched, (query, key, value)), attn_mask=bias, scale=self.scale
        )
        return _unbatched(output), _unbatched(logsumexp)

    def _fused_backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        *by_token, logsumexp, bias = tensors
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *map(_batched, by_token), logsumexp[None], 0.0, False, attn_mask=bias, scale=self.scale
        )
        return tuple(map(_unbatched, gradients))

    def _unfused(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(query, key).add_(bias)
        weights = scores.softmax(-1)
        # The highest weight is exp(the highest score - the log-sum-exp), which saves a second exp of every score.
        logsumexp = scores.amax(-1) - weights.amax(-1).log()
        return _unfolded(_product(weights.flatten(1, 2), value.transpose(0, 1)), len(query)), logsumexp.flatten(0, 1).T

    def _unfused_backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        gradient, query, key, value, _, logsumexp, bias = tensors
        scores = self._scores(query, key)
        weights = (scores + bias).flatten(1, 2).sub_(logsumexp.reshape(len(scores), -1, 1)).exp_()
        gradient, folded = (_folded(tensor, len(scores)) for tensor in (gradient, query))
        of_scores = _product(gradient, value.permute(1, 2, 0)).mul_(weights)
        # The sum equals gradient x output, which rounds differently and so would not cancel for a lone key.
        of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
        if self.softcap is not None:
            of_scores.addcmul_(of_scores, scores.flatten(1, 2).square_(), value=-(self.softcap**-2))
        of_query = _unfolded(_product(of_scores, key.transpose(0, 1)) * self.scale, len(query))
        of_key, of_value = _product(of_scores.mT, folded) * self.scale, _product(weights.mT, gradient)
        return of_query, of_key.transpose(0, 1), of_value.transpose(0, 1)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        """float32 [key heads, heads that share each, queries, keys]."""
        scores = _product(_folded(query, key.shape[1]), key.permute(1, 2, 0)).unflatten(1, (-1, len(query)))
        if self.softcap is None:
            return scores.mul_(self.scale)
        return scores.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)


def _batched(tensor: Tensor) -> Tensor:
    """In float32, as torch's CPU kernel would add up a key's gradients in bfloat16."""
    return tensor.float().transpose(0, 1)[None]


def _unbatched(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _folded(tensor: Tensor, key_heads: int) -> Tensor:
    """The heads that share a key head become its queries, so that no key is repeated."""
    return tensor.transpose(0, 1).reshape(key_heads, -1, tensor.shape[-1])


def _unfolded(tensor: Tensor, queries: int) -> Tensor:
    return tensor.view(-1, queries, tensor.shape[-1]).transpose(0, 1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product in float32. A GPU multiplies in the dtype of `right`, which is many times faster."""
    if right.is_cuda and right.dtype != torch.float32:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())
