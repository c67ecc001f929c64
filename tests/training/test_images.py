"""Packed samples with images, against their publishers' classes and processors on each sequence."""

from collections import deque

import numpy as np
import pytest
import torch

from forge.data.messages import with_own_images
from forge.data.rows import Row
from forge.data.tokenizer import encode_prompt, load_run_tokenizer
from forge.generation.embedded.decoders import BatchingDecoder
from forge.generation.embedded.sampling import Generation
from forge.generation.engine import Request
from forge.models.causal_lm import CausalLM
from forge.models.loading import load_model
from forge.models.packing import MicroBatch, pack
from forge.rl.types import Completion, Episode, Group, Sample
from forge.training.world import World
from tests import pictures, plain, published, tiny
from tests.pictures import noise, said
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of

ALONE = World(0, 1, torch.device("cpu"))
# The first two have equal ids. The third goes on from the first, with a later image of another shape.
CHATS = (
    [said("w7 ", noise(0), " w8")],
    [said("w7 ", noise(1), " w8")],
    [said("w7 ", noise(0), " w8"), said("w9", role="assistant"), said(noise(2, (16, 40)), noise(1), " w10")],
    [said("w7 w11")],
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: pictures.write(name, tmp_path_factory.mktemp(name)) for name in pictures.SEEING}


def prompts(folder, chats=CHATS):
    tokenizer = load_run_tokenizer(tiny.spec(folder, vision="frozen"))
    return [encode_prompt(tokenizer, Row(with_own_images(chat), None, {}, "row"), None) for chat in chats]


