"""Timers and GPU memory figures for an operation and its phases, and the log of when the controller's timers ran.

The controller times its calls to every role, so one clock covers all hosts.
"""

import json
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from forge.config import env
from forge.observability.metrics import Reduce, current_step, notice, record_metric

SPAN_FILES = ("timeline.old.jsonl", "timeline.jsonl")
MAX_SPAN_FILE_BYTES = 2_000_000
_MAX_PENDING = 200_000
# A step of many prompts makes many short calls. Gaps under this share of the time that they cover are closed.
_RESOLUTION = 0.005

Interval = tuple[float, float]

_pending: deque[tuple[str, int, float, float]] = deque(maxlen=0)


def record_span(name: str, began: float, ended: float) -> None:
    """The times are `perf_counter`'s. A process with no `SpanLog` keeps nothing."""
    _pending.append((name, current_step(), began, ended))


class SpanLog:
    """Writes this process's spans to two files in turn. A roll-back removes none: that time was spent."""

    def __init__(self, folder: Path) -> None:
        global _pending
        _pending = deque(maxlen=_MAX_PENDING)
        self._old, self._path = (folder / name for name in SPAN_FILES)
        self._launched, self._origin = round(time.time(), 4), time.perf_counter()
        self._line_start = "\n" if self._path.exists() else ""  # A killed run may have left half a line.

    def flush(self) -> None:
        timed: defaultdict[tuple[str, int], list[Interval]] = defaultdict(list)
        for _ in range(len(_pending)):
            name, step, began, ended = _pending.popleft()
            timed[name, step].append((round(began - self._origin, 4), round(ended - self._origin, 4)))
        spans = [
            [name, step, *interval]
            for (name, step), own in timed.items()
            for interval in united(own, _RESOLUTION * (max(end for _, end in own) - min(own)[0]))
        ]
        if spans:
            self._append(json.dumps({"launched": self._launched, "spans": spans}, separators=(",", ":")))

    def _append(self, line: str) -> None:
        try:
            if self._path.exists() and self._path.stat().st_size + len(line) > MAX_SPAN_FILE_BYTES:
                self._path.replace(self._old)
            with self._path.open("a") as file:
                file.write(f"{self._line_start}{line}\n")
            self._line_start = ""
        except OSError as error:
            self._line_start = "\n"
            notice(f"the report's timeline will have gaps, as {self._path.name} cannot be written: {error.strerror}")


def united(intervals: Iterable[Interval], gap: float = 0) -> list[Interval]:
    """The intervals in order, with those that overlap or lie within `gap` of each other made one."""
    result: list[Interval] = []
    for began, ended in sorted(intervals):
        if result and began <= result[-1][1] + gap:
            result[-1] = (result[-1][0], max(result[-1][1], ended))
        else:
            result.append((began, ended))
    return result


class Tracer:
    """Records `<prefix>/<phase>/duration_{avg,max}_s` and `<prefix>/total_duration_{avg,max}_s`.

        with Tracer("judge_perf/score") as tracer:
            parse()
            tracer.step("parse")

    `start` and `stop` do the same without a block. With `track_memory`, a process that uses a GPU also
    records its peak and the change in allocated memory; use that for one operation at a time.

    In the controller, each phase also goes on the report's timeline; or the whole, if there are no phases.
    """

    def __init__(self, prefix: str, track_memory: bool = False) -> None:
        self._prefix = prefix
        self._track_memory = track_memory
        self._marks: list[tuple[str, Any]] = []

    def start(self) -> Self:
        self._cuda = _cuda_in_use()
        self._on_gpu = self._cuda and env.GPU_TIMERS.value()
        if self._cuda and self._track_memory:
            self._cuda.reset_peak_memory_stats()
            self._memory_before = self._cuda.memory_allocated()
        self._marks = [("", self._now())]
        return self

    def step(self, phase: str) -> None:
        """End a phase, which began at the last `step` or at the start."""
        self._require_start()
        self._marks.append((phase, self._now()))
        self._record_span(f"{self._prefix}/{phase}", self._marks[-2][1], self._marks[-1][1])

    def stop(self) -> None:
        self._require_start()
        marks, self._marks, end = self._marks, [], self._now()
        if env.DISABLE_TIMERS.is_on:
            return
        if self._on_gpu:
            end.synchronize()
        for (_, began), (phase, ended) in pairwise(marks):
            self._record(f"{phase}/duration", began, ended)
        self._record("total_duration", marks[0][1], end)
        if len(marks) == 1:
            self._record_span(self._prefix, marks[0][1], end)
        if self._cuda and self._track_memory:
            change = self._cuda.memory_allocated() - self._memory_before
            record_metric(f"{self._prefix}/memory_delta_end_start_avg_gb", change / 1e9)
            record_metric(f"{self._prefix}/memory_peak_max_gb", self._cuda.max_memory_allocated() / 1e9, Reduce.MAX)

    __enter__ = start

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self.stop()

    def _require_start(self) -> None:
        if not self._marks:
            raise RuntimeError(f"the tracer {self._prefix} has not been started")

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def _record_span(self, name: str, began: Any, ended: Any) -> None:
        if not (self._on_gpu or env.DISABLE_TIMERS.is_on or env.DISABLE_METRICS.is_on):
            record_span(name, began, ended)

    def _record(self, name: str, began: Any, ended: Any) -> None:
        seconds = began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began
        record_metric(f"{self._prefix}/{name}_avg_s", seconds)
        record_metric(f"{self._prefix}/{name}_max_s", seconds, Reduce.MAX)


def _cuda_in_use() -> Any:
    """`torch.cuda` if this process has started it. Never imports torch."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
