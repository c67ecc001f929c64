"""What the fused dispatcher promises beyond the protocol."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from forge.config.schema import BackendConfig
from forge.errors import InputError, RunError
from forge.moe import fused
from forge.moe.choice import fused_if_it_matches
from forge.moe.dispatcher import TorchDispatcher
from forge.moe.fused import FusedDispatcher
from forge.moe.kernels.rows import gather, quantize, sort_by_expert, spread
from forge.moe.kernels.swiglu import WeightedSwiglu
from forge.moe.layers import Dispatchers
from forge.observability import metrics
from tests.moe.routing import Case, check_layer
from tests.moe.test_dispatcher import DEVICE, KERNEL_MARKS, ON_GPU
from tests.ranks import on_ranks

pytestmark = KERNEL_MARKS


def test_the_layout_is_a_stable_sort_across_chunks():
    torch.manual_seed(0)
    experts, weights = torch.randint(-1, 11, (233, 3), device=DEVICE), torch.rand(233, 3, device=DEVICE)
    positions, by_row, counts = sort_by_expert(experts, weights, range(3, 8))
    own = ((experts >= 3) & (experts < 8)).flatten()
    order = torch.where(own, experts.flatten(), 99).argsort(stable=True)
    assert torch.equal(positions.flatten().long(), torch.where(own, order.argsort(), -1))
    assert torch.equal(by_row[: own.sum()], weights.flatten()[order[: own.sum()]])
    assert counts.tolist() == [(experts == expert).sum() for expert in range(3, 8)]


def test_rows_wider_than_a_tile_are_summed_in_float32():
    # In bfloat16, 256 + 1 is 256.
    rows = torch.tensor([256, 1, 1, -256], dtype=torch.bfloat16, device=DEVICE)[:, None].repeat(1, 1500)
    positions = torch.tensor([[0, 1, -1, 2, 3]], dtype=torch.int32, device=DEVICE)
    total = gather(rows, positions, rows.new_empty(1, 1500))
    assert total.unique().tolist() == [2]
    assert spread(total, positions, torch.zeros_like(rows)).unique().tolist() == [2]


def test_the_fused_activation_equals_torch_on_rows_wider_than_a_tile():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((3, 2600), (3,))]
    gate, up = inputs[0].chunk(2, dim=1)
    upstream = torch.randn_like(gate)
    outputs = WeightedSwiglu.apply(*inputs), torch.nn.functional.silu(gate) * up * inputs[1][:, None]
    actual, expected = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


def fp8_inputs():
    """Channels whose sizes differ too much for one scale, a group of zeros, and a last group that is not whole."""
    torch.manual_seed(0)
    sizes = torch.tensor([1e-4, 0, 1e3], device=DEVICE).repeat_interleave(128)[:300]
    return torch.randn(11, 300, device=DEVICE) * sizes


def test_fp8_has_a_scale_for_each_128_channels():
    tokens = fp8_inputs()
    codes, scales = quantize(tokens)
    largest = torch.stack([group.abs().amax(1) for group in tokens.split(128, dim=1)], 1)
    torch.testing.assert_close(scales, largest / 448, atol=1e-30, rtol=1e-6)
    scales = scales.repeat_interleave(128, 1)[:, :300]
    # e4m3 has three bits of mantissa, and its smallest step is 2**-9.
    torch.testing.assert_close(codes.view(torch.float8_e4m3fn).float(), tokens / scales, atol=2**-9, rtol=2**-4)


def on_two_hosts_of_two(world):
    layout = Case((11,) * 4, top_k=4, hidden=300).layout(dist.group.WORLD, world.device, max_tokens=5, timeout_s=120)
    tokens, weights = fp8_inputs().requires_grad_(), torch.ones(11, 4, device=world.device)
    # Both experts of rank 2 and of rank 3, which are the second host.
    experts = torch.arange(4, 8, device=world.device).repeat(11, 1)
    dispatcher = FusedDispatcher(layout, fp8=True, ranks_per_host=2)
    work = dispatcher.dispatch(tokens, experts, weights)
    output = dispatcher.combine(work.rows, work.route)
    output.backward(tokens.detach())
    codes, scales = quantize(tokens.detach())
    rounded = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128, 1)[:, :300]
    torch.testing.assert_close([output, tokens.grad], [4 * rounded, 4 * tokens], atol=1e-9, rtol=1e-6)

    with pytest.raises(InputError, match=r"within a host.* are on 2; .*ep=2"):
        FusedDispatcher(layout, low_latency=True, ranks_per_host=2)
    with pytest.raises(RunError, match="sized for 5 tokens a rank, and got 11"):
        FusedDispatcher(layout, low_latency=True).dispatch(tokens, experts, weights)
    return work.route.hosts.sent, int((work.route.peers.positions >= 0).sum()), len(work.rows)


@pytest.mark.actors
def test_a_token_crosses_once_to_a_host_and_once_to_a_rank_with_exact_gradients_under_fp8():
    to_hosts, to_peers, rows = zip(*on_ranks(4, on_two_hosts_of_two, gpu=ON_GPU), strict=True)
    assert to_hosts == ([0, 0, 11, 0], [0, 0, 0, 11]) * 2
    assert to_peers == (0, 0, 2 * 22, 2 * 22)
    assert rows == (0, 0, 2 * 44, 2 * 44)


def outgrow_the_buffers(world):
    fused._BLOCK_BYTES = 4096  # Rounding up would hide the overflow.
    layout = Case((1, 1), hidden=256).layout(dist.group.WORLD, world.device, timeout_s=120)
    dispatcher, tokens = FusedDispatcher(layout), torch.randn(2, 256, device=world.device, requires_grad=True)
    work = dispatcher.dispatch(tokens, torch.tensor([[0, 3]] * 2, device=world.device), tokens[:, :2].detach())
    output = dispatcher.combine(work.rows, work.route)
    check_layer(dispatcher, layout, Case((3, 20), hidden=256))
    output.backward(tokens.detach())
    return torch.equal(tokens.grad, 2 * tokens)


def round_trip_with_no_deadline(world):
    tokens, experts = torch.ones(1, 8, device=world.device), torch.tensor([[0, 1]], device=world.device)
    dispatcher = Dispatchers(BackendConfig("fused", dispatch_timeout_s=1e12), dist.group.WORLD, 1).get(
        2, tokens, experts
    )
    work = dispatcher.dispatch(tokens, experts, tokens[:, :2])
    return dispatcher.combine(work.rows, work.route).unique().tolist()


def outgrow_then_wait_without_end(world):
    return outgrow_the_buffers(world), round_trip_with_no_deadline(world)


@pytest.mark.actors
def test_overflow_grows_the_buffers_earlier_routes_still_work_and_a_huge_deadline_overflows_no_clock():
    assert on_ranks(2, outgrow_then_wait_without_end, gpu=ON_GPU) == [(True, [2])] * 2


def choose_with_and_without_a_fault(world):
    layout = Case((1, 1)).layout(dist.group.WORLD, world.device, timeout_s=120)
    chosen = [fused_if_it_matches(layout)]
    if world.rank == 1:
        fused.spread = lambda *arguments: spread(*arguments).flip(0)
    chosen.append(fused_if_it_matches(layout))
    return [type(dispatcher) for dispatcher in chosen], list(metrics.drain().notices)


@pytest.mark.actors
def test_auto_leaves_fused_on_every_rank_if_it_is_wrong_on_one():
    for chosen, (text,) in on_ranks(2, choose_with_and_without_a_fault, gpu=ON_GPU):
        assert chosen == [FusedDispatcher, TorchDispatcher]
        assert "auto uses torch" in text and "results differ" in text


@pytest.mark.actors
def test_every_kernel_compiles_for_hopper_without_spills_and_moves_16_bytes_at_a_time(tmp_path):
    """The interpreter accepts code that the compiler does not."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.moe.compile_kernels"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
