"""The model that trains is the one that is stored, and every role holds the same one."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from apps.grpo.main import ALGORITHM
from forge.errors import InputError
from forge.generation.engine import Request
from forge.models.loading import empty_model, load_model, weights_of
from forge.models.packing import MicroBatch
from forge.observability import metrics
from forge.run.preflight import preflight
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.generation.serving import Serving, assert_drawn_from
from tests.trainers import Trainer

ALONE = World(0, 1, torch.device("cpu"))
QUERY = "model.layers.1.self_attn.q_proj"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2}


def edited(source, tmp_path, edit):
    folder = shutil.copytree(source, tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def saved(folder, kind, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | HEADS | settings))
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.copy_(8 + 0.01 * torch.randn_like(buffer))  # In bfloat16 they would all be 8.
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(model_folder, tmp_path):
    folder = edited(model_folder(), tmp_path, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        load_model(tiny.spec(folder), torch.float32)


def test_damaged_weights_or_those_of_another_shape_are_refused(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    with pytest.raises(InputError, match=r"down_proj.weight in the shape .64, 96., but its config needs .64, 8."):
        load_model(tiny.spec(str(folder)), torch.float32)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read"):
        load_model(tiny.spec(str(folder)), torch.float32)


@pytest.mark.parametrize(("dtype", "named"), [(torch.float8_e4m3fn, "F8_E4M3"), (torch.int8, "I8")])
def test_quantized_weights_are_refused_before_a_run_starts_though_the_config_hides_it(
    model_folder, tmp_path, dtype, named
):
    name = f"{QUERY}.weight"
    folder = edited(model_folder(), tmp_path, lambda weights: weights.update({name: weights[name].to(dtype)}))
    with pytest.raises(InputError, match=f"{name} as {named}, so the model is quantized"):
        preflight(tiny.config(f"model={folder}"), ALGORITHM)
    with pytest.raises(InputError, match="quantized"):
        load_model(tiny.spec(folder), torch.float32)


def test_whole_weights_beside_an_adapter_are_refused_so_that_it_is_never_applied_twice(model_folder, tmp_path):
    folder = str(shutil.copytree(model_folder(), tmp_path / "model"))
    Trainer(tiny.config("trainer.lora.rank=2"), tiny.spec(folder), ALONE).export(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"both whole weights and adapter_config\.json"):
        preflight(tiny.config(f"model={folder}"), ALGORITHM)
    with pytest.raises(InputError, match=r"both whole weights and adapter_config\.json"):
        load_model(tiny.spec(folder), torch.float32)


def test_quantized_weights_are_found_in_any_shard(model_folder, tmp_path):
    model = plain.load(model_folder())
    model.get_submodule(QUERY).to(torch.float8_e5m2)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    with pytest.raises(InputError, match="F8_E5M2"):
        load_model(tiny.spec(str(tmp_path)), torch.float32)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load_unless_they_are_quantized(model_folder, tmp_path, zipped):
    model, name = plain.load(model_folder()), f"{QUERY}.weight"
    model.config.save_pretrained(tmp_path)
    weights = model.state_dict()
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert torch.equal(load_model(tiny.spec(str(tmp_path)), torch.float32).get_parameter(name), weights[name])
    for dtype in (torch.int8, torch.float8_e4m3fn) if zipped else (torch.int8,):
        quantized = weights | {name: weights[name].to(dtype)}
        torch.save(quantized, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match=f"{name} as {dtype}, so the model is quantized"):
            load_model(tiny.spec(str(tmp_path)), torch.float32)


def test_transformer_engines_bookkeeping_is_named_and_no_obstacle(model_folder, tmp_path):
    state = {f"{QUERY}._extra_state": torch.zeros(4, dtype=torch.uint8)}
    load_model(tiny.spec(edited(model_folder(), tmp_path, lambda weights: weights.update(state))), torch.float32)
    assert any("q_proj._extra_state" in text for text in metrics.drain().notices)


@pytest.mark.parametrize("ending", ["q_proj.weight_scale", "q_proj.bias", "q_norm.weight"])
def test_a_tensor_of_a_layer_that_would_go_unused_is_refused(model_folder, tmp_path, ending):
    name = f"model.layers.1.self_attn.{ending}"
    folder = edited(model_folder(), tmp_path, lambda weights: weights.update({name: torch.ones(128)}))
    with pytest.raises(InputError, match=rf"holds model.layers.\*.self_attn.{ending[:6]}.*config.json has no place"):
        load_model(tiny.spec(folder), torch.float32)


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "num_mtp_layers"])
def test_a_block_after_the_last_is_refused_unless_the_config_declares_it_for_multi_token_prediction(tmp_path, key):
    def load(**settings):
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        return load_model(tiny.spec(str(tmp_path)), torch.float32)

    tiny.save_model("llama", tmp_path, num_hidden_layers=3)
    config = json.loads((tmp_path / "config.json").read_text())
    for settings in ({"num_hidden_layers": 2}, {"num_hidden_layers": 1, key: 1}):
        with pytest.raises(InputError, match=r"holds model\.layers\.2\.\*, for which its config\.json has no place"):
            load(**settings)
    assert len(load(num_hidden_layers=2, **{key: 1}).model.layers) == 2
    assert any(text.endswith(": model.layers.2.*") for text in metrics.drain().notices)


def test_other_unused_tensors_are_named_also_those_that_transformers_hides(model_folder, tmp_path):
    names = ["visual.blocks.0.weight", "visual.norm.weight", "mtp.layers.0.mlp.up_proj.weight"]
    names += [f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in (0, 1)]
    folder = edited(model_folder(), tmp_path, lambda weights: weights.update({name: torch.ones(3) for name in names}))
    load_model(tiny.spec(model_folder()), torch.float32)
    assert not metrics.drain().notices
    load_model(tiny.spec(folder), torch.float32)
    (text,) = metrics.drain().notices
    assert text.endswith(": model.layers.*.self_attn.rotary_emb.*, mtp.*, visual.*")


def test_in_bfloat16_every_role_holds_a_routers_bias_as_it_is_stored(tmp_path):
    folder = saved(tmp_path, "minimax_m2", head_dim=32, num_local_experts=4, num_experts_per_tok=2)
    stored = {name: t for name, t in weights_of(plain.load(folder)).items() if name.endswith("correction_bias")}
    spec = tiny.spec(folder, "bfloat16")
    models = [
        Trainer(tiny.config(), spec, ALONE).lm.model,
        Trainer(tiny.config("trainer.lora.rank=2"), spec, ALONE).lm.model,
        Reference(tiny.config(), spec, ALONE)._lm.model,
        load_model(spec, torch.bfloat16),
    ]
    engines = empty_model(spec, torch.device("cpu"))
    assert len(stored) == 2
    for name, bias in stored.items():
        assert engines.get_buffer(name).dtype == torch.float32
        assert all(torch.equal(model.get_buffer(name), bias) for model in models)


@pytest.fixture
def long_rope(tmp_path):
    """A model that changes its factors after 32 positions, and a twin that has only those for long sequences."""
    long = [2.0 ** (index / 2) for index in range(16)]

    def with_short(short):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}
        positions = {"max_position_embeddings": 1024, "original_max_position_embeddings": 32}
        return saved(tmp_path / str(short[-1]), "phi3", rope_parameters=rope, **positions)

    return with_short([1.0] * 16), with_short(long)


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.actors])])
def test_with_long_rope_the_sampler_and_the_trainer_agree_across_the_threshold(long_rope, engine):
    folder, twin = long_rope
    expected, trainer = plain.load(twin), Trainer(tiny.config(), tiny.spec(folder), ALONE)
    requests = [Request(tuple(range(7, 27)), 2, tokens) for tokens in (5, 30)]
    with Serving(engine, folder) as serving:
        serving.run(serving.send(weights_of(expected)))
        for request, episodes in zip(requests, serving.generate(*requests), strict=True):
            assert_drawn_from(expected, request, episodes)
            ids = (request.prompt_ids, episodes[0].token_ids)
            scored = trainer.lm(MicroBatch().add(ids[0], [ids[1]]))[0]
            torch.testing.assert_close(scored, plain.logprobs(expected, *ids), atol=1e-4, rtol=0)


def test_long_rope_is_as_published_in_a_short_run_with_no_sampler_and_in_the_export(long_rope, tmp_path):
    folder, _ = long_rope
    prompt, spec = list(range(7, 27)), tiny.spec(folder)
    for own, length in [(replace(spec, max_tokens=32), 12), *((replace(spec, fixed_rope=False), n) for n in (5, 30))]:
        scored = Trainer(tiny.config(), own, ALONE).lm(MicroBatch().add(prompt, [[9] * length]))[0]
        torch.testing.assert_close(scored, plain.logprobs(plain.load(folder), prompt, [9] * length), atol=1e-4, rtol=0)
    Trainer(tiny.config(), spec, ALONE).export(tmp_path / "export")
    assert AutoConfig.from_pretrained(tmp_path / "export").rope_parameters["short_factor"] == [1.0] * 16
