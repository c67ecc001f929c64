"""Times the embedded engine against transformers' `generate` and its continuous batching.

    python -m benchmarks.embedded_engine [MODEL]

Each samples 4 groups of 8 from the same model: 64 prompt tokens, then exactly 32 new ones.
"""

import asyncio
import sys

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks import limits
from forge.config.model import ModelSpec, find_model
from forge.generation.embedded.engine import TorchEngine
from forge.generation.engine import Request
from forge.models.loading import load_model, weights_of
from forge.weights.buckets import Shard
from forge.weights.shared_memory import SharedMemoryChannel

GROUPS, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 64, 32


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    folder, on_gpu = find_model(name, with_weights=True), torch.cuda.is_available()
    spec = ModelSpec(folder, folder, "bfloat16" if on_gpu else "float32")
    model = load_model(spec, getattr(torch, spec.dtype)).to(limits.device())
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)
    engines = {"embedded engine": TorchEngine(spec, 256)}
    if on_gpu:
        engines["the same, compiled"] = TorchEngine(spec, 256, compiled=True)
    shards = [Shard(key, t, (0,) * t.ndim, tuple(t.shape), t.dtype) for key, t in weights_of(model).items()]
    channel = SharedMemoryChannel(on_gpu)
    manifest = asyncio.run(channel.publish(0, 0, shards))

    def prompts() -> torch.Tensor:
        """New ones for every run, so that no prefix cache carries over."""
        return torch.randint(model.config.vocab_size, (GROUPS, PROMPT_TOKENS))

    async def forge(engine: TorchEngine) -> None:
        await asyncio.gather(*(engine.generate(Request(tuple(p), GROUP_SIZE, NEW_TOKENS)) for p in prompts().tolist()))

    def generate() -> None:
        output = model.generate(prompts().repeat_interleave(GROUP_SIZE, 0).to(limits.device()))
        assert output.shape[1] == PROMPT_TOKENS + NEW_TOKENS

    times = {}
    for label, engine in engines.items():
        asyncio.run(engine.load_weights(manifest))
        times[label] = limits.seconds(lambda engine=engine: asyncio.run(forge(engine)))
    times["generate"] = limits.seconds(generate)

    settings = GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1, num_return_sequences=GROUP_SIZE)
    # Pages shorter than the prompt let a group share it, which the default of 256 would not.
    # Later releases of transformers prefer the name `page_size`, which 5.17 lacks.
    batching = ContinuousBatchingConfig(block_size=32, num_blocks=256, max_batch_tokens=512, return_logprobs=True)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=batching) as manager:

        def continuous() -> None:
            manager.add_requests(prompts().tolist(), max_new_tokens=NEW_TOKENS)
            for _ in range(GROUPS * GROUP_SIZE):
                assert len(manager.get_result(timeout=600).generated_tokens) == NEW_TOKENS

        times["continuous batching"] = limits.seconds(continuous)

    print(f"{name} in {spec.dtype} on {limits.device_name()}")
    for label, taken in times.items():
        rate = GROUPS * GROUP_SIZE * NEW_TOKENS / taken
        print(f"  {label:<22}{rate:8.0f} tokens/s  {taken / times['embedded engine']:.2f} times as long")


if __name__ == "__main__":
    main(*sys.argv[1:])
