"""Every dispatcher, with both ways to compute the experts, against a dense formula under any routing."""

import time
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings

from forge.errors import InputError, RunError
from forge.moe import kernels
from forge.moe.choice import _trial, build_dispatcher
from forge.moe.exchange import PeerTimeoutError
from forge.moe.fused import FusedDispatcher
from tests.moe.library import let_ranks_share_a_gpu, skip_without_the_library
from tests.moe.routing import Case, cases, check_layer, drawn
from tests.ranks import on_ranks

# Where there is a GPU the kernels are compiled for it, and otherwise interpreted.
ON_GPU = not kernels.interpreted()
DEVICE = "cuda" if ON_GPU else "cpu"
# So that `-m gpu` runs every test of the kernels where there is one.
pytestmark = KERNEL_MARKS = [pytest.mark.gpu] if ON_GPU else []


def build(name, layout):
    if name.startswith("hosts_of_"):
        return FusedDispatcher(layout, ranks_per_host=int(name[-1]))
    if name.startswith("deepep"):
        let_ranks_share_a_gpu()
    return build_dispatcher(name.removesuffix("+low_latency"), layout, low_latency=name.endswith("+low_latency"))


@pytest.mark.parametrize("name", ["torch", "fused"])
@settings(max_examples=40)
@given(cases(1))
def test_one_rank_equals_the_dense_formula(name, case):
    layout = case.layout(None, DEVICE)
    check_layer(build(name, layout), layout, case)


def check_all(world, plan, dtype=torch.float32, tolerance=1e-5):
    """Dispatchers are used again, as layers use them, so they meet what earlier calls left in their buffers."""
    built = {}
    for name, case in plan:
        layout = case.layout(dist.group.WORLD, world.device, dtype, max_tokens=13, timeout_s=120)
        if (name, layout) not in built:
            built[name, layout] = build(name, layout)
        check_layer(built[name, layout], layout, case, tolerance)
    return len(plan)


@pytest.mark.actors
@pytest.mark.parametrize(
    ("ranks", "examples"),
    [
        (2, {"torch": 40, "fused": 10, "fused+low_latency": 4, "hosts_of_1": 4}),
        (3, {"torch": 40, "fused": 3}),
        (4, {"fused": 2, "hosts_of_2": 5}),
    ],
)
def test_several_ranks_equal_the_dense_formula(ranks, examples):
    plan = [(name, case) for name, count in examples.items() for case in drawn(ranks, count)]
    assert on_ranks(ranks, check_all, plan, gpu=ON_GPU) == [len(plan)] * ranks


def equal_torch(dispatcher, layout):
    torch.testing.assert_close(_trial(dispatcher, layout), _trial(build("torch", layout), layout), atol=0, rtol=0)


def replay_with_new_routing(dispatcher, layout, length):
    """The inputs are small integers, so that no sum is rounded."""
    count, like = layout.num_experts, {"device": layout.device, "dtype": layout.dtype}
    tokens, weights = (torch.zeros(length, width, **like) for width in (layout.hidden, 3))
    experts = torch.arange(3, device=layout.device).repeat(len(tokens), 1)

    def round_trip(dispatcher):
        work = dispatcher.dispatch(tokens, experts, weights)
        index = torch.arange(len(work.rows), device=layout.device)
        owners = torch.searchsorted(work.counts.cumsum(0), index, right=True)
        rows = work.rows * (layout.own.start + owners[:, None] + 1)
        return work.counts, dispatcher.combine(rows, work.route, work.weights)

    round_trip(dispatcher)  # Compiles the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = round_trip(dispatcher)
    torch.manual_seed(layout.rank)
    for popularity in (0, -100 * torch.arange(count), torch.rand(count)):  # The second sends all to rank 0.
        tokens.random_(-2, 3), weights.random_(1, 3)
        experts.copy_((torch.rand(len(tokens), count) + popularity).topk(3).indices)
        graph.replay()
        dispatcher.check()
        torch.testing.assert_close(results, round_trip(build("torch", layout)), atol=0, rtol=0)

    if layout.ranks > 1:  # Alone, `fused` has no buffer to outgrow.
        with pytest.raises(RunError, match="sized for 64 tokens a rank, and got"):
            dispatcher.dispatch(*(tensor.repeat(2, 1) for tensor in (tokens, experts, weights)))


def in_bfloat16(world, name, cases):
    """One dispatcher does it all, as HybridEP compiles its kernels anew for each."""
    layout = cases[0].layout(dist.group.WORLD, world.device, torch.bfloat16, max_tokens=64, timeout_s=300)
    dispatcher = build(name, layout)
    for case, checked in product(cases, (dispatcher, build("torch", layout))):
        check_layer(checked, layout, case, tolerance=0.03)
    if name.endswith("+low_latency"):
        for length in (37, layout.max_tokens):
            replay_with_new_routing(dispatcher, layout, length)
    else:
        equal_torch(dispatcher, layout)
    return True


@pytest.mark.gpu
@pytest.mark.actors
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("mode", ["", "+low_latency"])
@pytest.mark.parametrize("name", ["fused", "deepep", "hybridep"])
def test_bfloat16_on_a_gpu_is_close_to_the_dense_formula_and_equals_torch_also_from_a_graph(name, mode, ranks):
    skip_without_the_library(name, ranks)
    chosen = [Case((13, 0, 7, 1)[:ranks], backend="torch_mm"), Case((9,) * ranks, skew=100), *drawn(ranks, 4)]
    cases = [replace(case, experts_a_rank=4, top_k=3, hidden=512) for case in chosen]
    assert on_ranks(ranks, in_bfloat16, name + mode, cases, gpu=True) == [True] * ranks


def wait_for_a_silent_rank(world):
    layout = Case((1,) * world.size).layout(dist.new_group(), world.device, max_tokens=4, timeout_s=3)
    tokens, weights = torch.ones(1, layout.hidden, device=world.device), torch.ones(1, 2, device=world.device)
    messages = []
    for name in ("fused", "fused+low_latency", "torch"):
        dist.barrier()
        dispatcher = build(name, layout)
        if world.rank != 1:
            with pytest.raises(PeerTimeoutError) as caught:
                dispatcher.dispatch(tokens, weights.long(), weights)
                dispatcher.check()
            messages.append(str(caught.value))
    dist.barrier()
    if world.rank == 1:  # A process cannot end while gloo waits, so the last exchange is answered after all.
        counts = torch.zeros(world.size, 2, dtype=torch.long, device=world.device)
        dist.all_to_all_single(counts.clone(), counts, group=layout.group)
    time.sleep(0.2)
    return messages


@pytest.mark.actors
def test_a_peer_that_never_answers_is_named():
    results = on_ranks(3, wait_for_a_silent_rank, gpu=ON_GPU)
    for rank in (0, 2):
        assert [text.partition(" in an")[0] for text in results[rank]] == [f"rank {rank} waited 3 s for rank 1"] * 3


def test_fused_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="fused cannot be used: it runs on GPUs"):
        build_dispatcher("fused", Case((1,)).layout(None))
