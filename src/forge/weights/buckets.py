"""Lays the blocks into which ranks divide tensors out in flat buckets, and reads tensors back.

A bucket starts with a stamp that says which publication it holds. Memory is reused, so the stamp is what keeps
a late reader from taking one version's bytes for another's.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forge.weights import segments
from forge.weights.manifest import LIVE_SNAPSHOTS, Manifest, Piece, SegmentRef, WeightsError, read_layout

Block = tuple[Sequence[int], Tensor]
"""Part of a tensor, and the index at which it starts."""

BUCKET_BYTES = 256 << 20
_ALIGNMENT = 256


def place(whole: Tensor, blocks: Iterable[Block]) -> Tensor:
    """Copy blocks to where they belong in `whole`. A copy to a GPU may still be running on return."""
    for start, part in blocks:
        where = tuple(slice(first, first + size) for first, size in zip(start, part.shape, strict=True))
        whole[where].copy_(part, non_blocking=whole.is_cuda)
    return whole


def tile(shape: tuple[int, ...], blocks: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    """Whether blocks, each a start and a shape, hold every element exactly once."""
    spans = sorted([(first, first + size) for first, size in zip(*block, strict=True)] for block in blocks)
    for index, span in enumerate(spans):
        if any(low < 0 or high > size for (low, high), size in zip(span, shape, strict=True)):
            return False
        for later in spans[index + 1 :]:
            if later[0][0] >= span[0][1]:
                break
            if all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(span, later, strict=True)):
                return False
    return sum(math.prod(size) for _, size in blocks) == math.prod(shape)


@dataclass(frozen=True)
class Shard:
    """The block of a tensor that one trainer rank holds."""

    name: str
    tensor: Tensor
    start: tuple[int, ...]
    full_shape: tuple[int, ...]
    dtype: torch.dtype
    """What it is cast to on the way."""


def lay_out(shards: Sequence[Shard], bucket_bytes: int = BUCKET_BYTES) -> list[tuple[int, list[Piece]]]:
    """The size and pieces of each bucket, in the shards' order. A shard over `bucket_bytes` goes alone."""
    groups: list[list[Piece]] = []
    ends: list[int] = []
    for shard in shards:
        nbytes = math.ceil(shard.tensor.numel() * shard.dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        if not groups or ends[-1] + nbytes > bucket_bytes:
            groups.append([])
            ends.append(_ALIGNMENT)
        dtype = str(shard.dtype).removeprefix("torch.")
        groups[-1].append(Piece(shard.name, dtype, shard.full_shape, shard.start, tuple(shard.tensor.shape), ends[-1]))
        ends[-1] += nbytes
    return list(zip(ends, groups, strict=True))


def view(memory: Tensor, piece: Piece) -> Tensor:
    dtype = getattr(torch, piece.dtype)
    return memory[piece.offset :][: math.prod(piece.shape) * dtype.itemsize].view(dtype).view(piece.shape)


def stamp(memory: Tensor, publication: int | None) -> None:
    """Mark a bucket as holding `publication`, or nothing."""
    memory[:8].view(torch.int64).fill_(0 if publication is None else publication + 1)


def holds(memory: Tensor, publication: int) -> bool:
    return memory[:8].view(torch.int64).item() == publication + 1


@dataclass(frozen=True)
class _Plan:
    """Where each tensor is in one set of segments."""

    memories: list[Tensor]
    blocks: dict[str, list[Block]]


class Reader:
    """Checks, maps and pins a set of segments the first time that it comes. Later versions only cost their copies."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], device: torch.device | None = None) -> None:
        """`shapes` are the tensors that a version must hold, no more and no fewer, and `device` is where they go."""
        self._shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._device = device
        self._plans: dict[tuple[tuple[SegmentRef, bytes], ...], _Plan] = {}

    def blocks(self, manifest: Manifest) -> dict[str, list[Block]]:
        """Check the whole version, and give each tensor's blocks: views that are valid until it is released."""
        plan = self._plan(manifest)
        # All in one wait for the device, which may be another process's for milliseconds at a time.
        stamps = torch.cat([memory[:8] for memory in plan.memories]).cpu().split(8) if plan.memories else ()
        for bucket, own in zip(manifest.buckets, stamps, strict=True):
            if not holds(own, manifest.publication):
                raise WeightsError(f"{bucket} no longer holds version {manifest.version}")
        return plan.blocks

    def tensors(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        """Check the whole version now, then give whole tensors one at a time."""
        blocks = self.blocks(manifest)
        return ((name, self._whole(shape, blocks[name])) for name, shape in self._shapes.items())

    def finish(self, manifest: Manifest) -> None:
        """Wait for the copies, and check that the version was not released while it was read."""
        if self._device and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.blocks(manifest)

    def _whole(self, shape: tuple[int, ...], blocks: Sequence[Block]) -> Tensor:
        _, first = blocks[0]
        device = self._device or first.device
        if first.shape == shape:
            return first.to(device, non_blocking=device.type == "cuda")
        return place(torch.empty(shape, dtype=first.dtype, device=device), blocks)

    def _plan(self, manifest: Manifest) -> _Plan:
        for bucket in manifest.buckets:
            if bucket.segment is None:
                raise WeightsError(f"{bucket} has not been fetched")
        key = tuple((bucket.segment, bucket.layout) for bucket in manifest.buckets if bucket.segment)
        if key not in self._plans:
            # A mapping keeps the memory of a process that has gone.
            owners = {ref.pid for ref, _ in key}
            kept = [item for item in self._plans.items() if {ref.pid for ref, _ in item[0]} == owners]
            self._plans = dict(kept[1 - LIVE_SNAPSHOTS :])
            self._plans[key] = self._make_plan(manifest.version, key)
        return self._plans[key]

    def _make_plan(self, version: int, buckets: Sequence[tuple[SegmentRef, bytes]]) -> _Plan:
        memories = [segments.attach(ref) for ref, _ in buckets]
        found: defaultdict[str, dict[Piece, Tensor]] = defaultdict(dict)
        for memory, (_, layout) in zip(memories, buckets, strict=True):
            if self._device and self._device.type == "cuda":
                segments.pin(memory)
            for piece in read_layout(layout):
                found[piece.name][piece] = view(memory, piece)
        for problem, names in (("lacks", self._shapes.keys() - found), ("has extra", found.keys() - self._shapes)):
            if names:
                raise WeightsError(f"version {version} {problem} tensors: {', '.join(sorted(names)[:8])}")

        blocks: dict[str, list[Block]] = {}
        for name, shape in self._shapes.items():
            for piece in found[name]:
                if piece.full_shape != shape:
                    raise WeightsError(f"version {version} has {name} in the shape {piece.full_shape}, not {shape}")
            # Of a block that several ranks hold, one copy is enough.
            distinct = {(piece.start, piece.shape): part for piece, part in found[name].items()}
            if not tile(shape, [block for block in distinct if math.prod(block[1])]):
                raise WeightsError(f"version {version} has only part of {name}")
            blocks[name] = [(start, part) for (start, _), part in distinct.items() if part.numel() or 0 in shape]
        return _Plan(memories, blocks)
