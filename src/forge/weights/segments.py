"""Memory shared between the processes of a host, in RAM or on a GPU.

Host segments are anonymous files, reached through /proc. They cannot outlive their processes, and a
container's small /dev/shm does not limit them.
"""

import mmap
import os
import resource
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from forge.weights import cuda_ipc
from forge.weights.manifest import SegmentRef, WeightsError

_owned: "weakref.WeakValueDictionary[str, Segment]" = weakref.WeakValueDictionary()

# Each mapping holds a file open, and a large model's would pass the usual soft limit of 1024.
_soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max(_soft, min(_hard, 65536)), _hard))


class Segment:
    """uint8 memory that this process owns."""

    def __init__(self, nbytes: int, on_gpu: bool) -> None:
        name = f"forge-{uuid.uuid4().hex}"
        if on_gpu:
            self.tensor, handle = cuda_ipc.allocate(nbytes)
            self.ref = SegmentRef(name, nbytes, os.getpid(), cuda_handle=handle)
        else:
            fd = os.memfd_create(name)
            weakref.finalize(self, os.close, fd)
            os.ftruncate(fd, nbytes)
            self.tensor = torch.frombuffer(mmap.mmap(fd, nbytes), dtype=torch.uint8)
            self.ref = SegmentRef(name, nbytes, os.getpid(), fd=fd)
        _owned[name] = self


def attach(ref: SegmentRef) -> Tensor:
    if ref.name in _owned:  # CUDA refuses to map a process's memory into itself.
        return _owned[ref.name].tensor
    if ref.cuda_handle is not None:
        return cuda_ipc.attach(ref.cuda_handle, ref.nbytes)
    path = f"/proc/{ref.pid}/fd/{ref.fd}"
    try:
        if ref.name not in os.readlink(path):
            raise FileNotFoundError(path)
        with open(path, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), ref.nbytes), dtype=torch.uint8)
    except FileNotFoundError:
        raise WeightsError(f"process {ref.pid} no longer holds the segment {ref.name}") from None


class SegmentPool:
    """Lends segments to publications. A released one's segments serve the next, so memory stays level."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._free: defaultdict[int, list[Segment]] = defaultdict(list)
        self._lent: defaultdict[int, list[Segment]] = defaultdict(list)

    def reserve(self, sizes: Iterable[int]) -> None:
        for nbytes in sizes:
            self._free[nbytes].append(Segment(nbytes, self._on_gpu))

    def take(self, publication: int, nbytes: int) -> Segment:
        segment = self._free[nbytes].pop() if self._free[nbytes] else Segment(nbytes, self._on_gpu)
        self._lent[publication].append(segment)
        return segment

    def release(self, keep: int | None) -> list[Segment]:
        """Take back the segments of every publication but `keep`."""
        segments = [segment for other in list(self._lent) if other != keep for segment in self._lent.pop(other)]
        # Last in, first out, so each bucket gets the segment that it had.
        for segment in reversed(segments):
            self._free[segment.ref.nbytes].append(segment)
        return segments
