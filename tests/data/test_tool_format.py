import json
import re

import pytest

from forge.config.schema import EnvironmentConfig
from forge.data.chat_format import ChatFormat
from forge.data.rows import Row
from forge.data.tokenizer import describe_tools, encode_prompt
from forge.data.transcript import Transcript
from forge.errors import InputError
from tests.data.formats import CHANNELS, CHATML, byte_tokenizer, with_tools

ASKED = {"role": "user", "content": "Go."}
PROPERTIES = {
    "code": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
    "text": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "place": {"$ref": "#/$defs/Place"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"Place": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("f", "g", "look-up")]
ARGUMENTS = {"code": "007", "text": '  if a < b:\n    say("}")\n', "days": 3, "metric": True, "place": {"at": [1.5]}}


def each(argument):
    value = "{{ v if v is string else v | tojson }}"
    return (
        "{% for k, v in c.arguments.items() %}"
        + argument.replace("KEY", "{{ k }}").replace("VALUE", value)
        + "{% endfor %}"
    )


JSON = "{{ c.arguments | tojson }}"
KEYWORDS = "{{ c.name }}(" + each("KEY={{ v | tojson }}{{ ', ' if not loop.last }}") + ")"
QUOTED = each("KEY:{% if v is string %}<|\"|>VALUE<|\"|>{% else %}VALUE{% endif %}{{ ',' if not loop.last }}")
OWN_FORM = with_tools("<|run|>{{ c.name }} " + JSON + ";")
FORMS = {
    "json": with_tools("<function_call>{{ c | tojson }}</function_call>"),
    "bare json": with_tools("{{ c | tojson }}\n"),
    "xml": with_tools(
        "<tool_call>\n<function={{ c.name }}>\n"
        + each("<parameter=KEY>\nVALUE\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "keys and values": with_tools(
        "<tool_call>{{ c.name }}" + each("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>") + "</tool_call>"
    ),
    "invoke": with_tools(
        '<a:invoke name="{{ c.name }}">' + each('<a:parameter name="KEY">VALUE</a:parameter>') + "</a:invoke>",
        "<a:function_calls>",
        "</a:function_calls>",
    ),
    "deepseek": with_tools(
        "<｜tool▁call▁begin｜>{{ c.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>"
    ),
    "gemma": with_tools("<|tool_call>call:{{ c.name }}{{ '{' }}" + QUOTED + "}<tool_call|>"),
    "mistral": with_tools("[TOOL_CALLS]{{ c.name }}[ARGS]" + JSON),
    "python list": with_tools(KEYWORDS + "{{ ', ' if not loop.last }}", "<|tool_call_start|>[", "]<|tool_call_end|>"),
    "python lines": with_tools(KEYWORDS + "\n", "<function_calls>", "</function_calls>"),
}


def read(tokenizer, sampled, **options):
    transcript = Transcript(ChatFormat(tokenizer, **options))
    return transcript.read(transcript.prompt([ASKED], TOOLS), tokenizer.encode(sampled))


def written(tokenizer, *functions):
    called = {"role": "assistant", "content": "So.\n", "tool_calls": [{"function": one} for one in functions]}
    return tokenizer.apply_chat_template([ASKED, called], tokenize=False).partition("assistant\n")[2].rstrip()


def found(turn):
    return [None if call.error else (call.name, call.arguments) for call in turn.reply.calls]


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_as_the_template_writes_them_with_the_types_of_the_schema(form):
    tokenizer = byte_tokenizer(FORMS[form])
    turn = read(
        tokenizer, written(tokenizer, {"name": "look-up", "arguments": ARGUMENTS}, {"name": "f", "arguments": {}})
    )
    assert repr(found(turn)) == repr([("look-up", ARGUMENTS), ("f", {})]) and turn.message["content"] == "So."


@pytest.mark.parametrize("form", [form for form in FORMS if form != "bare json"])
def test_a_call_that_breaks_off_is_malformed(form):
    tokenizer = byte_tokenizer(FORMS[form])
    whole = written(tokenizer, {"name": "f", "arguments": ARGUMENTS})
    turn = read(tokenizer, broken := whole[: whole.index("metric")])
    assert found(turn) == [None] and turn.message == {"role": "assistant", "content": broken.strip()}


@pytest.mark.parametrize(
    ("form", "sampled", "expected"),
    [
        ("xml", "<function=f><parameter=days>3<parameter=code>7</parameter></function>", [None]),
        ("xml", "<function=f><parameter=place>{'at': None}</parameter></function>", [("f", {"place": {"at": None}})]),
        (
            "python list",
            "<|tool_call_start|>[f(text='a\nb', metric=True)]<|tool_call_end|>",
            [("f", {"text": "a\nb", "metric": True})],
        ),
        ("python list", "<|tool_call_start|>[f(days=len('a'))]<|tool_call_end|>", [None]),
        ("python list", "<|tool_call_start|>[f(3)]<|tool_call_end|>", [None]),
        ("python list", "<|tool_call_start|>[f(days={3})]<|tool_call_end|>", [None]),
    ],
)
def test_what_models_write_beside_their_template_s_form(form, sampled, expected):
    assert found(read(byte_tokenizer(FORMS[form]), sampled)) == expected


@pytest.mark.parametrize(
    "header", [" to=functions.f<|channel|>commentary json", "<|channel|>commentary to=functions.f <|constrain|>json"]
)
def test_a_call_in_a_channel_is_read_with_its_recipient_on_either_side(header):
    call = "{% for c in m.tool_calls or [] %} to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
    call += "{{ c.function.arguments | tojson }}<|call|>{% else %}<|channel|>final"
    template = CHANNELS.replace("<|channel|>final", call).replace(
        "{% else %}<|message|>", "{% endfor %}{% else %}<|message|>"
    )
    after = "<|end|><|start|>assistant"
    sampled = f"<|channel|>analysis<|message|>Hm.{after}<|channel|>commentary<|message|>So.{after}"
    sampled += f'{header}<|message|>{{"days": 3}}<|call|>'
    turn = read(byte_tokenizer(template, extra=["<|constrain|>"]), sampled)
    assert (turn.reply.reasoning, turn.message["content"], found(turn)) == ("Hm.", "So.", [("f", {"days": 3})])


def test_a_template_that_lists_tools_and_writes_no_calls_has_those_of_its_vocabulary_read():
    tokenizer = byte_tokenizer(with_tools(""), extra=["<|tool_call_start|>", "<|tool_call_end|>"])
    assert found(read(tokenizer, "<|tool_call_start|>[f(days=3)]<|tool_call_end|>")) == [("f", {"days": 3})]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Sure.<tool_call>\n{"name": "f", "arguments": {"x": "}"}}\n</tool_call>', [("f", {"x": "}"})]),
        ('{"name": "f", "parameters": {"name": "g", "arguments": {}}}', [("f", {"name": "g", "arguments": {}})]),
        ('[{"arguments": {}, "name": "f"}, {"name": "g", "arguments": "{\\"x\\": 1}"}]', [("f", {}), ("g", {"x": 1})]),
        ('{"type": "function", "function": {"name": "f", "arguments": {}}}', [("f", {})]),
        ('<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', [None]),
        ('<tool_call>{"name": "f", "arguments": </tool_call>', [None]),
        ('<tool_call>{"name": "f", "arguments": [1]}</tool_call>', [None]),
        ('<think>{"name": "f", "arguments": {}}</think> The answer is {"name": "Ada"}', []),
        ('{"name": "ResNet-50", "parameters": 25600000}', []),
        ('{"name": "Ada", "arguments": ["for", "against"]}', []),
        ('{"name": "f", "description": "Adds.", "parameters": {"type": "object"}}', []),
        ('{"steps": [{"name": "f", "arguments": {}}]}', []),
        ('I sent {"name": "f", "arguments": {}} and got 18.', []),
    ],
)
@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")])
def test_json_calls_are_found_with_a_tag_or_none_and_json_in_an_answer_is_no_call(reply, expected, special):
    assert found(read(byte_tokenizer(CHATML, extra=special), reply)) == expected


