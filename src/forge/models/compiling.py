"""Fuses what lies between a model's matrix products, with `torch.compile`."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config

from forge.errors import InputError
from forge.models.causal_lm import CausalLM
from forge.models.loading import blocks_of
from forge.models.packing import MicroBatch
from forge.moe.layers import holds_experts
from forge.observability import notice

# Kinds of layer, with and without gradients or adapters, and for one token: past this torch would stop compiling.
_VARIANTS = 64
# Tuned for 4,096 tokens, torch 2.11's kernel for the gradient of Qwen3-1.7B's query norm takes 3.5 times as long.
_WARM_UP_TOKENS = 2048


def compile_model(lm: CausalLM) -> None:
    """Blocks of one kind share their code, which serves any number of tokens. Attention runs outside it."""
    if not lm.packs:
        notice("trainer.compile does not apply to a model that cannot be packed, which could compile for each length")
        return
    torch._dynamo.config.recompile_limit = _VARIANTS
    # The inputs of a feed-forward layer's products are a quarter of a block's activations, and cheap to compute again.
    torch._functorch.config.ban_recompute_materialized_backward = False
    for block in blocks_of(lm):
        block.forward = _compiled(block.forward)
    lm.scores_by_kernel = lm.device.type == "cuda" and lm.transform.cap is None
    if not lm.scores_by_kernel:
        lm.score = _compiled(lm.score)  # type: ignore[method-assign]
    for module in lm.modules():
        if any(map(holds_experts, module.children())):
            # Routers get hooks later, which compiled code would not notice, and experts have kernels of their own.
            module.forward = torch.compiler.disable(module.forward)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # That fusion depends on the number of tokens, and would have each block compiled again at its thresholds.
    # It has also given wrong gradients in silence: pytorch/pytorch#193061.
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})


def warm_up(lm: CausalLM, max_tokens: int, budget: int, *settings: Any) -> None:
    """Compile now, while other roles start, in a pass on made-up tokens. `settings` are the rest of `lm`'s."""
    if not lm.packs:
        return
    # Kernels are tuned for the first pass's size, and sizes that are equal in it are taken to be so always.
    length = min(max_tokens // 2, 509)
    ids = [index % lm.model.get_output_embeddings().out_features for index in range(length)]
    try:
        responses = [ids[turn:] + ids[:turn] for turn in range(max(1, min(budget, _WARM_UP_TOKENS) // length - 1))]
        logprobs, _ = lm(MicroBatch().add(ids, responses), *settings)
        if logprobs.requires_grad:
            logprobs.sum().backward()
    except torch._dynamo.exc.BackendCompilerFailed as error:
        logging.getLogger("forge").exception("compiling failed")
        cause = str(error.inner_exception).partition("\n")[0]
        raise InputError(f"trainer.compile=true, but torch cannot compile the model here: {cause}") from None
