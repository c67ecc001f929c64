"""A model comes out as it went in: with its publisher's class, tensor names, config and side files."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from forge.cli import main
from forge.config.model import ModelSpec
from forge.errors import InputError
from forge.models import lora
from forge.models.loading import load_model, weights_of
from forge.models.packing import MicroBatch
from forge.observability import metrics
from forge.rl.types import Batch
from forge.training import checkpoint
from forge.training import checkpoint_format as disk
from forge.training.merging import merge
from forge.training.world import World
from tests import plain, tiny
from tests.families import FAMILIES, word_tokenizer
from tests.published import qwen3_vl_moe
from tests.trainers import Trainer

ALONE = World(0, 1, torch.device("cpu"))
PROMPT, RESPONSE = list(range(7, 19)), list(range(30, 36))
LORA = "trainer.lora.rank=2"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(family, folder="start", **settings):
    return FAMILIES[family](Path(folder).absolute(), word_tokenizer(), **settings)


def changed(folder, *settings, **options):
    """A trainer, each of whose trained tensors has left its starting value."""
    trainer = Trainer(config := tiny.config(*settings), tiny.spec(folder, max_tokens=32, **options), ALONE)
    torch.manual_seed(0)
    for parameter in filter(lambda one: one.requires_grad, trainer.lm.parameters()):
        parameter.data.add_(0.02 * torch.randn_like(parameter))
    return trainer, config


def save_checkpoint(tensors, folder, config, checksum=None, dtype="float32"):
    """`tensors` is a trainer, or the whole tensors of one."""
    (path := Path("run/checkpoints/step_1")).mkdir(parents=True)
    if isinstance(tensors, Trainer):
        checkpoint.Writer(ALONE).write(checkpoint.Save(tensors.state(), copy=False), path)
        checksum = tensors.starting_checksum
    else:
        dcp.save(tensors, checkpoint_id=path, no_dist=True)
    inputs = {"model": folder, "tokenizer": folder, "chat_template": None}
    files = {file.name: disk.Checksum.of(file) for file in path.iterdir()}
    disk.seal(
        path, disk.State(1, 1, 0, asdict(config) | inputs, inputs | {"weights": checksum}, dtype=dtype), [], files
    )
    return path


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_bytes())


def tensors_in(folder):
    return load_file(Path(folder, "model.safetensors"))


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def load_published(folder):
    """The model in the class that its config names, and the tensors that this class has no use for."""
    model, report = getattr(transformers, read(folder)["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model, set(report["unexpected_keys"])


def assert_scores_as(trainer, model):
    expected = trainer.lm(MicroBatch().add(PROMPT, [RESPONSE]))[0]
    torch.testing.assert_close(plain.logprobs(model, PROMPT, RESPONSE), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_comes_out_as_it_went_in(family):
    start = publish(family)
    twin = publish(family, "twin", quantized=False)
    trainer, config = changed(start)
    trainer.export(Path("own"))
    model, unused = load_published("own")
    assert unused == load_published(twin)[1]
    assert_scores_as(trainer, model)
    assert {n: t.shape for n, t in tensors_in("own").items()} == {n: t.shape for n, t in tensors_in(twin).items()}
    assert read("own") == json.loads(json.dumps(read(twin)).replace('dtype": "bfloat16"', 'dtype": "float32"'))
    own, published = files_in("own"), files_in(twin)
    assert own.keys() == published.keys()
    assert {name for name in own if own[name] != published[name]} == {"config.json", "model.safetensors"}

    # With the starting values back, every tensor must be the publisher's again, in its type too.
    starting = weights_of(load_model(tiny.spec(start), torch.float32))
    for name, tensor in weights_of(trainer.lm.model).items():
        tensor.data.copy_(starting[name])
    save_checkpoint(trainer, start, config)
    assert main(["export", "run", "--dtype=published", "--output=half"]) == 0
    torch.testing.assert_close(tensors_in("half"), tensors_in(twin), atol=0, rtol=0)
    assert read("half") == read(twin)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "gemma4_e", "gpt_oss", "deepseek_v4", "nemotron3_nano"])
def test_an_adapter_fits_the_published_class_and_merges_into_its_layout(family):
    start, twin = publish(family), publish(family, "twin", quantized=False)
    trainer, config = changed(start, LORA)
    trainer.export(Path("adapter"))
    assert_scores_as(trainer, peft.PeftModel.from_pretrained(load_published(twin)[0], "adapter"))
    assert Path("adapter/preprocessor_config.json").exists() == Path("start/preprocessor_config.json").exists()
    save_checkpoint(trainer, start, config)
    assert main(["export", "run", "--dtype=published"]) == 2
    assert main(["export", "run", "--merge", "--output=merged"]) == 0
    assert_scores_as(trainer, load_published("merged")[0])
    assert tensors_in("merged").keys() == tensors_in(twin).keys()
    config.trainer.lora.export = "merged"
    trainer.export(Path("own"))
    assert files_in("own") == files_in("merged")


def test_a_run_that_starts_from_an_adapter_exports_in_the_layout_of_its_base():
    trainer, _ = changed(start := publish("gemma4_e"), LORA)
    trainer.export(Path("adapter"))
    merge("adapter", start, merged := Path("merged").absolute(), "digest")
    Trainer(tiny.config(), ModelSpec(str(merged), start, max_tokens=32), ALONE).export(Path("own"))
    assert_scores_as(trainer, load_published("own")[0])
    assert (tensors_in("own").keys(), files_in("own").keys()) == (tensors_in(start).keys(), files_in(start).keys())


@pytest.mark.parametrize("experts", [False, True])
def test_a_run_in_bfloat16_merges_its_adapters_into_unrounded_weights(experts):
    """The start is an earlier run's export, in float32, with experts that transformers stacks as it loads them."""
    changed(publish("moonlight"))[0].export(start := Path("first").absolute())
    settings = (LORA, f"trainer.lora.experts={experts}", "trainer.lora.export=merged")
    trainer, config = changed(str(start), *settings, dtype="bfloat16")
    trainer.export(Path("own"))
    for name in ["model.norm.weight", *["model.layers.1.mlp.experts.3.up_proj.weight"] * (not experts)]:
        assert torch.equal(tensors_in("own")[name], tensors_in(start)[name])
    save_checkpoint(trainer, str(start), config)
    assert main(["export", "run", "--merge", "--output=merged"]) == 0
    torch.testing.assert_close(tensors_in("own"), tensors_in("merged"), atol=0, rtol=0)


