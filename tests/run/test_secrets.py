"""The values of `provisioner.env` reach a run's processes, and no file or message."""

import getpass
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.run.command import Command

pytestmark = pytest.mark.actors

MARKER = "canary-93c1f"
GIVEN = ("provisioner.env.REFERRED=${oc.env:ORIGIN}", f"provisioner.env.LITERAL={MARKER}-literal")
REWARD = """
import os

def sees_both(response):
    assert os.environ["REFERRED"].endswith("-referred") and os.environ["LITERAL"].endswith("-literal")
    return len(response)
"""


@pytest.fixture
def place():
    """For all that a run writes, also in its temporary and home folders. pytest's own path is too long for sockets."""
    folder = Path(tempfile.mkdtemp())
    (folder / "reward.py").write_text(REWARD)
    yield folder
    shutil.rmtree(folder)
    monarch_log(folder).unlink(missing_ok=True)


def monarch_log(place):
    """Monarch 0.7 disregards TMPDIR."""
    return Path("/tmp", getpass.getuser(), f"monarch_log_{place.name}.log")


def start(config, place, *overrides, **options):
    env = {"TMPDIR": str(place), "HOME": str(place), "ORIGIN": f"{MARKER}-referred", "PROJECT": "mine"}
    env |= {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline", "MONARCH_LOG_SUFFIX": place.name}
    settings = ("loss.beta=0", f"rewards=[{place}/reward.py:sees_both]", *overrides)
    return Command(config, place / "run", *settings, env=env, **options)


def leaks(run, place):
    written = {path: path.read_bytes() for path in (*place.rglob("*"), monarch_log(place)) if path.is_file()}
    assert written[monarch_log(place)] and place / "run/report.html" in written
    written["the console"] = (run.out + run.err).encode()
    return [path for path, content in written.items() if MARKER.encode() in content]


def test_a_run_stores_no_value_and_its_stored_config_resumes_it(config, place):
    pytest.importorskip("wandb")
    with start(config, place, *GIVEN, "steps=9999", "metric_logging.wandb.project=${oc.env:PROJECT}") as run:
        run.wait_for_step(1)
        run.outlive(signal.SIGKILL, "reward_actor")
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert leaks(run, place) == []
    (record,) = place.glob("run/wandb/offline-run-*/*.wandb")
    assert b"${oc.env:ORIGIN}" in record.read_bytes() and b"mine" in record.read_bytes()

    stored, steps = place / "run/config.yaml", run.status()["step"] + 1
    refusal = start(stored, place).finish(2).err
    assert "must set provisioner.env.LITERAL" in refusal and "give each again" in refusal
    run = start(stored, place, GIVEN[1], f"steps={steps}").finish()
    assert f"going on from the checkpoint of step {steps - 1}" in run.out
    assert leaks(run, place) == []


# Monarch's error has the whole command when the program cannot be run.
WITHOUT_PYTHON = """
import time
from dataclasses import replace
from monarch.actor import HostMesh
from apps.grpo import main
from forge.cluster.hosts import Host

here, spawn_procs = Host.here(), HostMesh.spawn_procs
Host.here = lambda: replace(here, python="/no/python")
HostMesh.spawn_procs = lambda *args, **kwargs: (spawn_procs(*args, **kwargs), time.sleep({delay_s}))[0]
main.launch(main.grpo)
"""


@pytest.mark.parametrize("delay_s", [0, 0.5], ids=["at once", "on a busy host"])
def test_a_failed_spawn_shows_no_value(config, place, delay_s):
    program = ("-c", WITHOUT_PYTHON.format(delay_s=delay_s))
    run = start(config, place, *GIVEN, "recovery.max_restarts=0", program=program).finish(1)
    assert "/no/python" in run.err and "Traceback" not in run.err, run.err
    assert leaks(run, place) == []
