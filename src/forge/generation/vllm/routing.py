"""Turns the experts that vLLM reports into each sample's routing. Needs no vLLM."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from forge.config.model import ModelSpec
from forge.errors import RunError
from forge.models.loading import empty_model
from forge.moe.replay import experts_modules
from forge.rl.types import Completion, compact_experts


def layers_with_experts(spec: ModelSpec) -> list[int]:
    """vLLM reports every layer, with zeros for the dense ones."""
    names = experts_modules(empty_model(spec, torch.device("meta")))
    return [int(re.findall(r"\.(\d+)\.", name)[0]) for name in names]


def with_routing(
    completions: Sequence[Completion], reported: Sequence[np.ndarray | None], prompt_tokens: int, layers: list[int]
) -> list[Completion]:
    """`reported` holds each completion's [prompt and response tokens - 1, all layers, top_k] experts."""
    routed, prompt_routing = [], None
    for completion, experts in zip(completions, reported, strict=True):
        inputs = len(completion.sample) - 1
        if experts is None or len(experts) != inputs:
            raise RunError(f"vLLM gave the experts of {0 if experts is None else len(experts)} of {inputs} tokens")
        experts = experts[:, layers]
        # vLLM 0.26 leaves zeros where a kernel routes by itself. No real token takes one expert twice.
        if not (experts.any(axis=(1, 2)).all() if experts.shape[2] > 1 else experts.any()):
            raise RunError(
                "trainer.router_replay=true, but vLLM's kernel for this model's experts does not report them; "
                "on a GPU set policy.engine_args.moe_backend=triton, else policy.engine=torch"
            )
        # The trainer computes the prompt once, so it follows the first sample's pass over it.
        prompt_routing = compact_experts(experts[:prompt_tokens]) if prompt_routing is None else prompt_routing
        routed.append(completion.with_routing(prompt_routing, compact_experts(experts[prompt_tokens:])))
    return routed
