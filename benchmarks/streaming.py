"""Times on-policy steps with random lengths, trained whole and trained as their groups arrive.

    python -m benchmarks.streaming [--steps 4] [key=value ...]

The policy only sleeps, for as long as its longest answer takes, so it stands for one with devices of its own. The
trainer and everything else are real. Both runs have the same answers, and the limit is the time that sampling takes.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from apps.grpo import main as app
from benchmarks import reward
from benchmarks.controller import write_inputs
from benchmarks.controller_roles import SleepingEngine, SleepingPolicy
from benchmarks.watching import read_lines
from forge import concurrent_endpoint
from forge.actors.trainer import TrainerActor
from forge.environments import Reply
from forge.generation.engine import Request
from forge.rl.types import Completion, Group
from forge.run import launch

MEAN_TOKENS, TOKEN_S, VOCABULARY = 64, 0.0125, 512
MODEL = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 1024}
MODEL |= {"num_hidden_layers": 2, "num_attention_heads": 4}
# With two replicas no step is sampled in lockstep.
SETTINGS = "max_policy_age=0 prompts_per_step=16 services.policy.num_replicas=2 trainer.max_tokens_per_microbatch=1024"
COLUMNS = {
    "step": "main_perf/step/total_duration_avg_s",
    "sampling": "policy_perf/generate/total_duration_max_s",
    "train_step": "main_perf/continuous_training/train_step/duration_avg_s",
    "ahead": "rl_trainer/ahead_token_fraction",
    "grad_norm": "rl_trainer/grad_norm",
}


class RandomLengths(SleepingEngine):
    async def generate(self, request: Request) -> list[Completion]:
        own, completions = random.Random(request.seed), []
        for _ in range(request.samples):
            length = min(1 + int(own.expovariate(1 / MEAN_TOKENS)), request.max_tokens)
            ids = own.choices(range(VOCABULARY), k=length)
            completions.append(Completion.of(request.prompt_ids, ids, [-6.2] * length, [self._version] * length))
        await asyncio.sleep(TOKEN_S * max(one.sample.targets for one in completions))
        return completions


class Policy(SleepingPolicy):
    async def setup(self) -> None:
        await super().setup()
        self._engine = self._channel = RandomLengths(0)

    def _with_text(self, request: Request, completions: list[Completion]) -> list[Completion]:
        return [Completion(one.sample, False, Reply(text := str(one.token_ids), text)) for one in completions]


class Trainer(TrainerActor):
    @concurrent_endpoint
    async def measure_parity(self, groups: list[Group]) -> list[tuple[float, float]]:
        """The policy has no model to agree with."""
        return [(0.0, 0.0)] * len(groups)


def measure(way: str, steps: int, overrides: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="forge-streaming-") as where:
        config = write_inputs(folder := Path(where))
        (folder / "model/config.json").write_text(json.dumps(MODEL))
        settings = (f"--config={config}", f"steps={1 + steps}", f"rewards=[{reward.__file__}:checksum]")
        command = (sys.executable, "-m", "benchmarks.streaming", f"--run={way}", *settings, *SETTINGS.split())
        subprocess.run([*command, *overrides], stdout=subprocess.DEVNULL, check=True)
        rows = read_lines(folder / "run/metrics.jsonl")[2:]
    return {name: fmean(row.get(key, 0) for row in rows) for name, key in COLUMNS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4, help="that are timed after the first")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options, overrides = parser.parse_known_args()
    if options.run:
        with (
            patch.multiple("forge.run.roles", PolicyActor=Policy, TrainerActor=Trainer),
            patch("forge.run.streaming.pays", return_value=options.run == "streamed"),
        ):
            launch(app.ALGORITHM, arguments=overrides)
        return
    for way in ("whole", "streamed"):
        row = measure(way, options.steps, overrides)
        print(
            f"{way}: {row['step']:.2f} s a step, {row['step'] / row['sampling']:.2f} times the {row['sampling']:.2f} s "
            f"of sampling. {row['ahead']:.0%} of the tokens go ahead, and the rest take {row['train_step']:.2f} s. "
            f"The mean gradient norm is {row['grad_norm']:.6f}."
        )


if __name__ == "__main__":
    main()
