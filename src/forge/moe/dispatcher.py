"""What every way of taking tokens to their experts, and bringing the results back, has in common."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from forge.errors import RunError


@dataclass(frozen=True)
class Layout:
    """What a dispatcher is built for. Rank r of `group` holds the r-th run of the experts."""

    num_experts: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    device: torch.device
    group: dist.ProcessGroup | None = None
    """With none, this rank holds every expert."""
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
        """For low-latency modes, whose buffers cannot grow."""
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
