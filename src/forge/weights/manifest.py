"""Describes where every byte of one version of the weights is."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

LIVE_SNAPSHOTS = 2
"""How many snapshots exist at once: the one that is served, and the one on its way."""


class WeightsError(RuntimeError):
    """A version is incomplete, damaged, already freed, or not this model's."""


class MissingBase(WeightsError):
    """A delta reached a host that does not hold what it was taken from."""


@dataclass(frozen=True)
class SegmentRef:
    """Memory that any process of the same user on the same host can map."""

    name: str
    nbytes: int
    pid: int
    fd: int | None = None
    cuda_handle: bytes | None = None


@dataclass(frozen=True)
class Piece:
    """A block of one tensor, stored contiguously in a bucket."""

    name: str
    dtype: str
    full_shape: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]
    offset: int
    """Where the piece starts, in bytes from the start of the bucket."""


def write_layout(pieces: Iterable[Piece]) -> bytes:
    return json.dumps([list(vars(piece).values()) for piece in pieces]).encode()


def read_layout(layout: bytes) -> list[Piece]:
    return [
        Piece(name, dtype, tuple(full_shape), tuple(start), tuple(shape), offset)
        for name, dtype, full_shape, start, shape, offset in json.loads(layout)
    ]


@dataclass(frozen=True)
class Parcel:
    """What a store holds for a bucket: all of it, or a delta."""

    key: str
    nbytes: int
    checksum: int
    bucket_checksum: int
    """The checksum of the whole bucket, as it must be in the end."""
    base: int | None = None
    """The publication that a delta applies to."""


@dataclass(frozen=True)
class Bucket:
    rank: int
    index: int
    nbytes: int
    layout: bytes
    """The bucket's pieces, as text: thousands cost nothing to pass on, and a reader parses them once."""
    segment: SegmentRef | None = None
    """Where it is on this host; None until a channel has fetched it."""
    parcel: Parcel | None = None

    def __str__(self) -> str:
        return f"bucket {self.index} of trainer rank {self.rank}"


@dataclass(frozen=True)
class Manifest:
    version: int
    publication: int
    """Unique in the run, as `version` is not once the trainer has gone back to an earlier step."""
    buckets: tuple[Bucket, ...]

    @property
    def nbytes(self) -> int:
        """What a host that holds the deltas' base has to fetch."""
        return sum((bucket.parcel or bucket).nbytes for bucket in self.buckets)

    @staticmethod
    def merge(parts: Iterable["Manifest"]) -> "Manifest":
        """Join what each trainer rank published. The ranks take turns, so that a fetch draws on all at once."""
        parts = list(parts)
        if len(versions := {(part.version, part.publication) for part in parts}) != 1:
            raise WeightsError(f"the trainer's ranks published different versions: {sorted(versions)}")
        buckets = sorted((bucket for part in parts for bucket in part.buckets), key=lambda b: (b.index, b.rank))
        return Manifest(*versions.pop(), tuple(buckets))
