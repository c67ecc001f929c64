import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge.cli import main
from forge.errors import InputError
from forge.observability.gates import judge, parse_gate
from tests.observability.runs import REWARD, write_run

ROWS = [
    {"step": 0, "eval/score": 1},
    {"step": 1, "a/x": 4, "nan": 1, "huge": 1e308, "odd name": 7},
    {"step": 2, "a/x": -2, "nan": None, "huge": 1e308, "eval/score": 3},
    {"step": 3, "a/x": 10, "nan": 3},
    {"step": 4, "a/x": 8, "nan": 4, "eval/score": 8, "top-1.acc": 5},
]


def verdict(text, rows=ROWS):
    return judge([parse_gate(text)], rows)[0]


@pytest.mark.parametrize(
    ("side", "value"),
    [
        ("mean(a/x)", 5),
        ("min(a/x)", -2),
        ("max(a/x)", 10),
        ("sum(a/x)", 20),
        ("first(a/x)", 4),
        ("last(a/x)", 8),
        ("a/x[3]", 10),
        ("a/x[-3]", -2),
        ("eval/score[0]", 1),
        ("eval/score[-2]", 3),
        ("sum(a/x[2:3])", 8),
        ("sum(a/x[:2])", 2),
        ("sum(a/x[0:1])", 4),
        ("sum(a/x[3:])", 18),
        ("mean( eval/score [ -2 : ] )", 5.5),
        ("sum(a/x[2:-2])", 8),
        ("last(nan) + min(nan[3:])", 7),
        ("'odd name'[1] - top-1.acc[4]", 2),
        ("-a/x[1] + 2 * last(a/x) * .5 - 1e0", 3),
    ],
)
def test_each_form_has_its_value(side, value):
    holding = [sign for sign in ("<", "<=", "==", "!=", ">=", ">") if verdict(f"{side} {sign} {value}").passed]
    assert holding == ["<=", "==", ">="]
    assert verdict(f"{side}<{value + 0.001}").passed and verdict(f"{value - 0.001} < {side}").passed


def test_a_verdict_shows_both_sides_and_their_steps():
    assert verdict("mean(a/x[2:]) < eval/score[2]").found == "5.333 > 3 (steps 2 to 4, step 2)"
    assert verdict("a/x[1] > 4.000001").found == "4 < 4.000001 (step 1)"


@pytest.mark.parametrize(
    ("side", "reason"),
    [
        ("mean(eval/scor)", "no metric eval/scor; did you mean eval/score?"),
        ("mean(x)", "did you mean a/x?"),
        ("a/x[5]", "no step 5; its last is 4"),
        ("mean(a/x[2:50])", "no step 50"),
        ("mean(a/x[5:])", "no step 5"),
        ("eval/score[1]", "no value at step 1; the nearest is at step 0"),
        ("mean(a/x[-5:])", "has 4 values, not 5"),
        ("mean(a/x[4:-2])", "has no value"),
        ("max(nan)", "not finite at step 2"),
        ("sum(huge)", "not finite"),
        ("huge[1] * 10", "not finite"),
    ],
)
def test_what_was_not_measured_fails_whatever_the_comparison(side, reason):
    for sign in ("<", "!=", ">="):
        assert not (result := verdict(f"{side} {sign} 0")).passed and reason in result.found


def test_a_lost_row_or_a_run_without_metrics_fails():
    assert verdict("max(a/x) < 9", ROWS[:3] + ROWS[4:]).found == "the row of step 3 is missing or damaged"
    for rows in ([], [{"step": 0}, {"step": 1}]):
        assert verdict("max(a/x) < 9", rows).found == "the run has recorded no metrics"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "expected a number or a metric at the end"),
        ("mean(a)", "expected one of"),
        ("a < 1", "a needs one step"),
        ("a[1:2] < 1", "a needs one step"),
        ("meen(a) < 1", "did you mean mean?"),
        ("mean(a < 1", "expected ) at '< 1'"),
        ("a[1.5] < 1", "expected ] at"),
        ("a[] < 1", "expected a step"),
        ("mean(a[-0:]) < 1", "expected a step"),
        ("mean(a[3:1]) < 1", "runs backwards"),
        ("a[1] = 1", "expected one of"),
        ("0 < a[1] < 1", "expected the end at '< 1'"),
        ("a[1] < 1e999", "not a finite number"),
        ("1 < 2", "names no metric"),
        ("__import__('os').getpid() > 0", "__import__ is not a function"),
    ],
)
def test_a_malformed_gate_is_refused_with_its_reason(text, reason):
    with pytest.raises(InputError) as refusal:
        parse_gate(text)
    assert reason in str(refusal.value)


@given(st.lists(st.sampled_from([*"()[]:<>-+*'1 ", "mean(", "a/x", "a/x[-1]", "last(nan)", "==", "9e9"])).map("".join))
def test_any_text_is_judged_or_refused(text):
    try:
        assert verdict(text).found
    except InputError as error:
        assert "is malformed" in str(error)


def test_a_stored_gate_takes_its_threshold_from_the_environment(tmp_path, monkeypatch):
    run = str(write_run(tmp_path, config={"gates": [f"{REWARD}[3] > ${{oc.env:LEAST}}"]}))
    for least, status in (("0.2", 0), ("200", 1)):
        monkeypatch.setenv("LEAST", least)
        assert main(["check", run]) == status


def test_the_command_prints_a_table_and_exits_by_its_verdicts(tmp_path, capsys):
    run = str(write_run(tmp_path, config={"gates": [f"{REWARD}[3] > 0.2"]}, state="running"))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "bell\\u0007\\n": 1}\n{"step": 5, "rl_tr')
    assert main(["check", run, "eval/avg_reward[0] > 0.2", "max(bell) < 2"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "      Gate                      Found",
        "pass  eval/avg_reward[0] > 0.2  0.25 > 0.2 (step 0)",
        "FAIL  max(bell) < 2             there is no metric bell; did you mean bell\\x07\\n?",
        "1 of 2 passed; the run has not finished (running, step 3)",
    ]
    assert main(["check", run]) == 0 and f"pass  {REWARD}[3] > 0.2" in capsys.readouterr().out

    bare = str(write_run(tmp_path / "bare"))
    for arguments, reason in [([run, "a <"], "malformed"), ([bare], "no gates"), ([run + "/x", "a[1]<1"], "no run")]:
        assert main(["check", *arguments]) == 2
        assert not (said := capsys.readouterr()).out and reason in said.err


def test_a_name_with_an_at_sign_needs_no_quotes():
    gates = [parse_gate("last(eval/hard/pass@8) > eval/pass@8[0]")]
    (result,) = judge(gates, [{"step": 0, "eval/pass@8": 0.25, "eval/hard/pass@8": 0.5}])
    assert result.passed and result.found == "0.5 > 0.25 (step 0)"
