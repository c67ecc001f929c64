import json

import numpy as np
import pytest

from forge.config.schema import DatasetConfig
from forge.data.preferences import check_pairs, read_pairs
from forge.errors import InputError
from forge.observability import metrics
from tests import tiny
from tests.data.chats import chat, marked
from tests.data.files import as_table, saved
from tests.data.formats import CHATML, OPENS_THINK, byte_tokenizer
from tests.training.pairs import recorded

TRL = recorded()["layouts"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% if mood %}{{ mood }} {% endif %}"
    + tiny.TEMPLATE
)
SYSTEM = [{"role": "system", "content": "w20"}]
TEXTS = {"chosen": "w8 w9", "rejected": "w10"}
TURNS = {name: chat("w7", text)[1:] for name, text in TEXTS.items()}
WHOLE = {name: chat("w7", text) for name, text in TEXTS.items()}
SHAREGPT = {name: {"from": "gpt", "value": text} for name, text in TEXTS.items()}
ASKED = "<s> user w7 <end>"
BRIEFED = "<s> system w20 <end> user w7 <end>"


def read(tmp_path, records, template=TEMPLATE, name="d.jsonl", max_tokens=64, variables=None, limit=None, **settings):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return list(read_pairs(saved(tmp_path / name, records, **settings), tokenizer, max_tokens, variables or {}, limit))


def answered(prompt):
    return [f"{prompt} assistant w8* w9* <end>*", f"{prompt} assistant w10* <end>*"]


@pytest.mark.parametrize("layout", TRL)
def test_the_ids_and_the_mask_are_those_that_trl_trains_on(tmp_path, layout):
    for pair, ids in zip(read(tmp_path, TRL[layout]["rows"]), TRL[layout]["ids"], strict=True):
        for example, answer in zip(pair, (ids["chosen"], ids["rejected"]), strict=True):
            assert (example.token_ids.dtype, example.loss_mask.dtype) == (np.int32, bool)
            assert example.token_ids.tolist() == ids["prompt"] + answer
            assert example.loss_mask.tolist() == [False] * len(ids["prompt"]) + [True] * len(answer)


