"""The dispatch benchmark, as a user runs it, and its arithmetic on times that are known."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import dispatch
from benchmarks import dispatch_report as report
from benchmarks.dispatch_timing import Timing
from forge.errors import InputError, RunError
from forge.moe.dispatcher import Layout, TorchDispatcher
from forge.training.world import World

SMALL = ["--tokens", "8", "--hidden", "128", "--experts", "4", "--top-k", "2"]
CPU = torch.device("cpu")
CALLS = ["counts", "rows", "dispatch", "combine", "both"]


def run(*command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.actors
def test_a_planted_delay_is_named_booked_as_waiting_and_traced_on_one_clock(tmp_path):
    delay_us, repeats, trace = 600e3, 3, tmp_path / "trace.json"
    output = run(
        *["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"],
        *["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "benchmarks.dispatch", *SMALL],
        *["--dispatchers", "deepep", "torch", "--routings=skewed", f"--repeats={repeats}", f"--trace={trace}"],
        *[f"--delay-ms={delay_us / 1e3:.0f}", "--delay-rank=1", "--clock-skew-s=1000"],
    )
    assert re.search("deepep is unavailable: .*GPU", output)
    rows = re.findall(r"^torch +(\w+) +(\S+) +(\S+) .* rank (\d+), (\d+) us late$", output, re.MULTILINE)
    assert [row[0] for row in rows] == CALLS, output
    for _, transfer, waiting, rank, late in rows:
        assert rank == "1"
        assert float(transfer) < delay_us / 2 < min(float(waiting), float(late))

    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert all(span["ts"] >= 0 and span["dur"] > 0 for span in spans)
    early, late = ([span for span in spans if span["pid"] == rank and span["cat"] == "transfer"] for rank in (0, 1))
    assert [span["name"] for span in late] == [f"torch {call}" for call in CALLS for _ in range(repeats)]
    waits = [sum(s["dur"] for s in spans if s["pid"] == rank and s["cat"] == "waiting") for rank in (0, 1)]
    assert waits[0] > len(late) * delay_us / 2 > waits[1]
    # The ranks' own clocks are 1,000 s apart, yet in the trace they finish each call together.
    for one, other in zip(early, late, strict=True):
        assert abs(one["ts"] + one["dur"] - other["ts"] - other["dur"]) < 10e6


@pytest.mark.actors
def test_one_rank_compares_every_available_dispatcher_with_a_copy():
    output = run("-m", "benchmarks.dispatch", *SMALL, "--repeats=1", "--routings=even", "--weighted")
    compared = re.findall(
        r"^(\S+) +dispatch .* of copy; combine .* of copy; both .* did not run$", output, re.MULTILINE
    )
    assert compared == ["torch", "fused", "fused+fp8", "fused+low_latency"], output
    assert re.findall(r"(\S+) is unavailable", output) == [
        name + mode for name in ("deepep", "hybridep") for mode in ("", "+low_latency")
    ]


def timing(starts, ends, clock_error_s=0.0):
    return Timing(torch.tensor(starts, dtype=torch.float64), torch.tensor(ends, dtype=torch.float64), clock_error_s)


def test_a_rank_that_is_usually_late_is_a_straggler_and_one_slow_call_changes_nothing():
    times = timing([[0, 10, 20], [0, 10, 70], [4, 14, 24]], [[5, 15, 99], [5, 15, 99], [5, 15, 99]])
    assert (times.transfer_s, times.waiting_s, times.straggler) == (1, 4, (2, 4))


def test_lateness_within_the_transfer_or_the_clocks_error_names_no_one():
    assert timing([[0], [1]], [[9], [9]]).straggler is None
    assert timing([[0], [1]], [[2], [2]], clock_error_s=0.6).straggler is None
    assert timing([[0], [1]], [[2], [2]]).straggler == (1, 1)


def test_a_rank_that_finishes_before_the_last_one_starts_waits_no_longer_than_its_call():
    assert timing([[0], [10]], [[1], [11]]).waiting_s == 1


def test_rates_count_the_bytes_of_each_way_against_the_copy_and_the_peer():
    layout = Layout(4, 3, 500, torch.bfloat16, CPU)
    case = dispatch.describe(World(0, 1, CPU), layout, dispatch.draw(layout, 10, "even"), "even")
    assert (case.moved_bytes, case.link_bytes) == (40_000, 0)
    times = {"fused": (10e-6, 20e-6, 32e-6), "hybridep": (40e-6, 40e-6, 80e-6)}
    results = [
        report.Result(case, name, call, timing([[0]], [[seconds]]), seconds)
        for name in times
        for call, seconds in zip(CALLS[2:], times[name], strict=True)
    ]
    assert report.row(results[2]).split() == ["fused", "both", "32.0", "0.0", "2.5", "-"]
    assert list(report.against_limits(results, 5e9))[2].endswith(
        "dispatch 10.0 us, 80.0% of copy; combine 20.0 us, 40.0% of copy; both 32.0 us, 2.50x the speed of hybridep"
    )


def test_only_skewed_routing_favours_the_first_experts():
    layout = Layout(16, 2, 1, torch.bfloat16, CPU)
    even, skewed = ((dispatch.draw(layout, 2000, name).experts < 8).float().mean() for name in ("even", "skewed"))
    assert 0.45 < even < 0.55 < 0.7 < skewed


def test_a_dispatcher_that_loses_a_token_is_not_timed():
    class Lossy(TorchDispatcher):
        def combine(self, *arguments):
            return super().combine(*arguments).index_fill(0, torch.tensor(0), 0)

    layout = Layout(4, 2, 16, torch.bfloat16, CPU)
    with pytest.raises(RunError, match="lossy returns the tokens of rank 0 with a relative error"):
        dispatch.verify(World(0, 1, CPU), layout, "lossy", Lossy(layout), dispatch.draw(layout, 128, "even"))


@pytest.mark.parametrize("flag", ["--experts=9", "--top-k=257", "--delay-rank=2"])
def test_options_that_do_not_fit_the_ranks_are_refused(flag):
    with pytest.raises(InputError, match=flag.replace("=", " ")):
        dispatch.check_options(dispatch.parse([flag]), ranks=2)
