"""A step whose groups are trained as they arrive has the gradient and the metrics of the whole batch."""

import asyncio
import pickle
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from apps.distill.main import ReverseKl
from apps.grpo.main import ALGORITHM
from forge.cluster.hosts import Gpu, Host
from forge.config.loading import load_config
from forge.observability import metrics
from forge.planning.placement import place
from forge.rl import Batch, Objective, PolicyObjective, Slot
from forge.run import streaming
from forge.run.preflight import Plan
from forge.training.world import World
from tests import plain, tiny
from tests.processes import wait_until
from tests.ranks import on_ranks
from tests.run.command import Command
from tests.trainers import Trainer, gradients_of, merged

ALONE = World(0, 1, torch.device("cpu"))
AHEAD = "rl_trainer/ahead_token_fraction"
SETTINGS = ("prompts_per_step=6", "trainer.max_tokens_per_microbatch=9")
# Forge's settings, and the reference's. Between them they have each average.
LOSSES = {
    "loss.type=dapo loss.entropy_bonus=0.2": {"kind": "dapo", "bonus": 0.2},
    "loss.type=dapo loss.mask_truncated=true": {"kind": "dapo", "mask_truncated": True},
    "loss.type=grpo loss.beta=0.3 loss.mask_truncated=true": {"kind": "grpo", "beta": 0.3, "mask_truncated": True},
    "loss.type=dr_grpo": {"kind": "dr_grpo"},
}


def batch():
    """One episode has no advantage, and one is truncated. Two groups have zero variance, among them the last."""
    first, *others = tiny.groups()
    first = first.with_each("truncated", [False, False, True, False]).with_each("advantage", [1.5, -1, -0.5, 0])
    tied = [tiny.group(6, [5, 8, 2], index).with_each("advantage", [0.0] * 3) for index in (4, 5)]
    return Batch(1, (first, tied[0], *others, tied[1]))


def outcome(trainer, world, arrivals, change=lambda batch: batch, before_part=lambda number: None):
    """The raw gradients, the metrics and the number of parts, when groups arrive one by one."""
    parts = []

    async def scatter(shards):
        before_part(len(parts))
        parts.append(trainer.accumulate(shards[world.rank]))

    async def arrive():
        for group in arrivals:
            streamer.offer(group)
            for _ in range(5):
                await asyncio.sleep(0)
        return batch()

    handle = SimpleNamespace(accumulate=SimpleNamespace(scatter=scatter))
    streamer = streaming.Streamer(trainer._config, trainer._objective, handle)
    (work,) = streamer.shard(change(asyncio.run(streamer.during(1, arrive()))))[world.rank]
    metrics.record_metric("loss", trainer.backward(work)[2], metrics.Reduce.SUM)
    row = {key: value for key, value in merged(world.gather(metrics.drain())).items() if "_perf/" not in key}
    return gradients_of(trainer, world), row, len(parts)


def trainer_for(world, folder, *overrides, dtype="float32"):
    config = tiny.config(*SETTINGS, f"actors.trainer.procs={world.size}", *overrides)
    return Trainer(config, tiny.spec(folder, dtype), world)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_is_the_references_and_the_metrics_are_the_whole_batchs(model_folder, loss):
    trainer = trainer_for(ALONE, folder := model_folder(), *loss.split())
    expected_loss, expected = plain.backward(plain.load(folder), batch().groups, **LOSSES[loss])
    whole = outcome(trainer, ALONE, ())[1]
    for order in (1, -1):
        actual, row, parts = outcome(trainer, ALONE, batch().groups[::order])
        plain.assert_same_tensors(actual, expected)
        assert parts > 1 and row.pop(AHEAD) > 0.3
        assert row == pytest.approx(whole, rel=1e-4) and row["loss"] == pytest.approx(expected_loss, rel=1e-4)


def fail_once(trainer, at_part):
    def out_of_memory(*_):
        hook.remove()
        raise torch.OutOfMemoryError("CUDA out of memory, as planted")

    def before_part(number):
        nonlocal hook
        if number == at_part:
            hook = trainer.lm.model.model.norm.register_forward_hook(out_of_memory)

    hook = None
    return before_part


@pytest.mark.parametrize("in_the_rest", [False, True])
def test_running_out_of_memory_computes_the_earlier_parts_again(model_folder, in_the_rest):
    trainer = trainer_for(ALONE, model_folder())
    expected, whole, _ = outcome(trainer, ALONE, ())
    plant = fail_once(trainer, 1)
    hooks = {"change": lambda batch: plant(1) or batch} if in_the_rest else {"before_part": plant}
    actual, row, _ = outcome(trainer, ALONE, batch().groups[::-1], **hooks)
    plain.assert_same_tensors(actual, expected)
    assert row.pop("faults/count_microbatch_splits") == 1 and row.pop(AHEAD)
    assert row == pytest.approx(whole, rel=1e-4)


