import asyncio
from pathlib import Path

import pytest

from forge.config.schema import Config
from forge.data.sources import task_records
from forge.errors import InputError, RunError
from forge.observability import metrics
from forge.rewards import exact_match_reward, last_word_reward, thinking_reward
from forge.rewards.builtin import torchforge_math_reward
from forge.rewards.functions import Problem, Response, RewardFunction, configured_rewards, parse_rewards
from forge.rewards.grader import Grader
from forge.rewards.pool import RewardPool
from tests.processes import alive, wait_until

SAMPLES = Path(__file__).with_name("samples.py")
KEY = "reward/evaluate_response"


def grade(entries, *groups, timeout_s=30, trained=True, **columns):
    def responses(group):
        return [Response(one) if isinstance(one, str) else one for one in group]

    async def main():
        specs = parse_rewards(entries)
        pool = RewardPool(specs, 2, timeout_s)
        await pool.start()
        grader, problem = Grader({"": specs}, pool, {"": len(groups)}), Problem("p", "t", columns)
        try:
            scores = [grader.scores(await grader.verdicts(problem, responses(group)), trained) for group in groups]
            return [[score.total for score in group] for group in scores]
        finally:
            await pool.close()

    return asyncio.run(main())


def test_rewards_are_weighted_summed_and_given_the_columns_that_they_name():
    entries = [{"fn": f"{SAMPLES}:length", "weight": 0.1}, f"{SAMPLES}:with_column", "tests.rewards.samples:with_alarm"]
    assert grade(entries, ["ab", "skip"], bonus=10) == [pytest.approx([0.2 + 10.5 + 1, 0.4 + 1])]
    results = metrics.drain().results()
    assert [results[f"{KEY}/{kind}_length_reward"] for kind in ("avg", "std", "sum")] == [3, 1, 6]
    assert results[f"{KEY}/sum_with_column_reward"] == 10.5 and results["mine/calls"] == 2


def test_a_reward_that_raises_spins_or_crashes_scores_0_and_is_counted_apart():
    faults = ["raise", "spin", "crash", "nan", "inf", "text"]
    scores = grade([f"{SAMPLES}:misbehaves"], [*faults, "zero", "one"], ["one"] * 4, timeout_s=2)
    assert scores == [[0] * 7 + [1], [1] * 4]
    records = metrics.drain()
    assert [records.results()[f"{KEY}/{key}"] for key in ("count_errors", "count_timeouts")] == [5, 1]
    assert records.results()[f"{KEY}/avg_total_reward"] == records.results()[f"{KEY}/avg_misbehaves_reward"] == 5 / 12
    assert "misbehaves failed (KeyError: 'raise')" in records.notices[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[2, 3, 0], [-2, 3, -2], [None, 0]]),
        ({"weight": -2}, [[-4, -6, -6], [4, -6, -6], [None, 0]]),
        ({"weight": 2, "on_failure": -5}, [[4, 6, -10], [-4, 6, -10], [None, -10]]),
        ({"on_failure": 0}, [[2, 3, 0], [-2, 3, 0], [None, 0]]),
        ({"on_failure": "skip"}, [[2, 3, None], [-2, 3, None], [None, None]]),
    ],
)
def test_a_failure_scores_the_worst_of_its_group_after_weighting_unless_on_failure_is_given(settings, expected):
    groups = ["2", "3", "raise"], ["-2", "3", "nan"], ["None", "raise"]
    assert grade([{"fn": f"{SAMPLES}:as_number"} | settings], *groups) == expected


def test_a_failure_cancels_no_other_reward_and_evaluation_skips_none():
    entries = [{"fn": f"{SAMPLES}:as_number", "on_failure": "skip"}, {"fn": f"{SAMPLES}:length", "weight": -1}]
    assert grade(entries, ["3", "raise"]) == [[2, None]]
    assert metrics.drain().results()[f"{KEY}/avg_as_number_reward"] == 3
    assert grade(entries, ["3"], ["raise"], trained=False) == [[2], [-5]]
    assert metrics.drain().results()[f"{KEY}/avg_as_number_reward"] == 1.5


def played(reply, gathered, failed=False):
    return Response(reply, environment_reward=gathered, environment_failed=failed)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["environment", f"{SAMPLES}:length"], [[1 + 1, 0 + 2], [1 + 1, -3 + 2], [-2 + 1, -2 + 2]]),
        ([{"fn": "environment", "weight": -1}], [[-1, -5], [-1, -1], [2, 0]]),
        ([{"fn": "environment", "on_failure": "skip"}], [[1, None], [1, None], [-2, None]]),
        ([f"{SAMPLES}:doubles_the_environment"], [[2, 0], [2, -6], [-4, -4]]),
        ([f"{SAMPLES}:length"], [[1, 0]] * 3),
        ([{"fn": f"{SAMPLES}:length", "on_failure": "skip"}], [[1, 0]] * 3),
    ],
)
def test_an_environment_that_fails_keeps_no_gain_and_clears_no_penalty(entries, expected):
    groups = [[played("a", whole), played("bb", so_far, failed=True)] for whole, so_far in ((1, 5), (1, -3), (-2, 0))]
    assert grade(entries, *groups) == expected
    assert metrics.drain().results()[f"{KEY}/count_errors"] == 0


