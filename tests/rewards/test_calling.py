from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from forge.config.schema import DatasetConfig
from forge.data.rows import read_rows
from forge.errors import InputError
from forge.observability import metrics
from forge.rewards.functions import Problem, Response, RewardFunction, RewardSpec, TrainerState

CHAT = [{"role": "user", "content": "p"}]
TURNS = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "4"}, {"role": "assistant", "content": "b"}]
RESPONSES = [Response("x", (1, 2)), Response("ab", (3,), truncated=True, messages=TURNS)]


def sample(name, **options):
    return RewardFunction(RewardSpec(f"tests.rewards.samples:{name}", name, options=options))


def test_a_plain_reward_gets_its_options_and_the_episode_s_fields_that_it_names():
    arguments = sample("plain_arguments", scale=2)(Problem("p", "t", {"environment_reward": 5}), RESPONSES[1:])
    others = {"prompt": "p", "response": "ab", "target": "t", "environment_reward": 5}
    assert arguments == ([3], True, TURNS, 2, others)


def test_a_plain_reward_gets_the_whole_response_and_the_parts_that_it_names():
    responses = Response("<think>17?</think>18", answer="18", reasoning="17?"), Response("18")
    found = [sample("parts")(Problem("p", "t"), [response]) for response in responses]
    assert found == [("<think>17?</think>18", "17?", "18"), ("18", "", "18")]


def test_a_trl_function_gets_what_grpo_trainer_passes():
    problem = Problem("p", "t", {"prompt": "p", "completion": "c", "level": 3}, trainer_state=TrainerState(4, 9))
    arguments = sample("trl_arguments")(problem, RESPONSES)
    assert callable(arguments.pop("log_metric")) and callable(arguments.pop("log_extra"))
    assert arguments == {
        "prompts": ["p", "p"],
        "completions": ["x", "ab"],
        "completion_ids": [[1, 2], [3]],
        "level": [3, 3],
        "trainer_state": TrainerState(global_step=4, max_steps=9),
    }
    arguments = sample("trl_arguments")(replace(problem, prompt=CHAT), RESPONSES)
    assert arguments["completions"] == [[{"role": "assistant", "content": "x"}], TURNS]
    assert arguments["prompts"] == [CHAT, CHAT] and arguments["prompts"][0] is not arguments["prompts"][1]


def test_a_trl_function_may_name_only_the_ids_and_a_column_that_the_row_lacks():
    assert sample("trl_ids_only")(Problem("p", "t"), RESPONSES) == ([[1, 2], [3]], [None, None], ["t", "t"])


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("plain_arguments", "token_ids", "gets token_ids from Forge, but the data has a column token_ids"),
        ("plain_arguments", "truncated", "has a column truncated"),
        ("plain_arguments", "messages", "has a column messages"),
        ("plain_arguments", "scale", "scale is both an option and a column"),
        ("trl_arguments", "completions", "has a column completions"),
    ],
)
def test_a_column_is_never_silently_shadowed(name, column, message):
    with pytest.raises(InputError, match=message):
        sample(name, scale=2).check([column], has_target=True)


def test_a_column_named_response_gets_a_warning_and_other_unused_names_none():
    sample("length").check(["response", "messages", "token_ids"], has_target=True)
    assert metrics.drain().notices == [
        "the reward length gets the model's response, and not the data's column response"
    ]


def test_compute_score_gets_what_verl_passes_from_its_own_layout(tmp_path):
    record = {"data_source": "s", "prompt": CHAT, "ability": "math", "extra_info": {"index": 7}}
    record["reward_model"] = {"style": "rule", "ground_truth": "So #### 18"}
    parquet.write_table(pyarrow.Table.from_pylist([record]), path := tmp_path / "train.parquet")
    (row,) = read_rows(dataset := DatasetConfig(str(path)))
    (function := sample("compute_score", strict=True)).check([*row.columns], has_target=True)
    problem = Problem(row.prompt, row.target, row.columns).within(dataset)
    for response, turns in zip(RESPONSES, (2, 4), strict=True):
        extra_info = {"index": 7, "num_turns": turns, "rollout_reward_scores": {}}
        assert function(problem, [response]) == ("s", response.text, "So #### 18", extra_info, {"strict": True})


def test_on_plain_data_compute_score_gets_the_path_or_an_option_and_the_row():
    problem = Problem("p", "t", {"level": 3}).within(DatasetConfig("openai/gsm8k"))
    for options, source in (({}, "openai/gsm8k"), ({"data_source": "math"}, "math")):
        (function := sample("compute_score", **options)).check(["level"], has_target=True)
        extra_info = {"level": 3, "num_turns": 2, "rollout_reward_scores": {}}
        assert function(problem, RESPONSES[:1]) == (source, "x", "t", extra_info, {})
