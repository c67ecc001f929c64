"""A pause of the whole run, as when a machine sleeps, costs nothing but its time."""

import signal
import time
from types import SimpleNamespace

import pytest

from forge.run.supervisor import Stalled, Watchdog
from tests.processes import pause
from tests.run.command import SAMPLE_REWARDS, Command, read_faults

# Longer than the time limit of a reward, and than any of Monarch's own.
PAUSE_S = 125


@pytest.mark.actors
def test_a_paused_run_goes_on_with_the_same_processes_and_loses_no_reward(config, tmp_path):
    settings = ("steps=100000", f"rewards=[{SAMPLE_REWARDS}:unhurried]", "actors.trainer.procs=2")
    with Command(config, tmp_path, *settings, env={"CUDA_VISIBLE_DEVICES": ""}) as run:
        run.wait_for_step(3)
        before = run.status()["processes"]
        pause(run.pids(), PAUSE_S)
        run.wait_for_step(run.status()["step"] + 20)
        assert run.status()["processes"] == before
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert read_faults(tmp_path) == []
    assert {row["reward/evaluate_response/count_timeouts"] for row in run.metrics()[1:]} == {0}


def test_the_watchdog_counts_the_time_in_which_the_run_ran_since_its_last_step(monkeypatch):
    now, warnings, logger = [0.0], [], SimpleNamespace(progressed=0.0, step=4)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    watchdog = Watchdog(SimpleNamespace(stall_timeout_s=100), logger, lambda: "a call", warnings.append)

    def go_on(*gaps):
        for gap in gaps:
            now[0] += gap
            watchdog.check()

    go_on(*[0.5] * 40, 8 * 3600, 0.5)
    assert not warnings
    logger.progressed = now[0]
    go_on(*[0.5] * 200)
    assert warnings == ["no step has finished for 26 s since step 4; still waiting for a call"]
    with pytest.raises(Stalled, match="stall_timeout_s=100"):
        go_on(0.5, 0.5)
