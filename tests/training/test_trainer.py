from dataclasses import replace
from itertools import product

import pytest
import torch

from forge.config.schema import OptimizerConfig
from forge.errors import RunError
from forge.observability import metrics
from forge.rl.types import Batch
from forge.training.optimizer import Optimizer, learning_rate
from forge.training.parallel import gathered, local
from forge.training.reference import Reference
from forge.training.world import World
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.trainers import Trainer, merged

ALONE = World(0, 1, torch.device("cpu"))
SETTINGS = ("loss.beta=0.3", "policy.sampling_params.temperature=0.7")


def gradients(world, folder, groups, *overrides, dtype="float32"):
    trainer = Trainer(tiny.config(*SETTINGS, *overrides), tiny.spec(folder, dtype), world)
    trainer.backward(groups)
    model = trainer.lm.model
    return dict(gathered(model, world, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}))


def expected_gradients(folder, groups):
    return plain.dapo_backward(plain.load(folder), groups, temperature=0.7, beta=0.3)[1]


def layouts():
    return [
        (f"trainer.max_tokens_per_microbatch={budget}", f"trainer.activation_checkpointing={recompute}")
        for budget, recompute in [*product((1, 17, 30, 8192), [False]), (17, True), (17, 1)]
    ]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_gradients_equal_a_padded_reference_for_any_microbatch_size(model_folder, architecture):
    folder = model_folder(architecture)
    expected = expected_gradients(folder, tiny.groups())
    for layout in layouts():
        plain.assert_same_tensors(gradients(ALONE, folder, tiny.groups(), *layout), expected)


def every_case(world, cases):
    return [gradients(world, folder, groups, *layout) for folder, groups, layout in cases]


@pytest.mark.actors
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.large)])
def test_gradients_equal_a_padded_reference_on_several_ranks(model_folder, ranks):
    folders = [model_folder(name) for name in ("llama", "gemma2", "qwen3_moe", "mamba", "rwkv")]
    cases = [(folder, tiny.groups(), layout) for folder in folders for layout in layouts()]
    # One rank with no tokens at all; then one long sequence against five short ones.
    cases.append((folders[0], [tiny.group(5, [3])], ()))
    cases.append((folders[0], [tiny.group(60, [2]), tiny.group(3, [3] * 5)], layouts()[0]))
    for (folder, groups, _), actual in zip(cases, on_ranks(ranks, every_case, cases)[0], strict=True):
        plain.assert_same_tensors(actual, expected_gradients(folder, groups))


def in_bfloat16(world, folder, groups):
    return [gradients(world, folder, groups, *layout, dtype="bfloat16") for layout in layouts()[2:]]


@pytest.mark.actors
@pytest.mark.parametrize(
    ("ranks", "gpu"), [(1, False), *(pytest.param(ranks, True, marks=pytest.mark.gpu) for ranks in (1, 2))]
)
def test_bfloat16_gradients_are_float32_and_close(model_folder, ranks, gpu):
    folder = model_folder("mistral")
    groups = plain.on_policy(plain.load(folder), tiny.groups(), 0.7)
    for actual in on_ranks(ranks, in_bfloat16, folder, groups, gpu=gpu)[0]:
        assert {tensor.dtype for tensor in actual.values()} == {torch.float32}
        plain.assert_same_tensors(actual, expected_gradients(folder, groups), tolerance=0.06)


# A large eps keeps the gradient's scale in Adam's update, so that the clipping shows.
UPDATE = ("lr=0.01", "eps=1.0", "max_grad_norm=0.5", "weight_decay=0.1", "warmup_steps=2")


