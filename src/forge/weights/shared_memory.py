"""The channel within a host: the trainer writes each bucket once, and the policy reads it in place."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from forge.weights import segments
from forge.weights.buckets import BUCKET_BYTES, Shard, lay_out, stamp, view
from forge.weights.channel import ChannelSpec
from forge.weights.manifest import LIVE_SNAPSHOTS, Bucket, Manifest, Piece, WeightsError, write_layout
from forge.weights.segments import SegmentPool


class SharedMemoryChannel:
    def __init__(self, on_gpu: bool, bucket_bytes: int = BUCKET_BYTES) -> None:
        self._pool = SegmentPool(on_gpu)
        self._bucket_bytes = bucket_bytes
        # A release comes while the next step trains, and must not queue behind its kernels.
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._planned: object = None
        self._plan: list[tuple[Bucket, list[Piece]]] = []
        self._snapshots: dict[int, Manifest] = {}

    def reserve(self, rank: int, shards: Sequence[Shard]) -> None:
        self._pool.reserve(bucket.nbytes for _ in range(LIVE_SNAPSHOTS) for bucket, _ in self._lay_out(rank, shards))

    async def publish(
        self, version: int, rank: int, shards: Sequence[Shard], publication: int | None = None
    ) -> Manifest:
        publication = version if publication is None else publication
        gpus = {shard.tensor.device for shard in shards if shard.tensor.is_cuda}
        tensors = (shard.tensor.detach() for shard in shards)
        buckets, memories = [], []
        for bucket, pieces in self._lay_out(rank, shards):
            segment = self._pool.take(publication, bucket.nbytes)
            if gpus:
                segments.pin(segment.tensor)
            for piece in pieces:
                _copy(view(segment.tensor, piece), next(tensors))
            buckets.append(replace(bucket, segment=segment.ref))
            memories.append(segment.tensor)
        for gpu in gpus | {memory.device for memory in memories if memory.is_cuda}:
            torch.cuda.current_stream(gpu).synchronize()
        self._stamp(memories, publication)
        self._snapshots[publication] = Manifest(version, publication, tuple(buckets))
        return self._snapshots[publication]

    async def send(self, via: ChannelSpec, publication: int, base: int | None = None) -> Manifest:
        if publication not in self._snapshots:
            raise WeightsError(f"the trainer no longer holds publication {publication}")
        return self._snapshots[publication]

    async def fetch(self, via: ChannelSpec, manifest: Manifest) -> Manifest:
        return manifest

    async def release(self, keep: int | None = None) -> None:
        self._snapshots = {key: manifest for key, manifest in self._snapshots.items() if key == keep}
        self._stamp([segment.tensor for segment in self._pool.release(keep)], None)

    def give_up_on(self, via: ChannelSpec) -> None:
        """There is no store."""

    def _lay_out(self, rank: int, shards: Sequence[Shard]) -> list[tuple[Bucket, list[Piece]]]:
        wanted = rank, [(s.name, s.start, s.tensor.shape, s.full_shape, s.dtype) for s in shards]
        if wanted != self._planned:
            self._planned = wanted
            self._plan = [
                (Bucket(rank, index, nbytes, write_layout(pieces)), pieces)
                for index, (nbytes, pieces) in enumerate(lay_out(shards, self._bucket_bytes))
            ]
        return self._plan

    def _stamp(self, memories: Sequence[Tensor], publication: int | None) -> None:
        """On return every process sees the stamps."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for memory in memories:
                stamp(memory, publication)
        if self._stream:
            self._stream.synchronize()


def _copy(target: Tensor, source: Tensor) -> None:
    if source.is_cuda and not target.is_cuda:
        source = source.to(target.dtype)  # Cast first, so that half as much crosses the bus.
    target.copy_(source, non_blocking=source.is_cuda)
