"""A run's folder: everything that the controller writes but the metrics."""

import ctypes
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

import orjson

from forge.config.loading import to_yaml
from forge.config.paths import expanded
from forge.config.schema import TrainingConfig
from forge.controller.agent import ProcessInfo
from forge.controller.restarts import FaultEvent
from forge.errors import InputError
from forge.rl.types import Batch, Episode, Group
from forge.run import resume
from forge.training.checkpoint_format import sync

FORMAT_VERSION = 1
_EPISODES = ("rollouts", "eval")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class RunFolder:
    def __init__(self, config: TrainingConfig) -> None:
        """Claim `output_dir`, for a new run or to go on with the one there. A refusal changes nothing."""
        self.path = expanded(str(config.output_dir)).absolute()
        self.logs = self.path / "logs"
        self.model = self.path / "model"
        self._old_model = self.path / ".model.old"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with ExitStack() as refused:
                self._lock = os.open(self.path, os.O_RDONLY)
                refused.callback(self.release)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._old_model.exists() and not self.model.exists():
                    self._old_model.rename(self.model)
                data = resume.data_checksum(config)
                self.finished = resume.check(self.path, config, data)
                """The run here is complete for this config's `steps`, and its files are left as they are."""
                if not self.finished:
                    self._begin(config, data)
                refused.pop_all()
        except BlockingIOError:
            raise InputError(f"output_dir={config.output_dir} is in use by another run") from None
        except OSError as error:
            raise InputError(f"output_dir={config.output_dir} cannot be written: {error.strerror}") from None

    def _begin(self, config: TrainingConfig, data: str) -> None:
        for stale in (self._old_model, self.path / ".model.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        for kind in _EPISODES:
            for stale in (self.path / kind).glob(".step_*.partial"):
                stale.unlink()
        self.logs.mkdir(exist_ok=True)
        self.write_status("starting", 0, [])
        _replace(self.path / "config.yaml", to_yaml(config).removesuffix("\n"))
        _replace(self.path / resume.DATA_CHECKSUM, data)

    def release(self) -> None:
        """Let another run claim the folder, as the end of this process does."""
        os.close(self._lock)

    def roll_back(self, step: int) -> None:
        """Drop the rollouts and evaluations of later steps."""
        for kind in _EPISODES:
            for path in (self.path / kind).glob("step_*.jsonl"):
                if (number := re.fullmatch(r"step_(\d+)", path.stem)) and int(number[1]) > step:
                    path.unlink()

    def publish_model(self, partial: Path) -> None:
        """Make a whole folder the run's `model/`, in place of any earlier one."""
        for path in (*partial.iterdir(), partial):
            sync(path)
        if not self.model.exists():
            partial.rename(self.model)
        elif not _exchange(partial, self.model):
            # If the run dies between the two, the next claim puts the old one back.
            self.model.rename(self._old_model)
            with ExitStack() as failed:
                failed.callback(self._old_model.rename, self.model)
                partial.rename(self.model)
                failed.pop_all()
        sync(self.path)
        for old in (partial, self._old_model):
            shutil.rmtree(old, ignore_errors=True)

    def write_status(self, state: str, step: int, processes: Sequence[ProcessInfo], error: str | None = None) -> None:
        status = {
            "format_version": FORMAT_VERSION,
            "state": state,
            "step": step,
            "error": error,
            "processes": [asdict(process) for process in processes],
        }
        _replace(self.path / "status.json", json.dumps(status, indent=1))

    def write_fault(self, step: int, event: FaultEvent) -> None:
        with (self.path / "faults.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"time": time.time(), "step": step, **asdict(event)}) + "\n")

    def write_rollouts(self, batch: Batch) -> None:
        self._write_episodes("rollouts", batch.step, batch.groups)

    def write_evaluation(self, step: int, groups: Iterable[Group]) -> None:
        self._write_episodes("eval", step, groups)

    def _write_episodes(self, kind: str, step: int, groups: Iterable[Group]) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        lines = (_line(group, episode) for group in groups for episode in group.episodes)
        _replace(self.path / kind / f"step_{step:06}.jsonl", "\n".join(lines))


def _line(group: Group, episode: Episode) -> str:
    """orjson writes the numbers of the tokens ten times as fast, but refuses some text that a data set may hold."""
    texts = {
        "step": group.prompt.slot.step,
        "group": group.prompt.slot.index,
        "prompt": group.prompt.row.prompt,
        "target": group.prompt.row.target,
        "response": episode.response,
        "reward": episode.reward,
        "advantage": episode.advantage,
        "truncated": episode.truncated,
        **({"messages": episode.messages} if episode.messages else {}),
    }
    numbers: dict[str, Sequence[float | None]] = {
        "prompt_ids": group.prompt.token_ids,
        "token_ids": episode.sequence(),
        "logprobs": episode.interleaved(episode.logprobs, lambda _: None),
        "policy_versions": episode.interleaved(episode.policy_versions, lambda _: None),
        **({"loss_mask": [*map(int, episode.loss_mask())]} if episode.messages else {}),
    }
    return f"{json.dumps(texts)[:-1]}, {orjson.dumps(numbers, default=float).decode()[1:]}"


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, if the system can. NFS cannot."""
    with suppress(AttributeError):
        return not ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return False


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text + "\n", encoding="utf-8")
    partial.replace(path)
