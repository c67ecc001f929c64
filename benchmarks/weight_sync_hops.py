"""Times a store's two hops between real processes, and a raw `RDMABuffer` between the same ones."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from monarch.rdma import RDMABuffer

from forge import ForgeActor, Provisioner, endpoint
from forge.cluster.hosts import HostAllocation
from forge.weights import open_channel
from forge.weights.buckets import BUCKET_BYTES, Shard
from forge.weights.channel import ChannelSpec
from forge.weights.manifest import Manifest

TENSORS, TENSOR_BYTES, REPEATS = 20, 25 << 20, 3
ROUTES = {
    "TorchStore, RDMABuffer": ChannelSpec("torchstore", rdma=True),
    "TorchStore, RDMABuffer, one volume": ChannelSpec("torchstore", rdma=True, one_volume=True),
    "TorchStore, RPC": ChannelSpec("torchstore"),
    "TorchStore, RPC, one volume": ChannelSpec("torchstore", one_volume=True),
    "DCP": ChannelSpec("dcp"),
}


def shards_of(state: Mapping[str, torch.Tensor]) -> list[Shard]:
    return [Shard(name, t.detach(), (0,) * t.ndim, tuple(t.shape), torch.bfloat16) for name, t in state.items()]


class End(ForgeActor):
    def __init__(self) -> None:
        self._memory = torch.randint(127, (TENSORS * TENSOR_BYTES,), dtype=torch.uint8)
        self._parts = self._memory.split(BUCKET_BYTES)
        self._channel = open_channel(ChannelSpec("torchstore"))

    @endpoint
    async def register(self) -> list[RDMABuffer]:
        self._buffers = [RDMABuffer(part) for part in self._parts]
        return self._buffers

    @endpoint
    async def read(self, buffers: list[RDMABuffer]) -> None:
        await asyncio.gather(*(buffer.read_into(part) for buffer, part in zip(buffers, self._parts, strict=True)))

    @endpoint
    async def publish(self, version: int) -> None:
        state = {str(index): part.view(torch.bfloat16) for index, part in enumerate(self._memory.split(TENSOR_BYTES))}
        await self._channel.publish(version, 0, shards_of(state))

    @endpoint
    async def send(self, via: ChannelSpec, version: int) -> Manifest:
        return await self._channel.send(via, version)

    @endpoint
    async def fetch(self, via: ChannelSpec, manifest: Manifest) -> None:
        await self._channel.fetch(via, manifest)

    @endpoint
    async def release(self) -> None:
        await self._channel.release()


async def measure_hops() -> tuple[int, float, dict[str, float]]:
    """The bytes moved, the seconds that the raw buffers take, and each hop's. A first round registers the memory."""
    from forge.weights.torchstore import start_store

    times: dict[str, list[float]] = {}

    async def timed(name: str, call: Awaitable[Manifest]) -> Manifest:
        began = time.perf_counter()
        result = await call
        times.setdefault(name, []).append(time.perf_counter() - began)
        return result

    with tempfile.TemporaryDirectory() as folder:
        async with Provisioner(Path(folder)) as provisioner:
            sender, receiver = await asyncio.gather(End.options().as_actor(), End.options().as_actor())
            buffers, _ = await asyncio.gather(sender.register.call_one(), receiver.register.call_one())
            version = 0
            for index, (name, spec) in enumerate(ROUTES.items()):
                via = replace(spec, store_name=f"store{index}", folder=Path(folder))
                (via.folder / via.store_name).mkdir()
                volume = await provisioner.spawn("volume", allocations=[HostAllocation(provisioner.own_host)])
                await volume.introduce()
                await start_store(via.store_name, volume.mesh)
                for _ in range(1 + REPEATS):
                    version += 1
                    await sender.publish.call_one(version)
                    manifest = await timed(f"{name}: send", sender.send.call_one(via, version))
                    await timed(f"{name}: fetch", receiver.fetch.call_one(via, manifest))
                    await sender.release.call_one()
                await timed("raw", receiver.read.call_one(buffers))
                await volume.stop()
    medians = {name: median(taken[1:]) for name, taken in times.items()}
    return TENSORS * TENSOR_BYTES, medians.pop("raw"), medians
