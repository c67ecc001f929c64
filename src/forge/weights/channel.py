"""The protocol that every way of moving weights follows. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from forge.weights.manifest import Manifest, SegmentRef

if TYPE_CHECKING:
    from forge.weights.buckets import Shard

TORCHSTORE_INSTALL = "pip install --no-deps torchstore==0.1.2 pygtrie"


class Channel(Protocol):
    """One process's end of the channel. A store can be replaced in a live run, so each call says `via` which."""

    def reserve(self, rank: int, shards: Sequence["Shard"]) -> None:
        """Take the memory for this rank's snapshots now. It is outside torch's allocator, and would fail late."""

    async def publish(
        self, version: int, rank: int, shards: Sequence["Shard"], publication: int | None = None
    ) -> Manifest:
        """Snapshot this rank's shards, which may change again once the call returns.

        `publication` names the snapshot. A caller that never repeats a version can leave it to be that number.
        """

    async def send(self, via: "ChannelSpec", publication: int, base: int | None = None) -> Manifest:
        """Put a snapshot where hosts can fetch it; with `base`, as deltas where they are smaller."""

    async def fetch(self, via: "ChannelSpec", manifest: Manifest) -> Manifest:
        """Bring a version to this host, in place of the last, and return a manifest whose buckets have segments."""

    async def release(self, keep: int | None = None) -> None:
        """Free every snapshot but `keep`, and what was sent of them."""

    def give_up_on(self, via: "ChannelSpec") -> None:
        """The store is gone. Fail the transfers that wait for it, and any that come later."""


class Store(Protocol):
    """Holds the first `nbytes` of segments for other hosts. A key is put once, by the trainer rank `rank`."""

    async def put(self, key: str, rank: int, source: SegmentRef, nbytes: int) -> None:
        """`source` must stay as it is until the key is deleted."""

    async def get(self, key: str, rank: int, target: SegmentRef, nbytes: int) -> None: ...

    async def delete(self, key: str, rank: int) -> None: ...


@dataclass(frozen=True)
class ChannelSpec:
    """What each process needs to open its end."""

    transport: str
    on_gpu: bool = False
    """Shared memory stays on the GPU that the trainer and the policy share."""
    delta: bool = False
    rdma: bool = False
    """TorchStore's bytes go through Monarch's `RDMABuffer`, and not in its messages."""
    one_volume: bool = False
    """TorchStore has one volume beside the controller, and not one beside each trainer rank."""
    store_name: str = "forge"
    folder: Path = Path()
    """Where DCP files go."""
