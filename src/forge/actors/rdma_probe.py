"""Tries RDMA between hosts in processes of its own, so that a bad NIC takes no role down with it."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from monarch.actor import Actor, ActorError, endpoint
from monarch.rdma import RDMABuffer, get_rdma_backend

from forge import clock
from forge.cluster.hosts import Host, HostAllocation
from forge.controller import Provisioner
from forge.controller.rpc import by_rank

_PATTERN = bytes(range(256)) * 256
_TIMEOUT_S = 40


class RdmaProbe(Actor):
    @endpoint
    async def offer(self, claims_nic: bool) -> RDMABuffer:
        if claims_nic and get_rdma_backend() != "ibverbs":
            raise RuntimeError("it lists a NIC, but Monarch finds none that it can use")
        self._memory = memoryview(bytearray(_PATTERN))
        return RDMABuffer(self._memory)

    @endpoint
    async def read(self, buffers: list[RDMABuffer]) -> None:
        for buffer in buffers:
            memory = memoryview(bytearray(len(_PATTERN)))
            await buffer.read_into(memory, timeout=clock.NEVER_S)
            if memory != _PATTERN:
                raise RuntimeError("it read other bytes than were offered")


async def probe_rdma(provisioner: Provisioner, sources: Sequence[Host], readers: Sequence[Host]) -> str | None:
    """Have every host read from each of `sources`. Returns the first host that fails and why, or None."""
    hosts = list({host.name: host for host in (*sources, *readers)}.values())
    # A probe's death is an answer, and no failure of the run.
    spawns = (
        provisioner.spawn("rdma_probe", index, allocations=[HostAllocation(host)], kept=True)
        for index, host in enumerate(hosts)
    )
    replicas = await asyncio.gather(*spawns)
    try:
        await asyncio.gather(*(replica.introduce() for replica in replicas))
        probes = [by_rank(replica.mesh.spawn(replica.name + "probe", RdmaProbe))[0] for replica in replicas]
        offers = await _ask([probe.offer.call_one(host.rdma) for host, probe in zip(hosts, probes, strict=True)])
        if failure := _first_failure(hosts, offers):
            return failure
        buffers = offers[: len({host.name for host in sources})]
        return _first_failure(hosts, await _ask([probe.read.call_one(buffers) for probe in probes]))
    finally:
        await asyncio.gather(*(replica.stop() for replica in replicas))


async def _ask(calls: Sequence[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*(clock.wait_for(call, _TIMEOUT_S) for call in calls), return_exceptions=True)


def _first_failure(hosts: Sequence[Host], answers: Sequence[Any]) -> str | None:
    for host, answer in zip(hosts, answers, strict=True):
        if isinstance(answer, Exception):
            cause = answer.exception if isinstance(answer, ActorError) else answer
            return f"{host.name} fails the RDMA probe: {str(cause) or 'it did not answer'}"
    return None
