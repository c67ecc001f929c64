"""Keeps gradients right where a model's own code passes weights over, or runs them without a gradient."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from forge.errors import InputError


def using_all_of(module: nn.Module, output: Tensor) -> Tensor:
    """`output`, from which the weights that `module` has left unused get a gradient of zeros.

    FSDP2 reduces the gradients that a rank has as one buffer, so ranks that have different ones add up unrelated
    numbers. No rank has a gradient for an indexer, which only picks keys. Weights that are still sharded, as
    split experts are, have a buffer of their own.
    """
    if not torch.is_grad_enabled():
        return output
    trained = (one for name, one in module.named_parameters() if one.requires_grad and "indexer" not in name)
    return output + sum(one.flatten()[:0].sum().to(output.dtype) for one in trained if not isinstance(one, DTensor))


def always_use_all_of(module: nn.Module) -> None:
    def use_all(_: nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return using_all_of(module, output[0]), *output[1:]
        return using_all_of(module, output)

    module.register_forward_hook(use_all, prepend=True)  # Before FSDP2's, which shards the weights again.


def use_idle_experts(model: nn.Module) -> None:
    """Remote code often has a module for each expert, and calls only those that have tokens."""
    for module in model.modules():
        children = module.named_children()
        if any("expert" in name and isinstance(child, nn.ModuleList | nn.ModuleDict) for name, child in children):
            always_use_all_of(module)


def require_gradients(model: nn.Module, score: Callable[[], Tensor]) -> None:
    """Refuse a model if what `score` computes with it comes from a layer that runs under `torch.no_grad`.

    Such a layer's output is made NaN, which reaches the scores unless it only picks keys or experts.
    """
    spoilt: list[str] = []

    def spoil(name: str, _: nn.Module, __: Any, output: Any) -> Tensor | None:
        if torch.is_grad_enabled() or not isinstance(output, Tensor):
            return None
        spoilt.append(name)
        return torch.full_like(output, torch.nan)

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(spoil, name)))
        is_finite = score().isfinite().all()
    if spoilt and not is_finite:
        raise InputError(
            f"the code of {type(model).__name__} runs {spoilt[0]} without a gradient in eval mode, in which Forge "
            "trains, so every gradient before it would be wrong; remove `torch.no_grad` there, in a copy of its folder"
        )
