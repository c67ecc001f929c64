import asyncio

import pytest

from forge.run.batching import Batcher
from tests import tiny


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
