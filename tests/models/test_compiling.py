"""`trainer.compile` against the same references as the plain trainer. Each test compiles in a process of its own."""

import pytest
import torch
import torch._inductor.config
from torch._dynamo.utils import counters

from forge.errors import InputError
from forge.models.loading import blocks_of
from forge.models.packing import MicroBatch
from forge.observability import metrics
from forge.planning.activations import Activations
from forge.planning.shape import read_shape
from forge.planning.workload import Workload
from forge.training.reference import Reference
from tests import plain, tiny
from tests.models import test_lora
from tests.moe import test_replay
from tests.ranks import on_ranks
from tests.trainers import Trainer
from tests.training.test_trainer import SETTINGS, every_case, expected_gradients, gradients

pytestmark = pytest.mark.actors
COMPILE, SMALL = "trainer.compile=true", "trainer.max_tokens_per_microbatch=17"
RECOMPUTE = "trainer.activation_checkpointing=true"
# In float32 a GPU must be as exact as a CPU.
DEVICES = [pytest.param(False, marks=pytest.mark.large), pytest.param(True, marks=pytest.mark.gpu)]


def graphs():
    return counters["stats"]["unique_graphs"]


def with_counts_of_graphs(world, folder):
    # On a CPU, torch sums thousands of tokens with other code than hundreds.
    settings = (COMPILE, "trainer.max_tokens_per_microbatch=512")
    trainer = Trainer(tiny.config(*SETTINGS, *settings), tiny.spec(folder), world)
    counts = [graphs()]
    for groups in (tiny.groups(), [tiny.group(31, [9, 4])], [tiny.group(90, [70] * 3)]):
        trainer.backward(groups)
        counts.append(graphs())
    return gradients(world, folder, tiny.groups(), *settings), counts


def test_gradients_equal_a_padded_reference_and_no_step_compiles_anything(model_folder):
    ((actual, counts),) = on_ranks(1, with_counts_of_graphs, folder := model_folder("qwen3"))
    plain.assert_same_tensors(actual, expected_gradients(folder, tiny.groups()))
    assert counts[0] == counts[-1] > 0


def kept_over_planned(world, folder, *settings):
    config, spec = tiny.config(COMPILE, *settings), tiny.spec(folder, "bfloat16")
    lm, tokens, kept = Trainer(config, spec, world).lm, 37, {}

    def keep(tensor):
        if tokens in tensor.shape:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    last, hooks = [*blocks_of(lm)][-1], torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    last.register_forward_pre_hook(lambda *_: hooks.__enter__())
    last.register_forward_hook(lambda *_: hooks.__exit__())
    lm(MicroBatch().add([7] * 10, [[8] * (tokens - 9)]), 1.0)
    shape, work = read_shape(spec), Workload(tokens, tokens, tokens, tokens, accumulates=False)
    planned = Activations(shape, work, config.trainer.lora, 2, on_gpu=False, fused_experts=False, compiled=True)
    return sum(kept.values()) / planned.saved(*shape.blocks)


@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.large)])
def test_a_block_keeps_what_the_plan_says_and_so_no_input_of_its_feed_forward_layer(model_folder, rank):
    folder = model_folder("qwen3", intermediate_size=512)
    assert on_ranks(1, kept_over_planned, folder, f"trainer.lora.rank={rank}") == [pytest.approx(1, abs=0.06)]


def uncompiled_and_without_a_compiler(world, unpackable, folder):
    actual = gradients(world, unpackable, tiny.groups(), COMPILE)
    assert graphs() == 0 and "trainer.compile does not apply" in str(metrics.drain())
    torch._inductor.config.cpp.cxx, torch._inductor.config.force_disable_caches = ("/absent/g++",), True
    with pytest.raises(InputError, match=r"trainer\.compile=true, but .*/absent/g\+\+"):
        Trainer(tiny.config(COMPILE), tiny.spec(folder), world)
    return actual


def test_what_cannot_be_compiled_is_said_plainly(model_folder):
    (actual,) = on_ranks(1, uncompiled_and_without_a_compiler, folder := model_folder("rwkv"), model_folder())
    plain.assert_same_tensors(actual, expected_gradients(folder, tiny.groups()))


@pytest.mark.parametrize("gpu", DEVICES)
def test_gradients_are_as_right_on_two_ranks_with_windows_caps_split_tokens_and_recomputation(model_folder, gpu):
    layouts = [(COMPILE, SMALL, RECOMPUTE), (COMPILE, "actors.trainer.procs=2", "trainer.parallelism.cp=2")]
    cases = [(model_folder("gemma2"), tiny.groups(), layout) for layout in layouts]
    for actual in on_ranks(2, every_case, cases, gpu=gpu)[0]:
        plain.assert_same_tensors(actual, expected_gradients(model_folder("gemma2"), tiny.groups()))


@pytest.mark.parametrize("gpu", DEVICES)
def test_the_reference_of_lora_has_its_adapters_off(model_folder, tmp_path, gpu):
    (case,) = test_lora.cases_of(model_folder, ("llama", COMPILE, RECOMPUTE))
    test_lora.check(case, *on_ranks(1, test_lora.outcomes, [case], tmp_path, gpu=gpu)[0])


@pytest.mark.parametrize("gpu", DEVICES)
def test_routing_is_replayed(model_folder, gpu):
    groups = test_replay.randomly_routed(folder := model_folder("qwen3_moe"), tiny.groups())
    (actual,) = on_ranks(1, every_case, [(folder, groups, (COMPILE, test_replay.REPLAY))], gpu=gpu)[0]
    plain.assert_same_tensors(actual, test_replay.forced_gradients(folder, groups))


def in_bfloat16(world, folder, groups):
    reference = Reference(tiny.config(*SETTINGS, COMPILE), tiny.spec(folder, "bfloat16"), world)
    return gradients(world, folder, groups, COMPILE, dtype="bfloat16"), reference.score(groups)[0]


@pytest.mark.parametrize("gpu", DEVICES)
def test_bfloat16_gradients_and_scores_are_close(model_folder, gpu):
    model = plain.load(folder := model_folder("qwen3"))
    groups = plain.on_policy(model, tiny.groups(), 0.7)
    ((actual, scored),) = on_ranks(1, in_bfloat16, folder, groups, gpu=gpu)
    plain.assert_same_tensors(actual, expected_gradients(folder, groups), tolerance=0.06)
    plain.assert_scored(model, [scored], 0.7, atol=0.1)
