"""Chooses the worker for each call, and how many calls run at once."""

import asyncio
import pickle
import resource
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import cloudpickle
import psutil

from forge.config import snapshot
from forge.errors import RunError
from forge.observability import metrics, notice
from forge.workers import in_process
from forge.workers.fork_server import ForkServer, Imports
from forge.workers.process import Answer
from forge.workers.worker import TimeLimit, Worker, WorkerLost

TRIES = 3
"""How often a call is made that loses its worker through no known fault of its own."""

MAX_CALLS = 512
MAX_PROCESSES = 512
# What all of a pool's processes may take of the memory, and of each core to import the user's code.
_MEMORY_BYTES, _START_S = 4 << 30, 20
_QUICK_S = 0.001


class _Gate:
    """Admits the calls of one function: as many as would keep three quarters of the cores busy, by earlier ones' use.

    So those that compute run one to a core, where more would only make each other time out.
    """

    def __init__(self, cores: int, most: int, processes: Callable[[], int]) -> None:
        self._cores, self._most, self._processes = cores, most, processes
        self._wall_s = self._cpu_s = 0.0
        self._running = 0
        self._waiting: deque[tuple[asyncio.Future[None], bool]] = deque()
        self.is_quick = False

    def note(self, outcomes: Sequence[Answer | WorkerLost]) -> None:
        wall_s, cpu_s = sum(one.wall_s for one in outcomes), sum(one.cpu_s for one in outcomes)
        self.is_quick = wall_s < _QUICK_S * len(outcomes) and all(isinstance(one, Answer) for one in outcomes)
        self._wall_s, self._cpu_s = 0.9 * self._wall_s + wall_s, 0.9 * self._cpu_s + cpu_s

    def _has_room(self, is_async: bool) -> bool:
        waiters = min(0.75 * self._cores * self._wall_s / (self._cpu_s + _QUICK_S), self._processes())
        return self._running < (self._most if is_async else min(self._most, max(self._cores, waiters)))

    @asynccontextmanager
    async def admitted(self, is_async: bool) -> AsyncIterator[None]:
        self._waiting.append((turn := asyncio.get_running_loop().create_future(), is_async))
        self._admit()
        try:
            await turn
            yield
        finally:
            self._running -= not turn.cancelled()
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._has_room(self._waiting[0][1]):
            if not (turn := self._waiting.popleft()[0]).cancelled():
                self._running += 1
                turn.set_result(None)


