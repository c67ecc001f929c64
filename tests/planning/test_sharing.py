import json

import pytest

from benchmarks.shapes import MODELS
from forge.cluster.hosts import Gpu, Host
from forge.errors import InputError
from forge.planning.placement import place
from forge.planning.shape import read_shape
from forge.planning.tuning import tuner_for
from tests import tiny

GIB = 1 << 30
LORA = "trainer.lora.rank=32"


def placed(*overrides, model="Qwen3-8B", gpus=1, memory=512 * GIB):
    host = Host("here", 16, tuple(Gpu(str(n), "card", int(79.1 * GIB)) for n in range(gpus)), memory=memory)
    config = tiny.config("prompts_per_step=16", "group_size=8", *overrides)
    return config, place(config, host, model=MODELS[model])


@pytest.fixture
def tuner(tmp_path):
    def tuner(model, *overrides, **host):
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
        config, placement = placed(*overrides, model=model, **host)
        return tuner_for(config, read_shape(tiny.spec(str(tmp_path))), placement)

    return tuner


@pytest.mark.parametrize(
    ("gpus", "override"),
    [(1, "init=random"), (1, "policy.engine=torch"), (1, "services.policy.num_replicas=2"), (0, "loss.beta=0.1")],
)
def test_roles_on_one_device_share_the_base(gpus, override):
    assert placed(LORA, override, gpus=gpus)[1].engine.shares_base
    assert not placed(LORA, override, "trainer.lora.share_base=false", gpus=gpus)[1].engine.shares_base
    assert not placed(override, gpus=gpus)[1].engine.shares_base


@pytest.mark.parametrize(
    ("override", "where", "why"),
    [
        ("seed=0", {"gpus": 2}, "not on one device"),
        ("services.policy.with_gpus=false", {}, "not on one device"),
        ("actors.trainer.procs=2", {}, "shard the weights"),
        ("trainer.offload.state=true", {}, "elsewhere"),
        ("trainer.lora.sync=merged", {}, "merged weights"),
        ("trainer.lora.rank=512", {}, "ranks up to 256"),
        ("policy.quantization=fp8", {}, "quantized"),
        ("policy.engine_args.cpu_offload_gb=4", {}, "cpu_offload_gb"),
        ("policy.engine=vllm", {"gpus": 0}, "repacks"),
        ("policy.engine=torch", {"model": "Qwen3-30B-A3B"}, "only llama"),
    ],
)
def test_otherwise_each_keeps_its_own_and_the_plan_says_why(override, where, why):
    _, placement = placed(LORA, override, **where)
    assert not placement.engine.shares_base and why in placement.reasons["trainer.lora.share_base"]
    with pytest.raises(InputError, match=f"share_base=true, but .*{why}"):
        placed(LORA, override, "trainer.lora.share_base=true", **where)


def test_32b_fits_in_80_gb_only_with_one_base_and_its_cache_holds_a_group(tuner):
    work = (LORA, "max_req_tokens=1024", "max_res_tokens=3072")
    assert tuner("Qwen3-32B", *work, "trainer.lora.share_base=false", "trainer.offload.state=false").least().excess
    tuning = tuner("Qwen3-32B", *work).tune()
    trainer, cache = tuning.config.trainer, tuning.assignment.engine.cache_tokens
    assert not tuning.estimate.excess and cache >= 1024 + 8 * 3072 and trainer.offload.state is False
    # The base is not torch's, so it must not count towards torch's limit.
    assert 4 * GIB < tuning.trainer_bytes < 18 * GIB - tuning.assignment.engine.cache_bytes


def test_the_plan_says_when_a_saving_is_needed_but_the_host_has_no_known_memory(tuner):
    tuning = tuner("Qwen3-32B", LORA, "max_req_tokens=1024", "max_res_tokens=3072", memory=0).tune()
    assert tuning.assignment.engine.cache_tokens < 1024 + 8 * 3072
    assert "not known to have the memory" in tuning.assignment.reasons["trainer.offload.activations"]


@pytest.mark.parametrize("work", [("max_res_tokens=3072",), ("max_res_tokens=30000", "group_size=16")])
def test_a_base_that_leaves_room_costs_no_saving(tuner, work):
    config = tuner("Qwen3-8B", LORA, "max_req_tokens=1024", *work).tune().config
    assert (config.trainer.optimizer.moments_dtype, config.trainer.offload.activations) == ("float32", False)
    assert config.policy.max_batch_size >= 256


def test_a_run_that_fits_only_with_its_state_offloaded_does_not_share(tuner):
    work = ("trainer.lora.rank=96", "max_req_tokens=256", "max_res_tokens=512")
    assert tuner("Qwen3-32B", *work, "trainer.lora.share_base=true").least().excess
    tuning = tuner("Qwen3-32B", *work).tune()
    assert tuning.config.trainer.offload.state and not tuning.estimate.excess
    assert not tuning.assignment.engine.shares_base
