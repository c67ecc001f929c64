import json
import time

import pytest

from forge import Tracer
from forge.observability import metrics, tracer
from forge.observability.report.facts import RunFacts
from forge.observability.report.timeline import MAX_SPANS, read_timeline
from forge.observability.tracer import SpanLog, record_span
from tests.observability.runs import LAUNCHED, ROLLOUTS, TRAINING, set_flag, step_spans, write_lines


def logged(folder):
    return [span for line in (folder / "timeline.jsonl").read_text().splitlines() for span in json.loads(line)["spans"]]


def timeline(folder, *own):
    write_lines(folder / "timeline.jsonl", [{"launched": LAUNCHED, "spans": own}])
    return read_timeline(folder, RunFacts())


def test_a_phase_is_logged_when_it_ends_with_its_step_and_time_of_day(tmp_path):
    log, before = SpanLog(tmp_path), time.time()
    with metrics.metric_scope(7):
        Tracer("unfinished").start().step("phase")
    with Tracer("whole"):
        time.sleep(0.01)
    log.flush()
    phase, whole = logged(tmp_path)
    assert (phase[:2], whole[:2]) == (["unfinished/phase", 7], ["whole", 0]) and whole[3] - whole[2] >= 0.0099
    launched = json.loads((tmp_path / "timeline.jsonl").read_text())["launched"]
    assert before - 0.01 < launched + whole[2] < time.time()


def test_a_span_keeps_its_step_where_metrics_go_to_a_prompts_records(tmp_path):
    log = SpanLog(tmp_path)
    with metrics.metric_scope(7), metrics.metric_scope(metrics.Records()):
        record_span("inside", 0, 1)
    record_span("after", 0, 1)
    log.flush()
    assert [span[:2] for span in logged(tmp_path)] == [["inside", 7], ["after", 0]]


@pytest.mark.parametrize("flag", ["DISABLE_PERF_METRICS", "FORGE_DISABLE_METRICS"])
def test_no_span_is_kept_with_timers_off(tmp_path, monkeypatch, flag):
    set_flag(monkeypatch, flag)
    log = SpanLog(tmp_path)
    Tracer("op").start().stop()
    log.flush()
    assert not list(tmp_path.iterdir())


def test_many_calls_and_many_steps_take_bounded_room(tmp_path, monkeypatch):
    log = SpanLog(tmp_path)
    for start in (*range(5000), 9000):
        record_span("call", start, start + 0.5)
    log.flush()
    assert [end - start for _, _, start, end in logged(tmp_path)] == pytest.approx([4999.5, 0.5], abs=1e-3)

    monkeypatch.setattr(tracer, "MAX_SPAN_FILE_BYTES", 2000)
    for step in range(1, 201):
        with metrics.metric_scope(step):
            record_span("call", step, step + 1)
        log.flush()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 4002
    kept = read_timeline(tmp_path, RunFacts())
    steps = sorted(step for _, step, _, _ in kept["lanes"][0]["spans"])
    assert kept["cut"] and len(steps) > 20 and steps == list(range(steps[0], 201))


def test_a_resumed_run_adds_to_the_timeline_without_the_time_between(tmp_path):
    write_lines(tmp_path / "timeline.jsonl", [{"launched": 1000, "spans": step_spans(1, 60)}])
    with (tmp_path / "timeline.jsonl").open("a") as file:
        file.write('{"launched": 1000, "spa')
    log = SpanLog(tmp_path)
    record_span("later", 0, 2)
    log.flush()
    both = read_timeline(tmp_path, RunFacts())
    assert both["seconds"] == pytest.approx(5, abs=1e-3) and [launch["at"] for launch in both["launches"]] == [0, 3]


def test_a_file_that_cannot_be_written_is_a_warning(tmp_path):
    log = SpanLog(tmp_path / "gone")
    record_span("call", 0, 1)
    log.flush()
    assert "timeline.jsonl cannot be written" in metrics.drain().notices[0]


def test_work_that_overlaps_training_or_serves_a_later_step_is_not_blamed(tmp_path):
    shares = timeline(
        tmp_path,
        ["main_perf/evaluation", 0, -50, 0],
        *step_spans(1, 0, generation=1, rewards=4, training=2),
        [f"{ROLLOUTS}/policy_generation", 2, 0, 7],
        ["main_perf/evaluation", 1, 6, 9],
        [f"{TRAINING}/waiting_for_buffer", 2, 7, 9.5],
        [f"{TRAINING}/train_step", 2, 9.5, 10],
        ["checkpoint_perf/write", 0, 10, 99],
    )["shares"]
    assert shares == pytest.approx(
        {"rewards": 0.4, "training": 0.25, "evaluation": 0.2, "generation": 0.1, "other": 0.05}
    )


def test_a_long_timeline_shows_its_latest_part_and_says_so(tmp_path):
    lines = [{"launched": LAUNCHED, "spans": step_spans(step, 3 * step)} for step in range(1, 3001)]
    write_lines(tmp_path / "timeline.jsonl", lines)
    latest = read_timeline(tmp_path, RunFacts())
    steps = [step for lane in latest["lanes"] for _, step, _, _ in lane["spans"]]
    assert latest["cut"] and len(steps) == MAX_SPANS and max(steps) == 3000
