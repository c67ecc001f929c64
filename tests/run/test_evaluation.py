import asyncio
import json
import math
from fractions import Fraction
from itertools import combinations
from statistics import fmean

import pytest

from apps.sft.main import SftConfig
from forge.actors.reward import RewardActor
from forge.cli import main
from forge.config.loading import load_config
from forge.config.schema import Config, EvalSetConfig
from forge.controller import shutdown
from forge.data.rows import Row
from forge.errors import InputError
from forge.observability import metrics
from forge.rl.types import Episode, Group, Prompt, Slot
from forge.run.evaluation import HeldOutAnswers, check_evaluation, due_sets, ks_of, pass_at_k, scores_checkpoint
from forge.run.evaluator import without_training
from forge.run.folder import episode_lines
from forge.training.best_checkpoint import best_step
from tests import tiny
from tests.run.command import Command, read_lines

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def held_out(*episodes, name=""):
    """A group for each list of episodes."""
    prompts = (Prompt(Slot(0, i), Row("p", "t", {}, ""), (1,), True, eval_set=name) for i in range(len(episodes)))
    return [*map(Group, prompts, map(tuple, episodes))]


def scored(*rewards, **fields):
    return [tiny.episode([1], [1], reward=reward, **fields) for reward in rewards]


@pytest.mark.parametrize(
    ("samples", "passed", "k", "expected"),
    [(4, 1, 2, 1 / 2), (5, 2, 2, 7 / 10), (10, 3, 5, 11 / 12), (8, 0, 8, 0), (8, 1, 8, 1), (4096, 1, 1024, 1 / 4)],
)
def test_pass_at_k_equals_worked_cases(samples, passed, k, expected):
    assert pass_at_k(samples, passed, k) == expected


@pytest.mark.parametrize("samples", range(1, 9))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass_and_is_unbiased(samples):
    for k in range(1, samples + 1):
        subsets, expectation, p = [*combinations(range(samples), k)], 0, 0.3
        for passed in range(samples + 1):
            estimate = pass_at_k(samples, passed, k)
            assert estimate == float(Fraction(sum(min(subset) < passed for subset in subsets), len(subsets)))
            expectation += estimate * math.comb(samples, passed) * p**passed * (1 - p) ** (samples - passed)
        assert expectation == pytest.approx(1 - (1 - p) ** k)


def test_figures_are_means_over_prompts_with_their_standard_errors():
    groups = held_out(scored(1, 0, 0), scored(0, 0, 0), scored(1, 1, 1), name="hard")
    answers = HeldOutAnswers(groups, EvalSetConfig(samples=3))
    first = {"avg_reward": 4 / 9, "avg_reward_stderr": 7**0.5 / 9, "pass@1": 4 / 9, "pass@1_stderr": 7**0.5 / 9}
    later = {"pass@2": 5 / 9, "pass@2_stderr": 7**0.5 / 9, "pass@3": 2 / 3, "pass@3_stderr": 1 / 3}
    expected = first | later | {"count_prompts": 3, "count_failed": 0}
    assert answers.results() == pytest.approx({f"eval/hard/{key}": value for key, value in expected.items()})
    assert answers.describe() == "held-out accuracy on hard 0.444 and pass@3 0.667 (3 prompts, 3 samples each)"
    assert [ks_of(samples) for samples in (1, 8, 12)] == [[1], [1, 2, 4, 8], [1, 2, 4, 8, 12]]
    short = HeldOutAnswers(held_out(scored(1, 0)), EvalSetConfig(samples=8)).results()
    assert [key for key in short if "pass" in key or "stderr" in key] == ["eval/pass@1", "eval/pass@2"]


def test_an_episode_passes_at_the_threshold_unless_it_failed():
    def passes(episodes, **settings):
        return [HeldOutAnswers(held_out([one]), EvalSetConfig(**settings)).figures["pass@1"].mean for one in episodes]

    assert passes(scored(0.99, 0.7 + 0.2 + 0.1, 2, None) + scored(1, reward_failed=True)) == [0, 1, 1, 0, 0]
    assert passes(scored(-1, 0, 0.5), pass_threshold=0) == [0, 1, 1]
    parts = [one for value in (1, 0, None) for one in scored(1.5, rewards={"math": value})]
    assert passes(parts, pass_reward="math") == [1, 0, 0]


