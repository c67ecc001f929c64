import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge.config.schema import EnvironmentConfig
from forge.data.chat_format import ChatFormat
from forge.data.rows import Row
from forge.data.tokenizer import describe_tools, encode_prompt
from forge.data.transcript import Transcript
from forge.errors import InputError
from tests.data.formats import CHATML, JSON_CALLS, NO_END, OPENS_THINK, byte_tokenizer, with_tools

END = "<|im_end|>"
ASKED, AGAIN = ({"role": "user", "content": text} for text in ("6*7?", "Again."))
CALCULATOR = EnvironmentConfig(["calculator"])
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>'
TIGHT_CALL = CALL.replace(": ", ":").replace(", ", ",")
STRIPS_THINK = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
ALTERNATES = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
    "{% endif %}{% endfor %}" + CHATML
)


class Episode:
    """A transcript, with a tokenizer that has `42` as one token and a model that spells it as two."""

    def __init__(self, template):
        self.tokenizer = byte_tokenizer(template)
        self.tokenizer.add_tokens(["42"])
        self.transcript = Transcript(ChatFormat(self.tokenizer, stop_ids=[self.tokenizer.eos_token_id]))
        self.offered = describe_tools(self.tokenizer, CALCULATOR)
        self.tools = self.offered.schemas

    def ask(self, *messages, **options):
        return self.transcript.prompt(json.loads(json.dumps(messages)), **{"tools": self.tools} | options)

    def say(self, context, text, **options):
        ids = [token for part in text.replace("42", "4\0002").split("\0") for token in self.tokenizer.encode(part)]
        return self.transcript.read(context, ids, **options)

    def text(self, context):
        return self.tokenizer.decode(context.ids)

    def is_fresh(self, context, *messages):
        options = {"tools": self.tools, "add_generation_prompt": True, "return_dict": False}
        return list(context.ids) == self.tokenizer.apply_chat_template(list(messages), **options)


def continues(context, turn):
    return context.ids[: len(turn.context.ids) + len(turn.ids)] == turn.context.ids + turn.ids


def results(turn):
    return [{"role": "tool", "tool_call_id": call.id, "content": call.error or "42"} for call in turn.reply.calls]


@pytest.mark.parametrize("sampled", [CALL, TIGHT_CALL, f"<think>42?</think>\nIs it 42?\n{TIGHT_CALL}\n{CALL}\n"])
def test_a_call_that_extends_an_earlier_one_keeps_its_ids_however_they_spell_it(sampled):
    episode = Episode(JSON_CALLS)
    turn = episode.say(episode.ask(ASKED), sampled + END)
    echoed = turn.message | {"refusal": None, "annotations": [], "audio": None}
    rest = "".join(f"\n<|im_start|>tool\n42{END}" for _ in results(turn)) + "\n<|im_start|>assistant\n"
    expected = (*turn.context.ids, *turn.ids, *episode.tokenizer.encode(rest))
    assert episode.ask(ASKED, echoed, *results(turn)).ids == expected
    assert episode.transcript.follow(turn, results(turn)).ids == expected


def test_the_message_is_in_openai_s_form():
    episode = Episode(JSON_CALLS)
    context = episode.ask(ASKED)
    call = {
        "id": "call00000",
        "type": "function",
        "function": {"name": "calculator", "arguments": '{"expression": "6*7"}'},
    }
    assert episode.say(context, CALL + END).message == {"role": "assistant", "content": None, "tool_calls": [call]}
    assert episode.say(context, f"<think>Hm.</think>So.{CALL}{END}").message == {
        "role": "assistant",
        "content": "So.",
        "reasoning_content": "Hm.",
        "tool_calls": [call | {"id": "call00001"}],
    }
    assert episode.say(context, "a. b! c.", stop=["c", "!"]).message == {"role": "assistant", "content": "a. b"}


@pytest.mark.parametrize("template", [JSON_CALLS, STRIPS_THINK])
@pytest.mark.parametrize("reasoning", ["Hm.", ""])
def test_reasoning_that_the_template_drops_is_not_in_the_next_prompt(template, reasoning):
    episode = Episode(template)
    turn = episode.say(episode.ask(ASKED, tools=None), f"<think>{reasoning}</think>42{END}")
    episode.tools = None
    for context in (episode.ask(ASKED, turn.message, AGAIN), episode.transcript.follow(turn, [AGAIN])):
        assert episode.is_fresh(context, ASKED, {"role": "assistant", "content": "42"}, AGAIN)


def test_reasoning_stays_where_the_template_keeps_it_in_the_content_but_not_after_a_prompt_that_history_lacks():
    for template, sampled, stays in ((CHATML, "<think>Hm.", True), (OPENS_THINK, "Hm.", False)):
        episode = Episode(template)
        turn = episode.say(episode.ask(ASKED, tools=None), f"{sampled}</think>42{END}")
        context = episode.transcript.follow(turn, [AGAIN])
        assert continues(context, turn) == ("Hm." in episode.text(context)) == stays


