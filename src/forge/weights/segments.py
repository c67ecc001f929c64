"""Memory shared between the processes of a host, in RAM or on a GPU.

Host segments are anonymous files, reached through /proc. They cannot outlive their processes, and a
container's small /dev/shm does not limit them.

GPU segments (CUDA IPC), GPU memory behind a file descriptor, and pinned host memory come straight from the CUDA driver.
torch's own sharing leaves a counter file in /dev/shm when a process is killed, and depends on its allocator's settings.
The driver takes everything back however a process ends.
"""

import ctypes
import mmap
import os
import resource
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from forge.observability.metrics import notice
from forge.weights.manifest import SegmentRef, WeightsError

_LAZY_PEER_ACCESS = 1
_PINNED_FOR_ALL_CONTEXTS = 1
_OUT_OF_MEMORY = 2
_PINNED, _FILE_DESCRIPTOR, _DEVICE = 1, 1, 1
_READ, _READ_AND_WRITE = 1, 3
_NO_FLAGS = ctypes.c_ulonglong(0)

_owned: "weakref.WeakValueDictionary[str, Segment]" = weakref.WeakValueDictionary()


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


class _Properties(ctypes.Structure):
    """The driver's `CUmemAllocationProp`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("location", ctypes.c_int),
        ("unused", ctypes.c_uint64 * 2),
    )


class _Memory:
    """Lives as long as the tensor that wraps it."""

    def __init__(self, address: ctypes.c_uint64, nbytes: int, release: str, *arguments: Any) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }
        weakref.finalize(self, _call, release, address, *arguments).atexit = False


def allocate_on_gpu(nbytes: int) -> tuple[Tensor, bytes]:
    """uint8 memory on the current device, and the handle that maps it in another process."""
    address, handle = ctypes.c_uint64(), _Handle()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
    tensor = torch.as_tensor(_Memory(address, nbytes, "cuMemFree_v2"))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return tensor, bytes(handle)


def attach_on_gpu(handle: bytes, nbytes: int) -> Tensor:
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return torch.as_tensor(_Memory(address, nbytes, "cuIpcCloseMemHandle"))


def create_on_gpu(nbytes: int) -> int:
    """A file descriptor of memory on the current device. Unlike CUDA IPC's, that memory needs no process to own it."""
    handle, fd = ctypes.c_uint64(), ctypes.c_int()
    _call("cuMemCreate", ctypes.byref(handle), _in_whole_pages(nbytes), ctypes.byref(_properties()), _NO_FLAGS)
    _call("cuMemExportToShareableHandle", ctypes.byref(fd), handle, _FILE_DESCRIPTOR, _NO_FLAGS)
    _call("cuMemRelease", handle)
    os.set_inheritable(fd.value, False)
    return fd.value


def map_on_gpu(fd: int, nbytes: int, writable: bool) -> Tensor:
    """The memory of `create_on_gpu`, as uint8."""
    handle, address, size, zero = ctypes.c_uint64(), ctypes.c_uint64(), _in_whole_pages(nbytes), ctypes.c_size_t(0)
    _call("cuMemImportFromShareableHandle", ctypes.byref(handle), ctypes.c_void_p(fd), _FILE_DESCRIPTOR)
    _call("cuMemAddressReserve", ctypes.byref(address), size, zero, zero, _NO_FLAGS)
    _call("cuMemMap", address, size, zero, handle, _NO_FLAGS)
    _call("cuMemRelease", handle)
    access = (ctypes.c_int * 3)(_DEVICE, torch.cuda.current_device(), _READ_AND_WRITE if writable else _READ)
    _call("cuMemSetAccess", address, size, access, ctypes.c_size_t(1))
    return torch.as_tensor(_Memory(address, nbytes, "cuMemUnmap", size))


def _properties() -> _Properties:
    return _Properties(_PINNED, _FILE_DESCRIPTOR, _DEVICE, torch.cuda.current_device())


def _in_whole_pages(nbytes: int) -> ctypes.c_size_t:
    page = ctypes.c_size_t()
    _call("cuMemGetAllocationGranularity", ctypes.byref(page), ctypes.byref(_properties()), 0)
    return ctypes.c_size_t(-(-nbytes // page.value) * page.value)


def pin(memory: Tensor) -> None:
    """Lock host memory for as long as the tensor lives, so that copies run at the bus's speed and do not block."""
    if memory.is_cuda or memory.is_pinned():
        return
    address = ctypes.c_void_p(memory.data_ptr())
    try:
        _call("cuMemHostRegister_v2", address, ctypes.c_size_t(memory.nbytes), _PINNED_FOR_ALL_CONTEXTS)
    except RuntimeError as error:
        notice(f"weights are copied to and from the GPU slowly, as host memory cannot be pinned: {error}")
    else:
        weakref.finalize(memory, _unpin, memory.untyped_storage()).atexit = False


def _unpin(storage: torch.UntypedStorage) -> None:
    _call("cuMemHostUnregister", ctypes.c_void_p(storage.data_ptr()))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    # Binds torch's context to this thread, and lets work that uses the memory finish before it is freed.
    torch.cuda.synchronize()
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{function} failed: {(text.value or b'unknown error').decode()}")


# Each mapping holds a file open, and a large model's would pass the usual soft limit of 1024.
_soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max(_soft, min(_hard, 65536)), _hard))


class Segment:
    """uint8 memory that this process owns."""

    def __init__(self, nbytes: int, on_gpu: bool) -> None:
        name = f"forge-{uuid.uuid4().hex}"
        if on_gpu:
            self.tensor, handle = allocate_on_gpu(nbytes)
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
        return attach_on_gpu(ref.cuda_handle, ref.nbytes)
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
