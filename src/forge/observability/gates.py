"""Parses gates and judges them on a run's metrics. An expression is never executed, and what was not measured fails.

gate     = side ("<" | "<=" | ">" | ">=" | "==" | "!=") side
side     = ["-"] product {("+" | "-") product}
product  = factor {"*" factor}
factor   = number | name "[" step "]" | function "(" name [ "[" step "]" | "[" [step] ":" [step] "]" ] ")"
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NoReturn

from forge.errors import InputError, suggest
from forge.observability.run_files import Row, number

FUNCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": lambda values: math.fsum(values) / len(values),
    "min": min,
    "max": max,
    "sum": math.fsum,
    "first": operator.itemgetter(0),
    "last": operator.itemgetter(-1),
}
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_NAME = r"""[^\W\d][\w/.@-]*|"[^"]+"|'[^']+'"""
_STEP = r"(?:-(?!0))?[0-9]{1,12}"


@dataclass(frozen=True)
class Measure:
    """One number from a metric's values. Both ends count; each is a step, or if negative a place from the end."""

    metric: str
    function: str
    start: int | None = None
    end: int | None = None


Product = tuple[float | Measure, ...]


@dataclass(frozen=True)
class Gate:
    text: str
    left: tuple[Product, ...]
    """The left side, whose products are summed."""
    comparison: str
    right: tuple[Product, ...]

    def measures(self) -> list[Measure]:
        return [factor for product in self.left + self.right for factor in product if isinstance(factor, Measure)]


def parse_gate(text: str) -> Gate:
    return _Parser(text).gate()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._rest = text.strip()

    def gate(self) -> Gate:
        left = self._side()
        comparison = self._expect("|".join(COMPARISONS), f"one of {' '.join(COMPARISONS)}")
        gate = Gate(self._text, left, comparison, self._side())
        self._expect(r"\Z", "the end")
        if not gate.measures():
            self._refuse("it names no metric")
        return gate

    def _side(self) -> tuple[Product, ...]:
        products: list[Product] = []
        while (sign := self._take("[-+]")) or not products:
            factors = [-1.0 if sign == "-" else 1.0, self._factor()]
            while self._take(r"\*"):
                factors.append(self._factor())
            products.append(tuple(factors))
        return tuple(products)

    def _factor(self) -> float | Measure:
        if digits := self._take(_NUMBER):
            if not math.isfinite(float(digits)):
                self._refuse(f"{digits} is not a finite number")
            return float(digits)
        name = self._name("a number or a metric")
        if not self._take(r"\("):
            start, end = self._steps()
            if start is None or start != end:
                self._refuse(f"{name} needs one step, as in {name}[-1], or a function, as in mean({name})")
            return Measure(name, "last", start, end)
        if name not in FUNCTIONS:
            self._refuse(f"{name} is not a function; {suggest(name, FUNCTIONS)}")
        measure = Measure(self._name("a metric"), name, *self._steps())
        self._expect(r"\)", ")")
        return measure

    def _name(self, expected: str) -> str:
        name = self._expect(_NAME, expected)
        return name[1:-1] if name[0] in "'\"" else name

    def _steps(self) -> tuple[int | None, int | None]:
        if not self._take(r"\["):
            return None, None
        first = self._take(_STEP)
        last = self._take(_STEP) if self._take(":") else first or self._expect(_STEP, "a step")
        self._expect(r"\]", "]")
        start, end = (None if text is None else int(text) for text in (first, last))
        if start is not None and end is not None and (start < 0) == (end < 0) and start > end:
            self._refuse(f"the range {start}:{end} runs backwards")
        return start, end

    def _take(self, pattern: str) -> str | None:
        if not (found := re.match(pattern, self._rest)):
            return None
        self._rest = self._rest[found.end() :].lstrip()
        return found[0]

    def _expect(self, pattern: str, expected: str) -> str:
        if (text := self._take(pattern)) is None:
            self._refuse(f"expected {expected} at {repr(self._rest) if self._rest else 'the end'}")
        return text

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"the gate {self._text!r} is malformed: {reason}")


