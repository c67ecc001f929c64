"""Every loss through the trainer, against one padded batch of plain transformers."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from forge.config.loading import build, parse_override
from forge.config.schema import LossConfig
from forge.models import causal_lm
from forge.models.packing import shard_batch
from forge.observability import metrics
from forge.rl.objective import PolicyObjective
from forge.rl.types import Batch
from forge.training.parallel import gathered
from forge.training.world import World
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, merged

ALONE = World(0, 1, torch.device("cpu"))
OWN = Path(__file__).parents[1] / "rl" / "own_losses.py"
KINDS = ("grpo", "dapo", "dr_grpo", "gspo", "cispo")
GSPO = "loss.average=episodes loss.clip_low=3e-4 loss.clip_high=4e-4"
# Forge's settings, and the reference's.
OPTIONS = {
    "": {},
    "loss.beta=0.3 loss.mask_truncated=true": {"beta": 0.3, "mask_truncated": True},
    "loss.entropy_bonus=0.2 loss.max_importance_weight=1.3": {"bonus": 0.2, "max_weight": 1.3},
}
CASES = {f"loss.type={kind} {ours}": {"kind": kind, **theirs} for kind in KINDS for ours, theirs in OPTIONS.items()}
CASES[f"loss.type={OWN}:sequence_level {GSPO}"] = {"kind": "gspo"}
CASES[f"loss.type={OWN}:exploring"] = {"kind": "dapo", "bonus": 0.2}


def groups():
    """One group is tied, one episode of another has no advantage, and two are cut off."""
    first, second, *others = tiny.groups()
    first = first.with_each("truncated", [False, False, True, False]).with_each("advantage", [1.5, -1, -0.5, 0])
    return (first, second.with_each("truncated", [True, False, False]), *others, tied())


def tied():
    return tiny.group(6, [5, 8, 2], 4).with_each("advantage", [0.0] * 3)


def gradients(world, folder, budgets):
    config = tiny.config("policy.sampling_params.temperature=0.7")
    trainer = Trainer(config, tiny.spec(folder), world)  # Once, as loading takes longer than all the cases.
    results, chunk = [], causal_lm.CHUNK_LOGITS["cpu"]
    causal_lm.CHUNK_LOGITS["cpu"] = 5 * len(tiny.WORDS)  # So that episodes straddle chunks.
    try:
        for overrides in CASES:
            config.loss = build(LossConfig, [parse_override(text.removeprefix("loss.")) for text in overrides.split()])
            trainer._objective = PolicyObjective(config)
            trainer._objective.setup(world.device)
            for budget in budgets:
                config.trainer.max_tokens_per_microbatch = trainer.passes._config.max_tokens_per_microbatch = budget
                trainer.lm.zero_grad()
                loss = trainer.backward(groups())[2]
                model = trainer.lm.model
                whole = dict(gathered(model, world, {name: p.grad for name, p in model.named_parameters()}))
                results.append((overrides, whole, loss))
    finally:
        causal_lm.CHUNK_LOGITS["cpu"] = chunk
    return results


@pytest.mark.parametrize(
    ("ranks", "budgets"),
    [
        (1, (1, 17, 8192)),
        pytest.param(2, (17,), marks=pytest.mark.actors),
        pytest.param(3, (1, 8192), marks=[pytest.mark.actors, pytest.mark.large]),
    ],
)
def test_every_loss_has_the_references_value_and_gradients_in_any_layout(model_folder, ranks, budgets):
    folder = model_folder()
    by_rank = [gradients(ALONE, folder, budgets)] if ranks == 1 else on_ranks(ranks, gradients, folder, budgets)
    model = plain.load(folder)
    for results in zip(*by_rank, strict=True):
        overrides, actual, _ = results[0]
        loss, expected = plain.backward(model, groups(), temperature=0.7, **CASES[overrides])
        plain.assert_same_tensors(actual, expected)
        assert sum(part for *_, part in results) == pytest.approx(loss, rel=1e-4), overrides


@pytest.mark.parametrize(
    ("overrides", "sampled", "inputs"),
    [
        # Of 64 sampled tokens, 18 have no advantage and 16 are cut off. The prompts have 33, the tied group's 6.
        ((), 46, 46 - 9 + 27),
        (("loss.mask_truncated=true",), 30, 30 - 7 + 27),
        (("loss.mask_truncated=true", "loss.beta=0.1"), 48, 48 - 11 + 33),
        (("loss.entropy_bonus=0.1",), 64, 64 - 13 + 33),
    ],
)
def test_only_episodes_that_can_move_the_gradient_reach_the_model(model_folder, overrides, sampled, inputs):
    trainer, seen = Trainer(tiny.config(*overrides), tiny.spec(model_folder()), ALONE), []
    trainer.lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    trainer.backward(groups())
    assert sum(seen) == inputs
    assert metrics.drain().results()["rl_trainer/skipped_token_fraction"] == pytest.approx(1 - sampled / 64)


def with_idle_steps(world, folder, overrides):
    settings = ("loss.mask_truncated=true", "trainer.optimizer.lr=0.01", "trainer.optimizer.eps=1e-3")
    config = tiny.config(*settings, "trainer.optimizer.weight_decay=0.1", *overrides)
    trainer, rows = Trainer(config, tiny.spec(folder), world), []
    for step, batch in enumerate(idle_batches(), start=1):
        trainer.train_step(Batch(step, batch))
        rows.append(metrics.drain())
    model = trainer.lm.model
    return rows, dict(gathered(model, world, {name: p.detach() for name, p in model.named_parameters()}))


def idle_batches():
    cut_off = tuple(replace(g, episodes=tuple(replace(e, truncated=True) for e in g.episodes)) for g in groups())
    return [(tied(),), groups(), (tied(), tied()), cut_off]


@pytest.mark.parametrize(
    ("ranks", "architecture", "overrides"),
    [(1, "llama", ()), pytest.param(2, "qwen3_moe", ("trainer.parallelism.ep=2",), marks=pytest.mark.actors)],
)
def test_a_step_with_nothing_to_learn_is_adamws_step_on_zeros_and_has_every_metric(
    model_folder, ranks, architecture, overrides
):
    arguments = (model_folder(architecture), overrides)
    by_rank = [with_idle_steps(ALONE, *arguments)] if ranks == 1 else on_ranks(ranks, with_idle_steps, *arguments)
    model = plain.load(arguments[0])
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)
    for step in range(1, 5):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        if step == 2:
            plain.backward(model, groups(), "dapo", mask_truncated=True)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    actual = {name: weight - before[name] for name, weight in by_rank[0][1].items()}
    plain.assert_same_tensors(actual, {name: p.detach() - before[name] for name, p in model.named_parameters()}, 1e-3)

    rows = [merged(parts) for parts in zip(*(rows for rows, _ in by_rank), strict=True)]
    assert all(row.keys() == rows[1].keys() and row["rl_trainer/gen_kl_error"] > 0 for row in rows)
    assert [row["rl_trainer/grad_norm"] == row["rl_trainer/avg_grpo_loss"] == 0 for row in rows] == [1, 0, 1, 1]
    assert rows[2]["rl_trainer/skipped_token_fraction"] == pytest.approx(1 - 8 / 30)


def test_gspo_takes_no_gap_to_the_sampler_for_a_move_of_the_weights_that_sampled(model_folder):
    folder, config = model_folder(), tiny.config("loss.type=gspo")
    trainer = Trainer(config, tiny.spec(folder), ALONE)

    def gradient(step, batch):
        trainer.lm.zero_grad()
        metrics.drain()
        trainer.backward(shard_batch(Batch(step, batch), PolicyObjective(config), config.trainer, 1)[0][0])
        whole = torch.cat([parameter.grad.flatten() for parameter in trainer.lm.parameters()])
        return whole, metrics.drain().results()["rl_trainer/clip_fraction"]

    # Version 0 sampled them all, which step 1 trains.
    scores = trainer.passes.logprobs(groups())
    exact = [group.with_values("logprobs", own) for group, own in zip(groups(), scores, strict=True)]
    rounded = [
        group.with_values("logprobs", [one.values["logprobs"] + 0.01 for one in group.samples]) for group in exact
    ]
    (expected, _), (on_policy, clipped), (_, clipped_if_stale) = (
        gradient(2, exact),
        gradient(1, rounded),
        gradient(2, rounded),
    )
    torch.testing.assert_close(on_policy, expected)
    assert clipped == 0 < clipped_if_stale
