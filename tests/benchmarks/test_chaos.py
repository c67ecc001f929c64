"""A short form of the chaos benchmark, and that its draws and its checks do what they say."""

import pkgutil
import random

import pytest

from benchmarks import chaos, chaos_traps
from benchmarks.chaos_faults import KINDS, Fault, draw
from tests.run.command import tiny_config


@pytest.mark.actors
def test_a_run_outlasts_faults_in_syncs_saves_and_restarts(model_folder, tmp_path):
    bursts = [
        [Fault("replay_buffer", "SIGKILL", "start")],
        [Fault("storage_volume", "SIGKILL", "read")],
        [Fault("policy", "exception", "sync", 0.0002)],
        [Fault("trainer", "exception", "save", 0.001)],
        [Fault("reward_actor", "SIGKILL", "random"), Fault("reward_actor", "SIGKILL", "birth")],
    ]
    config, steps = tiny_config(tmp_path, model_folder()), 20
    outcomes = chaos.disturb(config, tmp_path / "rdma", chaos.SCENARIOS["rdma"], bursts, steps, "loss.beta=0")
    assert [outcome.fault for outcome in outcomes] == [fault for burst in bursts for fault in burst]
    console = (tmp_path / "rdma/console.txt").read_text()
    assert "the weights are moved again, after OSError" in console and "was not saved" in console
    assert "policy failed" not in console and "trainer failed" not in console


def test_a_seed_fixes_the_faults_and_they_cover_every_role_kind_and_moment():
    bursts = draw(chaos.ROLES, 200, random.Random(0))
    assert bursts == draw(chaos.ROLES, 200, random.Random(0)) != draw(chaos.ROLES, 200, random.Random(1))
    faults = [fault for burst in bursts for fault in burst]
    assert {(fault.role, fault.kind) for fault in faults} == {(role, kind) for role in chaos.ROLES for kind in KINDS}
    assert {fault.moment for fault in faults} >= {"random", "work", "sync", "save", "recovery", "start", "birth"}


def test_every_trap_is_in_a_function_that_exists():
    assert all(callable(pkgutil.resolve_name(place)) for places in chaos_traps.PLACES.values() for place in places)


def test_the_table_gives_the_median_and_the_most_of_the_times_that_are_known():
    fault = Fault("policy", "SIGKILL", "random")
    outcomes = [chaos.Outcome(fault, noticed, None) for noticed in (1.0, 9.0, None, 2.0)]
    assert list(chaos.table(outcomes))[2:] == ["| `policy` | SIGKILL | 4 | 2.0 / 9.0 | - |"]
