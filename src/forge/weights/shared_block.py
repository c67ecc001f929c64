"""A named block of memory, on a GPU or in RAM, that one process of a host fills and all others map.

No process owns it. Each user holds the memory's file descriptor and the same listening socket, on which any of them
hands both to a newcomer. So the block outlives every process but its last user, and then the kernel frees it.
"""

import errno
import mmap
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from forge.weights import segments
from forge.weights.manifest import WeightsError

_CREDENTIALS = struct.Struct("iII")
_RETRY_S = 0.05


def shared_block(name: str, nbytes: int, device: torch.device, fill: Callable[[Tensor], object]) -> Tensor:
    """The block as uint8, which this process holds until it ends. On a GPU a write to it is an error.

    The first process to ask has it filled, from zeros. The others wait for that, and if it dies one takes its place.
    """
    on_gpu = device.type == "cuda"
    # An abstract address is free again once its socket is closed everywhere.
    address = f"\0{name}-{torch.cuda.get_device_properties(device).uuid if on_gpu else 'host'}"
    while not (held := _create(address, nbytes, on_gpu, fill) or _receive(address)):
        time.sleep(_RETRY_S)
    threading.Thread(target=_hand_out, args=held, name="forge-shared-block", daemon=True).start()
    return _map(held[1], nbytes, on_gpu, writable=False)


def _create(
    address: str, nbytes: int, on_gpu: bool, fill: Callable[[Tensor], object]
) -> tuple[socket.socket, int] | None:
    """The listener and the filled memory, unless another process has the address."""
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        fd = segments.create_on_gpu(nbytes) if on_gpu else os.memfd_create("forge-shared-block")
        on_failure.callback(os.close, fd)
        if not on_gpu:
            os.ftruncate(fd, nbytes)
        memory = _map(fd, nbytes, on_gpu, writable=True)
        fill(memory.zero_() if on_gpu else memory)
        if on_gpu:
            torch.cuda.synchronize()
        listener.listen()  # Only now, so nobody gets a block that is half filled.
        on_failure.pop_all()
    return listener, fd


def _receive(address: str) -> tuple[socket.socket, int] | None:
    """The listener and the memory from any of their holders, unless none answers."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError):
        connection.connect(address)
        if not _is_same_user(connection):
            raise WeightsError(f"another user holds the name of the shared memory {address[1:]}")
        _, fds, _, _ = socket.recv_fds(connection, 1, 2)
        for fd in fds:
            os.set_inheritable(fd, False)
        if fds:
            return socket.socket(fileno=fds[0]), fds[1]
    return None


def _hand_out(listener: socket.socket, fd: int) -> None:
    while True:
        with suppress(ConnectionError), listener.accept()[0] as connection:
            if _is_same_user(connection):
                socket.send_fds(connection, [b"."], [listener.fileno(), fd])


def _is_same_user(connection: socket.socket) -> bool:
    """An abstract address has no permissions."""
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return user == os.geteuid()


def _map(fd: int, nbytes: int, on_gpu: bool, writable: bool) -> Tensor:
    if on_gpu:
        return segments.map_on_gpu(fd, nbytes, writable)
    # torch has no tensor that is read-only. With copy-on-write, a stray write at least reaches no other process.
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY
    return torch.frombuffer(mmap.mmap(fd, nbytes, access=access), dtype=torch.uint8)
