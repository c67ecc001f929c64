"""A run trains only if its engine and its trainer compute the same model. On a GPU these run in bfloat16."""

import pytest
import torch

from forge.rl import PolicyObjective
from forge.rl.types import Group
from forge.run.parity import limit_of
from forge.training.parity import measure
from forge.training.trainer import Trainer
from forge.training.world import World
from tests import plain, tiny
from tests.run.command import Command

pytestmark = pytest.mark.actors

SHORT = ("steps=1", "loss.beta=0", "eval.path=null")


@pytest.mark.parametrize(
    ("engine", "architecture"),
    [
        ("torch", "qwen3_moe"),
        pytest.param("vllm", "llama", marks=pytest.mark.vllm),
        pytest.param("vllm", "qwen3_moe", marks=[pytest.mark.vllm, pytest.mark.large]),
    ],
)
def test_a_wrong_weight_in_the_engine_stops_the_run_before_step_1(config, model_folder, tmp_path, engine, architecture):
    settings = (*SHORT, f"policy.engine={engine}", f"model={model_folder(architecture)}")
    run = Command(config, tmp_path, *settings, program=("-m", "tests.run.wrong_weight")).finish(1)
    assert "do not compute the same model" in run.err and f"The {engine} engine" in run.err
    assert run.status()["state"] == "failed" and not run.episodes() and not (run.folder / "model").exists()


@pytest.mark.vllm
@pytest.mark.large
def test_so_does_a_difference_that_only_long_sequences_show(config, model_folder, tmp_path):
    model = f"model={model_folder('mistral', sliding_window=64)}"
    wider = "policy.engine_args.hf_overrides={sliding_window: 1024}"
    run = Command(config, tmp_path, *SHORT, model, "policy.engine=vllm", wider).finish(1)
    assert "do not compute the same model" in run.err and "after 240 tokens" in run.err


@pytest.mark.large
def test_a_model_that_rescales_its_weights_in_eval_mode_is_sampled_as_it_is_trained(config, model_folder, tmp_path):
    model = f"model={model_folder('rwkv', rescale_every=1)}"
    run = Command(config, tmp_path, *SHORT, model, "steps=2", "max_policy_age=0").finish()
    assert max(value for row in run.metrics()[1:] for key, value in row.items() if "gen_kl_error" in key) < 1e-6


def test_a_policy_that_is_sure_of_all_tokens_but_one_passes_in_bfloat16(model_folder, tmp_path):
    """As training leaves it: a toss-up and then a fixed phrase. The sampler is transformers in float32."""
    torch.manual_seed(0)
    model, phrase = plain.load(model_folder("qwen3")), [7, *range(10, 33)]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        ids = torch.cat([torch.randint(64, (16, 8)), torch.tensor([phrase] * 16)], 1)
        model(ids, labels=ids.masked_fill(torch.arange(32) < 8, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.lm_head.weight[8] = model.lm_head.weight[7] * (1 + 0.02 * torch.randn(64))
        model.model.norm.weight *= 40 / model(ids).logits[:, 7].max()
        model.bfloat16().float().save_pretrained(tmp_path)
        prompts = [tiny.group(8, [], seed).prompt for seed in range(24)]
        exact = [plain.logprobs(model, prompt.token_ids, tuple(phrase)).tolist() for prompt in prompts]
    groups = [Group(p, (tiny.episode(p.token_ids, phrase, one),)) for p, one in zip(prompts, exact, strict=True)]
    trainer = Trainer(
        tiny.config(),
        tiny.spec(str(tmp_path), "bfloat16"),
        World(0, 1, torch.device("cpu")),
        PolicyObjective(tiny.config()),
    )
    assert max(gap / limit_of(tiny.config(), "bfloat16", rounding) for gap, rounding in measure(trainer, groups)) < 1
