"""Runs a trainer's command, and measures its memory and its use of the cores from outside."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

_GRACE_S = 20


@dataclass(frozen=True)
class Watched:
    step_ends: list[float]
    """Seconds from the start of the command."""
    peak_bytes: int
    """Of the GPU if the workload is on one, or else the sum of all processes' proportional set sizes."""
    busy: float
    """The share of the cores' time that was not idle, from the first step's end to the last's."""


def launch(command: list[str], on_gpu: bool, environment: dict[str, str] | None = None) -> psutil.Popen:
    """Its output goes to stderr, and it reads from a pipe."""
    environment = os.environ | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}) | (environment or {})
    return psutil.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr, env=environment)


def watch(
    command: list[str] | psutil.Popen,
    on_gpu: bool,
    log: Path,
    first_line: int,
    last_line: int = 0,
    limit_s: float = math.inf,
) -> Watched:
    """Run a command that adds a line to `log` for each step, to its end or until `last_line` is there.

    It may have been launched already. No process of its own outlives this call, so the next one has the whole device.
    """
    process = launch(command, on_gpu) if isinstance(command, list) else command
    began, peak, lines, marks, family = time.perf_counter(), 0, first_line - 1, [], {process}
    try:
        for tick in range(sys.maxsize):
            has_ended = process.poll() is not None
            if (written := log.read_bytes().count(b"\n") if log.exists() else 0) > lines:
                marks += [(time.perf_counter(), psutil.cpu_times().idle)] * (written - lines)
                lines = written
            if has_ended or lines >= last_line > 0:
                break
            if time.perf_counter() - began > limit_s:
                raise SystemExit(f"{' '.join(process.args)} took over {limit_s:.0f} s")
            if tick % 8 == 0:  # Reading the sizes takes the kernel tens of milliseconds.
                family |= (members := _family(process))
                peak = max(peak, _memory(members, on_gpu))
            time.sleep(0.1)
    finally:
        stop(process, family)
    if lines < last_line if last_line else process.returncode:
        raise SystemExit(f"{' '.join(process.args)} has failed")
    (first, idle_first), (last, idle_last) = marks[0], marks[-1]
    idle = (idle_last - idle_first) / (last - first or math.inf) / (psutil.cpu_count() or 1)
    return Watched([when - began for when, _ in marks], peak, 1 - idle)


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def stop(process: psutil.Popen, known: Iterable[psutil.Process] = ()) -> None:
    """Ask a process to end, and then kill what is left of it and of its descendants, with those `known` before."""
    family = {*known, *_family(process)}
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        process.terminate()
        process.wait(_GRACE_S)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    deadline = time.perf_counter() + _GRACE_S
    while any(map(_holds_memory, family)) and time.perf_counter() < deadline:
        time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    """A zombie's other threads may still be closing its files, which is when a GPU gets its memory back."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _family(process: psutil.Process) -> set[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return {process, *process.children(recursive=True)}
    return set()


def _memory(members: set[psutil.Process], on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.device_memory_used(0)
    total = 0
    for member in members:
        with suppress(psutil.NoSuchProcess):
            total += member.memory_full_info().pss
    return total
