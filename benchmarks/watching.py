"""Runs a trainer's command, and measures its memory and its use of the cores from outside."""

import json
import math
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch


@dataclass(frozen=True)
class Watched:
    step_ends: list[float]
    """Seconds from the start of the command."""
    peak_bytes: int
    """Of the GPU if the workload is on one, or else the sum of all processes' proportional set sizes."""
    busy: float
    """The share of the cores' time that was not idle, from the first step's end to the last's."""


def watch(command: list[str], on_gpu: bool, log: Path, first_line: int, last_line: int = 0) -> Watched:
    """Run a command that adds a line to `log` for each step, to its end or until `last_line` is there."""
    began, peak, lines, marks = time.perf_counter(), 0, first_line - 1, []
    environment = os.environ | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    with psutil.Popen(command, stdout=sys.stderr, env=environment) as process:
        for tick in range(sys.maxsize):
            if (written := len(log.read_bytes().splitlines()) if log.exists() else 0) > lines:
                marks += [(time.perf_counter(), psutil.cpu_times().idle)] * (written - lines)
                lines = written
                if lines >= last_line > 0:
                    process.terminate()
            if process.poll() is not None:
                break
            # Reading the sizes takes the kernel tens of milliseconds.
            peak = max(peak, _memory(process, on_gpu)) if tick % 8 == 0 else peak
            time.sleep(0.1)
    if process.returncode != (128 + signal.SIGTERM if last_line else 0):
        raise SystemExit(f"{' '.join(command)} has failed")
    (first, idle_first), (last, idle_last) = marks[0], marks[-1]
    idle = (idle_last - idle_first) / (last - first or math.inf) / (psutil.cpu_count() or 1)
    return Watched([when - began for when, _ in marks], peak, 1 - idle)


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _memory(process: psutil.Process, on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.device_memory_used(0)
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total
