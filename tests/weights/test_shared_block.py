"""On a machine with a GPU the block is on it."""

import multiprocessing
import os
import signal
import time
import uuid
from contextlib import ExitStack

import pytest
import torch

from forge.weights.shared_block import shared_block

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BYTES = 3 << 20


def hold(name, value, pipe):
    """Report what the block holds each time that it is asked. With the value 0 it hangs half-way through filling."""

    def fill(memory):
        memory[1:] = value or 99
        pipe.send("filling")
        time.sleep(0 if value else 600)

    block = shared_block(name, BYTES, DEVICE, fill)
    while True:
        pipe.send(block.unique().tolist())
        pipe.recv()


@pytest.fixture
def start():
    context, name = multiprocessing.get_context("forkserver"), f"forge-test-{uuid.uuid4().hex}"
    context.set_forkserver_preload(["torch"])

    def start(value):
        ours, theirs = context.Pipe()
        (process := context.Process(target=hold, args=(name, value, theirs))).start()
        theirs.close()
        stack.callback(end, process)
        return process, stack.enter_context(ours)

    with ExitStack() as stack:
        yield start


def end(process):
    process.kill()
    process.join()


def test_a_block_is_filled_once_and_lives_as_long_as_any_process_that_uses_it(start):
    first, pipe = start(1)
    assert (pipe.recv(), pipe.recv()) == ("filling", [0, 1])
    second, pipe = start(2)
    assert pipe.recv() == [0, 1]
    end(first)
    pipe.send("again")
    assert pipe.recv() == [0, 1]

    third, pipe = start(3)
    assert pipe.recv() == [0, 1]
    os.kill(second.pid, signal.SIGSTOP)
    fourth, pipe = start(4)
    assert pipe.recv() == [0, 1]

    for process in (second, third, fourth):
        end(process)
    _, pipe = start(5)
    assert (pipe.recv(), pipe.recv()) == ("filling", [0, 5])


def test_a_block_that_is_half_filled_is_given_to_nobody(start):
    first, pipe = start(0)
    assert pipe.recv() == "filling"
    _, pipe = start(2)
    assert not pipe.poll(1)
    end(first)
    assert (pipe.recv(), pipe.recv()) == ("filling", [0, 2])
