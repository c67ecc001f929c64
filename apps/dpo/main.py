"""Direct preference optimisation: make each chosen answer gain on its rejected one, relative to the starting model."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forge import Tracer
from forge.config import POSITIVE, BatchShape, OfflineConfig, key
from forge.observability.metrics import metric_scope
from forge.rl import Batch, ModelOutput, Objective, Sample, Totals
from forge.rl.datasets import Preferences
from forge.run import Algorithm, Run, launch


@dataclass
class DpoLossConfig:
    beta: float = key(0.1, POSITIVE)
    """The scale of the implicit reward. A larger one holds the model nearer to the reference."""


@dataclass
class DpoConfig(OfflineConfig):
    prompts_per_step: int = key(16, POSITIVE)
    """Pairs."""
    loss: DpoLossConfig = key(DpoLossConfig)

    @property
    def needs_reference(self) -> bool:
        return True

    def batch_shape(self) -> BatchShape:
        return BatchShape(self.prompts_per_step, 2, 0, self.max_sequence_tokens)


class PreferenceLoss(Objective):
    """The mean over the step's pairs of -log sigmoid(margin). A pair is a group: chosen, then rejected."""

    unit, metric, entropy_gradient = "group", "dpo/loss", False

    def __call__(self, output: ModelOutput, samples: Sequence[Sample], totals: Totals) -> Any:
        from torch.nn.functional import logsigmoid  # Here, so that the controller does without torch.

        rewards = self.config.loss.beta * output.sum_by_sample(output.logprobs - output.values("ref_logprobs"))
        margins = rewards[0::2] - rewards[1::2]
        output.record("dpo/margin", margins)
        output.record("dpo/accuracy", margins > 0)
        return -logsigmoid(margins).sum() / totals.groups


async def dpo(run: Run) -> None:
    for step in run.steps():
        with metric_scope(step), Tracer("main_perf/continuous_training") as tracer:
            pairs = (await run.take(step)).groups
            batch = Batch(step, tuple(await asyncio.gather(*map(run.with_reference, pairs))))
            tracer.step("data_loading")
            await run.train_step(batch)
            tracer.step("train_step")
        await run.finish_step(batch)


COLUMNS = {"loss": "dpo/loss", "accuracy": "dpo/accuracy"}
ALGORITHM = Algorithm(dpo, DpoConfig, PreferenceLoss, Preferences, columns=COLUMNS)

if __name__ == "__main__":
    launch(ALGORITHM, recipes=Path(__file__).parent)
