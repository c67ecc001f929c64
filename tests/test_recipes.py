"""Every bundled recipe: its rules, its plan at full size, and a tiny model of its architecture under its layout."""

import json
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from jinja2 import TemplateError

from benchmarks.shapes import MODELS
from forge.config.model import read_model_config
from forge.config.schema import ParallelismConfig
from forge.observability import metrics
from forge.observability.gates import parse_gate
from forge.rl.types import Batch
from forge.run.algorithm import find_algorithm, load_any
from forge.run.plan_report import plan_report
from forge.training.trainer import Trainer
from tests import families, plain, tiny
from tests.moe.test_replay import randomly_routed
from tests.ranks import on_ranks
from tests.training.test_trainer import ALONE

ROOT = Path(__file__).parents[1]
RECIPES = sorted(f"{path.parent.name}/{path.stem}" for path in ROOT.glob("apps/*/*.yaml"))
# The models that are trained tiny in their publishers' layouts.
FAMILIES = {
    "SmolVLM-256M": "smolvlm",
    "Qwen3.5-2B": "qwen3_5",
    "Qwen3.5-35B-A3B": "qwen3_5_moe",
    "gpt-oss-20b": "gpt_oss",
    "NVIDIA-Nemotron-3-Nano-30B-A3B": "nemotron3_nano",
    "GLM-4.7-Flash": "glm4_moe_lite",
    "Moonlight-16B-A3B": "moonlight",
    "DeepSeek-V3": "deepseek_v3",
    "DeepSeek-V4-Flash": "deepseek_v4",
}


def short_name(model):
    return re.sub(r".*/|-(Instruct|Base|BF16)$", "", model)


def shape_of(model):
    return MODELS[short_name(model)]


def planned(folder, name, *overrides):
    for key in {"model", "teacher"} & (keys := vars(load_any(name))).keys():
        (folder / key).mkdir()
        (folder / key / "config.json").write_text(json.dumps(shape_of(keys[key])))
        overrides += (f"{key}={folder / key}",)
    return plan_report(load_any(name, overrides), "h100-80gb")


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_the_rules_and_fits_its_gpus(tmp_path, name):
    config, (plan, refusal) = load_any(name), planned(tmp_path, name)
    trainer, mesh = config.trainer, plan["roles"]["trainer"]["mesh"]
    assert refusal is None and name.partition("/")[2] in (ROOT / "docs" / "guide.md").read_text()
    assert config.gates and all(map(parse_gate, config.gates))
    assert mesh["dp_replicate"] * mesh["dp_shard"] == config.actors.trainer.ranks
    assert mesh["ep"] * mesh["ep_shard"] == mesh["dp_shard"] or mesh["ep"] == 1
    # No rank is left without a part of the batch.
    assert config.batch_shape().groups >= config.actors.trainer.ranks // mesh["cp"]
    # Speed and memory are left to the plan, whose full micro-batch suits tensor cores on every rank.
    assert not any(why.endswith("as configured") for why in plan["chosen"].values())
    assert int(plan["chosen"]["trainer.max_tokens_per_microbatch"].partition(",")[0]) % 64 == trainer.lora.rank % 8 == 0
    # Only `auto` compares the kernels with torch before it trains on them.
    assert trainer.backend.dispatcher == "auto"
    # `auto` takes the grouped GEMM only for such sizes.
    settings = read_model_config(str(tmp_path / "model"))
    assert settings["hidden_size"] % 8 == settings.get("moe_intermediate_size", 0) % 8 == 0


def test_deepseek_asks_for_no_more_nodes_than_it_needs(tmp_path):
    config = load_any("deepseek_v3")
    fewer = config.actors.trainer.hosts - config.trainer.parallelism.ep // config.actors.trainer.procs
    assert planned(tmp_path, "deepseek_v3", f"actors.trainer.hosts={fewer}")[1]


def test_deepseek_v4s_template_has_its_turns_and_refuses_others():
    template = (ROOT / load_any("deepseek_v4_flash").chat_template).read_text()
    render = partial(tiny.tokenizer().apply_chat_template, chat_template=template, tokenize=False)
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    expected = "<s>s<｜User｜>u<｜Assistant｜></think>a</s><｜User｜>u<｜Assistant｜></think>"
    assert render(turns, add_generation_prompt=True) == expected
    with pytest.raises(TemplateError, match="no turn for the role tool"):
        render([{"role": "tool", "content": ""}])


def scaled_down(name):
    """Each degree above 1 becomes 2, the shards too. Returns the ranks and the config."""
    config = load_any(name, ["steps=3", "trainer.optimizer.lr=1e-3", "trainer.optimizer.warmup_steps=0"])
    full = config.trainer.parallelism
    small = ParallelismConfig(**{key: min(degree, 2) for key, degree in vars(full).items()})
    shards = min(config.actors.trainer.ranks // (full.ep * full.dp_replicate), 2)
    trainer = replace(config.trainer, parallelism=small, max_tokens_per_microbatch=24)
    return math.lcm(small.ep * small.dp_replicate * shards, small.cp), replace(config, trainer=trainer)


def with_frozen_models(group):
    """The reference is the sampler, and the teacher finds every token less likely."""
    own = [sample.values["logprobs"] for sample in group.samples]
    return group.with_values("ref_logprobs", own).with_values("teacher_logprobs", [values - 1 for values in own])


def tiny_folders(model, model_folder, root):
    """A tiny model as it is published, and the same with plain weights."""
    if not (family := families.FAMILIES.get(FAMILIES.get(short_name(model)))):
        return [model_folder(shape_of(model)["model_type"])] * 2
    folder = family(root / model, families.word_tokenizer())
    is_quantized = "quantization_config" in shape_of(model)
    return folder, family(
        root / "plain" / model, families.word_tokenizer(), quantized=False
    ) if is_quantized else folder


def losses(world, cases):
    """This rank's part of each step's loss, on one batch."""
    results = []
    for config, folder, objective, groups in cases:
        trainer = Trainer(config, tiny.spec(folder, trust_remote_code=config.trust_remote_code), world, objective)
        results.append([])
        for step in range(1, config.steps + 1):
            trainer.train_step(Batch(step, groups))
            results[-1].append(metrics.drain().results().get(objective.metric, 0))
    return results


@pytest.mark.parametrize("ranks", [1, *(pytest.param(n, marks=pytest.mark.actors) for n in (2, 4))])
def test_a_recipe_trains_a_tiny_model_of_its_architecture(model_folder, tmp_path, ranks):
    cases = []
    for name, (size, config) in zip(RECIPES, map(scaled_down, RECIPES), strict=True):
        assert size in (1, 2, 4)
        if size == ranks:
            folder, unquantized = tiny_folders(config.model, model_folder, tmp_path)
            groups = plain.on_policy(plain.load(unquantized), tiny.groups(), 1.0)
            groups = [with_frozen_models(group) for group in groups]
            if name.startswith("dpo/"):
                groups = [replace(group, episodes=group.episodes[:2]) for group in groups if group.episodes[1:]]
            groups = randomly_routed(unquantized, groups) if config.trainer.router_replay else groups
            cases.append((config, folder, find_algorithm(name.partition("/")[0])[0].objective(config), groups))
    by_rank = [losses(ALONE, cases)] if ranks == 1 else on_ranks(ranks, losses, cases)
    assert cases
    for (config, *_), parts in zip(cases, zip(*by_rank, strict=True), strict=True):
        first, *_, last = map(sum, zip(*parts, strict=True))
        assert last < first - 0.01, config.output_dir
