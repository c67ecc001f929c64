import json

import pytest

from benchmarks.shapes import MODELS
from forge.cluster.hosts import Gpu, Host
from forge.planning.placement import place
from forge.planning.shape import read_shape
from forge.planning.tuning import Tuner
from tests import tiny

GIB = 1 << 30
WORK = ("prompts_per_step=16", "group_size=8", "max_res_tokens=512", "loss.beta=0.04", "steps=500")


@pytest.fixture
def tuned(tmp_path):
    def tune(*overrides, model="Qwen3-1.7B", gib=79.1, free=None, gpus=1, **host):
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
        config = tiny.config(*WORK, *overrides)
        cards = tuple(Gpu(str(n), "card", int(gib * GIB), free=free and free * GIB) for n in range(gpus))
        assignment = place(config, Host("here", host.pop("cores", 16), cards, **host), model=MODELS[model])
        return Tuner(config, read_shape(tiny.spec(str(tmp_path))), assignment).tune()

    return tune


def test_on_80_gb_two_groups_go_in_a_pass_and_the_cache_holds_a_step(tuned):
    tuning = tuned()
    trainer, engine = tuning.config.trainer, tuning.assignment.engine
    assert (trainer.compile, trainer.max_tokens_per_microbatch, trainer.activation_checkpointing) == (True, 8704, False)
    assert engine.compiled and engine.separate_worker and engine.cache_tokens > 16 * (256 + 8 * 512)
    assert tuning.config.reference.groups_per_call == 16 and "auto" not in str(vars(trainer.offload))
    assert tuning.estimate.roles["trainer"].memory.peak < tuning.trainer_bytes < 79.1 * GIB - engine.cache_bytes


@pytest.mark.parametrize("response", [512, 4096, 16384])
def test_with_less_memory_the_settings_only_get_more_frugal_and_all_fit(tuned, response):
    tunings = [tuned(f"max_res_tokens={response}", gib=gib) for gib in (140, 94, 79.1, 64, 60)]
    assert not any(tuning.estimate.excess for tuning in tunings)
    budgets = [tuning.config.trainer.max_tokens_per_microbatch for tuning in tunings]
    recomputed = [tuning.config.trainer.recomputed_blocks(28, 256 + response) for tuning in tunings]
    assert budgets == sorted(budgets, reverse=True) and recomputed == sorted(recomputed)
    assert all(tuning.assignment.engine.cache_tokens > 256 + response for tuning in tunings)


def test_only_some_blocks_are_recomputed_and_only_where_they_must_be(tuned):
    trainer = tuned("max_res_tokens=16384").config.trainer
    assert trainer.recomputed_blocks(28, 4096) == 0 < trainer.recomputed_blocks(28, 16640) < 28
    assert 0 < tuned("trainer.max_tokens_per_microbatch=17408").config.trainer.activation_checkpointing < 28


def test_what_other_programs_hold_of_a_gpu_is_left_to_them(tuned):
    assert tuned(gib=140, free=70).config == tuned(gib=70).config != tuned(gib=140).config


def test_moments_are_rounded_and_then_offloaded_only_where_nothing_else_fits(tuned):
    def savings(gib, **host):
        tuning = tuned(gib=gib, **host)
        trainer = tuning.config.trainer
        return trainer.optimizer.moments_dtype, trainer.offload.state, not tuning.estimate.excess

    assert savings(56, memory=128 * GIB) == ("float32", False, True)
    assert savings(48, memory=128 * GIB) == ("bfloat16", False, True)
    assert savings(32, memory=128 * GIB) == ("float32", True, True)
    assert savings(32, memory=16 * GIB)[1:] == (False, False)


@pytest.mark.parametrize(
    ("overrides", "host", "why"),
    [(["steps=20"], {}, "too short"), ([], {"compiles": False}, "C compiler"), ([], {"gpus": 0}, "no GPU")],
)
def test_compiling_is_left_out_with_the_reason(tuned, overrides, host, why):
    tuning = tuned(*overrides, **host)
    assert tuning.config.trainer.compile is False and why in tuning.assignment.reasons["trainer.compile"]


@pytest.mark.parametrize(
    ("overrides", "host", "why"),
    [
        ([], {}, "true"),
        ([], {"gpus": 0}, "false, as the policy does not run on the trainer's GPUs"),
        ([], {"gpus": 3}, "false, as the policy does not run on the trainer's GPUs"),
        (["max_policy_age=0"], {}, "false, as nothing is sampled"),
        (["environment.fn=game.py:play"], {}, "false, as the environment"),
        (["policy.engine=torch"], {}, "false, as this engine"),
        ([], {"model": "Qwen3-0.6B"}, "false, as this engine, model"),
        ([], {"cores": 4}, "false, as this engine, model or host"),
    ],
)
def test_the_policy_pauses_only_where_it_and_the_trainer_each_fill_the_same_gpu(tuned, overrides, host, why):
    tuning = tuned(*overrides, **host)
    assert tuning.config.policy.pause_for_training is (why == "true")
    assert tuning.assignment.reasons["policy.pause_for_training"].startswith(why)


def test_vllm_is_compiled_with_lora_only_when_the_user_asks(tuned):
    chosen, asked = tuned("trainer.lora.rank=8"), tuned("trainer.lora.rank=8", "trainer.compile=true")
    assert chosen.config.trainer.compile and not chosen.assignment.engine.compiled and asked.assignment.engine.compiled


def test_ranks_save_collectives_where_there_is_room(tuned):
    small, large = (tuned("actors.trainer.procs=4", model=m, gpus=8).config.trainer for m in ("Qwen3-1.7B", "Qwen3-8B"))
    assert (small.defer_fsdp_grad_sync, small.reshard_after_forward) == (True, False)
    assert (large.defer_fsdp_grad_sync, large.reshard_after_forward) == (False, True)


def test_every_value_that_the_user_gives_wins(tuned):
    given = {
        "trainer.compile": "false",
        "trainer.max_tokens_per_microbatch": "1000",
        "trainer.activation_checkpointing": "3",
        "trainer.defer_fsdp_grad_sync": "true",
        "trainer.reshard_after_forward": "false",
        "trainer.offload.state": "true",
        "trainer.optimizer.moments_dtype": "bfloat16",
        "policy.max_batch_size": "24",
        "policy.pause_for_training": "false",
        "reference.groups_per_call": "2",
    }
    engine_args = "policy.engine_args={distributed_executor_backend: uni, gpu_memory_utilization: 0.25}"
    assignment = tuned(*map("=".join, given.items()), engine_args, gib=80).assignment
    assert {key: assignment.reasons[key] for key in given} == {key: f"{v}, as configured" for key, v in given.items()}
    assert (assignment.engine.cache_bytes, assignment.engine.separate_worker) == (20 * GIB, False)
