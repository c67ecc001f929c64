"""Chooses the worker for each call, and how many calls run at once."""

import asyncio
import pickle
import random
import resource
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any

import cloudpickle

from forge.clock import Changes
from forge.config import snapshot
from forge.errors import RunError
from forge.observability import metrics, notice
from forge.workers import in_process, usage
from forge.workers.fork_server import ForkServer, Imports
from forge.workers.process import QUICK_S, Answer
from forge.workers.worker import TimeLimit, Worker, WorkerLost

TRIES = 3
"""How often a call is made that loses its worker through no known fault of its own."""

MAX_CALLS = 512
MAX_PROCESSES = 512
# What all of a pool's processes may take of the memory, and of each core to import the user's code.
_MEMORY_BYTES, _START_S = 4 << 30, 20
_SAMPLED_WORKERS = 2  # For each function at each tick. Reading one that has a browser takes milliseconds.


class _Gate:
    """Admits the calls of one function: as many as would keep three quarters of the cores busy, by earlier ones' use.

    More would only slow each other down. A call that queues for a busy core takes long and uses little, as one that
    waits does, so the time that calls wait is found by sampling whether they are asleep.
    """

    def __init__(self, cores: int, most: int, processes: Callable[[], int]) -> None:
        self._cores, self._most, self._processes = cores, most, processes
        self._asleep_s = self._cpu_s = self._share_asleep = 0.0
        self._running = 0
        self._waiting: deque[tuple[asyncio.Future[None], bool]] = deque()
        self._plain: dict[object, tuple[Worker, list[float]]] = {}
        """Each plain call under way, with the share of them that was asleep at each tick since it began."""
        self.is_quick, self.calls = False, 0

    async def call(
        self, worker: Worker, method: str, calls: Sequence[tuple[Any, ...]], is_async: bool, lease: int = 0
    ) -> list[Answer | WorkerLost]:
        """Make calls that have been admitted, and learn from them."""
        key, shares = object(), list[float]()
        if not is_async:
            self._plain[key] = worker, shares
        try:
            outcomes = await worker.call(method, calls, is_async, bool, lease)
        finally:
            self._plain.pop(key, None)
        self.calls += 1
        wall_s, cpu_s = sum(one.wall_s for one in outcomes), sum(one.cpu_s for one in outcomes)
        self.is_quick = wall_s < QUICK_S * len(outcomes) and all(isinstance(one, Answer) for one in outcomes)
        self._asleep_s = 0.9 * self._asleep_s + wall_s * fmean(shares or [self._share_asleep])
        self._cpu_s = 0.9 * self._cpu_s + cpu_s
        return outcomes

    def sample(self) -> dict[Worker, float]:
        """Look at a few of its plain calls. Returns the chance that each one's worker is awake."""
        if calls := [(worker, shares) for worker, shares in self._plain.values() if worker.started.done()]:
            sampled = random.sample(calls, min(len(calls), _SAMPLED_WORKERS))
            share = fmean(usage.is_asleep(worker.pid) for worker, _ in sampled)
            self._share_asleep = (self._share_asleep + share) / 2
            for _, shares in calls:
                shares.append(share)
        return {worker: 1 - self._share_asleep for worker, _ in calls}

    def _has_room(self, is_async: bool) -> bool:
        waiters = min(0.75 * self._cores * (self._cpu_s + self._asleep_s) / (self._cpu_s + QUICK_S), self._processes())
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
        self._spares: list[Worker] = []
        """Each takes one call or episode that has lost its worker, so that another death shows whose it is."""
        self._spare_users, self._changes = 0, Changes()
        self._most = MAX_PROCESSES if grows else workers
        self._gates: defaultdict[Hashable, _Gate] = defaultdict(partial(_Gate, workers, max_calls, lambda: self._most))
        self._all: set[Worker] = set()
        self._libraries_bytes = 0
        """What the first worker alone holds, as it has imported the libraries that the others share."""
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
            if second := await (worker := self._add(self._workers, bool)).started:
                self._libraries_bytes = self._first.own_bytes() - worker.own_bytes()
                self._allow(int(_START_S * self._cores / max(second.cpu_s, QUICK_S)))
                self._measure(worker)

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
            async with (gate := self._gates[kind, is_first_try]).admitted(is_async):
                size = len(untaken) if is_first_try and gate.is_quick else 1
                if taken := [untaken.popleft() for _ in range(min(size, len(untaken)))]:
                    async with self._using(is_async, not is_first_try) as worker:
                        own = await gate.call(worker, method, [calls[index] for index in taken], is_async)
                        self._measure_again(gate, worker)
                    outcomes.update(zip(taken, own, strict=True))

        if self._gates[kind, True].is_quick:
            await use_a_worker(True)
        for tries in range(TRIES):
            if untaken:
                await asyncio.gather(*[use_a_worker(not tries) for _ in untaken])
            untaken += (index for index, one in outcomes.items() if isinstance(one, WorkerLost) and not one.is_to_blame)
        return [_result(outcomes[index]) for index in range(len(calls))]

    @asynccontextmanager
    async def _using(self, is_async: bool, is_alone: bool) -> AsyncIterator[Worker]:
        """An idle worker, or a new one, or where there can be no more the least busy."""
        if self._stand_in:
            yield self._stand_in
            return
        if is_alone:
            await self._changes.until(lambda: self._spare_users < self._most)
        workers = self._spares if is_alone else self._shared if is_async else self._workers
        workers[:] = [worker for worker in workers if not worker.is_retired]
        worker = min(workers, key=lambda worker: worker.users, default=None)
        has_room = is_alone or len(workers) < self._cores
        if not worker or (worker.users and (has_room or (not is_async and self._may_grow()))):
            worker = self._add(workers, bool)
        worker.users += 1
        self._spare_users += is_alone
        try:
            yield worker
        finally:
            worker.users -= 1
            if is_alone:
                self._spare_users -= 1
                self._changes.notify()
            if worker.is_retired and not worker.users:
                worker.kill()

    def _add(self, workers: list[Worker], describe: Callable[[], Any]) -> Worker:
        workers.append(worker := Worker(self._server, (self._make, describe), self._limit))
        self._all.add(worker)
        return worker

    def _may_grow(self) -> bool:
        if self._grows and len(self._workers) >= self._most:
            notice(
                f"your plain functions take turns in {self._most} processes, which is as many as memory and start-up "
                "time allow; async functions would share a process"
            )
        return len(self._workers) < self._most

    def _measure_again(self, gate: _Gate, worker: Worker) -> None:
        """A function may load much at its first call, so memory is measured then, and each time the calls double."""
        if gate.calls.bit_count() == 1 and worker in self._workers:
            self._measure(worker)

    def _measure(self, worker: Worker) -> None:
        self._allow(_MEMORY_BYTES // max(worker.own_bytes() - self._libraries_bytes * (worker is self._first), 1))

    def _allow(self, processes: int) -> None:
        if not self._grows:
            return
        self._most = max(self._cores, min(self._most, processes))
        # A few too many are not worth the episodes that would begin again.
        for worker in self._workers[self._most :] if len(self._workers) > 1.5 * self._most else ():
            self._workers.remove(worker)
            worker.is_surplus = worker.is_retired = True
            if not worker.users:
                worker.kill()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._limit.tick_s)
            self._all = {worker for worker in self._all if not worker.is_dead}
            # A gate cannot foresee that calls will compute where earlier ones waited.
            awake = {worker: chance for gate in self._gates.values() for worker, chance in gate.sample().items()}
            crowding = max(sum(awake.values()) / self._cores, 1)
            for worker in self._all:
                worker.tick(crowding)
            while self._spares and not self._spare_users:
                self._spares.pop().kill()

    async def close(self) -> None:
        if self._ticking:
            self._ticking.cancel()
        for worker in self._all:
            worker.hang_up()
        await asyncio.sleep(0)  # In which their sockets close.
        await self._server.close()


