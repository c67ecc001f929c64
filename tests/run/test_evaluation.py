import asyncio

import pytest

from forge.actors.reward import RewardActor
from forge.config.schema import Config
from forge.controller import shutdown
from forge.data.rows import Row
from forge.observability import metrics
from forge.rl.types import Group, Prompt, Slot
from forge.run.evaluation import HeldOutAnswers
from tests import tiny


@pytest.mark.actors
def test_a_failed_reward_outranks_no_held_out_answer_and_is_named_beside_the_mean():
    rewards = [{"fn": "tests.rewards.samples:as_number", "weight": 2}]
    prompts = [Prompt(Slot(0, index), Row("p", "t", {}, ""), (1,), held_out=True) for index in range(3)]

    episodes = (tiny.episode([1], [1], response=text) for text in ("-1", "no number", "-4"))
    groups = [Group(prompt, (episode,)) for prompt, episode in zip(prompts, episodes, strict=True)]

    async def main():
        service = await RewardActor.options(num_replicas=2).as_service(Config(rewards=rewards), 1)
        try:
            return await HeldOutAnswers.of(groups, service, 1)
        finally:
            await shutdown()

    answers, results = asyncio.run(main()), metrics.drain().results()
    assert [group.episodes[0].reward for group in answers.groups] == [-2, -8, -8]
    assert results["eval/avg_reward"] == results["eval/reward/evaluate_response/avg_total_reward"] == -6
    assert results["eval/reward/evaluate_response/count_errors"] == 1
    assert answers.describe() == "held-out reward -6.000 with 1 failed (3 prompts)"
