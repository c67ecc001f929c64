"""Starts process meshes on named host meshes, each in its environment; notices when one fails; and stops them all."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import monarch.actor
from monarch.actor import default_bootstrap_cmd

from forge.cluster.cluster import Cluster
from forge.cluster.hosts import LOOPBACK, Host, HostAllocation
from forge.cluster.monarch_setup import configure_monarch, join_threads_at_exit
from forge.cluster.process_tree import ProcessTree, newborn
from forge.config import env, snapshot
from forge.config.schema import ProvisionerConfig
from forge.controller.replica import Replica, ReplicaFailure
from forge.controller.sidecar import ProcessInfo, Sidecar
from forge.observability import metrics

# Each is set unless the user's environment has it.
_DEFAULTS = {
    # Roles share cores, and OpenMP threads that spin while they wait make a step three times as slow.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Huge pages for torch's large CPU tensors, which are allocated and faulted in anew every step.
    "THP_MEM_ALLOC_ENABLE": "1",
}


@contextmanager
def inheritable(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables in this process for a while, so that those that start on its host have them."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def rank_environment(
    allocations: Sequence[HostAllocation], procs: int, rank: int, threads: int, inherited: Collection[str]
) -> dict[str, str]:
    """The environment variables of one of a replica's ranks, `procs` on each of its allocations.

    It leaves out `inherited`, the names in `provisioner.env`. A process gets those from its host's environment, since
    Monarch writes the variables of a command to its log and into its errors.
    """
    allocation = allocations[rank // procs]
    # Only ranks on several hosts listen beyond loopback.
    interface = allocation.host.interface if len(allocations) > 1 else "lo"
    common = {
        **{name: os.environ.get(name, value) for name, value in _DEFAULTS.items()},
        **env.exported(),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "TOKENIZERS_PARALLELISM": "false",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "VLLM_HOST_IP": LOOPBACK,
        "VLLM_NO_USAGE_STATS": "1",
    }
    return {
        **{name: value for name, value in common.items() if name not in inherited},
        "RANK": str(rank),
        "LOCAL_RANK": str(rank % procs),
        "WORLD_SIZE": str(procs * len(allocations)),
        "LOCAL_WORLD_SIZE": str(procs),
        # Not empty: vLLM 0.32 takes that for a GPU that is yet to come, and runs Triton on a CPU.
        "CUDA_VISIBLE_DEVICES": ",".join(allocation.gpu_ids) or "-1",
    }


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
        self._held: Counter[HostAllocation] = Counter()
        self._reserved: Counter[HostAllocation] = Counter()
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

    def reserve(self, allocations: Iterable[HostAllocation]) -> None:
        """Count these allocations as in use already, for replicas that are planned and will start later."""
        self._reserved.update(allocations)

    def hold(self, allocations: Sequence[HostAllocation]) -> None:
        """Count a replica's allocations as in use until `release`, in place of any reservation."""
        self._reserved -= Counter(allocations)
        self._held += Counter(allocations)

    def release(self, allocations: Sequence[HostAllocation]) -> None:
        self._held -= Counter(allocations)

    async def spawn(
        self,
        role: str,
        index: int = 0,
        *,
        allocations: Sequence[HostAllocation],
        procs: int = 1,
        threads: int = 1,
        kept: bool = False,
    ) -> Replica:
        """Launch one replica, `procs` on each allocation. Its `introduce` waits until they answer.

        The caller sees to the failure of one that is `kept`, which `failure` then does not report.
        """
        hosts = [allocation.host for allocation in allocations]
        for lost in self.lost_hosts.intersection(hosts):  # Monarch would wait for it.
            raise ReplicaFailure(f"{role} cannot start: its host {lost.name} is lost")

        def command(point: Any) -> Any:
            variables = rank_environment(allocations, procs, point.rank, threads, self._config.env)
            command = default_bootstrap_cmd().with_env(variables)
            command.program = hosts[point.rank // procs].python
            return command

        name = f"forge{next(_serial)}_"
        host_mesh = await self.cluster.host_mesh(hosts)
        log_dir = self._log_dir and self._log_dir.resolve()  # The run's folder may have been renamed.
        try:
            mesh = host_mesh.spawn_procs({"procs": procs}, name=name + "procs", bootstrap_command=command)
            sidecar = mesh.spawn(name + "sidecar", Sidecar, role, index, allocations, log_dir, snapshot.current())
        except ValueError as error:  # How Monarch reports a launch that has already failed.
            await ProcessTree(newborn(name)).end()
            raise ReplicaFailure(f"{role} cannot start: {error}") from None
        leases = [lease for host in hosts if (lease := self.cluster.lease(host))]
        replica = Replica(role, index, name, allocations, leases, mesh, sidecar)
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
                for part in await replica.wait("drain", replica.sidecars.call("drain", step)):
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
            if any(allocation.host == host for allocation in replica.allocations):
                replica.fail(f"its host {host.name} is lost")

    def _abort(self, error: Exception) -> None:
        with suppress(InvalidStateError):  # It is not the first.
            self._first_failure.set_result(error)


def allocations_in_use() -> list[HostAllocation]:
    """The allocations of every replica of this program, whoever placed it. All choices of GPUs start from them."""
    return [
        allocation for provisioner in _active for allocation in (provisioner._held + provisioner._reserved).elements()
    ]


async def shutdown() -> None:
    """Stop every actor that this program has started."""
    for provisioner in list(_active):
        await provisioner.stop()


def _on_fault(failure: Any) -> None:
    """Runs on one of Monarch's threads. Reports of its own helper actors only echo those of ours."""
    for provisioner in list(_active):
        provisioner._report(failure.mesh_name, failure.report())
