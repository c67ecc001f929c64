"""The replicas of one role: starts them, picks one for a call, and with `Restarts` replaces those that fail."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from monarch.actor import ActorError

from forge import clock
from forge.clock import Changes
from forge.cluster.hosts import HostAllocation
from forge.controller.provisioner import Provisioner
from forge.controller.replica import Replica, ReplicaFailure, is_fatal
from forge.controller.restarts import FaultEvent, Restarts
from forge.errors import InputError, MicroBatchTooLarge, RunError

TRIES = 3
"""How often a call is tried that raises while its replica lives."""

_TEARDOWN_S = 10

T = TypeVar("T")


class _HostLost(RunError):
    pass


class ReplicaSet:
    def __init__(
        self,
        provisioner: Provisioner,
        role: str,
        set_up: Callable[[Replica], Awaitable[None]],
        restarts: Restarts | None,
        **spawning: Any,
    ) -> None:
        """`set_up` makes new processes ready for calls, and `spawning` goes to `Provisioner.spawn`."""
        self.role = role
        self.allocations: dict[int, Sequence[HostAllocation]] = {}
        """The allocations of each replica that serves or is on its way."""
        self._provisioner = provisioner
        self._spawning = spawning | {"kept": restarts is not None}
        self._set_up = set_up
        self._restarts = restarts
        self._latest: dict[int, Replica] = {}
        self._rotation: list[Replica] = []
        self._keepers: dict[int, asyncio.Task[None]] = {}
        self._changes = Changes()
        self.microbatch_limit: int | None = None
        """What a replica that ran out of memory has asked for, to be given to those that start later."""

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self._rotation if replica.healthy]

    def add(self, index: int, allocations: Sequence[HostAllocation]) -> Awaitable[None]:
        """Start a replica, which serves once the result is awaited. No other task gets to choose its GPUs first."""
        self.allocations[index] = allocations
        self._provisioner.hold(allocations)
        return self._start(index)

    async def _start(self, index: int) -> None:
        try:
            await self._bring_up(index, None)
        except Exception:
            with suppress(ActorError):  # `teardown` may miss what `setup` never made, and would hide the cause.
                await self.remove(index)
            raise
        if self._restarts:
            self._keepers[index] = self._provisioner.keep(self._keep(index, self._restarts))

    async def remove(self, index: int, drain: bool = False) -> None:
        """Give a replica no more calls, and stop it: with `drain` once its calls have ended. If idle it cleans up."""
        allocations = self.allocations.pop(index, ())
        try:
            await self._stop(index, drain)
        finally:
            self._provisioner.release(allocations)

    async def _stop(self, index: int, drain: bool) -> None:
        self._rotation = [replica for replica in self._rotation if replica.index != index]
        self._changes.notify()
        if (keeper := self._keepers.pop(index, None)) and keeper is not asyncio.current_task():
            keeper.cancel()
            await asyncio.wait([keeper])
        if not (replica := self._latest.pop(index, None)):
            return
        try:
            while drain and replica.healthy and replica.pending.total():
                await asyncio.sleep(0.05)
            if replica.healthy and replica.actors and not replica.pending.total():
                with suppress(TimeoutError, ReplicaFailure):
                    await clock.wait_for(replica.call("teardown"), _TEARDOWN_S)
        finally:
            await replica.stop()

    async def shutdown(self) -> None:
        await asyncio.gather(*map(self.remove, list(self.allocations)))

    def choose(self) -> Replica:
        """The serving replica with the fewest calls in progress."""
        if not (serving := self.serving):
            causes = "; ".join(str(replica.failure) for replica in self._latest.values() if replica.failure)
            raise ReplicaFailure(f"{self.role} has no healthy replica: {causes or 'it has been stopped'}")
        # It goes to the back, so equally loaded ones take turns.
        replica = min(serving, key=lambda replica: replica.pending.total())
        self._rotation.remove(replica)
        self._rotation.append(replica)
        return replica

    async def wait_for_one(self) -> Replica:
        """Choose a replica, once one serves or none is on its way."""
        await self._changes.until(lambda: self.serving or not (self._restarts and self.allocations))
        return self.choose()

    async def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], last: list[Replica] | None = None
    ) -> list[Any]:
        """Call each rank of one replica. With restarts, one that fails is made again, so it must be repeatable.

        The replica is put in `last`, and one that is there already is used for as long as it serves.
        """
        return await self.attempt(name, lambda replica: replica.call(name, *args, **kwargs), last)

    async def attempt(self, name: str, work: Callable[[Replica], Awaitable[T]], last: list[Replica] | None = None) -> T:
        """As `call`, for work of several calls, all of which is done again. Other roles' errors pass through."""
        errors, last = 0, [] if last is None else last
        while True:
            if not (last and last[0].healthy and last[0] in self._rotation):
                last[:] = [await self.wait_for_one()]
            replica = last[0]
            try:
                return await work(replica)
            except ReplicaFailure:
                if not self._restarts or replica.healthy:
                    raise
            except ActorError as error:
                if not self._restarts or is_fatal(error) or error.role != self.role:
                    raise
                if isinstance(error.exception, MicroBatchTooLarge):
                    self.microbatch_limit = error.exception.tokens
                    replica.fail(str(error.exception))
                    continue
                await replica.probe()
                errors += replica.healthy
                if errors == TRIES:
                    raise
                last.clear()
                if len(replica.processes) > 1:
                    replica.fail(str(error))  # Its other ranks may be left in a collective.
                elif replica.healthy:
                    text = f"{replica}.{name} is tried again, after {error.exception!r}"
                    self._restarts.tell(FaultEvent("retried", self.role, replica.index, text))

    async def _keep(self, index: int, restarts: Restarts) -> None:
        try:
            while True:
                await self._bring_up(index, await self._latest[index].failed())
        except _HostLost as loss:
            if len(self.allocations) == 1:
                raise
            await self.remove(index)
            restarts.tell(
                FaultEvent("dropped", self.role, index, f"{loss}; going on with {len(self.allocations)} replicas")
            )

    async def _bring_up(self, index: int, failure: ReplicaFailure | None) -> None:
        """Start a replica. After a `failure` any error but bad input is another; at the first start only a death is."""
        has_served, began = failure is not None, time.monotonic()
        while True:
            if failure:
                await self._clear_away(index, failure)
            try:
                replica = await self._provisioner.spawn(
                    self.role, index, allocations=self.allocations[index], **self._spawning
                )
                self._latest[index] = replica
                try:
                    await replica.introduce()
                    await self._set_up(replica)
                except ActorError as error:
                    await replica.probe()
                    if replica.healthy and (not has_served or isinstance(error.exception, InputError)):
                        raise
                    raise replica.fail(str(error)) from None
                break
            except ReplicaFailure as error:
                if not self._restarts or (error.in_constructor and not has_served):
                    raise
                failure = error
        self._rotation = [*(other for other in self._rotation if other.index != index), replica]
        self._changes.notify()
        if failure and self._restarts:
            text = f"{replica} is back after {time.monotonic() - began:.0f} s"
            self._restarts.tell(FaultEvent("restarted", self.role, index, text))

    async def _clear_away(self, index: int, failure: ReplicaFailure) -> None:
        assert self._restarts
        self._restarts.tell(FaultEvent("failed", self.role, index, str(failure)))
        if replica := self._latest.get(index):
            await replica.stop()  # It returns once the host has ended the processes, or is known to be lost.
        if lost := [
            allocation.host.name
            for allocation in self.allocations[index]
            if allocation.host in self._provisioner.lost_hosts
        ]:
            raise _HostLost(f"the host {lost[0]} is lost, and with it {replica or self.role}")
        await self._restarts.wait_turn(self.role, index, failure)