def test_weights_that_are_stored_as_one_and_split_as_they_load_are_merged_once():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 8, "moe_intermediate_size": 16}
    config = transformers.AutoConfig.for_model("sarvam_moe", **sizes, num_experts_per_tok=2, pad_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("start")
    tiny.tokenizer().save_pretrained("start")
    assert any("query_key_value" in name for name in tensors_in("start"))
    (trainer := changed("start", LORA, "trainer.lora.export=merged")[0]).export(Path("own"))
    assert_scores_as(trainer, load_published("own")[0])


def test_a_tower_whose_weights_are_split_as_they_load_is_carried_over_whole(model_folder):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = transformers.AutoConfig.from_pretrained(model_folder("deepseek_v3"))
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("start")
    tiny.tokenizer().save_pretrained("start")
    assert any("wqkv" in name for name in tensors_in("start"))
    trainer, config = changed("start")
    save_checkpoint(trainer, "start", config)
    assert main(["export", "run", "--output=out"]) == 0
    assert tensors_in("out").keys() == tensors_in("start").keys() and not Path("out/INCOMPLETE.txt").exists()


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("settings", [(), (LORA, "trainer.lora.experts=true", "trainer.lora.export=merged")])
def test_experts_that_load_either_way_round_come_out_as_they_were_stored(transposed, settings):
    tensors = tensors_in(start := qwen3_vl_moe("start", transposed))
    (trainer := changed(start, *settings)[0]).export(Path("own"))
    assert {n: t.shape for n, t in tensors_in("own").items()} == {n: t.shape for n, t in tensors.items()}
    assert_scores_as(trainer, load_published("own")[0])


def test_a_float32_model_exports_in_bfloat16_but_for_its_router(model_folder):
    changed(model_folder("deepseek_v3"), "export_dtype=bfloat16")[0].export(Path("own"))
    wide = [name for name, tensor in tensors_in("own").items() if tensor.dtype != torch.bfloat16]
    assert "model.layers.1.mlp.gate.e_score_correction_bias" in wide and all(".mlp.gate." in name for name in wide)
    assert read("own")["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("settings", "exported"),
    [((), "bfloat16"), (("export_dtype=float32",), "float32"), ((LORA, "trainer.lora.export=merged"), "float32")],
)
def test_a_run_in_bfloat16_exports_the_weights_that_it_computes_with(settings, exported):
    trainer, config = changed(start := publish("llama3_2"), *settings, dtype="bfloat16")
    trainer.export(Path("own"))
    assert {tensor.dtype for tensor in tensors_in("own").values()} == {getattr(torch, exported)}
    save_checkpoint(trainer, start, config, dtype="bfloat16")
    assert main(["export", "run", "--merge", "--output=out"]) == 0
    assert files_in("out") == files_in("own") and read("own")["torch_dtype"] == exported


@pytest.mark.parametrize(("configured", "exported"), [("bfloat16", "bfloat16"), ("auto", "float32")])
def test_a_checkpoint_that_notes_no_dtype_exports_by_its_config_or_says_so(configured, exported, caplog):
    trainer, config = changed(start := publish("llama3_2"), f"trainer.dtype={configured}")
    save_checkpoint(trainer, start, config, dtype=None)
    assert main(["export", "run", "--output=out"]) == 0
    assert read("out")["torch_dtype"] == exported and ("--dtype bfloat16" in caplog.text) == (configured == "auto")


def test_a_tied_head_that_is_stored_is_trained_with_its_embedding():
    tensors = tensors_in(start := publish("llama3_2"))
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, "start/model.safetensors")
    (trainer := changed(start)[0]).export(Path("own"))
    assert torch.equal(tensors_in("own")["lm_head.weight"], trainer.lm.model.lm_head.weight)


