"""Dispatch on the high-throughput kernels of DeepEP's `Buffer`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forge.moe.adapter import (
    Adapter,
    Dispatch,
    load_class,
    most_rows,
    padded,
    refusal,
    require_gpu_and_bfloat16,
    round_up,
)
from forge.moe.dispatcher import Dispatched, Layout, count_tokens
from forge.moe.exchange import ranks_per_host

_NAME = "deepep"
# What DeepEP compiles its kernels for.
_RANKS = (2, 4, 8, 16, 32, 64, 128, 144, 160)
_RANKS_PER_HOST = 8
_MAX_HIDDEN, _MAX_TOP_K, _MAX_OWN_EXPERTS = 7936, 32, 128
# A warp moves this many channels at a time.
_CHANNEL_MULTIPLE = 256
_NO_EXPERT = -1


class DeepEpDispatcher(Adapter):
    """Dispatches through DeepEP's `Buffer`.

    Its buffers are queues of a fixed size, through which any number of tokens pass.
    """

    def __init__(self, layout: Layout, low_latency: bool = False) -> None:
        require_gpu_and_bfloat16(_NAME, layout)
        for what, size, most in (
            ("channels", layout.hidden, _MAX_HIDDEN),
            ("experts for a token", layout.top_k, _MAX_TOP_K),
            ("experts on a rank", len(layout.own), _MAX_OWN_EXPERTS),
        ):
            if size > most:
                raise refusal(_NAME, f"takes at most {most} {what}, not {size}")
        buffer_class = load_class(_NAME, "Buffer", "main or hybrid-ep")
        if layout.ranks not in _RANKS:
            raise refusal(_NAME, f"needs trainer.parallelism.ep to be one of {_RANKS}, not {layout.ranks}")
        if ranks_per_host(layout.group) % min(layout.ranks, _RANKS_PER_HOST):
            raise refusal(_NAME, f"needs its ranks on one host, or {_RANKS_PER_HOST} on each: change the placement")
        if low_latency and layout.ranks > _RANKS_PER_HOST:
            raise refusal(_NAME, "has a low-latency mode only within a host")
        super().__init__(layout, low_latency)
        self._buffer = _build_buffer(buffer_class, layout)

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        self._longest(len(tokens))
        trip = _Trip(self._buffer, self._layout, experts, self._low_latency)
        rows, row_weights, counts = Dispatch.apply(trip, tokens, weights.float())
        return Dispatched(rows, row_weights.to(weights.dtype), counts, trip)


def _build_buffer(buffer_class: Any, layout: Layout) -> Any:
    ranks, token_bytes = layout.ranks, round_up(layout.hidden, _CHANNEL_MULTIPLE) * layout.dtype.itemsize
    configs = buffer_class.get_dispatch_config(ranks), buffer_class.get_combine_config(ranks)
    nvlink_bytes, rdma_bytes = max(config.get_nvl_buffer_size_hint(token_bytes, ranks) for config in configs), 0
    if ranks > _RANKS_PER_HOST:
        try:
            rdma_bytes = max(config.get_rdma_buffer_size_hint(token_bytes, ranks) for config in configs)
        except RuntimeError as error:
            raise refusal(_NAME, f"cannot span hosts ({error}): build deep_ep with NVSHMEM") from error
    try:
        return buffer_class(layout.group, nvlink_bytes, rdma_bytes)
    except (AssertionError, ImportError) as error:  # From its check of the links, which imports pynvml.
        raise refusal(_NAME, f"needs a GPU for each rank, NVLink between them and nvidia-ml-py ({error})") from error


@dataclass(frozen=True)
class Sorting:
    """DeepEP delivers a token once, however many of its experts are here. This makes a row for each, and undoes it."""

    experts: Tensor
    """[tokens, top_k]: among this rank's experts, or negative."""
    slots: Tensor
    """[rows]: each row's place in the flattened `experts`. Rows of padding come last, and point at negatives."""

    @staticmethod
    def by_expert(experts: Tensor, rows: int) -> "Sorting":
        return Sorting(experts, _negatives_last(experts.flatten())[:rows])

    def spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.slots // self.experts.shape[1])

    def spread_weights(self, weights: Tensor) -> Tensor:
        return weights.flatten().index_select(0, self.slots)

    def gather(self, rows: Tensor) -> Tensor:
        """Each token's sum. Unlike `index_add`, a bag adds in a fixed order and in float32."""
        if not len(rows):
            return rows.new_zeros(len(self.experts), rows.shape[1])
        here = self.experts >= 0
        by_token = _negatives_last(self.slots.where(here.flatten()[self.slots], -1))
        starts = torch.nn.functional.pad(here.sum(1).cumsum(0), (1, 0))  # The last bag takes the padding.
        return torch.nn.functional.embedding_bag(by_token, rows, starts, mode="sum")[:-1]

    def gather_weights(self, weights: Tensor) -> Tensor:
        """Zero for other ranks' experts, as DeepEP adds up what the ranks send back."""
        placed = weights.new_zeros(self.experts.numel()).index_copy_(0, self.slots, weights)
        return placed.view_as(self.experts).masked_fill_(self.experts < 0, 0)


def _negatives_last(keys: Tensor) -> Tensor:
    """The order of a stable sort."""
    return keys.masked_fill(keys < 0, torch.iinfo(keys.dtype).max).argsort(stable=True)


class _Trip:
    def __init__(self, buffer: Any, layout: Layout, experts: Tensor, low_latency: bool) -> None:
        self._buffer, self._layout, self._tokens, self._low_latency = buffer, layout, len(experts), low_latency
        self._experts = padded(experts.long(), max(len(experts), 1), value=_NO_EXPERT)
        self._shape = len(self._experts), round_up(layout.hidden, _CHANNEL_MULTIPLE)

    def start(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layout = self._layout
        by_rank, by_host, by_expert, goes_to_rank, _ = self._buffer.get_dispatch_layout(
            self._experts, layout.num_experts
        )
        tokens, experts, weights, counts, self._handle, _ = self._buffer.dispatch(
            padded(tokens, *self._shape),
            num_tokens_per_rank=by_rank,
            num_tokens_per_rdma_rank=by_host,
            is_token_in_rank=goes_to_rank,
            num_tokens_per_expert=by_expert,
            topk_idx=self._experts,
            topk_weights=padded(weights, len(self._experts)),
            num_worst_tokens=layout.ranks * max(layout.max_tokens, 1) if self._low_latency else 0,
        )
        self._sorting = Sorting.by_expert(experts, most_rows(layout) if self._low_latency else sum(counts))
        on_device = count_tokens(experts - _NO_EXPERT, len(layout.own) + 1)[1:]
        return self._rows(tokens), self._sorting.spread_weights(weights), on_device

    def out(self, tokens: Tensor) -> Tensor:
        return self._rows(self._buffer.dispatch(padded(tokens, *self._shape), handle=self._handle)[0])

    def back(self, rows: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        sums = self._sorting.gather(rows)
        tokens, weights, _ = self._buffer.combine(
            padded(sums, len(sums), self._shape[1]),
            self._handle,
            topk_weights=None if weights is None else self._sorting.gather_weights(weights),
        )
        tokens = tokens[: self._tokens, : self._layout.hidden].contiguous()
        return tokens, None if weights is None else weights[: self._tokens]

    def _rows(self, received: Tensor) -> Tensor:
        return self._sorting.spread(received[:, : self._layout.hidden])
