"""A program's exit status is its own, whatever Monarch is doing as it exits."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.actors

# Monarch is imported before Forge, so its exit hook is the older one. It pickles the answer from Rust, for seconds.
BUSY_AT_EXIT = """
import asyncio, sys, threading, time
from monarch.actor import Actor, endpoint, this_proc
from forge import Provisioner

class Answer:
    def __reduce__(self):
        sys.pickling.set()
        for _ in range(3000):
            time.sleep(0.001)
        return int, ()

class Local(Actor):
    @endpoint
    {define} answer(self):
        return Answer()

async def main():
    async with Provisioner():
        pass

sys.pickling = threading.Event()
asyncio.run(main())
call = this_proc().spawn("local", Local).answer.call_one()
sys.pickling.wait()
sys.exit(7)
"""


@pytest.mark.parametrize("define", ["def", "async def"])
def test_a_thread_of_monarchs_that_is_slow_to_end_does_not_abort_the_program(define):
    script = BUSY_AT_EXIT.format(define=define)
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 7, ended.stderr


def test_monarchs_hook_at_exit_leaves_the_client_of_a_program_that_keeps_its_status_alone():
    script = """
import asyncio
from monarch.actor import shutdown_context
from forge.cluster.monarch_setup import keep_exit_status
from tests.controller.actors import Judge

async def main():
    judge = await Judge.options().as_actor()
    pid = await judge.pid.call_one()
    keep_exit_status()
    await shutdown_context()
    assert await judge.pid.call_one() == pid

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
