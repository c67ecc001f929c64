"""Compares the peak memory that `forge plan` gives a trainer rank with the real trainer's, on random weights.

    python -m benchmarks.plan_memory [NAME ...]          on one GPU of 80 GB
    python -m benchmarks.plan_memory --fake [NAME ...]   with no GPU, on fake tensors, and also for many ranks

Each run takes steps of two full micro-batches in bfloat16. It exits with 1 if a plan is more than 15% off.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.shapes import MODELS
from forge.config.loading import build, parse_override
from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.data.rows import Row
from forge.models.attention_kernels import has_tree_kernel
from forge.planning.memory import GIB, Compute, trainer_memory
from forge.planning.shape import read_shape
from forge.rl import Batch, Completion, Episode, Group, PolicyObjective, Prompt, Slot
from forge.training.trainer import Trainer
from forge.training.world import World

TOLERANCE = 0.15

_SHORT = "max_req_tokens=512 max_res_tokens=768 group_size=10"
_RECOMPUTE = "trainer.activation_checkpointing=true"
_LONG = f"max_req_tokens=1024 max_res_tokens=31744 group_size=1 {_RECOMPUTE}"
_LORA = "trainer.lora.rank=16 loss.beta=0.04"
_DEGREE = "trainer.parallelism"
_HALF_MOMENTS = "trainer.optimizer.moments_dtype=bfloat16"
_DEEPSEEK = (
    f"max_req_tokens=1 max_res_tokens=4095 group_size=1 trainer.max_tokens_per_microbatch=4096 {_RECOMPUTE} "
    f"{_HALF_MOMENTS} {_DEGREE}.ep=64"
)

# Each has a model, how many of its layers to keep, and the keys of its config.
Run = tuple[str, int | None, str]
ON_ONE_GPU: dict[str, Run] = {
    "dense-full-short": ("Qwen3-1.7B", None, _SHORT),
    "dense-full-32k": ("Qwen3-1.7B", None, _LONG),
    "dense-lora-short": ("Qwen3-1.7B", None, f"{_SHORT} {_LORA}"),
    "dense-lora-32k": ("Qwen3-1.7B", None, f"{_LONG} {_LORA}"),
    "moe-full-short": ("Qwen3-30B-A3B", 3, _SHORT),
    "moe-full-32k": ("Qwen3-30B-A3B", 3, f"{_LONG} {_HALF_MOMENTS}"),
    "moe-lora-short": ("Qwen3-30B-A3B", 12, f"{_SHORT} {_LORA}"),
    "moe-lora-32k": ("Qwen3-30B-A3B", 12, f"{_LONG} {_LORA} trainer.lora.experts=true"),
    "long-prompts": ("Qwen3-0.6B", None, "max_req_tokens=7168 max_res_tokens=128 group_size=8"),
}
# Fake tensors have only the one device, and run no compiled code.
ONLY_ON_A_GPU: dict[str, Run] = {
    "compiled-short": ("Qwen3-1.7B", None, f"{_SHORT} trainer.compile=true"),
    "compiled-lora-32k": ("Qwen3-1.7B", None, f"{_LONG} {_LORA} trainer.compile=true"),
    "offloaded-32k": ("Qwen3-1.7B", None, f"{_LONG} trainer.offload.state=true trainer.offload.activations=true"),
}
# With few layers these are quick, and what is hardest to plan is a larger part of the whole.
ONLY_FAKE: dict[str, Run] = {
    "32b-fsdp": ("Qwen3-32B", 6, f"{_SHORT} {_RECOMPUTE} actors.trainer.procs=16"),
    "32b-lora": ("Qwen3-32B", 6, f"{_SHORT} {_RECOMPUTE} {_LORA} actors.trainer.procs=4"),
    "32b-cp8-32k": (
        "Qwen3-32B",
        6,
        f"{_LONG} actors.trainer.procs=16 {_DEGREE}.cp=8 trainer.max_tokens_per_microbatch=4096",
    ),
    "replicated-deferred": (
        "Qwen3-1.7B",
        6,
        f"{_SHORT} {_RECOMPUTE} actors.trainer.procs=8 {_DEGREE}.dp_replicate=2 trainer.defer_fsdp_grad_sync=true "
        "trainer.reshard_after_forward=false",
    ),
    "30b-fsdp": ("Qwen3-30B-A3B", 6, f"{_SHORT} {_RECOMPUTE} actors.trainer.procs=16"),
    "30b-ep8": ("Qwen3-30B-A3B", 6, f"{_SHORT} {_RECOMPUTE} actors.trainer.procs=16 {_DEGREE}.ep=8"),
    "deepseek-ep64": ("DeepSeek-V3", 6, f"{_DEEPSEEK} actors.trainer.procs=256"),
    "deepseek-uneven": ("DeepSeek-V3", None, f"{_DEEPSEEK} actors.trainer.procs=192"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--fake", action="store_true")
    options = parser.parse_args()
    if not options.fake and not torch.cuda.is_available():
        parser.error("there is no GPU; use --fake")
    runs = ON_ONE_GPU | (ONLY_FAKE if options.fake else ONLY_ON_A_GPU)
    if unknown := set(options.names) - set(runs):
        parser.error(f"there is no run {unknown.pop()}; choose from {', '.join(runs)}")

    print(f"{'GiB':<22}{'planned':>9}{'measured':>9}{'off by':>9}{'' if options.fake else 'reserved':>9}")
    worst = 0.0
    for name in options.names or runs:
        if options.fake:
            planned, measured, reserved = compare(runs[name], fake=True)
        else:  # A process each, so that no run inherits another's memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                planned, measured, reserved = pool.submit(compare, runs[name], False).result()
        worst = max(worst, abs(error := planned / measured - 1))
        held = f"{reserved / GIB:9.1f}" if reserved else ""
        print(f"{name:<22}{planned / GIB:9.1f}{measured / GIB:9.1f}{error:+9.1%}{held}", flush=True)
    raise SystemExit(worst > TOLERANCE)


def compare(run: Run, fake: bool) -> tuple[float, int, int]:
    """The planned peak, the measured one, and what the allocator of a GPU held then."""
    model, layers, overrides = run
    with tempfile.TemporaryDirectory() as folder:
        settings = MODELS[model] | ({"num_hidden_layers": layers} if layers else {})
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = config_of([*overrides.split(), *["trainer.backend.experts=torch_mm"] * fake])
        spec = ModelSpec(folder, folder, "bfloat16", config.batch_shape().longest, random_seed=0)
        compute = Compute("bfloat16", on_gpu=True, tree_kernel=not fake and has_tree_kernel(torch.device("cuda")))
        parts = dict(trainer_memory(config, read_shape(spec), compute).parts)
        parts.pop("dispatch buffers", None)  # They are not torch's.
        if fake:
            from benchmarks.fake_gpu import counting, fake_world

            with fake_world(config.actors.trainer.ranks) as world, counting() as live:
                trainer = Trainer(config, spec, world, PolicyObjective(config))
                trainer.state()  # It makes the moments, as a first step would.
                live.peak = live.now
                trainer.backward(full_batch(config, 1).groups)
            return sum(parts.values()), live.peak, 0
        trainer = Trainer(config, spec, World.join(), PolicyObjective(config))
        for step in (1, 2):
            torch.cuda.reset_peak_memory_stats()
            trainer.train_step(full_batch(config, step))
        return sum(parts.values()), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def config_of(overrides: Sequence[str]) -> Config:
    """With two groups for each set of ranks that shares its micro-batches."""
    required = (
        "model=random",
        "init=random",
        "dataset.path=none",
        "rewards=[none]",
        "max_req_tokens=256",
        "max_res_tokens=16",
    )
    config: Config = build(Config, [parse_override(text) for text in (*required, *overrides)])
    config.prompts_per_step = 2 * config.actors.trainer.ranks // config.trainer.parallelism.cp
    return config


def full_batch(config: Config, step: int, vocabulary: int = 100_000) -> Batch:
    """Every prompt and response at its longest, of random tokens so that the routing is not all alike."""

    def ids(count: int) -> tuple[int, ...]:
        return tuple(random.choices(range(vocabulary), k=count))

    def group(index: int) -> Group:
        prompt, count = ids(config.max_req_tokens), config.max_res_tokens
        drawn = (Completion.of(prompt, ids(count), [-12] * count, [step - 1] * count) for _ in range(config.group_size))
        episodes = tuple(Episode((completion.sample,), advantage=1.0) for completion in drawn)
        return Group(Prompt(Slot(step, index), Row("", None, {}, ""), prompt), episodes)

    return Batch(step, tuple(map(group, range(config.prompts_per_step))))


if __name__ == "__main__":
    main()
