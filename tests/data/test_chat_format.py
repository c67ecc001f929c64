from importlib.util import find_spec
from pathlib import Path

import pytest

from forge.data.chat_format import ChatFormat
from tests import tiny
from tests.data.formats import CHANNELS, CHATML, NO_END, OPENS_THINK, byte_tokenizer

ASKED, AGAIN = ({"role": "user", "content": text} for text in ("9+9?", "Again."))
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


def chat_format(tokenizer, **options):
    return ChatFormat(tokenizer, stop_ids=[tokenizer.eos_token_id], **options)


def read(tokenizer, sampled, messages=(ASKED,), **options):
    chat, started = chat_format(tokenizer), messages[-1]["role"] == "assistant"
    prompt = tokenizer.apply_chat_template(
        list(messages), add_generation_prompt=not started, continue_final_message=started, return_dict=False, **options
    )
    reply = chat.read(tokenizer.encode(sampled), chat.open_reasoning(prompt))
    return reply.text, reply.reasoning, reply.answer


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (CHATML, {"<|im_end|>"}),
        (CHATML + "{% if not add_generation_prompt %}<|over|>{% endif %}", {"<|im_end|>"}),
        (CHANNELS, {"<|return|>"}),
        (NO_END, {"<|user|>"}),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", set()),
        (None, set()),
    ],
)
def test_sampling_stops_where_the_template_ends_a_turn_and_at_the_model_s_own_eos(template, stops):
    tokenizer = byte_tokenizer(template)
    chat = chat_format(tokenizer)
    assert set(tokenizer.convert_ids_to_tokens(list(chat.stop_ids))) == {"</s>", *stops} and not chat.stop_strings


def test_an_end_of_turn_that_is_no_token_is_a_stop_string_and_no_part_of_the_reply():
    tokenizer = byte_tokenizer(CHATML, special=())
    assert chat_format(tokenizer).stop_strings == ("<|im_end|>",)
    assert read(tokenizer, "18<|im_end|>") == ("18", "", "18")


@pytest.mark.parametrize(
    ("template", "special", "sampled", "expected"),
    [
        (CHATML, (), " 18\n<|im_end|>", (" 18\n", "", " 18\n")),
        (CHATML, (), "<answer>18</answer>", ("<answer>18</answer>", "", "<answer>18</answer>")),
        (CHATML, ("<|tool|>",), "1<|tool|>8</s>", ("18", "", "18")),
        (CHATML, (), "<think>\n17?\n</think>\n\n18</s>", ("<think>\n17?\n</think>\n\n18", "17?", "18")),
        (CHATML, ("<think>", "</think>"), "<think>17?</think>18</s>", ("<think>17?</think>18", "17?", "18")),
        (CHATML, (), "<think>It is 18", ("<think>It is 18", "It is 18", "")),
        (OPENS_THINK, (), "17?</think>18</s>", ("17?</think>18", "17?", "18")),
        (OPENS_THINK, (), "It is 18</s>", ("It is 18", "It is 18", "")),
        (CHANNELS, (), f"{ANALYSIS}17?{FINAL}18<|return|>", ("<think>17?</think>18", "17?", "18")),
        (CHANNELS, (), "<|channel|>final<|message|>18<|return|>", ("18", "", "18")),
        (CHANNELS, (), f"{ANALYSIS}It is 18", ("<think>It is 18", "It is 18", "")),
        (CHANNELS, (), f"{ANALYSIS}18<|end|><|start|>assistant<|channel|>fin", ("<think>18</think>", "18", "")),
        (CHATML, ("[THINK]", "[/THINK]"), "[THINK]17?[/THINK]18</s>", ("<think>17?</think>18", "17?", "18")),
        (CHATML, (), "[THINK]17?[/THINK]18", ("[THINK]17?[/THINK]18", "", "[THINK]17?[/THINK]18")),
        (
            CHATML,
            ("<|channel>", "<channel|>"),
            "<|channel>thought\n17?<channel|>18</s>",
            ("<think>\n17?</think>18", "17?", "18"),
        ),
        (
            CHATML.replace("{{ m.c", "{% if m.reasoning %}<muse>{{ m.reasoning }}</muse>{% endif %}{{ m.c"),
            (),
            "<muse>17?</muse>18</s>",
            ("<muse>17?</muse>18", "17?", "18"),
        ),
    ],
)
def test_a_turn_is_read_as_its_text_its_reasoning_and_its_answer(template, special, sampled, expected):
    assert read(byte_tokenizer(template, extra=special), sampled) == expected