@pytest.mark.actors
def test_a_failed_reward_or_an_episode_with_no_sample_outranks_no_answer_and_is_named_beside_the_mean():
    rewards = [{"fn": "tests.rewards.samples:as_number", "weight": 2}]
    answered = ([tiny.episode([1], [1], response=text)] for text in ("-1", "no number", "-4"))
    groups = held_out(*answered, [Episode((), response="1")])

    async def grade():
        service = await RewardActor.options(num_replicas=2).as_service(Config(rewards=rewards), 1)
        try:
            return await HeldOutAnswers.of(groups, service, 1, EvalSetConfig(pass_threshold=-8))
        finally:
            await shutdown()

    answers, results = asyncio.run(grade()), metrics.drain().results()
    assert [json.loads(line)["reward"] for one in answers.groups for line in episode_lines(one)] == [-2, -8, -8, -8]
    assert results["eval/avg_reward"] == results["eval/reward/evaluate_response/avg_total_reward"] == -6.5
    assert results["eval/reward/evaluate_response/count_errors"] == 1 and results["eval/pass@1"] == 0.5
    assert answers.describe() == "held-out reward -6.500 with 2 failed (4 prompts)"


def test_a_set_takes_the_keys_that_it_lacks_from_eval_and_its_file_from_beside_the_config(config):
    file = config.with_name("sets.yaml")
    sets = "{a: {path: data.jsonl, every: 3, target_key: t}, b: {path: x/y, samples: '8'}, gone: {path: z}}"
    file.write_text(f"defaults: {config.name}\neval: {{samples: 2, sets: {sets}}}")
    loaded = load_config(str(file), ["eval.sets.gone=null", "eval.sets.b.subset=main", "checkpoint.best=eval/a/pass@2"])
    data = str(config.with_name("data.jsonl"))
    sources = [(one.path, one.split, one.subset, one.target_key) for one in loaded.data_sources()]
    assert sources[2:] == [(data, "test", None, "t"), ("x/y", "test", "main", None)] and len(sources) == 4
    assert [loaded.eval.of(name).samples for name in loaded.eval.names] == [2, 2, 8]
    assert [due_sets(step, loaded) for step in (1, 2, 3, 5)] == [[], ["", "b"], ["a"], ["", "a", "b"]]
    assert [step for step in range(6) if scores_checkpoint(step, loaded)] == [0, 3, 5]
    check_evaluation(loaded)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.sets.a=file", "eval.sets.a must hold keys and values"),
        ("eval.sets.a.samples=2", "must set eval.sets.a.path"),
        ("eval.sets.a.path=x eval.sets.a.sample=2", "unknown key eval.sets.a.sample; did you mean samples"),
        ("eval.sets.a.path=x eval.sets.a.samples=0", "eval.sets.a.samples=0 must be above 0"),
        ("eval.sets.a.path=x eval.sets.a.max_prompts=all", "eval.sets.a.max_prompts=all must be a whole number"),
        ("eval.sets={a/b:\t{path:\tx}}", "the name 'a/b'"),
        ("eval.temperature=0.001", "must be 0, or at least 0.01"),
        ("eval.pass_reward=even", "eval.pass_reward=even is none of the rewards; choose from even_words"),
        ("checkpoint.best=eval/avg_rewrd", "did you mean eval/avg_reward"),
        ("checkpoint.best=eval/pass@4 eval.samples=2", "eval/pass@4 is not a metric"),
        ("checkpoint.best=eval/hard/avg_reward", "is not a metric"),
        ("checkpoint.best=eval/avg_loss", "is not a metric"),
        ("checkpoint.best=rl_trainer/kl", "is not a metric"),
        ("checkpoint.best=eval/avg_reward eval.path=null", "needs an evaluation"),
        ("checkpoint.best=eval/avg_reward checkpoint.keep=0", "needs a checkpoint.keep above 0"),
    ],
)
def test_a_mistake_in_the_sets_or_in_the_best_metric_is_refused_before_any_process(config, overrides, message):
    with pytest.raises(InputError, match=message):
        check_evaluation(load_config(str(config), overrides.split(" ")))


def test_keys_that_cannot_apply_are_not_ignored_in_silence(config):
    check_evaluation(load_config(str(config), ["eval.temperature=0.7", "eval.sets.a={path: x, samples: 2}"]))
    assert not metrics.drain().notices
    check_evaluation(load_config(str(config), ["eval.temperature=0.7"]))
    assert "eval.temperature has no effect" in metrics.drain().notices[0]
    sft = load_config("apps/sft/quickstart.yaml", ["eval.sets.a={path: x, samples: 2}"], schema=SftConfig)
    with pytest.raises(InputError, match=r"eval\.sets\.a\.samples is for sampled answers"):
        check_evaluation(sft)
    for refused, message in ((sft, "is a loss"), (tiny.config(), "needs held-out prompts")):
        with pytest.raises(InputError, match=message):
            without_training(refused)


