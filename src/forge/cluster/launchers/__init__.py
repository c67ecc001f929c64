"""Launchers get hosts that run `forge worker`. This is their protocol, and what those of schedulers share.

A package adds its own launcher under the entry point group `forge.launchers`.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Protocol

from forge.config.schema import ProvisionerConfig
from forge.errors import InputError, RunError, suggest

# A scheduler serves the whole cluster, so it is asked less and less often.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15.0
_LINES_SHOWN = 20

GROUP = "forge.launchers"
_BUILT_IN = {"attach": "attach:AttachLauncher", "slurm": "slurm:SlurmLauncher", "mast": "mast:MastLauncher"}


@dataclass(frozen=True)
class Deadline:
    job: str
    """The job, as a message names it."""
    start: float
    end: float
    """When the scheduler ends the job. Both are as `time.time()`."""


@dataclass(frozen=True)
class MeshRequest:
    name: str
    hosts: int
    folder: Path
    """New, empty and shared with the hosts: for scripts, the workers' output and their addresses."""
    config: ProvisionerConfig
    say: Callable[[str], None]
    """Tells the user what the run is waiting for."""
    held: tuple[str, ...] | None = None
    """When a mesh grows, the addresses that it has now. `hosts` is then how many more it needs."""

    def worker_command(self) -> list[str]:
        """The command for each host. Its worker announces itself, and exits after this run or if the run has gone."""
        return [
            *(sys.executable, "-m", "forge", "worker", "--listen=0.0.0.0:0", f"--announce={self.folder}"),
            *(f"--transport={self.config.transport}", f"--authority={self.config.authority}"),
            f"--once={self.config.worker_wait_s}",
        ]

    def announced(self) -> list[str]:
        """The addresses of the workers that have started from `worker_command` so far."""
        return sorted(path.read_text() for path in self.folder.glob("*.address"))


class Launcher(Protocol):
    """Built from the `ProvisionerConfig`. Mistakes that show before anything starts are an `InputError`.

    One whose hosts have a time limit also has `async def deadline(self) -> Deadline | None`, for the earliest.
    """

    def check(self, sizes: Mapping[str, int]) -> None:
        """Refuse meshes, given as the hosts of each name, that it could never provide. It starts nothing."""

    async def start(self, request: MeshRequest) -> list[str]:
        """The `host:port` of a running worker for each host of the mesh. Meshes are started side by side."""

    async def stop(self) -> None:
        """Give back all that `start` took, also if it failed or was cancelled. It is called on every way out."""


async def wait_for_workers(request: MeshRequest, look: Callable[[], Awaitable[str]]) -> list[str]:
    """`look` asks the scheduler, and raises if the job has ended. The user is told its answer when that changes."""
    said, pause, due = None, _FIRST_PAUSE_S, 0.0
    while len(addresses := request.announced()) < request.hosts:
        if time.monotonic() >= due:
            if (news := await look()) != said:
                request.say(f"mesh {request.name}: {news}")
                said = news
            due, pause = time.monotonic() + pause, min(pause * 1.3, _LONGEST_PAUSE_S)
        await asyncio.sleep(0.2)
    return addresses


def ended_early(request: MeshRequest, job: str, state: str, output: str) -> RunError:
    tail = "\n".join(output.strip().splitlines()[-_LINES_SHOWN:])
    return RunError(
        f"{job} of the mesh {request.name} ended ({state}) before its workers were ready; "
        + (f"its output ends with:\n{tail}" if tail else "it left no output")
    )


def load_launcher(config: ProvisionerConfig) -> Launcher | None:
    """The launcher that the config names, which starts nothing yet. `local` needs none."""
    if config.launcher == "local":
        return None
    known = {point.name: point for point in entry_points(group=GROUP)}
    known |= {name: EntryPoint(name, f"{__name__}.{where}", GROUP) for name, where in _BUILT_IN.items()}
    if config.launcher not in known:
        hint = suggest(config.launcher, ["local", *known])
        raise InputError(f"provisioner.launcher={config.launcher} is not known; {hint}")
    return known[config.launcher].load()(config)