def reference(folder, chats=CHATS):
    """On-policy groups, and the gradient of their loss by plain transformers."""
    model, own, groups, terms = published.load(folder), pictures.processor(folder), [], []
    for index, (chat, ids) in enumerate(zip(chats, prompts(folder, chats), strict=True)):
        assert [*ids] == pictures.inputs(own, chat)["input_ids"][0].tolist()
        shown = [part["image"] for message in chat for part in message["content"] if "image" in part]
        episodes = []
        for response, advantage in (([9, 3], 1.0 + index), ([20, 21, 22 + index, 23], -0.7)):
            values = pictures.logprobs(model, own, [*ids, *response], [0] * len(ids) + [1] * len(response), shown)
            episodes.append(tiny.episode(ids, response, values.tolist(), advantage=advantage))
            terms.append(-advantage * values)
        groups.append(Group(tiny.group(1, [], index).prompt, tuple(episodes)))
    torch.cat(terms).mean().backward()
    return groups, {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def outcomes(world, cases):
    results = []
    for folder, groups, settings, options in cases:
        trainer = Trainer(tiny.config(*settings), tiny.spec(folder, **{"vision": "trained"} | options), world)
        trainer.backward(groups)
        gradients = gradients_of(trainer, world)
        with torch.no_grad():
            results.append((trainer.lm(pack(groups, 8192)[0])[0].cpu(), gradients))
    return results


def check(folders, ranks, cases, gpu=False):
    expected = [reference(folders[name], chats) for name, chats, *_ in cases]
    given = [(folders[name], own[0], settings, {}) for (name, _, *settings), own in zip(cases, expected, strict=True)]
    results = on_ranks(ranks, outcomes, given, gpu=gpu)[0] if ranks > 1 or gpu else outcomes(ALONE, given)
    for case, (groups, wanted), (logprobs, gradients) in zip(cases, expected, results, strict=True):
        print(case[0], *case[2:])
        own = [torch.tensor(member.sample.values["logprobs"]) for member in pack(groups, 8192)[0].members]
        torch.testing.assert_close(logprobs, torch.cat(own), atol=1e-4, rtol=0)
        assert any(one.any() for name, one in wanted.items() if ".vis" in name)
        plain.assert_same_tensors({key: one for key, one in gradients.items() if key in wanted or one.any()}, wanted)


@pytest.mark.parametrize("name", pictures.SEEING)
def test_ids_logprobs_and_raw_gradients_with_images_are_the_publishers(folders, name):
    check(folders, 1, [(name, CHATS)])


@pytest.mark.actors
def test_they_are_the_same_with_the_tokens_split_or_a_rank_that_has_no_image(folders):
    split = ("trainer.parallelism.cp=2", "trainer.activation_checkpointing=true")
    cases = [(name, CHATS, *split) for name in pictures.SEEING]
    check(folders, 2, [*cases, ("smolvlm", CHATS[::3]), ("qwen3_5", CHATS[::3])])


@pytest.mark.gpu
def test_they_are_the_same_on_a_gpu(folders):
    check(folders, 1, [(name, CHATS) for name in pictures.SEEING], gpu=True)


@pytest.mark.actors
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tower_trains_in_bfloat16_and_is_frozen_under_lora(folders, ranks):
    names = ("smolvlm", "qwen3_5", "gemma3", "gemma4")
    expected = [reference(folders[name], CHATS[::3]) for name in names]
    cases = [(folders[name], own[0], (), {"dtype": "bfloat16"}) for name, own in zip(names, expected, strict=True)]
    cases.append((folders[names[0]], expected[0][0], ["trainer.lora.rank=2"], {"vision": "frozen"}))
    *results, (_, adapted) = on_ranks(ranks, outcomes, cases)[0] if ranks > 1 else outcomes(ALONE, cases)
    for (_, wanted), (_, gradients) in zip(expected, results, strict=True):
        ours, theirs = (
            torch.cat([one[key].flatten() for key in wanted if ".vis" in key]) for one in (gradients, wanted)
        )
        assert (ours - theirs).norm() < 0.3 * theirs.norm()
    assert adapted and all("lora" in name and "text_model" in name for name in adapted)


def seeing(folder):
    spec = tiny.spec(folder, vision="frozen")
    (lm := CausalLM(load_model(spec, torch.float32).requires_grad_(False), spec=spec)).calibrate(512)
    return lm


@pytest.mark.parametrize("name", pictures.SEEING)
@torch.no_grad()
def test_the_embedded_engine_samples_by_the_publishers_logprobs(folders, name):
    lm, model, own = seeing(folders[name]), published.load(folders[name]), pictures.processor(folders[name])
    groups = [[Generation(Request(ids, 2, 4, seed=5), index) for index in range(2)] for ids in prompts(folders[name])]
    # Without the prompt of text alone, all share a start that reaches the first image.
    for together in (groups[:3], groups[3:]):
        decoder, waiting = BatchingDecoder(lm, 8), deque(together)
        while not together[-1][0].finished:
            decoder.step(waiting, 0)
    samples = [one.completion().sample for group in groups for one in group]
    samples = [one for one in samples if model.config.image_token_id not in one.target_ids]  # transformers fails on it.
    assert len(samples) > 5
    for sample in samples:
        wanted = pictures.sample_logprobs(model, own, sample)
        torch.testing.assert_close(torch.tensor(sample.values["logprobs"]), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5", "gemma3"])
@torch.no_grad()
def test_an_image_is_encoded_once_and_a_sampled_image_token_is_an_ordinary_one(folders, name):
    lm, model, own = seeing(folders[name]), published.load(folders[name]), pictures.processor(folders[name])
    ids, token, encoded = prompts(folders[name])[0], model.config.image_token_id, []
    tower = next(module for module in lm.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d))
    tower.register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0])))
    lm(MicroBatch().add(ids, [[9]]))
    scored = lm(MicroBatch().add(ids, [[token, 9, 10], [11, 12], [13]]))[0]
    assert encoded == encoded[:1] * 2
    # The publisher's class takes every such token for an image's, so it is given another with the same embedding.
    model.get_input_embeddings().weight[30] = model.get_input_embeddings().weight[token]
    model.get_output_embeddings().weight = torch.nn.Parameter(lm.model.get_output_embeddings().weight)
    wanted = pictures.logprobs(model, own, [*ids, 30, 9, 10], [0] * (len(ids) + 1) + [1, 1], [noise(0)])
    torch.testing.assert_close(scored[1:3], wanted, atol=1e-4, rtol=0)


def test_a_turn_continues_a_sample_only_if_it_has_seen_the_same_image(folders):
    first, other, later, _ = prompts(folders["smolvlm"])
    calls = [Completion.of(ids, [9, 3], [0, 0], [0, 0]) for ids in (first, other, later)]
    apart, joined = Episode.of(calls).samples
    assert apart == calls[1].sample != calls[0].sample and np.array_equal(apart.token_ids, calls[0].sample.token_ids)
    assert (joined.targets, joined.images) == (4, Sample.of(later, [9]).images) and len(joined.images) == 3
