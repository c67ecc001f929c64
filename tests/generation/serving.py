"""An engine with a real channel in front of it, driven from synchronous tests."""

import asyncio
from dataclasses import replace
from itertools import count

import torch

from forge.config.schema import PolicyConfig
from forge.generation.spec import EngineSpec
from forge.models.loading import weights_of
from forge.weights.buckets import Shard
from forge.weights.shared_memory import SharedMemoryChannel
from tests import plain, tiny

ON_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if ON_GPU else "float32"
TOLERANCE = 0.2 if ON_GPU else 1e-4


class Serving:
    def __init__(
        self,
        name,
        folder,
        tensor_parallel=1,
        router_replay=False,
        adapter=None,
        dtype=DTYPE,
        compiled=False,
        cache_tokens=None,
        spec=None,
        quantization=None,
        **policy,
    ):
        self.folder, self._dtype = folder, getattr(torch, dtype)
        self._runner = asyncio.Runner()
        self.channel = SharedMemoryChannel(ON_GPU)
        self._versions = count()

        async def start():
            engine = EngineSpec(name, tensor_parallel, 8, router_replay, compiled, cache_tokens=cache_tokens)
            engine = replace(engine, quantization=quantization)
            return engine.start(tiny.spec(folder, dtype, synced_adapter=adapter, **spec or {}), PolicyConfig(**policy))

        self.engine = self.run(start())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.engine.close())
        self._runner.close()

    def run(self, coroutine):
        return self._runner.run(coroutine)

    def generate(self, *requests):
        async def all_of_them():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return self.run(all_of_them())

    async def send(self, weights):
        """Publish named tensors as the next version, load it, and return its number."""
        version, dtype = next(self._versions), self._dtype
        shards = [
            Shard(name, t.detach(), (0,) * t.ndim, tuple(t.shape), dtype if t.is_floating_point() else t.dtype)
            for name, t in weights.items()
        ]
        try:
            await self.engine.load_weights(await self.channel.publish(version, 0, shards))
        finally:
            await self.channel.release()
        return version

    def serve(self, seed=0, deviation=0.05):
        """Load the folder's weights with every tensor moved at random, and return them as a plain model."""
        model, generator = plain.load(self.folder), torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += deviation * torch.randn(parameter.shape, generator=generator)
                parameter.copy_(parameter.to(self._dtype))
        self.version = self.run(self.send(weights_of(model)))
        return model


def logprobs_of(completion):
    return torch.tensor(completion.sample.values["logprobs"].tolist())


def versions_of(completion):
    return tuple(completion.sample.values["policy_versions"].tolist())


def assert_drawn_from(model, request, episodes, tolerance=TOLERANCE):
    assert len(episodes) == request.samples
    for episode in episodes:
        assert episode.prompt_ids == request.prompt_ids
        expected = plain.logprobs(model, request.prompt_ids, episode.token_ids, request.temperature or 1)
        torch.testing.assert_close(logprobs_of(episode), expected, atol=tolerance, rtol=0)
