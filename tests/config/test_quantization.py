"""What follows from `policy.quantization`, with no engine."""

import json
from dataclasses import asdict

import pytest

from benchmarks.shapes import MODELS
from forge.cluster.hosts import Gpu, Host
from forge.config.keys import validate
from forge.errors import InputError
from forge.planning.placement import place
from forge.planning.shape import read_shape
from forge.planning.tuning import Tuner
from forge.run.parity import limit_of
from forge.run.resume import forbidden_changes
from tests import tiny

FP8 = "policy.quantization=fp8"
HOST = Host("here", 16, (Gpu("0", "card", 80 << 30),))


@pytest.mark.parametrize(
    ("override", "weight"),
    [
        *((f"loss.type={name}", 2) for name in ("grpo", "dapo", "dr_grpo", "gspo")),
        ("loss.max_importance_weight=5", 5),
        *((f"loss.{own}", None) for own in ("type=cispo", "type=own.py:loss", "clip_high=0.3")),
    ],
)
def test_a_loss_that_would_clip_gets_importance_weights(override, weight):
    validate(config := tiny.config(FP8, override))
    assert config.loss_for_sampler().max_importance_weight == weight
    assert config.loss == tiny.config(override).loss  # A stored config is also a base for runs without FP8.
    assert not forbidden_changes(asdict(config), tiny.config(FP8, override))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("policy.quantization=int8", "is not known"),
        ("loss.type=gspo loss.clip_low=0.001", "needs importance weights"),
        ("services.policy.with_gpus=false", "needs a GPU"),
        ("policy.engine=torch", "needs vLLM, and the engine is torch"),
        ("trainer.dtype=float32", "needs trainer.dtype=bfloat16"),
        ("policy.engine_args.quantization=fp8", "takes the place of policy.engine_args.quantization"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        validate(config := tiny.config(FP8, *overrides.split()))
        place(config, HOST)


def test_it_widens_the_parity_limit_and_cannot_change_on_resume():
    assert limit_of(tiny.config(FP8), "bfloat16", 0.01) > 4 * limit_of(tiny.config(), "bfloat16", 0.01)
    assert "policy.quantization" in forbidden_changes(asdict(tiny.config()), tiny.config(FP8))


def test_the_plan_counts_a_byte_for_each_weight_of_the_blocks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Qwen3-1.7B"]))
    shape, config = read_shape(tiny.spec(str(tmp_path))), tiny.config(FP8)
    tuning = Tuner(config, shape, place(config, HOST)).tune()
    weights = tuning.estimate.roles["policy"].memory.parts["weights"]
    assert tuning.assignment.engine.quantization == "fp8"
    assert weights == 2 * shape.parameters.total - 28 * 2048 * (4096 + 2048 + 3 * 6144)
