import asyncio
from collections.abc import Sequence

from forge.config.schema import Config
from forge.controller import ForgeActor, concurrent_endpoint
from forge.observability import Tracer
from forge.observability.metrics import metric_scope
from forge.rl.buffer import Buffer
from forge.rl.types import Batch, Group


class ReplayBufferActor(ForgeActor):
    """Gathers groups into their steps' batches."""

    def __init__(self, config: Config) -> None:
        self._sizes = (config.prompts_per_step, config.max_policy_age)
        self._buffer = Buffer(*self._sizes)
        self._takers: set[asyncio.Task[Batch]] = set()

    @concurrent_endpoint
    async def restore(self, groups: Sequence[Group]) -> None:
        """Hold just `groups`, and fail any `take` that waits."""
        for taker in self._takers:
            taker.cancel()
        self._buffer = Buffer(*self._sizes, groups)

    @concurrent_endpoint
    async def add(self, groups: Sequence[Group]) -> None:
        for group in groups:
            with group.prompt.metric_scope(), Tracer("buffer_perf/add"):
                await self._buffer.add(group)

    @concurrent_endpoint
    async def take(self, step: int) -> Batch:
        with metric_scope(step), Tracer("buffer_perf/sample"):
            self._takers.add(taker := asyncio.create_task(self._buffer.take(step)))
            await asyncio.wait([taker])
            self._takers.discard(taker)
            if taker.cancelled():
                raise LookupError(f"the buffer was rolled back before step {step} was whole")
            return taker.result()

    @concurrent_endpoint
    async def discard(self, step: int) -> None:
        self._buffer.discard(step)

    @concurrent_endpoint
    async def after(self, step: int) -> list[Group]:
        return self._buffer.after(step)
