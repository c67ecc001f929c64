"""Admission, with the real replay buffer."""

import asyncio
import os
import signal

import pytest

from forge import Provisioner
from forge.actors.replay_buffer import ReplayBufferActor
from forge.controller.restarts import Restarts
from forge.rl import Slot
from forge.run.batches import ReplayBuffer
from tests import tiny


def admitting(buffer):
    """The list that its slots go to, and the task that fills it."""
    admitted = []

    async def consume():
        async for slot in buffer.slots():
            admitted.append(slot)

    return admitted, asyncio.ensure_future(consume())


@pytest.mark.parametrize("age", [0, 1, 3])
def test_a_step_is_admitted_exactly_when_the_policy_is_fresh_enough(age):
    async def main():
        buffer = ReplayBuffer({}, tiny.config("steps=6", "prompts_per_step=2", f"max_policy_age={age}"))
        admitted, _ = admitting(buffer)
        await asyncio.sleep(0.01)
        assert not admitted
        for version in range(6):
            buffer.advance(version)
            await asyncio.sleep(0.01)
            assert admitted == [Slot(step, n) for step in range(1, min(6, version + 1 + age) + 1) for n in range(2)]

    asyncio.run(main())


@pytest.mark.actors
def test_a_step_of_which_a_dead_buffer_held_groups_is_admitted_again_whole_once_the_rest_have_come():
    config, roles = tiny.config("steps=2", "prompts_per_step=2", "max_policy_age=1"), {}
    slots = [Slot(step, index) for step in (1, 2) for index in range(2)]
    groups = [tiny.group(3, [2, 4], seed, slot) for seed, slot in enumerate(slots)]

    async def main():
        async with Provisioner() as provisioner, asyncio.timeout(120):
            buffer = ReplayBuffer(roles, config)
            options = ReplayBufferActor.options(restarts=Restarts(), prepare=buffer.note_restart)
            roles["replay_buffer"] = await options.as_actor(config)
            admitted, consumer = admitting(buffer)
            buffer.advance(0)
            taking = asyncio.ensure_future(buffer.take(1))
            await buffer.add(groups[0])
            with pytest.raises(ValueError, match="filled twice"):
                await buffer.add(groups[0])
            assert await buffer.after(0) == groups[:1]

            os.kill(provisioner.processes[0].pid, signal.SIGKILL)
            await buffer.add(groups[2])
            assert admitted == slots and await buffer.after(0) == groups[2:3]
            await buffer.add(groups[1])
            while len(admitted) < 6:
                await asyncio.sleep(0.01)
            assert admitted[4:] == slots[:2] and await buffer.after(0) == groups[2:3] and not taking.done()
            for group in (groups[1], groups[0], groups[3]):
                await buffer.add(group)
            assert [*(await taking).groups, *(await buffer.take(2)).groups] == groups
            await consumer
            assert len(admitted) == 6

    asyncio.run(main())