def test_router_replay_counts_the_choices_of_all_parts(model_folder):
    def routed(sample):
        experts = np.random.default_rng(len(sample)).random((len(sample) - 1, 2, 4)).argsort()[..., :2]
        return (replace(sample, routing=(experts.astype(np.uint8),)),)

    own = Batch(1, tuple(group.with_each("samples", map(routed, group.samples)) for group in batch().groups))
    settings = ("trainer.router_replay=true", "trainer.max_tokens_per_microbatch=1")
    trainer = trainer_for(ALONE, model_folder("qwen3_moe"), *settings)
    expected, whole, _ = outcome(trainer, ALONE, (), lambda _: own)
    for before_part in (fail_once(trainer, None), fail_once(trainer, 2)):
        actual, row, _ = outcome(trainer, ALONE, own.groups, lambda _: own, before_part)
        plain.assert_same_tensors(actual, expected)
        assert row[AHEAD] and row["moe/rerouted_fraction"] == whole["moe/rerouted_fraction"] > 0


def in_each_layout(world, folder, dtype, layouts):
    results = []
    for layout in layouts:
        trainer = trainer_for(world, folder, "loss.beta=0.3", *layout.split(), dtype=dtype)
        whole = outcome(trainer, world, ())
        fails = not layout and world.rank == 1 and hasattr(FSDPModule, "reset_iter_state")
        results.append((whole, outcome(trainer, world, batch().groups, before_part=fail_once(trainer, fails or None))))
    return results


@pytest.mark.actors
@pytest.mark.parametrize(
    ("ranks", "dtype", "gpu"),
    [
        (2, "float32", False),
        pytest.param(2, "float32", True, marks=pytest.mark.gpu),
        pytest.param(1, "bfloat16", True, marks=pytest.mark.gpu),
    ],
)
def test_it_holds_in_each_layout(model_folder, ranks, dtype, gpu):
    layouts = ["", "loss.type=gspo", "trainer.offload.state=true", "trainer.lora.rank=4"]
    if ranks > 1:
        layouts += ["trainer.parallelism.ep=2", "trainer.parallelism.cp=2"]
        layouts += ["trainer.parallelism.dp_replicate=2 trainer.defer_fsdp_grad_sync=true"]
    folder, tolerance = (model_folder("qwen3_moe"), 1e-4) if dtype == "float32" else (model_folder(), 0.03)
    results = on_ranks(ranks, in_each_layout, folder, dtype, layouts, gpu=gpu)[0]
    for (expected, whole, _), (actual, row, parts) in results:
        plain.assert_same_tensors(actual, expected, tolerance)
        assert parts > 1 and {key: row[key] for key in whole} == pytest.approx(whole, rel=tolerance, abs=1e-6)


def with_first(batch, *groups):
    return replace(batch, groups=(*groups, *batch.groups[1:]))


