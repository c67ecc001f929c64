"""Keeps FSDP2's reductions right when a pass uses a parameter on some ranks and not on others.

FSDP2 reduces the gradients that a rank has as one buffer, so ranks that have different ones add up unrelated numbers,
or hang. DeepSeek-V4's compressors get none from short sequences. `set_reduce_scatter_unused_params` is not in torch
2.11, and would have weight decay shrink what no rank uses.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from forge.moe.layers import expert_layer
from forge.training.world import World

_Place = tuple[str, nn.Module, str]


def fill_unused_gradients(model: nn.Module, block: nn.Module) -> None:
    """From now on a sharded block's parameters get a gradient of zeros from each pass that gives them none."""
    path = next(name for name, module in model.named_modules() if module is block)
    places = [
        (f"{name}.{key}", module, key)
        for name, module in block.named_modules(prefix=path)
        if not expert_layer(module)  # They may be sharded apart, and always have a gradient.
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
    ]
    block.register_forward_pre_hook(partial(_watch, places, vars(model).setdefault("forge_filled", set())))


def _watch(places: list[_Place], filled: set[str], _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The input's gradient is the last that the block computes, and FSDP2 reduces straight after it."""
    if not torch.is_grad_enabled():
        return None
    gathered = {name: getattr(module, key) for name, module, key in places}

    def fill(_: torch.Tensor) -> None:
        for name, parameter in gathered.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
                filled.add(name)

    hidden = inputs[0] if inputs[0].requires_grad else inputs[0].detach().requires_grad_()
    (hidden := hidden.view_as(hidden)).register_hook(fill)
    return hidden, *inputs[1:]


def drop_unused_gradients(model: nn.Module, world: World) -> None:
    """What no rank has used is left without a gradient, as in one process. All ranks call it after the last pass."""
    if (filled := vars(model).get("forge_filled")) is None:
        return
    gradients = {name: model.get_parameter(name).grad for name in filled}
    zeros = {name for name, one in gradients.items() if isinstance(one, DTensor) and not one.to_local().any()}
    for name in set.intersection(*world.gather(zeros)):
        model.get_parameter(name).grad = None
    filled.clear()