def test_the_best_step_has_the_highest_score_or_the_lowest_loss(tmp_path):
    rows = [dict.fromkeys(("eval/avg_loss", "eval/avg_gloss"), value) for value in (0, 2, 1, None, 3, 3, 9)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps({"step": n} | row) + "\n" for n, row in enumerate(rows)))
    assert [best_step(tmp_path, key, range(1, 6)) for key in (*rows[0], "eval/other")] == [2, 4, None]


SETS = (
    "eval={samples: 4, temperature: 1.3, pass_threshold: 0.5, every: 1}",
    "eval.sets.hard={path: 'task:last_word', max_prompts: 7, samples: 6}",
    "eval.sets.greedy={path: '${eval.path}', samples: 1}",
)


def figures(row):
    return {key: value for key, value in row.items() if key.startswith("eval/") and "_perf/" not in key}


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    settings = ("checkpoint={best: eval/hard/pass@6, keep: 1}", "steps=4", "max_policy_age=0", "loss.beta=0")
    return Command(config, tmp_path_factory.mktemp("run"), *SETS, *settings, env=NO_GPU).finish()


def forge_eval(config, run, *arguments, **options):
    return Command(config, run.folder, *arguments, *SETS, program=("-m", "forge", "eval"), env=NO_GPU, **options)


@pytest.mark.actors
def test_a_runs_figures_are_those_of_the_answers_in_its_folder(run):
    last = read_lines(run.folder / "eval/step_000004.jsonl")
    assert [line["set"] for line in last] == [None] * 5 * 4 + ["hard"] * 7 * 6 + ["greedy"] * 5
    hard = [[line["reward"] for line in last if (line["set"], line["group"]) == ("hard", n)] for n in range(7)]
    expected = fmean(fmean(max(pair) >= 0.5 for pair in combinations(rewards, 2)) for rewards in hard)
    assert 0 < expected < 1 and run.metrics()[4]["eval/hard/pass@2"] == pytest.approx(expected)
    assert run.metrics()[4]["eval/hard/avg_reward"] == pytest.approx(fmean(map(fmean, hard)))
    assert main(["check", str(run.folder), "last(eval/hard/pass@6) >= last(eval/hard/pass@1)"]) == 0
    assert "\n  held-out reward on hard" in run.out and "Held-out reward on greedy" in run.out


@pytest.mark.actors
def test_forge_eval_gives_the_runs_last_figures_and_answers_and_leaves_its_folder_alone(config, run, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in (run.folder, *run.folder.rglob("*"))}

    before, answers = files(), tmp_path / "answers.jsonl"
    done = forge_eval(config, run, f"model={run.folder}/model", "--json", f"--answers={answers}", "steps=4").finish()
    assert json.loads(done.out) == figures(run.metrics()[-1]) != figures(run.metrics()[0])
    ours, theirs = ([line["token_ids"] for line in read_lines(f)] for f in (answers, max(run.folder.glob("eval/*"))))
    assert ours == theirs and files() == before


@pytest.mark.actors
def test_the_best_checkpoint_scores_as_it_did_in_the_run_with_no_training_data_given(config, run, tmp_path):
    best = max(run.metrics()[1:], key=lambda row: row["eval/hard/pass@6"])
    assert best["step"] < 4 and {path.name for path in run.folder.glob("checkpoints/*")} == {
        f"step_{best['step']}",
        "step_4",
    }
    assert main(["export", str(run.folder), "--best", f"--output={tmp_path}/best"]) == 0
    settings = json.loads(config.read_text())
    del settings["dataset"], settings["max_req_tokens"]
    (file := config.with_name("no_dataset.yaml")).write_text(json.dumps(settings))
    done = forge_eval(file, run, f"model={tmp_path}/best", "max_policy_age=0").finish()
    assert f"pass@2      {best['eval/hard/pass@2']:.3f} +/- {best['eval/hard/pass@2_stderr']:.3f}\n" in done.out
    assert f"held-out reward {best['eval/avg_reward']:.3f}" in done.out


def test_forge_eval_starts_only_the_roles_that_sample_and_score(config):
    evaluated = without_training(load_config(str(config), ["environment.tools=[calculator]"]))
    assert evaluated.roles().keys() == {"dataset", "policy", "reward_actor", "environment"}
