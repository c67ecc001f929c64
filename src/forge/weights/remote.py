"""The channel between hosts: snapshots go through a store, whole or as deltas, and are checked on arrival."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

import xxhash

from forge.observability import Reduce, record_metric
from forge.weights import deltas
from forge.weights.buckets import BUCKET_BYTES, holds, stamp
from forge.weights.channel import ChannelSpec, Store
from forge.weights.manifest import Bucket, Manifest, MissingBase, Parcel, SegmentRef, WeightsError
from forge.weights.segments import Segment, SegmentPool, attach
from forge.weights.shared_memory import SharedMemoryChannel

BUCKETS_IN_FLIGHT = 8

_Slot = tuple[int, int, int]


def open_store(spec: ChannelSpec) -> Store:
    """Each store is imported only where it is used: DCP is slow to import, and TorchStore brings Monarch."""
    if spec.transport == "dcp":
        from forge.weights.dcp import DcpStore

        return DcpStore(spec.folder / spec.store_name)

    from forge.weights.torchstore import VolumeStore

    return VolumeStore(spec)


class RemoteChannel(SharedMemoryChannel):
    """Checksums and deltas run in threads and without the GIL, so the process goes on training or generating."""

    def __init__(self, bucket_bytes: int = BUCKET_BYTES) -> None:
        super().__init__(on_gpu=False, bucket_bytes=bucket_bytes)
        self._via: ChannelSpec | None = None
        self._gone: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        # The sending end. Only the pages that a delta fills take up memory.
        self._deltas = SegmentPool(on_gpu=False)
        self._sent: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)
        # The fetching end: each bucket's one copy on this host, and room for its delta.
        self._copies: dict[_Slot, Segment] = {}
        self._arrivals: dict[_Slot, Segment] = {}

    async def send(self, via: ChannelSpec, publication: int, base: int | None = None) -> Manifest:
        snapshot = await super().send(via, publication)
        return await _map_buckets(partial(self._send, self._open(via), publication, base), snapshot)

    async def _send(self, store: Store, publication: int, base: int | None, bucket: Bucket) -> Bucket:
        assert bucket.segment
        source, key = bucket.segment, f"{publication}-{bucket.rank}-{bucket.index}-{uuid.uuid4().hex[:8]}"
        checksum = await _checksum(source, bucket.nbytes)
        parcel = Parcel(key, bucket.nbytes, checksum, checksum)
        if old := self._find(base, bucket):
            delta = self._deltas.take(publication, bucket.nbytes).ref
            if size := await asyncio.to_thread(deltas.encode, _array(old), _array(source), _array(delta)):
                source, parcel = delta, Parcel(key, size, await _checksum(delta, size), checksum, base)
        await store.put(key, bucket.rank, source, parcel.nbytes)
        self._sent[publication].append((key, bucket.rank))
        return replace(bucket, segment=None, parcel=parcel)

    def _find(self, base: int | None, bucket: Bucket) -> SegmentRef | None:
        """The same bucket in the snapshot `base`, if this rank holds it."""
        buckets = self._snapshots[base].buckets if base is not None and base in self._snapshots else ()
        return next((old.segment for old in buckets if _slot(old) == _slot(bucket)), None)

    async def release(self, keep: int | None = None) -> None:
        sent = [item for other in list(self._sent) if other != keep for item in self._sent.pop(other)]
        await asyncio.gather(*(self._store.delete(key, rank) for key, rank in sent))
        self._deltas.release(keep)
        await super().release(keep)

    async def fetch(self, via: ChannelSpec, manifest: Manifest) -> Manifest:
        for held in (self._copies, self._arrivals):
            for slot in held.keys() - set(map(_slot, manifest.buckets)):
                del held[slot]
        return await _map_buckets(partial(self._fetch, self._open(via), manifest), manifest)

    async def _fetch(self, store: Store, manifest: Manifest, bucket: Bucket) -> Bucket:
        assert bucket.parcel
        parcel, copy = bucket.parcel, _segment(self._copies, bucket)
        fetched = replace(bucket, segment=copy.ref, parcel=None)
        if holds(copy.tensor, manifest.publication):
            return fetched
        if parcel.base is not None and not holds(copy.tensor, parcel.base):
            raise MissingBase(f"this host lacks the base of version {manifest.version}'s deltas")

        async def check(ref: SegmentRef, nbytes: int, expected: int) -> None:
            if await _checksum(ref, nbytes) != expected:
                raise WeightsError(f"version {manifest.version} is damaged: {bucket} fails its checksum")

        try:
            if parcel.base is None:
                await _get(store, self._copies, bucket, parcel)
            else:
                delta = await _get(store, self._arrivals, bucket, parcel)
                await check(delta, parcel.nbytes, parcel.checksum)
                await asyncio.to_thread(deltas.apply, _array(delta), _array(copy.ref))
            await check(copy.ref, bucket.nbytes, parcel.bucket_checksum)
        except BaseException:
            stamp(copy.tensor, None)
            raise
        return fetched

    def give_up_on(self, via: ChannelSpec) -> None:
        self._gone[via.store_name].set()

    def _open(self, via: ChannelSpec) -> Store:
        if self._via and via.store_name != self._via.store_name:
            self._sent.clear()  # What the last store held went with it.
        self._via, self._store = via, _UntilGone(open_store(via), self._gone[via.store_name])
        return self._store


class _UntilGone:
    """A store whose calls end when it does. Monarch 0.7 lets a read from a dead volume wait for its whole timeout."""

    def __init__(self, store: Store, gone: asyncio.Event) -> None:
        self._gone = gone
        self.put, self.get, self.delete = (partial(self._call, one) for one in (store.put, store.get, store.delete))

    async def _call(self, method: Callable[..., Awaitable[None]], *arguments: object) -> None:
        if not self._gone.is_set():
            call, gone = asyncio.ensure_future(method(*arguments)), asyncio.ensure_future(self._gone.wait())
            try:
                await asyncio.wait([call, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                gone.cancel()
                call.cancel()
            await asyncio.wait([call])
            if not call.cancelled():
                return call.result()
        raise ConnectionError("the store is gone")


async def _map_buckets(function: Callable[[Bucket], Awaitable[Bucket]], manifest: Manifest) -> Manifest:
    """Several at a time. An error is raised once all have ended, so that a second try meets none of the first."""
    turns = asyncio.Semaphore(BUCKETS_IN_FLIGHT)

    async def run(bucket: Bucket) -> Bucket:
        async with turns:
            return await function(bucket)

    results: Sequence[Bucket | BaseException] = await asyncio.gather(
        *map(run, manifest.buckets), return_exceptions=True
    )
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return replace(manifest, buckets=tuple(result for result in results if isinstance(result, Bucket)))


async def _get(store: Store, targets: dict[_Slot, Segment], bucket: Bucket, parcel: Parcel) -> SegmentRef:
    # Put back only after a success: a transfer that was given up on may still write to it.
    target = _segment(targets, bucket)
    del targets[_slot(bucket)]
    await store.get(parcel.key, bucket.rank, target.ref, parcel.nbytes)
    targets[_slot(bucket)] = target
    record_metric("weight_sync/fetched_bytes", parcel.nbytes, Reduce.SUM)
    return target.ref


def _segment(held: dict[_Slot, Segment], bucket: Bucket) -> Segment:
    if _slot(bucket) not in held:
        held[_slot(bucket)] = Segment(bucket.nbytes, on_gpu=False)
    return held[_slot(bucket)]


def _slot(bucket: Bucket) -> _Slot:
    return bucket.rank, bucket.index, bucket.nbytes


def _array(ref: SegmentRef) -> deltas.Bytes:
    return attach(ref).numpy()


async def _checksum(ref: SegmentRef, nbytes: int) -> int:
    digest = xxhash.xxh3_64()
    await asyncio.to_thread(digest.update, _array(ref)[:nbytes].data)
    return digest.intdigest()
