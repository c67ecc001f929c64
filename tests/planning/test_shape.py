import json

import pytest
import torch

from benchmarks.shapes import MODELS
from forge.config.model import ModelSpec
from forge.config.schema import LoraConfig
from forge.errors import InputError
from forge.models import lora
from forge.models.loading import empty_model
from forge.planning.shape import FAMILIES, built_parameters, listed_parameters, listed_shape, read_shape
from tests import tiny

# As transformers counts them on the meta device, from each model's published config.json.
PARAMETERS = {
    "Qwen3-0.6B": 596_049_920,
    "Qwen3-1.7B": 1_720_574_976,
    "Qwen3-32B": 32_762_123_264,
    "Qwen3-30B-A3B": 30_532_122_624,
    "DeepSeek-V3": 671_026_404_352,
}
VARIANTS = [
    {},
    {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "q_lora_rank": None, "n_shared_experts": 2},
    {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "tie_word_embeddings": False},
]


def written(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return str(folder)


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


@pytest.mark.parametrize("family", FAMILIES)
def test_a_listed_family_has_the_tensors_that_transformers_builds(family, tmp_path):
    for variant in VARIANTS:
        settings = small(family) | variant
        assert listed_parameters(settings) == built_parameters(written(tmp_path, settings))[0]


@pytest.mark.parametrize(("family", "lacking"), [("qwen3", "head_dim"), ("gpt2", None), ("gpt_oss", None)])
def test_what_is_not_listed_is_counted_by_transformers(family, lacking, tmp_path):
    folder = written(tmp_path, {key: value for key, value in small(family).items() if key != lacking})
    model = empty_model(ModelSpec(folder, folder), torch.device("meta"))
    assert listed_shape(folder) is None
    assert (read_shape(folder).parameters.total, read_shape(folder).layers) == (model.num_parameters(), 2)


def test_a_size_that_is_no_whole_number_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="vocab_size"):
        read_shape(written(tmp_path, small("qwen3") | {"vocab_size": "64"}))


@pytest.mark.parametrize("family", ["qwen3", "granitemoe", "deepseek_v3", "gpt_oss"])
def test_adapters_are_counted_as_the_trainer_makes_them(family, tmp_path):
    folder = written(tmp_path, small(family))
    for config in (LoraConfig(4, experts=family != "qwen3"), LoraConfig(2, target_modules=["self_attn.o_proj"])):
        lora.add_adapters(model := empty_model(ModelSpec(folder, folder), torch.device("meta")), config, torch.float32)
        assert read_shape(folder).adapters(config).total == model.num_parameters(only_trainable=True)
