"""Hosts on one machine: each is a network namespace with a name, and a bridge joins them. They reach nothing else."""

import shutil
import subprocess
import sys
from functools import cache

from tests.processes import wait_until

_UNSHARE = ["unshare", "--net", "--uts", "--mount"]


@cache
def namespaces_work():
    return bool(shutil.which("ip")) and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


class Machine:
    def __init__(self, name, number):
        self.name, self.address = name, f"10.77.0.{number}"
        script = f"hostname {name} && ip link set lo up && echo ready && exec cat"
        # The namespaces live as long as this process, which ends with its input.
        self.holder = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount", "--wd=."]
        """Put it before a command to run that here."""

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.authority = folder / "authority.pem"
        self.login = Machine("login", 1)
        self.login.run(f"ip link add br0 type bridge; ip addr add {self.login.address}/24 dev br0; ip link set br0 up")
        self._machines, self._workers = [self.login], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self._workers:
            worker.terminate()
            worker.wait(30)
        for machine in self._machines:
            machine.holder.communicate()

    def machine(self, name):
        self._machines.append(machine := Machine(name, len(self._machines) + 1))
        self.login.run(f"ip link add name {name} type veth peer name eth0 netns {machine.holder.pid}")
        self.login.run(f"ip link set dev {name} master br0 up")
        machine.run(f"ip addr add {machine.address}/24 dev eth0; ip link set eth0 up")
        return machine

    def worker(self, machine, *arguments, **options):
        """Start `forge worker` there, and wait until it listens."""
        log = self.folder / f"worker{len(self._workers)}.log"
        command = [*machine.enter, sys.executable, "-m", "forge", "worker", f"--authority={self.authority}", *arguments]
        with log.open("w") as output:
            self._workers.append(worker := subprocess.Popen(command, stdout=output, stderr=output, **options))
        wait_until(lambda: "listening" in log.read_text() or worker.poll() is not None, 120)
        assert worker.poll() is None, log.read_text()
        return worker
