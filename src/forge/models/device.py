"""Keeps one device busy: copies that let the host run ahead, mixed precision, and oneDNN's linear layers.

FSDP2 has mixed precision too, but its hooks take Python longer than a small block takes a GPU. On an x86 CPU torch
sends float32 linear layers to MKL, which on AMD's takes 1.4 times as long as oneDNN, and twice as long for the few rows
of decoding.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from forge.config.env import has_compiler

# Below this many weights, or for no rows, the call costs more than it saves.
_SMALLEST_FOR_ONEDNN = 1 << 16
_FEW_ROWS = 32
_SMALLEST_FOR_TRITON = 1 << 20
_has_compiler = cache(has_compiler)


def to_device(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for every kernel that has been queued."""
    on_host = torch.from_numpy(np.array(values)).to(dtype)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


class ComputeCopies:
    """From a forward pass until `release`, the model holds copies in `dtype` in place of its master weights."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._places = [
            (module, name, master)
            for module in model.modules()
            for name, master in module.named_parameters(recurse=False, remove_duplicate=False)
            if master.requires_grad
        ]
        self._in_place = False
        model.register_forward_pre_hook(lambda *_: self._cast())

    def _cast(self) -> None:
        if self._in_place:
            return
        copies: dict[Tensor, nn.Parameter] = {}  # Tied weights stay tied.
        for module, name, master in self._places:
            if master not in copies:
                copies[master] = nn.Parameter(master.detach().to(self._dtype))
                copies[master].register_post_accumulate_grad_hook(partial(_accumulate, master))
            module._parameters[name] = copies[master]
        self._in_place = True

    def release(self) -> None:
        for module, name, master in self._places:
            module._parameters[name] = master
        self._in_place = False


def _accumulate(master: Tensor, copy: Tensor) -> None:
    """The micro-batches' gradients add up in float32."""
    assert copy.grad is not None
    if copy.is_cuda and copy.numel() >= _SMALLEST_FOR_TRITON and _has_compiler():
        from forge.models.accumulation_kernel import accumulated

        master.grad = accumulated(master.grad, copy.grad)
    else:
        master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
    copy.grad = None


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def use_onednn(model: nn.Module) -> None:
    for module in model.modules() if has_onednn() else ():
        if type(module) is nn.Linear and module.in_features * module.out_features >= _SMALLEST_FOR_ONEDNN:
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
