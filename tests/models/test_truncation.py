"""Top-k and top-p, against transformers' own and against the exact gradient of the expected reward."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from forge.generation.engine import Request
from forge.models.loading import weights_of
from forge.models.truncation import Truncation
from forge.observability import metrics
from forge.rl.types import Episode, Group
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.generation.serving import ON_GPU, Serving
from tests.trainers import Trainer

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
LIMITS = [{"top_k": 5}, {"top_p": 0.5}, {"top_k": 20, "top_p": 0.8}]


def warped(logits, top_k=0, top_p=1.0):
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits


def config_with(limit, *overrides):
    sampling = (f"policy.sampling_params.{key}={value}" for key, value in {"temperature": 0.7, **limit}.items())
    return tiny.config(*sampling, *overrides)


@pytest.mark.parametrize("limit", [*LIMITS, {"top_p": 0.95}, {"top_k": 10**6}])
def test_the_kept_tokens_are_transformers_however_many_they_are(limit):
    # From one token with nearly all of the probability, to thousands with the same share.
    spreads = torch.tensor([30, 5, 2, 1, 0.1], device=DEVICE)[:, None]
    logits = spreads * torch.randn(5, 9000, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    kept = Truncation(**limit).apply(logits, scale=0.5) > -1e20
    assert torch.equal(kept, warped(logits.double() * 0.5, **limit).isfinite())


def test_a_target_that_has_dropped_out_keeps_the_tokens_that_are_as_likely():
    logits = torch.tensor([[3.0, 2, 1, 0]] * 2)
    kept = Truncation(top_k=1).apply(logits, torch.tensor([0, 2])) > -1e20
    assert kept.tolist() == [[True, False, False, False], [True, True, True, False]]


@pytest.mark.parametrize("by_kernel", [False, True])
@pytest.mark.parametrize("limit", LIMITS)
def test_the_expected_gradient_is_that_of_the_samplers_expected_reward(model_folder, limit, by_kernel):
    model, prompt = plain.load(model_folder("granite")), tiny.group(5, []).prompt
    logits = model(torch.tensor([prompt.token_ids])).logits[:, -1] / 0.7
    chances, rewards = warped(logits, **limit).softmax(-1)[0], torch.arange(len(tiny.WORDS)) % 3.0
    (-(chances * rewards).sum()).backward()

    # Every token that can be drawn, once, with its reward weighted by how often it is.
    tokens = chances.nonzero()[:, 0].tolist()
    weights = (chances * rewards * len(tokens)).tolist()
    episodes = (tiny.episode(prompt.token_ids, [t], [chances[t].log().item()], advantage=weights[t]) for t in tokens)
    trainer = Trainer(config_with(limit), tiny.spec(model_folder("granite")), World(0, 1, DEVICE))
    trainer.lm.scores_by_kernel = by_kernel
    trainer.backward([Group(prompt, tuple(episodes))])
    plain.assert_same_tensors(*({n: p.grad for n, p in one.named_parameters()} for one in (trainer.lm.model, model)))
    entropy = torch.distributions.Categorical(chances).entropy().item()
    assert metrics.drain().results()["rl_trainer/entropy"] == pytest.approx(entropy, abs=1e-4)


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.actors])])
def test_the_sampler_the_trainer_and_both_kinds_of_reference_agree(model_folder, engine):
    folder, prompt, world = model_folder("qwen3"), tiny.group(5, []).prompt, World(0, 1, DEVICE)
    requests = [Request(prompt.token_ids, 4, 10, temperature=0.7, **limit) for limit in LIMITS]
    with Serving(engine, folder, dtype="float32") as serving:
        serving.run(serving.send(weights_of(plain.load(folder))))
        sampled = serving.generate(*requests)
    for limit, completions in zip(LIMITS, sampled, strict=True):
        group = Group(prompt, tuple(Episode((one.sample,), advantage=1.0) for one in completions))
        groups = Reference(config_with(limit), tiny.spec(folder), world).score([group])
        for rank in (0, 2):
            config = config_with(limit, "loss.beta=0.1", f"trainer.lora.rank={rank}")
            Trainer(config, tiny.spec(folder), world).backward(groups)
            results = metrics.drain().results()
            assert results["rl_trainer/gen_kl_error"] < 1e-6 and results["rl_trainer/kl"] < 1e-9
