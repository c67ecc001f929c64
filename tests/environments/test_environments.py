import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge.config.schema import EnvironmentConfig
from forge.data.rows import Row
from forge.data.tokenizer import describe_tools, encode_prompt
from forge.environments import calculator
from forge.environments.handlers import EnvironmentCode
from forge.errors import InputError
from forge.observability import metrics
from tests import tiny
from tests.data.formats import CHATML, byte_tokenizer
from tests.environments import samples

SAMPLES = samples.__file__
LOOK_UP = EnvironmentConfig(tools=[f"{SAMPLES}:look_up"])


@pytest.mark.parametrize(
    ("expression", "result"),
    [("(2 + 3) * 4.5", "22.5"), (" 0.1+0.2", "0.3"), ("-2**10 % 7", "5"), ("1/3", "0.333333333333"), ("9**.5", "3")],
)
def test_the_calculator_does_arithmetic(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os').getpid()",
        "(1).real",
        "'a'*9",
        "[1][0]",
        "True+1",
        "1<<9",
        "9**9**9",
        "1e999",
        "(-1)**.5",
        "1/0",
    ],
)
def test_the_calculator_runs_no_code_and_refuses_what_is_huge(expression):
    with pytest.raises(ValueError):
        calculator(expression)


@given(st.text("0123456789+-*/%(). e", max_size=30))
def test_the_calculator_answers_or_refuses_any_input(expression):
    try:
        float(calculator(expression))
    except ValueError as error:
        assert "float" not in str(error)


def test_a_template_without_tools_gets_them_in_the_system_message_with_a_warning():
    tokenizer = byte_tokenizer(CHATML)
    ids = encode_prompt(tokenizer, Row("w7", None, {}, ""), "Be brief.", describe_tools(tokenizer, LOOK_UP))
    system = tokenizer.decode(ids).partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system\nBe brief.") and "Its number" in system
    assert "takes no tools" in metrics.drain().notices[0]


@pytest.mark.parametrize(
    ("template", "tool", "message"),
    [
        (None, "look_up", "need a chat template"),
        (samples.TEMPLATE, "undocumented", "undocumented needs type hints"),
        (
            samples.TEMPLATE.replace("<end>", "{% for c in m.tool_calls %}<f>{{ c.function.arguments }}{% endfor %}"),
            "look_up",
            "writes tool calls in another form",
        ),
    ],
)
def test_a_template_or_tool_that_cannot_work_is_refused(template, tool, message):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(InputError, match=message):
        describe_tools(tokenizer, EnvironmentConfig(tools=[f"{SAMPLES}:{tool}"]))


def test_wrong_names_and_parameters_are_refused():
    with pytest.raises(InputError, match="did you mean calculator"):
        EnvironmentCode(EnvironmentConfig(tools=["calculater"]))
    with pytest.raises(InputError, match="has a parameter n, which is neither"):
        EnvironmentCode(EnvironmentConfig(fn=f"{SAMPLES}:look_up")).check(["question"])
