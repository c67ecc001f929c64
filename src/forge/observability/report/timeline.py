"""What each role did and when, from the controller's spans; and what kept the trainer from training."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from forge.observability.report.sampling import finite
from forge.observability.run_files import Row, read_tail
from forge.observability.tracer import MAX_SPAN_FILE_BYTES, SPAN_FILES

MAX_SPANS = 6000

_TRAINING, _ROLLOUTS = "main_perf/continuous_training", "main_perf/continuous_rollouts"
# Each timer's lane and activity. Any other timer is a lane of its own.
_KNOWN = {
    f"{_ROLLOUTS}/data_loading": ("dataset", "data"),
    f"{_ROLLOUTS}/policy_generation": ("policy", "generation"),
    f"{_ROLLOUTS}/reward_evaluation": ("reward", "rewards"),
    f"{_ROLLOUTS}/reference_model_calculate_logprobs": ("reference", "reference"),
    f"{_TRAINING}/waiting_for_buffer": ("trainer", "waiting"),
    f"{_TRAINING}/data_loading": ("trainer", "waiting"),
    f"{_TRAINING}/train_step": ("trainer", "training"),
    f"{_TRAINING}/push_weights": ("weights", "weights"),
    f"{_TRAINING}/update_weights": ("weights", "weights"),
    "main_perf/evaluation": ("evaluation", "evaluation"),
    "checkpoint_perf/copy": ("checkpoint", "checkpoint"),
    "checkpoint_perf/write": ("checkpoint", "writing"),
}
# These only repeat what the lanes show.
_OVERLAPPING = ("main_perf/step", "policy_perf/generate")
# A moment counts for the first of these that is going on.
_CAUSES = ("training", "checkpoint", "data", "generation", "rewards", "reference", "evaluation", "weights")
_FOR_A_BATCH = ("data", "generation", "rewards", "reference")
_ADVICE = {
    "training": ("Training", "raise actors.trainer.procs"),
    "checkpoint": ("Copying checkpoints", "raise checkpoint.every"),
    "data": ("Waiting for prompts", "put the data on a faster disk"),
    "generation": ("Waiting for generation", "raise services.policy.num_replicas or lower max_res_tokens"),
    "rewards": ("Waiting for rewards", "raise services.reward_actor.num_replicas or speed up the reward"),
    "reference": ("Waiting for the reference", "raise services.ref_model.num_replicas or set loss.beta=0"),
    "evaluation": ("Evaluation", "raise eval.every or lower eval.max_prompts"),
    "weights": ("Moving weights", "try another weight_sync.transport, or weight_sync.delta on a slow link"),
    "other": ("Time outside every timer", "look for restarts under Faults, or raise prompts_per_step"),
}


@dataclass(frozen=True)
class TimelineBar:
    lane: str
    activity: str
    step: int
    start: float
    end: float


def read_timeline(folder: Path, config: Row) -> Row:
    """Launches are put end to end, without the time between them."""
    launches, cut = _read(folder)
    shown: list[TimelineBar] = []
    seconds: defaultdict[str, float] = defaultdict(float)
    clocks, now = [], 0.0
    for launched, spans in sorted(launches.items()):
        first, last = min(span.start for span in spans), max(span.end for span in spans)
        clocks.append({"at": now, "wall": launched + first, "seconds": last - first})
        shown += [replace(span, start=span.start - first + now, end=span.end - first + now) for span in spans]
        for cause, time in _attribute(spans):
            seconds[cause] += time
        now += last - first
    causes = sorted(filter(seconds.get, seconds), key=seconds.__getitem__, reverse=True)
    shares = {cause: seconds[cause] / sum(seconds.values()) for cause in causes}
    lanes = dict.fromkeys([*(lane for lane, _ in _KNOWN.values()), *sorted({span.lane for span in shown})])
    by_lane: defaultdict[str, list[object]] = defaultdict(list)
    for span in shown:
        by_lane[span.lane].append((span.activity, span.step, round(span.start, 4), round(span.end, 4)))
    if isinstance(loss := config.get("loss"), dict) and not loss.get("beta"):
        by_lane.pop("reference", None)  # The loop times the phase even when there is nobody to call.
    return {
        "lanes": [{"name": lane, "spans": by_lane[lane]} for lane in lanes if lane in by_lane],
        "seconds": now,
        "launches": clocks,
        "shares": shares,
        "bottleneck": _bottleneck(shares, on_policy=config.get("max_policy_age") == 0),
        "cut": cut,
    }


def _read(folder: Path) -> tuple[dict[float, list[TimelineBar]], bool]:
    """The latest spans by launch, and whether there were earlier ones."""
    old, new = (read_tail(folder / name, MAX_SPAN_FILE_BYTES)[0] for name in SPAN_FILES)
    launches: defaultdict[float, list[TimelineBar]] = defaultdict(list)
    count = 0
    for line in reversed(old + new):
        if count >= MAX_SPANS:
            return launches, True
        if (launched := finite(line.get("launched"))) is not None:
            for span in _spans(line):
                launches[launched].append(span)
                count += 1
    return launches, bool(old)


def _spans(line: Row) -> Iterator[TimelineBar]:
    with suppress(KeyError, TypeError, ValueError):
        for name, step, start, end in line["spans"]:
            if name not in _OVERLAPPING and end > start:
                yield TimelineBar(*_KNOWN.get(name, (str(name), "timer")), int(step), float(start), float(end))


def _attribute(spans: Sequence[TimelineBar]) -> Iterator[tuple[str, float]]:
    """Each stretch's cause and seconds, from the trainer's first wait to the end of its last step."""
    waits: defaultdict[int, list[TimelineBar]] = defaultdict(list)
    for span in spans:
        if span.activity == "waiting":
            waits[span.step].append(span)
    if not waits or not (trained := [span.end for span in spans if span.activity == "training"]):
        return
    whole = TimelineBar("", "", 0, min(wait.start for own in waits.values() for wait in own), max(trained))

    edges = [(whole.start, 0, ""), (whole.end, 0, "")]
    for span in spans:
        # Work on a batch holds the trainer up only while it waits for that batch.
        for window in waits[span.step] if span.activity in _FOR_A_BATCH else [whole]:
            if (start := max(span.start, window.start)) < (end := min(span.end, window.end, whole.end)):
                edges += [(start, 1, span.activity), (end, -1, span.activity)]
    active = Counter[str]()
    for (time, change, activity), (until, _, _) in pairwise(sorted(edges)):
        active[activity] += change
        yield next((cause for cause in _CAUSES if active[cause]), "other"), until - time


def _bottleneck(shares: dict[str, float], on_policy: bool) -> str | None:
    if not shares:
        return None
    cause = max(shares, key=shares.__getitem__)
    subject, advice = _ADVICE[cause]
    if on_policy and cause in (*_FOR_A_BATCH, "weights"):
        advice = f"set max_policy_age=1 to overlap it with training, or {advice}"
    return f"{subject} is the bottleneck, at {shares[cause]:.0%} of the time: {advice}."
