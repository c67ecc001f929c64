"""Dispatchers take tokens to their experts and bring the results back. This is what they share, and the plainest.

`TorchDispatcher` needs only torch. It is the reference for the others, and the NCCL baseline.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from forge.errors import RunError
from forge.moe.exchange import AllToAll


@dataclass(frozen=True)
class Layout:
    """What a dispatcher is built for. Rank r of `group` holds the r-th run of the experts."""

    num_experts: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    device: torch.device
    group: dist.ProcessGroup | None = None
    """The ranks that split the experts. With none, this rank holds every expert."""
    max_tokens: int = 0
    """The most that one rank is expected to dispatch at once. Only low-latency modes refuse more."""
    timeout_s: float = 600.0
    """How long a peer may keep an exchange waiting."""

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def ranks(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def own(self) -> range:
        """This rank's experts."""
        return range(self.rank * self.num_experts // self.ranks, (self.rank + 1) * self.num_experts // self.ranks)

    def require_room_for(self, tokens: int) -> None:
        """Refuse too many tokens in a low-latency mode, whose buffers cannot grow."""
        if tokens > self.max_tokens:
            raise RunError(f"low-latency dispatch is sized for {self.max_tokens} tokens a rank, and got {tokens}")


@dataclass(frozen=True)
class Dispatched:
    """What this rank's experts must compute: a row for each token and expert, sorted by expert.

    Rows after the counted ones are padding. They and their gradients may hold anything, and `combine` ignores them.
    """

    rows: Tensor
    """[rows, hidden]"""
    weights: Tensor
    """[rows]: the router's weight for each."""
    counts: Tensor
    """[own experts]: the rows of each."""
    route: Any
    """What `combine` needs to send the rows back."""


class Dispatcher(Protocol):
    """Both ways are collective and differentiable, and no token is dropped. One dispatcher serves many layers."""

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        """`tokens` is [tokens, hidden]; `experts` and `weights` are [tokens, top_k]."""

    def combine(self, rows: Tensor, route: Any, weights: Tensor | None = None) -> Tensor:
        """[tokens, hidden]: the float32 sum of each token's rows, times `weights` [rows], in the rows' dtype."""

    def check(self) -> None:
        """Wait for the device, and raise if an exchange has failed there. Call it before results are used."""


def count_tokens(experts: Tensor, num_experts: int) -> Tensor:
    """[experts]: how often each is chosen. Unlike `bincount`, it does not wait for the device."""
    chosen = experts.flatten().long()
    return chosen.new_zeros(num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))


def destinations(experts: Tensor, each: int, places: int) -> Tensor:
    """[tokens, places]: whether a token has an expert in each run of `each` experts."""
    return (experts[:, :, None] // each == torch.arange(places, device=experts.device)).any(1)


@dataclass(frozen=True)
class _Exchange:
    sent: list[int]
    received: list[int]
    order: Tensor
    """Sorts the received rows, which come by rank, by expert."""


@dataclass(frozen=True)
class _Route:
    shape: torch.Size
    order: Tensor
    """Sorts this rank's pairs of token and expert by expert."""
    counts: Tensor
    exchange: _Exchange | None


class TorchDispatcher:
    """Exchanges counts, then rows in a variable all-to-all. It runs on any backend."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._all_to_all = AllToAll(layout.group, layout.timeout_s) if layout.group else None

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        return self.send_rows(tokens, weights, self.exchange_counts(experts))

    def exchange_counts(self, experts: Tensor) -> _Route:
        """The first pass: learn where every row goes."""
        order = experts.flatten().argsort(stable=True)
        counts = count_tokens(experts, self._layout.num_experts)
        if self._all_to_all is None:
            return _Route(experts.shape, order, counts, None)

        outgoing = counts.view(self._layout.ranks, -1)  # [ranks, experts of each]
        incoming = self._all_to_all.counts(outgoing)
        sent, received = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
        own = torch.arange(incoming.shape[1], device=experts.device).repeat(len(incoming))
        by_expert = own.repeat_interleave(incoming.flatten(), output_size=sum(received)).argsort(stable=True)
        return _Route(experts.shape, order, incoming.sum(0), _Exchange(sent, received, by_expert))

    def send_rows(self, tokens: Tensor, weights: Tensor, route: _Route) -> Dispatched:
        """The second pass."""
        rows = tokens.index_select(0, route.order // route.shape[1])
        weights = weights.flatten().index_select(0, route.order)
        if exchange := route.exchange:
            rows, weights = _Send.apply(self._all_to_all, exchange.sent, exchange.received, rows, weights)
            rows, weights = rows.index_select(0, exchange.order), weights.index_select(0, exchange.order)
        return Dispatched(rows, weights, route.counts, route)

    def combine(self, rows: Tensor, route: _Route, weights: Tensor | None = None) -> Tensor:
        if weights is not None:
            rows = (rows * weights[:, None]).to(rows.dtype)
        if exchange := route.exchange:
            (rows,) = _Send.apply(self._all_to_all, exchange.received, exchange.sent, _unsorted(rows, exchange.order))
        by_token = _unsorted(rows, route.order).view(*route.shape, rows.shape[1])
        return by_token.sum(1, dtype=torch.float32).to(rows.dtype)

    def check(self) -> None:
        """There is nothing to check, as this dispatcher's exchanges raise where they fail."""


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy(0, order, rows)


class _Send(torch.autograd.Function):
    """One node for all the tensors, so that every rank runs their backward exchanges in the same order."""

    @staticmethod
    def forward(ctx: Any, way: AllToAll, sent: list[int], received: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = (way, received, sent)
        return tuple(way.rows(tensor, sent, received) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Send.apply(*ctx.way_back, *gradients)
