import json

import pytest
import torch

from benchmarks.shapes import MODELS
from forge.config.schema import LoraConfig
from forge.errors import InputError
from forge.models import lora
from forge.models.loading import empty_model
from forge.planning.shape import FAMILIES, built_shape, listed_shape, read_shape
from tests import families, tiny

# As transformers counts them on the meta device, from each model's published config.json.
PARAMETERS = {
    "Qwen3-0.6B": 596_049_920,
    "Qwen3-1.7B": 1_720_574_976,
    "Qwen3-32B": 32_762_123_264,
    "Qwen3-30B-A3B": 30_532_122_624,
    "DeepSeek-V3": 671_026_404_352,
}
# The publishers' totals with the vision tower, and their billions of active parameters without the embeddings.
PUBLISHED = {
    "Qwen3.5-2B": (2_213_241_664, 1.88),
    "Qwen3.5-35B-A3B": (35_107_181_936, 3),
    "gpt-oss-20b": (20_914_757_184, 3.61),
    "NVIDIA-Nemotron-3-Nano-30B-A3B": (31_577_937_344, 3.2),
    "Moonlight-16B-A3B": (15_960_108_544, 2.24 + 0.336),  # Its report leaves out the head too.
    "DeepSeek-V3": (671_026_404_352, 37),
    "DeepSeek-V4-Flash": (pytest.approx(284e9, abs=0.5e9), 13),
}
VARIANTS = [
    {},
    {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "q_lora_rank": None, "n_shared_experts": 2},
    {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "tie_word_embeddings": False},
]


def written(folder, settings, **options):
    (folder / "config.json").write_text(json.dumps(settings))
    return tiny.spec(str(folder), **options)


def small(family):
    own = tiny.ARCHITECTURES["qwen3" if family == "qwen2" else family]
    return {
        "model_type": family,
        "vocab_size": 64,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "n_shared_experts": 1,
    } | own


@pytest.mark.parametrize("name", PARAMETERS)
def test_real_models_have_exactly_their_parameters(name, tmp_path):
    assert listed_shape(written(tmp_path, MODELS[name])).parameters.total == PARAMETERS[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_total_and_active_parameters_are_the_publishers(name, tmp_path):
    shape, (total, active) = read_shape(written(tmp_path, MODELS[name], vision="trained")), PUBLISHED[name]
    assert shape.parameters.total == total and shape.active == pytest.approx(active * 1e9, rel=0.025)


def test_a_tower_is_left_out_frozen_or_trained_and_its_blocks_are_no_layers(tmp_path):
    text, whole = 1_881_825_088, PUBLISHED["Qwen3.5-2B"][0]
    for vision, expected in {"unused": (text, text), "frozen": (whole, text), "trained": (whole, whole)}.items():
        shape = read_shape(written(tmp_path, MODELS["Qwen3.5-2B"], vision=vision))
        assert (shape.parameters.total, shape.trained(LoraConfig()).total, shape.layers) == (*expected, 24)


def test_gemmas_experts_are_found_with_their_top_k(tmp_path):
    shape = read_shape(tiny.spec(families.FAMILIES["gemma4_moe"](tmp_path, families.word_tokenizer(), top_k_experts=3)))
    assert (shape.parameters.experts, shape.top_k) == (2 * 8 * 3 * 32 * 64, 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_listed_family_has_the_tensors_that_transformers_builds(family, tmp_path):
    for variant in VARIANTS:
        spec = written(tmp_path, small(family) | variant)
        listed, built = listed_shape(spec), built_shape(spec)
        assert (listed.blocks, listed.outside) == (built.blocks, built.outside)


@pytest.mark.parametrize(("family", "lacking"), [("qwen3", "head_dim"), ("gpt2", None), ("gpt_oss", None)])
def test_what_is_not_listed_is_counted_by_transformers(family, lacking, tmp_path):
    spec = written(tmp_path, {key: value for key, value in small(family).items() if key != lacking})
    model = empty_model(spec, torch.device("meta"))
    assert listed_shape(spec) is None
    assert (read_shape(spec).parameters.total, read_shape(spec).layers) == (model.num_parameters(), 2)


def test_a_size_that_is_no_whole_number_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="vocab_size"):
        read_shape(written(tmp_path, small("qwen3") | {"vocab_size": "64"}))


@pytest.mark.parametrize("family", ["qwen3", "granitemoe", "deepseek_v3", "gpt_oss"])
def test_adapters_are_counted_as_the_trainer_makes_them(family, tmp_path):
    spec = written(tmp_path, small(family))
    for config in (LoraConfig(4, experts=family != "qwen3"), LoraConfig(2, target_modules=["self_attn.o_proj"])):
        lora.add_adapters(model := empty_model(spec, torch.device("meta")), config, torch.float32)
        assert read_shape(spec).adapters(config).total == model.num_parameters(only_trainable=True)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "nemotron3_nano", "deepseek_v4"])
def test_adapters_are_counted_only_on_the_layers_that_take_them(name, tmp_path):
    spec = tiny.spec(families.FAMILIES[name](tmp_path, families.word_tokenizer()), vision="trained")
    config = LoraConfig(4, experts=True)
    lora.add_adapters(model := empty_model(spec, torch.device("meta")), config, torch.float32)
    assert read_shape(spec).trained(config).total == model.num_parameters(only_trainable=True)
