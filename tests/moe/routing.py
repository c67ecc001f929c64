"""Random inputs of an experts layer, and what a dense formula in one process makes of them."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forge.moe.dispatcher import Layout
from forge.moe.layers import MATMULS, Experts

INNER = 8


@dataclass(frozen=True)
class Case:
    tokens_by_rank: tuple
    experts_a_rank: int = 2
    top_k: int = 2
    skew: int = 0
    """At 100, every token goes to the same experts."""
    backend: str = "torch"
    bias: bool = False
    hidden: int = 24
    seed: int = 0

    def layout(self, group, device="cpu", dtype=torch.float32, **settings):
        count = self.experts_a_rank * len(self.tokens_by_rank)
        return Layout(count, min(self.top_k, count), self.hidden, dtype, torch.device(device), group, **settings)


def cases(ranks):
    tokens = st.tuples(*[st.integers(0, 13)] * ranks)
    sizes = (st.integers(1, 3), st.integers(1, 4), st.sampled_from([0, 1, 100]))
    return st.builds(Case, tokens, *sizes, st.sampled_from(sorted(MATMULS)), st.booleans(), seed=st.integers(0, 99))


def drawn(ranks, count):
    """Cases to send to real ranks: the empty ones, one where all go to one expert, and `count` at random."""
    found = [Case((0,) * (ranks - 1) + (tokens,), 2, 1, 100, backend) for backend in MATMULS for tokens in (0, 9)]
    settings(max_examples=count)(given(cases(ranks))(lambda case: found.append(case)))()
    return found


def gate(projected):
    return torch.nn.functional.silu(projected[..., :INNER]) * projected[..., INNER:]


def check_layer(dispatcher, layout, case, tolerance=1e-5):
    """Every rank draws all ranks' inputs, so each can work out alone what it should get."""
    torch.manual_seed(case.seed)
    count, total, hidden = layout.num_experts, sum(case.tokens_by_rank), layout.hidden
    chosen = (torch.rand(total, count) + case.skew * torch.rand(count)).topk(layout.top_k).indices
    shapes = [(total, hidden), chosen.shape, (count, 2 * INNER, hidden), (count, hidden, INNER)]
    shapes += [(count, 2 * INNER), (count, hidden)] * case.bias
    inputs = [torch.randn(shape).to(layout.dtype).double().requires_grad_() for shape in shapes]
    tokens, weights, up, down, *biases = inputs
    up_bias, down_bias = (bias[chosen] for bias in biases) if case.bias else (0, 0)
    upstream = torch.randn(total, hidden).to(layout.dtype)
    inner = gate(torch.einsum("th,tkih->tki", tokens, up[chosen]) + up_bias)
    expected = torch.einsum("tk,tkh->th", weights, torch.einsum("tki,tkhi->tkh", inner, down[chosen]) + down_bias)
    expected.backward(upstream.double())

    mine = slice(sum(case.tokens_by_rank[: layout.rank]), sum(case.tokens_by_rank[: layout.rank + 1]))
    parts = [mine, mine, *[slice(layout.own.start, layout.own.stop)] * (len(inputs) - 2)]
    own = [x.detach()[p].to(layout.device, layout.dtype).requires_grad_() for x, p in zip(inputs, parts, strict=True)]
    names = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
    flags = {"has_gate": True, "has_bias": case.bias, "is_transposed": False}
    module = SimpleNamespace(**dict(zip(names, own[2:], strict=False)), _apply_gate=gate, **flags)

    work = dispatcher.dispatch(own[0], chosen[mine].to(layout.device), own[1])
    assert work.counts.tolist() == [(chosen == expert).sum() for expert in layout.own]
    work.rows.data[work.counts.sum() :] = work.weights.data[work.counts.sum() :] = torch.nan
    rows, weights_left = Experts(module, case.backend, layout.device)(module, work)
    output = dispatcher.combine(rows, work.route, weights_left)
    output.backward(upstream[mine].to(layout.device))
    dispatcher.check()
    actual, wholes = [output, *(x.grad for x in own)], [expected, *(x.grad for x in inputs)]
    for result, whole, part in zip(actual, wholes, [mine, *parts], strict=True):
        limit = tolerance * whole.abs().max().item() if whole.numel() else 0
        torch.testing.assert_close(result.cpu().double(), whole[part], atol=limit, rtol=0, msg=lambda m: f"{case}: {m}")
