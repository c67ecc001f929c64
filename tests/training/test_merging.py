"""A peft adapter as `model`, against peft's own model."""

import json
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import constants

from forge.cli import main
from forge.config.model import ModelSpec, find_model, find_tokenizer
from forge.errors import InputError
from forge.models.loading import load_model
from forge.models.stored import stored_tensors
from forge.training.merging import merge
from tests import plain, tiny
from tests.families import FAMILIES
from tests.run.command import Command, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = range(len(tiny.WORDS))
HEAD = {"target_modules": ["q_proj", "lm_head"]}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/forge/merged"


def save_adapter(base, folder, config=None, size=0.05, vocabulary=None):
    """Move all that it trains at random. Returns peft's model, loaded from what peft wrote."""

    def start():
        model = plain.load(base)
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(start(), config or peft.LoraConfig(target_modules="all-linear"))
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data += size * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(start(), folder).eval()


def edit(adapter, **settings):
    path = Path(adapter, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def scores(model):
    return plain.distributions(model, [tiny.BOS], TOKENS)


def merged(adapter, base, dtype="float32"):
    """The weights that a role with this dtype loads, in float32."""
    merge(str(adapter), base, folder := adapter / "merged", "digest")
    return load_model(ModelSpec(str(folder), base, dtype), getattr(torch, dtype)).float()


# Llama's head is tied to its embedding.
KINDS = {
    "patterns": ("llama", peft.LoraConfig(r=3, lora_alpha=20, use_rslora=True, **PATTERNS), True),
    "dora": ("qwen3", peft.LoraConfig(use_dora=True, target_modules="all-linear", lora_dropout=0.5), False),
    "pissa": ("llama", peft.LoraConfig(init_lora_weights="pissa"), True),
    "biases": ("gpt2", peft.LoraConfig(bias="all", fan_in_fan_out=True), True),
    "head": ("llama", peft.LoraConfig(**HEAD), False),
    "embedding": ("llama", peft.LoraConfig(target_modules=["embed_tokens"]), False),
    "saved modules": ("llama", peft.LoraConfig(modules_to_save=["lm_head", "norm"]), False),
    "saved and tied": ("llama", peft.LoraConfig(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
    "tokens": ("llama", peft.LoraConfig(trainable_token_indices=[3, 9]), True),
    "experts": ("qwen3_moe", peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]), False),
    "ia3": ("llama", peft.IA3Config(task_type="CAUSAL_LM"), True),
    "loha": ("llama", peft.LoHaConfig(target_modules=["up_proj"]), True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_has_pefts_log_probs_and_is_untied_only_if_it_must_be(model_folder, tmp_path, kind):
    architecture, config, tied = KINDS[kind]
    expected = scores(save_adapter(base := model_folder(architecture), tmp_path, config))
    torch.testing.assert_close(scores(model := merged(tmp_path, base)), expected, atol=1e-4, rtol=0)
    assert (expected - scores(plain.load(base))).abs().max() > 0.01
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gpt_oss"])
def test_the_merged_model_keeps_all_else_of_a_multimodal_or_quantized_base(tmp_path, family):
    """Qwen3.5's adapter is made for its language model alone, and Gemma's also for its tower."""
    base = FAMILIES[family](tmp_path / "base", tiny.tokenizer())
    twin = FAMILIES[family](tmp_path / "twin", tiny.tokenizer(), quantized=False) if family == "gpt_oss" else base
    expected = scores(save_adapter(twin, tmp_path / "adapter", peft.LoraConfig(target_modules=["q_proj"])))
    torch.testing.assert_close(scores(merged(tmp_path / "adapter", base)), expected, atol=1e-4, rtol=0)
    folder = tmp_path / "adapter/merged"
    assert stored_tensors(str(folder)).keys() == stored_tensors(twin).keys()
    assert {path.name for path in Path(base).iterdir()} <= {path.name for path in folder.iterdir()}


def test_an_adapter_with_added_tokens_gets_a_larger_vocabulary(model_folder, tmp_path):
    expected = scores(save_adapter(model_folder(), tmp_path, vocabulary=72))
    torch.testing.assert_close(scores(merged(tmp_path, model_folder())), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_below_the_spacing_of_a_bfloat16_base_is_not_rounded_away(model_folder, tmp_path, dtype):
    plain.load(model_folder()).bfloat16().save_pretrained(base := str(tmp_path / "base"))
    exact = save_adapter(base, tmp_path / "adapter", size=5e-5).merge_and_unload()

    def change(model):
        pairs = zip(model.parameters(), plain.load(base).parameters(), strict=True)
        return torch.cat([(new - old).flatten() for new, old in pairs])

    wanted = change(exact)
    kept, cast = (
        change(model) @ wanted / (wanted @ wanted)
        for model in (merged(tmp_path / "adapter", base, dtype), exact.bfloat16())
    )
    assert 0.9 < kept < 1.1 and cast < 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "PROMPT_TUNING adapter, which cannot be merged"),
        ({"task_type": "SEQ_CLS"}, "an adapter for SEQ_CLS"),
        ({"base_model_name_or_path": "./gone"}, "adapter_config.json base_model_name_or_path=./gone is not a folder"),
        ({"base_model_name_or_path": "init=random"}, "names no model"),
        ({"target_modules": ["q_proj"]}, "cannot be merged into .*unexpected adapter keys"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_and_leaves_no_model(
    model_folder, tmp_path, cache, settings, message
):
    save_adapter(model_folder(), tmp_path)
    edit(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        find_model(str(tmp_path), with_weights=True)
    assert not [*cache.glob("*/")]


def test_a_merge_that_peft_gets_wrong_is_refused(model_folder, tmp_path):
    save_adapter(model_folder(), tmp_path, peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]))
    with pytest.raises(InputError, match="computes something else"):
        merged(tmp_path, model_folder())


def test_an_adapter_on_the_hub_finds_the_revision_of_its_base(model_folder, tmp_path, monkeypatch):
    def snapshot(name, revision):
        (refs := tmp_path / f"models--acme--{name}/refs").mkdir(parents=True)
        (refs / revision).write_text(commit := "a" * 40)
        return refs.parent / "snapshots" / commit

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    base = str(shutil.copytree(model_folder(), snapshot("base", "v2")))
    save_adapter(base, adapter := snapshot("adapter", "main"))
    edit(adapter, base_model_name_or_path="acme/base", revision="v2")
    assert find_model("acme/adapter", with_weights=False) == find_tokenizer("acme/adapter") == base


def test_a_plan_merges_nothing_and_the_adapters_tokenizer_comes_first(model_folder, tmp_path, cache, capsys):
    def parameters(model):
        assert main(["plan", f"--config={tiny_config(tmp_path, str(model))}", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["parameters"]

    save_adapter(base := model_folder(), adapter := tmp_path / "adapter")
    assert parameters(adapter) == parameters(base) and not cache.exists()
    assert find_tokenizer(str(adapter)) == base
    tiny.tokenizer().save_pretrained(adapter)
    assert find_tokenizer(str(adapter)) == str(adapter)


@pytest.mark.actors
def test_a_run_starts_as_pefts_model_and_exports_a_whole_one(model_folder, tmp_path, cache):
    start = save_adapter(model_folder(), adapter := tmp_path / "adapter", peft.LoraConfig(**HEAD))
    config, folder = tiny_config(tmp_path, str(adapter)), tmp_path / "run"
    settings = ("trainer.lora.rank=4", "eval.path=null", "max_policy_age=0", "steps=2")
    with Command(config, folder, *settings) as run:
        assert "exports merged weights" in run.finish().out
    first, second = run.metrics()[-2:]
    assert first["rl_trainer/kl"] == 0 < second["rl_trainer/kl"]
    for episode in (episode for episode in run.episodes() if episode["step"] == 1):
        expected = plain.logprobs(start, episode["prompt_ids"], episode["token_ids"])
        torch.testing.assert_close(torch.tensor(episode["logprobs"]), expected, atol=1e-4, rtol=0)
    trained = plain.load(folder / "model")
    torch.testing.assert_close(trained.lm_head.weight, start.lm_head.weight + start.lm_head.get_delta_weight("default"))

    # As an interrupted merge leaves the cache.
    (whole,) = cache.glob("*/")
    (whole.rename(whole.with_suffix(".partial")) / "model.safetensors").write_text("cut off")
    assert main(["export", str(folder)]) == 0 and [*cache.glob("*/")] == [whole]
    torch.testing.assert_close(scores(plain.load(folder / "exports/step_2")), scores(trained))

    edit(adapter, lora_alpha=9)
    with Command(config, folder, *settings, "steps=3") as run:
        assert "starting_adapter.sha256 has changed" in run.finish(2).err
