"""`Episode.of` on completions that go on from each other, branch, or start afresh."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forge.rl.types import Completion, Episode


def completion(prompt, answer, number):
    """Its log-probs, its version and its experts all tell which call it is."""
    made = Completion.of(prompt, answer, [-number] * len(answer), [number] * len(answer))
    return made.with_routing(*(np.full((length, 1, 1), number) for length in (len(prompt), len(answer) - 1)))


def trained(samples):
    """Each target with its context, its values, and the experts of the input that predicts it."""
    return sorted(
        (sample.token_ids[: place + 1].tolist(), logprob, version, np.concatenate(sample.routing)[place - 1].item())
        for sample in samples
        for place, logprob, version in zip(sample.loss_mask.nonzero()[0], *sample.values.values(), strict=True)
    )


def test_turns_that_go_on_are_one_sample_and_a_branch_is_another():
    calls = [([1, 2], [3, 4]), ([1, 2, 3, 4, 5], [6]), ([1, 2, 3, 4, 7], [8]), ([1, 2, 3, 4, 5, 6], [9])]
    completions = [completion(*call, number) for number, call in enumerate(calls)]
    branch, turns = Episode.of([*completions, completions[1]]).samples
    assert (turns.token_ids.tolist(), turns.target_ids.tolist()) == ([1, 2, 3, 4, 5, 6, 9], [3, 4, 6, 9])
    assert turns.values["policy_versions"].tolist() == [0, 0, 1, 3]
    assert np.concatenate(turns.routing).flatten().tolist() == [0, 0, 0, 1, 1, 3]
    assert (branch.token_ids.tolist(), branch.target_ids.tolist()) == ([1, 2, 3, 4, 7, 8], [8])


@given(st.data())
def test_each_sampled_token_is_trained_once_after_what_the_policy_saw(data):
    def tokens(least):
        return data.draw(st.lists(st.integers(0, 1), min_size=least, max_size=2))

    sequences, completions = [[0], [1]], []
    for number in range(data.draw(st.integers(1, 6))):
        earlier = data.draw(st.sampled_from(sequences))
        prompt, answer = earlier[: data.draw(st.none() | st.integers(1, len(earlier)))] + tokens(0), tokens(1)
        sequences.append(prompt + answer)
        completions.append(completion(prompt, answer, number))
    samples = Episode.of(data.draw(st.just(completions) | st.permutations(completions))).samples
    assert trained(samples) == trained(one.sample for one in completions)
    assert all(sum(map(len, sample.routing)) == len(sample) - 1 for sample in samples)
