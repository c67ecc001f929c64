"""The account of a gradient that is accumulated over one or more calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from forge.observability import record_metric
from forge.observability.metrics import Records
from forge.rl.objective import Objective, sole_divisor
from forge.rl.types import Group, Totals
from forge.training.parallel import local


class PassResult(NamedTuple):
    tokens: int
    flops: int
    loss: Tensor
    recorded: list[tuple[str, Tensor]]


@dataclass
class Accumulation:
    """What a rank has computed of one update. The model holds the gradient of the loss of `groups` under `totals`."""

    step: int
    totals: Totals
    groups: list[Group] = field(default_factory=list)
    """They are kept, as running out of memory costs all of the gradient."""
    results: list[PassResult] = field(default_factory=list)
    loss: float = 0.0
    parts: int = 0
    """The number of parts that came ahead of their batch."""
    seconds: float = 0.0
    """The time that those parts took."""
    records: Records = field(default_factory=Records)
    """The metrics of those parts, which count only if their gradient does."""

    def add(self, results: Sequence[PassResult]) -> None:
        self.results += results
        self.loss += float(sum(result.loss for result in results))

    def clear(self) -> None:
        """The gradient is gone, and the groups are computed again."""
        self.results, self.loss = [], 0.0

    def rescale(self, model: nn.Module, objective: Objective, totals: Totals) -> None:
        """Make the gradient and the loss what they would have been under `totals`."""
        if not (divisor := sole_divisor(objective)):
            raise ValueError(
                f"{type(objective).__name__} needs the totals of step {self.step} before any of its passes"
            )
        if (used := getattr(self.totals, divisor)) != (real := getattr(totals, divisor)):
            torch._foreach_mul_([local(one.grad) for one in model.parameters() if one.grad is not None], used / real)
            self.loss *= used / real
        self.totals = totals

    def record_means(self) -> None:
        """Report what the objective has recorded."""
        recorded = defaultdict(list)
        for name, values in (pair for result in self.results for pair in result.recorded):
            recorded[name].append(values)
        for name, parts in recorded.items():
            record_metric(name, (values := torch.cat(parts).double()).mean(), count=len(values))
