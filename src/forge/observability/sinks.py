"""Where each step's metrics go, besides the console."""

import inspect
import json
import math
import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from forge.config.schema import TrainingConfig
from forge.config.stored import shown, stored
from forge.errors import InputError, suggest


class Sink(Protocol):
    def write(self, step: int, metrics: dict[str, float]) -> None: ...

    def roll_back(self, step: int) -> None:
        """Keep the rows up to `step`, since later ones will be written again. -1 keeps none."""

    def close(self) -> None: ...


class JsonLinesSink:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self._file = self._path.open("ab", buffering=0)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        rest, end = (json.dumps({"step": step, **row}) + "\n").encode(), self._file.seek(0, os.SEEK_END)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:  # A run on a full disk writes the row again as it ends.
            self._file.truncate(end)
            raise

    def roll_back(self, step: int) -> None:
        end = 0
        with self._path.open("rb") as lines:
            for line in lines:
                # A torn or foreign line stays only if a row that is kept follows it.
                with suppress(ValueError, TypeError, KeyError):
                    if json.loads(line)["step"] > step:
                        break
                    end = lines.tell() if line.endswith(b"\n") else end
        self._file.truncate(end)

    def close(self) -> None:
        self._file.close()


class TensorBoardSink:
    """Writes events directly: `torch.utils.tensorboard` would load torch into the controller."""

    def __init__(self, folder: Path, log_dir: str | None = None) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(log_dir or folder / "tensorboard"))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=key, simple_value=value) for key, value in metrics.items()]
        self._writer.add_event(Event(step=step, wall_time=time.time(), summary=Summary(value=values)))
        self._writer.flush()

    def roll_back(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        # Readers drop what came before a start, from its step on. One of them ignores the first start that it sees.
        for _ in range(2):
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(step=step + 1, wall_time=time.time(), session_log=start))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbSink:
    """Logs to W&B, whose history cannot be rewritten: a step that is trained again keeps its first row."""

    def __init__(self, folder: Path, config: dict[str, Any], **options: Any) -> None:
        import wandb

        sys.argv[:] = map(shown, sys.argv)  # W&B records the command line, and has no setting for another.
        self._record = folder / "wandb.json"
        earlier: dict[str, Any] = {}
        # The rows of a run that trained nothing may be another config's.
        if any(folder.glob("rollouts/step_*")) or any(folder.glob("checkpoints/step_*")):
            with suppress(FileNotFoundError, ValueError):
                earlier = json.loads(self._record.read_bytes())
        name = folder.resolve().name
        defaults: dict[str, Any] = {"project": "forge", "name": name, "dir": str(folder), "config": config}
        if earlier and not {"resume_from", "fork_from"} & options.keys():
            defaults |= {"id": earlier["id"], "resume": "allow", "allow_val_change": True}
        try:
            self._run = wandb.init(**(defaults | options))
        except (wandb.Error, ValueError) as error:
            raise InputError(f"metric_logging.wandb: {error}") from None
        # Online, the server says where the run has got to. Offline, only the record can.
        self._next = earlier["next"] if self._run.offline and earlier.get("id") == self._run.id else self._run.step

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if step >= self._next:
            self._run.log(metrics, step=step, commit=True)
            self._next = step + 1
            partial = self._record.with_name(".wandb.json.partial")
            partial.write_text(json.dumps({"id": self._run.id, "next": self._next}))
            partial.replace(self._record)

    def roll_back(self, step: int) -> None:
        """`write` passes over the steps that the run already has."""

    def close(self) -> None:
        self._run.finish()


def enabled_sinks(metric_logging: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Check the `metric_logging` section, and return the options of each sink that is on."""
    enabled = {}
    for name, value in metric_logging.items():
        key = f"metric_logging.{name}"
        if name not in (known := ("console", "tensorboard", "wandb")):
            raise InputError(f"unknown key {key}; {suggest(name, known)}")
        if value is False:
            continue
        options = {} if value is None or value is True else value
        if not isinstance(options, dict):
            raise InputError(f"{key} must hold options, or be true or false, not {value!r}")
        if name != "console" and not find_spec(name):
            raise InputError(f"{key} needs a package that is missing: pip install {name}")
        for option in options:
            if option not in (allowed := _option_names(name)):
                raise InputError(f"unknown key {key}.{option}; {suggest(option, allowed)}")
        enabled[name] = options
    return enabled


def open_sinks(folder: Path, config: TrainingConfig) -> list[Sink]:
    enabled = enabled_sinks(config.metric_logging)
    sinks: list[Sink] = [JsonLinesSink(folder)]
    if "tensorboard" in enabled:
        sinks.append(TensorBoardSink(folder, **enabled["tensorboard"]))
    if "wandb" in enabled:
        sinks.append(WandbSink(folder, **({"config": stored(config)} | enabled["wandb"])))
    return sinks


def _option_names(sink: str) -> list[str]:
    if sink == "wandb":
        import wandb

        return list(inspect.signature(wandb.init).parameters)
    return ["log_dir"] if sink == "tensorboard" else []
