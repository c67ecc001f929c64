import pytest
import torch

from forge.generation.embedded.decode_kernel import attend_to_slots
from forge.models.attention import Layer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def plain_attention(query, keys, values, layer):
    """One sequence in float64: [heads, dim] against [tokens, key heads, dim]."""
    keys, values = (held[-(layer.window or len(held)) :].double() for held in (keys, values))
    keys, values = (held.repeat_interleave(len(query) // held.shape[1], 1) for held in (keys, values))
    scores = torch.einsum("hd,thd->ht", query.double(), keys) * layer.scale
    scores = scores if layer.softcap is None else layer.softcap * torch.tanh(scores / layer.softcap)
    scores = scores if layer.sinks is None else torch.cat([scores, layer.sinks.double()[:, None]], 1)
    return torch.einsum("ht,thd->hd", scores.softmax(-1)[:, : len(keys)], values)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("heads", "key_heads", "key_width", "value_width", "window", "softcap", "sinks"),
    [(4, 2, 128, 128, None, None, False), (6, 2, 24, 16, 140, 2.0, False), (3, 3, 64, 64, None, None, True)],
)
def test_it_equals_plain_attention_over_scattered_slots(
    dtype, heads, key_heads, key_width, value_width, window, softcap, sinks
):
    torch.manual_seed(0)
    with DEVICE:
        keys, values = (torch.randn(400, key_heads, width).to(dtype) for width in (key_width, value_width))
        query, table = torch.randn(4, heads, key_width).to(dtype), torch.randint(400, (6, 300), dtype=torch.int32)
        rows, positions = torch.tensor([5, 0, 2, 3]), torch.tensor([0, 127, 128, 299])
        layer = Layer(0.2, window, softcap, torch.randn(heads) if sinks else None)
    actual = attend_to_slots(query, keys, values, table, rows, positions, layer)
    for own, output, row, position in zip(query, actual, rows, positions, strict=True):
        slots = table[row, : position + 1].long()
        expected = plain_attention(own, keys[slots], values[slots], layer)
        torch.testing.assert_close(output.double(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.03)
