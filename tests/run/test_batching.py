import asyncio
from types import SimpleNamespace

import pytest

from forge.rl import Slot
from forge.run.batching import Batcher, LockstepBatcher
from tests import tiny
from tests.run.command import Command


@pytest.mark.parametrize(("replicas", "expected"), [(1, [[5], [0, 1, 2], [3, 4]]), (2, [[5], [4], [0, 1, 2], [3]])])
def test_a_free_replica_takes_the_earliest_groups_that_wait_and_each_caller_gets_its_own(replicas, expected):
    calls = []

    async def call(groups):
        calls.append([group.prompt.slot.index for group in groups])
        await asyncio.sleep(0.01)
        return [group.with_each("reward", [group.prompt.slot.index]) for group in groups]

    async def main():
        batcher = Batcher(call, 3, lambda: replicas)
        return await asyncio.gather(*(batcher(tiny.group(1, [1], seed)) for seed in reversed(range(6))))

    assert [group.episodes[0].reward for group in asyncio.run(main())] == [5, 4, 3, 2, 1, 0] and calls == expected


def test_a_round_in_lockstep_is_one_call_in_slot_order_once_every_active_slot_is_in_it():
    rounds = []

    async def generate(calls):
        rounds.append(calls)
        return calls

    async def roll_out(batcher, index, delay, turns):
        answers = []
        for turn in range(turns):
            await asyncio.sleep(delay)
            answers += await asyncio.gather(*(batcher.join(Slot(1, index), f"{index}{turn}{n}") for n in "ab"))
        batcher.leave(Slot(1, index))
        return answers

    async def main():
        policy = SimpleNamespace(
            generate_together=SimpleNamespace(route=generate), replica_set=SimpleNamespace(serving=[0])
        )
        batcher = LockstepBatcher(policy)
        batcher.active |= {Slot(1, index) for index in range(3)}
        given_up = asyncio.ensure_future(batcher.join(Slot(1, 0), "cancelled"))
        await asyncio.sleep(0)
        given_up.cancel()
        return await asyncio.gather(*(roll_out(batcher, *one) for one in [(2, 0.001, 2), (0, 0.02, 2), (1, 0.01, 1)]))

    assert asyncio.run(main()) == [["20a", "20b", "21a", "21b"], ["00a", "00b", "01a", "01b"], ["10a", "10b"]]
    assert rounds == [["00a", "00b", "10a", "10b", "20a", "20b"], ["01a", "01b", "21a", "21b"]]


def test_a_round_goes_ahead_without_rollouts_that_wait_for_it():
    async def generate(calls):
        return calls

    async def main():
        policy = SimpleNamespace(
            generate_together=SimpleNamespace(route=generate), replica_set=SimpleNamespace(serving=[0])
        )
        batcher, two_at_once = LockstepBatcher(policy, patience_s=0.01), asyncio.Semaphore(2)
        batcher.active |= {Slot(1, index) for index in range(3)}

        async def roll_out(index):
            async with two_at_once:
                return await batcher.join(Slot(1, index), index)

        return await asyncio.wait_for(asyncio.gather(*map(roll_out, range(3))), 60)

    assert asyncio.run(main()) == [0, 1, 2]


# The trainer and the reference note when they begin and end. Both are slow, so they would overlap.
NOTING = """
import sys, time
from pathlib import Path
from apps.grpo import main
from forge.run import roles

def noted(function):
    def call(work):
        with open(FOLDER / "turns", "a", buffering=1) as file:
            print("begin", file=file)
            time.sleep(0.2)
            result = function(work)
            print("end", file=file)
        return result
    return call

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        self._trainer.train_step = noted(self._trainer.train_step)

class Reference(roles.ReferenceActor):
    def setup(self):
        super().setup()
        self._reference.score = noted(self._reference.score)

FOLDER = Path(sys.argv[2].partition("=")[2])
roles.TrainerActor, roles.ReferenceActor = Trainer, Reference
main.launch(main.grpo)
"""


@pytest.mark.actors
def test_where_the_policy_pauses_the_reference_takes_turns_with_the_trainer(config, tmp_path):
    settings = ("policy.pause_for_training=true", "steps=3")
    Command(config, tmp_path, *settings, program=("-c", NOTING), env={"CUDA_VISIBLE_DEVICES": ""}).finish()
    turns = (tmp_path / "turns").read_text().split()
    assert len(turns) >= 12 and turns == ["begin", "end"] * (len(turns) // 2)