@dataclass(frozen=True)
class GateResult:
    gate: Gate
    passed: bool
    found: str
    """The two sides and the steps behind them, or why there are none."""


class _Unmeasured(Exception):
    pass


def judge(gates: Sequence[Gate], rows: Iterable[Row]) -> list[GateResult]:
    history = _History(rows, {measure.metric for gate in gates for measure in gate.measures()})
    return [history.judge(gate) for gate in gates]


class _History:
    def __init__(self, rows: Iterable[Row], wanted: set[str]) -> None:
        self._steps: set[int] = set()
        self._names: set[str] = set()
        self._values: dict[str, dict[int, float]] = {name: {} for name in wanted}
        for row in rows:
            self._steps.add(row["step"])
            self._names.update(row)
            for name in wanted & row.keys():
                self._values[name][row["step"]] = number(row[name])

    def judge(self, gate: Gate) -> GateResult:
        try:
            steps = {measure: self._select(measure) for measure in gate.measures()}
            left, right = (self._sum(side, steps) for side in (gate.left, gate.right))
        except _Unmeasured as reason:
            return GateResult(gate, False, str(reason))
        # Two sides that differ must not look the same.
        digits = next(n for n in range(4, 18) if left == right or f"{left:.{n}g}" != f"{right:.{n}g}")
        relation = "<" if left < right else ">" if left > right else "="
        where = ", ".join(dict.fromkeys(map(_describe, steps.values())))
        found = f"{left:.{digits}g} {relation} {right:.{digits}g} ({where})"
        return GateResult(gate, COMPARISONS[gate.comparison](left, right), found)

    def _sum(self, side: Sequence[Product], steps: dict[Measure, list[int]]) -> float:
        def value(factor: float | Measure) -> float:
            if not isinstance(factor, Measure):
                return factor
            return FUNCTIONS[factor.function]([self._values[factor.metric][step] for step in steps[factor]])

        try:
            total = sum(math.prod(map(value, product)) for product in side)
        except OverflowError:
            total = math.inf
        if not math.isfinite(total):
            raise _Unmeasured("the result is not finite")
        return total

    def _select(self, measure: Measure) -> list[int]:
        """The steps whose values the measure uses."""
        name, values = measure.metric, self._values[measure.metric]
        if not (known := sorted(values)):
            raise _Unmeasured(self._unknown(name))

        def step_of(index: int) -> int:
            if index < -len(known):
                raise _Unmeasured(f"{name} has {len(known)} values, not {-index}")
            if index > max(self._steps):
                raise _Unmeasured(f"the run has no step {index}; its last is {max(self._steps)}")
            return known[index] if index < 0 else index

        start = min(self._steps) if measure.start is None else step_of(measure.start)
        end = max(self._steps) if measure.end is None else step_of(measure.end)
        for step in range(max(start, 1), end + 1):
            if step not in self._steps:
                raise _Unmeasured(f"the row of step {step} is missing or damaged")
        if not (chosen := [step for step in known if start <= step <= end]):
            nearest = min(known, key=lambda step: abs(step - start))
            raise _Unmeasured(f"{name} has no value at {_describe([start, end])}; the nearest is at step {nearest}")
        chosen = {"first": chosen[:1], "last": chosen[-1:]}.get(measure.function, chosen)
        for step in chosen:
            if math.isnan(values[step]):
                raise _Unmeasured(f"{name} is not finite at step {step}")
        return chosen

    def _unknown(self, name: str) -> str:
        if not (names := sorted(self._names - {"step"})):
            return "the run has recorded no metrics"
        nearest = [known for known in names if known.endswith(f"/{name}")] or get_close_matches(name, names, 1, 0)
        return f"there is no metric {name}; did you mean {min(nearest, key=len)}?"


def _describe(steps: Sequence[int]) -> str:
    return f"step {steps[0]}" if steps[0] == steps[-1] else f"steps {steps[0]} to {steps[-1]}"