def two_steps(world, folder, output):
    config = tiny.config(*SETTINGS, *(f"trainer.optimizer.{setting}" for setting in UPDATE))
    trainer, recorded = Trainer(config, tiny.spec(folder), world), []
    for step in (1, 2):
        trainer.train_step(Batch(step, tiny.groups()))
        recorded.append(metrics.drain())
    trainer.export(output)
    return recorded


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.actors)])
def test_steps_metrics_and_export_equal_plain_adamw_with_clipping(model_folder, tmp_path, ranks):
    folder = model_folder()
    by_rank = [two_steps(ALONE, folder, tmp_path)] if ranks == 1 else on_ranks(ranks, two_steps, folder, tmp_path)

    model = plain.load(folder)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), eps=1.0, weight_decay=0.1)
    for rate, parts in zip((0.005, 0.01), zip(*by_rank, strict=True), strict=True):
        loss, _ = plain.dapo_backward(model, tiny.groups(), temperature=0.7, beta=0.3)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        results = merged(parts)
        assert norm > 0.5 and results["rl_trainer/grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert results["rl_trainer/avg_grpo_loss"] == pytest.approx(loss, rel=1e-4)
        assert results["rl_trainer/learning_rate"] == rate and results["rl_trainer/count_training_steps"] == 1
        assert 0.05 < results["rl_trainer/clip_fraction"] < 0.95

    def change(trained):
        return {name: parameter.detach() - before[name] for name, parameter in trained.named_parameters()}

    exported = plain.load(tmp_path)
    plain.assert_same_tensors(change(exported), change(model), tolerance=1e-3)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.generation_config.eos_token_id == [tiny.EOS, tiny.END]


def in_two_updates(world, folder, kind):
    settings = (f"trainer.optimizer.{setting}" for setting in UPDATE[:3])
    trainer = Trainer(tiny.config(f"loss.type={kind}", "updates_per_batch=2", *settings), tiny.spec(folder), world)
    trainer.train_step(Batch(1, tiny.groups()))
    model = trainer.lm.model
    return dict(gathered(model, world, {name: p.detach() for name, p in model.named_parameters()})), metrics.drain()


@pytest.mark.parametrize(("ranks", "kind"), [(1, "gspo"), pytest.param(2, "dapo", marks=pytest.mark.actors)])
def test_two_updates_on_a_batch_are_plain_adamws_steps_on_its_halves(model_folder, ranks, kind):
    folder = model_folder()
    by_rank = [in_two_updates(ALONE, folder, kind)] if ranks == 1 else on_ranks(ranks, in_two_updates, folder, kind)
    model, start, losses = plain.load(folder), dict(plain.load(folder).named_parameters()), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1.0, weight_decay=0)
    first, second = tiny.groups()[:2], tiny.groups()[2:]
    # GSPO takes the ratio of the weights that sampled to be 1, which only the first update has.
    for half in (plain.on_policy(model, first, 1.0) if kind == "gspo" else first, second):
        losses.append(plain.backward(model, half, kind)[0])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    both = (by_rank[0][0], dict(model.named_parameters()))
    plain.assert_same_tensors(*({name: (own[name] - start[name]).detach() for name in start} for own in both), 1e-3)
    row = merged(records for _, records in by_rank)
    assert row["rl_trainer/avg_grpo_loss"] == pytest.approx(sum(losses) / 2, rel=1e-4)
    assert row["rl_trainer/count_training_steps"] == 2


def tiny_update(world, folder):
    trainer = Trainer(tiny.config("trainer.optimizer.lr=1e-6"), tiny.spec(folder, "bfloat16"), world)
    before = local(trainer.lm.model.model.norm.weight).detach().clone()
    trainer.train_step(Batch(1, tiny.groups()))
    return local(trainer.lm.model.model.norm.weight).detach() - before, {shard.dtype for shard in trainer.shards()}


@pytest.mark.actors
def test_an_update_too_small_for_bfloat16_reaches_the_master_weights(model_folder):
    ((change, sent),) = on_ranks(1, tiny_update, model_folder())
    assert change.abs().median().item() == pytest.approx(1e-6, rel=0.1)
    assert sent == {torch.bfloat16}


