"""Fuses what lies between a model's matrix products, with `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch

from forge.moe.layers import holds_experts
from forge.training.causal_lm import CausalLM
from forge.training.loading import blocks_of

# Kinds of layer, with and without gradients or adapters, and for one token: past this torch would stop compiling.
_VARIANTS = 64


def compile_model(lm: CausalLM) -> None:
    """Blocks of one kind share their code, which serves any number of tokens. Attention runs outside it."""
    torch._dynamo.config.recompile_limit = _VARIANTS
    for block in blocks_of(lm):
        block.forward = _compiled(block.forward)
    lm.score = _compiled(lm.score)  # type: ignore[method-assign]
    for module in lm.modules():
        if any(map(holds_experts, module.children())):
            # Routers get hooks later, which compiled code would not notice, and experts have kernels of their own.
            module.forward = torch.compiler.disable(module.forward)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
