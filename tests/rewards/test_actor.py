import asyncio
import json

import pytest

from benchmarks import gold_answers
from forge.actors.reward import Answers, RewardActor
from forge.config.schema import Config, EnvironmentConfig
from forge.controller import shutdown
from forge.data.rows import Row
from forge.data.tokenizer import load_tokenizer
from forge.rl.types import Group, Prompt, Slot
from tests import tiny

KEY = "reward/evaluate_response"


@pytest.mark.actors
def test_the_actor_gives_each_reward_its_part_of_a_group(model_folder, tmp_path):
    tokenizer = load_tokenizer(model_folder())
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>"]})
    tokenizer.save_pretrained(tmp_path)
    rewards = ["math", {"fn": "thinking", "weight": 10}, "length_penalty", "environment"]
    rewards.append("tests.rewards.samples:trl_schedule")
    environment = EnvironmentConfig(fn="game.py:Game")
    config = Config(model=str(tmp_path), rewards=rewards, steps=8, max_res_tokens=10, environment=environment)
    episodes = (
        tiny.episode([0], [1], response="5?</think>7", environment_reward=100),
        tiny.episode([0], [1], response="7", environment_reward=200, environment_failed=True),
        tiny.episode([0], [1] * 9, response="8"),
    )

    async def main():
        service = await RewardActor.options().as_service(config, 1)

        async def score(text, target):
            prompt = Prompt(Slot(3, 0), Row("p", target, {}, "rows:1"), tuple(tokenizer.encode(text)))
            scores, records = await service.score.route(Answers.of(Group(prompt, episodes), config.steps))
            return [score.total for score in scores], records.results()

        try:
            return [await score("<think>", 7), await score("", 7), await score("<think>", "ask the teacher")]
        finally:
            await shutdown()

    (opened, results), (closed, _), (unreadable, failures) = asyncio.run(main())
    # The second episode loses what its environment gave. With <think> open, its 7 is no answer either.
    assert opened == [1 + 10 + 100 + 2 / 8, 0, -0.5] and closed == [1 + 100 + 2 / 8, 1, -0.5]
    assert results["mine/group_size"] == 3 and results[f"{KEY}/count_errors"] == 0
    assert unreadable == [10 + 100 + 2 / 8, 0, -0.5] and failures[f"{KEY}/count_errors"] == 3


@pytest.mark.actors
def test_gold_answers_score_1_and_near_misses_0_through_the_actor(tmp_path, capsys):
    answers = ["2 * 600 = <<2*600=1200>>1200\n#### 1,200", "-3", "0", "0.25", r"\frac{\pi}{2}", r"\text{(A)}", "(1,2]"]
    rows = [{"question": "q", "answer": answer} for answer in answers]
    # A solution that disagrees with its answer shows that the check can fail.
    rows.append({"question": "q", "answer": "-3", "solution": r"It is $\boxed{4}$."})
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert asyncio.run(gold_answers.check([str(path)], workers=1)) == 2
    output = capsys.readouterr().out
    assert output.count("rows.jsonl:8: solution as") == 2 and "8 rows, 7 distinct answers, of which 4" in output
