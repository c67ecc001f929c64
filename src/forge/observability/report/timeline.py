"""What each role did and when, from the controller's spans; and what kept the trainer from training."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from forge.observability.report.facts import RunFacts
from forge.observability.report.sampling import finite
from forge.observability.run_files import Row, read_tail
from forge.observability.tracer import MAX_SPAN_FILE_BYTES, SPAN_FILES

MAX_SPANS = 6000

Timers = dict[str, tuple[str, str] | None]
"""Each timer's lane and activity, or None for one that is not shown. Any other timer is a lane of its own."""

_TRAINING, _ROLLOUTS = "main_perf/continuous_training", "main_perf/continuous_rollouts"
_ROLLOUT, _FROZEN = f"{_ROLLOUTS}/policy_generation", f"{_ROLLOUTS}/reference_model_calculate_logprobs"
_GENERATE = "policy_perf/generate"
_KNOWN = {
    f"{_ROLLOUTS}/data_loading": ("dataset", "data"),
    _ROLLOUT: ("rollouts", "rollouts"),
    _GENERATE: ("policy", "generation"),
    "environment_perf/turn": ("environment", "environment"),
    f"{_ROLLOUTS}/reward_evaluation": ("reward", "rewards"),
    _FROZEN: ("reference", "reference"),
    f"{_TRAINING}/waiting_for_buffer": ("trainer", "waiting"),
    f"{_TRAINING}/data_loading": ("trainer", "loading"),
    f"{_TRAINING}/train_step": ("trainer", "training"),
    f"{_TRAINING}/push_weights": ("weights", "weights"),
    f"{_TRAINING}/update_weights": ("weights", "weights"),
    "main_perf/evaluation": ("evaluation", "evaluation"),
    "checkpoint_perf/copy": ("checkpoint", "checkpoint"),
    "checkpoint_perf/write": ("checkpoint", "writing"),
}
# A moment counts for the first of these that is going on.
_CAUSES = (
    "training",
    "checkpoint",
    "data",
    "rollouts",
    "generation",
    "rewards",
    "reference",
    "teacher",
    "evaluation",
    "weights",
    "loading",
)
_FOR_A_BATCH = ("data", "rollouts", "generation", "environment", "rewards", "reference", "teacher")


@dataclass(frozen=True)
class TimelineBar:
    lane: str
    activity: str
    step: int
    start: float
    end: float


def read_timeline(folder: Path, facts: RunFacts) -> Row:
    """Launches are put end to end, without the time between them."""
    launches, cut = _read(folder, timers := _timers(facts))
    first_step = min((one.step for own in launches.values() for one in own if one.lane == "trainer"), default=0)
    environment_share = facts.since(first_step).environment_share()
    shown: list[TimelineBar] = []
    seconds: defaultdict[str, float] = defaultdict(float)
    clocks, now = [], 0.0
    for launched, spans in sorted(launches.items()):
        first, last = min(span.start for span in spans), max(span.end for span in spans)
        clocks.append({"at": now, "wall": launched + first, "seconds": last - first})
        shown += [replace(span, start=span.start - first + now, end=span.end - first + now) for span in spans]
        for cause, time in _attribute(spans, environment_share):
            seconds[cause] += time
        now += last - first
    causes = sorted(filter(seconds.get, seconds), key=seconds.__getitem__, reverse=True)
    shares = {cause: seconds[cause] / sum(seconds.values()) for cause in causes}
    lanes = dict.fromkeys(
        [*(lane for lane, _ in filter(None, timers.values())), *sorted({span.lane for span in shown})]
    )
    by_lane: defaultdict[str, list[object]] = defaultdict(list)
    for span in shown:
        by_lane[span.lane].append((span.activity, span.step, round(span.start, 4), round(span.end, 4)))
    return {
        "lanes": [{"name": lane, "spans": by_lane[lane]} for lane in lanes if lane in by_lane],
        "seconds": now,
        "launches": clocks,
        "shares": shares,
        "first_step": first_step,
        "cut": cut,
    }


def _timers(facts: RunFacts) -> Timers:
    timers: Timers = {**_KNOWN, "main_perf/step": None}
    if not facts.is_multi_turn:  # A rollout is then one call of the policy.
        timers |= {_ROLLOUT: _KNOWN[_GENERATE], _GENERATE: None}
    if facts.setting("teacher"):
        timers[_FROZEN] = ("teacher", "teacher")
    elif not facts.has_reference:  # The loop times the phase even when there is nobody to call.
        timers[_FROZEN] = None
    return timers


def _read(folder: Path, timers: Timers) -> tuple[dict[float, list[TimelineBar]], bool]:
    """The latest spans by launch, and whether there were earlier ones."""
    old, new = (read_tail(folder / name, MAX_SPAN_FILE_BYTES)[0] for name in SPAN_FILES)
    launches: defaultdict[float, list[TimelineBar]] = defaultdict(list)
    count = 0
    for line in reversed(old + new):
        if count >= MAX_SPANS:
            return launches, True
        if (launched := finite(line.get("launched"))) is not None:
            for span in _spans(line, timers):
                launches[launched].append(span)
                count += 1
    return launches, bool(old)


def _spans(line: Row, timers: Timers) -> Iterator[TimelineBar]:
    with suppress(KeyError, TypeError, ValueError):
        for name, step, start, end in line["spans"]:
            if (place := timers.get(name, (str(name), "timer"))) and end > start:
                yield TimelineBar(*place, int(step), float(start), float(end))


def _attribute(spans: Sequence[TimelineBar], environment_share: float) -> Iterator[tuple[str, float]]:
    """Each stretch's cause and seconds, from the trainer's first wait to the end of its last step."""
    waits: defaultdict[int, list[TimelineBar]] = defaultdict(list)
    for span in spans:
        if span.lane == "trainer" and span.activity != "training":
            waits[span.step].append(span)
    if not waits or not (trained := [span.end for span in spans if span.activity == "training"]):
        return
    whole = TimelineBar("", "", 0, min(wait.start for own in waits.values() for wait in own), max(trained))

    edges = [(whole.start, 0, ""), (whole.end, 0, "")]
    for span in spans:
        # Work on a batch holds the trainer up only while it waits for that batch.
        activity = span.activity if span.step or span.activity != "generation" else "unassigned calls"
        for window in waits[span.step] if activity in _FOR_A_BATCH else [whole]:
            if (start := max(span.start, window.start)) < (end := min(span.end, window.end, whole.end)):
                edges += [(start, 1, activity), (end, -1, activity)]
    active = Counter[str]()
    for (time, change, activity), (until, _, _) in pairwise(sorted(edges)):
        active[activity] += change
        cause = next((cause for cause in _CAUSES if active[cause]), "other")
        # A call of the policy that was made outside a step's scope may be for any step.
        generating, acting = active["generation"] + active["unassigned calls"], active["environment"]
        if cause == "rollouts" and (generating or acting):
            # Among many episodes one is nearly always at each, so such a moment is split as an episode's time is.
            share = environment_share if generating and acting else bool(acting)
            yield "environment", (until - time) * share
            yield "generation", (until - time) * (1 - share)
        else:
            yield cause, until - time