LAYOUTS = {
    "UltraFeedback": ({"prompt": "w7", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.0}, ASKED),
    "a prompt that the answers repeat": ({"prompt": chat("w7"), **WHOLE}, ASKED),
    "a prompt that is the last of several turns": (
        {"prompt": "w7"} | {name: chat("w21", "w22") + turns for name, turns in WHOLE.items()},
        "<s> user w21 <end> assistant w22 <end> user w7 <end>",
    ),
    "a text prompt, and turns": ({"Prompt": "w7", "Chosen": TURNS["chosen"], "Rejected": TURNS["rejected"]}, ASKED),
    "messages, and text answers": ({"prompt": SYSTEM + chat("w7"), **TEXTS}, BRIEFED),
    "Orca": ({"system": "w20", "question": "w7", **TEXTS}, BRIEFED),
    "distilabel's Orca": ({"system": "", "input": "w7", **TEXTS}, ASKED),
    "an empty system column": ({"system": "", "prompt": "w7", **TEXTS}, ASKED),
    "a system column beside whole conversations": ({"system": "w20", **WHOLE}, BRIEFED),
    "Alpaca": (
        {"instruction": "w7", "input": "w23", "history": [["w21", "w22"]], **TEXTS},
        "<s> user w21 <end> assistant w22 <end> user w7 w23 <end>",
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "w7"}], "tools": '[{"name": "w24"}]', **SHAREGPT},
        f"w24 {ASKED}",
    ),
    "template variables": ({**WHOLE, "chat_template_kwargs": {"mood": "w25"}}, f"w25 {ASKED}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_the_usual_layouts_need_no_config(tmp_path, layout, suffix):
    record, prompt = LAYOUTS[layout]
    content = as_table([record]) if suffix == "csv" else [record]
    assert marked(read(tmp_path, content, name=f"d.{suffix}")) == answered(prompt)


@pytest.mark.parametrize(
    ("record", "settings", "prompt"),
    [
        ({"prompt": "w7", **TEXTS}, {"system_prompt": "w20"}, BRIEFED),
        ({"system": "w20", **WHOLE}, {"system_prompt": "w21"}, BRIEFED),
        ({"prompt": "w7", **TEXTS}, {"variables": {"mood": "w25"}}, f"w25 {ASKED}"),
        ({**WHOLE, "chat_template_kwargs": {"mood": "w25"}}, {"variables": {"mood": "w26"}}, f"w25 {ASKED}"),
        ({"prompt": "w21", "query": "w7", "context": "w22", **TEXTS}, {"prompt_key": "query"}, ASKED),
        ({"prompt": "w21", **WHOLE}, {"prompt_key": "chosen"}, ASKED),
    ],
)
def test_the_config_reaches_the_prompt(tmp_path, record, settings, prompt):
    assert marked(read(tmp_path, [record], **settings)) == answered(prompt)


def test_a_table_with_an_implicit_prompt_may_have_a_title(tmp_path):
    pairs = read(tmp_path, "My pairs\n\nchosen;rejected\nw7 w8;w7 w9\n", name="d.csv")
    assert marked(pairs) == ["<s> w7 w8* </s>*", "<s> w7 w9* </s>*"]


def test_a_sequence_starts_and_ends_once(tmp_path):
    text = {"prompt": "<s> w7", "chosen": " w8 </s>", "rejected": " w9"}
    logged = {"prompt": chat("w7"), "chosen": "w8 w9 <end>", "rejected": "w10 </s>"}
    assert marked(read(tmp_path, [text, logged])) == ["<s> w7 w8* </s>*", "<s> w7 w9* </s>*", *answered(ASKED)]


def test_a_tokenizer_with_no_template_takes_any_text(tmp_path):
    pairs = read(tmp_path, [{"question": "w7 ", "chosen": "w8", "rejected": 12}], template=None)
    assert marked(pairs) == ["<s> w7 w8* </s>*", "<s> w7 <unk>* </s>*"]


def spelt(tmp_path, record, template):
    """The text of each sequence before its loss starts, and after."""
    tokenizer = byte_tokenizer(template)
    (pair,) = read_pairs(saved(tmp_path / "d.jsonl", [record]), tokenizer, 99, {})
    return [[tokenizer.decode(one.token_ids[mask]) for mask in (~one.loss_mask, one.loss_mask)] for one in pair]


def test_text_stays_text_and_the_user_is_told(tmp_path):
    metrics.drain()
    prompt = "\n\nHuman: Hi\n\nAssistant:"
    record = {"chosen": f"{prompt} Hello", "rejected": f"{prompt} Go"}
    assert spelt(tmp_path, record, CHATML) == [[prompt, " Hello</s>"], [prompt, " Go</s>"]]
    (told,) = metrics.drain().notices
    assert "1 of 1 rows are text, and are learnt without the chat template" in told


def test_an_answer_that_the_other_goes_on_from_keeps_its_last_character_as_in_trl(tmp_path):
    assert spelt(tmp_path, {"chosen": "x = 1", "rejected": "x = 12"}, None) == [["x = ", "1</s>"], ["x = ", "12</s>"]]


def test_an_answer_runs_from_where_it_leaves_the_prompt_to_the_end_of_the_text(tmp_path):
    metrics.drain()
    prompt = "<|im_start|>user\nw7<|im_end|>\n<|im_start|>assistant\n"
    expected = [[prompt, "w8 w9<|im_end|>\n"], [prompt, "w10<|im_end|>\n"]]
    assert spelt(tmp_path, WHOLE, CHATML) == expected and not metrics.drain().notices
    assert spelt(tmp_path, WHOLE, OPENS_THINK) == expected
    (told,) = metrics.drain().notices
    assert "does not write straight after the generation prompt" in told


def test_unusable_rows_are_counted_in_one_notice_and_the_limit_counts_the_rest(tmp_path):
    metrics.drain()
    records = [
        WHOLE | {"rejected": chat("w7", "w8 w9 w10")},
        WHOLE | {"rejected": chat("w7", "w8  w9")},
        WHOLE | {"rejected": chat("w7", " ")},
        WHOLE | {"chosen": None},
        WHOLE | {"rejected": chat("w11", "w10")},
        *[WHOLE] * 3,
    ]
    assert marked(read(tmp_path, records, max_tokens=8, limit=2)) == answered(ASKED) * 2
    (told,) = metrics.drain().notices
    assert told.replace(f"{tmp_path}/", "") == (
        "skipped in d.jsonl: 1 of 7 rows are longer than max_sequence_tokens=8; the first is d.jsonl:1, and "
        "1 of 7 rows have identical answers; the first is d.jsonl:2, and "
        "2 of 7 rows have an empty answer; the first is d.jsonl:3, and "
        "1 of 7 rows hold two conversations that differ before the assistant's turn; the first is d.jsonl:5"
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "w7", "chosen": "w8", "worse": "w9"}, "needs the column rejected; the row has prompt, chosen, w"),
        ({"query": "w7", "chosen": "Yes", "rejected": "No"}, "no shared prompt; set dataset.prompt_key"),
        ({"query": "w7", **TURNS}, "no shared prompt; set dataset.prompt_key"),
        ({"prompt": " ", **TEXTS}, "prompt is empty"),
        ({"prompt": SYSTEM + chat("w7"), **WHOLE}, "prompt would not reach the model"),
        ({"prompt": "w7", "context": "w21", **TEXTS}, "context would not reach the model"),
        ({"messages": WHOLE["chosen"], **TEXTS}, "messages ends with the assistant's turn"),
        (WHOLE | {"rejected": "w10"}, "one of chosen and rejected is text"),
        (WHOLE | {"images": ["a.png"]}, "a.png' is missing"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused_without_a_tokenizer(tmp_path, record, message):
    source = saved(tmp_path / "d.jsonl", [WHOLE, record])
    check_pairs(source, 1)
    with pytest.raises(InputError, match=rf"d\.jsonl:2: .*{message}"):
        check_pairs(source, None)


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([], {}, "holds no rows"),
        ([WHOLE], {"max_tokens": 7}, "has no pair to learn from: 1 of 1 rows are longer"),
        ([WHOLE], {"target_key": "chosen"}, "target_key does not apply"),
        ([WHOLE], {"template": None}, "need a chat template"),
        ([WHOLE], {"variables": {"mode": "w25"}}, "mode, which the chat template never reads"),
        ([{"chosen": "w7 w8", "rejected": "w7 w9"}], {"system_prompt": "w20"}, "no place for a system prompt"),
        ([{"prompt": chat(f"{ASKED} assistant"), **TURNS}], {}, "has been through a chat template already"),
        (
            [{"prompt": "w7", **TURNS, "rejected": json.dumps(TURNS["rejected"][0] | {"thinking": "w21"})}],
            {},
            "does not write reasoning_content",
        ),
    ],
)
def test_data_that_does_not_suit_the_run_is_refused(tmp_path, records, settings, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, records, **settings)


def test_the_bundled_pairs_prefer_the_last_word():
    tokenizer = byte_tokenizer(CHATML)
    pairs = list(read_pairs(DatasetConfig("task:last_word_pairs", "test"), tokenizer, 200, {}))
    assert len(pairs) == 256
    for chosen, _ in pairs:
        word = tokenizer.decode(chosen.token_ids[chosen.loss_mask])
        assert f", {word}" in tokenizer.decode(chosen.token_ids)
