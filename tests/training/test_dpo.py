"""DPO from rows to the raw gradient, against TRL's DPOTrainer and against plain transformers."""

import zlib

import pytest
import torch
from peft import PeftModel

from apps.dpo.main import ALGORITHM
from forge.config.loading import build, parse_override
from forge.models import lora
from forge.observability import metrics
from forge.training.parallel import keep_own, shard_of
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.data.files import saved
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of, merged
from tests.training import pairs

ALONE = World(0, 1, torch.device("cpu"))
RANKS = [1, pytest.param(2, marks=pytest.mark.actors)]
TRL = pairs.recorded()
SMALL = "trainer.max_tokens_per_microbatch=12"


def config_of(*overrides):
    settings = ("model=tiny", "dataset.path=unread", "dataset.shuffle=false", "max_sequence_tokens=64", *overrides)
    return build(ALGORITHM.schema, [parse_override(text, ALGORITHM.schema) for text in settings])


def groups_of(rows, path, folder):
    config = config_of(f"dataset.path={saved(path, rows).path}", f"prompts_per_step={len(rows)}")
    dataset = ALGORITHM.dataset(config, tiny.spec(folder))
    assert dataset.load() == len(rows)
    return dataset.batch(1).groups


def outcomes(world, cases, adapter=None):
    """Each case's gradients and metrics. With LoRA, `adapter` gets the adapters, which are far from zero."""
    results = []
    for policy, reference, groups, settings in cases:
        config = config_of(f"model={policy}", *settings)
        trainer = Trainer(config, tiny.spec(policy), world, ALGORITHM.objective)
        for frozen in config.frozen_models().values():
            groups = Reference(config, tiny.spec(reference), world, frozen).score(groups)
        for name, weight in lora.adapters_of(trainer.lm.model).items():
            shard = shard_of(trainer.lm.model, name, weight)
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            keep_own(shard, 0.08 * torch.randn(shard.full_shape, generator=generator))
        if config.trainer.lora.rank:
            trainer.export(adapter)
        metrics.record_metric("loss", trainer.backward(groups)[2], metrics.Reduce.SUM)
        results.append((gradients_of(trainer, world), metrics.drain()))
    return results


def on(ranks, *arguments):
    by_rank = [outcomes(ALONE, *arguments)] if ranks == 1 else on_ranks(ranks, outcomes, *arguments)
    return [(own[0][0], merged(records for _, records in own)) for own in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("ranks", RANKS)
def test_the_loss_and_the_raw_gradient_equal_trls_in_each_of_its_layouts(tmp_path, ranks):
    policy, reference = pairs.save_models(tmp_path)
    batches = [groups_of(trl["rows"], tmp_path / f"{name}.jsonl", policy) for name, trl in TRL["layouts"].items()]
    settings = [(f"loss.beta={TRL['beta']}", *own) for own in [(), (SMALL,), (SMALL,), ()]]
    cases = [(policy, reference, *case) for case in zip(batches, settings, strict=True)]
    for trl, (gradients, row) in zip(TRL["layouts"].values(), on(ranks, cases), strict=True):
        found = [row["loss"], row["dpo/margin"], row["dpo/accuracy"]]
        assert found == pytest.approx([trl["loss"], trl["rewards/margins"], trl["rewards/accuracies"]], abs=1e-5)
        assert gradients.keys() == trl["gradients"].keys()
        for name, own in pairs.fingerprint(gradients).items():
            assert own == pytest.approx(trl["gradients"][name], abs=1e-4 * trl["gradients"][name][0]), name


def plain_loss(model, reference, groups, beta):
    def reward(sample):
        start = plain.sample_logprobs(reference, sample).detach()
        return beta * (plain.sample_logprobs(model, sample) - start).sum()

    margins = torch.stack([reward(chosen) - reward(rejected) for chosen, rejected in (one.samples for one in groups)])
    (loss := -margins.sigmoid().log().mean()).backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.fixture
def groups(model_folder, tmp_path):
    return groups_of(TRL["layouts"]["conversational"]["rows"], tmp_path / "pairs.jsonl", model_folder())


@pytest.mark.parametrize("ranks", RANKS)
def test_with_lora_the_reference_is_the_model_without_its_adapters(model_folder, groups, tmp_path, ranks):
    folder, adapter = model_folder(), tmp_path / "adapter"
    ((gradients, row),) = on(ranks, [(folder, None, groups, ("loss.beta=0.3", "trainer.lora.rank=4", SMALL))], adapter)
    model = PeftModel.from_pretrained(plain.load(folder), adapter, is_trainable=True).eval()
    loss, expected = plain_loss(model, plain.load(folder), groups, 0.3)
    assert row["loss"] == pytest.approx(loss, rel=1e-4)
    plain.assert_same_tensors(gradients, {name.removeprefix("base_model.model."): g for name, g in expected.items()})


@pytest.mark.actors
def test_a_model_that_cannot_be_packed_trains_on_ranks_with_unequal_work(model_folder, groups):
    # Three pairs for two ranks, and then one.
    cases = [
        (model_folder("mamba"), model_folder("bloom"), groups[:3], ("trainer.activation_checkpointing=true",)),
        (model_folder("bloom"), model_folder("rwkv"), groups[2:3], ("trainer.defer_fsdp_grad_sync=true",)),
        (model_folder("deepseek_v4"), model_folder("mixtral"), groups[:3], ("trainer.parallelism.ep=2",)),
    ]
    for (policy, reference, own, _), (gradients, row) in zip(cases, on(2, cases), strict=True):
        loss, expected = plain_loss(plain.load(policy), plain.load(reference), own, 0.1)
        assert row["loss"] == pytest.approx(loss, rel=1e-4)
        plain.assert_same_tensors(gradients, expected)


def test_the_prompt_of_a_pair_is_computed_once(model_folder, groups):
    (group,) = plain.scored(plain.load(model_folder()), groups[:1], "ref_logprobs")
    trainer = Trainer(config_of(), tiny.spec(model_folder()), ALONE, ALGORITHM.objective)
    chosen, rejected = group.samples
    assert trainer.backward([group])[0] == chosen.prompt_length + (chosen.targets - 1) + (rejected.targets - 1)
