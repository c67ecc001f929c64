"""Log-probs and entropy in Triton: one pass over the logits, and one more for their gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels import cdiv

_TILE, _WARPS = 8192, 16


def logprobs_and_entropy(
    logits: Tensor, targets: Tensor, scale: float = 1.0, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs and the entropy under the softmax of `scale * logits`, [rows, vocabulary].

    Both are float32 [rows]. Only a target's logit must be finite. To `overwrite` the logits with their gradient
    saves a tensor of their size; a second backward pass then raises.
    """
    return _Scores.apply(logits, targets.contiguous(), scale, overwrite)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: float, overwrite: bool) -> tuple[Tensor, Tensor]:
        (rows, vocabulary), logits = logits.shape, logits if logits.stride(1) == 1 else logits.contiguous()
        logprobs, entropy = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
        sizes = (logits.stride(0), vocabulary, _TILE)
        _score[rows,](logits, targets, logprobs, entropy, scale, *sizes, num_warps=_WARPS)
        ctx.save_for_backward(logits, targets, logprobs, entropy)
        ctx.scale, ctx.overwrites = scale, overwrite and logits.is_contiguous()
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        logits, *saved = ctx.saved_tensors
        (rows, vocabulary), result = logits.shape, logits.detach() if ctx.overwrites else logits.new_empty(logits.shape)
        # Every tile of a row reads its target's logit, which one of them may already have overwritten.
        chosen = logits.gather(1, saved[0][:, None])
        tensors = (logits, chosen, *saved, *(gradient.contiguous() for gradient in gradients), result)
        sizes = (logits.stride(0), vocabulary, _TILE)
        _differentiate[rows, cdiv(vocabulary, _TILE)](*tensors, ctx.scale, *sizes, num_warps=_WARPS)
        torch.autograd.graph.increment_version(result)  # Autograd does not see what a kernel writes.
        return result, None, None, None


@triton.jit
def _relative(row: tl.tensor, columns: tl.tensor, chosen: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Logits less the target's, which keeps a likely target exact. -inf becomes finite, as it is multiplied by 0."""
    values = tl.load(row + columns, mask=columns < SIZE, other=float("-inf")).to(tl.float32)
    values = (values - chosen.to(tl.float32)) * scale
    return tl.where(values < -1e30, -1e30, values)


@triton.jit
def _score(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    scale: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    chosen = tl.load(row + tl.load(targets + index))
    # The sums of e^x and of x e^x, where x is a value less the largest so far.
    largest, mass, moment = 0.0, 0.0, 0.0
    for start in range(0, SIZE, TILE):
        values = _relative(row, start + tl.arange(0, TILE), chosen, scale, SIZE)
        raised = tl.maximum(largest, tl.max(values))
        kept, weights = tl.exp(largest - raised), tl.exp(values - raised)
        moment = kept * (moment + mass * (largest - raised)) + tl.sum(weights * (values - raised))
        largest, mass = raised, kept * mass + tl.sum(weights)
    tl.store(logprobs + index, -largest - tl.log(mass))
    tl.store(entropy + index, tl.log(mass) - moment / mass)


@triton.jit
def _differentiate(
    logits: tl.tensor,
    chosen: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    of_logprobs: tl.tensor,
    of_entropy: tl.tensor,
    result: tl.tensor,
    scale: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    target = tl.load(targets + index)
    each = _relative(logits + index * stride, columns, tl.load(chosen + index), scale, SIZE) + tl.load(logprobs + index)
    probabilities = tl.exp(each)
    gradient = tl.load(of_logprobs + index) * ((columns == target).to(tl.float32) - probabilities)
    gradient -= tl.load(of_entropy + index) * (probabilities * (each + tl.load(entropy + index)))
    tl.store(result + index * SIZE + columns, gradient * scale, mask=columns < SIZE)
