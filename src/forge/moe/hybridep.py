"""Dispatch on DeepEP's `HybridEPBuffer`. Its non-blocking mode drops what does not fit, so it gets room for all."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from forge.errors import RunError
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
from forge.moe.dispatcher import Dispatched, Layout
from forge.moe.exchange import gather_objects

_NAME = "hybridep"
TOKEN_MULTIPLE = 64
"""Each context-parallel rank's tokens are padded to a multiple of this."""
_CHANNEL_MULTIPLE, _EXPERT_MULTIPLE = 16, 4
_LEAST_CAPACITY = 512
# With fewer, the library aborts over a buffer of no bytes.
_LEAST_CHANNELS = 128
# Set by the depth of an InfiniBand queue.
_MAX_TOKENS_ACROSS_HOSTS = 21824
# Nothing runs beside an exchange, so on one host it may take far more than the library's default of 24.
_SMS = 108
# The library does not say how it was built, and aborts if it cannot span hosts. Only such a build holds this text.
_SINGLE_HOST_BUILD = b"Multi-node support is not enabled"


class HybridEpDispatcher(Adapter):
    """All ranks must send as many tokens, so each pads its own to the longest, rounded up to `multiple`."""

    def __init__(self, layout: Layout, multiple: int = TOKEN_MULTIPLE, low_latency: bool = False) -> None:
        if multiple <= 0 or multiple % TOKEN_MULTIPLE:
            raise refusal(_NAME, f"pads to a multiple of {TOKEN_MULTIPLE} tokens, which {multiple} is not")
        require_gpu_and_bfloat16(_NAME, layout)
        if layout.hidden % _CHANNEL_MULTIPLE:
            raise refusal(_NAME, f"needs a hidden size that {_CHANNEL_MULTIPLE} divides, not {layout.hidden}")
        if layout.hidden < _LEAST_CHANNELS:
            raise refusal(_NAME, f"needs a hidden size of at least {_LEAST_CHANNELS}, not {layout.hidden}")
        self._buffer_class = load_class(_NAME, "HybridEPBuffer", "hybrid-ep")
        if torch.cuda.get_device_capability(layout.device) < (9, 0):
            raise refusal(_NAME, f"needs a Hopper GPU or later, not {torch.cuda.get_device_name(layout.device)}")
        if not Path(os.environ.get("CUDA_HOME", "") + "/bin/nvcc").exists():
            raise refusal(_NAME, "compiles its kernels as it runs: set CUDA_HOME to a toolkit that has bin/nvcc")
        super().__init__(layout, low_latency)
        self._multiple = multiple
        self._group = layout.group or _group_of_one()
        self._spans_hosts = _spans_hosts(layout, self._group)
        if self._spans_hosts and low_latency:
            raise refusal(_NAME, "has a low-latency mode only within a host")
        if self._spans_hosts and round_up(layout.max_tokens, multiple) > _MAX_TOKENS_ACROSS_HOSTS:
            raise refusal(_NAME, _too_many(layout.max_tokens))
        # Outgrown buffers stay: earlier routes go back through them, and a peer may still be reading one.
        self._buffers: list[Any] = []
        self._grow(round_up(max(layout.max_tokens, _LEAST_CAPACITY), multiple))

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        length = round_up(self._longest(len(tokens)), self._multiple)
        if length > self._capacity:
            if self._spans_hosts and length > _MAX_TOKENS_ACROSS_HOSTS:
                raise RunError(f"trainer.backend.dispatcher={_NAME} {_too_many(length)}")
            self._grow(max(length, 2 * self._capacity))  # Each size compiles kernels of its own.
        chosen, dense_weights = dense_routing(experts, weights, length, self._layout.num_experts)
        trip = _Trip(self._buffers[-1], chosen, len(tokens), most_rows(self._layout) if self._low_latency else None)
        rows, row_weights, counts = Dispatch.apply(trip, tokens, dense_weights)
        return Dispatched(rows, row_weights.to(weights.dtype), counts, trip)

    def _grow(self, capacity: int) -> None:
        layout = self._layout
        self._capacity = min(capacity, _MAX_TOKENS_ACROSS_HOSTS) if self._spans_hosts else capacity
        sms = min(_SMS, torch.cuda.get_device_properties(layout.device).multi_processor_count)
        buffer = self._buffer_class(
            self._group,
            hidden_dim=layout.hidden,
            max_num_of_tokens_per_rank=self._capacity,
            num_local_experts=len(layout.own),
            num_sms_dispatch_api=None if self._spans_hosts else sms,
            num_sms_combine_api=None if self._spans_hosts else sms,
            num_sms_preprocessing_api=sms,
            enable_custom_allgather=self._low_latency,  # Of the routing: a kernel, which a CUDA graph can hold.
        )
        self._buffers.append(buffer)


