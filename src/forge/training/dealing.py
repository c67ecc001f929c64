"""Deals a step's batch to the trainer's ranks. Needs no torch, so the controller sends each rank only its own."""

from collections.abc import Sequence

from forge.config.schema import Config, TrainingConfig
from forge.rl.averaging import to_compute, totals_of
from forge.rl.types import Batch, Share
from forge.training.packing import divide


def deal(batch: Batch, config: TrainingConfig, ranks: int) -> Sequence[Share]:
    """One for each rank. Ranks that split their tokens get the same one."""
    loss = config.loss if isinstance(config, Config) else None
    computed = to_compute(batch.groups, loss) if loss else batch.groups
    totals, cp = totals_of(batch.groups, computed, loss), config.trainer.parallelism.cp
    parts = divide(computed, config.trainer.resolved().max_tokens_per_microbatch * cp, ranks // cp)
    return [share for groups in parts for share in [Share(batch.step, groups, totals)] * cp]
