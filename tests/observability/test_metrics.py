import statistics
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forge import Reduce, Tracer, record_metric
from forge.observability import metrics, tracer
from tests.observability.runs import set_flag

EXACT = {
    Reduce.MEAN: statistics.fmean,
    Reduce.SUM: sum,
    Reduce.MAX: max,
    Reduce.MIN: min,
    Reduce.STD: statistics.pstdev,
}


@given(
    st.lists(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=6), min_size=1, max_size=4), st.sampled_from(Reduce)
)
def test_ranks_with_unequal_counts_reduce_as_one_list(by_rank, reduce):
    merged = metrics.Records()
    for values in by_rank:
        for value in values:
            record_metric("key", value + 1e6, reduce)
        merged.merge(metrics.drain())
    expected = EXACT[reduce]([value + 1e6 for values in by_rank for value in values])
    assert merged.results() == {"key": pytest.approx(expected, rel=1e-12, abs=1e-6)}


def test_a_mean_of_means_is_weighted_by_its_counts():
    record_metric("key", 1.0, count=3)
    record_metric("key", 5.0)
    record_metric("key", 99.0, count=0)
    assert metrics.drain().results() == {"key": 2.0}


def test_work_for_a_later_step_waits_for_that_steps_row():
    with metrics.metric_scope(3, "eval/"):
        record_metric("key", 3)
    record_metric("key", 1)
    assert metrics.drain(2).results() == {"key": 1}
    assert metrics.drain(3).results() == {"eval/key": 3}


def test_one_key_cannot_have_two_reductions():
    record_metric("key", 1, Reduce.SUM)
    with pytest.raises(ValueError, match="key is recorded both"):
        record_metric("key", 1, Reduce.MAX)


def test_a_tracer_times_each_phase_and_the_whole(monkeypatch):
    monkeypatch.setattr(tracer, "time", SimpleNamespace(perf_counter=iter([0, 1, 4, 10, 20, 23, 24, 26]).__next__))
    for _ in range(2):
        with Tracer("op") as timer:
            timer.step("a")
            timer.step("b")
    assert metrics.drain().results() == {
        "op/a/duration_avg_s": 2,
        "op/a/duration_max_s": 3,
        "op/b/duration_avg_s": 2,
        "op/b/duration_max_s": 3,
        "op/total_duration_avg_s": 8,
        "op/total_duration_max_s": 10,
    }


@pytest.mark.parametrize(("flag", "keys"), [("DISABLE_PERF_METRICS", {"key"}), ("FORGE_DISABLE_METRICS", set())])
def test_flags_turn_timers_or_all_metrics_off(monkeypatch, flag, keys):
    set_flag(monkeypatch, flag)
    with Tracer("op"):
        record_metric("key", 1)
    assert metrics.drain().results().keys() == keys


@pytest.mark.gpu
def test_a_tracer_sees_gpu_memory_and_can_time_with_events(monkeypatch):
    monkeypatch.setenv("METRIC_TIMER_USES_GPU", "1")
    torch.ones(1, device="cuda")
    with Tracer("op", track_memory=True):
        kept = torch.ones(10**8, dtype=torch.uint8, device="cuda")
        torch.ones(10**9, dtype=torch.uint8, device="cuda")
    results = metrics.drain().results()
    assert results["op/memory_delta_end_start_avg_gb"] == pytest.approx(kept.nbytes / 1e9, rel=0.05)
    assert results["op/memory_peak_max_gb"] > 1.1 and results["op/total_duration_avg_s"] > 0
