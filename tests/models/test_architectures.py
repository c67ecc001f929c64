"""Each family loads as the class that its publisher names, and trains only what the run uses."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from forge.config.model import read_model_config
from forge.generation.engine import stop_token_ids
from forge.models import lora
from forge.models.loading import empty_model, give_weights, load_hf_config, load_model, weights_of
from forge.models.packing import MicroBatch
from forge.models.towers import towers_of
from forge.rl.types import Batch
from forge.training.parallel import gathered, keep_own, shard_of
from forge.training.world import World
from tests import plain, tiny
from tests.families import FAMILIES, word_tokenizer
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of

ALONE = World(0, 1, torch.device("cpu"))
PROMPT, RESPONSE = list(range(5, 60)) * 3, [9, 30, 12, 44]  # DeepSeek-V4 compresses 128 tokens into one.
QUANTIZED = ("gpt_oss", "deepseek_v3", "deepseek_v4", "llama_modelopt_fp8")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def folder(name):
        if not (root / name).exists():
            FAMILIES[name](root / name, word_tokenizer(), **{"quantized": False} if name in QUANTIZED else {})
        return str(root / name)

    return folder


def publishers(folder):
    kind = getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def scores(model):
    return plain.logprobs(model, PROMPT, RESPONSE)


def assert_same_scores(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def set_config(folder, **settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_the_log_probs_of_its_publishers_class_also_with_random_weights(family, name):
    theirs, spec = publishers(family(name)), tiny.spec(family(name))
    model = load_model(spec, torch.float32)
    assert type(model) is type(theirs)
    assert_same_scores(scores(model), stored := scores(theirs))
    drawn = load_model(replace(spec, random_seed=1), torch.float32)
    assert not theirs.load_state_dict(drawn.state_dict(), strict=False).unexpected_keys
    assert_same_scores(scores(drawn), scores(theirs))
    assert not torch.allclose(scores(drawn), stored, atol=0.01)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_default_adapter_of_a_family_learns_and_merges_exactly(family, tmp_path, name):
    spec = tiny.spec(family(name), vision="frozen")
    trainer = Trainer(tiny.config("trainer.lora.rank=4", f"model={spec.folder}"), spec, ALONE)
    adapters = lora.adapters_of(model := trainer.lm.model)
    for adapter in adapters.values():
        adapter.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    (adapted := trainer.lm(MicroBatch().add(PROMPT, [RESPONSE]))[0]).sum().backward()
    assert not [name for name, adapter in adapters.items() if adapter.grad is None or not adapter.grad.any()]
    assert not any(map(lora.adapters_of, towers_of(model).values()))

    theirs = publishers(spec.folder)
    assert not torch.allclose(adapted, scores(theirs), atol=0.01)
    assert not theirs.load_state_dict({one.name: one.tensor for one in trainer.shards()}, strict=False).unexpected_keys
    assert_same_scores(adapted, scores(theirs))
    trainer.export(tmp_path)
    assert_same_scores(adapted, scores(PeftModel.from_pretrained(publishers(spec.folder), tmp_path)))


@pytest.mark.parametrize("named", [None, ["Qwen3_5Model"]])
def test_a_config_that_names_no_class_with_a_head_gets_the_whole_model(family, tmp_path, named):
    set_config(FAMILIES["qwen3_5"](tmp_path, word_tokenizer()), architectures=named)
    theirs = publishers(family("qwen3_5"))
    model = load_model(tiny.spec(str(tmp_path)), torch.float32)
    assert type(model) is type(theirs)
    assert_same_scores(scores(model), scores(theirs))


@pytest.mark.parametrize(("name", "named"), [("qwen3_5", "Qwen3_5ForCausalLM"), ("gemma3", "Gemma3ForCausalLM")])
def test_a_composite_config_that_names_the_language_model_gets_only_that(family, tmp_path, name, named):
    set_config(FAMILIES[name](tmp_path, word_tokenizer()), architectures=[named])
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({key.replace("language_model.", ""): t.clone() for key, t in tensors.items() if "language" in key}, path)
    model = load_model(tiny.spec(str(tmp_path)), torch.float32)
    assert type(model).__name__ == named
    assert_same_scores(scores(model), scores(publishers(family(name))))


TEXT = {"vocab_size": 80, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.1}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
AUDIO = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
WITHOUT_A_TEXT_CLASS = {
    "Qwen2_5_VL": {"text_config": TEXT | MROPE, "vision_config": QWEN_VIT},
    "Qwen3VL": {"text_config": TEXT | MROPE, "vision_config": QWEN_VIT | {"deepstack_visual_indexes": [0]}},
    "Idefics3": {"text_config": TEXT, "vision_config": VIT | {"patch_size": 14}},
    "Mistral3": {"text_config": TEXT, "vision_config": VIT},
    "Qwen2Audio": {"text_config": TEXT, "audio_config": AUDIO},
}


@pytest.mark.parametrize("name", WITHOUT_A_TEXT_CLASS)
def test_a_model_for_images_or_sound_trains_on_text_without_its_encoder(tmp_path, name):
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    (theirs := kind(kind.config_class(**WITHOUT_A_TEXT_CLASS[name])).eval()).save_pretrained(tmp_path)
    lm = Trainer(tiny.config(), tiny.spec(str(tmp_path)), ALONE).lm
    assert type(lm.model) is kind and len(weights_of(lm.model)) < len(weights_of(theirs))
    assert_same_scores(lm(MicroBatch().add(PROMPT, [RESPONSE]))[0], scores(theirs))


def test_towers_that_a_run_leaves_out_are_not_read_and_nothing_is_reported(family, caplog):
    spec, names = tiny.spec(family("gemma4_e")), set()
    transformers.logging.add_handler(caplog.handler)
    give_weights(spec, load_hf_config(spec), torch.float32, lambda name, _: names.add(name))
    transformers.logging.remove_handler(caplog.handler)
    assert names >= weights_of(empty_model(spec, torch.device("meta"))).keys()
    assert not [name for name in names if "_tower" in name]
    assert "LOAD REPORT" not in caplog.text and "_tower" not in caplog.text


def test_a_nested_config_gives_the_language_models_sizes_and_the_stop_ids_of_both_levels(tmp_path):
    text = {"hidden_size": 8, "eos_token_id": 1, "architectures": ["Inner"], "tie_word_embeddings": None}
    whole = {"hidden_size": 4, "eos_token_id": [7, 106], "architectures": ["Outer"], "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(whole | {"text_config": text}))
    settings = read_model_config(str(tmp_path))
    assert [settings[key] for key in ("hidden_size", "architectures", "tie_word_embeddings")] == [8, ["Outer"], True]
    assert stop_token_ids(str(tmp_path), None) == {1, 7, 106}


def with_frozen_towers(world, folder):
    """The types of the towers' tensors in the trainer's state, and whether they had a gradient or changed."""
    spec = tiny.spec(folder, "bfloat16", vision="frozen")
    trainer = Trainer(tiny.config(f"actors.trainer.procs={world.size}"), spec, world)
    model = trainer.lm.model

    def of_towers(named):
        return {name: t for name, t in named if "language_model" not in name and "lm_head" not in name}

    before = {name: t.clone() for name, t in of_towers(gathered(model, world, weights_of(model))).items()}
    trainer.backward(tiny.groups())
    assert not of_towers(gradients_of(trainer, world).items())
    trainer.train_step(Batch(1, tiny.groups()))
    torch.testing.assert_close(of_towers(gathered(model, world, weights_of(model))), before, atol=0, rtol=0)
    assert not of_towers((one.name, one) for one in trainer.state() if one.name.endswith("exp_avg"))
    return {parameter.dtype for parameter in of_towers(model.named_parameters()).values()}


def with_idle_parameters(world, folder, *settings):
    """Only one of two ranks has a sequence long enough for DeepSeek-V4's compressor, and neither trains an indexer."""
    settings += (f"actors.trainer.procs={world.size}", "trainer.max_tokens_per_microbatch=160")
    trainer = Trainer(tiny.config(*settings), tiny.spec(folder), world)
    groups = (tiny.group(140, [6], 0), tiny.group(1, [1], 1))
    for name, adapter in lora.adapters_of(trainer.lm.model).items():
        keep_own(shard := shard_of(trainer.lm.model, name, adapter), torch.full(shard.full_shape, 0.01))
    trainer.backward(groups)
    gradients = {name: one.clone() for name, one in gradients_of(trainer, world).items()}
    trainer.train_step(Batch(1, groups))
    assert all(one.tensor.isfinite().all() for one in trainer.state())
    return gradients


def both(world, towers, idle):
    options = ("trainer.activation_checkpointing=true", f"trainer.parallelism.ep={world.size}")
    cases = [(), (*options, "trainer.defer_fsdp_grad_sync=true"), ("trainer.lora.rank=2",)]
    return with_frozen_towers(world, towers), [with_idle_parameters(world, idle, *settings) for settings in cases]


def test_frozen_towers_cost_no_state_and_parameters_without_a_gradient_break_no_step(family):
    folders = family("gemma3"), family("deepseek_v4")
    (types, expected), (sharded_types, gradients) = both(ALONE, *folders), on_ranks(2, both, *folders)[0]
    assert types == sharded_types == {torch.bfloat16}
    for sharded, alone in zip(gradients, expected, strict=True):
        plain.assert_same_tensors(sharded, alone)
        assert not [name for name in sharded if "indexer" in name]
