import asyncio
import os
import subprocess
import sys

import pytest

from forge.config.loading import load_config
from forge.config.schema import DatasetConfig
from forge.data.rows import read_rows
from forge.errors import InputError
from forge.observability import metrics
from forge.rewards.functions import Problem, Response, parse_rewards
from forge.rewards.pool import RewardPool
from forge.rl.datasets import Prompts

pytest.importorskip("reasoning_gym")


def rows(name, split="train", **options):
    return list(read_rows(DatasetConfig(f"reasoning_gym:{name}", split, options=options)))


def config(*overrides):
    return load_config(os.devnull, ["model=tiny", *overrides])


def test_no_held_out_question_is_a_training_question_even_of_a_generator_that_repeats_itself():
    few = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
    train, test = ([row.prompt for row in rows("chain_sum", split, size=600, **few)] for split in ("train", "test"))
    assert len(train) == len(test) == 600 and 20 < len(set(test)) < len(set(train)) <= 200 and not {*train} & {*test}


def test_another_seed_gives_other_problems_and_another_size_only_more():
    def questions(**options):
        return [row.prompt for row in rows("leg_counting", **options)]

    assert questions(size=30)[:20] == questions(size=20)
    assert not {*questions(size=20)} & {*questions(size=20, seed=1)}


def test_a_generator_that_walks_through_sets_gives_the_same_rows_in_any_process():
    command = [sys.executable, "-m", "forge", "data", "show", "reasoning_gym:ransom_note", "dataset.options.size=20"]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and first.count(b"\n") == 20


def test_only_the_final_answer_is_graded():
    cases = {
        "<think>No.</think>First <answer>no</answer>, then <answer> GOLD </answer>": 1,
        "GOLD": 1,
        "<think><answer>GOLD</answer></think>": 0,
        "<think><answer>GOLD</answer>": 0,
        "Perhaps GOLD, or": 0,
        "<answer>no</answer> GOLD": 0,
        "<answer></answer>": 0,
    }

    async def main():
        await (pool := RewardPool(parse_rewards(["reasoning_gym"]), 1, 60)).start()
        try:  # The last two have tuples that must stay tuples, and a grader that raises.
            for name in ("base_conversion", "rearc", "prime_factorization"):
                (row,) = rows(name, size=1)
                responses = [Response(text.replace("GOLD", row.target)) for text in cases]
                outcomes = await pool.score(0, Problem(row.prompt, row.target, row.columns), responses)
                assert [one.value for one in outcomes] == pytest.approx([*cases.values()], abs=0.05 * (name == "rearc"))
        finally:
            await pool.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("overrides", "rewards"),
    [
        ("dataset.path=GYM eval.path=GYM", ["reasoning_gym", "reasoning_gym"]),
        ("dataset.path=GYM eval.path=reasoning_gym:ab rewards=[math]", ["math", "math"]),
        ("dataset.path=task:last_word eval.path=GYM rewards=[math]", ["math", "reasoning_gym"]),
        (
            "dataset.sources=[{name:\ta,path:\t'GYM'}] eval.path=task:last_word rewards=[math]",
            ["reasoning_gym", "math"],
        ),
    ],
)
def test_the_grader_is_the_default_reward_unless_others_are_meant_for_that_data(overrides, rewards):
    settings = config(*overrides.replace("GYM", "reasoning_gym:chain_sum").split(" "))
    assert [name for source in settings.data_sources() for name in source.rewards] == rewards
    Prompts.check(settings)


def test_a_held_out_set_takes_the_options_but_the_size():
    path = "path=reasoning_gym:chain_sum"
    settings = config(f"dataset.{path}", f"eval.{path}", "dataset.options={size: 9, max_terms: 3}")
    assert settings.eval_source("").options == {"max_terms": 3}


def test_a_grader_that_runs_answers_is_named_in_a_warning():
    rows("spiral_matrix", size=1)
    assert "runs the model's answers as Python code" in metrics.drain().notices[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("countdwn", "{}", "did you mean countdown"),
        ("chain_sum", "{max_term: 3}", "did you mean max_terms"),
        ("chain_sum", "{max_terms: 0}", "refuses its options"),
        ("ransom_note", "{p_solvable: 7}", "refuses its options"),
        ("chain_sum", "{size: 0}", "options.size must be"),
    ],
)
def test_a_wrong_name_or_option_is_refused_by_the_first_check(name, options, message):
    with pytest.raises(InputError, match=message):
        Prompts.check(config(f"dataset.path=reasoning_gym:{name}", f"dataset.options={options}"))


def test_a_missing_package_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match=r"pip install 'forge-rl\[reasoning-gym\]'"):
        Prompts.check(config("dataset.path=reasoning_gym:chain_sum"))
