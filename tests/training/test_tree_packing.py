"""Samples that share prefixes, against a plain trie and against each sequence alone in plain transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from forge.config.schema import TrainerConfig
from forge.models.packing import pack, shard_batch
from forge.rl.objective import Objective
from forge.rl.types import Batch, Episode, Group, Sample
from forge.training.world import World
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of

PROMPT = tiny.group(1, [1]).prompt
ALONE = World(0, 1, torch.device("cpu"))
OWN = Path(__file__).parents[1] / "rl" / "own_losses.py"
UNITS = st.sampled_from(["sample", "episode", "group"])


@st.composite
def samples(draw, routed):
    # Few ids, so that many prefixes are shared. Those from 256 sort differently as bytes.
    ids = draw(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=7))
    mask = [False, *(draw(st.booleans()) for _ in ids[2:]), True]
    experts = [[[draw(st.sampled_from([0, 0, 0, 1]))]] for _ in ids[1:]] if routed else None
    return Sample(ids, mask, routing=tuple(np.split(np.array(experts, np.uint8), [1])) if routed else ())


def batches(routed):
    def some(strategy):
        return st.lists(strategy, min_size=1, max_size=3).map(tuple)

    return some(some(some(samples(routed)).map(Episode)).map(lambda episodes: Group(PROMPT, episodes)))


def inputs_of(ids, routing):
    experts = np.concatenate(routing).flatten().tolist() if routing else [None] * len(ids)
    return list(zip(ids, experts, strict=True))


def prefixes(sample):
    inputs = inputs_of(sample.token_ids[:-1].tolist(), sample.routing)
    return [tuple(inputs[: end + 1]) for end in range(len(inputs))]


@given(st.booleans().flatmap(batches), st.integers(0, 30) | st.just(1000), UNITS)
def test_each_distinct_prefix_is_an_input_once_and_predicts_the_targets_that_follow_it(groups, budget, unit):
    microbatches = pack(groups, budget, unit=unit)
    assert budget < 1000 or len(microbatches) == 1
    for microbatch in microbatches:
        inputs, own = inputs_of(microbatch.input_ids, microbatch.routing), [one.sample for one in microbatch.members]
        seen = [
            tuple(inputs[place] for place in (*span.prefix, *range(span.tokens.start, last + 1)))
            for span in microbatch.spans
            for last in span.tokens
        ]
        wanted = [prefix for sample in own for prefix in prefixes(sample)]
        assert sorted(seen) == sorted(set(wanted) if budget else wanted)
        assert microbatch.positions == [len(prefix) - 1 for prefix in seen]
        assert list(zip([seen[place] for place in microbatch.predictors], microbatch.target_ids, strict=True)) == [
            (prefixes(sample)[place - 1], sample.token_ids[place])
            for sample in own
            for place in sample.loss_mask.nonzero()[0]
        ]


@given(batches(routed=False), st.integers(1, 30), st.booleans(), st.integers(1, 3), UNITS)
def test_no_unit_is_split_and_only_one_alone_exceeds_the_budget(groups, budget, packs, ranks, unit):
    episodes = [episode for group in groups for episode in group.episodes]
    wholes = {"group": [group.samples for group in groups], "episode": [list(one.samples) for one in episodes]}
    left = {id(own[0]): own for own in wholes.get(unit, [[sample] for one in episodes for sample in one.samples])}
    (objective := Objective(None)).unit = unit
    for (work,) in shard_batch(Batch(1, groups), objective, TrainerConfig(max_tokens_per_microbatch=budget), ranks):
        for microbatch in pack(work.groups, budget * packs, unit=unit):
            assert len(microbatch) <= budget * packs or microbatch.units == 1
            assert all(member.sample in member.episode.samples for member in microbatch.members)
            own = [member.sample for member in microbatch.members]
            for _ in range(microbatch.units):
                whole = left.pop(id(own[0]))
                assert [*map(id, own[: len(whole)])] == [*map(id, whole)]
                del own[: len(whole)]
            assert not own
    assert not left


def outcomes(world, cases):
    results = []
    for folder, _, settings in cases:
        trainer = Trainer(tiny.config(*settings), tiny.spec(folder), world)
        logprobs = trainer.passes.logprobs(tiny.tree())
        loss = trainer.backward(tiny.tree())[2]
        results.append((logprobs, gradients_of(trainer, world), loss))
    return results


def plain_loss(model, groups, kind):
    """A row holds all of an episode's samples, each of which the model has read alone."""
    episodes = [episode for group in groups for episode in group.episodes]

    def rows(values_of):
        return pad_sequence([torch.cat([*map(values_of, one.samples)]) for one in episodes], batch_first=True)

    new, mask = rows(lambda one: plain.sample_logprobs(model, one)), rows(lambda one: torch.ones(one.targets))
    old, advantage = rows(lambda one: torch.tensor(one.values["logprobs"])), [[one.advantage] for one in episodes]
    return plain.papers_loss(kind, new, old, torch.tensor(advantage), mask, 0, 16)