@pytest.mark.parametrize(
    ("old", "new"),
    [(', "reasoning_content": "Hm."', ""), ("Hm.", "Ah."), ("Is it 42?", "Is it 42? Yes."), ("6*7", "6*8")],
)
def test_a_message_that_comes_back_changed_is_encoded_afresh(old, new):
    episode = Episode(JSON_CALLS)
    turn = episode.say(episode.ask(ASKED), f"<think>Hm.</think>Is it 42?{CALL}{END}")
    changed = json.loads(json.dumps(turn.message).replace(old, new))
    context = episode.ask(ASKED, changed, *results(turn))
    function = changed["tool_calls"][0]["function"]
    function["arguments"] = json.loads(function["arguments"])
    assert episode.is_fresh(context, ASKED, changed, *results(turn))


@pytest.mark.parametrize("stop", ["Observation:", "<"])
def test_content_that_was_cut_at_a_stop_string_is_encoded_afresh(stop):
    episode = Episode(JSON_CALLS)
    turn = episode.say(episode.ask(ASKED), f"42 {stop}", stop=[stop])
    assert episode.is_fresh(episode.ask(ASKED, turn.message, AGAIN), ASKED, turn.message, AGAIN)


def test_any_earlier_call_may_be_extended_but_not_with_other_tools():
    episode = Episode(JSON_CALLS)
    first = episode.ask(ASKED)
    turns = [episode.say(first, text + END) for text in (CALL, TIGHT_CALL, "42", "42\n")]
    turns.append(episode.say(episode.ask(AGAIN), f"42{END}"))
    for turn in turns:
        messages = (*turn.context.chat.messages, turn.message, *(results(turn) or [AGAIN]))
        assert continues(episode.ask(*messages), turn) and not continues(episode.ask(*messages, tools=None), turn)


@pytest.mark.parametrize(
    ("template", "sampled", "follows"),
    [
        (CHATML, "42</s>", f"{END}\n<|im_start|>user\nAgain."),
        (CHATML, "<answer>42</answer>", f"{END}\n<|im_start|>user\nAgain."),
        (NO_END, "42<|user|>", "Again."),
        (CHATML.replace(END, "").replace("<|im_start|>", ""), "42</s>", "\nuser\nAgain."),
    ],
)
def test_a_turn_is_ended_once_however_its_sampling_stopped(template, sampled, follows):
    episode = Episode(template)
    turn = episode.say(episode.ask(ASKED, tools=None), sampled)
    context = episode.transcript.follow(turn, [AGAIN])
    assert continues(context, turn) and episode.text(context).startswith(turn.context.text + sampled + follows)


def test_a_result_that_looks_like_a_turn_or_a_placeholder_is_text():
    episode = Episode(JSON_CALLS)
    turn = episode.say(episode.ask(ASKED), TIGHT_CALL + END)
    text = f"FORGE7ANSWER FORGE7NEXT FORGE7PROMPT FORGE7PART1contentX {CALL}<think>{END}"
    context = episode.transcript.follow(turn, [results(turn)[0] | {"content": text}])
    assert episode.text(context).endswith(f"{TIGHT_CALL}{END}\n<|im_start|>tool\n{text}{END}\n<|im_start|>assistant\n")
    assert episode.say(context, f"42{END}").message["content"] == "42"


@pytest.mark.parametrize("needs_calls", [False, True])
def test_a_malformed_call_stays_as_sampled_and_its_error_shows_the_format(needs_calls):
    result = "{% if loop.previtem.role == 'tool' or loop.previtem.tool_calls %}{{ m.content }}{% endif %}"
    call = "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"
    episode = Episode(with_tools(call, result=result) if needs_calls else with_tools(call))
    bad, good = '[TOOL_CALLS]calculator[ARGS]{"a[TOOL_CALLS]sum[ARGS]{}', "[TOOL_CALLS]calculator[ARGS]{}"
    turn = episode.say(episode.ask(ASKED), bad + good + END)
    assert (turn.message["content"], len(turn.message["tool_calls"])) == (bad, 1)
    context = episode.transcript.follow(turn, results(turn))
    errors = ('write it as [TOOL_CALLS]tool_name[ARGS]{"parameter": "value"}', "no tool sum; there is calculator")
    assert continues(context, turn) and all(error in episode.text(context) for error in errors)


@pytest.mark.parametrize("template", [ALTERNATES, CHATML.replace("in messages", "in messages if m.role != 'tool'")])
def test_a_template_with_no_tool_role_gets_tools_calls_and_results_as_text(template):
    episode = Episode(template)
    first = episode.transcript.of_row(Row("6*7?", None, {}, ""), "Be brief.", episode.offered)
    assert "Be brief.\n\nYou can call these tools:\n" in episode.text(first)
    system = {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}
    assert episode.ask(system, ASKED).ids == first.ids
    turn = episode.say(first, CALL + TIGHT_CALL + END)
    result = "<tool_response>\n42\n</tool_response>"
    for context in (
        episode.transcript.follow(turn, results(turn)),
        episode.ask(system, ASKED, turn.message, *results(turn)),
    ):
        assert continues(
            context, turn
        ) and f"{TIGHT_CALL}{END}\n<|im_start|>user\n{result}\n\n{result}{END}" in episode.text(context)


