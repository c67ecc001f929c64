"""Float32 linear layers on an x86 CPU, through oneDNN.

torch sends them to MKL, which on AMD's CPUs takes 1.4 times as long, and twice as long for the few rows of decoding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Below this many weights, or for no rows, the call costs more than it saves.
_SMALLEST = 1 << 16
_FEW_ROWS = 32


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def use_onednn(model: nn.Module) -> None:
    for module in model.modules() if has_onednn() else ():
        if type(module) is nn.Linear and module.in_features * module.out_features >= _SMALLEST:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    suits = inputs.is_cpu and inputs.dtype == layer.weight.dtype == torch.float32 and inputs.numel()
    if torch.compiler.is_compiling() or not suits:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    product = _Linear.apply if torch.is_grad_enabled() else times_transposed
    outputs = product(inputs.reshape(-1, inputs.shape[-1]), layer.weight).view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


def times_transposed(rows: Tensor, matrix: Tensor) -> Tensor:
    # oneDNN repacks its second operand, which had better be the small one.
    if len(rows) <= _FEW_ROWS and matrix.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise(matrix, rows.contiguous(), None, "none", [], "").T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return times_transposed(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        of_rows = times_transposed(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return of_rows, None if rows is None else gradient.T @ rows
