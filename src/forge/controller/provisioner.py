"""Hands out process meshes on named host meshes, notices when one fails, and stops them all."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import monarch.actor
from monarch.actor import default_bootstrap_cmd

from forge.config import snapshot
from forge.config.schema import ProvisionerConfig
from forge.controller.agent import Agent, ProcessInfo
from forge.controller.cluster import Cluster
from forge.controller.environment import inheritable, rank_environment
from forge.controller.exiting import join_threads_at_exit
from forge.controller.family import Family, newborn
from forge.controller.hosts import Host, Seat
from forge.controller.replica import Replica, ReplicaFailure
from forge.controller.timeouts import configure_monarch
from forge.observability import metrics

configure_monarch()

_active: list["Provisioner"] = []
_serial = count()


class Provisioner:
    """Actors started inside `async with Provisioner():` are stopped on every way out of the block.

    Outside such a block they belong to a default provisioner, until `forge.shutdown()` or the program's end.
    """

    def __init__(
        self,
        log_dir: Path | None = None,
        config: ProvisionerConfig | None = None,
        say: Callable[[str], None] = partial(print, flush=True),  # noqa: B008
    ) -> None:
        """With `log_dir`, each process prints to a file there. `say` gets what a launcher is waiting for."""
        join_threads_at_exit()
        self._config = config or ProvisionerConfig()
        self.cluster = Cluster(self._config, log_dir, say, self._lose)
        self.own_host = self.cluster.own_host
        self.replicas: list[Replica] = []
        self._log_dir = log_dir
        self._held: Counter[Seat] = Counter()
        self._reserved: Counter[Seat] = Counter()
        self.lost_hosts: set[Host] = set()
        self._first_failure: Future[Exception] = Future()
        self._keepers: set[asyncio.Task[None]] = set()
        self._environment = ExitStack()

    @staticmethod
    def current() -> "Provisioner":
        return _active[-1] if _active else Provisioner()._activate()

    def _activate(self) -> Self:
        # Monarch's own hook would interrupt the controller at the death of any process.
        monarch.actor.unhandled_fault_hook = _on_fault
        self._environment.enter_context(inheritable(self._config.env))
        _active.append(self)
        return self

    async def __aenter__(self) -> Self:
        return self._activate()

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def reserve(self, seats: Iterable[Seat]) -> None:
        """Count these seats as in use already, for replicas that are planned and will start later."""
        self._reserved.update(seats)

    def hold(self, seats: Sequence[Seat]) -> None:
        """Count a replica's seats as in use until `release`, in place of any reservation."""
        self._reserved -= Counter(seats)
        self._held += Counter(seats)

    def release(self, seats: Sequence[Seat]) -> None:
        self._held -= Counter(seats)

    async def spawn(
        self,
        role: str,
        index: int = 0,
        *,
        seats: Sequence[Seat],
        procs: int = 1,
        threads: int = 1,
        kept: bool = False,
    ) -> Replica:
        """Launch one replica, `procs` on each seat. Its `introduce` waits until they answer.

        The caller sees to the failure of one that is `kept`, which `failure` then does not report.
        """
        hosts = [seat.host for seat in seats]
        for lost in self.lost_hosts.intersection(hosts):  # Monarch would wait for it.
            raise ReplicaFailure(f"{role} cannot start: its host {lost.name} is lost")

        def command(point: Any) -> Any:
            variables = rank_environment(seats, procs, point.rank, threads, self._config.env)
            command = default_bootstrap_cmd().with_env(variables)
            command.program = hosts[point.rank // procs].python
            return command

        name = f"forge{next(_serial)}_"
        host_mesh = await self.cluster.host_mesh(hosts)
        log_dir = self._log_dir and self._log_dir.resolve()  # The run's folder may have been renamed.
        try:
            mesh = host_mesh.spawn_procs({"procs": procs}, name=name + "procs", bootstrap_command=command)
            agent = mesh.spawn(name + "agent", Agent, role, index, seats, log_dir, snapshot.current())
        except ValueError as error:  # How Monarch reports a launch that has already failed.
            await Family(newborn(name)).end()
            raise ReplicaFailure(f"{role} cannot start: {error}") from None
        leases = [lease for host in hosts if (lease := self.cluster.lease(host))]
        replica = Replica(role, index, name, seats, leases, mesh, agent)
        if not kept:
            replica.on_failure = self._abort
        self.replicas = [*(other for other in self.replicas if not other.gone), replica]
        self.keep(replica.watch())
        return replica

    def keep(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background until this provisioner stops. `failure` reports its error."""

        def end(task: asyncio.Task[None]) -> None:
            self._keepers.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._abort(error)

        self._keepers.add(task := asyncio.create_task(work))
        task.add_done_callback(end)
        return task

    @property
    def processes(self) -> list[ProcessInfo]:
        return [info for replica in self.replicas for info in replica.processes]

    async def collect_metrics(self, step: float = float("inf")) -> metrics.Records:
        """What all processes, this one too, have recorded for steps up to `step` since the last call."""
        records = metrics.drain(step)

        async def drain(replica: Replica) -> None:
            with suppress(ReplicaFailure):
                for part in await replica.wait("drain", replica.agents.call("drain", step)):
                    records.merge(part)

        await asyncio.gather(*(drain(replica) for replica in self.replicas if replica.processes))
        return records

    async def failure(self) -> Exception:
        """Wait until a process or an actor dies, and is not restarted."""
        return await asyncio.shield(asyncio.wrap_future(self._first_failure))

    async def find_failure(self) -> Exception | None:
        """Check every process now, and return what `failure` would."""
        await asyncio.gather(*(replica.probe() for replica in self.replicas))
        return self._first_failure.result() if self._first_failure.done() else None

    async def settle(self) -> None:
        """Wait for the calls whose callers were cancelled, so that nothing of that work comes later."""
        if calls := [call for replica in self.replicas for call in replica.abandoned]:
            await asyncio.wait(calls)

    def waiting_for(self) -> str:
        """The calls that have not returned, for a message."""
        calls = [f"{replica}.{name} ({n})" for replica in self.replicas for name, n in (+replica.pending).items()]
        return ", ".join(calls) or "no call"

    async def stop(self) -> None:
        await asyncio.shield(self._stop())

    async def _stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        try:
            await asyncio.gather(*self._keepers, return_exceptions=True)
            await asyncio.gather(*(replica.stop() for replica in self.replicas))
        finally:
            await self.cluster.release()
        self._environment.close()
        if self in _active:
            _active.remove(self)

    def _report(self, mesh_name: str, report: str) -> None:
        for replica in self.replicas:
            if mesh_name.startswith(replica.name):
                replica.fail(report)

    def _lose(self, host: Host) -> None:
        self.lost_hosts.add(host)
        for replica in self.replicas:
            if any(seat.host == host for seat in replica.seats):
                replica.fail(f"its host {host.name} is lost")

    def _abort(self, error: Exception) -> None:
        with suppress(InvalidStateError):  # It is not the first.
            self._first_failure.set_result(error)


def seats_in_use() -> list[Seat]:
    """The seats of every replica of this program, whoever placed it. All choices of GPUs start from them."""
    return [seat for provisioner in _active for seat in (provisioner._held + provisioner._reserved).elements()]


async def shutdown() -> None:
    """Stop every actor that this program has started."""
    for provisioner in list(_active):
        await provisioner.stop()


def _on_fault(failure: Any) -> None:
    """Runs on one of Monarch's threads. Reports of its own helper actors only echo those of ours."""
    for provisioner in list(_active):
        provisioner._report(failure.mesh_name, failure.report())
