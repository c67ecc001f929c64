"""Forge's own dispatcher, on Triton kernels.

    tokens ─▶ once to each host ─▶ once to each rank there ─▶ a row for each expert

Results come back the same way, and are summed before each hop. A hop that the layout does not have is left out.

Between hosts a token crosses once to each that has one of its experts. It goes to the rank in the sender's own place
there, so each NIC talks only to its counterparts.

Within a host the ranks reach each other's memory. Each rank has a box with a slot for every token of every peer. A
token is written into the box of each rank that has one of its experts. That rank later puts its part of the result in
the same slot, where the sender reads it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forge.errors import InputError
from forge.moe import exchange
from forge.moe.dispatcher import Dispatched, Layout, destinations
from forge.moe.exchange import AllToAll, PeerTimeoutError, agree_on_name, share
from forge.moe.kernels.barrier import Barrier
from forge.moe.kernels.rows import ALIGNMENT, gather, quantize, sort_by_expert, spread, spread_fp8
from forge.weights import segments

# CUDA shares whole blocks of this size between processes.
_BLOCK_BYTES = 2 << 20
_HEADROOM = 1.25


@dataclass(frozen=True)
class HostRoute:
    positions: Tensor
    """[tokens, hosts]: each token's row among those that this rank sends, or -1."""
    sent: list[int]
    received: list[int]