def parse(text, tools):
    content, *calls = text.split("<|run|>")
    if not all(matches := [re.fullmatch(r"(\w+) (.*);", call) for call in calls]):
        raise ValueError("end each call with a semicolon")
    return content, [{"name": one[1], "arguments": json.loads(one[2])} for one in matches]


def parse_without_tools(text):
    return text, []


@pytest.mark.parametrize("template", [OWN_FORM, CHATML])
def test_the_user_s_parser_reads_a_form_of_their_own_whether_the_template_writes_it_or_not(template):
    tokenizer = byte_tokenizer(template, extra=["<|run|>"])
    transcript = Transcript(ChatFormat(tokenizer, parser=f"{__file__}:parse"))
    context = transcript.prompt([ASKED], TOOLS)
    turn = transcript.read(context, tokenizer.encode('So.<|run|>f {"days":3};<|im_end|>'))
    assert (turn.message["content"], found(turn)) == ("So.", [("f", {"days": 3})])
    result = {"role": "tool", "tool_call_id": turn.reply.calls[0].id, "content": "Rain."}
    expected = (
        *context.ids,
        *turn.ids,
        *tokenizer.encode("\n<|im_start|>tool\nRain.<|im_end|>\n<|im_start|>assistant\n"),
    )
    assert (
        transcript.follow(turn, [result]).ids == transcript.prompt([ASKED, turn.message, result], TOOLS).ids == expected
    )
    (call,) = transcript.read(context, tokenizer.encode("<|run|>f {}")).reply.calls
    assert call.error == "end each call with a semicolon"


def test_the_tokenizer_s_own_response_template_reads_a_form_that_forge_does_not_know():
    tokenizer = byte_tokenizer(OWN_FORM)
    call = {"open_pattern": r"<\|run\|>(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {}}}
    assert found(read(tokenizer, 'So.<|run|>f {"days": 3};')) == [("f", {"days": 3})]


@pytest.mark.parametrize(
    ("template", "parser", "error"),
    [
        (OWN_FORM, None, r"another form.*<\|run\|>tool_name.*set tool_parser"),
        (OWN_FORM, f"{__file__}:parse_without_tools", "fails on the text 'Hello.' .TypeError"),
        (OWN_FORM, f"{__file__}:pars", "did you mean parse"),
        (CHATML.replace("in messages", "in messages[:2]"), None, "does not write content of message 3"),
    ],
)
def test_a_template_or_parser_with_which_calls_would_be_lost_is_refused(template, parser, error):
    with pytest.raises(InputError, match=error):
        describe_tools(byte_tokenizer(template), EnvironmentConfig(["calculator"]), parser=parser)


def test_a_template_that_lists_no_tools_is_shown_its_own_form_of_call():
    tokenizer = byte_tokenizer(FORMS["mistral"].replace("tools or []", "[]"))
    tools = describe_tools(tokenizer, EnvironmentConfig(["calculator"]))
    text = tokenizer.decode(encode_prompt(tokenizer, Row("Go.", None, {}, ""), None, tools))
    assert 'write [TOOL_CALLS]tool_name[ARGS]{"parameter": "value"} and end your turn' in text
