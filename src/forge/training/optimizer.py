"""AdamW on each rank's own shards, with clipping and a learning-rate schedule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from forge.config.schema import OptimizerConfig
from forge.training.parallel import held_once, local
from forge.training.world import World

_PIECE = 1 << 24
_SUMMED_ON_CPU = 1 << 20


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, from 1. The first step after warm-up has the full rate, and the last is above 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    decay_steps = max(min(round(steps * config.decay_ratio), steps - config.warmup_steps), 1)
    done = max(step - (steps - decay_steps) - 1, 0) / decay_steps
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.decay]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def _norm(gradients: list[Tensor]) -> float:
    """On a CPU torch 2.13 adds a tensor's squares in one float32 run, which is 5% short for a large embedding."""
    pieces = [piece for g in gradients for piece in (g.reshape(-1).split(_SUMMED_ON_CPU) if g.is_cpu else [g])]
    return torch.nn.utils.get_total_norm([piece for piece in pieces if piece.numel()]).item()


@dataclass(frozen=True)
class Update:
    rate: float
    norm: float
    """The gradient's norm, before clipping."""
    skipped_for: str | None = None


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimizerConfig, steps: int, world: World) -> None:
        self._parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._counted = held_once(self._parameters, world).values()
        self._config = config
        self._steps = steps
        self._world = world
        self._state: dict[Tensor, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self, step: int, loss: float, update: int = 0) -> Update:
        """Apply and clear the gradients. All ranks skip this `update` if any `loss` or gradient is not finite."""
        own = _norm([local(p.grad) for p in self._counted if p.grad is not None])
        norms, losses = zip(*self._world.gather((own, loss)), strict=True)
        # Every element is counted on exactly one rank, so the squares simply add up.
        norm = math.hypot(*norms)
        rate = learning_rate(self._config, step, self._steps)
        columns = [(local(p), local(p.grad), *self.state_of(p).values()) for p in self._with_gradients()]
        for parameter in self._parameters.values():
            parameter.grad = None
        if not math.isfinite(norm + sum(losses)):
            return Update(rate, norm, f"the loss {sum(losses):g} and the gradient norm {norm:g}")
        if (limit := self._config.max_grad_norm) is not None and norm > limit:
            torch._foreach_mul_([gradient for _, gradient, *_ in columns], limit / norm)
        if self._config.moments_dtype != "bfloat16":
            self._update(rate, *map(list, zip(*columns, strict=True)))
        else:
            # Replicas draw the same numbers, and so stay alike.
            generator = torch.Generator(columns[0][0].device).manual_seed(step + (update << 24))
            for column in columns:
                self._update_in_bfloat16(rate, generator, *column)
        return Update(rate, norm)

    def _with_gradients(self) -> Iterator[Any]:
        return (parameter for parameter in self._parameters.values() if parameter.grad is not None)

    def _update(self, rate: float, *lists: list[Tensor]) -> None:
        weights, gradients, counts, averages, squares = lists
        (beta1, beta2), eps, decay = self._config.betas, self._config.eps, self._config.weight_decay
        settings: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "lr": rate, "eps": eps, "weight_decay": decay}
        adamw(weights, gradients, averages, squares, [], counts, fused=True, amsgrad=False, maximize=False, **settings)

    def _update_in_bfloat16(self, rate: float, generator: torch.Generator, *column: Tensor) -> None:
        """The step is taken in float32, a piece at a time. Rounded to nearest, a moment could never decay by 0.1%."""
        weight, gradient, count, *moments = column
        for pieces in zip(*(tensor.view(-1).split(_PIECE) for tensor in (weight, gradient, *moments)), strict=True):
            average, square = (moment.float() for moment in pieces[2:])
            self._update(rate, [pieces[0]], [pieces[1]], [count.clone()], [average], [square])
            for moment, exact in zip(pieces[2:], (average, square), strict=True):
                moment.copy_(round_stochastically(exact, generator))
        count += 1

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """AdamW's tensors for this rank's shard of it."""
        if parameter not in self._state:
            own, dtype = local(parameter), torch.bfloat16 if self._config.moments_dtype == "bfloat16" else torch.float32
            moments = {key: torch.zeros_like(own, dtype=dtype) for key in ("exp_avg", "exp_avg_sq")}
            self._state[parameter] = {"step": own.new_zeros(()), **moments}
        return self._state[parameter]


def round_stochastically(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Round a float32 tensor in place to values of bfloat16, up or down at random, so that it is right on average."""
    bits = tensor.view(torch.int32)
    bits.add_(torch.empty_like(bits).random_(1 << 16, generator=generator)).bitwise_and_(-1 << 16)
    return tensor
