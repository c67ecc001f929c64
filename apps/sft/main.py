"""Supervised fine-tuning: make the assistant's turns of a data set more likely."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forge import Tracer
from forge.config import POSITIVE, BatchShape, OfflineConfig, key
from forge.observability.metrics import metric_scope
from forge.rl import ModelOutput, Objective, Sample, Totals
from forge.rl.datasets import Conversations
from forge.run import Algorithm, Run, launch


@dataclass
class SftConfig(OfflineConfig):
    rows_per_step: int = key(16, POSITIVE)
    """Conversations; or packs of them, where `forge data prepare --pack` wrote the data."""

    def batch_shape(self) -> BatchShape:
        packed = not self.dataset.path.startswith("task:")
        return BatchShape(self.rows_per_step, 1, 0, self.max_sequence_tokens, packed)


class NegativeLogLikelihood(Objective):
    """The mean over the whole step's targets."""

    unit, metric, entropy_gradient = "sample", "rl_trainer/avg_sft_loss", False

    def __call__(self, output: ModelOutput, samples: Sequence[Sample], totals: Totals) -> Any:
        return -output.logprobs.sum() / totals.tokens


async def sft(run: Run) -> None:
    for step in run.steps():
        with metric_scope(step), Tracer("main_perf/continuous_training") as tracer:
            batch = await run.take(step)
            tracer.step("data_loading")
            await run.train_step(batch)
            tracer.step("train_step")
        await run.finish_step(batch)  # With the validation loss, when it is due.


ALGORITHM = Algorithm(sft, SftConfig, NegativeLogLikelihood, Conversations, columns={"loss": "rl_trainer/avg_sft_loss"})

if __name__ == "__main__":
    launch(ALGORITHM, recipes=Path(__file__).parent)
