"""The parts of the DeepEP and HybridEP adapters that need neither a GPU nor the library."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forge.errors import InputError
from forge.moe.adapter import padded, round_up
from forge.moe.deepep import DeepEpDispatcher, Sorting
from forge.moe.dispatcher import Layout
from forge.moe.hybridep import HybridEpDispatcher, dense_routing

LAYOUT = Layout(num_experts=8, top_k=2, hidden=256, dtype=torch.bfloat16, device=torch.device("cuda"))
ADAPTERS = {"deepep": DeepEpDispatcher, "hybridep": HybridEpDispatcher}


@pytest.mark.skipif(find_spec("deep_ep") is not None, reason="deep_ep is installed")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_missing_package_is_refused_with_what_to_build(name):
    with pytest.raises(InputError, match=f"dispatcher={name} needs the deep_ep package .* build .*hybrid-ep branch"):
        ADAPTERS[name](LAYOUT)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        *((name, {"device": torch.device("cpu")}, "needs NVIDIA GPUs, and this rank runs on cpu") for name in ADAPTERS),
        *((name, {"dtype": torch.float16}, "only bfloat16, .* torch.float16") for name in ADAPTERS),
        ("deepep", {"hidden": 8192}, "at most 7936 channels, not 8192"),
        ("deepep", {"top_k": 33}, "at most 32 experts for a token, not 33"),
        ("deepep", {"num_experts": 129}, "at most 128 experts on a rank, not 129"),
        ("hybridep", {"hidden": 24}, "16 divides, not 24"),
        ("hybridep", {"hidden": 112}, "at least 128, not 112"),
    ],
)
def test_a_layout_that_the_library_cannot_serve_is_refused_with_a_way_out(name, change, cause):
    with pytest.raises(InputError, match=f"dispatcher={name} .*{cause}; dispatcher=auto"):
        ADAPTERS[name](replace(LAYOUT, **change))


@pytest.mark.parametrize("multiple", [0, 96])
def test_hybridep_pads_only_to_whole_chunks(multiple):
    with pytest.raises(InputError, match=f"multiple of 64 tokens, which {multiple} is not"):
        HybridEpDispatcher(LAYOUT, multiple)


def test_lengths_round_up_and_are_never_zero():
    assert [round_up(tokens, 128) for tokens in (0, 1, 128, 129)] == [128, 128, 128, 256]


def test_padding_keeps_the_values_and_copies_only_when_it_must():
    matrix = torch.tensor([[1, 2], [3, 4]])
    assert padded(matrix, 3, 3).tolist() == [[1, 2, 0], [3, 4, 0], [0, 0, 0]]
    assert padded(matrix[:0], 1, value=-1).tolist() == [[-1, -1]]
    assert padded(matrix, 2, 2) is matrix
    assert padded(matrix.T, 2).is_contiguous()


@given(st.integers(0, 9), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_dense_routing_holds_every_choice_and_returns_its_gradient(tokens, top_k, count, seed):
    torch.manual_seed(seed)
    experts, weights = torch.randint(count, (tokens, top_k)), torch.rand(tokens, top_k, requires_grad=True)
    chosen, dense = dense_routing(experts.int(), weights, 12, count)
    upstream = torch.randn(12, count)
    dense.backward(upstream)

    expected = torch.zeros(12, count)
    for token in range(tokens):
        for slot, expert in enumerate(experts[token]):
            expected[token, expert] += weights[token, slot].item()
            assert weights.grad[token, slot] == upstream[token, expert]
    torch.testing.assert_close(dense, expected)
    assert torch.equal(chosen, expected > 0)


@given(st.integers(0, 9), st.integers(1, 4), st.integers(0, 3), st.integers(0, 9), st.integers(0, 99))
def test_received_tokens_are_sorted_by_expert_and_summed_back_without_the_padding(tokens, top_k, own, padding, seed):
    torch.manual_seed(seed)
    experts, values, weights = (
        torch.randint(-1, own, (tokens, top_k)),
        torch.randn(tokens, 5),
        torch.rand(tokens, top_k),
    )
    pairs = [(t, k) for expert in range(own) for t in range(tokens) for k in range(top_k) if experts[t, k] == expert]
    sorting = Sorting.by_expert(experts, len(pairs) + padding)
    by_row = sorting.spread_weights(weights)
    assert sorting.spread(values)[: len(pairs)].tolist() == [values[token].tolist() for token, _ in pairs]
    assert by_row[: len(pairs)].tolist() == [weights[pair].item() for pair in pairs]

    rows, sums = torch.randn(len(by_row), 5), torch.zeros(tokens, 5)
    rows[len(pairs) :] = by_row[len(pairs) :] = torch.nan
    assert torch.equal(sorting.gather_weights(by_row), weights * (experts >= 0))
    for row, (token, _) in zip(rows[: len(pairs)], pairs, strict=True):
        sums[token] += row
    torch.testing.assert_close(sorting.gather(rows), sums)


def test_a_tokens_rows_are_added_in_float32():
    rows = torch.tensor([[256.0], [1.0], [1.0]], dtype=torch.bfloat16)  # In bfloat16, 256 + 1 is 256.
    assert Sorting.by_expert(torch.tensor([[0, 1, 2]]), 3).gather(rows).item() == 258
