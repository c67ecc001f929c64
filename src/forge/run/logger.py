"""Writes a run down as it goes: on the console, in the metrics' sinks and in its folder."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from forge.clock import Changes
from forge.config.schema import Config, TrainingConfig
from forge.controller import Provisioner
from forge.controller.restarts import FaultEvent
from forge.controller.sidecar import ProcessInfo
from forge.errors import InputError, suggest
from forge.observability import Reduce, Tracer, metrics, record_metric
from forge.observability.console import Console
from forge.observability.sinks import Sink, enabled_sinks
from forge.observability.tracer import SpanLog
from forge.rl.types import Batch
from forge.rl.zero_variance import truncation_advice
from forge.run.evaluation import HeldOutAnswers, HeldOutLoss, scores_checkpoint
from forge.run.folder import RunFolder

# Rounding in bfloat16 gives about 1e-3. A wrong weight has stopped the run before this, in its parity check.
MAX_ON_POLICY_KL = 0.02

_COUNTED = {"restarted": "faults/count_restarts", "retried": "faults/count_retries"}


class RunLogger:
    def __init__(
        self,
        config: TrainingConfig,
        folder: RunFolder,
        console: Console,
        sinks: Sequence[Sink],
        provisioner: Provisioner,
    ) -> None:
        self.step = -1
        """The last step that has its row. Row 0 is for the time before training."""
        self.progressed = time.monotonic()
        self.unwritten: dict[int, Batch] = {}
        """The batches that have gone to the trainer and have no row yet."""
        self._evaluations: dict[int, Sequence[Any]] = {}  # The first and the latest, each of some sets.
        self._config = config
        self._folder = folder
        self._console = console
        self._sinks = sinks
        self._provisioner = provisioner
        self._faults: Counter[tuple[int, str]] = Counter()
        self._tracer = Tracer("main_perf/step")
        self._spans = SpanLog(folder.path)
        self._changes = Changes()
        self._processes: list[ProcessInfo] = []

    async def written(self, step: int) -> None:
        await self._changes.until(lambda: self.step >= step)

    async def roll_back(self, step: int) -> None:
        """Drop all that came after a checkpoint's step, or with 0 everything, and what processes have recorded."""
        self.show(await self._provisioner.collect_metrics())
        self.step = step or -1
        self.unwritten.clear()
        self._evaluations = {when: one for when, one in self._evaluations.items() if when <= self.step}
        self._folder.roll_back(self.step)
        for sink in self._sinks:
            sink.roll_back(self.step)
        for row, key in [fault for fault in self._faults if fault[0] > self.step + 1]:  # They did happen.
            self._faults[self.step + 1, key] += self._faults.pop((row, key))
        self._tracer.start()
        self.progressed = time.monotonic()
        self.write_status()

    def note_fault(self, event: FaultEvent) -> None:
        if event.kind in _COUNTED:
            self._faults[self.step + 1, _COUNTED[event.kind]] += 1
        self._console.say(event.text, "dim" if event.kind == "restarted" else "yellow")
        self._folder.write_fault(self.step + 1, event)
        self.write_status()

    def note_evaluation(self, step: int, sets: Sequence[HeldOutAnswers | HeldOutLoss]) -> None:
        self._evaluations = {when: first for when, first in self._evaluations.items() if when == 0} | {step: sets}
        if groups := [group for one in sets for group in one.groups]:
            self._folder.write_episodes("eval", step, groups)
        for one in sets if step == 0 else ():
            self._console.say(f"before training: {one.describe()}")

    async def write(self, batch: Batch) -> dict[str, float]:
        """Returns the step's row."""
        if (step := batch.step) and self._config.online:
            await asyncio.to_thread(self._folder.write_episodes, "rollouts", step, batch.groups)
        if step:
            self._tracer.stop()  # From one row to the next, with evaluation and the controller's own work.
        self._tracer.start()
        records = await self._provisioner.collect_metrics(step)
        for key in _COUNTED.values():
            record_metric(key, self._faults[step, key], Reduce.SUM)
        for part in (metrics.drain(step), *(group.prompt.metrics for group in batch.groups)):
            records.merge(part)
        self.show(records)
        results = records.results()
        self._check_best(step, results)
        for sink in self._sinks:
            sink.write(step, results)
        self.step, self.progressed = step, time.monotonic()
        self.write_status()
        self._changes.notify()
        if step:
            self._console.step(step, results)
            for one in (
                self._evaluations.get(step, ()) if "console" in enabled_sinks(self._config.metric_logging) else ()
            ):
                if one.name:  # The step's line has the figure of `eval.path`.
                    self._console.say(f"  {one.describe()}")
        if config := self._config.online:
            self._warn_of_sampling(config, batch, results)
        self.unwritten.pop(step, None)
        return results

    def _check_best(self, step: int, results: dict[str, float]) -> None:
        """Only an evaluation shows which metrics the user's rewards and objective record."""
        if scores_checkpoint(step, self._config) and (best := str(self._config.checkpoint.best)) not in results:
            recorded = [key for key in results if key.startswith("eval/") and "_perf/" not in key]
            text = f"checkpoint.best={best} is not among the metrics of evaluation; {suggest(best, recorded)}"
            if not step:
                raise InputError(text)
            self._console.warn(text)

    def _warn_of_sampling(self, config: Config, batch: Batch, results: dict[str, float]) -> None:
        if "reward_actor" in config.roles() and (advice := truncation_advice(batch, config)):
            self._console.warn(f"a step had nothing to learn from, and {advice}")
        on_policy = batch.step == 1 or config.max_policy_age == 0
        if on_policy and results.get("rl_trainer/gen_kl_error", 0) > MAX_ON_POLICY_KL:
            self._console.warn(rounding_warning(config, has_experts="moe/max_expert_load" in results))

    def write_status(self, state: str | None = None, error: str | None = None) -> None:
        if not state:  # A run that has ended shows the last processes that it had.
            self._processes = [info for one in self._provisioner.replicas if one.healthy for info in one.processes]
        state = state or ("starting" if self.step < 0 else "running")
        self._spans.flush()
        self._folder.write_status(state, max(self.step, 0), self._processes, error)

    def show(self, records: metrics.Records) -> None:
        for text in records.notices:
            self._console.warn(text)

    def summarise(self) -> None:
        before = {one.name: one for one in self._evaluations.get(0, ())}
        for one in self._evaluations.get(self.step, ()):
            self._console.say("\n".join(["", *one.summary(before.get(one.name))]))
        self._console.say(f"Model saved to {self._folder.models.path.resolve()}", "bold")


def rounding_warning(config: Config, has_experts: bool) -> str:
    """For a gap between sampler and trainer at equal weights. It offers only what the run does not do already."""
    parts = [
        f"gen_kl_error is above {MAX_ON_POLICY_KL} although the sampler and the trainer hold the same weights, so "
        "their rounding differs enough to add noise to the gradient"
    ]
    if has_experts and not config.trainer.router_replay:
        parts.append("trainer.router_replay=true makes the trainer use the experts that the sampler chose")
    if config.loss_for_sampler().max_importance_weight is None:
        parts.append("loss.max_importance_weight=2 bounds how much any token's gap counts")
    return "; ".join(parts)