class WorkerPool:
    def __init__(
        self,
        make_handler: Callable[[], Any],
        workers: int,
        timeout_s: float,
        timeout_key: str,
        grows: bool = False,
        max_calls: int = MAX_CALLS,
    ) -> None:
        """Each worker calls `make_handler` once. `timeout_key` is the config's name for the timeout.

        A pool that `grows` takes `workers` for its share of the cores, and adds processes for plain calls that wait.
        """
        # By value, as it may hold classes of the running program; and unpickled only once the snapshot is in use.
        self._make = partial(snapshot.within, snapshot.current(), partial(_make, cloudpickle.dumps(make_handler)))
        self._cores, self._grows, self._limit = workers, grows, TimeLimit(timeout_s, timeout_key)
        self._server = ForkServer()
        self._workers: list[Worker] = []
        self._shared: list[Worker] = [] if grows else self._workers
        """Those that take async calls. Only a pool that grows can keep plain calls out of their way."""
        self._most = MAX_PROCESSES if grows else workers
        self._gates: defaultdict[Hashable, _Gate] = defaultdict(partial(_Gate, workers, max_calls, lambda: self._most))
        self._all: set[Worker] = set()
        self._ticking: asyncio.Task[None] | None = None
        self._stand_in: Any = in_process.InProcessWorker() if in_process.is_on else None

    async def start(self) -> None:
        if self._stand_in:
            await self._stand_in.start(self._make)
            return
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each worker and connection takes one.
        self._ticking = asyncio.create_task(self._tick())
        self._first = self._add(self._workers, Imports.here)
        if not (ready := await self._first.started):
            raise RunError("a worker was killed while it imported your code, perhaps for lack of memory")
        if self._most > 1:
            await self._server.preload(ready.result)
            await self._add(self._workers, bool).started

    async def reserve(self, processes: int) -> None:
        """Start as many as will be needed now, while other roles are still starting."""
        while self._grows and not self._stand_in and len(self._workers) < processes and self._may_grow():
            await self._add(self._workers, bool).started

    async def call(self, method: str, *arguments: Any, kind: Hashable = None, is_async: bool = False) -> Any:
        """Call a method of any worker's handler. Raises `WorkerLost` if that hangs or ends its process."""
        (result,) = await self.call_each(method, [arguments], kind or method, is_async)
        if isinstance(result, WorkerLost):
            raise result
        return result

    async def call_each(
        self, method: str, calls: Sequence[tuple[Any, ...]], kind: Hashable, is_async: bool = False
    ) -> list[Any]:
        """The result of each call, or its `WorkerLost`. Calls of one `kind` should be of one function.

        Waking a worker costs more than a quick call, so those go to one worker together.
        """
        untaken, outcomes = deque(range(len(calls))), dict[int, Answer | WorkerLost]()

        async def use_a_worker(is_first_try: bool) -> None:
            """A further try is made alone, so that a death shows whose it is."""
            gate, shares = self._gates[kind, is_first_try], is_async and is_first_try
            async with gate.admitted(shares):
                size = len(untaken) if is_first_try and gate.is_quick else 1
                if taken := [untaken.popleft() for _ in range(min(size, len(untaken)))]:
                    with self._using(shares) as worker:
                        gate.note(own := await worker.call(method, [calls[index] for index in taken], is_async))
                    outcomes.update(zip(taken, own, strict=True))

        if self._gates[kind, True].is_quick:
            await use_a_worker(True)
        for tries in range(TRIES):
            if untaken:
                await asyncio.gather(*[use_a_worker(not tries) for _ in untaken])
            untaken += (index for index, one in outcomes.items() if isinstance(one, WorkerLost) and not one.is_to_blame)
        return [_result(outcomes[index]) for index in range(len(calls))]

    @contextmanager
    def _using(self, shares: bool) -> Iterator[Worker]:
        """An idle worker, or a new one, or where there can be no more the least busy."""
        if self._stand_in:
            yield self._stand_in
            return
        workers = self._shared if shares else self._workers
        workers[:] = [worker for worker in workers if not worker.is_retired]
        worker = min(workers, key=lambda worker: worker.users, default=None)
        if not worker or (worker.users and (len(workers) < self._cores or (not shares and self._may_grow()))):
            worker = self._add(workers, bool)
        worker.users += 1
        try:
            yield worker
        finally:
            worker.users -= 1
            if worker.is_retired and not worker.users:
                worker.kill()

    def _add(self, workers: list[Worker], describe: Callable[[], Any]) -> Worker:
        workers.append(worker := Worker(self._server, (self._make, describe), self._limit))
        self._all.add(worker)
        return worker

    def _may_grow(self) -> bool:
        """Each time that the pool has doubled, it looks at what a process costs. The first has libraries of its own."""
        if self._grows and len(self._workers) < self._most and len(self._workers).bit_count() == 1:
            ready = [one for one in self._workers if one is not self._first and one.started.done() and one.pid]
            with suppress(psutil.Error, IndexError):
                size, started = psutil.Process(ready[0].pid).memory_full_info().uss, ready[0].started.result()
                by_time = int(_START_S * self._cores / max(started.cpu_s if started else 0, _QUICK_S))
                self._most = min(MAX_PROCESSES, _MEMORY_BYTES // max(size, 1), by_time)
        if self._grows and len(self._workers) >= self._most:
            notice(
                f"your plain functions take turns in {max(self._most, self._cores)} processes, which is as many as "
                "memory and start-up time allow; async functions would share a process"
            )
        return len(self._workers) < self._most

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._limit.tick_s)
            self._all = {worker for worker in self._all if not worker.is_dead}
            for worker in self._all:
                worker.tick()

    async def close(self) -> None:
        if self._ticking:
            self._ticking.cancel()
        for worker in self._all:
            worker.hang_up()
        await asyncio.sleep(0)  # In which their sockets close.
        await self._server.close()


class Lease:
    """One worker for all of an episode's calls, so that it can keep an object there. It is chosen at the first.

    Async calls all run in one task, as libraries such as anyio need a connection to be closed where it was opened.
    """

    _keys = count(1)

    def __init__(self, pool: WorkerPool, is_async: bool, tries: int = 0) -> None:
        """After `tries` that lost their worker, the episode gets one to itself, so that a death shows whose it is."""
        self._tries = tries
        self.key = next(self._keys)
        self._pool, self._is_async, self._using = pool, is_async, pool._using(is_async and not tries)
        self.worker: Worker | None = None

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        if self.worker:
            self.worker.release(self.key)
            self._using.__exit__(None, None, None)

    @property
    def is_open(self) -> bool:
        """Whether it has a worker, and that one lives."""
        return self.worker is not None and not self.worker.is_dead

    def may_try_again(self, loss: WorkerLost) -> bool:
        return not loss.is_to_blame and self._tries + 1 < TRIES

    async def call(self, method: str, *arguments: Any, kind: Hashable = None) -> Any:
        """As `WorkerPool.call`, but it is never made again."""
        async with (gate := self._pool._gates[kind or method]).admitted(self._is_async):
            gate.note([outcome := await self._outcome(method, arguments)])
        return _raised(outcome)

    async def stay(self, method: str, *arguments: Any, is_excused: Callable[[], bool] = bool) -> Any:
        """A call that never waits for its turn, and whose time does not count while `is_excused`."""
        return _raised(await self._outcome(method, arguments, is_excused))

    async def _outcome(
        self, method: str, arguments: tuple[Any, ...], is_excused: Callable[[], bool] = bool
    ) -> Answer | WorkerLost:
        self.worker = self.worker or self._using.__enter__()
        return (await self.worker.call(method, [arguments], self._is_async, is_excused, self.key * self._is_async))[0]


def _make(pickled_function: bytes) -> Any:
    return pickle.loads(pickled_function)()


def _result(outcome: Answer | WorkerLost) -> Any:
    if isinstance(outcome, WorkerLost):
        return outcome
    if outcome.records:
        metrics.absorb(outcome.records)
    return outcome.result


def _raised(outcome: Answer | WorkerLost) -> Any:
    if isinstance(outcome, WorkerLost):
        raise outcome
    return _result(outcome)
