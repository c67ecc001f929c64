"""Rewards and tools that wait, hang, make processes of their own, or end the one that they are in."""

import asyncio
import ctypes
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from forge.environments import Step
from forge.rewards.pool import Outcome
from forge.workers.process import Answer, frame

CONNECTION = uuid.uuid4().int % 2**50
np.random.random()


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
    os.write(int(sys.argv[1]), frame(("answer", 0, Answer([Outcome(5.0)]))))
    return 1


def waits_for_a_file(response):
    Path(response + ".begun").touch()
    while not Path(response).exists():
        time.sleep(0.02)
    return 1


def _all_have_come(response):
    folder, count = response.split()
    return len(os.listdir(folder)) >= int(count)


def meets(response):
    """Returns once so many calls are under way. With no folder it only waits, on the main thread and its own loop."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if not response:
        return asyncio.run(asyncio.sleep(0.5, 1))
    Path(response.split()[0], f"{os.getpid()} {CONNECTION} {random.random()} {np.random.random()}").touch()
    while not _all_have_come(response):
        time.sleep(0.05)
    return 1


async def meets_async(response):
    Path(response.split()[0], f"{os.getpid()} {uuid.uuid4()}").touch()
    while not _all_have_come(response):
        await asyncio.sleep(0.1)
    return 1


def _spin(cpu_s):
    end = time.thread_time() + cpu_s
    while time.thread_time() < end:
        pass


_helper = cache(lambda: ProcessPoolExecutor(1))


def works(response):
    """Waits, and then computes. With one core where its pool counts on two, it queues as it would beside a trainer."""
    wait_s, cpu_s, where = response.split(maxsplit=2)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    time.sleep(float(wait_s))
    if where == "in a helper that lives on":
        _helper().submit(_spin, float(cpu_s)).result()
    elif where == "in a thread":
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_spin, float(cpu_s)).result()
    elif where == "in a program":
        program = f"import time\nwhile time.process_time() < {cpu_s}: pass"
        subprocess.run([sys.executable, "-S", "-c", program], check=True)
    else:
        _spin(float(cpu_s))
    return os.getpid()


async def hangs_async(response):
    await asyncio.sleep(0.1)
    while response == "spins":
        pass
    match response:
        case "waits":
            await asyncio.sleep(600)
        case "sleeps":
            time.sleep(600)
        case "holds the interpreter":
            ctypes.PyDLL(None).system(b"exec sleep 600")
        case "crashes":
            os.abort()
    await asyncio.sleep(0.3)
    return os.getpid()


def is_killed_once(response):
    if not Path(response).exists():
        Path(response).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return 1


def hangs_unless_empty(response):
    """Notes how many calls were hanging as it began."""
    if response:
        (mark := Path(response, f"{uuid.uuid4()}.hangs")).touch()
        mark.with_suffix(".saw").write_text(str(len(list(Path(response).glob("*.hangs")))))
        try:
            time.sleep(600)
        finally:
            mark.unlink()
    return 1
