import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forge.models import tree_tiles
from forge.models.attention_kernels import run
from forge.models.packing import MicroBatch
from forge.models.tree_attention import TreeAttention
from tests.models.masks import visible_in

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU = pytest.mark.gpu


@st.composite
def trees(draw, longest):
    """Each span follows any start of any earlier sequence, in any order."""
    batch, sequences = MicroBatch(), [np.zeros(0, int)]
    for length in draw(st.lists(st.integers(1, longest), min_size=1, max_size=7)):
        before = draw(st.sampled_from(sequences))
        sequences.append(batch.append([0] * length, before[: len(before) - draw(st.integers(0, len(before)))]).places)
    return batch


def pairs_in(table, tokens):
    """How often the table has each [token of a tile, token of a range], and their gap."""
    counts, gaps = torch.zeros(2, tokens, tokens, dtype=torch.long)
    for start, stop, first_range, last_range, _ in table.tiles.tolist():
        for first, last, gap in table.ranges[first_range:last_range].tolist():
            counts[start:stop, first:last] += 1
            gaps[start:stop, first:last] = gap
    return counts, gaps


@given(trees(40), st.none() | st.integers(1, 60), st.sampled_from([4, 16]))
def test_each_table_has_every_visible_pair_once_and_no_other(batch, window, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_tiles, "_FEWEST_QUERIES", 1)
        by_key = tree_tiles.key_table(batch.spans, size, window, 1, torch.device("cpu")).table
    by_query = tree_tiles.query_table(batch.spans, size, window, torch.device("cpu"))
    apart = torch.arange(len(batch))[:, None] - torch.arange(len(batch))
    of_keys = [one.T for one in pairs_in(by_key, len(batch))]
    for counts, gaps in (pairs_in(by_query, len(batch)), of_keys):
        seen = counts * (apart >= 0) * (apart - gaps < window if window else 1)
        assert torch.equal(seen, visible_in(batch, window).long())


def in_float64(query, key, value, sinks, scale, visible):
    key, value = (one.double().repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query.double(), key) * scale).masked_fill(~visible, -torch.inf)
    weights = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], value)


def check(batch, window, heads, key_heads, width, dtype):
    """Returns the kernel's output and gradients. Queries lie head by head, and values within a wider tensor."""
    torch.manual_seed(0)
    query = torch.randn(heads, len(batch), width, device=DEVICE, dtype=dtype).transpose(0, 1)
    key, both = (torch.randn(len(batch), key_heads, n * width, device=DEVICE, dtype=dtype) for n in (1, 2))
    sinks, scale = torch.linspace(-9, 3, heads, device=DEVICE), width**-0.4
    tensors = [one.requires_grad_() for one in (query, key, both[..., width:], sinks)]
    outputs = (
        run(TreeAttention(batch.spans, scale, window, DEVICE), *tensors),
        in_float64(*tensors, scale, visible_in(batch, window).to(DEVICE)),
    )
    # A sink's gradient is a sum over the tokens, which would cancel down to its rounding with noise of both signs.
    upstream = torch.randn_like(outputs[0]) + outputs[1].detach().to(dtype) / 8
    ours, exact = ([one, *torch.autograd.grad(one, tensors, upstream.to(one.dtype))] for one in outputs)
    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    for name, one, other in zip(("output", "query", "key", "value", "sinks"), ours, exact, strict=True):
        assert (one - other).abs().max() <= tolerance * max(1, other.abs().max()), name
    assert all(gradient.transpose(0, 1).is_contiguous() for gradient in ours[1:4])
    return ours


def group(prompt, responses):
    return MicroBatch().add([0] * prompt, [[n] * length for n, length in enumerate(responses)])


@pytest.mark.parametrize("window", [None, 1, 150])
def test_values_and_gradients_in_float32_equal_float64(window):
    batch = group(140, [150, 2, 131, 70])
    batch.append([0] * 9, batch.spans[2].places[:143])
    batch.append([0] * 3)
    assert window == 1 or tree_tiles.key_table(batch.spans, 64, window, 1, DEVICE).parts
    check(batch, window, 2, 1, 24, torch.float32)


@settings(max_examples=40 if DEVICE.type == "cuda" else 6)
@given(trees(400 if DEVICE.type == "cuda" else 70), st.sampled_from([None, 2, 7, 45, 130]))
def test_ragged_trees_in_float32_equal_float64(batch, window):
    check(batch, window, 2, 1, 24, torch.float32)


@GPU
@settings(max_examples=60)
@given(trees(400), st.sampled_from([None, 2, 7, 130, 300]), st.sampled_from([(4, 2, 128), (6, 2, 64), (2, 2, 40)]))
def test_ragged_trees_in_bfloat16_are_close_to_float64(batch, window, sizes):
    check(batch, window, *sizes, torch.bfloat16)


@GPU
def test_a_group_of_real_size_is_close_to_float64_and_repeats_bit_for_bit():
    first, second = (check(group(256, [512] * 8), None, 4, 2, 128, torch.bfloat16) for _ in range(2))
    assert all(map(torch.equal, first, second))
