"""Worker processes for the user's code, in which a call that hangs or crashes costs no other call its result.

    WorkerPool ─▶ Worker ─socket─▶ a process, forked from the ForkServer, that runs `process.serve`

A plain function has a process to itself, and runs on its main thread. So `signal.alarm`, `asyncio.run`, `os.chdir` and
a SQLite connection all work, as they would not on threads. Async functions share a process and its event loop.
"""

from forge.workers.in_process import show_exception
from forge.workers.pool import Lease, WorkerPool
from forge.workers.process import result_of
from forge.workers.worker import WorkerLost

__all__ = ["Lease", "WorkerLost", "WorkerPool", "result_of", "show_exception"]
