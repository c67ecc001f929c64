import asyncio
import json
import random
from dataclasses import replace
from itertools import groupby, product
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest

from forge.errors import RunError
from forge.observability import Reduce, metrics, record_metric
from forge.rl.types import Batch, Slot
from forge.rl.zero_variance import DynamicSampling, IdleSteps, position_of
from forge.run.batching import LockstepBatcher
from forge.run.checkpoint_groups import dump_group, load_group
from tests import tiny
from tests.run.command import Command

SETTINGS = ("dynamic_sampling.enabled=true", "dynamic_sampling.max_tries=3", "prompts_per_step=3")


def scored(rewards, attempt=0, index=0):
    group = tiny.group(2, [1] * len(rewards), slot=Slot(1, index)).with_each("reward", rewards)
    group = replace(group, prompt=replace(group.prompt, attempt=attempt))
    with group.prompt.metric_scope():
        for reward in rewards:
            record_metric("reward", reward or 0)
            record_metric("episodes", 1, Reduce.SUM)
    return group


def test_every_try_has_a_fresh_prompt_while_the_data_lasts_and_first_tries_keep_theirs():
    config = tiny.config(*SETTINGS)
    assert sorted(position_of(first, n, config, 36) for first, n in product(range(12), range(3))) == list(range(36))
    for rows in (1, 5):
        for first in range(12):
            positions = [position_of(first, attempt, config, rows) for attempt in range(3)]
            assert positions[0] == first and {position // rows for position in positions} == {first // rows}


def test_means_cover_first_tries_and_counts_all_of_them_through_a_checkpoint_too():
    sampling = DynamicSampling(tiny.config(*SETTINGS))
    tries = [scored([1.0, 1.0]), scored([0.0, 0.0], 1), scored([0.0, 0.5], 2)]
    assert [sampling.discards(group) for group in tries] == [True, True, False]
    restored = load_group(dump_group(tries[-1]))
    assert restored.prompt.attempt == 2 and restored.prompt.metrics.results() == {
        "reward": 1,
        "episodes": 6,
        "dynamic_sampling/count_discarded_groups": 2,
        "dynamic_sampling/count_given_up": 0,
    }
    assert not DynamicSampling(tiny.config()).discards(scored([1.0, 1.0]))


@pytest.mark.parametrize(
    ("rewards", "reason"),
    [
        ([0.0, 0.0, 0.0], "every reward is 0"),
        ([None, None, 1.0], "fewer than two episodes have a reward"),
        ([0.0, 1.0, None], "every episode with an advantage is truncated"),
    ],
)
def test_it_gives_up_with_the_reason_on_a_slot_and_then_on_the_run(rewards, reason):
    config = tiny.config(*SETTINGS, "loss.mask_truncated=true")
    sampling, steps = DynamicSampling(config), IdleSteps(config)
    tries = [scored(rewards, attempt).with_each("truncated", [True, True, False]) for attempt in range(3)]
    assert [sampling.discards(group) for group in tries] == [True, True, False]
    assert tries[-1].prompt.metrics.results()["dynamic_sampling/count_given_up"] == 1
    assert reason in metrics.drain().notices[0]

    idle = (load_group(dump_group(tries[-1])),)
    for step, groups in enumerate([idle, idle, (*idle, scored([0.0, 1.0])), idle, idle], start=1):
        steps.check(Batch(step, groups), 0)
    with pytest.raises(RunError, match=f"max_idle_steps=3 steps.* of step 6, in 1 {reason}"):
        steps.check(Batch(6, idle), 0)
    steps.check(Batch(20, idle), 0)  # The last step: the run may as well finish.


@pytest.mark.parametrize("seed", range(5))
def test_calls_in_lockstep_go_in_the_same_rounds_whatever_the_delays(seed):
    calls, generator = [], random.Random(seed)

    async def pause():
        for _ in range(generator.randrange(20)):
            await asyncio.sleep(0)

    async def generate(indices):
        calls.append(indices)
        await pause()
        return calls[-1]

    async def fill(batcher, index, tries):
        for _ in range(tries):
            await pause()
            assert await batcher.join(Slot(1, index), index) == index
        await pause()
        batcher.leave(Slot(1, index))

    async def main():
        policy = SimpleNamespace(
            replica_set=SimpleNamespace(serving=[0]), generate_together=SimpleNamespace(route=generate)
        )
        batcher = LockstepBatcher(policy)
        for step in ([1, 3, 2, 3], [1, 1, 1, 1], [1, 1, 2, 1]):
            batcher.active.update(Slot(1, index) for index in range(4))
            await asyncio.wait_for(asyncio.gather(*(fill(batcher, *slot) for slot in enumerate(step))), 60)

    asyncio.run(main())
    assert calls == [[0, 1, 2, 3], [1, 2, 3], [1, 3], [0, 1, 2, 3], [0, 1, 2, 3], [2]]


# Row n has the prompt w(10 + n). Slot s tries the rows s, 49 - 2s and 48 - 2s, and those in TIED give no signal.
TIED = [0, 2, 45, 3, 43, 42, 7]
KEPT = [[49, 1, 44], [42, 4, 5], [6, 35, 8]]
OWN_CODE = """
import zlib

def reward(response, tied):
    return 0.25 if tied else zlib.crc32(response.encode()) / 2**32

def loss(tokens, config):
    return -tokens.advantages * tokens.logprobs
"""


@pytest.fixture
def train(model_folder, tmp_path):
    def run(name, *overrides, tied=TIED, status=0):
        rows = [json.dumps({"prompt": f"w{10 + n}", "tied": n in tied}) for n in range(50)]
        (tmp_path / "data.jsonl").write_text("\n".join(rows))
        (tmp_path / "own.py").write_text(OWN_CODE)
        config = {
            "model": model_folder(),
            "dataset": {"path": "data.jsonl", "shuffle": False},
            "rewards": ["own.py:reward"],
            "loss": {"type": f"{tmp_path}/own.py:loss", "advantage_scale": "batch"},
            "steps": 3,
            "max_res_tokens": 4,
            "max_policy_age": 0,
            "trainer": {"optimizer": {"lr": 1e-3}},
        }
        (path := tmp_path / "config.yaml").write_text(json.dumps(config))
        return Command(path, tmp_path / name, *SETTINGS, *overrides, env={"CUDA_VISIBLE_DEVICES": ""}).finish(status)

    return run


def assert_replaced(run):
    rows = run.metrics()[1:]
    for (step, episodes), row, kept in zip(groupby(run.episodes(), lambda e: e["step"]), rows, KEPT, strict=True):
        episodes = list(episodes)
        assert [episode["prompt"] for episode in episodes[::4]] == [f"w{10 + n}" for n in kept]
        rewards = [episode["reward"] for episode in episodes]
        first_tries = [0.25 if 3 * (step - 1) + n // 4 in TIED else reward for n, reward in enumerate(rewards)]
        assert row["reward/evaluate_response/avg_total_reward"] == pytest.approx(fmean(first_tries))
        expected = [(r - fmean(rewards[n // 4 * 4 :][:4])) / (stdev(rewards) + 1e-4) for n, r in enumerate(rewards)]
        assert [episode["advantage"] for episode in episodes] == pytest.approx(expected)
    assert [row["dynamic_sampling/count_discarded_groups"] for row in rows] == [3, 2, 1]
    assert [row["dynamic_sampling/count_given_up"] for row in rows] == [0, 1, 0]
    assert [row["policy/generate/count_requests"] for row in rows] == [6, 5, 4]


@pytest.mark.actors
def test_a_run_with_a_users_loss_replaces_tied_groups_and_reports_first_tries(train):
    run = train("run")
    assert_replaced(run)
    assert "gave up on group 0 of step 2" in run.out + run.err
    assert all(row["rl_trainer/gen_kl_error"] < 1e-6 < row["rl_trainer/grad_norm"] for row in run.metrics()[1:])


@pytest.mark.actors
@pytest.mark.large
def test_a_resumed_run_equals_a_whole_one_bit_for_bit(train):
    whole = train("whole", "loss.type=gspo", "loss.beta=0.1")
    assert_replaced(whole)
    train("parts", "loss.type=gspo", "loss.beta=0.1", "steps=1")
    parts = train("parts", "loss.type=gspo", "loss.beta=0.1")
    assert parts.episodes() == whole.episodes()
    assert len({(run.folder / "model/model.safetensors").read_bytes() for run in (whole, parts)}) == 1


@pytest.mark.actors
@pytest.mark.large
def test_a_run_that_finds_no_signal_stops_with_the_reason_and_can_go_on(train):
    settings = ("loss.type=dapo", "max_policy_age=2", "steps=7")
    run = train("run", *settings, "dynamic_sampling.max_idle_steps=2", tied=range(50), status=1)
    assert "in 3 every reward is 0.25" in " ".join(run.err.split()) and "is saved" in run.out
    rows = train("run", *settings, "dynamic_sampling.max_idle_steps=9", tied=range(50)).metrics()[1:]
    assert [row["dynamic_sampling/count_discarded_groups"] for row in rows] == [6] * 7