def test_only_the_assistant_s_own_turn_opens_reasoning():
    def answer(template, *messages, **options):
        return read(byte_tokenizer(template), "18</s>", messages, **options)[2]

    assert answer(CHATML, {"role": "user", "content": "Start with <think>"}) == "18"
    assert answer(OPENS_THINK, ASKED, enable_thinking=False) == "18"
    assert answer(CHATML, ASKED, {"role": "assistant", "content": "<think>\nPerhaps"}) == ""
    assert answer(CHATML, ASKED, {"role": "assistant", "content": "<think>Easy.</think>It is"}) == "18"
    plain = byte_tokenizer(None)
    opened = [chat_format(plain).open_reasoning(plain.encode(text)) for text in ("A: <think>\n", "Use <think>\nQ: 1?")]
    assert [bool(one) for one in opened] == [True, False]


def test_special_tokens_that_are_asked_for_stay_in_the_text():
    tokenizer = byte_tokenizer(CHATML, extra=["<plan>", "</plan>"])
    sampled = tokenizer.encode("<plan>Add.</plan>18")
    assert chat_format(tokenizer, visible=["<plan></plan>"]).read(sampled).text == "<plan>Add.</plan>18"


def test_what_comes_between_turns_is_what_the_template_writes_for_the_whole_conversation():
    tokenizer, asked = tiny.tokenizer(), [{"role": "user", "content": "w7"}]
    said = [{"role": "tool", "content": "w8"}, {"role": "user", "content": "w9 w10"}]

    def ids(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    pieces = [*ids(asked), 11, tiny.END, *chat_format(tokenizer).between_turns([11, tiny.END], said)]
    assert pieces == ids([*asked, {"role": "assistant", "content": "w11"}, *said])


@pytest.mark.parametrize(
    ("template", "special", "sampled", "follows"),
    [
        (CHATML, None, "18<|im_end|>", "\n<|im_start|>user\nAgain."),
        (CHATML, (), "18<|im_end|>", "\n<|im_start|>user\nAgain."),
        (CHATML, (), "18<|im_end|>\n", "<|im_start|>user\nAgain."),
        (CHATML, None, "18</s>", "<|im_end|>\n<|im_start|>user\nAgain."),
        (CHATML, None, "<answer>18</answer>", "<|im_end|>\n<|im_start|>user\nAgain."),
        (CHATML, None, "18 <", "<|im_end|>\n<|im_start|>user\nAgain."),
        (CHANNELS, None, "18<|return|>", "<|start|>user<|message|>Again."),
        (NO_END, None, "18<|user|>", "Again."),
        (NO_END, None, "18</s>", "<|user|>Again."),
    ],
)
def test_a_turn_is_ended_once_however_its_sampling_stopped(template, special, sampled, follows):
    tokenizer = byte_tokenizer(template, special)
    between = chat_format(tokenizer).between_turns(tokenizer.encode(sampled), [AGAIN])
    assert tokenizer.decode(list(between)).startswith(follows)


def published_templates():
    spec = find_spec("trl")
    paths = Path(spec.origin).with_name("chat_templates").glob("*.jinja") if spec else ()
    return [pytest.param(path, id=path.stem) for path in sorted(paths) if "training" not in path.stem]


@pytest.mark.parametrize("path", published_templates())
def test_a_published_template_s_own_turn_is_read_back_and_carried_on(path):
    tokenizer = byte_tokenizer(path.read_text())
    chat = ChatFormat(tokenizer, {"enable_thinking": True}, stop_ids=[tokenizer.eos_token_id])
    as_parts = path.stem.startswith(("idefics", "llava", "smolvlm"))

    def written(*messages, **options):
        parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        given = parts if as_parts else list(messages)
        return tokenizer.apply_chat_template(given, tokenize=False, enable_thinking=True, **options)

    answer, prompt = {"role": "assistant", "content": "Eighteen"}, written(ASKED, add_generation_prompt=True)
    whole = written(ASKED, answer | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Seventeen?"))
    if not whole.startswith(prompt):  # It opens reasoning, and never writes any.
        whole = f"{prompt}Seventeen?</think>Eighteen{whole.partition('Eighteen')[2]}"
    # A template with no end of its own goes on with the next message.
    sampled = tokenizer.encode(whole.removeprefix(prompt) + "<|user|>" * whole.endswith("Eighteen"))
    ends = (
        count
        for count in range(1, len(sampled) + 1)
        if sampled[count - 1] in chat.stop_ids or tokenizer.decode(sampled[:count]).endswith(chat.stop_strings)
    )
    sampled = sampled[: next(ends)]
    reply = chat.read(sampled, chat.open_reasoning(tokenizer.encode(prompt)))
    assert (reply.reasoning, reply.answer.strip()) == ("Seventeen?" * ("Seventeen?" in whole), "Eighteen")

    actual = tokenizer.decode([*sampled, *chat.between_turns(sampled, [AGAIN])]).partition("Eighteen")[2]
    expected = written(ASKED, answer, AGAIN, add_generation_prompt=True).partition("Eighteen")[2]
    # These end only the last turn with the token that the model samples.
    for family, last, earlier in (("gptoss", "<|return|>", "<|end|>"), ("olmo3", "</s>", "<|im_end|>")):
        expected = expected.replace(earlier, last, 1) if path.stem.startswith(family) else expected
    assert actual == expected