def dense_routing(experts: Tensor, weights: Tensor, length: int, num_experts: int) -> tuple[Tensor, Tensor]:
    """[length, experts] twice: whether a token goes to an expert, and its float32 weight. Padding goes nowhere.

    A token that names an expert twice gets one row, with the sum of both weights.
    """
    experts, shape = experts.long(), (length, num_experts)
    chosen = experts.new_zeros(shape, dtype=torch.bool).scatter_(1, experts, True)
    return chosen, weights.new_zeros(shape, dtype=torch.float32).scatter_add_(1, experts, weights.float())


def _too_many(tokens: int) -> str:
    return f"sends at most {_MAX_TOKENS_ACROSS_HOSTS} tokens a rank across hosts, not {tokens}: shrink micro-batches"


def _group_of_one() -> dist.ProcessGroup:
    """The library gathers the routing over a group even when it is alone, and gloo would copy it to the host."""
    if not dist.is_initialized():
        raise refusal(_NAME, "needs a process group even on one rank: call torch.distributed.init_process_group")
    return dist.new_group([dist.get_rank()], backend="nccl", use_local_synchronization=True)


def _spans_hosts(layout: Layout, group: dist.ProcessGroup) -> bool:
    """Whether tokens must cross the network. Hosts that NVLink joins count as one, as they do for the library."""
    extension: Any = import_module("hybrid_ep_cpp")
    reachable = extension.ExtendedMemoryAllocator().detect_accessible_ranks(group)
    sizes = gather_objects(layout.group, int(os.environ.get("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", reachable)))
    per_host = sizes[0]
    if set(sizes) != {per_host} or layout.ranks % per_host:
        raise refusal(_NAME, f"needs as many ranks on each host, and its ranks see {sizes}: change the placement")
    if (experts := per_host * len(layout.own)) % _EXPERT_MULTIPLE:
        raise refusal(_NAME, f"needs a multiple of {_EXPERT_MULTIPLE} experts on each host, not {experts}")
    if per_host == layout.ranks:
        return False
    if any(gather_objects(group, _SINGLE_HOST_BUILD in Path(extension.__file__).read_bytes())):
        raise refusal(_NAME, f"must span {layout.ranks // per_host} hosts: build deep_ep with HYBRID_EP_MULTINODE=1")
    return True


class _Trip:
    def __init__(self, buffer: Any, chosen: Tensor, tokens: int, rows: int | None) -> None:
        """Without a number of `rows`, the library waits for the device to count them."""
        self._buffer, self._chosen, self._tokens, self._rows = buffer, chosen, tokens, rows

    def start(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, weights, _, counts, self._handle = self._buffer.dispatch_with_permute(
            hidden=padded(tokens, len(self._chosen)),
            routing_map=self._chosen,
            probs=weights,
            num_permuted_tokens=self._rows,
            non_blocking=self._rows is not None,
        )
        self._rows = len(rows)
        return rows, weights, counts.to(rows.device, non_blocking=True)

    def out(self, tokens: Tensor) -> Tensor:
        return self._buffer.dispatch_with_permute(
            hidden=padded(tokens, len(self._chosen)), handle=self._handle, num_permuted_tokens=self._rows
        )[0]

    def back(self, rows: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        tokens, weights = self._buffer.combine_with_unpermute(
            hidden=rows.contiguous(), probs=None if weights is None else weights.contiguous(), handle=self._handle
        )
        return tokens[: self._tokens], weights
