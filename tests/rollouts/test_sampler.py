"""The sampler that a rollout is given, on the policy actor and the embedded engine."""

import numpy as np
import pytest

from forge.data.rows import Row
from forge.errors import InputError
from forge.rl.types import Prompt, Slot
from tests import tiny
from tests.generation.serving import Serving
from tests.rollouts.roles import sampler_of

ASKED = {"role": "user", "content": "w9"}


def ids(text):
    return tuple(map(tiny.WORDS.index, text.split()))


@pytest.fixture(scope="module")
def serving(model_folder):
    with Serving("torch", model_folder()) as serving:
        serving.serve()
        yield serving


@pytest.fixture
def make(serving):
    def sampler(*overrides, row=None, step=1, index=0, **fields):
        config = tiny.config("rollout=mine.py:run", "policy.sampling_params.ignore_eos=true", *overrides)
        row = row or Row([ASKED], None, {}, "")
        prompt = Prompt(Slot(step, index), row, ids("<s> user w9 <end> assistant"), **fields)
        return serving.run(sampler_of(prompt, config, tiny.spec(serving.folder, max_tokens=40), serving.engine))

    return sampler


def test_every_call_has_a_fresh_seed_and_a_slot_that_is_sampled_again_repeats(serving, make):
    def drawn(sampler, **options):
        return [one.token_ids for _ in range(3) for one in serving.run(sampler("w7", n=2, **options))]

    first = drawn(make())
    others = [make(step=2), make(index=1), make(attempt=1), make("seed=1")]
    assert len({*first, *(one for other in others for one in drawn(other))}) == 5 * 3 * 2
    assert drawn(make()) == first
    assert drawn(make(), seed=make().seed) == first[:2] * 3
    assert len(set(drawn(greedy := make(held_out=True)))) == greedy.group_size == 1


def test_held_out_samples_differ_by_prompt_and_set_and_from_trainings_but_not_by_step(serving, make):
    def drawn(*overrides, **fields):
        sampler = make("eval={samples: 4, sets: {a: {path: a}, b: {path: b}}}", *overrides, **fields)
        return [one.token_ids for one in serving.run(sampler("w7", n=sampler.group_size))]

    first = drawn(held_out=True)
    others = [drawn(held_out=True, **fields) for fields in ({"index": 1}, {"eval_set": "a"}, {"eval_set": "b"})]
    assert len({one for group in (first, *others, drawn(step=0), drawn()) for one in group}) == 6 * 4
    assert drawn(held_out=True, step=7) == first
    hot = drawn("eval.temperature=3", held_out=True)
    assert first != hot == drawn("policy.sampling_params.temperature=3", held_out=True)
    greedy = drawn("eval.samples=1", "eval.temperature=3", held_out=True)
    assert drawn("eval.temperature=0", held_out=True) == greedy * 4


def test_text_and_messages_go_through_the_template_and_ids_do_not(serving, make):
    sampler = make(row=(row := Row([ASKED], None, {}, "")))

    def prompt_of(given):
        return serving.run(sampler(given, max_tokens=1))[0].prompt_ids

    assert prompt_of(row.prompt) == prompt_of("w9") == prompt_of([dict(ASKED)]) == sampler.prompt_ids
    assert prompt_of([7, 8]) == prompt_of(np.array([7, 8])) == serving.run(sampler.encode("w7 w8")) == (7, 8)
    row.prompt.extend([{"role": "assistant", "content": "w7"}, ASKED])
    assert prompt_of(row.prompt) == (*sampler.prompt_ids, *ids("w7 <end> user w9 <end> assistant"))


def test_a_call_ends_at_its_own_limit_and_stop_string_and_within_the_longest_sequence(serving, make):
    (whole,), (short,), (late,) = (
        serving.run(call) for call in (make()([7]), make()([7], max_tokens=3), make()([7] * 38))
    )
    assert (len(whole.token_ids), short.token_ids, len(late.sample)) == (16, whole.token_ids[:3], 40)
    (stopped,) = serving.run(make()([7], stop=whole.text.split()[0]))
    assert whole.truncated and not stopped.truncated and stopped.text == whole.text.split()[0]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("w7", {"temperature": 0.5}, "and not temperature. The trainer follows policy.sampling_params"),
        ("w7", {"n": 0}, "n=0"),
        ("w7", {"max_tokens": 0}, "max_tokens=0"),
        ("w7", {"stop": ["w8", ""]}, "stop strings that are not empty"),
        ([], {}, "needs a prompt"),
        (ASKED, {}, "takes token ids, text or a list of chat messages, and not {'role'"),
        (np.array([7.5]), {}, "takes token ids"),
        ([7] * 40, {}, "has 40 tokens, and a sequence at most 40"),
        ([7, 64], {}, "none of the model's 64 tokens"),
        ([-1], {}, "none of the model's 64 tokens"),
    ],
)
def test_a_call_that_cannot_be_sampled_or_trained_is_refused(serving, make, prompt, options, message):
    with pytest.raises(InputError, match=message):
        serving.run(make()(prompt, **options))


def test_a_completion_is_extended_by_the_end_of_its_turn_and_at_least_one_message(serving, make):
    (turn,) = serving.run((sampler := make())([7], max_tokens=2))
    assert serving.run(sampler.extend(turn, [ASKED])) == (7, *turn.token_ids, *ids("<end> user w9 <end> assistant"))
    with pytest.raises(InputError, match="at least one message"):
        serving.run(sampler.extend(turn, []))
