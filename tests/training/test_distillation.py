"""On-policy distillation, against plain transformers and against the exact reverse KL."""

from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch

from apps.distill.main import ALGORITHM
from forge.observability import metrics
from forge.rl.advantages import with_advantages
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, gradients_of, merged

ALONE = World(0, 1, torch.device("cpu"))


def roles(world, student, teacher, *overrides):
    settings = (f"teacher={teacher}", "policy.sampling_params.temperature=0.7", *overrides)
    config = tiny.config(*settings, schema=ALGORITHM.schema)
    scorer = Reference(config, tiny.spec(teacher), world, config.frozen_models()["teacher"])
    return Trainer(config, tiny.spec(student), world, ALGORITHM.objective), scorer


def batch(rewarded):
    groups = (*tiny.groups()[:2], *tiny.tree())
    rewards = ([n % 3 * 0.5 if rewarded else None for n in range(len(group.episodes))] for group in groups)
    return [group.with_each("reward", own) for group, own in zip(groups, rewards, strict=True)]


def outcomes(world, student, teacher):
    trainer, scorer = roles(world, student, teacher, "kl_weight=0.5", "trainer.max_tokens_per_microbatch=20")
    results = []
    for rewarded in (False, True):
        trainer.lm.zero_grad()
        loss = trainer.backward([with_advantages(group) for group in scorer.score(batch(rewarded))])[2]
        results.append((loss, gradients_of(trainer, world), metrics.drain()))
    return results


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.actors)])
def test_the_loss_and_the_raw_gradient_equal_one_plain_process_with_and_without_rewards(model_folder, ranks):
    folders = (model_folder("llama"), model_folder("gemma2"))
    by_rank = [outcomes(ALONE, *folders)] if ranks == 1 else on_ranks(ranks, outcomes, *folders)
    student, teacher = map(plain.load, folders)
    for rewarded, results in zip((False, True), zip(*by_rank, strict=True), strict=True):
        rows = []
        for group in batch(rewarded):
            rewards = [episode.reward or 0 for episode in group.episodes]
            for episode, reward in zip(group.episodes, rewards, strict=True):
                for sample in episode.samples:
                    new, taught = (plain.sample_logprobs(model, sample, 0.7) for model in (student, teacher))
                    advantage = torch.full_like(new, (reward - fmean(rewards)) / (stdev(rewards) + 1e-4))
                    rows.append((new, (new - taught).detach(), torch.tensor(sample.values["logprobs"]), advantage))
        new, kl, old, advantage = (torch.cat(column)[None] for column in zip(*rows, strict=True))
        student.zero_grad()
        (loss := plain.papers_loss("dapo", new, old, advantage - 0.5 * kl, torch.ones_like(kl), 0, 16)).backward()

        losses, gradients, records = zip(*results, strict=True)
        assert [sum(losses), merged(records)["distill/kl"]] == pytest.approx([loss.item(), kl.mean().item()], rel=1e-4)
        plain.assert_same_tensors(gradients[0], {name: weight.grad for name, weight in student.named_parameters()})


def test_the_expected_gradient_is_that_of_the_exact_reverse_kl(model_folder):
    folders, prompt = [model_folder(name, vocab_size=12) for name in ("llama", "gemma2")], (5, 9, 7)
    student, teacher = map(plain.load, folders)
    own, taught = ((model(torch.tensor([prompt])).logits[0, -1] / 0.7).log_softmax(-1) for model in (student, teacher))
    (own.exp() * (own - taught.detach())).sum().backward()

    trainer, scorer = roles(ALONE, *folders)
    expected = {name: weight.grad for name, weight in student.named_parameters()}
    mean = dict.fromkeys(expected, 0)
    for token, logprob in enumerate(own.detach()):
        trainer.lm.zero_grad()
        trainer.backward(
            scorer.score([replace(tiny.group(1, [1]), episodes=(tiny.episode(prompt, [token], [logprob]),))])
        )
        mean = {name: mean[name] + logprob.exp() * one for name, one in gradients_of(trainer, ALONE).items()}
    plain.assert_same_tensors(mean, expected)