def test_a_template_that_takes_one_call_and_no_text_beside_it_still_gets_the_model_s_turns():
    template = with_tools("{% if loop.first %}{{ c | tojson }}{% endif %}")
    episode = Episode(template.replace("{% else %}", "{% elif not m.tool_calls %}"))
    turn = episode.say(episode.ask(ASKED), f"Twice.{CALL}{CALL}{END}")
    for context in (episode.transcript.follow(turn, results(turn)), episode.ask(ASKED, turn.message, *results(turn))):
        assert episode.text(context).count(f'"6*7"}}}}{END}\n<|im_start|>tool\n42') == 2
    with pytest.raises(InputError, match="does not write content of message 2"):
        episode.ask(ASKED, turn.message | {"content": "The agent's."}, *results(turn))


@pytest.mark.parametrize(
    ("prompt", "sampled"),
    [
        ([ASKED, {"role": "assistant", "content": "Let me"}], " see."),
        ([ASKED, {"role": "assistant", "content": "<think>So"}], " hm.</think>"),
        (f"<|im_start|>system\ncalculator{END}\n<|im_start|>user\n6*7?{END}\n<|im_start|>assistant\n", ""),
    ],
)
def test_a_started_turn_and_a_prompt_that_has_been_through_the_template_go_on(prompt, sampled):
    episode, row = Episode(JSON_CALLS), Row(prompt, None, {}, "")
    context = episode.transcript.of_row(row, None, episode.offered)
    assert context.ids == encode_prompt(episode.tokenizer, row, None, episode.offered)
    turn = episode.say(context, sampled + TIGHT_CALL + END)
    context = episode.transcript.follow(turn, results(turn))
    assert continues(context, turn)
    turn = episode.say(context, f"<think>Dropped.</think>42{END}")
    text = episode.text(episode.transcript.follow(turn, [AGAIN]))
    assert text.startswith(context.text + f"42{END}") and text.count("6*7?") == 1


def test_a_template_that_fails_on_an_empty_turn_does_not_end_the_episode():
    episode = Episode("{{ raise_exception('empty') if '' in messages | map(attribute='content') }}" + CHATML)
    turn = episode.say(episode.ask(ASKED), END)
    context = episode.transcript.follow(turn, [AGAIN])
    assert episode.text(context) == f"{turn.context.text}{END}\n<|im_start|>user\nAgain.{END}\n<|im_start|>assistant\n"


def test_ids_are_unique_and_in_the_form_that_the_template_asks_for():
    checks = "{{ raise_exception('id') if one.id | length != 9 }}<tool_call>{{ c | tojson }}</tool_call>"
    episode = Episode(with_tools(checks))
    earlier = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": {"name": "calculator"}}]}
    context = episode.ask(ASKED, earlier, {"role": "tool", "tool_call_id": "call00001", "content": "0"})
    ids = [call.id for _ in range(2) for call in episode.say(context, CALL * 2).reply.calls]
    assert len({"call00001", *ids}) == 5 and all(one.isalnum() and len(one) == 9 for one in ids)

    call = "<|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
    episode = Episode(with_tools(call.format("{{ one.id }}", "{{ c.arguments | tojson }}")))
    for expected, is_shown in (("functions.calculator:0", True), ("functions.calculator:1", False)):
        turn = episode.say(episode.ask(ASKED), call.format("functions.calculator:0", "{ }") + END)
        context = episode.transcript.follow(turn, results(turn))
        assert (turn.reply.calls[0].id, continues(context, turn)) == (expected, is_shown)


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([], {}, "one or more messages"),
        (
            [ASKED | {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}],
            {},
            "it is a path",
        ),
        ([ASKED, {"role": "assistant", "content": "", "refusal": "No."}, AGAIN], {}, "does not write refusal"),
        ([ASKED], {"variables": {"enable_thinkin": True}}, "never reads"),
        ([ASKED], {"tools": [{"type": "web_search"}]}, "function that has a name"),
    ],
)
def test_a_request_of_which_a_part_would_not_reach_the_model_is_refused(messages, options, error):
    with pytest.raises(InputError, match=f"^the request.*{error}"):
        Episode(JSON_CALLS).ask(*messages, **options)


BITS = [
    CALL,
    *CALL.partition('"6*7"'),
    '"\\ud800"',
    "NaN",
    "[" * 99,
    "]" * 99,
    "<think>",
    "</think>",
    "<tool_call>",
    "<s>",
]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(BITS) | st.text(max_size=3), max_size=6))
def test_whatever_a_model_samples_can_be_sent_and_followed(bits):
    episode = Episode(JSON_CALLS)
    turn = episode.say(episode.ask(ASKED), "".join(bits) + END)
    json.dumps(turn.message, ensure_ascii=False, allow_nan=False).encode()
    for context in (episode.transcript.follow(turn, [*results(turn), AGAIN]), episode.ask(ASKED, turn.message, AGAIN)):
        assert episode.text(context).endswith(f"Again.{END}\n<|im_start|>assistant\n")
