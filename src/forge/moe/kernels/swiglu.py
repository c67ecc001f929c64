"""silu(gate) * up * the routing weight, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels.rows import tile, tiling


class WeightedSwiglu(torch.autograd.Function):
    """SwiGLU from `projected` [rows, 2 * inner], the gates first, and `weights` [rows] to [rows, inner]."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weights: Tensor) -> Tensor:
        projected, weights = projected.contiguous(), weights.contiguous()
        ctx.save_for_backward(projected, weights)
        out = projected.new_empty(len(projected), projected.shape[1] // 2)
        if len(out):
            grid, constants = tiling(*out.shape)
            _forward[grid](projected, weights, out, len(out), **constants)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        projected, weights = ctx.saved_tensors
        grid, constants = tiling(*gradient.shape)
        of_projected = torch.empty_like(projected)
        of_weights = weights.new_empty(len(weights), grid[1], dtype=torch.float32)  # A part from each tile of a row.
        if len(weights):
            _backward[grid](
                projected, weights, gradient.contiguous(), of_projected, of_weights, len(weights), **constants
            )
        return of_projected, of_weights.sum(1).to(weights.dtype)


@triton.jit
def _inputs(
    projected: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    gate = tl.load(projected + row * 2 * WIDTH + column, inside, other=0).to(tl.float32)
    up = tl.load(projected + row * 2 * WIDTH + WIDTH + column, inside, other=0).to(tl.float32)
    return gate, up, tl.load(weights + row, row < count, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _forward(
    projected: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    gate, up, weight = _inputs(projected, weights, row, column, inside, count, WIDTH)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up * weight, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    projected: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    of_projected: tl.tensor,
    of_weights: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = tile(count, WIDTH, ROWS, COLUMNS)
    gate, up, weight = _inputs(projected, weights, row, column, inside, count, WIDTH)
    upstream = tl.load(gradient + row * WIDTH + column, inside, other=0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    of_gate = of_projected + row * 2 * WIDTH + column
    tl.store(of_gate, upstream * weight * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(of_gate + WIDTH, upstream * weight * gate * sigmoid, inside)
    part = tl.sum(upstream * gate * sigmoid * up, 1, keep_dims=True)
    tl.store(of_weights + row * tl.num_programs(1) + tl.program_id(1), part, row < count)
