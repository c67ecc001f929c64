"""A process that runs the user's code on its main thread, where `signal.alarm` works and a kill is harmless.

It talks to its `WorkerPool` over an inherited socket, in pickles that each follow their length. A reply has the id
of its call, and no process that the user's code forks or starts may ever answer.
"""

import asyncio
import inspect
import os
import pickle
import struct
import sys
import time
from functools import cache, partial
from typing import Any

from forge.errors import InputError
from forge.observability import metrics
from forge.observability.logs import drop_unwritable_output

LENGTH = struct.Struct("<Q")

_PID = os.getpid()


def frame(message: Any) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def make(pickled_function: bytes) -> Any:
    return pickle.loads(pickled_function)()


def awaited(result: Any) -> Any:
    """What a plain or an async function comes to. All calls share one event loop, so clients can be kept."""
    value = _runner().run(result) if inspect.iscoroutine(result) else result
    _exit_if_forked(0)
    return value


@cache
def _runner() -> asyncio.Runner:
    return asyncio.Runner()


def _exit_if_forked(status: int) -> None:
    """End a child that has left the user's function, as a script ends. Its parent may score by that status."""
    if os.getpid() != _PID:
        sys.stdout.flush()
        os._exit(status)


def main() -> None:
    drop_unwritable_output()
    descriptor = int(sys.argv[1])
    # Only this process holds the socket, and to its very end: when that closes, the pool finds the true exit status.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=cache(partial(os.close, descriptor)))  # Once: a grandchild may reuse the number.
    with open(descriptor, "rb", closefd=False) as reader, open(descriptor, "wb", closefd=False) as writer:

        def receive() -> Any:
            header = reader.read(LENGTH.size)
            return pickle.loads(reader.read(*LENGTH.unpack(header))) if header else None

        def reply(message: Any) -> None:
            _exit_if_forked(1)  # A child that gets here has raised, and the handler has caught that.
            writer.write(frame(message))
            writer.flush()

        call_id, make_handler = receive()
        try:
            handler = make_handler()
        except InputError as refusal:
            reply((call_id, refusal))
            return
        reply((call_id, "ready"))
        while request := receive():
            call_id, (method, arguments) = request
            began = time.perf_counter()
            result = getattr(handler, method)(*arguments)
            reply((call_id, (result, metrics.drain(), time.perf_counter() - began)))
