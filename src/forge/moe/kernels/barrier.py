"""A barrier between the ranks of a host that runs on their devices, and gives up at a deadline."""

import time

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels import interpreted, next_power_of_2
from forge.moe.kernels.rows import ALIGNMENT

# A flag holds the number of the meeting, and below it a value for the peers.
_VALUE_BITS = 24

if interpreted():

    def _clock() -> tl.tensor:
        time.sleep(0.001)  # The peers need this core.
        return tl.full((), time.monotonic_ns(), tl.int64)

else:
    _clock = tl.extra.cuda.globaltimer


class Barrier:
    """All its state is on the device, so a CUDA graph can replay it."""

    def __init__(self, flags: Tensor, shifts: Tensor, rank: int, timeout_s: float) -> None:
        """`flags` are zeroed bytes, 16 for each rank, and `shifts` lead to the peers'."""
        self._flags, self._shifts, self._rank = flags.view(torch.int64), shifts, rank
        self._timeout_ns = int(timeout_s * 1e9)
        self._meetings = shifts.new_zeros(1)
        self._values = torch.zeros_like(shifts)

    def meet(self, value: int = 0) -> None:
        """Later work on this stream sees what every peer's earlier work wrote. It does not stop the host."""
        if value >> _VALUE_BITS:
            raise ValueError(f"a barrier carries values below 2**{_VALUE_BITS}, not {value}")
        ranks = len(self._shifts)
        sizes = (ranks, next_power_of_2(ranks), ALIGNMENT // 8, _VALUE_BITS)
        state = (self._flags, self._shifts, self._meetings, self._values)
        _meet[(1,)](*state, value, self._rank, self._timeout_ns, *sizes, num_warps=1)

    def values(self) -> list[int]:
        """Wait for the device. Returns what each rank brought to the last meeting, or -1 if it never came."""
        return self._values.tolist()


@triton.jit(do_not_specialize=["value", "rank", "timeout_ns"])
def _meet(
    flags: tl.tensor,
    shifts: tl.tensor,
    meetings: tl.tensor,
    values: tl.tensor,
    value: tl.tensor,
    rank: tl.tensor,
    timeout_ns: tl.tensor,
    RANKS: tl.constexpr,
    LANES: tl.constexpr,
    UNIT: tl.constexpr,
    VALUE_BITS: tl.constexpr,
) -> None:
    peer = tl.arange(0, LANES)
    real = peer < RANKS
    # After one failure this rank neither waits nor signals, so that its peers fail too and trust nothing from it.
    if tl.min(tl.load(values + peer, real, other=0)) >= 0:
        meeting = tl.load(meetings) + 1
        # A peer can be one meeting ahead, and so meetings take turns on two sets of flags.
        own = flags + meeting % 2 * RANKS
        theirs = own + tl.load(shifts + peer, real, other=0) * UNIT + rank
        signal = tl.zeros((LANES,), tl.int64) + (meeting << VALUE_BITS) + value
        tl.atomic_xchg(theirs, signal, real, sem="release", scope="sys")

        deadline = _clock() + timeout_ns
        seen = tl.zeros((LANES,), tl.int64)
        while tl.max((real & (seen >> VALUE_BITS != meeting) & (_clock() < deadline)).to(tl.int32)) > 0:
            seen = tl.atomic_add(own + peer, tl.zeros((LANES,), tl.int64), real, sem="acquire", scope="sys")
        tl.store(values + peer, tl.where(seen >> VALUE_BITS == meeting, seen - (meeting << VALUE_BITS), -1), real)
        tl.store(meetings, meeting)
