"""Small models of each family train with vLLM on a GPU, whose kernels and CUDA graphs no test on a CPU reaches."""

import pytest

from tests.generation.vllm_families import SIZES, kernels_at_hand, save_family
from tests.run.command import Command, tiny_config

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.actors]

LIMIT = 2e-3
ON_POLICY = ("policy.engine=vllm", "max_policy_age=0", "eval.path=null", "trainer.compile=false")
SMALL = (
    "max_res_tokens=48",
    "group_size=8",
    "policy.max_batch_size=32",
    "policy.engine_args.kv_cache_memory_bytes=268435456",
)
WITH_EXPERTS = ("qwen3_5_moe", "gpt_oss", "gemma4_moe", "nemotron3_nano", "glm4_moe_lite", "deepseek_v3", "moonlight")


def on_policy_metrics(tmp_path, name, *overrides):
    config = tiny_config(tmp_path, save_family(name, tmp_path / "model", initializer_range=0.04))
    overrides += tuple(f"policy.engine_args.{key}={value}" for key, value in kernels_at_hand(name).items())
    with Command(config, tmp_path / "run", *ON_POLICY, *SMALL, *overrides, "trainer.optimizer.lr=6e-3") as run:
        rows = run.finish().metrics()[1:]
    errors, moved = ([row[f"rl_trainer/{key}"] for row in rows] for key in ("gen_kl_error", "kl"))
    print(f"gen_kl_error {errors}, KL to the starting model {moved}")
    assert len(errors) == 5 and max(errors) < LIMIT
    # So weights that were only one update old would be far over the limit.
    assert moved[1] > 5 * LIMIT
    return rows


@pytest.mark.parametrize("name", SIZES)
def test_a_family_stays_on_policy_while_its_weights_move_far(tmp_path, name):
    on_policy_metrics(tmp_path, name)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_trainer_replays_the_experts_that_vllm_chose(tmp_path, name):
    rows = on_policy_metrics(tmp_path, name, "trainer.router_replay=true")
    rerouted = [row["moe/rerouted_fraction"] for row in rows]
    print(f"rerouted {rerouted}")
    # In bfloat16 some choices differ; with experts of the wrong tokens or layers, most would.
    assert 0 < max(rerouted) < 0.15
