"""Sets Monarch 0.7 up for a run: its time limits, the folder of its sockets, and what it does at exit.

Its time limits count on the system's clocks, so after a pause of the whole run every process would be taken for dead or
orphaned. They are turned off, and their work is done on `forge.clock`: by `Replica.watch` for a process, and by `Lease`
for a host. The kernel and `forge worker` end processes whose controller has gone.

A killed controller leaves its sockets behind, so the next one clears them. At exit, Monarch must not change the status
of the program that started the actors.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.config import reload_config_from_env
from monarch._src.actor import actor_mesh

from forge.clock import NEVER_S

_TIME_LIMITS = (
    "HYPERACTOR_HOST_SPAWN_READY_TIMEOUT",
    "HYPERACTOR_MESH_ACTOR_SPAWN_MAX_IDLE",
    "HYPERACTOR_MESH_ATTACH_CONFIG_TIMEOUT",
    "HYPERACTOR_MESH_GET_ACTOR_STATE_MAX_IDLE",
    "HYPERACTOR_MESH_GET_PROC_STATE_MAX_IDLE",
    "HYPERACTOR_MESH_ORPHAN_TIMEOUT",
    "HYPERACTOR_MESH_PROC_SPAWN_MAX_IDLE",
    "HYPERACTOR_MESSAGE_DELIVERY_TIMEOUT",
    "HYPERACTOR_PENDING_ACTOR_DELIVERY_TIMEOUT",
)

_SOCKETS_VARIABLE = "XDG_RUNTIME_DIR"
_SOCKETS_PREFIX = "forge-sockets-"
# The path of a socket has 107 bytes at most, and 46 of them come after this folder.
_LONGEST_PARENT = 60
_LOCKED = "locked"

_THREAD_PREFIX = "monarch-"
_THREADS_END_WITHIN_S = 30


def configure_monarch() -> None:
    """Set Monarch's time limits, for this process and those that it starts. A variable that the user has set stays."""
    for name in _TIME_LIMITS:
        os.environ.setdefault(name, f"{NEVER_S}s")
    # Monarch warns unless this outlasts a whole check.
    os.environ.setdefault("HYPERACTOR_MESH_SUPERVISION_WATCHDOG_TIMEOUT", f"{3 * NEVER_S}s")
    # By default it reports a dead process after 10 s.
    os.environ.setdefault("HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY", "1s")
    reload_config_from_env()  # It has read the environment once, as it was imported.


@cache
def own_host_mesh() -> Any:
    """Monarch's own folder has a name like any program's, so it is made inside one of Forge's."""
    users = os.environ.get(_SOCKETS_VARIABLE)
    parent = users or tempfile.gettempdir()
    os.environ[_SOCKETS_VARIABLE] = str(_claim(Path(parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp")))
    try:
        return monarch.actor.this_host()
    finally:
        del os.environ[_SOCKETS_VARIABLE]
        os.environ.update({_SOCKETS_VARIABLE: users} if users else {})


def _claim(parent: Path) -> Path:
    """A new folder, locked for as long as this process lives. Those whose lock has gone are removed."""
    for other in parent.glob(f"{_SOCKETS_PREFIX}*"):
        with suppress(OSError), (other / _LOCKED).open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_uid == os.getuid():
                shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix=_SOCKETS_PREFIX, dir=parent))
    lock, path = tempfile.mkstemp(dir=folder)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.rename(path, folder / _LOCKED)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def keep_exit_status() -> None:
    """Make Monarch leave its own client alone, in a program that has stopped its actors and is about to exit.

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
