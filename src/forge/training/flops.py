"""The work that a step needs, and the rate at which a device multiplies matrices."""

import time
from functools import cache
from typing import Any

import torch

from forge.models.device import has_onednn, times_transposed
from forge.models.packing import MicroBatch


class FlopCounter:
    """Counts the forward and backward FLOPs that cannot be avoided, so nothing that is recomputed."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        head = model.get_output_embeddings().weight
        tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        top_k = getattr(config, "num_experts_per_tok", None)

        def cost(weight: torch.Tensor) -> int:
            """A weight's work for each token. A frozen weight needs no gradient of its own."""
            return weight.numel() * (6 if weight.requires_grad else 4)

        self._head = cost(head)
        self._body = sum(
            cost(weight) // len(weight) * top_k if top_k and ".experts." in name and weight.ndim == 3 else cost(weight)
            for name, weight in model.named_parameters()
            if weight is not head and id(weight) not in tables
        )
        # Each query channel meets every key once and every value once. Layers may differ in width.
        queries = [module for name, module in model.named_modules() if name.endswith((".q_proj", ".q_b_proj"))]
        width = sum(getattr(module, "out_features", 0) for module in queries)
        fused = config.num_hidden_layers * config.hidden_size if hasattr(config, "num_attention_heads") else 0
        self._attention = 12 * (width or fused)

    def __call__(self, microbatch: MicroBatch) -> int:
        return (
            self._body * len(microbatch)
            + self._head * len(microbatch.target_ids)
            + self._attention * microbatch.attended_pairs()
        )


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large products."""
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.randn(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    onednn = device.type == "cpu" and dtype == torch.float32 and has_onednn()
    seconds = []
    for product in (torch.mm, times_transposed if onednn else torch.mm) * 5:
        began = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
        # A CPU without bfloat16 instructions takes a second for each.
        if device.type == "cpu" and len(seconds) > 1 and min(seconds) > 0.2:
            break
    return 2 * size**3 / min(seconds)
