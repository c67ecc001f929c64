"""Keeps Monarch 0.7 from changing the exit status of the program that started the actors."""

import atexit
import threading
import time
from functools import cache

from monarch._src.actor import actor_mesh

_THREAD_PREFIX = "monarch-"
_THREADS_END_WITHIN_S = 30


def keep_exit_status() -> None:
    """For a program that has stopped its actors and is about to exit: Monarch is to leave its own client alone.

    It would drop the host while its monitors still write to dead processes, and a monitor that fails then exits with 1.
    """
    actor_mesh._shutdown_claimed = True


@cache
def join_threads_at_exit() -> None:
    """Have the program wait for Monarch's threads, for up to 30 s, before Python finalizes.

    Monarch's exit hook tells them to end, but waits under a second, which a busy host can exceed. Python then kills
    them, and one that is inside Rust aborts the process with "FATAL: exception not rethrown".
    """
    atexit.register(lambda _: None, _JoinsThreadsWhenFreed())


class _JoinsThreadsWhenFreed:
    """`atexit` frees it after all hooks. A plain hook would run before the one that Monarch registers at import."""

    def __del__(self) -> None:
        deadline = time.monotonic() + _THREADS_END_WITHIN_S
        for thread in threading.enumerate():
            if thread.name.startswith(_THREAD_PREFIX):
                thread.join(deadline - time.monotonic())