@pytest.mark.parametrize("vision", ["frozen", "trained"])
def test_a_tower_is_stored_and_exported_from_the_run_only_if_it_is_trained(vision):
    trainer, config = changed(start := publish("gemma4_e"), vision=vision)
    assert any("vision" in shard.name for shard in trainer.state()) == (vision == "trained")
    assert not any("audio" in shard.name for shard in trainer.state())
    state = disk.open_checkpoint(save_checkpoint(trainer, start, config)).state
    assert main(["export", "run", "--output=out"]) == 0
    before, after = tensors_in(start), tensors_in("out")
    moved = {name.split(".")[1] for name in before if after[name].dtype != before[name].dtype}
    assert moved == {"language_model", *(["vision_tower", "embed_vision"] if vision == "trained" else [])}
    exported = weights_of(load_published("out")[0])
    assert all(torch.equal(exported[name], tensor) for name, tensor in weights_of(trainer.lm.model).items())
    if vision == "frozen":
        trainer.starting_checksum = "of other weights"
        with pytest.raises(InputError, match="trained on other weights"):
            trainer.resume_from(state)


@pytest.mark.parametrize("family", ["gemma3", "gemma4_e", "qwen3_5_moe", "deepseek_v4"])
def test_with_random_weights_the_towers_are_drawn_from_the_seed(family):
    Path(start := publish(family), "model.safetensors").unlink()
    (trainer := changed(start, "init=random", random_seed=3)[0]).export(Path("own"))
    assert_scores_as(trainer, model := load_published("own")[0])
    drawn = weights_of(load_model(tiny.spec(start, random_seed=3, vision="frozen"), torch.float32))
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in drawn.items() if "vis" in name)


def test_only_the_models_own_side_files_are_copied():
    start = publish("moonlight")
    kept = {"LICENSE.txt": "", "helpers.py": "", "chat_template.json": '{"chat_template": "old"}'}
    kept |= {"modeling_deepseek.py": "from .helpers import a", "processor_config.json": '{"chat_template": "old"}'}
    for name, text in (
        kept | dict.fromkeys([".env", "train.py", "optimizer.pt", "keys.json", "README.md"], "")
    ).items():
        Path(start, name).write_text(text)
    changed(start)[0].export(Path("own"))
    assert files_in("own").keys() == files_in(publish("moonlight", "bare")).keys() | kept.keys()
    Path("new.jinja").write_text(tiny.TEMPLATE)
    changed(start, "chat_template=new.jinja")[0].export(Path("other"))
    assert [name for name, text in files_in("other").items() if b'"old"' in text] == []
    assert transformers.AutoTokenizer.from_pretrained("other", trust_remote_code=False).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("fault", ["gone", "changed"])
