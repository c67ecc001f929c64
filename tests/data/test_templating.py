"""What reaches the model from a record, in GRPO and SFT. The reference is `apply_chat_template` on what was meant."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from forge.cli import main
from forge.data.chat_format import ChatFormat
from forge.data.prompts import PromptSet, prompt_encoder, read_held_out
from forge.data.rows import Row
from forge.data.tokenizer import Tools, encode_prompt
from forge.data.tool_format import ToolFormat
from forge.errors import InputError
from tests import tiny
from tests.data.chats import chat, rows_of
from tests.data.files import as_table, pairs, saved

ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
PLAIN = "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + ASK
# It writes tools, calls and two variables, and the reasoning of the last turn only.
FULL = (
    "<s>{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% if tone %}<|turn|>tone\n{{ tone }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<|end|>\n{% endfor %}" + ASK
).replace("{% if tools %}", "{% if enable_thinking is false %}<|turn|>quick<|end|>\n{% endif %}{% if tools %}")

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION, ANSWER = chat("Two and two?", "Four")
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
TOOL = {"type": "function", "function": FUNCTION}
USE = {"name": "add", "arguments": {"a": 2, "b": None}}
LOGGED_USE = USE | {"arguments": '{"a":2,"b":null}'}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": USE}]}
RESULT = {"role": "tool", "content": '{"sum": 4}'}
CALLING = [QUESTION, CALL, RESULT, ANSWER]


def byte_tokenizer(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|end|>", "<|user|>", "<|assistant|>", "<|tool|>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", len(alphabet))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def rendered(messages, template=FULL, **options):
    return byte_tokenizer(template).apply_chat_template(messages, tokenize=False, **options)


def prompt_of(messages, template=FULL, **options):
    return rendered(messages, template, add_generation_prompt=True, **options)


@pytest.fixture
def grpo(tmp_path):
    """The text of the first prompt. A byte is a token, so the text stands for its ids."""

    def read(*records, template=FULL, variables=None, **settings):
        config = saved(tmp_path / "d.jsonl", list(records), shuffle=False, **settings)
        tokenizer = byte_tokenizer(template)
        return tokenizer.decode(PromptSet(config, tokenizer, 2000, 0, variables=variables).at(0)[1])

    return read


@pytest.fixture
def sft(tmp_path):
    """The text of each sequence, with « and » around what carries loss."""

    def read(record, *overrides, template=FULL):
        tokenizer, texts = byte_tokenizer(template), []
        path = saved(tmp_path / "d.jsonl", [record]).path
        for example in rows_of(path, "max_sequence_tokens=2000", *overrides, tokenizer=tokenizer)[0]:
            tokens = zip(example.token_ids.tolist(), example.loss_mask, strict=True)
            text = "".join(("«{}»" if loss else "{}").format(tokenizer.decode(token)) for token, loss in tokens)
            texts.append(text.replace("»«", ""))
        return texts

    return read


def learnt(texts):
    return [part.partition("»")[0] for text in texts for part in text.split("«")[1:]]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


MEANT = {
    "a system column": ({"system": "Be brief.", "messages": [QUESTION, ANSWER]}, [SYSTEM, QUESTION, ANSWER], {}),
    "a system prompt beside text": (
        {"System Prompt": "Be brief.", "question": "Two and two?", "answer": "Four"},
        [SYSTEM, QUESTION, ANSWER],
        {},
    ),
    "a system column that repeats": (
        {"system": "Be brief.", "messages": [SYSTEM, QUESTION, ANSWER]},
        [SYSTEM, QUESTION, ANSWER],
        {},
    ),
    "empty columns": (
        {"messages": [QUESTION, ANSWER], "system": "", "tools": "[]", "images": [], "chat_template_kwargs": None},
        [QUESTION, ANSWER],
        {},
    ),
    "Alpaca": ({"instruction": "Sort:", "input": "[]", "output": "Four"}, chat("Sort:\n[]", "Four"), {}),
    "Alpaca with no input": ({"instruction": "Two and two?", "input": "", "output": "Four"}, [QUESTION, ANSWER], {}),
    "Alpaca with history": (
        {"instruction": "c", "input": "d", "output": "e", "system": "Be brief.", "history": [["a", "b"]]},
        [SYSTEM, *chat("a", "b", "c\nd", "e")],
        {},
    ),
    "ShareGPT": (
        {"conversations": sharegpt(("system", "Be brief."), ("human", "Two and two?"), ("gpt", "Four"))},
        [SYSTEM, QUESTION, ANSWER],
        {},
    ),
    "ShareGPT with a second copy of a turn": (
        {"conversations": [*sharegpt(("human", "q")), {"from": "gpt", "value": "Four", "text": "<p>it is just four"}]},
        chat("q", "Four"),
        {},
    ),
    "a history of messages": (
        {"system_instruction": "Be brief.", "history": chat("a", "b"), "prompt": "c", "completion": "d"},
        [SYSTEM, *chat("a", "b", "c", "d")],
        {},
    ),
    "ShareGPT as an object of lists": (
        {"conversations": {"from": ["human", "gpt"], "value": ["Two and two?", "Four"]}},
        [QUESTION, ANSWER],
        {},
    ),
    "ShareGPT with tools": (
        {
            "conversations": sharegpt(
                ("human", "Two and two?"),
                ("function_call", json.dumps(USE)),
                ("observation", '{"sum": 4}'),
                ("gpt", "Four"),
            ),
            "tools": json.dumps([FUNCTION]),
        },
        CALLING,
        {"tools": [TOOL]},
    ),
    "calls with a role of their own": (
        {
            "messages": [
                QUESTION,
                {"role": "assistant", "content": "Hm."},
                *[{"role": "tool_call", "content": json.dumps(USE)}] * 2,
                {"role": "tool_response", "content": {"sum": 4}},
                ANSWER,
            ]
        },
        [QUESTION, CALL | {"content": "Hm.", "tool_calls": CALL["tool_calls"] * 2}, RESULT, ANSWER],
        {},
    ),
    "a log": (
        {
            "messages": [
                QUESTION | {"id": "m1", "country": "Democratic Republic of the Congo", "sent": "2024-01-01 10:00:00"},
                {"role": "assistant", "content": None, "refusal": None, "tool_calls": [{"function": LOGGED_USE}]},
                RESULT,
                ANSWER | {"tool_calls": [], "annotations": [], "finish_reason": "stop"},
            ],
            "tools": [json.dumps(TOOL)],
        },
        CALLING,
        {"tools": [TOOL]},
    ),
    "a log of the older API": (
        {
            "messages": [
                QUESTION,
                {"role": "assistant", "function_call": LOGGED_USE},
                RESULT | {"role": "function"},
                ANSWER,
            ],
            "functions": [FUNCTION],
        },
        CALLING,
        {"tools": [TOOL]},
    ),
    "messages as JSON, in any order": (
        {"messages": json.dumps([{"id": 1} | QUESTION, CALL | {"tool_calls": json.dumps([USE])}, RESULT, ANSWER])},
        CALLING,
        {},
    ),
    "each message as JSON": ({"messages": [json.dumps(message) for message in CALLING]}, CALLING, {}),
    "messages as JSON twice": ({"messages": json.dumps(json.dumps(CALLING))}, CALLING, {}),
    "other JSON with a role": (
        {"prompt": '[{"role": "chair", "name": "Ada"}]', "answer": '[{"from": "EUR", "value": 3}]'},
        chat('[{"role": "chair", "name": "Ada"}]', '[{"from": "EUR", "value": 3}]'),
        {},
    ),
    "variables": (
        {"messages": [QUESTION, ANSWER], "chat_template_kwargs": '{"tone": "dry"}', "enable_thinking": False},
        [QUESTION, ANSWER],
        {"tone": "dry", "enable_thinking": False},
    ),
}


@pytest.mark.parametrize("name", MEANT)
def test_a_record_gives_the_text_of_the_messages_that_it_means(grpo, sft, name):
    record, messages, options = MEANT[name]
    assert grpo(record) == prompt_of(messages[:-1], **options)
    (text,) = sft(record)
    assert text.replace("«", "").replace("»", "") + "\n" == rendered(messages, **options)
    answers = 1 if "completion" in record else sum(message["role"] == "assistant" for message in messages)
    assert len(learnt([text])) == answers
    assert text.endswith(f"«{messages[-1]['content']}<|end|>»")


@pytest.mark.parametrize(
    "text", ['{"role": "user", "content": "Hi"}', "{'from': 'bot', 'value': 3}", "[{'from': 'EUR', 'value': 3}]"]
)
def test_an_answer_that_is_json_is_not_taken_for_the_assistants_message(tmp_path, sft, text):
    record = {"prompt": "q", "completion": text}
    assert learnt(sft(record)) == [text + "<|end|>"]
    assert pairs(saved(tmp_path / "d.jsonl", [record])) == [("q", text)]
    assert pairs(saved(tmp_path / "d.csv", as_table([record]))) == [("q", text)]


def test_one_message_may_be_stored_as_json(sft):
    record = {"prompt": json.dumps(QUESTION), "completion": json.dumps(ANSWER)}
    assert sft(record) == [prompt_of([QUESTION]) + "«Four<|end|>»"]


def test_a_table_gives_the_same_as_json(tmp_path):
    record = {"instruction": "a", "input": "b", "output": "c", "tools": [TOOL], "enable_thinking": False}
    tokenizer, config = byte_tokenizer(FULL), saved(tmp_path / "d.csv", as_table([record]))
    row, ids = PromptSet(config, tokenizer, 2000, 0).at(0)
    assert tokenizer.decode(ids) == prompt_of(chat("a\nb"), tools=[TOOL], enable_thinking=False) and row.target == "c"


def test_a_rows_system_prompt_and_variables_override_the_configs_in_training_evaluation_and_sft(tmp_path, grpo, sft):
    record = {"messages": [QUESTION, ANSWER], "system": "Be brief.", "chat_template_kwargs": {"tone": "dry"}}
    variables = {"tone": "warm", "enable_thinking": False}
    expected = prompt_of([SYSTEM, QUESTION], tone="dry", enable_thinking=False)
    assert grpo(record, variables=variables, system_prompt="Ramble.") == expected
    settings = (f"chat_template_kwargs={json.dumps(variables)}", "dataset.system_prompt=Ramble.")
    assert sft(record, *settings) == [expected + "«Four<|end|>»"]
    config, tokenizer = tiny.config(f"eval.path={tmp_path}/d.jsonl", *settings), byte_tokenizer(FULL)
    ((_, ids),) = read_held_out(config, "", prompt_encoder(config, tokenizer, None), 2000)
    assert tokenizer.decode(ids) == expected


def test_a_row_is_offered_its_own_tools_if_the_run_can_call_them():
    def encode(own):
        run = Tools([TOOL, {"type": "function", "function": {"name": "halve"}}], ToolFormat(ChatFormat(tokenizer)))
        return tokenizer.decode(encode_prompt(tokenizer, Row("q", None, {}, "d:1", own), None, run))

    tokenizer = byte_tokenizer(FULL)
    assert encode([TOOL]) == prompt_of(chat("q"), tools=[TOOL]) and "halve" in encode(None)
    with pytest.raises(InputError, match=r"d:1: the row offers the tool search, which environment\.tools lacks"):
        encode([{"name": "search"}])


def with_answer(**fields):
    return {"messages": [QUESTION, ANSWER | fields, QUESTION, ANSWER]}


SINGLE = {"messages": [QUESTION, ANSWER]}
ONLY = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (SINGLE | {"image": "cat.png"}, FULL, "cat.png' is missing"),
        (SINGLE | {"images": [{"bytes": "..."}]}, FULL, "images has an image that cannot be used"),
        ({"messages": [QUESTION | {"images": ["cat.png"]}, ANSWER]}, FULL, "cat.png' is missing"),
        (with_answer(content=[{"type": "image_url", "text": "a cat"}]), FULL, "an image with the field text"),
        (SINGLE | {"system": "Be brief."}, ONLY, "content of message 1, whose role is system"),
        (SINGLE | {"system": 7}, FULL, "system must be the text of a system prompt"),
        ({"messages": [SYSTEM, QUESTION, ANSWER], "system": "Ramble."}, FULL, "system differs from another"),
        (SINGLE | {"tools": [TOOL]}, PLAIN, "does not write tools"),
        (SINGLE | {"tools": [TOOL]}, PLAIN + "{{ 'I have tools' if tools }}", "does not write tools"),
        (SINGLE | {"tools": [TOOL]}, None, "need a chat template"),
        (SINGLE | {"chat_template_kwargs": {"tonee": "dry"}}, FULL, "has tonee, which the chat template never reads"),
        (SINGLE | {"chat_template_kwargs": {"reasoning_content": "low"}}, FULL, "which the chat template never reads"),
        (SINGLE | {"enable_thinking": False}, PLAIN + "<think>", "has enable_thinking, which the chat template never"),
        (SINGLE | {"enable_thinking": True}, PLAIN, "has enable_thinking, which the chat template never"),
        (SINGLE | {"chat_template_kwargs": {"tokenize": True}}, FULL, "cannot set tokenize"),
        ({"messages": CALLING}, PLAIN, r"tool_calls\[0\] of message 2"),
        ({"messages": CALLING}, FULL.replace("in messages", "in messages if m.role != 'tool'"), "whose role is tool"),
        (with_answer(tool_calls=[USE, USE]), FULL.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), r"\[1\]"),
        (with_answer(tool_calls=[USE]), FULL.replace("m.content", "m.content if not m.tool_calls"), "content of"),
        (with_answer(tool_calls=[USE | {"arguments": '{"a": '}]), FULL, "arguments are no JSON object"),
        (with_answer(scratchpad="First I add the two."), FULL, "does not write scratchpad of message 2"),
        (with_answer(refusal="No."), FULL, "does not write refusal of message 2"),
        (with_answer(thinking="a", reasoning="b"), FULL, "reasoning is not one text"),
        ({"messages": [QUESTION, ANSWER | {"role": "asistant"}]}, FULL, "message 2 has the role 'asistant'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, FULL, "history must be a list of"),
        ({"prompt": "a", "completion": "b", "history": chat("a", "b")}, FULL, "history ends with the prompt itself"),
        ({"messages": '[{"from": "human", "value": "cut sho'}, FULL, "is not valid JSON"),
    ],
)
def test_what_would_not_reach_the_model_is_refused_by_name(grpo, sft, record, template, message):
    for read in (grpo, sft):
        with pytest.raises(InputError, match=rf"d\.jsonl:1: .*{message}"):
            read(record, template=template)


def test_a_model_that_never_reasons_may_be_told_not_to(grpo):
    assert grpo(SINGLE, template=PLAIN, variables={"enable_thinking": False}) == prompt_of([QUESTION], PLAIN)


def test_sft_leaves_out_a_context_beside_the_question_only_when_told_to(sft):
    record = {"question": "Two and two?", "context": "In base ten.", "answer": "Four"}
    with pytest.raises(InputError, match=r"context would not reach the model.*dataset\.prompt_key=question"):
        sft(record)
    expected = [prompt_of([QUESTION]) + "«Four<|end|>»"]
    assert sft(record, "dataset.prompt_key=question") == sft(record | {"context": "Two and two"}) == expected


def test_a_completion_is_learnt_once_and_json_of_another_chat_is_not_taken_apart(tmp_path, sft):
    def target(completion):
        return pairs(saved(tmp_path / "d.jsonl", [{"prompt": "Two and two?", "completion": completion}]))[0][1]

    for stored in ([QUESTION, ANSWER], json.dumps([QUESTION, ANSWER]), json.dumps([ANSWER])):
        assert sft({"prompt": "Two and two?", "completion": stored}) == [prompt_of([QUESTION]) + "«Four<|end|>»"]
        assert target(stored) == "Four"
    other = json.dumps(chat("Hi", "Hello"))
    assert target(other) == other
    with pytest.raises(InputError, match="completion holds messages that start with neither"):
        sft({"prompt": "Write a chat.", "completion": other})
    wrapped = [ANSWER | {"content": other}]
    assert learnt(sft({"prompt": "Write a chat.", "completion": wrapped})) == [other + "<|end|>"]


def test_a_question_may_start_with_json(grpo):
    text = '[{"content": "milk", "done": false}] How many are open?'
    assert grpo({"prompt": text}) == prompt_of(chat(text))


def test_an_empty_conversation_is_skipped_in_sft(tmp_path):
    records = [{"conversations": turns} for turns in ([], sharegpt(("human", "w7"), ("gpt", "w8")), [])]
    assert len(rows_of(saved(tmp_path / "d.jsonl", records).path)) == 1


def test_an_omission_is_found_at_load_in_a_row_that_is_not_tokenised(grpo, monkeypatch):
    monkeypatch.setattr("forge.data.lengths.BUDGET", 0)
    records = [{"prompt": "q"}] * 600
    records[301] = {"prompt": "q", "tools": [TOOL]}
    with pytest.raises(InputError, match=r"d\.jsonl:302: the chat template does not write tools"):
        grpo(*records, template=PLAIN)
    records[301] = {"prompt": "q<|end|>\n<|turn|>assistant\n"}
    with pytest.raises(InputError, match=r"d\.jsonl:302: the prompt has been through a chat template"):
        grpo(*records, template=PLAIN)
    records = [{"prompt": [QUESTION]}] * 600
    records[301] = {"prompt": chat("q<|end|>\n<|turn|>assistant\n")}
    with pytest.raises(InputError, match=r"d\.jsonl:302: the prompt has been through a chat template"):
        grpo(*records, template=PLAIN)
    records = [{"prompt": [SYSTEM | {"content": ""}, QUESTION]}] * 600
    records[301] = {"prompt": [SYSTEM, QUESTION]}
    with pytest.raises(InputError, match=r"d\.jsonl:302: .* does not write content of message 1"):
        grpo(*records, template=ONLY)
    records = [{"prompt": started("<think>So", prefix=True)}] * 600
    records[301] = {"prompt": started("<think>So</think>It", prefix=True)}
    with pytest.raises(InputError, match=r"d\.jsonl:302: the chat template fails on these messages"):
        grpo(*records, template=PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))


def test_a_rows_tools_and_system_prompt_count_towards_its_length(tmp_path):
    records = [{"prompt": "q", "target": n} for n in range(600)]
    records[301] |= {"system": "long " * 40}
    records[303] |= {"tools": [TOOL] * 3}
    assert len(PromptSet(saved(tmp_path / "d.jsonl", records), byte_tokenizer(FULL), 100, 0)) == 598


@pytest.mark.parametrize("read_as", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    "record",
    [
        *({"messages": [QUESTION, ANSWER | {name: "Hm"}]} for name in ("reasoning_content", "thinking", "reasoning")),
        {"messages": [QUESTION, ANSWER | {"content": [{"type": "thinking", "thinking": "Hm"}, {"text": "Four"}]}]},
        {"question": "Two and two?", "reasoning": "Hm", "answer": "Four"},
    ],
)
def test_reasoning_is_learnt_under_any_name_or_refused_where_it_has_no_place(sft, record, read_as):
    assert learnt(sft(record, template=FULL.replace("reasoning_content", read_as))) == ["<think>Hm</think>Four<|end|>"]
    with pytest.raises(InputError, match="does not write reasoning_content of message 2"):
        sft(record, template=PLAIN)


def test_an_earlier_turns_reasoning_is_learnt_once_and_then_dropped_as_the_template_drops_it(grpo, sft):
    record = {"messages": [QUESTION, ANSWER | {"thinking": "Hm"}, QUESTION, ANSWER | {"thinking": "So"}]}
    later = prompt_of([QUESTION, ANSWER, QUESTION])
    assert grpo(record) == later
    assert sft(record) == [
        prompt_of([QUESTION]) + "«<think>Hm</think>Four<|end|>»",
        later + "«<think>So</think>Four<|end|>»",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
        (" | tojson }}{% endfor", " + '' }}{% endfor"),
    ],
)
def test_a_template_gets_content_as_parts_or_arguments_as_text_if_it_takes_no_other(grpo, sft, old, new):
    record, template = {"messages": CALLING}, FULL.replace(old, new)
    assert template != FULL and grpo(record, template=template) == prompt_of(CALLING[:-1])
    assert learnt(sft(record, template=template)) == ['<call>add {"a": 2, "b": null}<|end|>', "Four<|end|>"]


@pytest.mark.parametrize(
    "mark",
    [{name: 0} for name in ("weight", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")]
    + [{name: False} for name in ("loss", "train", "training", "trainable")]
    + [{"masked": True}, {"loss": "false"}],
)
def test_a_turn_that_another_trainer_marks_carries_no_loss(sft, mark):
    assert learnt(sft(with_answer(content="Five", **mark))) == ["Four<|end|>"]
    ((name, value),) = mark.items()
    assert learnt(sft(with_answer(content="Five", **{name: value is not True}))) == ["Five<|end|>", "Four<|end|>"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (with_answer(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "has the train_detail"),
        (with_answer(loss_scale=2.0), "has the loss_scale 2.0"),
        (with_answer(no_loss=True), "has the no_loss"),
        (with_answer(content=[{"type": "text", "text": "Four", "train": False}]), "with the field train"),
        (with_answer(tool_calls=[USE], tool_responses=[{"response": "4"}]), "has tool_responses"),
        ({"messages": [QUESTION | {"train": True}, ANSWER]}, "the role user has train set"),
        (SINGLE | {"loss_mask": [0, 0]}, "the column loss_mask has"),
        (SINGLE | {"kto_tag": False}, "no answer of the role assistant that is to be learnt"),
        ({"prompt": "q", "completion": "a", "label": False}, "label is false"),
        ({"prompt": "q", "response": "a", "label": False}, "label is false"),
        ({"prompt": "q", "completion": "a", "label": 0}, "label is 0"),
        (SINGLE | {"weight": 0}, "the column weight has 0"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(sft, record, message):
    with pytest.raises(InputError, match=message):
        sft(record)


def test_a_class_or_a_quantity_is_no_mark(sft):
    assert learnt(sft(SINGLE | {"label": 0, "weight": 72.5})) == ["Four<|end|>"]
    assert learnt(sft({"question": "q", "answer": "No", "label": False})) == ["No<|end|>"]


def started(text, **fields):
    return [QUESTION, {"role": "assistant", "content": text} | fields]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": started("Step by step."), "answer": "4"},
        {"prompt": started("The sum is "), "reward_model": {"ground_truth": 4}},
        {"prompt": started("So: <think>")},
        {"prompt": started("```python\n"), "tests": "assert f()"},
        {"prompt": started('{"name":')},
        {"prompt": started("Step 1:"), "answer": "1"},
        {"messages": started("The answer is"), "answer": "4"},
        {"messages": started("Is it 4", prefix=True), "answer": "4"},
    ],
)
def test_a_started_turn_is_continued(grpo, record):
    assert grpo(record) == rendered(record.get("prompt") or record["messages"], continue_final_message=True)


def test_started_reasoning_is_continued_without_an_empty_block_before_it(grpo):
    always = FULL.replace("loop.last and m.reasoning_content", "m.role == 'assistant'")
    for turns in (started("<think>First"), started("", thinking="First")):
        assert grpo({"prompt": turns, "answer": "4"}, template=always) == prompt_of([QUESTION]) + "<think>First"


def test_a_finished_answer_never_reaches_the_policy(grpo):
    for record in (
        {"messages": started("Four, of course."), "answer": "4"},
        {"prompt": started("It is $\\boxed{4}$."), "answer": "4"},
        {"prompt": started("So $\\boxed{\\frac{1}{2}}$."), "answer": "0.5"},
        {"prompt": started("Four")},
        {"prompt": started("=")},
        {"messages": started("They are"), "answer": "are"},
        {"messages": started("Here they are:")},
        {"messages": started("It is what it is"), "answer": "It is what it is"},
    ):
        assert grpo(record) == prompt_of([QUESTION])
    with pytest.raises(InputError, match="a turn of the assistant that has the target, '4', in it"):
        grpo({"prompt": started("4 is the sum."), "answer": "4"})


def test_last_turns_that_the_rows_together_leave_in_doubt_are_refused(tmp_path):
    def read(key, *rows):
        return pairs(saved(tmp_path / "d.jsonl", [{key: started(text), "answer": target} for text, target in rows]))

    same_start = [("Think in 3 steps.", "4"), ("Think in 3 steps.", "3")]
    assert [prompt for prompt, _ in read("prompt", *same_start)] == [started("Think in 3 steps.")] * 2
    with pytest.raises(InputError, match=r"d\.jsonl:2: messages ends with .* another target has too"):
        read("messages", *same_start)
    with pytest.raises(InputError, match=r"d\.jsonl:2: prompt ends with .* looks started, unlike those of earlier"):
        read("prompt", ("It is 4.", "4"), ("It is a half.", "1/2"))
    with pytest.raises(InputError, match=r"d\.jsonl:2: prompt ends with .* differs from row to row"):
        read("prompt", ("It is four.", "4"), ("It is a half.", "1/2"))
    with pytest.raises(InputError, match=r"d\.jsonl:2: prompt ends with .* differs from row to row"):
        read("prompt", *((f"```python\ndef {name}():\n    return 1\n```", f"assert {name}()") for name in "fg"))


def test_without_a_target_column_a_start_is_never_taken_for_the_answer(tmp_path):
    def read(key, *texts):
        return pairs(saved(tmp_path / "d.jsonl", [{key: started(text)} for text in texts]))

    assert read("prompt", "{", "{") == [(started("{"), None)] * 2
    for key in ("prompt", "messages"):
        assert read(key, "=", "=", "<") == [([QUESTION], answer) for answer in "==<"]
    for key, *texts, why in (
        ("messages", "```python", "```python", "breaks off, and that an earlier row has too"),
        ("prompt", "Let me think.", "Let me think.", "an earlier row has too"),
        ("prompt", "Four", "It is", "looks started, unlike"),
    ):
        with pytest.raises(InputError, match=rf"d\.jsonl:2: {key} ends with .* {why}"):
            read(key, *texts)


def test_only_the_rest_of_a_started_turn_is_learnt(sft):
    record = {"prompt": started("It is"), "completion": [{"role": "assistant", "content": " four."}]}
    assert sft(record) == [prompt_of([QUESTION]) + "It is« four.<|end|>»"]
    with pytest.raises(InputError, match="would be another"):
        sft({"prompt": started("It is 4!"), "completion": "It is 4!"})


TEMPLATED = prompt_of([SYSTEM, QUESTION])


@pytest.mark.parametrize("prompt", [TEMPLATED, TEMPLATED.removeprefix("<s>"), chat(TEMPLATED)])
def test_text_that_has_been_through_the_template_does_not_go_through_it_again(grpo, sft, prompt):
    assert grpo({"prompt": prompt}) == grpo({"prompt": prompt, "system": "Be brief."}) == TEMPLATED
    for completion in ("Four", "Four<|end|>\n"):
        assert sft({"prompt": prompt, "completion": completion}) == [TEMPLATED + "«Four<|end|>»"]


def test_templated_text_may_start_the_answer_and_a_question_about_templates_is_a_question(grpo):
    assert grpo({"prompt": TEMPLATED + "Well,"}) == TEMPLATED + "Well,"
    for text in (f"What does {TEMPLATED} mean?", "<s>Old</s> new", "<s>$20</s> $15: what does the user pay?"):
        assert grpo({"prompt": text}) == prompt_of(chat(text))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": rendered([QUESTION])}, "lacks this template's generation prompt"),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"}, "lacks this template's generation"),
        ({"prompt": rendered([QUESTION, ANSWER])}, "its last turn is not an open one"),
        ({"prompt": "q<|end|>\n<|turn|>assistant\n"}, "only its end has been"),
        ({"prompt": TEMPLATED, "system": "Ramble."}, "lacks the system prompt"),
        ({"prompt": TEMPLATED, "tools": [TOOL]}, "lacks the tools"),
        ({"prompt": TEMPLATED, "enable_thinking": False}, "lacks what chat_template_kwargs ask for"),
        ({"prompt": chat(TEMPLATED, "a", "b")}, "others follow it"),
    ],
)
def test_templated_text_that_cannot_be_taken_as_it_is_is_refused(grpo, sft, record, message):
    for read in (grpo, sft):
        with pytest.raises(InputError, match=f"been through a chat template already.*{message}"):
            read(record | {"completion": "Four"})


def test_tools_and_results_that_were_stored_as_a_template_writes_them_are_written_once(grpo, sft):
    tagged = '<tool_response>\n{"sum": 4}\n</tool_response>'
    tags = FULL.replace(
        "m.content", "'<tool_response>\\n%s\\n</tool_response>' % m.content if m.role == 'tool' else m.content"
    )
    system = {"role": "system", "content": f"<tools>{[TOOL]}</tools>"}
    turns = [system, *chat("Two and two?", "<tool_call>add</tool_call>"), RESULT | {"content": tagged}, ANSWER]
    record = {"conversations": sharegpt(*(turn.values() for turn in turns)), "tools": json.dumps([TOOL])}
    for template in (tags, FULL, PLAIN):
        assert grpo(record, template=template) == prompt_of(turns[:-1], PLAIN)
        assert sft(record, template=template)[0].replace("«", "").replace("»", "") + "\n" == rendered(turns, PLAIN)
    naming = {"role": "system", "content": 'Call "add" with parameters.'}
    assert grpo({"prompt": [naming, QUESTION], "tools": [TOOL]}) == prompt_of([naming, QUESTION], tools=[TOOL])


def test_a_logged_bos_or_end_of_turn_is_not_doubled(grpo, sft):
    assert learnt(sft({"prompt": "q", "completion": "a<|end|>"})) == ["a<|end|>"]
    assert grpo({"prompt": "<s>q"}, template=None) == grpo({"prompt": "q"}, template=None) == "<s>q"
    assert sft({"prompt": "<s>q", "completion": "a</s>"}, template=None) == ["<s>q«a</s>»"]


def test_where_a_template_writes_no_end_the_model_learns_to_open_the_next_message(sft):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.tool_calls[0].function.arguments.values() | first "
        "if m.tool_calls }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert sft({"messages": CALLING}, template=template) == [
        '<|user|>Two and two?<|assistant|>«2<|tool|>»{"sum": 4}<|assistant|>«Four<|user|>»'
    ]


def test_prepared_data_is_refused_by_a_run_with_other_variables(tmp_path, model_folder):
    (tmp_path / "t.jinja").write_text(template := tiny.TEMPLATE.replace("<s>", "<s> {{ tone }}"))
    raw, out = saved(tmp_path / "d.jsonl", [{"messages": chat("w7", "w8")}]).path, tmp_path / "d.arrow"
    keys = [f"model={model_folder()}", f"chat_template={tmp_path}/t.jinja", "chat_template_kwargs={tone: w40}"]
    assert main(["data", "prepare", raw, str(out), *keys]) == 0
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    assert rows_of(out, keys[2], tokenizer=tokenizer)[0][0].token_ids[1] == 40
    for overrides in ((), ("chat_template_kwargs={tone: w41}",)):
        with pytest.raises(InputError, match=r'prepared with chat_template_kwargs=\{"tone": "w40"'):
            rows_of(out, *overrides, tokenizer=tokenizer)


@pytest.mark.parametrize(("key", "text"), [("answer", "Work\n#### 4"), ("solution", r"So \boxed{4}.")])
def test_a_target_column_that_is_named_is_taken_whole(tmp_path, key, text):
    assert pairs(saved(tmp_path / "d.jsonl", [{"prompt": "q", key: text}], target_key=key)) == [("q", text)]
    assert pairs(saved(tmp_path / "d.jsonl", [{"prompt": "q", key: text}])) == [("q", "4")]


def test_data_show_prints_the_columns_that_go_to_the_template(tmp_path, capsys):
    record = {"prompt": "q", "target": "a", "system": "s", "tools": [TOOL], "chat_template_kwargs": {"tone": "dry"}}
    assert main(["data", "show", saved(tmp_path / "d.jsonl", [record]).path]) == 0
    assert json.loads(capsys.readouterr().out) == record
