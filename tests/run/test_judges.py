"""Whole runs with reward models and a judge."""

import asyncio
import json
import os
import signal

import pytest

from forge.actors.reward import Answers
from forge.actors.reward_model import RewardModelActor
from forge.observability import metrics
from forge.rewards.functions import Problem, Response
from forge.rewards.reward_model import find_reward_models
from tests import tiny
from tests.rewards.classifiers import plain_logits, save_classifier
from tests.rewards.judge_server import response_in, serving, verdict
from tests.run.command import SAMPLE_REWARDS, Command

pytestmark = pytest.mark.actors

KEY = "reward/evaluate_response"
QUICK = ("loss.beta=0", "checkpoint.keep=0")


def assert_plain_scores(run, folder, name, system="", **tolerance):
    for kind in ("rollouts", "eval"):
        episodes = run.episodes(kind)
        texts = [f"<s> {system} user w63 {one['prompt']} </s> assistant w63 {one['response']} </s>" for one in episodes]
        expected = [plain_logits(folder, text)[0] for text in texts]
        assert episodes and [one["rewards"][name] for one in episodes] == pytest.approx(expected, **tolerance)


def test_a_run_trains_and_evaluates_with_every_kind_of_judge_and_outlives_its_reward_model(config, tmp_path):
    first, second = save_classifier(tmp_path / "first"), save_classifier(tmp_path / "second", "gpt2")
    secret, restarted = "sk-not-for-files", asyncio.Event()

    async def answer(question):
        if (run.folder / "status.json").exists() and run.status()["step"] >= 1:
            await restarted.wait()
        return verdict(question, len(response_in(question).split()))

    async def main():
        nonlocal run
        async with serving(answer) as (url, requests):
            judge = {"url": url, "model": "m", "rubric": "Long?", "api_key_env": "JUDGE_KEY"}
            rewards = [{"model": first, "weight": 2}, {"fn": "judge", "options": judge}, {"model": second}]
            rewards.append(f"{SAMPLE_REWARDS}:counts_words")
            overrides = (f"rewards={json.dumps(rewards)}", "dataset.system_prompt=w50", "steps=5")
            with Command(config, tmp_path / "run", *QUICK, *overrides, env={"JUDGE_KEY": secret}) as run:
                await asyncio.to_thread(run.wait_for_step, 1)
                os.kill(run.pid("reward_model"), signal.SIGKILL)
                restarted.set()
                await asyncio.to_thread(run.finish)
            return requests

    run = None
    requests = asyncio.run(main())
    assert [event["role"] for event in run.faults("restarted")] == ["reward_model"]
    for folder, name in ((first, "first"), (second, "second")):
        assert_plain_scores(run, folder, name, "system w63 w50 </s>", abs=1e-4)
    for episode in (*run.episodes(), *run.episodes("eval")):
        own, words = episode["rewards"], len(episode["response"].split())
        assert own["judge"] == words / 10 and own["counts_words"] == words
        assert episode["reward"] == pytest.approx(own["first"] + sum(own.values()))
    last = run.metrics()[-1]
    assert max(row.get("reward_model/avg_batch_size", 0) for row in run.metrics()) > 1
    for prefix in ("", "eval/"):
        assert last[f"{prefix}{KEY}/counts_words/doubled"] == 2 * last[f"{prefix}{KEY}/avg_counts_words_reward"]
    assert {request.headers["Authorization"] for request, _ in requests} == {f"Bearer {secret}"}
    files = [path.read_bytes() for path in run.folder.rglob("*") if path.is_file()]
    assert not any(secret.encode() in text for text in (*files, run.out.encode(), run.err.encode()))


def test_groups_that_wait_share_a_batch_unless_the_run_must_repeat(tmp_path):
    folder = save_classifier(tmp_path / "critic")
    config = tiny.config(f"rewards=[{{model: {folder}}}]", "prompts_per_step=4")
    prompts = [f"w{number}" for number in range(10, 19)]

    async def main(in_lockstep):
        """The actor's own methods, in this process."""
        await (actor := RewardModelActor(config, find_reward_models(config), "float32", in_lockstep)).setup()
        groups = [Answers(Problem(prompt, None), (), [Response("w9")]) for prompt in prompts]
        return await asyncio.gather(*map(actor.score_in_turn, groups))

    expected = [plain_logits(folder, f"<s> user w63 {prompt} </s> assistant w63 w9 </s>")[0] for prompt in prompts]
    for in_lockstep, batches in ((False, [1, 4, 4]), (True, [1])):
        assert [one["critic"][0].value for one in asyncio.run(main(in_lockstep))] == pytest.approx(expected, abs=1e-4)
        assert metrics.drain().results()["reward_model/avg_batch_size"] == sum(batches) / len(batches)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25)])
def test_a_run_puts_the_reward_model_on_the_gpu_and_scores_as_plain_transformers(config, tmp_path, dtype, tolerance):
    folder = save_classifier(tmp_path / "critic")
    overrides = (f"rewards=[{{model: {folder}}}]", f"trainer.dtype={dtype}", "policy.engine=torch", "steps=2")
    run = Command(config, tmp_path / "run", *QUICK, *overrides).finish()
    assert max(row.get("reward_model_perf/score/memory_peak_max_gb", 0) for row in run.metrics()) > 0
    assert_plain_scores(run, folder, "critic", abs=tolerance)
