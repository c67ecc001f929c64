"""Each source of a mixture has its own rewards."""

import asyncio
import json

import pytest

import forge
from forge.actors.reward import Answers, RewardActor
from forge.errors import RunError
from forge.rewards.functions import Problem, Response
from forge.run.trial import Local
from tests import tiny
from tests.rewards.classifiers import save_classifier
from tests.rewards.judge_server import serving, verdict
from tests.run.command import read_lines


async def score(rewards, *groups):
    """Each group is a source's name and a response. Those in one list are scored together."""
    sources = [{"name": name, "path": "unread", "rewards": own} for name, own in rewards.items()]
    await (actor := RewardActor(tiny.config(f"dataset.sources={json.dumps(sources)}"), 1)).setup()

    async def total(source, text):
        scores, _ = await Local(actor).score.route(Answers(Problem("p", "t", source=source), (), [Response(text)]))
        return scores[0].total

    try:
        return [await asyncio.gather(*(total(*one) for one in together)) for together in groups]
    finally:
        await actor.teardown()


def test_sources_share_a_judge_and_its_limit_at_their_own_weights():
    under_way, most = [], []

    async def answer(question):
        under_way.append(question)
        await asyncio.sleep(0.05)
        most.append(len(under_way))
        return verdict(under_way.pop(under_way.index(question)), 5)

    async def main():
        async with serving(answer) as (url, _):
            judge = {"fn": "judge", "options": {"url": url, "model": "m", "rubric": "r", "max_concurrency": 1}}
            rewards = {"a": [judge], "b": ["exact_match", judge | {"weight": 4}], "c": ["exact_match"]}
            return await score(rewards, [("a", "t"), ("b", "t"), ("c", "t"), ("b", "u")])

    assert asyncio.run(main()) == [[0.5, 3, 1, 2]] and most == [1, 1, 1]


def test_a_source_on_which_a_reward_works_does_not_hide_one_on_which_it_always_fails():
    rewards = dict.fromkeys("ab", ("tests.rewards.samples:as_number",))
    with pytest.raises(RunError, match="as_number fails on every response of the source b"):
        asyncio.run(score(rewards, [("b", "x")], [("a", "1")], [("b", "x")]))


@pytest.mark.actors
def test_a_run_scores_and_reports_each_source_apart(model_folder, tmp_path):
    def words(response):
        return len(response.split())

    def level(level):
        return level

    critic = {"model": str(save_classifier(tmp_path / "critic"))}
    sources = [
        {"name": "a", "path": [{"prompt": "w7"}, {"prompt": "w8"}], "weight": 3, "rewards": [words, critic]},
        {"name": "b", "path": [{"prompt": "w9", "level": 5}], "rewards": [level, words], "system_prompt": "w50"},
    ]
    result = forge.train(
        "grpo",
        model=model_folder(),
        dataset={"sources": sources},
        eval={"sets": {"high": {"path": [{"prompt": "w10", "level": 7}], "source": "b"}}},
        steps=2,
        max_req_tokens=32,
        max_res_tokens=4,
        output_dir=tmp_path / "run",
    )
    lines, last = read_lines(tmp_path / "run/rollouts/step_000002.jsonl"), result.metrics[-1]
    for name, rewards, prompts in (("a", ["words", "critic"], 3), ("b", ["level", "words"], 1)):
        own = [line for line in lines if line["source"] == name]
        assert all([*line["rewards"]] == rewards and (50 in line["prompt_ids"]) == (name == "b") for line in own)
        assert last[f"dataset/{name}/count_prompts"] == len(own) / 4 == prompts
        assert last[f"reward/{name}/avg_total_reward"] == pytest.approx(sum(one["reward"] for one in own) / len(own))
    (held_out,) = read_lines(tmp_path / "run/eval/step_000002.jsonl")
    assert last["eval/high/avg_reward"] == 7 + len(held_out["response"].split()) and 50 in held_out["prompt_ids"]
