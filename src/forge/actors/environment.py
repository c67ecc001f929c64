"""The role that plays episodes with the user's tools, environment or agent.

Only the controller can reach the policy through its restarts, so it polls each episode for what that wants sampled.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.controller import ForgeActor, concurrent_endpoint
from forge.data.tokenizer import hide_torch_from_transformers
from forge.generation.engine import chat_format_of, derive_seed
from forge.images import images_of, with_images
from forge.observability.metrics import Records, metric_scope
from forge.rl.types import Completion
from forge.rollouts.agents import Agents
from forge.rollouts.tasks import Ask, Outcome, Player, Task
from forge.rollouts.turns import Turns
from forge.workers import WorkerLost

Event = Ask | tuple[Outcome, Records] | None
"""None is the end of an episode that was stopped."""


@dataclass
class _Episode:
    work: asyncio.Task[tuple[Outcome, Records]] = field(init=False)
    asks: asyncio.Queue[Ask | None] = field(default_factory=asyncio.Queue)
    answers: dict[int, asyncio.Future[list[Completion]]] = field(default_factory=dict)


class EnvironmentActor(ForgeActor):
    def __init__(self, config: Config, spec: ModelSpec, cores: int) -> None:
        self._config, self._spec, self._cores = config, spec, cores
        self._episodes: dict[int, _Episode] = {}
        self._numbers = count()

    async def setup(self) -> None:
        config, cores = self._config, self._cores
        if config.agent and self._spec.vision == "unused":  # The user's tools and processors may need torch.
            hide_torch_from_transformers()
        chat = chat_format_of(config, self._spec)
        self._player: Player = (
            Agents(config, chat, cores, self._spec.max_tokens) if config.agent else Turns(config, chat, cores)
        )
        await self._player.start()

    async def teardown(self) -> None:
        await self._player.close()

    @concurrent_endpoint
    async def may_observe(self) -> bool:
        return self._player.may_observe

    @concurrent_endpoint
    async def begin(self, key: int, task: Task) -> Event:
        self._episodes[key] = episode = _Episode()
        episode.work = asyncio.create_task(self._play(episode, task))
        episode.work.add_done_callback(lambda _: episode.asks.put_nowait(None))
        return await self._next(key)

    @concurrent_endpoint
    async def next(self, key: int) -> Event:
        return await self._next(key)

    @concurrent_endpoint
    async def answer(self, key: int, number: int, completions: list[Completion]) -> None:
        if (episode := self._episodes.get(key)) and (future := episode.answers.get(number)) and not future.done():
            future.set_result(completions)

    @concurrent_endpoint
    async def cancel(self, key: int) -> None:
        """End an episode, and wait until its environment is closed."""
        if episode := self._episodes.pop(key, None):
            episode.work.cancel()
            await asyncio.wait([episode.work])

    async def _next(self, key: int) -> Event:
        if not (episode := self._episodes.get(key)):
            return None
        if ask := await episode.asks.get():
            return ask
        self._episodes.pop(key, None)
        return None if episode.work.cancelled() else episode.work.result()

    async def _play(self, episode: _Episode, task: Task) -> tuple[Outcome, Records]:
        """An episode that loses its worker begins again, with the same seeds. Nothing is kept of the first try."""

        async def generate(ids: Sequence[int], n: int, max_tokens: int, stop: Sequence[str]) -> list[Completion]:
            number, seed = next(self._numbers), derive_seed(task.seed, task.index, next(turns))
            episode.answers[number] = future = asyncio.get_running_loop().create_future()
            episode.asks.put_nowait(Ask(number, with_images(ids, images_of(ids)), n, max_tokens, tuple(stop), seed))
            try:
                return await future
            finally:
                del episode.answers[number]

        tries = 0
        while True:
            turns = count(bool(task.first))
            try:
                with metric_scope(records := Records()):
                    return await self._player.play(task, generate, tries), records
            except WorkerLost:
                tries += 1
