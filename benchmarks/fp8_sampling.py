"""Times the sampling of a step in Forge's vLLM engine, in bfloat16 and with `policy.quantization: fp8`.

    python -m benchmarks.fp8_sampling [--model NAME] [--layers N] [--steps N] [--eager]

The engines start side by side, get the same random weights by a weight sync, and then take turns on the GPU. The
default shape needs 65 GB.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.shapes import MODELS
from forge.config.model import ModelSpec
from forge.config.schema import PolicyConfig
from forge.generation.engine import Request
from forge.generation.spec import EngineSpec
from forge.planning.shape import listed_parameters
from forge.weights.buckets import Shard
from forge.weights.shared_memory import SharedMemoryChannel

PROMPTS, GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS = 16, 8, 256, 512
TARGET = 0.2


def random_shards(settings: dict[str, Any]) -> list[Shard]:
    sizes = listed_parameters(settings) or {}
    values = {size: torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in set(sizes.values())}
    for tensor in (tensor for tensor in values.values() if tensor.ndim == 2):
        tensor.normal_(std=0.02)
    return [Shard(name, values[size], (0,) * len(size), size, torch.bfloat16) for name, size in sizes.items()]


def measure(
    spec: ModelSpec, engine: EngineSpec, steps: int, manifests: Any, ready: Any, turn: Any
) -> tuple[float, float]:
    """The least seconds of a step's sampling, and those for which a sync pauses it."""
    generator = random.Random(0)

    async def run() -> tuple[float, float]:
        async def sample(tokens: int) -> float:
            prompts = [tuple(generator.choices(range(10_000), k=PROMPT_TOKENS)) for _ in range(PROMPTS)]
            began = time.perf_counter()
            groups = await asyncio.gather(*(served.generate(Request(ids, GROUP_SIZE, tokens)) for ids in prompts))
            assert {len(one.token_ids) for group in groups for one in group} == {tokens}
            return time.perf_counter() - began

        served = engine.start(spec, PolicyConfig(max_batch_size=PROMPTS * GROUP_SIZE))
        try:
            await served.load_weights(manifest := manifests.get())
            await sample(8)
            ready.wait()
            with turn:
                paused = await served.load_weights(manifest)
                return min([await sample(RESPONSE_TOKENS) for _ in range(steps)]), paused
        finally:
            await served.close()

    try:
        return asyncio.run(run())
    except BaseException:
        ready.abort()
        raise


def main(given: argparse.Namespace, folder: str) -> None:
    settings = MODELS[given.model] | ({"num_hidden_layers": given.layers} if given.layers else {})
    Path(folder, "config.json").write_text(json.dumps(settings | {"architectures": ["Qwen3ForCausalLM"]}))
    spec = ModelSpec(folder, folder, "bfloat16", PROMPT_TOKENS + RESPONSE_TOKENS, random_seed=0)
    token_bytes = 4 * settings["num_hidden_layers"] * settings["num_key_value_heads"] * settings["head_dim"]
    cache_bytes = int(1.1 * token_bytes * PROMPTS * (PROMPT_TOKENS + GROUP_SIZE * RESPONSE_TOKENS))
    options = {"gpu_sharers": 1, "compiled": not given.eager, "cache_bytes": cache_bytes, "separate_worker": True}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        manifests, ready, turn = manager.Queue(), manager.Barrier(2), manager.Lock()
        engines = {kind or "bfloat16": EngineSpec("vllm", quantization=kind, **options) for kind in (None, "fp8")}
        runs = {
            name: pool.submit(measure, spec, engines[name], given.steps, manifests, ready, turn) for name in engines
        }
        channel = SharedMemoryChannel(on_gpu=True)
        manifest = asyncio.run(channel.publish(0, 0, random_shards(settings)))
        torch.cuda.empty_cache()
        for _ in runs:
            manifests.put(manifest)
        results = {name: run.result() for name, run in runs.items()}
    print(
        f"{given.model}, {settings['num_hidden_layers']} layers, {PROMPTS} × {GROUP_SIZE}, "
        f"{PROMPT_TOKENS} + {RESPONSE_TOKENS} tokens, on {torch.cuda.get_device_name()}"
    )
    for name, (seconds, paused) in results.items():
        print(f"{name:10}{seconds:6.2f} s a step, and a sync pauses it for {paused:.3f} s")
    print(f"FP8 takes {1 - results['fp8'][0] / results['bfloat16'][0]:.1%} off sampling; the target is {TARGET:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen3-8B", help="a dense Qwen3 of benchmarks/shapes.py")
    parser.add_argument("--layers", type=int, help="default: the model's own")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--eager", action="store_true", help="do not compile, as in a short run")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), temporary)
