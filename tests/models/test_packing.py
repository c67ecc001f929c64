from hypothesis import given
from hypothesis import strategies as st

from forge.config.schema import Config, ParallelismConfig, TrainerConfig
from forge.models.packing import MicroBatch, pack, shard_batch
from forge.rl.objective import PolicyObjective
from forge.rl.types import Batch, Group, Totals
from tests import tiny

shapes = st.lists(st.tuples(st.integers(1, 12), st.lists(st.integers(1, 9), min_size=1, max_size=5)), min_size=1)


def test_a_prompt_is_laid_out_once_and_an_episodes_last_token_is_no_input():
    microbatch = MicroBatch().add([10, 11, 12], [[20, 21, 22], [30], [40, 41]])
    assert microbatch.input_ids == [10, 11, 12, 20, 21, 40]
    assert microbatch.positions == [0, 1, 2, 3, 4, 3]
    assert microbatch.predictors == [2, 3, 4, 2, 2, 5]
    assert microbatch.target_ids == [20, 21, 22, 30, 40, 41]
    assert microbatch.attended_pairs() == (1 + 2 + 3) + (4 + 5) + 4


@given(shapes, st.integers(0, 80), st.integers(1, 4))
def test_every_episode_is_packed_once_within_the_budget(shapes, budget, ranks):
    groups = [tiny.group(prompt, lengths, seed) for seed, (prompt, lengths) in enumerate(shapes)]
    microbatches = [microbatch for rank in range(ranks) for microbatch in pack(groups, budget, ranks, rank)]
    packed = sorted(member.place for microbatch in microbatches for member in microbatch.members)
    assert packed == [(g, e) for g, group in enumerate(groups) for e in range(len(group.episodes))]
    for microbatch in microbatches:
        assert len(microbatch) <= budget or len(microbatch.members) == 1
        samples = [groups[g].samples[e] for (g, e), *_ in microbatch.members]
        assert microbatch.target_ids == [token for sample in samples for token in sample.target_ids]


def test_a_group_within_the_budget_computes_its_prompt_once():
    prompt = tiny.group(100, []).prompt
    (microbatch,) = pack([Group(prompt, tuple(tiny.episode(prompt.token_ids, [n] * 5) for n in range(8)))], 8192)
    assert len(microbatch) == 100 + 8 * 4


@given(shapes, st.integers(1, 80), st.integers(1, 4), st.integers(1, 2))
def test_each_episode_goes_to_one_group_of_ranks_and_all_know_the_totals(shapes, budget, shares, cp):
    groups = tuple(tiny.group(prompt, lengths, seed) for seed, (prompt, lengths) in enumerate(shapes))
    config = TrainerConfig(max_tokens_per_microbatch=budget, parallelism=ParallelismConfig(cp=cp))
    parts = [own for (own,) in shard_batch(Batch(3, groups), PolicyObjective(Config()), config, shares * cp)]
    assert len(parts) == shares * cp and all(own == parts[rank - rank % cp] for rank, own in enumerate(parts))

    def episodes(groups):
        return sorted((group.prompt.slot, id(episode)) for group in groups for episode in group.episodes)

    assert episodes(group for share in parts[::cp] for group in share.groups) == episodes(groups)
    lengths = [length for _, own in shapes for length in own]
    assert {(share.step, share.totals) for share in parts} == {(3, Totals(len(groups), len(lengths), sum(lengths)))}