def test_a_reward_that_is_not_a_number_is_named_in_a_warning():
    grade([f"{SAMPLES}:misbehaves"], ["nan", "zero", "one"])
    assert "the reward misbehaves failed (it returned nan" in metrics.drain().notices[0]


@pytest.mark.parametrize("on_failure", [None, "skip", -1])
def test_a_reward_that_always_fails_stops_the_run_with_its_traceback(on_failure):
    with pytest.raises(RunError, match=r"(?s)reward broken fails on every.*samples\.py.*the grader is broken"):
        grade([{"fn": f"{SAMPLES}:broken", "on_failure": on_failure}], ["a", "b"], ["c", "d"])


def test_a_reward_that_ties_within_every_group_gets_a_warning():
    grade([f"{SAMPLES}:constant", f"{SAMPLES}:length"], ["a", "a"], ["b", "bb"])
    (text,) = (records := metrics.drain()).notices
    assert "the reward constant has been constant" in text and records.results()[f"{KEY}/tied_group_fraction"] == 0.5
    grade([f"{SAMPLES}:length"], ["a", "a"], ["bb", "bb"])
    assert "the reward length has been constant within every group" in metrics.drain().notices[0]


def test_a_reward_that_times_out_takes_its_children_along(tmp_path):
    assert grade([f"{SAMPLES}:runs_a_program"], [str(tmp_path / "pid"), ""], timeout_s=2) == [[0, 0]]
    assert metrics.drain().results()[f"{KEY}/count_timeouts"] == 1
    wait_until(lambda: not alive(int((tmp_path / "pid").read_text())))


def test_a_reward_with_a_target_that_the_data_lacks_gets_a_warning():
    RewardFunction(*parse_rewards([f"{SAMPLES}:length"])).check(["label"], has_target=False)
    assert "gets None as its target" in metrics.drain().notices[0]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["exact_mach"], "unknown reward exact_mach; did you mean exact_match"),
        (["gone.py:f"], "there is no file gone.py"),
        (["no_such_module:f"], "No module named 'no_such_module'"),
        ([f"{SAMPLES}:lenght"], "no function lenght; did you mean length"),
        ([f"{SAMPLES}:with_column"], "parameter bonus.*did you mean bonuses"),
        (["math:log"], "math:log has"),
        (["exact_match"], "needs a target"),
        (["exact_match", "exact_match"], "name exact_match is taken"),
        ([{"fn": "exact_match", "wieght": 1}], "rewards.0..wieght; did you mean weight"),
        ([{"fn": "exact_match", "weight": "high"}], "must be a number"),
        ([{"fn": "exact_match", "on_failure": "ignore"}], "on_failure='ignore' must be skip or a number"),
        ([{"fn": "exact_match", "on_failure": True}], "must be skip or a number"),
        ([{"fn": "exact_match", "on_failure": float("nan")}], "must be skip or a number"),
        ([{"weight": 1}], "must name a reward"),
        ([3], "must be a name"),
        ([{"fn": "judge", "model": "big"}], "has both fn and model"),
        ([{"model": None}], "model must name a reward"),
        ([{"model": "a/critic"}, {"model": "b/critic/"}], "critic is taken; write .model: b/critic/, name"),
        (["math"], "needs a target"),
        (["environment"], "needs a class in environment.fn"),
        ([{"fn": "thinking", "options": ["tag"]}], "options=.* must be .parameter: value"),
        ([{"fn": "thinking", "options": {"tags": "a"}}], "no option tags; did you mean tag"),
        ([{"fn": "thinking", "options": {"response": "a"}}], "no option response"),
        ([{"fn": "length_penalty", "options": {"ramp_tokens": 0}}], "ramp_tokens=0 must be a whole number above 0"),
        ([{"fn": "length_penalty", "options": {"max_tokens": 4, "ramp_tokens": 5}}], "at most max_tokens=4"),
    ],
)
def test_a_wrong_reward_is_named(entries, message):
    with pytest.raises(InputError, match=message):
        for spec in configured_rewards(Config(rewards=entries)):
            RewardFunction(spec).check(["bonuses"], has_target=False)


def test_built_in_rewards_take_gold_answers_and_refuse_near_misses():
    for row in task_records("task:last_word", "test"):
        first, *_, last = row["words"]
        responses = [f'It is "{last.title()}".', first, f"{first} or {last}", f"{last}s", ""]
        assert [last_word_reward("", text, row["target"], row["words"]) for text in responses] == [1, 0, 0, 0, 0]
    assert [exact_match_reward("", text, 7) for text in (" 7\n", "7.", "07")] == [1, 0, 0]
    assert torchforge_math_reward("", "<answer>1200</answer>", "2 * 600 = 1200\n#### 1,200") == 1
    with pytest.raises(ValueError, match="no target"):
        exact_match_reward("", "<think>Never closed", " ")


