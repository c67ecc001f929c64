"""Times a training step of a hybrid model, packed and with one sequence a forward pass, on one GPU.

    python -m benchmarks.hybrid_step [--groups N] [key=value ...]

The model has Qwen3.5-2B's shape and random weights. A group is a prompt of 2,048 tokens and 8 responses of 256.
One sequence a pass is what a model gets that cannot be packed: transformers' own layers, with fla if that is installed.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import limits
from benchmarks.shapes import MODELS
from forge.config.loading import build, parse_override
from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.data.rows import Row
from forge.models.recurrence import has_fla
from forge.rl.objective import PolicyObjective
from forge.rl.types import Batch, Completion, Episode, Group, Prompt, Slot
from forge.training.trainer import Trainer
from forge.training.world import World

PROMPT, RESPONSES, RESPONSE = 2048, 8, 256


def batch_of(groups: int) -> Batch:
    ids = np.random.default_rng(0).integers(100_000, size=(groups, PROMPT + RESPONSES * RESPONSE))

    def group(index: int) -> Group:
        prompt, responses = ids[index, :PROMPT].tolist(), ids[index, PROMPT:].reshape(RESPONSES, -1).tolist()
        samples = (Completion.of(prompt, one, [-12.5] * RESPONSE, [0] * RESPONSE).sample for one in responses)
        episodes = tuple(Episode((sample,), advantage=(-1.0) ** n) for n, sample in enumerate(samples))
        return Group(Prompt(Slot(1, index), Row("", None, {}, "benchmark"), tuple(prompt)), episodes)

    return Batch(1, tuple(map(group, range(groups))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("error: there is no GPU")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS["Qwen3.5-2B"]))
        keys = [f"model={folder}", "dataset.path=task:last_word", "rewards=[last_word]", f"max_res_tokens={RESPONSE}"]
        config = build(Config, [*map(parse_override, [*keys, f"max_req_tokens={PROMPT}", *arguments.overrides])])
        spec = ModelSpec(folder, folder, "bfloat16", PROMPT + RESPONSE, random_seed=0)
        trainer = Trainer(config, spec, World(0, 1, torch.device("cuda", 0)), PolicyObjective(config))
    print(f"{limits.device_name()}, {arguments.groups} × ({PROMPT} + {RESPONSES} × {RESPONSE}), fla: {has_fla()}")
    assert trainer.lm.packs
    batch, taken = batch_of(arguments.groups), []
    for name, repeats in (("packed", 5), ("one sequence a pass", 1)):
        trainer.lm.set_packing(name == "packed")
        torch.cuda.reset_peak_memory_stats()
        taken.append(limits.seconds(lambda: trainer.train_step(batch), repeats))
        print(f"{name:<22}{taken[-1]:7.2f} s {torch.cuda.max_memory_allocated() / 2**30:6.1f} GiB", flush=True)
    print(f"packed is {taken[1] / taken[0]:.1f} times as fast")


if __name__ == "__main__":
    main()
