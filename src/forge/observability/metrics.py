"""Each process accumulates what it records; the controller drains and merges it once a step."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, SupportsFloat

from forge.config import env


class Reduce(Enum):
    """How the values of one key, from all processes, become the step's one number."""

    MEAN = "mean"
    SUM = "sum"
    MAX = "max"
    MIN = "min"
    STD = "std"


@dataclass
class Accumulator:
    """Enough of a set of values to merge it exactly with another."""

    reduce: Reduce
    count: float
    total: float
    low: float
    high: float
    squared_deviation: float = 0.0

    def include(self, count: float, total: float, low: float, high: float, squared_deviation: float) -> None:
        gap = total / count - self.total / self.count
        self.squared_deviation += squared_deviation + gap * gap * self.count * count / (self.count + count)
        self.count += count
        self.total += total
        self.low, self.high = min(self.low, low), max(self.high, high)

    def result(self) -> float:
        if math.isnan(self.total):
            return math.nan
        return {
            Reduce.MEAN: self.total / self.count,
            Reduce.SUM: self.total,
            Reduce.MAX: self.high,
            Reduce.MIN: self.low,
            Reduce.STD: math.sqrt(self.squared_deviation / self.count),
        }[self.reduce]


@dataclass
class Records:
    """Metrics and notices on their way to the controller."""

    metrics: dict[str, Accumulator] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        """Records travel with every group, and plain tuples pickle several times as fast as objects."""
        return _unpickled, ({key: tuple(vars(one).values()) for key, one in self.metrics.items()}, self.notices)

    def add(self, key: str, new: Accumulator) -> None:
        self.include(key, new.reduce, new.count, new.total, new.low, new.high, new.squared_deviation)

    def include(self, key: str, reduce: Reduce, *figures: float) -> None:
        """Add a value to a metric, given as an accumulator's fields."""
        if not (old := self.metrics.get(key)):
            self.metrics[key] = Accumulator(reduce, *figures)
        elif old.reduce is reduce:
            old.include(*figures)
        else:
            raise ValueError(f"the metric {key} is recorded both as {old.reduce} and as {reduce}")

    def merge(self, other: "Records", prefix: str = "") -> None:
        for key, accumulator in other.metrics.items():
            self.add(prefix + key, accumulator)
        self.notices += [text for text in other.notices if text not in self.notices]

    def results(self) -> dict[str, float]:
        return {key: self.metrics[key].result() for key in sorted(self.metrics)}


def _unpickled(metrics: dict[str, tuple[Any, ...]], notices: list[str]) -> Records:
    return Records({key: Accumulator(*fields) for key, fields in metrics.items()}, notices)


# The step whose row gets what is recorded (0: the next row) or records that take it, and a prefix for its keys.
_scope: ContextVar[tuple[int | Records, str]] = ContextVar("forge_metric_scope", default=(0, ""))
_step: ContextVar[int] = ContextVar("forge_metric_step", default=0)
_by_step: defaultdict[int, Records] = defaultdict(Records)
_lock = threading.Lock()


def record_metric(key: str, value: SupportsFloat, reduce: Reduce = Reduce.MEAN, count: float = 1) -> None:
    """Record a value in any process of a run. With `count`, it is the mean of that many values."""
    if count and not env.DISABLE_METRICS.is_on:
        number, (place, prefix) = float(value), _scope.get()
        with _lock:
            _records_of(place).include(prefix + key, reduce, count, number * count, number, number, 0.0)


def _records_of(place: int | Records) -> Records:
    return place if isinstance(place, Records) else _by_step[place]


def notice(text: str) -> None:
    """Tell the user something from any process. The console shows each text once."""
    logging.getLogger("forge").warning("%s", text)
    with _lock:
        _by_step[0].merge(Records(notices=[text]))


def absorb(records: Records) -> None:
    """Take in what a helper process recorded, as if it had been recorded here."""
    place, prefix = _scope.get()
    with _lock:
        if records.metrics:
            _records_of(place).merge(Records(records.metrics), prefix)
        if records.notices:
            _by_step[0].merge(Records(notices=records.notices))


@contextmanager
def metric_scope(step: int | Records, prefix: str = "") -> Iterator[None]:
    """File what this task records under a step, since rollouts run ahead of theirs; or in the given records."""
    token, step_token = _scope.set((step, prefix)), _step.set(step if isinstance(step, int) else _step.get())
    try:
        yield
    finally:
        _scope.reset(token)
        _step.reset(step_token)


def current_step() -> int:
    """The step of this task's innermost scope that has one, or else 0."""
    return _step.get()


def drain(step: float = math.inf) -> Records:
    """Remove and return what this process has recorded for steps up to `step`."""
    records = Records()
    with _lock:
        for due in sorted(known for known in _by_step if known <= step):
            records.merge(_by_step.pop(due))
    return records
