from forge.training.dealing import deal
from hypothesis import given
from hypothesis import strategies as st

from forge.rl.types import Batch, Totals
from forge.training.packing import MicroBatch, episodes_of, pack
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
def test_every_episode_is_packed_once_within_the_budget_and_ranks_get_equal_counts(shapes, budget, ranks):
    groups = [tiny.group(prompt, lengths, seed) for seed, (prompt, lengths) in enumerate(shapes)]
    by_rank = pack(groups, budget, ranks)
    assert len(by_rank) == ranks and len({len(own) for own in by_rank}) == 1

    microbatches = [microbatch for own in by_rank for microbatch in own if microbatch.episodes]
    packed = sorted(episode for microbatch in microbatches for episode in microbatch.episodes)
    assert packed == [(g, e) for g, group in enumerate(groups) for e in range(len(group.episodes))]
    for microbatch in microbatches:
        assert len(microbatch) <= budget or len(microbatch.episodes) == 1
        assert microbatch.target_ids == [t for episode in episodes_of(microbatch, groups) for t in episode.token_ids]


def test_a_group_within_the_budget_computes_its_prompt_once():
    ((microbatch,),) = pack([tiny.group(100, [5] * 8)], budget=8192)
    assert len(microbatch) == 100 + 8 * 4


@given(shapes, st.integers(1, 80), st.integers(1, 4), st.integers(1, 2))
def test_each_episode_is_dealt_to_one_group_of_ranks_and_all_know_the_totals(shapes, budget, shares, cp):
    groups = tuple(tiny.group(prompt, lengths, seed) for seed, (prompt, lengths) in enumerate(shapes))
    config = tiny.config(f"trainer.max_tokens_per_microbatch={budget}", f"trainer.parallelism.cp={cp}")
    dealt = deal(Batch(3, groups), config, shares * cp)
    assert len(dealt) == shares * cp and all(share is dealt[rank - rank % cp] for rank, share in enumerate(dealt))

    def episodes(groups):
        return sorted((group.prompt.slot, id(episode)) for group in groups for episode in group.episodes)

    assert episodes(group for share in dealt[::cp] for group in share.groups) == episodes(groups)
    lengths = [length for _, own in shapes for length in own]
    assert {(share.step, share.totals) for share in dealt} == {(3, Totals(len(lengths), sum(lengths), 0.0))}
