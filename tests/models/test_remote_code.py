"""The code that comes with a model or a tokenizer runs only with `trust_remote_code`, and then in every role."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, dynamic_module_utils

from apps.grpo.main import ALGORITHM
from forge.config.input_files import ModelFiles
from forge.data.conversations import Conversation
from forge.data.masking import Masker
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError
from forge.models.loading import load_model
from forge.models.reward_model import RewardModel
from forge.rewards.reward_model import find_reward_models
from forge.run.plan_report import plan_report
from forge.run.preflight import preflight
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.families import FAMILIES
from tests.ranks import on_ranks
from tests.run.command import Command, tiny_config
from tests.trainers import Trainer, gradients_of

ALONE = World(0, 1, torch.device("cpu"))
TRUST = "trust_remote_code=true"
TOKENIZER = """
from transformers import PreTrainedTokenizer
from .words import WORDS

class WordTokenizer(PreTrainedTokenizer):
    vocab_size = len(WORDS)
    def get_vocab(self): return {word: index for index, word in enumerate(WORDS)}
    def _tokenize(self, text): return text.split()
    def _convert_token_to_id(self, token): return self.get_vocab().get(token, 0)
    def _convert_id_to_token(self, index): return WORDS[index]
    def build_inputs_with_special_tokens(self, ids, pair=None): return [1, *ids]
    def save_vocabulary(self, *args, **kwargs): return ()
"""
MODEL = """
import transformers

class LoudConfig(transformers.LlamaConfig):
    model_type = "loud"

class LoudModel(transformers.LlamaModel):
    config_class = LoudConfig

transformers.AutoModel.register(LoudConfig, LoudModel, exist_ok=True)

class Loud:
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)

class LoudForCausalLM(Loud, transformers.LlamaForCausalLM):
    config_class = LoudConfig

class LoudForSequenceClassification(Loud, transformers.LlamaForSequenceClassification):
    config_class = LoudConfig
"""
# As the code that publishers derive from DeepSeek's has them: a module for each expert, run only if it has tokens.
EXPERTS = """
import torch

class Routed(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = torch.nn.Linear(width, 16, bias=False)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width, bias=False) for _ in range(16))

    def forward(self, hidden):
        weights, chosen = self.gate(hidden).softmax(-1).max(-1, keepdim=True)
        with torch.set_grad_enabled(torch.is_grad_enabled() and (self.training or {differentiable})):
            return sum(self.experts[index](hidden) * weights * (chosen == index) for index in chosen.unique())

class LoudForCausalLM(transformers.LlamaForCausalLM):
    config_class = LoudConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Routed(config.hidden_size)
"""


@pytest.fixture(autouse=True)
def modules_cache(tmp_path, monkeypatch):
    """transformers copies code there before it runs it."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(folder := tmp_path / "modules"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not path.endswith("/modules")])
    return folder


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def with_remote_tokenizer(folder):
    Path(folder, "tokenizer.json").unlink()
    Path(folder, "words.py").write_text(f"WORDS = {tiny.WORDS}")
    Path(folder, "tokenization.py").write_text(TOKENIZER)
    classes = {"AutoTokenizer": ["tokenization.WordTokenizer", None]}
    settings = {"tokenizer_class": "WordTokenizer", "auto_map": classes, "bos_token": "<s>", "eos_token": "</s>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def with_remote_model(folder, head="CausalLM"):
    Path(folder, "loud.py").write_text(MODEL)
    classes = {"AutoConfig": "loud.LoudConfig", f"AutoModelFor{head}": f"loud.LoudFor{head}"}
    edit(Path(folder, "config.json"), model_type="loud", architectures=[f"LoudFor{head}"], auto_map=classes)
    return str(folder)


def scores(model):
    return plain.logprobs(model, [1, 7, 8], [9, 10, 11])


def test_without_trust_no_code_runs_and_the_error_names_the_key(model_folder, tmp_path, modules_cache):
    tokenizer = with_remote_tokenizer(shutil.copytree(model_folder(), tmp_path / "tokenizer"))
    model = with_remote_model(shutil.copytree(model_folder(), tmp_path / "model"))
    for refused in (
        lambda: preflight(tiny.config(f"model={tokenizer}"), ALGORITHM),
        lambda: load_tokenizer(tokenizer),
        lambda: load_model(tiny.spec(model), torch.float32),
        lambda: plan_report(tiny.config(f"model={model}")),
    ):
        with pytest.raises(InputError, match=f"needs code of its own.*{TRUST}"):
            refused()
    assert load_tokenizer(model).encode("w7") == [tiny.BOS, 7]
    assert not modules_cache.exists()


def test_transformers_own_class_is_preferred_to_the_models_code(tmp_path):
    folder = with_remote_tokenizer(FAMILIES["moonlight"](tmp_path / "model", tiny.tokenizer()))
    assert load_tokenizer(folder, None, True).encode("w7") == [
        tiny.BOS,
        7,
    ]  # The model's code raises as it is imported.
    model = load_model(tiny.spec(folder, trust_remote_code=True), torch.float32)
    assert type(model).__module__.startswith("transformers.")


def test_a_remote_model_computes_what_its_code_says_and_is_planned(model_folder, tmp_path):
    folder = with_remote_model(shutil.copytree(model_folder(), tmp_path / "model"))
    theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    spec = tiny.spec(folder, trust_remote_code=True)
    torch.testing.assert_close(scores(load_model(spec, torch.float32)), scores(theirs))
    assert not torch.allclose(scores(theirs), scores(plain.load(model_folder())), atol=0.01)
    assert type(load_model(replace(spec, random_seed=0), torch.float32)).__name__ == "LoudForCausalLM"
    assert plan_report(tiny.config(f"model={folder}", TRUST))[0]["parameters"] == theirs.num_parameters()

    files = ModelFiles.of(folder, folder, with_template=True, with_code=True)
    Path(folder, "loud.py").write_text(MODEL.replace("2 *", "3 *"))
    with pytest.raises(InputError, match=r"loud\.py has changed during the run"):
        files.require_unchanged(folder, folder)


def with_remote_experts(source, folder, differentiable):
    with_remote_model(shutil.copytree(source, folder))
    Path(folder, "loud.py").write_text(MODEL + EXPERTS.format(differentiable=differentiable))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder, trust_remote_code=True), trust_remote_code=True
    )
    save_model(model, str(folder / "model.safetensors"))
    return tiny.spec(str(folder), trust_remote_code=True), model.eval()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_model_whose_experts_have_no_gradient_in_eval_mode_is_refused(model_folder, tmp_path, rank):
    spec, _ = with_remote_experts(model_folder("qwen3"), tmp_path / "model", differentiable=False)
    with pytest.raises(InputError, match=r"runs model\.layers\.0\.mlp\.experts\.\d+.* without a gradient"):
        Trainer(tiny.config(f"trainer.lora.rank={rank}"), spec, ALONE)
    Reference(tiny.config(), spec, ALONE)


