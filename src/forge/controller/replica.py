"""One process mesh: the ranks of one replica of a role."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any

from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import ActorError

from forge import clock
from forge.cluster.hosts import LOOPBACK, HostAllocation
from forge.cluster.lease import Lease
from forge.cluster.process_tree import ExitStatuses, ProcessTree, State, newborn, state_of
from forge.controller.rpc import Ranks
from forge.controller.sidecar import ProcessInfo, Sidecar
from forge.errors import BrokenReplica, InputError, RunError

_GRACE_S = 3
_FROZEN_S = 15
_START_S = 300
_CONSTRUCTOR = "its constructor raised"


class ReplicaFailure(RunError):
    """A process died, or its actor did."""

    @property
    def in_constructor(self) -> bool:
        return _CONSTRUCTOR in str(self)


class Replica:
    def __init__(
        self,
        role: str,
        index: int,
        name: str,
        allocations: Sequence[HostAllocation],
        leases: Sequence[Lease],
        mesh: Any,
        sidecar: Any,
    ) -> None:
        """`leases` are those of the allocations' hosts. A replica on the controller's own has none."""
        self.role = role
        self.index = index
        self.name = name
        """Starts the name of each of its actors, which is how Monarch's reports are traced to it."""
        self.allocations = tuple(allocations)
        self.mesh = mesh
        self.sidecars = Ranks(sidecar, Sidecar)
        self.actors: Ranks | None = None
        """The role's own."""
        self.processes: list[ProcessInfo] = []
        self.pending: Counter[str] = Counter()
        """Calls that have not returned, by endpoint."""
        self.failure: ReplicaFailure | None = None
        self.on_failure: Callable[[ReplicaFailure], None] = lambda _: None
        self.abandoned: set[asyncio.Future[Any]] = set()
        """Calls that still run, although their callers were cancelled."""
        self._leases = leases
        self._process_tree: ProcessTree | None = None
        self._waits: set[asyncio.Future[Any]] = set()
        self._stopping: asyncio.Future[None] | None = None

    def __str__(self) -> str:
        return self.role if self.index == 0 else f"{self.role} replica {self.index}"

    @property
    def stopped(self) -> bool:
        return self._stopping is not None

    @property
    def gone(self) -> bool:
        return self._stopping is not None and self._stopping.done()

    @property
    def healthy(self) -> bool:
        return not self.failure and not self.stopped

    def fail(self, report: str) -> ReplicaFailure:
        """Record a failure, unless there is an earlier one, and end all calls with it. Any thread may call it."""
        if self.healthy:
            self.failure = ReplicaFailure(f"{self} failed: {_own_part(report)}")
            self.on_failure(self.failure)
        self._end_waits()
        return self._why_not_serving()

    async def failed(self) -> ReplicaFailure:
        """Wait until it fails or is stopped."""
        self._waits.add(end := asyncio.get_running_loop().create_future())
        try:
            if self.healthy:
                await asyncio.wait([end])
        finally:
            self._waits.discard(end)
        return self._why_not_serving()

    async def introduce(self) -> None:
        """Learn who the processes are."""
        try:
            self.processes = await clock.wait_for(self.ask_sidecars("info"), _START_S)
        except TimeoutError:
            raise self.fail(f"its processes did not start within {_START_S} s") from None
        self.track()

    async def rendezvous(self) -> None:
        """Make `init_process_group()` work in the ranks."""
        if len(self.processes) > 1:
            address = self.allocations[0].host.address if len(self.allocations) > 1 else LOOPBACK
            (port,) = await self.wait("serve_store", [self.sidecars.each[0].serve_store.call_one(address)])
            rendezvous = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
            await self.ask_sidecars("set_environment", rendezvous)

    async def watch(self) -> None:
        """Notice a process that is frozen or dead. Monarch misses a death if it was just asking that process."""
        local: set[int] = set()
        frozen_for = clock.Stopwatch()
        with closing(ExitStatuses()) as statuses:
            while self.healthy:
                if self._leases:
                    states = await self._remote_states()
                else:
                    local.update([info.pid for info in self.processes] or newborn(self.name))
                    statuses.follow(local)
                    states = [*map(state_of, local)]
                if "ended" in states:
                    await asyncio.sleep(1.4)  # Monarch's report is the better one, as it has the signal on any host.
                    self.fail(", ".join(["its process has ended", *statuses.causes()]))
                elif "frozen" not in states:
                    frozen_for = clock.Stopwatch()
                elif frozen_for.elapsed() > _FROZEN_S:
                    self.fail(f"its process has been frozen for {_FROZEN_S} s")
                await asyncio.sleep(0.8 if self._leases else 0.2)

    async def _remote_states(self) -> list[State]:
        asked = (
            lease.states(self._pids_on(allocation))
            for allocation, lease in zip(self.allocations, self._leases, strict=True)
        )
        return [state for states in await asyncio.gather(*asked) for state in states]

    def _pids_on(self, allocation: HostAllocation) -> list[int]:
        return [info.pid for info in self.processes if info.host == allocation.host.name]

    async def probe(self) -> None:
        """Find out now whether a process has died. A death often shows first as the errors of those that it served."""
        with suppress(TimeoutError, ReplicaFailure):
            await clock.wait_for(self.ask_sidecars("info"), _GRACE_S)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every rank's actor, and return the results in rank order."""
        assert self.actors
        return await self.wait(name, self.actors.call(name, *args, **kwargs))

    async def scatter(self, name: str, values: Sequence[Any]) -> list[Any]:
        """Call an endpoint on every rank, each with its own of `values`."""
        assert self.actors
        return await self.wait(name, self.actors.scatter(name, values))

    async def ask_sidecars(self, name: str, *args: Any) -> list[Any]:
        """Call an endpoint of every rank's `Sidecar`."""
        try:
            return await self.wait(name, self.sidecars.call_directly(name, *args))
        except ValueError as error:  # How Monarch reports a process that ends before it has any actor.
            raise self.fail(str(error)) from None

    async def wait(self, name: str, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        """The results of calls to this replica's ranks, or the first error as soon as it comes.

        Monarch's `call` waits for every rank, and so for ever when one raises and the rest sit in a collective.
        """
        if not self.healthy:
            raise self._why_not_serving()
        try:
            return await asyncio.shield(results := self._begin(name, calls))
        except ActorError as error:
            if isinstance(error.exception, BrokenReplica):
                raise self.fail(str(error.exception)) from None
            error.message, error.role = f"{self} failed in {name}:", self.role
            raise
        except SupervisionError as error:
            raise self.fail(str(error)) from None
        except asyncio.CancelledError:
            if not self.healthy and (task := asyncio.current_task()) and not task.cancelling():
                raise self._why_not_serving() from None
            if not results.done():
                self.abandoned.add(results)
            raise

    def _begin(self, name: str, calls: Iterable[Awaitable[Any]]) -> asyncio.Future[list[Any]]:
        def end(results: asyncio.Future[Any]) -> None:
            self.pending[name] -= 1
            self._waits.discard(results)
            self.abandoned.discard(results)
            if not results.cancelled():
                results.exception()  # Or asyncio would log the errors of abandoned calls.

        self._waits.add(results := asyncio.gather(*calls))
        self.pending[name] += 1
        results.add_done_callback(end)
        return results

    def _end_waits(self) -> None:
        for wait in list(self._waits):
            with suppress(RuntimeError):  # Its loop has closed.
                wait.get_loop().call_soon_threadsafe(wait.cancel)

    def _why_not_serving(self) -> ReplicaFailure:
        """A new exception each time, as each gathers a traceback that keeps its frames alive."""
        return ReplicaFailure(str(self.failure or f"{self} has been stopped"))

    async def stop(self) -> None:
        """End the processes and their children. A caller that is cancelled does not interrupt that."""
        self._stopping = self._stopping or asyncio.ensure_future(self._stop())
        if not self._stopping.done():
            await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        self._end_waits()
        self.track()
        if self.failure:  # The survivors may sit in a collective, and would not answer.
            await self._kill()
        with suppress(Exception):  # A dead or stuck process cannot answer, and is killed below.
            await clock.wait_for(self.mesh.stop(), _GRACE_S)
        await self._kill()

    async def _kill(self) -> None:
        if self._process_tree:
            await self._process_tree.end()
        elif not self._leases:
            await ProcessTree(newborn(self.name)).end()
        for allocation, lease in zip(self.allocations, self._leases, strict=False):
            await lease.end(self._pids_on(allocation))

    def track(self) -> None:
        """Note the children of processes on this host. On other hosts the worker looks after them."""
        if self._process_tree:
            self._process_tree.track()
        elif self.processes and not self._leases:
            self._process_tree = ProcessTree(info.pid for info in self.processes)


def is_fatal(error: ActorError) -> bool:
    """Whether the actor has found that the run cannot go on, so that trying again is pointless."""
    return isinstance(error.exception, InputError | RunError)


def _own_part(report: str) -> str:
    """A report without Monarch's preamble, or the frames that lead to a constructor."""
    if "self.instance = Class(" in report:
        frames = report.partition("self.instance = Class(")[2].splitlines()[1:]
        return "\n".join([_CONSTRUCTOR, *(line for line in frames if line.strip(" ^~"))])
    return report.rpartition("all its descendants have failed:")[2].strip()
