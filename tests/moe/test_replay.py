"""The trainer on random routing, against plain transformers with each router's formula written out."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from apps.grpo.main import ALGORITHM
from forge.errors import InputError, RunError
from forge.models.packing import pack
from forge.moe.replay import RouterReplay
from forge.observability import metrics
from forge.rl.types import compact_experts
from forge.run.preflight import preflight
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer
from tests.training.test_trainer import ALONE, every_case, expected_gradients, gradients

REPLAY = "trainer.router_replay=true"
RECOMPUTED = ("trainer.max_tokens_per_microbatch=17", "trainer.activation_checkpointing=true")


def shares(scores):
    return scores / scores.sum(-1, keepdim=True)


# The weights of the experts `chosen`, before `routed_scaling_factor`.
FORMULAS = {
    "qwen3_moe": lambda logits, chosen: logits.softmax(-1).gather(1, chosen),
    "granitemoe": lambda logits, chosen: logits.gather(1, chosen).softmax(-1),
    "mixtral": lambda logits, chosen: shares(logits.softmax(-1).gather(1, chosen)),
    "gpt_oss": lambda logits, chosen: logits.gather(1, chosen).softmax(-1),
    "deepseek_v2": lambda logits, chosen: logits.softmax(-1).gather(1, chosen),
    "deepseek_v3": lambda logits, chosen: shares(logits.sigmoid().gather(1, chosen)),
    "deepseek_v4": lambda logits, chosen: shares(F.softplus(logits).sqrt().gather(1, chosen)),
}


@pytest.fixture(scope="module")
def folder_of(model_folder, tmp_path_factory):
    """Tiny models with their correction biases and hash tables filled, which start as zeros."""

    @cache
    def folder(architecture):
        torch.manual_seed(0)
        if architecture == "deepseek_v2":
            # It weights experts by scores that it has zeroed outside the best groups.
            settings = tiny.ARCHITECTURES["deepseek_v3"] | {"topk_method": "group_limited_greedy"}
            sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings, **sizes))
        else:
            model = plain.load(model_folder(architecture))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_()
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), 8).topk(2).indices)
        model.save_pretrained(path := tmp_path_factory.mktemp(architecture))
        return str(path)

    return folder


def blocks(model):
    """Each router with its experts."""
    found = [module for module in model.modules() if hasattr(module, "experts")]
    return [(block.gate if hasattr(block, "gate") else block.router, block.experts) for block in found]


def randomly_routed(folder, groups):
    model, generator = plain.load(folder), torch.Generator().manual_seed(0)

    def routing(ids):
        layers = [
            router.tid2eid[list(ids)].flip(-1)
            if hasattr(router, "tid2eid")
            else torch.rand(len(ids), len(router.weight), generator=generator).topk(router.top_k).indices
            for router, _ in blocks(model)
        ]
        return compact_experts(torch.stack(layers, 1).numpy())

    def routed(group):
        own = [routing(sample.token_ids[len(group.prompt.token_ids) : -1].tolist()) for sample in group.samples]
        return with_routing(group, routing(group.prompt.token_ids), own)

    return [routed(group) for group in groups]


def with_routing(group, prompt, own):
    """For a group with one sample an episode."""
    pairs = zip(group.samples, own, strict=True)
    return group.with_each("samples", [(replace(sample, routing=(prompt, rest)),) for sample, rest in pairs])


def experts_of(sample):
    return torch.tensor(np.concatenate(sample.routing)).long()


def forced(folder, samples):
    """A plain model for one right-padded batch of `samples`. Its `own` gets what each router would have chosen."""
    model = plain.load(folder)
    model.own = []
    rows = [F.pad(experts_of(sample), (0, 0, 0, 0, 0, 1)) for sample in samples]
    wanted = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).flatten(0, 1)
    for index, (router, experts) in enumerate(blocks(model)):

        def force(_, args, router=router, chosen=wanted[:, index]):
            model.own.append(args[1])
            logits = F.linear(args[0], router.weight, getattr(router, "bias", None))
            scale = getattr(model.config, "routed_scaling_factor", 1)
            return args[0], chosen, FORMULAS[model.config.model_type](logits, chosen) * scale

        experts.register_forward_pre_hook(force)
    return model


def forced_gradients(folder, groups):
    model = forced(folder, [sample for group in groups for sample in group.samples])
    return plain.dapo_backward(model, groups, temperature=0.7, beta=0.3)[1]


@pytest.mark.parametrize("architecture", FORMULAS)
def test_raw_gradients_are_those_of_forced_routing_and_reach_the_router(folder_of, architecture):
    folder = folder_of(architecture)
    groups = randomly_routed(folder, tiny.groups())
    expected = forced_gradients(folder, groups)
    routers = [name for name in expected if name.endswith((".gate.weight", ".router.weight"))]
    assert routers and all(expected[name].norm() > 1e-4 for name in routers)
    for layout in [(), RECOMPUTED, ("trainer.max_tokens_per_microbatch=1",)]:
        actual = gradients(ALONE, folder, groups, REPLAY, *layout)
        plain.assert_same_tensors(actual, expected)
        plain.assert_same_tensors(*({name: both[name] for name in routers} for both in (actual, expected)))
    with pytest.raises(AssertionError, match="is off by"):
        plain.assert_same_tensors(expected_gradients(folder, groups), expected, tolerance=0.1)


@pytest.mark.actors
def test_split_experts_get_the_gradients_of_forced_routing(folder_of):
    settings = (REPLAY, "trainer.parallelism.ep=2")
    cases = [(folder_of(name), tiny.groups(), (*settings, *RECOMPUTED)) for name in tiny.MOE]
    cases.append((folder_of("deepseek_v3"), tiny.groups(), (*settings, *RECOMPUTED, "trainer.parallelism.cp=2")))
    # One rank has no tokens, and so nothing to replay.
    cases.append((folder_of("granitemoe"), [tiny.group(2, [3], seed=5)], settings))
    cases = [(folder, randomly_routed(folder, groups), layout) for folder, groups, layout in cases]
    cases.append((folder_of("mixtral"), routed_tree(), (*settings, "trainer.parallelism.cp=2")))
    for (folder, groups, _), actual in zip(cases, on_ranks(2, every_case, cases)[0], strict=True):
        plain.assert_same_tensors(actual, forced_gradients(folder, groups))


def routed_tree():
    """A token's experts follow from its id, but in each group's first sample they are others from the fourth on."""

    def routed(sample, parts_at):
        first = sample.token_ids[:-1] + (np.arange(len(sample) - 1) >= parts_at)
        return replace(sample, routing=((first[:, None, None] + [[0, 1], [2, 3]]) % 4,))

    return [
        group.with_each(
            "samples",
            [tuple(routed(one, 3 if one is group.samples[0] else 99) for one in e.samples) for e in group.episodes],
        )
        for group in tiny.tree()
    ]


def test_a_prefix_is_shared_only_as_far_as_its_experts_agree(folder_of):
    folder, groups = folder_of("mixtral"), routed_tree()
    plain.assert_same_tensors(gradients(ALONE, folder, groups, REPLAY), forced_gradients(folder, groups))
    # The two that differ have 8 and 11 inputs. They share 3 with the others, and 5 more with each other.
    assert [len(pack(own, 8192)[0]) for own in (tiny.tree(), groups)] == [22, 22 - 1 + 5 + 3]


def test_a_model_that_cannot_be_packed_is_not_replayed_on_several_samples_at_once(folder_of, monkeypatch):
    monkeypatch.setattr(
        "forge.models.causal_lm.CausalLM._known_obstacle", lambda *_: "every tiny model of experts packs"
    )
    with pytest.raises(InputError, match=r"router_replay=true, but .* cannot be packed"):
        gradients(ALONE, folder_of("deepseek_v4"), routed_tree(), REPLAY, "loss.type=gspo")


@pytest.mark.parametrize("architecture", FORMULAS)
def test_logprobs_are_those_of_forced_routing_and_only_while_it_is_followed(folder_of, architecture):
    folder = folder_of(architecture)
    groups = randomly_routed(folder, tiny.groups()[:1])
    lm = Trainer(tiny.config(), tiny.spec(folder), ALONE).lm
    replay, microbatch = RouterReplay(lm.model, ALONE.device), pack(groups, 8192 * lm.packs)[0]
    with replay.following(microbatch.routing):
        followed = lm(microbatch)[0]
    for actual, load in [(followed, lambda e: forced(folder, [e])), (lm(microbatch)[0], lambda _: plain.load(folder))]:
        expected = torch.cat([plain.sample_logprobs(load(one.sample), one.sample) for one in microbatch.members])
        torch.testing.assert_close(actual.detach(), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v3"])
def test_the_metric_is_the_share_of_choices_that_the_router_would_have_made_otherwise(folder_of, architecture):
    folder = folder_of(architecture)
    (group,) = randomly_routed(folder, [tiny.group(100, [200])])
    model = forced(folder, group.samples)
    plain.sample_logprobs(model, group.samples[0])
    own, wanted = torch.stack(model.own, 1)[:-1], experts_of(group.samples[0])
    expected = (own.sort().values != wanted.sort().values).any(-1).double().mean().item()
    gradients(ALONE, folder, [group], REPLAY, *RECOMPUTED)
    assert 0.5 < expected < 1 and metrics.drain().results()["moe/rerouted_fraction"] == pytest.approx(expected)


def test_a_router_that_cannot_be_steered_is_refused(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1}
    config = AutoConfig.for_model("phimoe", **tiny.ARCHITECTURES["mixtral"], **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    routing = np.array([[[0, 1]]])
    group = with_routing(tiny.group(1, [2]), routing, [routing])
    with pytest.raises(InputError, match=r"PhimoeForCausalLM cannot be replayed: .*experts are not chosen by a topk"):
        gradients(ALONE, str(tmp_path), [group], REPLAY)


def test_one_token_that_reaches_another_expert_fails_the_step(folder_of):
    folder = folder_of("deepseek_v4")
    (group,) = randomly_routed(folder, [tiny.group(5, [4])])
    experts = group.samples[0].routing[1]
    experts[1, 0] = (experts[1, 0] + 1) % 8  # The first layer looks its experts up, whatever it is told.
    with pytest.raises(RunError, match=r"layers\.0\.mlp\.experts got other tokens than the sampler sent"):
        gradients(ALONE, folder, [group], REPLAY)


def test_episodes_without_their_routing_are_refused(folder_of):
    folder = folder_of("mixtral")
    (group,) = randomly_routed(folder, [tiny.group(5, [4, 6])])
    prompt, own = group.samples[0].routing[0], [sample.routing[1] for sample in group.samples]
    for wrong in (tiny.group(5, [4, 6]), with_routing(group, prompt, reversed(own))):
        with pytest.raises(ValueError, match="lacks the experts of its tokens"):
            gradients(ALONE, folder, [wrong], REPLAY)


def test_a_dense_model_is_refused_before_any_actor_starts_and_by_the_trainer(model_folder):
    for architecture in tiny.MOE:
        plan = preflight(tiny.config(f"model={model_folder(architecture)}", REPLAY), ALGORITHM)
        assert plan.placement.engine.router_replay
    with pytest.raises(InputError, match=r"router_replay=true, but .* has no experts"):
        preflight(tiny.config(f"model={model_folder()}", REPLAY), ALGORITHM)
    with pytest.raises(InputError, match="LlamaForCausalLM has no experts"):
        Trainer(tiny.config(REPLAY), tiny.spec(model_folder()), ALONE)


@pytest.mark.parametrize(("experts", "width"), [(256, 1), (384, 2), (1 << 16, 2)])
def test_routing_travels_in_the_fewest_bytes_and_a_prompts_only_once(experts, width):
    array = np.arange(1 << 16).reshape(-1, 4, 8) % experts
    group = with_routing(tiny.group(3, [1] * 8), compact_experts(array), [array[:0]] * 8)
    sent = pickle.dumps(group.with_each("reward", [1.0] * 8))
    assert len(sent) < 1.1 * width * array.size
    assert np.array_equal(pickle.loads(sent).samples[-1].routing[0], array)
