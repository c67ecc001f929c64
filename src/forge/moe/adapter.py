"""What the two adapters to the `deep_ep` package share: checks at start-up, padding and the autograd nodes."""

from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from forge.errors import InputError
from forge.moe.dispatcher import Layout
from forge.moe.exchange import AllToAll


def refusal(name: str, problem: str) -> InputError:
    """`problem` follows the dispatcher's name, and ends with the remedy if there is one."""
    return InputError(f"trainer.backend.dispatcher={name} {problem}; dispatcher=auto works without it")


def require_gpu_and_bfloat16(name: str, layout: Layout) -> None:
    if layout.device.type != "cuda":
        raise refusal(name, f"needs NVIDIA GPUs, and this rank runs on {layout.device}")
    if layout.dtype != torch.bfloat16:
        raise refusal(name, f"carries only bfloat16, and the model computes in {layout.dtype}")


def load_class(name: str, wanted: str, branch: str) -> Any:
    remedy = f"build the {branch} branch of github.com/deepseek-ai/DeepEP"
    try:
        package = import_module("deep_ep")
    except ImportError as error:
        raise refusal(name, f"needs the deep_ep package ({error}): {remedy}") from error
    if not hasattr(package, wanted):
        raise refusal(name, f"needs {wanted}, which the installed deep_ep lacks: {remedy}")
    return getattr(package, wanted)


def round_up(count: int, multiple: int) -> int:
    """A count rounded up to at least one `multiple`, as the kernels are not made for empty inputs."""
    return max(-(-count // multiple), 1) * multiple


def most_rows(layout: Layout) -> int:
    """What one rank's experts get if every token of every rank chooses as many of them as it can."""
    return layout.ranks * max(layout.max_tokens, 1) * min(layout.top_k, len(layout.own))


def padded(matrix: Tensor, rows: int, columns: int | None = None, value: int = 0) -> Tensor:
    """`matrix`, contiguous, in the top left corner of [rows, columns]. It is not copied if it already fits."""
    missing = (0, 0 if columns is None else columns - matrix.shape[1], 0, rows - len(matrix))
    return (torch.nn.functional.pad(matrix, missing, value=value) if any(missing) else matrix).contiguous()


class RollCall:
    """Meets the other ranks before a dispatch, as the library's kernels cannot say which of them never came."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._all_to_all = AllToAll(layout.group, layout.timeout_s) if layout.group else None

    def most(self, tokens: int) -> int:
        """The largest of the ranks' `tokens`."""
        if self._all_to_all is None:
            return tokens
        own = torch.full((self._layout.ranks,), tokens, device=self._layout.device)
        return max(self._all_to_all.counts(own).tolist())


class Trip(Protocol):
    """One routing's way out and back. It holds all that later calls need, so any number may be open at once."""

    def start(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first way out: rows sorted by expert, their float32 weights, and the rows of each expert."""

    def out(self, tokens: Tensor) -> Tensor:
        """Other values for the same tokens, into the same rows."""

    def back(self, rows: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The sum of each token's rows, and `weights` back in the places that `start` took them from."""


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.trip = trip
        return trip.start(tokens, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor, weights: Tensor, counts: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.trip.back(rows, weights)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, rows: Tensor) -> Tensor:
        ctx.trip = trip
        # Autograd forbids changing a view made in here, and some models add their shared experts in place.
        return trip.back(rows)[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tokens: Tensor) -> tuple[None, Tensor]:
        return None, ctx.trip.out(tokens)


class Adapter:
    """A dispatcher but for `dispatch`, whose route must be a `Trip`."""

    def __init__(self, layout: Layout, low_latency: bool = False) -> None:
        """With `low_latency` no call waits for the device or takes the roll, so none can name a missing peer."""
        self._layout = layout
        self._low_latency = low_latency
        self._roll_call = RollCall(layout)

    def combine(self, rows: Tensor, route: Trip, weights: Tensor | None = None) -> Tensor:
        if weights is not None:  # The library only adds.
            rows = (rows * weights[:, None]).to(rows.dtype)
        return _Combine.apply(route, rows)

    def check(self) -> None:
        """Outputs are sized for the real counts or the worst ones, so none overflows. A failed kernel raises here."""
        torch.cuda.synchronize(self._layout.device)

    def _longest(self, tokens: int) -> int:
        """No rank sends more tokens than this, and all get the same answer."""
        if not self._low_latency:
            return self._roll_call.most(tokens)
        self._layout.require_room_for(tokens)
        return self._layout.max_tokens
