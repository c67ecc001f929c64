"""The rollout whose episodes are played in the environment role. It samples what each of them asks for."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from forge import clock
from forge.config.schema import Config
from forge.controller.handles import Service
from forge.controller.replica import Replica, ReplicaFailure
from forge.data.rows import Row
from forge.errors import RunError
from forge.observability import Reduce, Tracer, metrics, notice, record_metric
from forge.rl.types import Completion, Episode, Slot
from forge.rollouts.sampler import PolicySampler
from forge.rollouts.tasks import Ask, Outcome, Task
from forge.run.batching import LockstepBatcher

# Failures of every episode in so many groups in a row, and so many episodes, stop the run.
FAILED_AT_START, FAILED_LATER = (2, 8), (16, 128)
_SPARE_S, _LEAST_PATIENCE_S = 10, 0.5

_keys = count()


class _Turnout:
    """Tells the lockstep, if there is one, how many episodes of a group each round is to wait for."""

    def __init__(self, lockstep: LockstepBatcher | None, slot: Slot, episodes: int) -> None:
        self._lockstep, self._slot, self._unfinished, self._excused = lockstep, slot, episodes, 0

    def tell(self) -> None:
        if self._lockstep:
            self._lockstep.expect(self._slot, self._unfinished - self._excused if self._unfinished else None)

    def finish(self) -> None:
        self._unfinished -= 1
        self.tell()

    @contextmanager
    def excused(self) -> Iterator[None]:
        self._excused += 1
        self.tell()
        try:
            yield
        finally:
            self._excused -= 1
            self.tell()


class RemoteEpisodes:
    def __init__(self, config: Config, environment: Service, lockstep: LockstepBatcher | None) -> None:
        self._config, self._environment, self._lockstep = config, environment, lockstep
        self._name = f"the agent {config.agent}" if config.agent else f"the environment {config.environment.fn}"
        self._room = asyncio.Semaphore(config.environment.max_episodes or 1 << 62)
        self._patience_s = config.environment.timeout_s * 2 / 3
        self._may_observe: asyncio.Future[bool] | None = None
        self._failed_groups = self._failed_episodes = 0
        groups = config.steps * config.prompts_per_step  # A shorter run must not end as if it had trained.
        self._failed_at_start = tuple(map(min, FAILED_AT_START, (groups, groups * config.group_size)))
        self._has_worked = self._has_told = False

    async def __call__(self, row: Row, sampler: Any) -> list[Episode]:
        size, turnout = sampler.group_size, _Turnout(self._lockstep, sampler.prompt.slot, sampler.group_size)

        async def play(task: Task) -> Outcome:
            with turnout.excused() if self._room.locked() else nullcontext():
                await self._room.acquire()
            try:
                outcome = await self._outlast_faults(task, sampler, turnout)
            finally:
                self._room.release()
            turnout.finish()
            return outcome

        self._may_observe = self._may_observe or asyncio.ensure_future(self._environment.may_observe.route())
        # Where the first turns all follow the row's prompt, the engine reads that once.
        firsts = [None] * size if await asyncio.shield(self._may_observe) else await sampler(row.prompt, n=size)
        shared = (row, len(sampler.prompt_ids), sampler.max_tokens, sampler.seed)
        turnout.tell()
        async with asyncio.TaskGroup() as tasks:
            plays = [tasks.create_task(play(Task(*shared, index, first))) for index, first in enumerate(firsts)]
        self._watch([one.result() for one in plays], sampler.prompt.held_out)
        return [one.result().episode for one in plays]

    async def _outlast_faults(self, task: Task, sampler: PolicySampler, turnout: _Turnout) -> Outcome:
        """An episode stays on one replica. If that dies it begins again on another, and only that try is kept."""
        calls: dict[Ask, asyncio.Task[list[Completion]]] = {}

        def sample(ask: Ask) -> Awaitable[list[Completion]]:
            """In lockstep a later try gets the first one's completions, so that the rounds are as without the fault."""
            options: dict[str, Any] = {"n": ask.n, "max_tokens": ask.max_tokens, "stop": ask.stop, "seed": ask.seed}
            if not self._lockstep:
                return sampler(ask.prompt_ids, **options)
            if (ask := replace(ask, number=0)) not in calls:
                calls[ask] = asyncio.create_task(sampler(ask.prompt_ids, **options))
            return asyncio.shield(calls[ask])

        async def play(replica: Replica) -> Outcome:
            try:
                return await self._relay(replica, key := next(_keys), task, sample, turnout)
            except BaseException:
                with suppress(ReplicaFailure, TimeoutError):
                    await clock.wait_for(replica.call("cancel", key), self._config.environment.timeout_s + _SPARE_S)
                raise

        try:
            return await self._environment.replica_set.attempt("episode", play)
        finally:
            _abandon(calls.values())

    async def _relay(
        self, replica: Replica, key: int, task: Task, sample: Callable[[Ask], Awaitable[Any]], turnout: _Turnout
    ) -> Outcome:
        sampling, turn = set[asyncio.Task[Any]](), Tracer("environment_perf/turn").start()

        async def answer(ask: Ask) -> None:
            completions = await sample(ask)
            turn.start()
            await replica.call("answer", key, ask.number, completions)

        event = asyncio.ensure_future(replica.call("begin", key, task))
        try:
            while True:
                if self._lockstep and not sampling:
                    await self._wait_in_lockstep(event, turnout)
                # An agent may have several calls under way, and the error of any must end the wait for its next.
                done, _ = await asyncio.wait([event, *sampling], return_when=asyncio.FIRST_COMPLETED)
                for one in done & sampling:
                    sampling.remove(one)
                    one.result()
                if event not in done:
                    continue
                with suppress(RuntimeError):  # It has not started, as the episode was waiting for the policy too.
                    turn.stop()
                if not isinstance(said := event.result()[0], Ask):
                    metrics.absorb(said[1])
                    return said[0]
                sampling.add(asyncio.create_task(answer(said)))
                event = asyncio.ensure_future(replica.call("next", key))
        finally:
            _abandon([event, *sampling])

    async def _wait_in_lockstep(self, event: asyncio.Future[Any], turnout: _Turnout) -> None:
        """An episode that takes this long may be waiting for another, as for a lock, and so rounds go on without it."""
        try:
            await clock.wait_for(asyncio.wait([event]), self._patience_s)
        except TimeoutError:
            self._patience_s = min(self._patience_s, _LEAST_PATIENCE_S)  # The run no longer repeats bit for bit.
            with turnout.excused():
                await asyncio.wait([event])

    def _watch(self, outcomes: list[Outcome], held_out: bool) -> None:
        faults = [one.fault for one in outcomes if one.fault]
        record_metric("environment/count_errors", len(faults), Reduce.SUM)
        if faults and not self._has_told:
            self._has_told = True
            cause = faults[0].splitlines()[-1]
            notice(f"{self._name} failed ({cause[:500]}); such episodes are scored as when a reward fails")
        if len(faults) < len(outcomes):
            self._has_worked, self._failed_groups, self._failed_episodes = True, 0, 0
        elif not held_out:
            self._failed_groups += 1
            self._failed_episodes += len(faults)
            groups, episodes = FAILED_LATER if self._has_worked else self._failed_at_start
            if self._failed_groups >= groups and self._failed_episodes >= episodes:
                raise RunError(f"{self._name} fails in every episode:\n{faults[-1]}")


def _abandon(work: Iterable[asyncio.Future[Any]]) -> None:
    for one in work:
        one.cancel()
        one.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
