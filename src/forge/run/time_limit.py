"""Stops a run before a scheduler's time limit does, and queues it again."""

import asyncio
import math
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TextIO

from forge.cluster.launchers import Deadline, slurm_commands
from forge.config.schema import SlurmConfig
from forge.errors import RunError
from forge.training import checkpoint_format as disk

EXIT_STATUS = 124
"""As `timeout` has it."""

_DEFAULT_SHARE, _LONGEST_DEFAULT_S = 0.1, 600
# A limit can be moved at any time, but a scheduler serves the whole cluster.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60


class TimeLimit:
    def __init__(self, config: SlurmConfig, folder: Path) -> None:
        self.reason: str | None = None
        """Why the run was stopped, if this did it."""
        self._config = config
        self._folder, self._first_name = folder, folder.resolve()
        self._began_at = self._saved_step()
        self._environment = dict(os.environ)  # Before it names certificates that go with this process.

    async def watch(self, look: Callable[[], Awaitable[Deadline | None]], warn: Callable[[str], None]) -> str:
        """Return the reason, once it is time to stop."""
        deadline, warned = None, False
        while True:
            try:
                # A scheduler that is slow to answer must not use up the margin.
                async with asyncio.timeout(max(self._left_s(deadline), 5) if deadline else None):
                    deadline = await look()
            except (RunError, TimeoutError) as error:
                if not warned and not deadline:
                    warn(f"the time limit is not known, so the run may be ended without a checkpoint: {error}")
                    warned = True
            if deadline and self._left_s(deadline) <= 0:
                left = max(deadline.end - time.time(), 0)
                self.reason = f"{deadline.job} reaches its time limit in {left:.0f} s"
                return self.reason
            pause = max(self._margin_s(deadline) / 10, _SHORTEST_PAUSE_S)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE_S, self._left_s(deadline)))

    @property
    def requeues(self) -> bool:
        """Only after progress, or a limit too short for one step would hold the queue for ever."""
        has_progressed = self._saved_step() > self._began_at
        return bool(self.reason) and self._config.requeue and has_progressed and not self._is_renamed()

    def message(self) -> str:
        text = f"stopped, as {self.reason}"
        if self.requeues:
            return f"{text}; it is queued again, to go on from step {self._saved_step()}"
        if self._saved_step() <= self._began_at:
            text += f". It saved no new checkpoint{', so it is not queued again' * self._config.requeue}"
            text += "; see provisioner.slurm.margin_s and checkpoint.keep, or ask for more time"
        elif self._config.requeue:
            text += ". Its folder has been renamed, so it is not queued again"
        return text

    def requeue(self, out: TextIO, err: TextIO) -> None:
        """The last thing that a run does. `out` and `err` are the streams that it was started with."""
        if job := slurm_commands.own_job():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM sends it at once, to `scontrol` too.
            slurm_commands.requeue(job)
        else:
            # Monarch's client cannot be set up twice in one process.
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)

    def _margin_s(self, deadline: Deadline | None) -> float:
        if self._config.margin_s is not None:
            return self._config.margin_s
        return min(_DEFAULT_SHARE * (deadline.end - deadline.start if deadline else math.inf), _LONGEST_DEFAULT_S)

    def _left_s(self, deadline: Deadline | None) -> float:
        return deadline.end - self._margin_s(deadline) - time.time() if deadline else math.inf

    def _is_renamed(self) -> bool:
        """The same command would then start over, or go on with another run."""
        return self._folder.resolve() != self._first_name

    def _saved_step(self) -> int:
        return max(disk.steps_in(self._folder / disk.FOLDER), default=0)
