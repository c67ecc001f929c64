import asyncio

import pytest

from forge.config.schema import LossConfig
from forge.errors import InputError
from forge.observability import metrics
from forge.rl.advantages import advantages, with_advantages, with_batch_scale
from forge.rl.buffer import Buffer
from forge.rl.objective import PolicyObjective
from forge.rl.types import Batch, Slot
from tests import tiny


@pytest.mark.parametrize("rewards", [[0.1] * 3, [1e300] * 4, [5.0], [None, 2.0], [None, None]])
def test_ties_and_groups_of_one_give_exactly_zero(rewards):
    assert advantages(rewards) == [0.0] * len(rewards)


def test_advantages_are_standardised_over_the_rewards_that_exist():
    assert advantages([1.0, None, 2.0, 3.0]) == pytest.approx([-1 / 1.0001, 0, 0, 1 / 1.0001])


def test_rewards_that_differ_by_rounding_give_no_real_advantage():
    assert max(map(abs, advantages([0.1 + 0.2, 0.3]))) < 1e-9


# The six rewards that exist have the mean 3 and the sample variance 32 / 5.
@pytest.mark.parametrize(
    ("config", "scales"),
    [
        (LossConfig(), [2**0.5 + 1e-4, 18**0.5 + 1e-4]),
        (LossConfig("dr_grpo"), [1, 1]),
        (LossConfig("dr_grpo", advantage_scale="batch"), [6.4**0.5 + 1e-4] * 2),
    ],
)
def test_advantages_are_scaled_by_their_group_by_their_step_or_not_at_all(config, scales):
    rewards = ([0.0, 2.0, None], [1.0, 7.0, None], [4.0, 4.0, None])
    groups = tuple(with_advantages(tiny.group(1, [1] * 3).with_each("reward", own), config) for own in rewards)
    batch = with_batch_scale(Batch(1, groups), config)
    expected = [-1 / scales[0], 1 / scales[0], 0, -3 / scales[1], 3 / scales[1], 0, 0, 0, 0]
    assert [episode.advantage for group in batch.groups for episode in group.episodes] == pytest.approx(expected)
    assert with_batch_scale(batch, config) == batch


@pytest.mark.parametrize(("scale", "divisor"), [(None, 1), ("group", 7**0.5 + 1e-4), ("batch", 7**0.5 + 1e-4)])
def test_rloo_takes_off_the_mean_of_the_other_rewards(scale, divisor):
    config = LossConfig(advantage="rloo", advantage_scale=scale)
    group = with_advantages(tiny.group(1, [1] * 4).with_each("reward", [1.0, None, 2.0, 6.0]), config)
    (group,) = with_batch_scale(Batch(1, (group,)), config).groups
    expected = [1 - (2 + 6) / 2, 0, 2 - (1 + 6) / 2, 6 - (1 + 2) / 2]
    assert [episode.advantage * divisor for episode in group.episodes] == pytest.approx(expected)


def with_own_advantages(tmp_path, expression):
    """The episodes have 3, 4 and 3 targets, and the second has two samples."""
    (path := tmp_path / "own.py").write_text(f"def advantages(group):\n    return {expression}")
    config = LossConfig(advantage=f"{path}:advantages")
    group = with_advantages(tiny.tree()[1].with_each("reward", [1.0, 2.0, 4.0]), config)
    return with_batch_scale(Batch(1, (group,)), config).groups[0]


def test_a_users_function_gives_the_advantage_of_an_episode_or_of_each_of_its_tokens(tmp_path):
    group = with_own_advantages(tmp_path, "[-group.episodes[2].reward, [1, 2, 3, -6], [0, 0, 0]]")
    assert group.episodes[0].advantage == -4 and "advantages" not in group.samples[0].values
    assert [sample.values["advantages"].tolist() for sample in group.episodes[1].samples] == [[1, 2, 3], [-6]]
    assert [episode.has_advantage for episode in group.episodes] == [True, True, False]


@pytest.mark.parametrize(
    "expression",
    [
        "None",
        "1.0",
        "[1, 2]",
        "[1, 2, 3, 4]",
        "[1, None, 2]",
        "[1, 'a', 2]",
        "[1, [1, 2, 3], 2]",
        "[1e999] * 3",
        "{0: 5, 1: 5, 2: 5}",
        "{1, 2, 3}",
    ],
)
def test_a_users_advantages_are_refused_unless_they_fit_the_group(tmp_path, expression):
    with pytest.raises(InputError, match=r"own\.py:advantages must return an advantage for each of the 3 episodes"):
        with_own_advantages(tmp_path, expression)


def test_the_buffer_waits_for_a_whole_step_and_orders_it_by_slot():
    async def main():
        buffer = Buffer(prompts_per_step=2, max_policy_age=1)
        taking = asyncio.ensure_future(buffer.take(1))
        for slot in (Slot(2, 0), Slot(1, 1), Slot(1, 0)):
            await asyncio.sleep(0.01)
            assert not taking.done()
            await buffer.add(tiny.group(1, [1], slot=slot))
        batch = await taking
        await buffer.add(again := tiny.group(1, [1], slot=Slot(1, 0)))  # As a call that is sent again does.
        assert buffer.after(0)[:2] == [again, batch.groups[1]] and len(buffer.after(0)) == 3
        with pytest.raises(ValueError, match="staleness 2 to 2"):
            await buffer.add(tiny.group(1, [1], slot=Slot(3, 0)))
        return batch

    assert [group.prompt.slot for group in asyncio.run(main()).groups] == [Slot(1, 0), Slot(1, 1)]
    results = metrics.drain().results()
    assert results["buffer/sample/avg_buffer_utilization_pct"] == 75
    assert results["buffer/evict/max_policy_staleness"] == 1


@pytest.mark.parametrize(
    ("declared", "loss", "unit"),
    [(None, "dapo", "group"), ("group", "gspo", "group"), ("sample", "dapo", "sample"), ("sample", "gspo", "episode")],
)
def test_a_users_policy_objective_is_never_split_more_finely_than_it_allows(declared, loss, unit):
    own = type("Own", (PolicyObjective,), {"unit": declared} if declared else {})
    assert own(tiny.config(f"loss.type={loss}")).unit == unit
