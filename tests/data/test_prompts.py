"""What keeps a large data set quick to start: the bound, the order, the copy on disk, and streams."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from forge.config.loading import build, parse_override
from forge.config.schema import Config
from forge.data import lengths, prompts, rows
from forge.data.columns import PARTS_OF_A_PROMPT
from forge.data.conversations import read_conversations
from forge.data.prompts import PromptSet, permuted, read_held_out
from forge.data.rows import Row, read_rows
from forge.data.tokenizer import encode_prompt
from forge.errors import InputError
from forge.observability import metrics
from forge.rl.datasets import Prompts
from tests import tiny
from tests.data.files import saved


def numbered(path, count, words=lambda number: 1, **settings):
    """A prompt of n words has n + 4 tokens."""
    return saved(path / "d.jsonl", [{"prompt": "w7 " * words(n), "target": n} for n in range(count)], **settings)


def targets(prompt_set, positions):
    return [prompt_set.at(position)[0].target for position in positions]


@pytest.fixture
def encoded(monkeypatch):
    """The rows that are tokenised."""
    seen = []
    monkeypatch.setattr(prompts, "encode_prompt", lambda *given: seen.append(given[1].target) or encode_prompt(*given))
    return seen


def byte_tokenizer():
    """The worst case for the bound: a token for every byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.TEMPLATE)


BYTES = byte_tokenizer()
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": st.text()})


@given(st.text(min_size=1) | st.lists(MESSAGES, min_size=1, max_size=3))
def test_the_bound_is_never_below_a_prompts_tokens(prompt):
    row = Row(prompt, None, {}, "d:1")
    bound = lengths.Lengths(lambda row: encode_prompt(BYTES, row, "Be brief."), 10)._bound(row)
    assert 0 <= bound - len(encode_prompt(BYTES, row, "Be brief.")) <= 15


