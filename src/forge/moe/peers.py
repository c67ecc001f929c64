"""The hop between the ranks of a host, through each other's memory.

Each rank has a box with a slot for every token of every peer. A token is written into the box of each rank that
has one of its experts. That rank later puts its part of the result in the same slot, where the sender reads it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forge.moe.dispatcher import Layout, destinations
from forge.moe.exchange import PeerTimeoutError, agree_on_name, share
from forge.moe.kernels.barrier import Barrier
from forge.moe.kernels.rows import ALIGNMENT, gather, spread
from forge.weights import segments

# CUDA shares whole blocks of this size between processes.
_BLOCK_BYTES = 2 << 20
_HEADROOM = 1.25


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
