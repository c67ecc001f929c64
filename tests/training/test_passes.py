"""Running out of memory, planted at each place in a pass, leaves the gradient as it was."""

from itertools import count

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode

from forge.config.schema import TrainerConfig
from forge.errors import MicroBatchTooLarge, RunError
from forge.observability import metrics
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of

ALONE = World(0, 1, torch.device("cpu"))
SETTINGS = ("loss.beta=0.3", "policy.sampling_params.temperature=0.7", "trainer.max_tokens_per_microbatch=20")
# A module, whether in its backward pass, and at which of its calls.
PLACES = [
    (module, backward, call)
    for module in ("model.layers.0.mlp", "model.layers.1.mlp", "model.norm")
    for backward in (False, True)
    for call in (0, 1)
]
can_rejoin = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this torch cannot leave a pass")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory, as planted")


def plant(lm, name, backward, call):
    calls = count()

    def hook(_, inputs, output):
        if next(calls) == call:
            output.register_hook(out_of_memory) if backward else out_of_memory()

    return lm.model.get_submodule(name).register_forward_hook(hook)


def despite_failures(world, folder, groups, overrides, dtype="float32", places=PLACES):
    """The gradients and the count of splits, for a failure on the last rank at each place."""
    results = []
    for place in places:
        trainer = Trainer(tiny.config(*SETTINGS, *overrides), tiny.spec(folder, dtype), world)
        if world.rank == world.size - 1:
            plant(trainer.lm, *place)
        trainer.backward(groups)
        results.append((gradients_of(trainer, world), metrics.drain().results().get("faults/count_microbatch_splits")))
    return results


def check(results, folder, groups, **tolerance):
    expected = plain.dapo_backward(plain.load(folder), groups, temperature=0.7, beta=0.3)[1]
    for actual, splits in results:
        plain.assert_same_tensors(actual, expected, **tolerance)
        assert splits == 1


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_the_gradient_is_unchanged_on_one_rank(model_folder, architecture):
    folder = model_folder(architecture)
    check(despite_failures(ALONE, folder, tiny.groups(), ()), folder, tiny.groups())


@pytest.mark.actors
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_gradient_is_unchanged_in_bfloat16(model_folder, gpu):
    groups = plain.on_policy(plain.load(folder := model_folder()), tiny.groups(), 0.7)
    check(on_ranks(1, despite_failures, folder, groups, (), "bfloat16", gpu=gpu)[0], folder, groups, tolerance=0.06)


def in_each_layout(world, folder, layouts):
    return [result for layout in layouts for result in despite_failures(world, folder, tiny.groups(), layout)]


@can_rejoin
@pytest.mark.actors
def test_the_gradient_is_unchanged_when_one_of_two_ranks_fails(model_folder):
    layouts = [
        (),
        ("trainer.defer_fsdp_grad_sync=true", "trainer.reshard_after_forward=false"),
        ("trainer.parallelism.dp_replicate=2",),
    ]
    check(on_ranks(2, in_each_layout, folder := model_folder(), layouts)[0], folder, tiny.groups())


def with_split_experts(world, folder):
    trainer = Trainer(tiny.config(*SETTINGS, "trainer.parallelism.ep=2"), tiny.spec(folder), world)
    plant(trainer.lm, "model.norm", False, 0)
    with pytest.raises(MicroBatchTooLarge) as raised:
        trainer.backward(tiny.groups())
    return raised.value.tokens


@pytest.mark.actors
def test_ranks_that_exchange_tokens_ask_for_a_restart_with_half_the_tokens(model_folder):
    assert all(0 < budget <= 10 for budget in on_ranks(2, with_split_experts, model_folder("qwen3_moe")))


def test_a_sequence_that_cannot_be_split_recomputes_and_one_that_never_fits_is_named(model_folder):
    groups, folder = [tiny.group(5, [12])], model_folder()
    trainer = Trainer(tiny.config(*SETTINGS), tiny.spec(folder), ALONE)
    last = trainer.lm.model.model.layers[-1]
    with last.register_forward_pre_hook(lambda *_: None if trainer.lm.recomputed_blocks else out_of_memory()):
        trainer.backward(groups)
    check([(gradients_of(trainer, ALONE), metrics.drain().results()["faults/count_microbatch_splits"])], folder, groups)
    last.register_forward_pre_hook(out_of_memory)
    with pytest.raises(RunError, match="one sequence of 16 tokens runs out of memory"):
        trainer.backward(groups)


def scored_despite_a_failure(world, folder):
    reference = Reference(tiny.config(*SETTINGS), tiny.spec(folder), world)
    if world.rank == 0:
        plant(reference._lm, "model.layers.0.mlp", False, 1)
    return reference.score(tiny.groups()), metrics.drain().results().get("faults/count_microbatch_splits")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.actors, can_rejoin])])
def test_the_reference_splits_too(model_folder, ranks):
    model = plain.load(folder := model_folder())
    groups, splits = (
        scored_despite_a_failure(ALONE, folder) if ranks == 1 else on_ranks(2, scored_despite_a_failure, folder)[0]
    )
    assert splits == 1
    plain.assert_scored(model, groups, 0.7)


def under_a_real_limit(world, folder, groups):
    results = []
    for limited in (False, True):
        config = tiny.config(*SETTINGS, "trainer.max_tokens_per_microbatch=100000")
        trainer = Trainer(config, tiny.spec(folder), world)
        torch.cuda.empty_cache()
        if limited:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(0.5 * torch.cuda.max_memory_allocated() / total)
        torch.cuda.reset_peak_memory_stats()
        trainer.backward(groups)
        results.append((gradients_of(trainer, world), metrics.drain().results().get("faults/count_microbatch_splits")))
    return results


@pytest.mark.gpu
def test_the_gradient_is_unchanged_when_a_gpu_really_runs_out(model_folder):
    groups = [tiny.group(50, [400] * 8, seed) for seed in range(16)]
    (expected, none), (actual, splits) = on_ranks(1, under_a_real_limit, model_folder(), groups, gpu=True)[0]
    assert not none and splits
    plain.assert_same_tensors(actual, expected)


@pytest.mark.parametrize(
    ("asked", "tokens", "blocks"),
    [(False, 9000, 0), (True, 10, 28), (0, 1000, 0), (0, 2000, 14), (7, 1000, 7), (7, 3000, 21), (99, 10, 28)],
)
def test_a_long_sequence_recomputes_in_proportion(asked, tokens, blocks):
    config = TrainerConfig(max_tokens_per_microbatch=1000, activation_checkpointing=asked)
    assert config.recomputed_blocks(28, tokens) == blocks


class CountingReads(TorchDispatchMode):
    reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.reads += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return function(*args, **kwargs or {})


def test_no_micro_batch_waits_for_a_value_from_the_device(model_folder):
    reads = []
    for tokens in (1000, 10):
        config = tiny.config(*SETTINGS, f"trainer.max_tokens_per_microbatch={tokens}")
        trainer = Trainer(config, tiny.spec(model_folder("qwen3")), ALONE)
        with CountingReads() as counting:
            trainer.backward(tiny.groups())
        reads.append(counting.reads)
    assert reads[0] == reads[1] > 0