def test_without_the_starting_weights_the_trained_ones_are_kept_and_the_gap_is_named(fault, capsys):
    trainer, config = changed(start := publish("qwen3_5"))
    save_checkpoint(trainer, start, config)
    other = {name: tensor + 1 for name, tensor in tensors_in(start).items()}
    Path(start, "model.safetensors").unlink()
    if fault == "changed":
        save_file(other, "start/model.safetensors")
    trainer.export(Path("own"))
    assert "(model.visual, the multi-token prediction layers)" in metrics.drain().notices[-1]
    assert Path("own/INCOMPLETE.txt").exists()
    assert_scores_as(trainer, plain.load("own"))
    assert main(["export", "run"]) == 2 and "Put the starting weights back" in capsys.readouterr().err
    assert main(["export", "run", "--accept-changes", "--output=out"]) == 0
    assert Path("out/INCOMPLETE.txt").exists() == (fault == "gone")


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_a_checkpoint_of_the_class_that_release_0_1_loaded_resumes_and_exports(family, rank):
    """That is Qwen3.5's text-only class, and Gemma with towers, which had adapters and moments but no gradient."""
    model = plain.load(start := publish(family))
    targets = ["up_proj", *(["fc1"] if family == "gemma3" else ["up_proj.linear"] if family == "gemma4" else [])]
    if rank:
        linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
        settings = peft.LoraConfig(r=2, lora_alpha=4, target_modules=[n for n in linear if n.endswith(tuple(targets))])
        peft.inject_adapter_in_model(settings, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1.0, weight_decay=0)

    def step():
        plain.dapo_backward(model, tiny.groups()[2:], temperature=1.0, beta=0.3)
        optimizer.step()

    step()
    tensors = {}
    for name, weight in (lora.adapters_of(model) or weights_of(model)).items():
        zeros = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        moments = (optimizer.state.get(weight) or zeros) if weight.requires_grad else {}
        tensors |= {f"model.{name}": weight.detach(), **{f"optimizer.{name}.{key}": t for key, t in moments.items()}}
    settings = [f"trainer.optimizer.{setting}" for setting in ("lr=0.01", "eps=1.0", "max_grad_norm=null")]
    trainer, config = changed(
        start, "loss.beta=0.3", f"trainer.lora={{rank: {rank}, target_modules: [up_proj]}}", *settings
    )
    checkpoint.load(path := save_checkpoint(tensors, start, config), trainer.state())
    assert main(["export", "run", "--merge", "--output=out"]) == 0
    assert_scores_as(trainer, model)
    assert_scores_as(trainer, load_published("out")[0])
    assert tensors_in("out").keys() == tensors_in(start).keys()
    if rank:
        return
    step()
    trainer.train_step(Batch(2, tiny.groups()[2:]))
    assert_scores_as(trainer, model)
    Path(start, "model.safetensors").unlink()
    assert main(["export", "run", "--output=alone"]) == 0
    assert torch.equal(*(plain.logprobs(plain.load(one), PROMPT, RESPONSE) for one in ("alone", "out")))
    if family == "gemma3":  # A tower that has been trained is never dropped.
        shutil.rmtree("run")
        save_checkpoint({name: t + 1 if name.endswith(".step") else t for name, t in tensors.items()}, start, config)
        with pytest.raises(InputError, match="does not fit the model"):
            checkpoint.load(path, trainer.state())


@pytest.mark.parametrize("settings", [(), (LORA, "trainer.lora.export=merged")], ids=["whole", "merged"])
def test_a_model_that_rescales_its_weights_in_eval_mode_is_exported_without_that(model_folder, settings):
    start = model_folder("rwkv", rescale_every=1)
    trainer, config = changed(start, *settings)
    trainer.export(Path("own"))
    save_checkpoint(trainer, start, config)
    assert main(["export", "run", "--output=later", *["--merge"] * bool(settings)]) == 0
    for folder in ("own", "later"):
        assert_scores_as(trainer, load_published(folder)[0])


def test_such_a_model_keeps_its_starting_weights_in_bfloat16_too(model_folder):
    start, config = model_folder("rwkv", rescale_every=1), tiny.config("trainer.dtype=bfloat16", "export_dtype=float32")
    trainer = Trainer(config, tiny.spec(start, "bfloat16", max_tokens=32), ALONE)
    scores = trainer.lm(MicroBatch().add(PROMPT, [RESPONSE]))[0]
    torch.testing.assert_close(scores, plain.logprobs(plain.load(start), PROMPT, RESPONSE), atol=0.05, rtol=0)
    trainer.lm.compute_copies.release()
    trainer.export(Path("own"))
    torch.testing.assert_close(tensors_in("own"), tensors_in(start), atol=0, rtol=0)
