"""LoRA against peft's own model, which loads the exported adapter and runs one padded batch."""

import asyncio
import zlib
from dataclasses import replace
from itertools import product

import pytest
import torch
from peft import PeftConfig, PeftModel
from transformers import Zamba2Config, Zamba2ForCausalLM

from forge.config.model import sends_adapter
from forge.errors import InputError
from forge.models import lora
from forge.models.loading import weights_of
from forge.observability import metrics
from forge.rl.types import Batch
from forge.training.parallel import gathered, keep_own, shard_of
from forge.weights.buckets import Reader
from forge.weights.manifest import Manifest
from forge.weights.shared_memory import SharedMemoryChannel
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer
from tests.training.test_layouts import ALL_OPTIONS, EACH_OPTION, SMALL, layout
from tests.training.test_trainer import ALONE, SETTINGS

LORA = ("trainer.lora.rank=8", "trainer.lora.alpha=12")
EXPERTS = "trainer.lora.experts=true"


def adapted(world, spec, *settings, seed=0):
    """A trainer whose adapters are far from zero, as otherwise A would get no gradient."""
    trainer = Trainer(tiny.config(*SETTINGS, *LORA, f"model={spec.folder}", *settings), spec, world)
    for name, adapter in lora.adapters_of(trainer.lm.model).items():
        shard, generator = shard_of(trainer.lm.model, name, adapter), torch.Generator()
        values = torch.randn(shard.full_shape, generator=generator.manual_seed(seed + zlib.crc32(name.encode())))
        keep_own(shard, 0.08 * values)
    return trainer


def outcomes(world, cases, root, dtype="float32"):
    """Each case's gradients, the weights that it sends, and the folder of its adapter."""
    results = []
    for index, (folder, groups, settings) in enumerate(cases):
        trainer = adapted(world, tiny.spec(folder, dtype), *settings)
        trainer.backward(groups)
        trainer.export(root / str(index))
        model, channel = trainer.lm.model, SharedMemoryChannel(on_gpu=False)
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        manifest = Manifest.merge(world.gather(asyncio.run(channel.publish(1, world.rank, trainer.shards()))))
        reader = Reader({name: tensor.shape for name, tensor in weights_of(plain.load(folder)).items()})
        sent = {name: tensor.clone() for name, tensor in reader.tensors(manifest)}
        results.append((dict(gathered(model, world, gradients)), sent, root / str(index)))
    return results


def check(case, outcome, tolerance=1e-4):
    (folder, groups, settings), (gradients, sent, adapter) = case, outcome
    print(folder, *settings)
    start = plain.load(folder)
    # The trainer was given other ones, and must not have used them.
    scored = plain.scored(start, groups, "ref_logprobs", 0.7)
    model = PeftModel.from_pretrained(start, adapter, is_trainable=True).eval()
    expected = {}
    for name, gradient in plain.dapo_backward(model, scored, temperature=0.7, beta=0.3)[1].items():
        path, factor = name.removeprefix("base_model.model.").removesuffix(".default.weight").rsplit(".", 1)
        if key := getattr(wrapper := start.get_submodule(path), "parameter_name", None):
            by_expert = (
                gradient.unflatten(0, (-1, 8))
                if factor == "lora_A"
                else gradient.unflatten(1, (8, -1)).permute(2, 0, 1)
            )
            assert len(by_expert) == wrapper.num_experts
            expected[f"{path.replace('.base_layer', '')}.{key}_{factor}"] = by_expert
        else:
            expected[f"{path}.{factor}.default.weight"] = gradient
    assert (EXPERTS in settings) == any("experts.down_proj" in name and "shared" not in name for name in expected)
    plain.assert_same_tensors(gradients, expected, tolerance)
    plain.assert_same_tensors(sent, weights_of(model.merge_and_unload()), tolerance / 10)


def cases_of(model_folder, *specified):
    return [(model_folder(name), tiny.groups(), settings) for name, *settings in specified]


@pytest.mark.parametrize(
    "specified",
    [
        ("llama", SMALL, "trainer.activation_checkpointing=true"),
        ("qwen3", "trainer.lora.target_modules=[q_proj,mlp.down_proj]"),
        ("gpt2",),
        ("bloom",),
        ("deepseek_v3",),
        ("deepseek_v3", EXPERTS),
        ("granitemoe", EXPERTS, "trainer.backend.experts=torch_mm"),
        ("gpt_oss", EXPERTS),
    ],
    ids=" ".join,
)
def test_raw_gradients_and_merged_weights_equal_pefts(model_folder, tmp_path, specified):
    (case,) = cases_of(model_folder, specified)
    check(case, *outcomes(ALONE, [case], tmp_path))


@pytest.mark.parametrize("settings", [(), (EXPERTS,)])
def test_they_do_so_for_a_model_deep_enough_that_peft_shortens_its_list_of_layers(model_folder, tmp_path, settings):
    case = (model_folder("deepseek_v3", num_hidden_layers=3), tiny.groups(), settings)
    check(case, *outcomes(ALONE, [case], tmp_path))


