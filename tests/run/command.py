"""Runs the training command as a user does, and reads what it leaves."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.processes import alive, unused_shared_memory, wait_until

SAMPLE_REWARDS = Path(__file__).parents[1] / "rewards" / "samples.py"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_faults(folder):
    """Of a run that may be live, and half-way through a line."""
    path = folder / "faults.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def tiny_config(folder, model):
    """Five rows, one of them twice, so that a run passes several epochs."""
    prompts = ["w7 w8", "w9", "w10 w11 w12 w13", "w9", "w14 w15 w16"]
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    config = {
        "model": model,
        "dataset": {"path": "data.jsonl"},
        "eval": {"path": "data.jsonl", "every": 2},
        "rewards": [f"{SAMPLE_REWARDS}:even_words"],
        "steps": 5,
        "prompts_per_step": 3,
        "max_req_tokens": 256,
        "max_res_tokens": 8,
        "loss": {"beta": 0.05},
        "trainer": {"optimizer": {"lr": 3e-3}},
    }
    (folder / "tiny.yaml").write_text(json.dumps(config))
    return folder / "tiny.yaml"


class Command:
    def __init__(self, config, folder, *overrides, program=("-m", "apps.grpo.main"), python=sys.executable, **options):
        """The option `enter` is a command to put before it, and the others are `Popen`'s."""
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._shared_memory = set(os.listdir("/dev/shm"))
        # Without SPT_NOENV, vLLM's processes would write their titles over the mark.
        environment = os.environ | {"FORGE_TEST_MARK": self._mark, "SPT_NOENV": "1"} | options.pop("env", {})
        self.process = subprocess.Popen(
            [*options.pop("enter", ()), python, *program, f"--config={config}", f"output_dir={folder}", *overrides],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def finish(self, status=0, timeout_s=800):
        """Wait for the exit, and check its status and that nothing is left."""
        self.out, self.err = self.process.communicate(timeout=timeout_s)
        assert self.process.returncode == status, f"exit status {self.process.returncode}\n{self.out}{self.err}"
        if status < 0:  # A killed controller cannot wait for its processes to go.
            wait_until(lambda: not self.pids())
        assert not [psutil.Process(pid).cmdline() for pid in self.pids()]
        # This run's processes are gone, so what a live one maps belongs to a test that runs beside this one.
        new = set(os.listdir("/dev/shm")) - self._shared_memory
        try:
            wait_until(lambda: not unused_shared_memory(new))
        except AssertionError:
            raise AssertionError(f"left in /dev/shm: {unused_shared_memory(new)}") from None
        return self

    def wait_for_step(self, step):
        def reached():
            assert self.process.poll() is None, self.process.communicate()
            return (self.folder / "status.json").exists() and self.status()["step"] >= step

        wait_until(reached, 600)

    def pids(self):
        """Every live process that descends from the command, orphans too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FORGE_TEST_MARK") == self._mark and alive(process.pid):
                    found.append(process.pid)
        return found

    def pid(self, role, rank=0, replica=0):
        found = {(p["role"], p["rank"], p["replica"]): p["pid"] for p in self.status()["processes"]}
        return found[role, rank, replica]

    def faults(self, kind):
        return [event for event in read_faults(self.folder) if event["kind"] == kind]

    def outlive(self, number, role, rank=0, replica=0):
        """Send a signal to one process, and wait until its replica is back and has served two more steps."""
        restarts, step = len(self.faults("restarted")), self.status()["step"]
        os.kill(self.pid(role, rank, replica), number)
        wait_until(lambda: len(self.faults("restarted")) > restarts or self.process.poll() is not None, 300)
        self.wait_for_step(step + 2)

    def status(self):
        return json.loads((self.folder / "status.json").read_text())

    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    def episodes(self, kind="rollouts"):
        return [episode for path in sorted(self.folder.glob(f"{kind}/*.jsonl")) for episode in read_lines(path)]
