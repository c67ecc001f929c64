"""The roles that would hold a model, with sleep in its place. All else in them is what a run has."""

import asyncio
import random
from dataclasses import replace
from typing import Any

from forge import ForgeActor, concurrent_endpoint, endpoint
from forge.actors.policy import PolicyActor
from forge.environments import Reply
from forge.generation.engine import Request
from forge.rl.types import Completion, Group, RankBatch
from forge.weights.manifest import Manifest

VOCABULARY = 150_000
WORDS = ("yes", "no")


class SleepingEngine:
    """Also stands in for the weights' channel."""

    def __init__(self, tokens: int) -> None:
        self.seconds, self._version = 0.0, 0
        self._random = random.Random()
        self._ids = [self._random.randrange(VOCABULARY) for _ in range(tokens)]
        self._logprobs = [-self._random.expovariate(1) for _ in range(tokens)]

    async def generate(self, request: Request) -> list[Completion]:
        versions = [self._version] * len(self._ids)
        # Unequal times, as answers that arrive in bursts would share messages and look cheaper.
        await asyncio.sleep(self.seconds * self._random.uniform(0.5, 1.5))
        return [Completion.of(request.prompt_ids, self._ids, self._logprobs, versions) for _ in range(request.samples)]

    async def fetch(self, via: Any, manifest: Manifest) -> Manifest:
        return manifest

    async def load_weights(self, manifest: Manifest) -> float:
        self._version = manifest.version
        return 0.0

    async def close(self) -> None:
        pass


class SleepingPolicy(PolicyActor):
    async def setup(self) -> None:
        self._engine = self._channel = SleepingEngine(self._config.max_res_tokens)
        self._stop_ids, self._stop_strings = frozenset(), ()

    @endpoint
    async def set_latency(self, seconds: float) -> None:
        self._engine.seconds = seconds

    def _with_text(self, request: Request, completions: list[Completion]) -> list[Completion]:
        """Four characters a token, which `exact_match` strips down to a right or a wrong word."""
        texts = (random.choice(WORDS).ljust(4 * one.sample.targets) for one in completions)
        return [replace(one, reply=Reply(text, text)) for one, text in zip(completions, texts, strict=True)]


class IdleReference(ForgeActor):
    def __init__(self, *_: Any) -> None:
        pass

    @endpoint
    async def score_together(self, groups: list[Group]) -> list[Group]:
        return [
            group.with_values("ref_logprobs", [one.values["logprobs"] for one in group.samples]) for group in groups
        ]


class IdleTrainer(ForgeActor):
    """Each rank only receives its share."""

    def __init__(self, *_: Any) -> None:
        self._version = 0

    @concurrent_endpoint
    async def train_step(self, updates: list[RankBatch]) -> None:
        self._version = updates[0].step

    @concurrent_endpoint
    async def measure_parity(self, groups: list[Group]) -> list[tuple[float, float]]:
        return [(0.0, 0.0)] * len(groups)

    @concurrent_endpoint
    async def version(self) -> int:
        return self._version

    @concurrent_endpoint
    async def push_weights(self, publication: int) -> int:
        self._snapshot = Manifest(self._version, publication, ())
        return self._version

    @concurrent_endpoint
    async def send_weights(self, *_: Any) -> Manifest:
        return self._snapshot

    @concurrent_endpoint
    async def release_weights(self, keep: int) -> None:
        pass
