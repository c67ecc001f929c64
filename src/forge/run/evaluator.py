"""Evaluates a model as a run would, with no trainer and no run folder."""

import asyncio
import shutil
import signal
import tempfile
import traceback
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from forge.clock import Stopwatch
from forge.cluster.monarch_setup import keep_exit_status
from forge.config import snapshot
from forge.config.schema import ActorConfig, CheckpointConfig, Config, TrainerConfig, TrainingConfig
from forge.controller import Provisioner
from forge.controller.restarts import Restarts
from forge.errors import InputError
from forge.observability import metrics, notice
from forge.observability.console import Console
from forge.observability.logs import redirect_output
from forge.run.algorithm import Algorithm
from forge.run.command import explain, handle_signals
from forge.run.evaluation import HeldOutAnswers
from forge.run.inputs import take_snapshot
from forge.run.preflight import Plan, preflight
from forge.run.roles import start_roles
from forge.run.run import Run
from forge.run.supervisor import Stalled, first_cause, get_hosts, watch

Evaluation = tuple[list[HeldOutAnswers], dict[str, float]]
"""Each held-out set's answers, and the metrics of all."""


def without_training(config: TrainingConfig) -> Config:
    if not config.online:
        raise InputError(
            "forge eval scores a model's answers, and this config's evaluation is a loss, which only its run computes; "
            "give a config with rewards, such as GRPO's"
        )
    if not config.eval.names:
        raise InputError("forge eval needs held-out prompts; set eval.path or eval.sets")
    return without_trainer(config.online)


def without_trainer(config: Config) -> Config:
    """The config without the keys that only training reads."""
    if config.init == "random":
        notice(f"init=random, so no weights of {config.model} are read; for those, set init=pretrained")
    return replace(
        config,
        actors=replace(config.actors, trainer=ActorConfig(procs=0)),
        trainer=TrainerConfig(dtype=config.trainer.dtype, compile=config.trainer.compile),
        checkpoint=CheckpointConfig(),
        metric_logging={},
        epochs=None,
    )


def evaluate(config: TrainingConfig, algorithm: Algorithm, terminal: TextIO) -> Evaluation:
    """Takes over its process's output. Once roles start, a failure is told to `terminal`, and exits as a run does."""
    plan = preflight(without_training(config), algorithm)
    snapshot.use(take_snapshot(plan.config, (), plan.model))
    # A launcher's hosts write there too, and do not share this one's temporary folder.
    is_local = config.provisioner.launcher == "local"
    logs = Path(tempfile.mkdtemp(prefix="forge-eval-", dir=None if is_local else Path.cwd()))
    redirect_output(logs / "controller.log")
    status, received = 0, list[signal.Signals]()
    with closing(Console(terminal, len(config.eval.names))) as console:
        try:
            return asyncio.run(_supervise(plan, logs, console, received))
        except asyncio.CancelledError:
            status, message = 128 + received[0], f"stopped by {received[0].name}"
        except Exception as error:
            traceback.print_exc()
            status, message = explain(first_cause(error), logs)
        finally:
            keep_exit_status()
            if status != 1:  # That message names the logs.
                shutil.rmtree(logs, ignore_errors=True)
        console.say(message)
    raise SystemExit(status)


async def _supervise(plan: Plan, logs: Path, console: Console, received: list[signal.Signals]) -> Evaluation:
    task, stopwatch = asyncio.current_task(), Stopwatch()

    def stop(number: signal.Signals) -> None:
        if task and not received:
            task.cancel()
        received.append(number)

    def look() -> None:
        if stopwatch.elapsed() > (limit := plan.config.stall_timeout_s):
            raise Stalled(f"evaluation took over stall_timeout_s={limit:g}; waiting for {provisioner.waiting_for()}")

    handle_signals(stop)
    console.say(f"Evaluating {plan.config.model}", "bold")
    async with Provisioner(logs, plan.config.provisioner, partial(console.say, style="dim")) as provisioner:
        plan = await watch(get_hosts(plan, provisioner, console), provisioner)
        stopwatch = Stopwatch()  # A wait in a scheduler's queue is no stall.
        return await watch(_evaluate(plan, provisioner, console), provisioner, look)


async def _evaluate(plan: Plan, provisioner: Provisioner, console: Console) -> Evaluation:
    async def show_notices() -> None:
        for text in (await provisioner.collect_metrics()).notices:
            console.warn(text)

    for key, reason in (plan.reasons | plan.assignment.reasons).items():
        console.say(f"{key}: {reason}", "dim")
    await show_notices()
    config, roles = plan.config, dict[str, Any]()
    restarts = Restarts(config.recovery, lambda event: console.say(event.text, "yellow"), lambda: 0)
    prepare: dict[str, Any] = {"policy": lambda replica: replica.call("load_model")}
    await start_roles(plan, restarts, prepare, roles.__setitem__)

    console.doing("evaluating")
    unused: Any = None  # Batches, weights, checkpoints and the logger serve training alone.
    run, sets, records = Run(plan, roles, unused, unused, unused, unused), list[Any](), metrics.Records()
    for name in config.eval.names:
        with metrics.metric_scope(records):
            sets.append(await run.evaluate(config.steps, name))  # Rewards see the state after a run's last step.
        console.step(len(sets), {})
        await show_notices()
    await asyncio.gather(*(role.shutdown() for role in roles.values()))
    results = {key: value for key, value in records.results().items() if "_perf/" not in key}
    # The figures do not depend on whether metrics are recorded.
    return sets, results | {key: value for one in sets for key, value in one.results().items()}