def gradients(world, spec, groups, modules_cache):
    dynamic_module_utils.HF_MODULES_CACHE = str(modules_cache)
    trainer = Trainer(tiny.config(f"actors.trainer.procs={world.size}"), spec, world)
    trainer.backward(groups)
    return gradients_of(trainer, world)


@pytest.mark.actors
def test_ranks_whose_tokens_leave_other_experts_idle_reduce_the_right_gradients(model_folder, tmp_path, modules_cache):
    spec, model = with_remote_experts(model_folder("qwen3"), tmp_path / "model", differentiable=True)
    groups = plain.on_policy(model, [tiny.group(1, [1], seed) for seed in (0, 5)], 1.0)
    expected, actual = plain.dapo_backward(model, groups)[1], on_ranks(2, gradients, spec, groups, modules_cache)[0]
    plain.assert_same_tensors({name: one for name, one in actual.items() if name in expected or one.any()}, expected)


def test_a_reward_model_may_have_code_of_its_own(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "reward")
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    setting = f"rewards=[{{model: {with_remote_model(with_remote_tokenizer(folder), 'SequenceClassification')}}}]"
    with pytest.raises(InputError, match=TRUST):
        find_reward_models(tiny.config(setting))
    (spec,) = find_reward_models(tiny.config(setting, TRUST))
    assert type(RewardModel(spec)._model).__name__ == "LoudForSequenceClassification"


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_tokenizer_without_offsets_marks_the_same_answers(model_folder, tmp_path, template):
    slow = load_tokenizer(with_remote_tokenizer(shutil.copytree(model_folder(), tmp_path / "model")), None, True)
    turns = [("user", "w7 w8 "), ("assistant", "w9 w10 "), ("user", "w11"), ("assistant", "w12")][
        : 4 if template else 2
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    conversation, found = Conversation(messages, tuple(range(1, len(turns), 2)), {}, (), "test", None, {}), []
    for tokenizer in (slow, tiny.tokenizer()):
        tokenizer.chat_template = template
        ((example,),) = Masker(tokenizer, 64).encode([conversation])
        found.append((example.token_ids.tolist(), example.loss_mask.tolist()))
    assert not slow.is_fast and found[0] == found[1]


@pytest.mark.actors
def test_a_run_trains_a_remote_model_and_its_exports_keep_the_code(model_folder, tmp_path):
    folder = with_remote_model(with_remote_tokenizer(shutil.copytree(model_folder(), tmp_path / "model")))
    settings = (TRUST, "steps=1", "max_req_tokens=auto", "policy.engine=torch", "policy.sampling_params.stop=[w20]")
    with Command(tiny_config(tmp_path, folder), tmp_path / "run", *settings) as command:
        command.finish()
    export = [sys.executable, "-m", "forge", "export", tmp_path / "run", "--output", tmp_path / "export"]
    subprocess.run(export, check=True, stdin=subprocess.DEVNULL)
    shutil.rmtree(folder)
    for exported in map(str, (tmp_path / "run/model", tmp_path / "export")):
        assert (
            type(AutoModelForCausalLM.from_pretrained(exported, trust_remote_code=True)).__name__ == "LoudForCausalLM"
        )
        assert load_tokenizer(exported, None, True).encode("w7") == [tiny.BOS, 7]
