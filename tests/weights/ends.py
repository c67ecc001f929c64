"""Actors with the trainer's and the policy's endpoints for weights, and no model behind them."""

import os

import torch

from forge import ForgeActor, endpoint
from forge.weights import open_channel
from forge.weights.buckets import Reader, Shard
from forge.weights.remote import open_store
from forge.weights.segments import Segment

SHAPES = {"slow": (1001, 1024), "fast": (701, 300)}


def weights(seed):
    """From one seed to the next 2% of `slow` changes, and all of `fast`."""
    slow = torch.arange(1001 * 1024.0).view(SHAPES["slow"]).clone()
    slow.view(-1)[seed % 100 :: 100] = -1.1 - seed
    return {"slow": slow, "fast": torch.randn(SHAPES["fast"], generator=torch.Generator().manual_seed(seed))}


class End(ForgeActor):
    @endpoint
    async def restart(self, spec):
        """Forget everything, as a new process would."""
        self.channel = open_channel(spec)
        self.channel._bucket_bytes = 1 << 20
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.reader, self.faults, self.served = Reader(SHAPES, self.device), [], None

    @endpoint
    async def give_up_on(self, via):
        self.channel.give_up_on(via)

    @endpoint
    async def free_gpu_memory(self):
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else 0


class Sender(End):
    @endpoint
    async def train(self, version, seed, faults=()):
        """Each of `faults` befalls one send."""
        self.version, self.seed, self.faults = version, seed, list(faults)

    @endpoint
    async def push_weights(self, publication):
        rank = int(os.environ["RANK"])
        own = {name: tensor.split(700)[rank].to(self.device) for name, tensor in weights(self.seed).items()}
        shards = [Shard(name, tensor, (700 * rank, 0), SHAPES[name], torch.float32) for name, tensor in own.items()]
        await self.channel.publish(self.version, rank, shards, publication)
        for tensor in own.values():
            tensor.fill_(torch.nan)  # A snapshot must not follow its source.
        return self.version

    @endpoint
    async def send_weights(self, via, publication, base):
        manifest = await self.channel.send(via, publication, base)
        if self.faults and os.environ["RANK"] == "0":
            store, parcel = open_store(via), manifest.buckets[0].parcel
            self.spoiled = Segment(manifest.buckets[0].nbytes, on_gpu=False)
            await store.get(parcel.key, 0, self.spoiled.ref, parcel.nbytes)
            await store.delete(parcel.key, 0)
            if self.faults.pop(0) == "flip":
                self.spoiled.tensor[parcel.nbytes // 3] ^= 1
                await store.put(parcel.key, 0, self.spoiled.ref, parcel.nbytes)
        return manifest

    @endpoint
    async def release_weights(self, keep):
        await self.channel.release(keep)


class Receiver(End):
    @endpoint
    async def fetch_weights(self, via, manifest):
        return await self.channel.fetch(via, manifest)

    @endpoint
    async def update_weights(self, fetched):
        self.served = {name: tensor.to("cpu", copy=True) for name, tensor in self.reader.tensors(fetched)}
        self.reader.finish(fetched)

    @endpoint
    async def serves(self, seed):
        return bool(self.served) and all(torch.equal(self.served[name], t) for name, t in weights(seed).items())

    @endpoint
    async def used_rdma(self):
        from forge.weights import torchstore

        return any(region._buffers for region in torchstore._regions.values())
