"""Today's models as they are published, packed, against their publishers' classes on each sequence."""

import pytest
import torch

from forge.models.packing import pack
from forge.training.world import World
from tests import families, plain, published, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of

RECOMPUTED = "trainer.activation_checkpointing=true"
# The long group crosses several chunks of a recurrence, and DeepSeek-V4's widest compression.
GROUPS = (*tiny.tree(), tiny.group(70, [75, 1, 20], 4))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: published.write(name, root) for name in families.FAMILIES}


def outcomes(world, cases):
    results = []
    for folder, groups, settings in cases:
        trainer = Trainer(tiny.config(*settings), tiny.spec(folder), world)
        trainer.backward(groups)
        gradients = gradients_of(trainer, world)
        with torch.no_grad():
            (microbatch,) = pack(groups, 8192)
            results.append((trainer.lm(microbatch)[0].cpu(), gradients))
    return results


def check(folders, ranks, cases, gpu=False):
    models = {name: published.load(folders[name][1]) for name, *_ in cases}
    given = [(folders[name][0], plain.on_policy(models[name], groups, 1.0), layout) for name, groups, *layout in cases]
    results = on_ranks(ranks, outcomes, given, gpu=gpu)[0] if ranks > 1 or gpu else outcomes(ALONE, given)
    for (name, *_), (_, groups, settings), (logprobs, gradients) in zip(cases, given, results, strict=True):
        print(name, *settings)
        expected = [torch.tensor(member.sample.values["logprobs"]) for member in pack(groups, 8192)[0].members]
        torch.testing.assert_close(logprobs, torch.cat(expected), atol=1e-4, rtol=0)
        wanted = plain.dapo_backward(models[name], groups)[1]
        plain.assert_same_tensors({key: one for key, one in gradients.items() if key in wanted or one.any()}, wanted)


ALONE = World(0, 1, torch.device("cpu"))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_packed_logprobs_and_raw_gradients_are_the_publishers(folders, name):
    check(folders, 1, [(name, GROUPS)])


@pytest.mark.actors
def test_they_are_the_same_with_the_tokens_split(folders):
    cases = [(name, GROUPS, "trainer.parallelism.cp=2", RECOMPUTED) for name in families.FAMILIES]
    # One input in all, so the second rank has only padding.
    hybrids = ("qwen3_5", "nemotron3_nano", "deepseek_v4")
    check(folders, 2, cases + [(name, [tiny.group(1, [1])], "trainer.parallelism.cp=2") for name in hybrids])


@pytest.mark.actors
def test_they_are_the_same_with_the_experts_split(folders):
    check(folders, 2, [(name, GROUPS, "trainer.parallelism.ep=2") for name in published.WITH_EXPERTS])


@pytest.mark.actors
def test_split_experts_load_whichever_way_round_they_are_stored(tmp_path):
    folders = {turned: [published.qwen3_vl_moe(tmp_path / str(turned), turned)] * 2 for turned in (True, False)}
    check(folders, 2, [(turned, GROUPS, "trainer.parallelism.ep=2") for turned in folders])


@pytest.mark.gpu
def test_they_are_the_same_on_a_gpu(folders):
    check(folders, 1, [(name, GROUPS) for name in families.FAMILIES], gpu=True)
