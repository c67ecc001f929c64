from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.attention_memory import peak_bytes, peaks
from forge.generation.embedded.kv_cache import KVCache
from forge.models.attention import Layer, PackedAttention
from forge.models.packing import MicroBatch
from tests.models.masks import visible_in

GPU = pytest.mark.gpu
PLACES = [
    pytest.param("cpu", torch.float32, id="cpu-float32"),
    pytest.param("cpu", torch.bfloat16, id="cpu-bfloat16"),
    pytest.param("cuda", torch.float32, id="cuda-float32", marks=GPU),
    pytest.param("cuda", torch.bfloat16, id="cuda-bfloat16", marks=GPU),
]
HEADS = 4


def inputs(queries, keys, device="cpu", dtype=torch.float32, widths=(16, 16)):
    """Query, key, value and sinks. The sinks range from negligible to most of the softmax."""
    torch.manual_seed(0)
    shapes = (queries, HEADS, widths[0]), (keys, 2, widths[0]), (keys, 2, widths[1])
    tensors = [*(torch.randn(1, *shape).transpose(1, 2) for shape in shapes), torch.linspace(-1, 6, HEADS)]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def eager(query, key, value, layer, visible):
    key, value = (tensor.double().repeat_interleave(HEADS // tensor.shape[1], 1) for tensor in (key, value))
    scores = query.double() @ key.mT * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    scores = scores.masked_fill(~visible.to(scores.device), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.double().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : key.shape[2]] @ value).transpose(1, 2)


def assert_same_with_gradients(output, expected, tensors):
    upstream = torch.randn_like(output)
    ours, theirs = (
        [result, *torch.autograd.grad(result, tensors, upstream.to(result.dtype), materialize_grads=True)]
        for result in (output, expected)
    )
    tolerance = 1e-5 if output.dtype == torch.float32 else 3e-2
    for name, one, other in zip(("output", "query", "key", "value", "sinks"), ours, theirs, strict=True):
        assert one.shape == other.shape
        assert (one - other).abs().max() <= tolerance * max(1, other.abs().max()), name


def tree():
    """Spans of one token and of several tiles, behind no prefix, a short one, and one that is itself in two spans."""
    batch = MicroBatch()
    prompt = batch.append([0] * 300).places
    branch = batch.append([0] * 270, prompt).places
    batch.append([0], prompt)
    batch.append([0] * 40, branch[:310])
    batch.append([0] * 9, prompt[:2])
    batch.append([0] * 5)
    return batch


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"window": 1},
        {"sinks": True},
        {"sinks": True, "window": 7},
        {"sinks": True, "window": 290, "widths": (64, 64)},
        {"softcap": 1.5},
        {"softcap": 1.5, "sinks": True, "window": 20},
        {"sinks": True, "widths": (24, 16)},
        {"widths": (8, 16)},
        {"widths": (264, 264)},
        {"images": True},
        {"images": True, "sinks": True, "window": 7},
    ],
    ids=str,
)
def test_packed_attention_and_its_gradients_equal_eager_attention(case, device, dtype):
    batch = tree()
    *tensors, sinks = inputs(len(batch), len(batch), device, dtype, case.get("widths", (16, 16)))
    layer = Layer(tensors[0].shape[-1] ** -0.4, case.get("window"), case.get("softcap"))
    if case.get("sinks"):
        layer = replace(layer, sinks=sinks)
    if case.get("images"):
        blocks = torch.full([len(batch)], -1, device=device)
        blocks[3:280], blocks[280:300], blocks[320:330], blocks[-5:] = range(4)
        layer = replace(layer, blocks=blocks)
    output = PackedAttention(batch.spans, torch.device(device))(*tensors, layer)
    assert_same_with_gradients(
        output, eager(*tensors, layer, visible_in(batch, layer.window, layer.blocks)), [*tensors, sinks]
    )


def test_a_token_that_sees_only_itself_gives_its_query_and_key_no_gradient():
    """A soft cap takes a CPU to the kernel that a GPU has for float32."""
    batch = MicroBatch()
    for _ in range(20):
        batch.append([0])
    query, key, value, _ = inputs(20, 20, widths=(64, 64))
    output = PackedAttention(batch.spans, query.device)(query, key, value, Layer(0.2, softcap=50))
    output.backward(torch.randn_like(output))
    assert value.grad.all() and not query.grad.any() and not key.grad.any()


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_sinks_are_right_when_every_span_is_one_token(device, dtype):
    """The flash kernel then trades its heads for queries, which the layout of its log-sum-exp must not show."""
    batch, places = MicroBatch(), np.zeros(0, int)
    for _ in range(5):
        places = batch.append([0], places).places
    *tensors, sinks = inputs(5, 5, device, dtype)
    layer = Layer(0.5, sinks=sinks)
    output = PackedAttention(batch.spans, torch.device(device))(*tensors, layer)
    assert_same_with_gradients(
        output, eager(*tensors, layer, visible_in(batch, layer.window, layer.blocks)), [*tensors, sinks]
    )


@pytest.mark.parametrize(
    ("case", "device", "dtype"),
    [
        *((case, "cpu", torch.float32) for case in ("plain", "window", "sinks", "soft cap", "delta net", "Mamba-2")),
        *(pytest.param(case, "cuda", torch.float32, marks=GPU) for case in ("plain", "sinks")),
        *(pytest.param(case, "cuda", torch.bfloat16, marks=GPU) for case in ("sinks", "soft cap", "wide heads")),
    ],
    ids=str,
)
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(case, device, dtype):
    short, long = peaks(case, 768, device, dtype)
    assert 2 * short < long <= 10 * short


@torch.no_grad()
def test_the_embedded_engine_prefills_in_linear_memory():
    def peak(tokens):
        *tensors, sinks = inputs(tokens, tokens)
        spans = [MicroBatch().append([0] * tokens)]
        attention, _ = KVCache(torch.device("cpu")).prefill(spans, spans, tokens)
        return peak_bytes(lambda: attention(*tensors, Layer(1.0, sinks=sinks)), "cpu")

    assert peak(3000) <= 10 * peak(300)


def test_a_window_costs_only_what_it_sees():
    def flops(tokens):
        with FlopCounterMode(display=False) as counter:
            attention = PackedAttention([MicroBatch().append([0] * tokens)], torch.device("cpu"))
            attention(*inputs(tokens, tokens)[:3], Layer(1.0, window=16, softcap=5.0)).sum().backward()
        return counter.get_total_flops()

    assert 0 < flops(2048) < 4.2 * flops(512)