class HostHop:
    """Every method is collective."""

    def __init__(self, layout: Layout, ranks_per_host: int) -> None:
        assert layout.group
        self._all_to_all = AllToAll(layout.group, layout.timeout_s)
        self._layout = layout
        self._hosts = layout.ranks // ranks_per_host
        self._counterparts = slice(layout.rank % ranks_per_host, None, ranks_per_host)

    def route(self, experts: Tensor) -> HostRoute:
        wanted = destinations(experts, self._layout.num_experts // self._hosts, self._hosts)
        rows = wanted.T.flatten().cumsum(0, dtype=torch.int32).view(self._hosts, len(experts)).T - 1
        outgoing = experts.new_zeros(self._layout.ranks, dtype=torch.int64)
        outgoing[self._counterparts] = wanted.sum(0)
        sent, received = torch.stack([outgoing, self._all_to_all.counts(outgoing)]).tolist()
        return HostRoute(torch.where(wanted, rows, -1).contiguous(), sent, received)

    def send(self, route: HostRoute, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The rows of `tensors` that come to this rank, from each host in turn."""
        copies = (spread(rows, route.positions, rows.new_empty(sum(route.sent), rows.shape[1])) for rows in tensors)
        return [self._all_to_all.rows(rows, route.sent, route.received) for rows in copies]

    def collect(self, route: HostRoute, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For each token, the sum of its hosts' rows of `tensors`."""
        parts = (self._all_to_all.rows(rows, route.received, route.sent) for rows in tensors)
        return [gather(rows, route.positions, rows.new_empty(len(route.positions), rows.shape[1])) for rows in parts]


@dataclass(frozen=True)
class PeerRoute:
    span: int
    """The slots of each sender."""
    positions: Tensor
    """[tokens, peers]: each token's slot in each box, or -1."""


class _PeerMemory:
    """Zeroed bytes on each of `peers`, mapped into all of them."""

    def __init__(self, layout: Layout, peers: range, name: str, nbytes: int) -> None:
        assert layout.group
        on_gpu = layout.device.type == "cuda"
        self._segment = segments.Segment(math.ceil(nbytes / _BLOCK_BYTES) * _BLOCK_BYTES, on_gpu)
        self.own = self._segment.tensor.zero_()
        if on_gpu:
            torch.cuda.synchronize()
        refs = share(layout.group, name, self._segment.ref, peers, layout.timeout_s)
        self.mapped = [segments.attach(ref) for ref in refs]
        share(
            layout.group, f"{name}/mapped", None, peers, layout.timeout_s
        )  # Until then no rank may let go of its own.
        shifts = [(memory.data_ptr() - self.own.data_ptr()) // ALIGNMENT for memory in self.mapped]
        self.shifts = torch.tensor(shifts, device=layout.device)


class PeerHop:
    """Every method is collective. Tensors that are in the box are valid until the next call."""

    def __init__(self, layout: Layout, size: int, low_latency: bool) -> None:
        """The peers are the run of `size` ranks that this one is in."""
        assert layout.group
        self._layout, self._group, self._low_latency = layout, layout.group, low_latency
        self._index = layout.rank % size
        self._peers = range(layout.rank - self._index, layout.rank - self._index + size)
        self._name = agree_on_name(layout.group)
        self._flags = _PeerMemory(layout, self._peers, f"{self._name}/flags", 16 * size)
        self._barrier = Barrier(self._flags.own, self._flags.shifts, self._index, layout.timeout_s)
        # On a GPU the box is outside torch's allocator, so it is made whole before activations take the memory.
        # A rank passes on the tokens of its counterpart on each host.
        reserved = low_latency or layout.device.type == "cuda"
        self._capacity = layout.max_tokens * (layout.ranks // size) if reserved else 0
        self._box = self._new_box()

    def dispatch(self, experts: Tensor, tensors: Sequence[Tensor]) -> tuple[PeerRoute, Tensor, list[Tensor]]:
        """Send each token's row of `tensors`. Returns the experts of each slot, -1 in empty ones, and its rows."""
        span, each = self._make_room(len(experts)), len(self._layout.own)
        slots = torch.arange(self._index * span, (self._index + 1) * span, dtype=torch.int32, device=experts.device)
        everywhere = slots[:, None].repeat(1, len(self._peers))
        wanted = destinations(experts - self._peers.start * each, each, len(self._peers))
        route = PeerRoute(span, torch.where(wanted, everywhere[: len(experts)], -1))

        chosen, *boxes = self._carve(route, [experts, *tensors])
        padded = torch.nn.functional.pad(experts, (0, 0, 0, span - len(experts)), value=-1)
        spread(padded, everywhere, chosen, self._box.shifts)
        return route, chosen, self._deliver(route, tensors, boxes)

    def send(self, route: PeerRoute, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Send other rows for the same tokens."""
        return self._deliver(route, tensors, self.open_box(route, tensors))

    def open_box(self, route: PeerRoute, like: Sequence[Tensor]) -> list[Tensor]:
        """A row in each slot for each of `like`, once no rank uses what the boxes held."""
        self._barrier.meet()
        return self._carve(route, like)

    def collect(self, route: PeerRoute, boxes: Sequence[Tensor]) -> list[Tensor]:
        """For each token, the sum of what its ranks have put into `open_box`'s rows."""
        self._barrier.meet()
        outputs = (box.new_empty(len(route.positions), box.shape[1]) for box in boxes)
        return [
            gather(box, route.positions, out, shifts=self._box.shifts) for box, out in zip(boxes, outputs, strict=True)
        ]

    def check(self) -> None:
        self._token_counts()

    def _deliver(self, route: PeerRoute, tensors: Sequence[Tensor], boxes: list[Tensor]) -> list[Tensor]:
        for tensor, box in zip(tensors, boxes, strict=True):
            spread(tensor, route.positions, box, self._box.shifts)
        self._barrier.meet()
        return boxes

    def _token_counts(self) -> list[int]:
        counts = self._barrier.values()
        if silent := [peer for peer, count in zip(self._peers, counts, strict=True) if count < 0]:
            raise PeerTimeoutError(self._group, silent, self._layout.timeout_s)
        return counts

    def _make_room(self, tokens: int) -> int:
        """Wait until the boxes are free, and return the slots that each sender gets."""
        if self._low_latency:
            self._layout.require_room_for(tokens)
        self._barrier.meet(tokens)
        if self._low_latency:
            return self._capacity
        span = max(self._token_counts())
        if span > self._capacity:
            self._capacity = math.ceil(span * _HEADROOM)
            # CUDA wants memory unmapped before its owner frees it. Every peer has done so once a new box is shared.
            self._box.mapped.clear()
            self._box = self._new_box()
        return span

    def _new_box(self) -> _PeerMemory:
        layout = self._layout
        # A token, or its FP8 bytes and their scales; its experts; their weights. Each of the four starts aligned.
        slot_bytes = layout.hidden * layout.dtype.itemsize + 4 + layout.top_k * (8 + 4)
        nbytes = len(self._peers) * self._capacity * slot_bytes + 4 * ALIGNMENT
        return _PeerMemory(layout, self._peers, f"{self._name}/box{self._capacity}", nbytes)

    def _carve(self, route: PeerRoute, like: Sequence[Tensor]) -> list[Tensor]:
        slots, start, parts = len(self._peers) * route.span, 0, []
        for tensor in like:
            nbytes = slots * tensor.shape[1] * tensor.itemsize
            parts.append(self._box.own[start : start + nbytes].view(tensor.dtype).view(slots, tensor.shape[1]))
            start += math.ceil(nbytes / ALIGNMENT) * ALIGNMENT
        return parts


@dataclass(frozen=True)
class _Route:
    hosts: HostRoute | None
    peers: PeerRoute | None
    positions: Tensor
    """[tokens that arrived, top_k]: each one's row for each of its experts, or -1 for those of other ranks."""
    rows: int


class FusedDispatcher:
    def __init__(
        self, layout: Layout, fp8: bool = False, low_latency: bool = False, ranks_per_host: int | None = None
    ) -> None:
        """With `low_latency` no call waits for the device. `ranks_per_host` overrides what the hosts' names say."""
        size = ranks_per_host or exchange.ranks_per_host(layout.group)
        if low_latency and size < layout.ranks:
            raise InputError(
                f"trainer.backend.low_latency=true works within a host, and the {layout.ranks} ranks that split the "
                f"experts are on {layout.ranks // size}; turn it off, or set trainer.parallelism.ep={size}"
            )
        if fp8 and layout.device.type == "cuda" and torch.cuda.get_device_capability(layout.device) < (8, 9):
            raise InputError("trainer.backend.fp8_dispatch=true needs a GPU with FP8: Ada, Hopper or later")
        self._layout = layout
        self._fp8 = fp8
        # With one rank every pair has a row here, so the count is known without asking the device.
        self._counts_rows = layout.ranks > 1 and not low_latency
        self._hosts = HostHop(layout, size) if size < layout.ranks else None
        self._peers = PeerHop(layout, size, low_latency) if size > 1 else None

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        return Dispatched(*_Dispatch.apply(self, tokens, experts, weights))

    def combine(self, rows: Tensor, route: _Route, weights: Tensor | None = None) -> Tensor:
        return _Combine.apply(self, rows, route, weights)

    def check(self) -> None:
        if self._peers:
            self._peers.check()

    def _route_and_send(
        self, tokens: Tensor, experts: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, _Route]:
        tensors = [weights, *(quantize(tokens) if self._fp8 else [tokens])]
        hosts = peers = None
        if self._hosts:
            hosts = self._hosts.route(experts)
            experts, *tensors = self._hosts.send(hosts, [experts, *tensors])
        if self._peers:
            peers, experts, tensors = self._peers.dispatch(experts, tensors)
        positions, weights, counts = sort_by_expert(experts, tensors[0], self._layout.own)
        if self._counts_rows:
            weights = weights[: int(counts.sum())]
            self.check()
        rows = tokens.new_empty(len(weights), tokens.shape[1])
        if self._fp8:
            spread_fp8(tensors[1], tensors[2], positions, rows)
        else:
            spread(tensors[1], positions, rows)
        return rows, weights, counts, _Route(hosts, peers, positions, len(rows))

    def _send(self, route: _Route, tokens: Tensor) -> Tensor:
        """Other values of the same tokens, as rows."""
        if self._hosts and route.hosts:
            (tokens,) = self._hosts.send(route.hosts, [tokens])
        if self._peers and route.peers:
            (tokens,) = self._peers.send(route.peers, [tokens])
        return spread(tokens, route.positions, tokens.new_empty(route.rows, tokens.shape[1]))

    def _bring_back(
        self, route: _Route, rows: Tensor, weights: Tensor | None = None, scalars: Tensor | None = None
    ) -> list[Tensor]:
        """The sum of each token's `rows`; and with `scalars` [rows], each token's own as [tokens, top_k]."""
        like = [rows] if scalars is None else [rows, scalars.new_empty(0, route.positions.shape[1])]
        if self._peers and route.peers:
            sums = self._peers.open_box(route.peers, like)
        else:
            sums = [tensor.new_empty(len(route.positions), tensor.shape[1]) for tensor in like]
        gather(rows, route.positions, sums[0], weights)
        if scalars is not None:
            gather(scalars[:, None], route.positions.view(-1, 1), sums[1].view(-1, 1))
        if self._peers and route.peers:
            sums = self._peers.collect(route.peers, sums)
        return self._hosts.collect(route.hosts, sums) if self._hosts and route.hosts else sums


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way: FusedDispatcher, tokens: Tensor, experts: Tensor, weights: Tensor) -> tuple[Any, ...]:
        rows, weights, counts, route = way._route_and_send(tokens, experts, weights)
        ctx.way, ctx.route = way, route
        return rows, weights, counts, route

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_weights: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        # Gradients travel at full precision, and pass straight through the rounding to FP8.
        of_tokens, of_weights = ctx.way._bring_back(ctx.route, of_rows, scalars=of_weights)
        return None, of_tokens, None, of_weights


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way: FusedDispatcher, rows: Tensor, route: _Route, weights: Tensor | None) -> Tensor:
        ctx.way, ctx.route, ctx.weighted = way, route, weights is not None
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        return way._bring_back(route, rows, weights)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Unpacking may recompute the block, whose exchanges must not fall inside this one.
        saved = ctx.saved_tensors
        of_rows = ctx.way._send(ctx.route, gradient)
        if not ctx.weighted:
            return None, of_rows, None, None
        rows, weights = saved
        of_weights = (of_rows * rows).sum(1, dtype=torch.float32).to(weights.dtype)
        return None, of_rows.mul_(weights[:, None]), None, of_weights
