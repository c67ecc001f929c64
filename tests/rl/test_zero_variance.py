import pytest

from forge.errors import RunError
from forge.rl.advantages import with_advantages
from forge.rl.objective import PolicyObjective
from forge.rl.types import Batch
from forge.rl.zero_variance import IdleSteps, truncation_advice
from tests import tiny


def warning(rewards, truncated, *settings):
    config = tiny.config("max_res_tokens=16", *settings)
    group = tiny.group(2, [1] * 4).with_each("reward", rewards).with_each("truncated", truncated)
    return truncation_advice(Batch(1, (with_advantages(group, config.loss),)), config)


def test_the_length_limit_is_named_when_most_answers_reach_it_and_a_step_teaches_nothing():
    most = [True, True, True, False]
    assert "truncated at max_res_tokens=16;" in warning([0, 0, 0, 0], most)
    assert "environment.max_turns=4" in warning([0, 0, 0, 0], most, "environment.tools=[calculator]")
    assert warning([1, 0, 0, 0], [True] * 4, "loss.mask_truncated=true")
    assert not warning([1, 0, 0, 0], most)
    assert not warning([0, 0, 0, 0], [True, True, False, False])
    assert not warning([0, 0, 0, 0], most, "policy.sampling_params.ignore_eos=true")
    assert not truncation_advice(Batch(0, ()), tiny.config())


def steps_until_stopped(rewards_by_step, *settings, grad_norm=0.0):
    config = tiny.config("steps=1000", *settings)
    idle = IdleSteps(config, PolicyObjective(config).needs_advantages)
    for step, rewards in enumerate(rewards_by_step, start=1):
        try:
            idle.check(Batch(step, (tiny.group(2, [1] * 2).with_each("reward", rewards),)), grad_norm)
        except RunError:
            return step
    return None


@pytest.mark.parametrize(
    ("settings", "grad_norm", "stopped_at"),
    [
        ((), 0.0, 60),
        (("loss.beta=0.1",), 0.5, 60),
        (("max_idle_steps=null",), 0.0, None),
        (("loss.entropy_bonus=0.1",), 0.5, None),
        (("loss.type=mine.py:loss",), 0.5, None),
        (("loss.type=mine.py:loss",), 0.0, 60),
        (("loss.advantage=mine.py:advantages",), 0.5, None),
    ],
)
def test_thirty_steps_in_a_row_with_nothing_to_learn_stop_a_run(settings, grad_norm, stopped_at):
    rewards = [[1, 1]] * 29 + [[0, 1]] + [[0, 0]] * 40
    assert steps_until_stopped(rewards, *settings, grad_norm=grad_norm) == stopped_at