def budget(tokens):
    return f"trainer.max_tokens_per_microbatch={tokens}"


GSPO = ("loss.average=episodes", "loss.clip_low=3e-4", "loss.clip_high=4e-4")
LOSSES = [
    ("grpo", "loss.type=grpo"),
    ("gspo", "loss.type=gspo"),
    ("gspo", f"loss.type={OWN}:sequence_level", *GSPO),
]
# An architecture, the reference's loss, and Forge's settings. RWKV and Bloom cannot be packed.
CASES = {
    1: [
        *((name, "dapo") for name in ("llama", "mistral", "gemma2", "gpt_oss", "gpt2")),
        ("mistral", "dapo", budget(17)),
        *(("qwen3", *loss, budget(tokens)) for loss in LOSSES for tokens in (1, 8192)),
        *((name, *LOSSES[1]) for name in ("mamba", "rwkv")),
    ],
    2: [
        ("gemma2", "dapo", "trainer.parallelism.cp=2"),
        ("mistral", *LOSSES[1], budget(7), "trainer.parallelism.cp=2"),
        *(("qwen3", *loss, budget(1)) for loss in LOSSES),
        ("bloom", *LOSSES[1], "trainer.activation_checkpointing=true"),
    ],
}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.actors)])
def test_logprobs_loss_and_raw_gradients_are_those_of_each_sequence_alone(model_folder, ranks):
    cases = [(model_folder(name), kind, settings) for name, kind, *settings in CASES[ranks]]
    by_rank = [outcomes(ALONE, cases)] if ranks == 1 else on_ranks(ranks, outcomes, cases)
    for (folder, kind, settings), results in zip(cases, zip(*by_rank, strict=True), strict=True):
        print(folder, *settings)
        (logprobs, gradients, _), model = results[0], plain.load(folder)
        pairs = zip(tiny.tree(), logprobs, strict=True)
        plain.assert_scored(model, [group.with_values("ref_logprobs", own) for group, own in pairs])
        (loss := plain_loss(model, tiny.tree(), kind)).backward()
        plain.assert_same_tensors(gradients, {name: weight.grad for name, weight in model.named_parameters()})
        assert sum(part for *_, part in results) == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["dapo", "gspo"])
def test_an_advantage_for_each_token_moves_that_token(model_folder, kind):
    model, generator = plain.load(model_folder()), np.random.default_rng(0)
    groups = [
        group.with_values("advantages", [generator.normal(size=sample.targets) for sample in group.samples])
        for group in plain.on_policy(model, tiny.tree(), 1.0)
    ]
    groups = [group.with_each("advantage", [0.0] * len(group.episodes)) for group in groups]
    trainer = Trainer(tiny.config(f"loss.type={kind}", "loss.average=tokens"), tiny.spec(model_folder()), ALONE)
    trainer.backward(groups)
    # Every ratio is 1, where all of these losses have the plain policy gradient.
    plain.assert_same_tensors(gradients_of(trainer, ALONE), plain.dapo_backward(model, groups)[1])