@pytest.mark.actors
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.large)])
def test_they_do_so_on_several_ranks_with_each_memory_option(model_folder, tmp_path, ranks):
    layouts = [layout(cp=2, ep=2), layout(dp_replicate=2), ()]
    chosen = product(layouts, EACH_OPTION) if ranks == 4 else [(layouts[0], options) for options in EACH_OPTION]
    moe = [("qwen3_moe", EXPERTS, SMALL, *split, *options) for split, options in chosen]
    cases = cases_of(model_folder, *moe, ("gpt2",), ("llama", SMALL, *layouts[1], *ALL_OPTIONS))
    for case, outcome in zip(cases, on_ranks(ranks, outcomes, cases, tmp_path)[0], strict=True):
        check(case, outcome)


def in_bfloat16(world, cases, root):
    model = adapted(world, tiny.spec(cases[0][0], "bfloat16")).lm.model
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    return outcomes(world, cases, root, "bfloat16")


@pytest.mark.actors
@pytest.mark.parametrize(("ranks", "gpu"), [(1, False), (2, False), pytest.param(1, True, marks=pytest.mark.gpu)])
def test_in_bfloat16_only_the_adapters_have_master_weights(model_folder, tmp_path, ranks, gpu):
    folder = model_folder("mistral")
    groups = plain.on_policy(plain.load(folder), tiny.groups(), 0.7)
    # Without a clip, rounding moves no token across its edge.
    case = (folder, [group.with_each("advantage", [0.0] * len(group.episodes)) for group in groups], (SMALL,))
    check(case, *on_ranks(ranks, in_bfloat16, [case], tmp_path, gpu=gpu)[0], tolerance=0.1)


def test_a_new_adapter_changes_nothing_and_a_step_changes_only_it(model_folder, tmp_path):
    folder = model_folder("deepseek_v3")
    config = tiny.config(*SETTINGS, *LORA, EXPERTS, "trainer.optimizer.lr=0.01", "trainer.lora.export=merged")
    trainer = Trainer(config, tiny.spec(folder), ALONE)
    for step, moved in [(1, False), (2, True)]:
        trainer.train_step(Batch(step, tiny.groups()))
        assert (metrics.drain().results()["rl_trainer/kl"] > 0) == moved
    weights, start = weights_of(trainer.lm.model), weights_of(plain.load(folder))
    assert all(torch.equal(t, start[lora.plain_name(name)]) for name, t in weights.items() if not lora.is_adapter(name))
    assert all(lora.is_adapter(shard.name) for shard in trainer.state())
    assert not any(".gate." in name or "lm_head" in name for name in lora.adapters_of(trainer.lm.model))

    trainer.export(tmp_path)
    merged = plain.load(tmp_path)
    total = sum(plain.sample_logprobs(merged, sample).sum() for group in tiny.groups() for sample in group.samples)
    own = sum(part.sum() for parts in trainer.passes.logprobs(tiny.groups()) for part in parts)
    assert own == pytest.approx(total.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("trainer.lora.target_modules=[q_prj]", "no block has a linear q_prj.*q_proj"), (EXPERTS, "has no experts")],
)
def test_an_adapter_for_something_that_the_model_lacks_is_refused(model_folder, setting, message):
    with pytest.raises(InputError, match=message):
        adapted(ALONE, tiny.spec(model_folder()), setting)


def test_only_an_engine_that_applies_all_of_an_adapter_is_sent_one():
    config = tiny.config(*LORA)
    assert sends_adapter(config, "torch", "deepseek_v3") and sends_adapter(config, "vllm", "qwen3")
    assert not sends_adapter(config, "vllm", "deepseek_v3")
    assert not sends_adapter(config, "vllm", "llama", is_quantized=True)
    assert not sends_adapter(replace(config, init="random"), "vllm", "qwen3")
    with pytest.raises(InputError, match=r"sync=adapter, but no engine takes .*experts"):
        sends_adapter(tiny.config(*LORA, EXPERTS, "trainer.lora.sync=adapter"), "torch", "mixtral")


@pytest.mark.parametrize("seed", [None, 3])
def test_an_adapter_names_the_model_only_if_it_was_trained_on_that_models_weights(model_folder, tmp_path, seed):
    config = tiny.config("trainer.lora.rank=2")
    Trainer(config, tiny.spec(model_folder(), random_seed=seed), ALONE).export(tmp_path)
    named = PeftConfig.from_pretrained(tmp_path).base_model_name_or_path
    assert named == (config.model if seed is None else "init=random")


@pytest.mark.actors
def test_blocks_that_share_weights_are_sharded_and_their_adapters_merge(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 4, "mamba_d_state": 8, "chunk_size": 8}
    sizes |= {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"], "adapter_rank": 4}
    torch.manual_seed(0)
    Zamba2ForCausalLM(Zamba2Config(**sizes, initializer_range=0.1)).save_pretrained(folder := tmp_path / "model")
    tiny.tokenizer().save_pretrained(folder)
    case = str(folder), tiny.groups(), ("actors.trainer.procs=2",)
    check(case, on_ranks(2, outcomes, [case], tmp_path)[0][0])
