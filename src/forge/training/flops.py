"""The work that a step needs, and the rate at which a device multiplies matrices."""

import time
from collections import Counter
from functools import cache
from typing import Any

import torch

from forge.models.device import has_onednn, times_transposed
from forge.models.layer_sizes import (
    AttentionSizes,
    attention_sizes,
    experts_per_token,
    is_of_experts,
    recurrence_sizes,
    settings_of,
)
from forge.models.loading import blocks_of
from forge.models.lora import plain_name
from forge.models.packing import MicroBatch
from forge.models.towers import towers_of


class FlopCounter:
    """Counts the language model's forward and backward FLOPs that cannot be avoided, so nothing that is recomputed."""

    def __init__(self, model: Any) -> None:
        settings = settings_of(model.config)
        head = model.get_output_embeddings().weight
        unused = [*towers_of(model).values(), *(one for one in model.modules() if isinstance(one, torch.nn.Embedding))]
        left_out = {id(head), *(id(weight) for module in unused for weight in module.parameters())}

        def cost(weight: torch.Tensor) -> int:
            """A weight's work for each token. A frozen weight needs no gradient of its own."""
            return weight.numel() * (6 if weight.requires_grad else 4)

        self._head = cost(head)
        self._body = sum(
            cost(weight) // len(weight) * experts_per_token(settings) if is_of_experts(name) else cost(weight)
            for name, weight in model.named_parameters()
            if id(weight) not in left_out
        )
        self._attention: Counter[AttentionSizes] = Counter()
        for layer, block in enumerate(blocks_of(model)):
            self._attention.update(filter(None, [attention_sizes(settings, layer)]))
            sizes = {plain_name(name): tuple(weight.shape) for name, weight in block.named_parameters()}
            if recurrence := recurrence_sizes(settings, sizes):
                self._body += 12 * recurrence.state  # A token writes to the state once, and reads it once.

    def __call__(self, microbatch: MicroBatch) -> int:
        attention = sum(count * _attention_flops(layer, microbatch) for layer, count in self._attention.items())
        return self._body * len(microbatch) + self._head * len(microbatch.target_ids) + attention


def _attention_flops(layer: AttentionSizes, microbatch: MicroBatch) -> int:
    """Each query meets every key and every value that it sees once. An indexer gets no gradient."""
    pairs, scored = _pairs(microbatch, layer.window), 0
    if rate := layer.compression:
        pairs += _pairs(microbatch, layer.selected and layer.selected * rate) // rate
        scored = 2 * layer.index_heads * layer.index_width * microbatch.attended_pairs() // rate
    return 6 * layer.heads * (layer.key_width + layer.value_width) * pairs + scored


def _pairs(microbatch: MicroBatch, window: int | None) -> int:
    def up_to(tokens: int) -> int:
        seen = min(tokens, window or tokens)
        return seen * (seen + 1) // 2 + (tokens - seen) * seen

    return sum(up_to(len(span.prefix) + len(span.tokens)) - up_to(len(span.prefix)) for span in microbatch.spans)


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
