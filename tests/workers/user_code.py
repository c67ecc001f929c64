"""Rewards and tools that make processes of their own, or end the one that they are in."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from forge.environments import Step
from forge.observability.metrics import Records
from forge.rewards.pool import Outcome
from forge.workers import frame


def forks(response: str, fork=os.fork) -> int:
    """A hundred times the response's number, and the exit status of a child that ends as the response says."""
    ending, number = response.split()
    if child := fork():
        return 100 * int(number) + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if ending == "exits":
        sys.exit(7)
    return {"returns": -1}[ending]


def forks_in_c(response):
    return forks(response, ctypes.PyDLL(None).fork)


async def forks_in_a_coroutine(response):
    return forks(response)


class Forking:
    def step(self, reply):
        return Step(reward=forks(reply))


def exits(response):
    """Before that it may leave a child behind, which lives until the file that the response names is gone."""
    status, child, file = response.split()
    if child == "forked" and not os.fork():
        while Path(file).exists():
            time.sleep(0.05)
        os._exit(0)
    if child == "started":
        subprocess.Popen(["sh", "-c", 'while [ -e "$0" ]; do sleep 0.1; done', file], close_fds=False)
    sys.exit(int(status))


def answers_by_itself(response):
    """As a second copy of the worker would, it repeats the reply to an earlier call."""
    os.write(int(sys.argv[1]), frame((1, ([Outcome(5.0)], Records(), 0.0))))
    return 1


def waits_for_a_file(response):
    Path(response + ".begun").touch()
    while not Path(response).exists():
        time.sleep(0.02)
    return 1