class Lease:
    """One worker for all of an episode's calls, so that its handler can keep an object there under `key`."""

    _keys = count(2)

    def __init__(self, pool: WorkerPool, is_async: bool, tries: int = 0) -> None:
        """After `tries` that lost their worker, the episode gets one to itself."""
        self.key = next(self._keys)
        self._pool, self._is_async, self._tries = pool, is_async, tries
        self._stack = AsyncExitStack()
        self.worker: Worker | None = None

    async def __aenter__(self) -> "Lease":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.worker:
            self.worker.release(self.key)
        await self._stack.aclose()

    @property
    def is_open(self) -> bool:
        """Whether it has a worker, and that one lives."""
        return self.worker is not None and not self.worker.is_dead

    def may_try_again(self, loss: WorkerLost) -> bool:
        return not loss.is_to_blame and self._tries + 1 < TRIES

    async def call(self, method: str, *arguments: Any, kind: Hashable = None) -> Any:
        """As `WorkerPool.call`, but it is never made again."""
        worker = await self._chosen()
        async with (gate := self._pool._gates[kind or method]).admitted(self._is_async):
            if worker.is_surplus and not self._tries:
                raise WorkerLost("its process took too much memory", is_to_blame=False)
            outcomes = await gate.call(worker, method, [arguments], self._is_async, self.key)
            self._pool._measure_again(gate, worker)
        return _raised(outcomes[0])

    async def stay(self, method: str, *arguments: Any, is_excused: Callable[[], bool] = bool) -> Any:
        """A call that never waits for its turn, and whose time does not count while `is_excused`."""
        worker = await self._chosen()
        return _raised((await worker.call(method, [arguments], self._is_async, is_excused, self.key))[0])

    async def _chosen(self) -> Worker:
        if not self.worker:
            self.worker = await self._stack.enter_async_context(self._pool._using(self._is_async, bool(self._tries)))
        return self.worker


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
