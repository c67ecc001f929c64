"""Changes how many replicas of the policy a live run has."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from monarch.actor import ActorError

from forge.config.schema import Config
from forge.controller.cluster import Cluster
from forge.controller.hosts import Host, Seat
from forge.controller.provisioner import seats_in_use
from forge.controller.service import Service
from forge.errors import InputError, RunError
from forge.planning.placement import Placement, check_new_host, more_policy_seats
from forge.run.mailbox import Mailbox, Request


class Requests:
    """Answers `forge scale` until `aclose`. Only a `Scaler` has anything to grant."""

    def __init__(self, folder: Path) -> None:
        self._mailbox = Mailbox(folder)
        self._serving = asyncio.create_task(self._mailbox.serve(self._handle))

    async def aclose(self) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._mailbox.close()

    async def _handle(self, request: Request) -> str:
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
        self._placement, self._policy = placement, policy.crew
        self._connected.set()

    async def _handle(self, request: Request) -> str:
        if type(wanted := request.content.get("policy")) is not int or wanted < 1:
            raise InputError(f"policy={wanted} must be a whole number above 0")
        if not self._connected.is_set():
            request.say("the run is still starting")
            await self._connected.wait()
        if not request.path.exists():
            raise RunError("the request was withdrawn")
        had = len(self._policy.seats)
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
            self._cluster.give_back_added(keep={seat.host for seat in seats_in_use()})
        self._tell(self._count())
        return self._count()

    def _count(self) -> str:
        replicas = len(self._policy.seats)
        return f"policy has {replicas} replica{'s' * (replicas != 1)}"

    async def _grow(self, more: int, request: Request) -> None:
        """Nothing starts unless all have a seat. Those that do start stay, even if others cannot."""
        if len(seats := self._free_seats(more)) < more and self._settings.hosts and not self._cluster.is_local:
            await self._add_hosts(math.ceil((more - len(seats)) / self._settings.replicas_per_host), request)
            seats = self._free_seats(more)
        if len(seats) < more:
            raise InputError(
                f"there is room for {len(seats)} more, not {more}: each vLLM replica of this run takes the memory "
                f"of {self._placement.engine.tensor_parallel} whole GPU(s), and too few are free"
            )
        request.say(f"starting {more} on {', '.join(dict.fromkeys(seat.host.name for seat in seats))}")
        starts = [self._policy.add(next(self._indices), [seat]) for seat in seats]
        for error in filter(None, await asyncio.gather(*starts, return_exceptions=True)):
            raise error

    async def _shrink(self, fewer: int, request: Request) -> None:
        """Those that are down go first, and then the newest."""
        serving = {replica.index for replica in self._policy.serving}
        leaving = sorted(self._policy.seats, key=lambda index: (index in serving, -index))[:fewer]
        request.say(f"draining {fewer}")
        await asyncio.gather(*(self._policy.remove(index, drain=True) for index in leaving))

    async def _add_hosts(self, number: int, request: Request) -> None:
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

    def _free_seats(self, more: int) -> list[Seat]:
        hosts: list[Host] | None = self._cluster.live_hosts(self._mesh)
        limit = self._settings.replicas_per_host if hosts is not None and self._settings.hosts else None
        own = [seats[0] for seats in self._policy.seats.values()]
        candidates = [self._cluster.own_host] if hosts is None else hosts
        return more_policy_seats(self._placement, candidates, own, seats_in_use(), limit, more)