CHANGES = {
    "dropped": with_first,
    "doubled": lambda batch: with_first(batch, batch.groups[0], batch.groups[0]),
    "other advantages": lambda batch: with_first(batch, batch.groups[0].with_each("advantage", [1, 2, 3, -6])),
    "in place": lambda batch: batch.groups[0].samples[0].values["logprobs"].fill(-4) or batch,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_batch_that_the_loop_has_changed_is_computed_whole(model_folder, change):
    trainer, own = trainer_for(ALONE, model_folder()), batch()
    expected, whole, _ = outcome(trainer, ALONE, (), change)
    actual, row, parts = outcome(trainer, ALONE, own.groups, lambda _: change(own))
    assert parts and row == whole and all(torch.equal(actual[name], expected[name]) for name in expected)


def test_a_step_that_is_sampled_again_forgets_its_first_groups(model_folder):
    trainer, lost = trainer_for(ALONE, model_folder()), tiny.group(4, [9, 9], 7, Slot(1, 0))
    expected = outcome(trainer, ALONE, ())[0]
    actual, row, _ = outcome(trainer, ALONE, (lost, *batch().groups))
    plain.assert_same_tensors(actual, expected)
    assert row[AHEAD]


def test_groups_wait_that_fill_no_micro_batch_or_belong_to_a_later_step(model_folder):
    later = tiny.group(4, [99, 99], 7, Slot(2, 0))
    trainer = trainer_for(ALONE, model_folder(), "trainer.max_tokens_per_microbatch=100")
    assert outcome(trainer, ALONE, (later, *batch().groups))[2] == 0


def test_the_trainer_refuses_to_add_to_parts_that_it_does_not_hold(model_folder):
    trainer = trainer_for(ALONE, model_folder())
    (work,) = trainer._own(batch(), 1)
    trainer.accumulate(work)
    with pytest.raises(ValueError, match="first 2 parts of step 1"):
        trainer.train_step([replace(work, parts_before=2)])


class OwnLoss(PolicyObjective):
    def __call__(self, output, samples, totals):
        return super().__call__(output, samples, totals) + output.logprobs.sum() / totals.groups


def plan_for(*overrides, gpus=2):
    config = tiny.config(*overrides)
    host = Host("host", 8, tuple(Gpu(str(index), "H100", 80 << 30) for index in range(gpus)))
    return Plan(ALGORITHM, config, config, None, place(config, host), {})


@pytest.mark.parametrize(
    ("overrides", "objective", "streams"),
    [
        ("max_policy_age=0", PolicyObjective, True),
        ("", ReverseKl, True),
        ("", OwnLoss, False),
        ("", Objective, False),
        ("updates_per_batch=2", PolicyObjective, False),
        ("loss.advantage_scale=batch", PolicyObjective, False),
        ("loss.average=episodes loss.entropy_bonus=0.1", PolicyObjective, False),
        ("policy.pause_for_training=true", PolicyObjective, False),
        ("max_policy_age=0 policy.engine=torch", PolicyObjective, False),
    ],
)
def test_only_a_step_that_stays_the_same_is_streamed(overrides, objective, streams):
    plan = plan_for(*overrides.split())
    assert streaming.can_stream(plan, objective(plan.config)) is streams


def test_it_pays_where_the_trainer_has_its_own_device():
    assert [streaming.pays(plan_for(gpus=gpus)) for gpus in (0, 1, 2)] == [False, False, True]


# A step's last group waits until others are trained. The trainer dies in step 2, and step 4 never becomes whole.
DISTURBED = """
import asyncio, os, pickle, sys, time
from pathlib import Path
from apps.grpo import main
from forge.run import Run, roles, streaming

score, train_step = Run.score, Run.train_step

async def late(run, group):
    slot = group.prompt.slot
    while slot.index == 2 and (slot.step >= 4 or not (FOLDER / f"ahead{slot.step}").exists()):
        await asyncio.sleep(0.01)
    return await score(run, group)

async def kept(run, batch):
    (FOLDER / f"batch{batch.step}").write_bytes(pickle.dumps(batch))
    await train_step(run, batch)

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        accumulate = self._trainer.accumulate
        self._trainer.accumulate = lambda work: (accumulate(work), note(work.step))

def note(step):
    dies = step == 2 and not (FOLDER / "ahead2").exists()
    while dies and not (FOLDER / "checkpoints/step_1").exists():
        time.sleep(0.01)
    (FOLDER / f"ahead{step}").touch()
    if dies:
        os._exit(1)

FOLDER = Path(sys.argv[2].partition("=")[2])
Run.score, Run.train_step, roles.TrainerActor, streaming.pays = late, kept, Trainer, lambda plan: True
main.launch(main.grpo)
"""


@pytest.mark.actors
@pytest.mark.parametrize(
    "engine", ["policy.engine=torch", pytest.param("policy.engine=vllm max_policy_age=0", marks=pytest.mark.vllm)]
)
def test_a_run_that_is_disturbed_in_half_accumulated_steps_takes_the_whole_batches_steps(config, tmp_path, engine):
    settings = ("loss.beta=0", "loss.entropy_bonus=0.01", "trainer.max_tokens_per_microbatch=4", "checkpoint.every=1")
    settings += ("trainer.dtype=float32", "trainer.optimizer.eps=1e-3", *engine.split())
    with Command(config, tmp_path, *settings, program=("-c", DISTURBED)) as run:
        run.wait_for_step(3)
        wait_until((tmp_path / "ahead4").exists)
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert [event["role"] for event in run.faults("failed")] == ["trainer"]
    assert (tmp_path / "checkpoints/step_3").is_dir() and [row["step"] for row in run.metrics()] == [0, 1, 2, 3]
    assert AHEAD in run.metrics()[1] and AHEAD in run.metrics()[3]

    loaded = load_config(str(config), settings)
    trainer = Trainer(loaded, tiny.spec(loaded.model), ALONE)
    for row in run.metrics()[1:]:
        trainer.train_step(pickle.loads((tmp_path / f"batch{row['step']}").read_bytes()))
        whole = metrics.drain().results()
        for name in ("grad_norm", "avg_grpo_loss", "entropy", "token_mult_prob_error"):
            assert row[f"rl_trainer/{name}"] == pytest.approx(whole[f"rl_trainer/{name}"], rel=1e-4, abs=1e-6)
