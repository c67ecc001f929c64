"""With a GPU and vLLM this run uses both."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.run.command import Command
from tests.run.test_recovery import PACED

pytestmark = pytest.mark.actors


def holders(run):
    """The run's processes that hold the base, by the inode of the socket on which they hand it on."""
    listeners = {f"socket:[{inode}]" for inode in re.findall(r"(\d+) @forge-base-", Path("/proc/net/unix").read_text())}
    found = {}
    for pid in run.pids():
        for fd in Path(f"/proc/{pid}/fd").glob("*"):
            with suppress(OSError):
                if (target := str(fd.readlink())) in listeners:
                    found.setdefault(target, set()).add(pid)
    return found


def tree(run, role):
    head = psutil.Process(run.pid(role))
    return {head.pid, *(child.pid for child in head.children(recursive=True))}


def test_one_base_outlives_either_role_and_not_the_run(config, tmp_path):
    with Command(config, tmp_path, *PACED, "trainer.lora.rank=4", "checkpoint.every=2", "steps=100000") as run:
        run.wait_for_step(2)
        (base,) = holders(run)
        for role in ("trainer", "policy"):
            run.outlive(signal.SIGKILL, role)
            ((held, pids),) = holders(run).items()
            assert held == base and [len(pids & tree(run, one)) for one in ("trainer", "policy")] == [1, 1]
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert [event["role"] for event in run.faults("failed")] == ["trainer", "policy"]
    assert max(row["rl_trainer/gen_kl_error"] for row in run.metrics()[1:]) < 0.05
    assert f" {base[8:-1]} @forge-base-" not in Path("/proc/net/unix").read_text()