def skipping(world, folder):
    config = tiny.config("trainer.optimizer.lr=0.01", "recovery.max_skipped_steps=3")
    trainer, undisturbed = (Trainer(config, tiny.spec(folder), world) for _ in range(2))
    good, group = tiny.groups(), tiny.group(3, [2])
    # On two ranks, only one of them meets these. The second's ratio is clipped, so only its loss overflows.
    bad_gradient = (group.with_each("advantage", [float("nan")]),)
    bad_loss = (group.with_each("advantage", [3e38]).with_values("logprobs", [(-20.0, -20.0)]),)
    rows = []
    for step, groups in enumerate([bad_gradient, good, bad_loss, bad_gradient, good, bad_loss, bad_loss], start=1):
        trainer.train_step(Batch(step, groups))
        rows.append(metrics.drain().results())
    with pytest.raises(RunError, match=r"step 8 has the loss nan .*max_skipped_steps=3 steps in a row"):
        trainer.train_step(Batch(8, bad_gradient))
    for step in (1, 2):
        undisturbed.train_step(Batch(step, good))
    assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(trainer.state(), undisturbed.state(), strict=True))
    return rows


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.actors)])
def test_steps_that_are_not_finite_change_nothing_and_a_streak_stops_the_run(model_folder, ranks):
    rows = skipping(ALONE, model_folder()) if ranks == 1 else on_ranks(ranks, skipping, model_folder())[0]
    assert [row["faults/count_skipped_steps"] for row in rows] == [1, 0, 1, 1, 0, 1, 1]
    assert rows[2]["rl_trainer/grad_norm"] == 0


def reference_scores(world, folder, temperatures):
    scores = []
    for temperature in temperatures:
        config = tiny.config(
            f"policy.sampling_params.temperature={temperature}", "trainer.max_tokens_per_microbatch=16"
        )
        reference = Reference(config, tiny.spec(folder), world)
        scores.append(reference.score(tiny.groups()))
    return scores


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.actors)])
def test_the_reference_scores_at_the_sampling_temperature(model_folder, ranks):
    arguments = (model_folder(), (0.5, 1.0, 1.5))
    scores = reference_scores(ALONE, *arguments) if ranks == 1 else on_ranks(ranks, reference_scores, *arguments)[0]
    model = plain.load(model_folder())
    for temperature, groups in zip(arguments[1], scores, strict=True):
        plain.assert_scored(model, groups, temperature)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.882843, 0.6, 0.317157]),
    ],
)
def test_the_learning_rate_warms_up_and_decays(decay, rates):
    config = replace(OptimizerConfig(), lr=1.0, warmup_steps=2, decay=decay, min_lr_ratio=0.2)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates, abs=1e-6)


def test_the_norm_of_a_large_gradient_on_the_cpu_loses_none_of_it():
    model = torch.nn.Linear(4096, 4096, bias=False)
    model.weight.grad = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0))
    exact = model.weight.grad.double().norm().item()
    assert Optimizer(model, OptimizerConfig(), 1, ALONE).step(1, 0.0).norm == pytest.approx(exact, rel=5e-5)


def test_bfloat16_moments_follow_float32_ones_through_changes_too_small_to_round_to():
    def trained(dtype):
        model = torch.nn.Linear(4096, 1, bias=False).requires_grad_()
        torch.nn.init.zeros_(model.weight)
        optimizer = Optimizer(model, OptimizerConfig(lr=1e-3, max_grad_norm=None, moments_dtype=dtype), 400, ALONE)
        for step in range(1, 401):
            model.weight.grad = torch.full_like(model.weight, -10.0 if step == 1 else -0.01)
            optimizer.step(step, 0.0)
        return model.weight.detach(), optimizer.state_of(model.weight)["exp_avg_sq"]

    (weight, square), (exact_weight, exact_square) = trained("bfloat16"), trained("float32")
    # It falls by 0.1% a step. Rounded to nearest it would stay at 0.1.
    assert square.dtype == torch.bfloat16 and exact_square.mean().item() == pytest.approx(0.1 * 0.999**399, rel=1e-3)
    assert square.float().mean().item() == pytest.approx(exact_square.mean().item(), rel=0.005)
    assert weight.mean().item() == pytest.approx(exact_weight.mean().item(), rel=0.002)
