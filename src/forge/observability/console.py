"""What the user watches: start-up, then a line a step, under a progress bar on a terminal."""

import io
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TextIO, cast

from rich.console import Console as RichConsole
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

WARNINGS = "warnings.jsonl"

_TRAINING = "main_perf/continuous_training"
_PHASES = {
    "wait": ["waiting_for_buffer", "data_loading"],
    "train": ["train_step"],
    "sync": ["push_weights", "update_weights"],
}


class _Output(io.TextIOBase):
    """A closed pipe or terminal must not end the run, nor hide why it ended."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._is_terminal = file.isatty()

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._file.write(text)
            self._file.flush()
        return len(text)


class Console:
    def __init__(
        self,
        file: TextIO,
        steps: int,
        show_steps: bool = True,
        folder: Path | None = None,
        columns: Mapping[str, str] = {},
    ) -> None:
        """Warnings are also kept in `folder`, for the report. `columns` are the algorithm's own metrics, by label."""
        self._columns = columns
        self._folder = folder
        self._steps = steps
        self._show_steps = show_steps
        self._seen: set[str] = set()
        self._began = time.monotonic()
        self._rich = RichConsole(
            file=cast(TextIO, _Output(file)), soft_wrap=True, highlight=False, force_terminal=file.isatty()
        )
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._rich,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("starting", total=steps)
        if file.isatty():
            self._progress.start()

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def say(self, text: str, style: str = "") -> None:
        self._rich.print(Text(printable(text), style))

    def warn(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            self.say(f"warning: {text}", "yellow")
            if self._folder:
                with suppress(OSError), (self._folder / WARNINGS).open("a") as file:
                    file.write(json.dumps({"time": time.time(), "text": text}) + "\n")

    def doing(self, activity: str) -> None:
        self._progress.update(self._task, description=activity)

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self._progress.update(self._task, completed=step)
        if self._show_steps and (line := step_line(metrics, self._columns)):
            self.say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {line}")

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


def step_line(metrics: dict[str, float], own: Mapping[str, str] = {}) -> str:
    parts = [_reward("reward", metrics.get("reward/evaluate_response/avg_total_reward"), "", metrics)]
    columns = {key: f"{label} {{:.4f}}" for label, key in {**own, "kl": "rl_trainer/kl"}.items()}
    columns["rl_trainer/tokens_per_s"] = "{:,.0f} tok/s"
    parts += [form.format(metrics[key]) for key, form in columns.items() if key in metrics]
    if total := metrics.get(f"{_TRAINING}/total_duration_avg_s"):
        phases = ", ".join(
            f"{label} {sum(metrics.get(f'{_TRAINING}/{phase}/duration_avg_s', 0) for phase in phases):.1f}"
            for label, phases in _PHASES.items()
            if label != "sync" or f"{_TRAINING}/push_weights/duration_avg_s" in metrics
        )
        parts.append(f"{total:.1f} s ({phases})")
    parts.append(_reward("eval", metrics.get("eval/avg_reward"), "eval/", metrics))
    ks = [int(key.partition("@")[2]) for key in metrics if re.fullmatch(r"eval/pass@\d+", key)]
    if (k := max(ks, default=1)) > 1:
        parts.append(f"pass@{k} {metrics[f'eval/pass@{k}']:.3f}")
    if "eval/avg_loss" in metrics:
        parts.append(f"eval {metrics['eval/avg_loss']:.4f}")
    return "  ".join(filter(None, parts))


def _reward(label: str, mean: float | None, prefix: str, metrics: dict[str, float]) -> str:
    """A failure's score is a stand-in, so a mean never stands without their number."""
    failed = sum(metrics.get(f"{prefix}reward/evaluate_response/count_{kind}", 0) for kind in ("errors", "timeouts"))
    failed += metrics.get(f"{prefix}environment/count_errors", 0)
    if mean is None and not failed:
        return ""
    return label + ("" if mean is None else f" {mean:.3f}") + (f" ({failed:.0f} failed)" if failed else "")


def printable(text: str) -> str:
    """Text from a model or a data file must not drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
