"""The training command, with traps in its roles' work. The chaos benchmark runs this.

A trap is a file that names a function and a process. When that process next enters the function, it raises an error
there or signals a process. So a fault that is aimed at a weight sync or a save is known to have landed inside one.
"""

import builtins
import json
import os
import sys
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path

from forge import endpoint
from forge.controller.sidecar import Sidecar

FOLDER_VARIABLE = "CHAOS_FOLDER"

# By role and moment.
PLACES = {
    ("policy", "work"): ["forge.actors.policy:PolicyActor._request"],
    ("ref_model", "work"): ["forge.training.reference:Reference.score"],
    ("reward_actor", "work"): ["forge.rewards.grader:Grader.verdicts"],
    ("environment", "work"): ["forge.data.transcript:Transcript.read"],
    ("dataset", "work"): ["forge.data.prompts:PromptSet.at"],
    ("replay_buffer", "work"): ["forge.rl.buffer:Buffer.add", "forge.rl.buffer:Buffer.take"],
    ("trainer", "work"): ["forge.rl.objective:PolicyObjective.advantages"],
    ("policy", "sync"): ["forge.weights.buckets:Reader.blocks", "forge.weights.buckets:Reader.finish"],
    ("trainer", "sync"): [
        "forge.weights.shared_memory:SharedMemoryChannel._stamp",
        "forge.weights.shared_memory:SharedMemoryChannel.send",
    ],
    ("storage_volume", "sync"): [
        "forge.weights.torchstore:_Transfer.read_into",
        "forge.weights.torchstore:_Transfer.write_from",
    ],
    # A volume has answered, and with RDMA the policy is about to read its memory.
    ("policy", "read"): ["forge.weights.torchstore:_Transfer.unload"],
    ("trainer", "save"): ["forge.training.checkpoint:_SavePlanner.resolve_data"],
}


def arm(folder: Path, place: str, holder: int, victim: int, signal: int | None, error: str) -> None:
    """With no `signal`, the process `holder` raises the built-in `error`."""
    (folder / "sprung").unlink(missing_ok=True)
    (folder / "trap").write_text(json.dumps([victim, signal, error]))
    (folder / "trap").rename(folder / f"{holder}-{place}")


def sprung_at(folder: Path) -> float | None:
    with suppress(FileNotFoundError, ValueError):
        return float((folder / "sprung").read_text())
    return None


def _spring(place: str) -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    try:
        victim, signal, error = json.loads((folder / f"{os.getpid()}-{place}").rename(folder / "trap").read_text())
    except FileNotFoundError:
        return
    (folder / "sprung").write_text(str(time.time()))
    if signal is None:
        raise getattr(builtins, error)("a fault of the chaos benchmark")
    os.kill(victim, signal)


def _lay(place: str) -> None:
    module, _, path = place.partition(":")
    class_name, name = path.split(".")
    owner = getattr(sys.modules[module], class_name)
    original = getattr(owner, name)
    if hasattr(original, "is_trapped"):
        return

    @wraps(original)
    def trapped(*args, **kwargs):
        _spring(place)
        return original(*args, **kwargs)

    trapped.is_trapped = True
    setattr(owner, name, trapped)


class TrappingSidecar(Sidecar):
    @endpoint
    async def drain(self, step):
        """Called at every step, in every process."""
        for places in PLACES.values():
            for place in places:
                with suppress(KeyError, AttributeError):  # This process has not loaded it.
                    _lay(place)
        return await Sidecar.drain._method(self, step)


if __name__ == "__main__":
    from apps.grpo import main
    from forge.controller import provisioner

    provisioner.Sidecar = TrappingSidecar
    main.launch(main.ALGORITHM)
