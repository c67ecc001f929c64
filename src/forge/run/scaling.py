"""Changes how many replicas of the policy a live run has."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from monarch.actor import ActorError

from forge.cluster.cluster import Cluster
from forge.cluster.hosts import Host, HostAllocation
from forge.config.schema import Config
from forge.controller.handles import Service
from forge.controller.provisioner import allocations_in_use
from forge.errors import InputError, RunError
from forge.planning.placement import Placement, check_new_host, more_policy_allocations
from forge.run.control_channel import ControlChannel, ControlRequest


class Requests:
    """Answers `forge scale` until `aclose`. Only a `Scaler` has anything to grant."""

    def __init__(self, folder: Path) -> None:
        self._control_channel = ControlChannel(folder)
        self._serving = asyncio.create_task(self._control_channel.serve(self._handle))

    async def aclose(self) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._control_channel.close()

    async def _handle(self, request: ControlRequest) -> str:
        raise InputError("this run has no policy to scale")


class Scaler(Requests):
    """It takes requests from the start of a run, and carries them out between `connect` and `aclose`."""

    def __init__(self, config: Config, folder: Path, cluster: Cluster, tell: Callable[[str], None]) -> None:
        self._config, self._cluster, self._tell = config, cluster, tell
        self._settings = config.services.policy
        self._mesh = self._settings.mesh_name or "policy"
        # An index is never used twice, as logs and the count of restarts go by it.
        self._indices = count(self._settings.num_replicas)
        self._connected = asyncio.Event()
        super().__init__(folder)

    def connect(self, placement: Placement, policy: Service) -> None:
        self._placement, self._policy = placement, policy.replica_set
        self._connected.set()

    async def _handle(self, request: ControlRequest) -> str:
        if type(wanted := request.content.get("policy")) is not int or wanted < 1:
            raise InputError(f"policy={wanted} must be a whole number above 0")
        if not self._connected.is_set():
            request.say("the run is still starting")
            await self._connected.wait()
        if not request.path.exists():
            raise RunError("the request was withdrawn")
        had = len(self._policy.allocations)
        try:
            if wanted > had:
                await self._grow(wanted - had, request)
            elif wanted < had:
                await self._shrink(had - wanted, request)
        except (InputError, RunError, ActorError) as error:
            cause = error.exception if isinstance(error, ActorError) else error
            text = f"{str(cause if isinstance(cause, InputError | RunError) else error).rstrip()}\n{self._count()}"
            self._tell(f"not scaled to policy={wanted}: {text}")
            raise (InputError if isinstance(cause, InputError) else RunError)(text) from None
        finally:
            self._cluster.give_back_added(keep={allocation.host for allocation in allocations_in_use()})
        self._tell(self._count())
        return self._count()

    def _count(self) -> str:
        replicas = len(self._policy.allocations)
        return f"policy has {replicas} replica{'s' * (replicas != 1)}"

    async def _grow(self, more: int, request: ControlRequest) -> None:
        """Nothing starts unless all have an allocation. Those that do start stay, even if others cannot."""
        if (
            len(allocations := self._free_allocations(more)) < more
            and self._settings.hosts
            and not self._cluster.is_local
        ):
            await self._add_hosts(math.ceil((more - len(allocations)) / self._settings.replicas_per_host), request)
            allocations = self._free_allocations(more)
        if len(allocations) < more:
            raise InputError(
                f"there is room for {len(allocations)} more, not {more}: each vLLM replica of this run takes the "
                f"memory of {self._placement.engine.tensor_parallel} whole GPU(s), and too few are free"
            )
        request.say(
            f"starting {more} on {', '.join(dict.fromkeys(allocation.host.name for allocation in allocations))}"
        )
        starts = [self._policy.add(next(self._indices), [allocation]) for allocation in allocations]
        for error in filter(None, await asyncio.gather(*starts, return_exceptions=True)):
            raise error

    async def _shrink(self, fewer: int, request: ControlRequest) -> None:
        """Those that are down go first, and then the newest."""
        serving = {replica.index for replica in self._policy.serving}
        leaving = sorted(self._policy.allocations, key=lambda index: (index in serving, -index))[:fewer]
        request.say(f"draining {fewer}")
        await asyncio.gather(*(self._policy.remove(index, drain=True) for index in leaving))

    async def _add_hosts(self, number: int, request: ControlRequest) -> None:
        if self._placement.channel.transport == "shared_memory":
            raise InputError(
                "more replicas need another host, and the weights of this run go through shared memory; "
                "resume it with weight_sync.transport=torchstore or dcp"
            )
        adding = asyncio.ensure_future(self._cluster.add_hosts(self._mesh, number, request.say))
        withdrawn = asyncio.ensure_future(request.withdrawn())
        try:
            await asyncio.wait([adding, withdrawn], return_when=asyncio.FIRST_COMPLETED)
        finally:
            withdrawn.cancel()
            adding.cancel()
            await asyncio.wait([adding])
        with suppress(asyncio.CancelledError):
            for host in adding.result():
                check_new_host(self._placement, host)
            return
        raise RunError("the request was withdrawn")

    def _free_allocations(self, more: int) -> list[HostAllocation]:
        hosts: list[Host] | None = self._cluster.live_hosts(self._mesh)
        limit = self._settings.replicas_per_host if hosts is not None and self._settings.hosts else None
        own = [allocations[0] for allocations in self._policy.allocations.values()]
        candidates = [self._cluster.own_host] if hosts is None else hosts
        return more_policy_allocations(self._placement, candidates, own, allocations_in_use(), limit, more)
