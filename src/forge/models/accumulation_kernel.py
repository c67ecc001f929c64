"""Adds a gradient to its float32 sum, in Triton. torch 2.11 does not vectorise an addition of two dtypes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels import cdiv

_TILE = 2048


def accumulated(total: Tensor | None, gradient: Tensor) -> Tensor:
    """`total` plus `gradient`, in place if `total` is contiguous. None stands for zeros."""
    result = gradient.new_empty(gradient.shape, dtype=torch.float32) if total is None else total.contiguous()
    _accumulate[cdiv(result.numel(), _TILE),](result, gradient.contiguous(), result.numel(), total is None, _TILE)
    return result


@triton.jit
def _accumulate(
    total: tl.tensor, gradient: tl.tensor, size: tl.tensor, IS_FIRST: tl.constexpr, TILE: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(gradient + places, places < size).to(tl.float32)
    if not IS_FIRST:
        values += tl.load(total + places, places < size)
    tl.store(total + places, values, places < size)