def test_a_large_set_is_neither_tokenised_nor_held_and_yet_long_prompts_are_found(tmp_path, encoded):
    config = numbered(tmp_path, 10_000, lambda number: {4321: 600, 4322: 400, 9001: 200_000}.get(number, 150))
    tokenizer = tiny.tokenizer()
    PromptSet(
        saved(tmp_path / "one.jsonl", [{"prompt": "w7"}]), tokenizer, 500, 0
    )  # Its imports are not to be counted.
    tracemalloc.start()
    prompt_set = PromptSet(config, tokenizer, 500, 0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(prompt_set) == 9998 and len(encoded) < 300 and 9001 not in encoded
    assert held < (tmp_path / "d.jsonl").stat().st_size / 3
    (text,) = metrics.drain().notices
    assert "skipped 2 of 10000" in text and text.endswith("d.jsonl:4322, with 604 tokens")


def test_where_the_bound_clears_nothing_the_longest_are_measured_and_no_long_prompt_is_served(
    tmp_path, encoded, monkeypatch
):
    monkeypatch.setattr(lengths, "BUDGET", 5000)
    config = numbered(tmp_path, 1000, lambda number: 90 if number == 502 else 30 if number % 10 == 3 else 20)
    prompt_set = PromptSet(config, tiny.tokenizer(), 30, 0)
    assert 502 in encoded and len(encoded) < 300
    assert "measured when the run reaches them" in metrics.drain().notices[0]
    served = targets(prompt_set, range(len(prompt_set)))
    assert set(served) == {number for number in range(1000) if number % 10 != 3} - {502}
    records = metrics.drain()
    assert "dataset/sample/count_skipped" in records.metrics and "d.jsonl:" in records.notices[0]
    assert targets(PromptSet(config, tiny.tokenizer(), 30, 0), reversed(range(len(served)))) == served[::-1]


def test_all_are_measured_where_most_are_too_long_or_the_template_breaks_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(lengths, "BUDGET", 0)
    tokenizer = tiny.tokenizer()
    assert len(PromptSet(numbered(tmp_path, 600, lambda number: 30 if number % 100 else 1), tokenizer, 20, 0)) == 6
    tokenizer.chat_template = "{{ messages[0].content * 10 }}"
    assert len(PromptSet(numbered(tmp_path, 600, lambda number: 1 if number % 7 else 3), tokenizer, 25, 0)) == 514


def test_what_the_template_or_the_model_cannot_take_is_found_at_load_in_any_row(tmp_path):
    records = [{"prompt": "w7"}] * 600
    records[301] = {"prompt": [{"role": "system", "content": "w63"}]}
    config, tokenizer = saved(tmp_path / "d.jsonl", records), tiny.tokenizer()
    with pytest.raises(InputError, match=r"d\.jsonl:302: the tokenizer gives the id 63"):
        PromptSet(config, tokenizer, 99, 0, vocabulary=60)
    tokenizer.chat_template = "{{ raise_exception('no system') if messages[0].role == 'system' else messages }}"
    with pytest.raises(InputError, match=r"d\.jsonl:302: the chat template fails"):
        PromptSet(config, tokenizer, 99, 0)


def test_held_out_prompts_are_all_read_unless_limited_and_none_is_dropped(tmp_path):
    def held_out(path, *overrides, positions=99):
        config = tiny.config(f"eval.path={path}", "max_req_tokens=5", "dataset.streaming=true", *overrides)
        return [row.prompt for row, _ in read_held_out(config, "", lambda row: (7,) * len(row.prompt), positions)]

    broken = saved(tmp_path / "e.jsonl", '{"prompt": "w7 w7 w7"}\n{"prompt": "w8"}\n{"prompt": "w9"}\n{oops').path
    assert held_out(broken, "eval.max_prompts=2") == ["w7 w7 w7", "w8"]
    assert len(held_out(numbered(tmp_path, 10_100).path)) == 10_100
    with pytest.raises(InputError, match=r"e\.jsonl:1: the held-out prompt has 8 tokens, and the model only 8"):
        held_out(broken, positions=8)


def test_an_edit_of_the_file_does_not_reach_a_live_run(tmp_path):
    prompt_set = PromptSet(numbered(tmp_path, 5, shuffle=False), tiny.tokenizer(), 9, 0)
    (tmp_path / "d.jsonl").write_text("")
    assert targets(prompt_set, range(7)) == [0, 1, 2, 3, 4, 0, 1]


def test_a_large_order_is_a_permutation_that_mixes_and_depends_on_the_seed():
    size = 70_001
    order = [permuted(place, size, "0/0") for place in range(size)]
    assert sorted(order) == list(range(size))
    tenths = [sum(row * 10 // size == tenth for row in order[:5000]) for tenth in range(10)]
    assert min(tenths) > 400 and max(tenths) < 600
    assert sum(permuted(place, size, "0/1") == order[place] for place in range(1000)) < 3


@pytest.fixture
def small_windows(monkeypatch):
    for module in (prompts, rows):
        monkeypatch.setattr(module, "HEAD_ROWS", 10)


@pytest.mark.parametrize("count", [7, 10, 30, 35])
def test_a_stream_is_read_as_needed_and_gives_the_same_prompts_after_a_restart(tmp_path, small_windows, count):
    config = numbered(tmp_path, count, streaming=True)
    first, restarted = (PromptSet(config, tiny.tokenizer(), 9, 0) for _ in range(2))
    assert len(first) == first.span == min(count, 10)
    order = targets(first, range(2 * count))
    assert sorted(order[:count]) == sorted(order[count:]) == list(range(count)) != order[:count] != order[count:]
    assert targets(restarted, reversed(range(2 * count))) == order[::-1] and first.span == min(count, 10)


def test_late_in_a_stream_a_bad_row_is_skipped_and_a_bad_file_is_never_taken_for_its_end(tmp_path, small_windows):
    lines = [f'{{"prompt": "w7", "target": {number}}}\n' for number in range(25)]
    lines[12], lines[15] = '{"prompt": 5, "target": 12}\n', '{"prompt": "w7 w7 w7", "target": 15}\n'
    config = saved(tmp_path / "d.jsonl", "".join(lines) + "{oops", streaming=True)
    prompt_set = PromptSet(config, tiny.tokenizer(), 5, 0)
    assert set(targets(prompt_set, range(20))) == set(range(21)) - {12, 15}
    broken, too_long = metrics.drain().notices
    assert "d.jsonl:13: prompt must be text" in broken and "d.jsonl:16: the prompt is longer" in too_long
    for _ in range(2):
        with pytest.raises(InputError, match=r"d\.jsonl:26: not JSON"):
            prompt_set.at(20)


def test_preflight_refuses_a_context_that_reaches_neither_the_model_nor_a_reward(tmp_path):
    (tmp_path / "mine.py").write_text("def named(context): ...\ndef trl(completions, **columns): ...\n")

    def check(context, *overrides):
        path = saved(
            tmp_path / "d.jsonl", [{"question": "Where is Oslo?", "context": context, "answer": "Norway"}]
        ).path
        Prompts.check(tiny.config(f"dataset.path={path}", "rewards=[exact_match]", *overrides))

    with pytest.raises(InputError, match=r"d\.jsonl:1: context would not reach the model.*prompt_key=question"):
        check("It is in Norway.")
    check("Oslo")
    check("It is in Norway.", "dataset.prompt_key=question")
    check("It is in Norway.", f"rewards=['{tmp_path}/mine.py:named']")
    with pytest.raises(InputError, match="context would not reach the model"):
        check("It is in Norway.", f"rewards=['{tmp_path}/mine.py:trl']")


def turn(role, content, **fields):
    return {"role": role, "content": content} | fields


EARLIER, ASKED, SAID = [turn("user", "3+4?"), turn("assistant", "7")], turn("user", "Doubled?"), turn("assistant", "14")
CALL = turn("assistant", "", tool_calls=[{"function": {"name": "add", "arguments": '{"first": 3, "second": 4}'}}])


def read_whole(tmp_path, record, algorithm):
    config = saved(tmp_path / "d.jsonl", [record | {"answer": "14"}])
    return list(read_rows(config, PARTS_OF_A_PROMPT) if algorithm == "grpo" else read_conversations(config))


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED], "history": EARLIER},
        {"prompt": [ASKED], "context": "It was 7."},
        {"question": "Doubled?", "history": [{"user": "3+4?", "assistant": "7"}]},
        {"question": "Doubled?", "history": "User: 3+4?\nAssistant: 7"},
        {"question": "Doubled?", "chat_history": EARLIER},
        {"question": "Doubled?", "conversations": [*EARLIER, ASKED, SAID]},
        {"question": "Doubled?", "conversation": json.dumps([turn("system", "It was 7."), ASKED, SAID])},
        {"messages": [ASKED, SAID], "documents": [{"title": "x", "text": "It was 7."}]},
    ],
)
def test_no_part_of_a_prompt_is_left_out_unasked(tmp_path, record, algorithm):
    with pytest.raises(InputError, match=f"{list(record)[1]} would not reach the model"):
        read_whole(tmp_path, record, algorithm)


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [*EARLIER, ASKED], "history": EARLIER},
        {"question": "Doubled?", "history": [EARLIER[0], CALL, turn("tool", "7"), EARLIER[1]]},
        {"question": "Doubled?", "conversations": [ASKED, SAID, *EARLIER]},
        {"question": "Doubled?", "system": "Be brief.", "conversations": [turn("system", "Be brief."), ASKED, SAID]},
        {"question": "It was 7. Doubled?", "documents": [{"id": "a1", "text": "It was 7."}]},
    ],
)
def test_a_column_that_repeats_the_prompt_is_accepted(tmp_path, record, algorithm):
    assert len(read_whole(tmp_path, record, algorithm)) == 1


def test_preflight_reads_past_the_first_rows_only_for_a_launcher_or_a_column_that_they_lack(tmp_path, small_windows):
    (tmp_path / "mine.py").write_text("def early(prompt): ...\ndef late(hint): ...\ndef never(hnit): ...\n")

    def check(reward, last_line, *overrides):
        path = saved(tmp_path / "d.jsonl", '{"prompt": "w7"}\n' * 10 + last_line).path
        settings = ["model=m", f"dataset.path={path}", f"rewards=['{tmp_path}/mine.py:{reward}']", *overrides]
        Prompts.check(build(Config, [parse_override(setting) for setting in settings]))

    check("early", "{oops")
    with pytest.raises(InputError, match=r"d\.jsonl:11: not JSON"):
        check("early", "{oops", "provisioner.launcher=slurm")
    check("late", '{"prompt": "w7", "Hint": 1}')
    with pytest.raises(InputError, match="did you mean hint"):
        check("never", '{"prompt": "w7", "Hint": 1}')