def test_thinking_needs_one_block_and_then_an_answer_whoever_opened_it():
    whole = ["\n<think>\na\n</think>\nb", "<think> </think>b", "<think>a</think>", "<think>a", "b<think>a</think>b"]
    whole += ["<think>a</think><think>a</think>b", "<think>a</think>b</think>c", "a</think>b"]
    assert [thinking_reward("Use <think> tags.", text) for text in whole] == [1, 0, 0, 0, 0, 0, 0, 0]
    rest = ["a</think>b", "<think>a</think>b", "</think>b", "a"]
    assert [thinking_reward("p", text, prompt_text="assistant\n<think>\n") for text in rest] == [1, 0, 0, 0]


@pytest.mark.parametrize("name", ["math", "exact_match", "last_word"])
def test_built_in_rewards_grade_the_answer_and_never_the_reasoning(name):
    function, problem = RewardFunction(*parse_rewards([name])), Problem("p", "18", {"words": ["17", "18"]})
    responses = [
        Response("<muse>The answer is 17.</muse>18", answer="18"),
        Response("<think>The answer is 17.</think>18"),
        Response("<muse>The answer is 18.</muse>17", answer="17"),
        Response("18", answer="", reasoning="18"),
    ]
    assert [function(problem, [response]) for response in responses] == [1, 1, 0, 0]


def test_thinking_counts_a_block_that_a_started_turn_opened():
    function, problem = RewardFunction(*parse_rewards(["thinking"])), Problem("p", None, prompt_text="<think>\nWell,")
    responses = [Response("so.</think>18", answer="18", reasoning="so."), Response("so.", answer="", reasoning="so.")]
    assert [function(problem, [response]) for response in responses] == [1, 0]


def test_a_column_does_not_set_a_built_in_s_option():
    problem, response = Problem("p", None, {"tag": "algebra"}), Response("<think>a</think>b")
    for options, score in (({}, 1), ({"tag": "plan"}, 0)):
        function = RewardFunction(*parse_rewards([{"fn": "thinking", "options": options}]))
        function.check(["tag", "messages"], has_target=False)
        assert function(problem, [response]) == score


def test_the_length_penalty_falls_over_the_last_fifth_of_max_res_tokens():
    def penalties(options, lengths):
        config = Config(rewards=[{"fn": "length_penalty", "options": options}], max_res_tokens=20)
        function = RewardFunction(*configured_rewards(config))
        return [function(Problem("p", "t"), [Response("", (0,) * length)]) for length in lengths]

    assert penalties({}, [1, 16, 17, 19, 20]) == [0, 0, -0.25, -0.75, -1]
    assert penalties({"max_tokens": 10, "ramp_tokens": 5}, [5, 6, 10, 11]) == [0, -0.2, -1, -1]


def test_a_trl_function_that_fails_costs_its_group_and_a_bad_entry_only_its_episode():
    groups = [["1", "None", "nan"], ["1", "short"], ["2", "3"], ["1", "scalar"], ["1", "crash"]]
    lost = [0, 0]
    assert grade([f"{SAMPLES}:trl_misbehaves"], *groups) == [[1, None, 0], lost, [2, 3], lost, lost]
    assert metrics.drain().results()[f"{KEY}/count_errors"] == 7
    with pytest.raises(RunError, match="it returned 1 rewards for 2 completions"):
        grade([f"{SAMPLES}:trl_misbehaves"], ["1", "short"])


def test_a_quick_reward_that_then_spins_or_crashes_costs_only_those_episodes():
    quick = [["one", "zero"] * 4] * 3  # From then on a group's calls go to one worker together.
    spins, crashes = ["one", "zero", "spin", "one"], ["zero", "one", "crash", "zero", "one"]
    scores = grade([{"fn": f"{SAMPLES}:misbehaves", "on_failure": -1}], *quick, spins, *quick, crashes, timeout_s=2)
    assert (scores[3], scores[7]) == ([1, 0, -1, 1], [0, 1, -1, 0, 1])
    results = metrics.drain().results()
    assert [results[f"{KEY}/{key}"] for key in ("count_errors", "count_timeouts")] == [1, 1]


def test_a_dict_gives_its_score_and_its_other_numbers_are_metrics():
    entry = {"fn": f"{SAMPLES}:with_metrics", "name": "mine", "on_failure": -1}
    assert grade([entry], ["1", "3", "None", "0", "nan", "no score"]) == [[1, 3, None, 0, -1, -1]]
    results = metrics.drain().results()
    assert {key: value for key, value in results.items() if "/mine/" in key} == {f"{KEY}/mine/acc": 0.25}


def test_verl_s_graders_of_one_data_set_and_of_a_batch_run_and_no_column_sets_their_options():
    columns = {"score": 100, "data_source": "s", "extra_info": {"level": 10}}
    assert grade([f"{SAMPLES}:verl_by_data_set", f"{SAMPLES}:verl_batched"], ["t", "u"], **columns) == [[11, 0]]
    assert metrics.drain().results()[f"{KEY}/verl_batched/known"] == 1
