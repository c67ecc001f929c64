"""Runs GRPO with engines that only sleep, and measures the episodes a second and what each costs every role.

    python -m benchmarks.controller [--in-flight 100,1000,10000] [--steps 8] [key=value ...]

The command, the loop, the routing, the data set, the rewards, the buffer, the metrics and the run's files are the real
ones. The overrides are the config's, as in `loss.beta=0.04`, `max_res_tokens=64` or `actors.trainer.procs=4`.
"""

import argparse
import asyncio
import json
import math
import os
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TextIO
from unittest.mock import patch

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers

from apps.grpo import main as app
from benchmarks.controller_roles import WORDS, IdleReference, IdleTrainer, SleepingPolicy
from forge import Provisioner
from forge.clock import Changes
from forge.rl.types import Slot
from forge.run import Run, launch

ENGINES_RATE = 8000
"""The episodes a second that the engines' sleep allows, however many are in flight."""
PROMPT_TOKENS = 256
ROLES = {"PolicyActor": SleepingPolicy, "TrainerActor": IdleTrainer, "ReferenceActor": IdleReference}


@dataclass(frozen=True)
class Result:
    in_flight: float
    """Episodes between admission and the buffer, on average."""
    rate: float
    cpu_s: dict[str, float]
    """For each episode, by role: user and system time of all of its processes and their threads."""


def write_inputs(folder: Path) -> Path:
    """A model's folder without weights, a data set and a config, whose path is returned."""
    (model := folder / "model").mkdir()
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "w": 300}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(model / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(special))
    (model / "config.json").write_text(json.dumps({"model_type": "llama"}))
    rows = ({"prompt": f"{row}" + " w" * (PROMPT_TOKENS - 1), "target": WORDS[0]} for row in range(1000))
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": str(model),
        "init": "random",
        "output_dir": str(folder / "run"),
        "dataset": {"path": str(folder / "data.jsonl")},
        "rewards": ["exact_match"],
        "steps": 1_000_000,
        "prompts_per_step": 256,
        "group_size": 8,
        "max_req_tokens": PROMPT_TOKENS,
        "max_res_tokens": 512,
        "max_policy_age": 7,  # So that admission leaves room for 10,000 episodes in flight.
        "loss": {"beta": 0},
        "checkpoint": {"keep": 0},
        "metric_logging": {"console": False},
        "services": {"policy": {"num_replicas": 16}},
    }
    (path := folder / "config.yaml").write_text(json.dumps(config))
    return path


def cpu_seconds() -> Counter[str]:
    seconds = Counter(controller=time.process_time())
    for info in Provisioner.current().processes:
        process = psutil.Process(info.pid)
        seconds[info.role] += sum(process.cpu_times()[:2])
        if info.role == "reward_actor":
            seconds["reward workers"] += sum(sum(child.cpu_times()[:2]) for child in process.children(recursive=True))
    return seconds


class Meter:
    """Holds the groups in flight to one level after another, and measures whole steps at each."""

    def __init__(self, levels: list[int], steps: int) -> None:
        self.results: list[Result] = []
        self._levels, self._steps = levels, steps
        self._limit = self._flying = self._lead = 0
        self._changes = Changes()
        self._roll_out = app.roll_out

    async def algorithm(self, run: Run) -> None:
        admitted = run.admitted_slots

        async def slots():
            async for slot in admitted():
                await self._changes.until(lambda: self._flying < self._limit)
                # Or roll-outs could gain on training, and the steps that are measured would pay for later ones.
                while slot.step > run.step + self._lead:
                    await asyncio.sleep(0.01)
                self._flying += 1
                yield slot

        with patch.object(run, "admitted_slots", slots), patch.object(app, "roll_out", self._counted):
            await asyncio.gather(app.grpo(run), self._measure(run))

    async def _counted(self, run: Run, slot: Slot) -> None:
        await self._roll_out(run, slot)
        self._flying -= 1
        self._changes.notify()

    async def _measure(self, run: Run) -> None:
        size = run.config.group_size
        a_step = size * run.config.prompts_per_step
        for level in self._levels:
            await run.policy.set_latency.fanout(level / ENGINES_RATE)
            self._limit, self._lead = max(1, level // size), 2 + math.ceil(level / a_step)
            self._changes.notify()
            await self._watch(run, self._lead)
            first, began, before = run.step, time.monotonic(), cpu_seconds()
            flying = await self._watch(run, self._steps)
            episodes, seconds, after = (run.step - first) * a_step, time.monotonic() - began, cpu_seconds()
            cpu_s = {role: (after[role] - before[role]) / episodes for role in after}
            self.results.append(Result(size * flying, episodes / seconds, cpu_s))
        os.kill(os.getpid(), signal.SIGTERM)

    async def _watch(self, run: Run, steps: int) -> float:
        """Wait for more steps, and return the mean number of groups in flight."""
        last, samples = run.step + steps, []
        while run.step < last:
            samples.append(self._flying)
            await asyncio.sleep(0.02)
        return fmean(samples)


def show(results: list[Result], out: TextIO) -> None:
    rows = {
        "Episodes in flight": [one.in_flight for one in results],
        "Episodes a second": [one.rate for one in results],
        **{f"CPU µs an episode: {role}": [1e6 * one.cpu_s[role] for one in results] for role in results[0].cpu_s},
        "CPU µs an episode: all": [1e6 * sum(one.cpu_s.values()) for one in results],
    }
    for name, values in rows.items():
        print(f"{name:<36}", *(f"{value:9,.0f}" for value in values), file=out)
    print(f"{len(os.sched_getaffinity(0))} cores; load average {os.getloadavg()[0]:.1f}", file=out, flush=True)


def levels(text: str) -> list[int]:
    return [int(level) for level in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--in-flight", type=levels, default=[100, 1000, 10_000], help="episodes, at each level")
    parser.add_argument("--steps", type=int, default=8, help="to measure at each level")
    options, overrides = parser.parse_known_args()
    meter = Meter(options.in_flight, options.steps)
    with ExitStack() as stack:
        out = stack.enter_context(os.fdopen(os.dup(1), "w"))  # A run sends standard output to its log.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forge-controller-")))
        for name, actor_class in ROLES.items():
            stack.enter_context(patch(f"forge.run.roles.{name}", actor_class))
        stack.enter_context(patch("forge.run.command._report"))  # Of a folder that is about to go.
        try:
            launch(meter.algorithm, arguments=[f"--config={write_inputs(folder)}", *overrides])
        except SystemExit:
            if len(meter.results) < len(options.in_flight):
                raise
        show(meter.results, out)


if __name__ == "__main__":
    main()
