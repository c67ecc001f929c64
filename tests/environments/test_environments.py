import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge.config.schema import EnvironmentConfig
from forge.data.tokenizer import describe_tools
from forge.environments import Reply, ToolCall, UserCode, calculator
from forge.errors import InputError, RunError
from forge.observability import metrics
from forge.rollouts.responder import Dialogue, Responder
from tests import tiny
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
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "w7"}]
    messages, options = describe_tools(tiny.tokenizer(), LOOK_UP).offered(asked)
    assert messages[0]["content"].startswith("Be brief.") and "Its number" in messages[0]["content"] and not options
    assert "takes no tools" in metrics.drain().notices[0]


@pytest.mark.parametrize(
    ("template", "tool", "message"),
    [
        (None, "look_up", "need a chat template"),
        (samples.TEMPLATE, "undocumented", "undocumented needs type hints"),
        (samples.TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"), "look_up", "of the role tool"),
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
        UserCode(EnvironmentConfig(tools=["calculater"]))
    with pytest.raises(InputError, match="has a parameter n, which is neither"):
        UserCode(EnvironmentConfig(fn=f"{SAMPLES}:look_up")).check(["question"])


def test_a_tool_that_fails_tells_the_model_and_an_environment_that_fails_costs_its_episode():
    async def main():
        responder = Responder(EnvironmentConfig(LOOK_UP.tools, f"{SAMPLES}:Moody", timeout_s=2, workers=1))
        await responder.pool.start()
        try:
            calls = (*(ToolCall("look_up", {"n": n}) for n in (0, -1, -2, 7)), ToolCall("f", {}))
            said = await responder.answer(Dialogue({}), Reply("", "", calls=calls), False)
            dialogues = {Reply(text, text): Dialogue({}) for text in ("text", "nan", "unknown", "good")}
            assert [await responder.answer(one, reply, False) for reply, one in dialogues.items()] == [None] * 4
            with pytest.raises(RunError, match=r"(?s)fails in every turn.*KeyError: 'unknown'"):
                for _ in range(128):
                    await responder.answer(Dialogue({}), Reply("unknown", "unknown"), False)
        finally:
            await responder.pool.close()
        return [message["content"] for message in said], [(one.failed, one.reward) for one in dialogues.values()]

    said, outcomes = asyncio.run(main())
    assert said == [
        "Error: ZeroDivisionError: division by zero",
        "Error: it ran past environment.timeout_s=2",
        "Error: it ended its process, with status -6",
        "w7 w8",
        "Error: there is no tool f; there is look_up",
    ]
    assert outcomes == [(True, 0), (True, 0), (True, 0), (False, 2)]
    assert metrics.drain().results()["environment/count_tool_errors"] == 4
