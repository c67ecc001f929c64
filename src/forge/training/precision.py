"""Mixed precision on one rank. FSDP2 does the same, but its hooks take Python longer than a small block takes a GPU."""

from functools import partial

import torch
from torch import Tensor, nn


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
    master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
    copy.grad = None
