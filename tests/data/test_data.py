import json

import pytest

from forge.cli import main
from forge.config.schema import DatasetConfig
from forge.data.call_syntax import JsonCalls
from forge.data.prompts import PromptSet
from forge.data.rows import Row, read_rows
from forge.data.sources import task_records
from forge.data.tokenizer import encode_prompt, load_tokenizer
from forge.environments import calculator
from forge.errors import InputError
from forge.observability import metrics
from tests import tiny

TEXT = '{"question": "größer\u2028als", "answer": "007"}\n{"question": "w8", "answer": 7}\n'


def dataset(tmp_path, content, **settings):
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    (tmp_path / "d.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return DatasetConfig(str(tmp_path / "d.jsonl"), **settings)


def words(row, system_prompt=None, tokenizer=None):
    ids = encode_prompt(tokenizer or tiny.tokenizer(), Row(row, None, {}, "d:1"), system_prompt)
    return " ".join(tiny.WORDS[index] for index in ids)


@pytest.mark.parametrize(
    "content",
    [TEXT, TEXT.rstrip(), TEXT.replace("\n", "\r\n\r\n"), TEXT.encode("utf-8-sig"), TEXT.encode("utf-16")],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, content):
    rows = read_rows(dataset(tmp_path, content))
    assert [(row.prompt, row.target) for row in rows] == [("größer\u2028als", "007"), ("w8", 7)]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "holds no rows"),
        (TEXT + "\n{oops}", {}, "d.jsonl:4: not JSON"),
        (TEXT + "[1]", {}, "d.jsonl:3: .*not a list"),
        (TEXT + "[" * 100_000, {}, "d.jsonl:3: not JSON"),
        (TEXT.encode() + b'{"question": "\xe9"}', {}, "d.jsonl:3: .*not UTF-8"),
        (TEXT + '{"question": 5, "answer": 1}', {}, "d.jsonl:3: question must be text"),
        (TEXT + '{"question": " ", "answer": 1}', {}, "d.jsonl:3: question is empty"),
        (TEXT + '{"question": "x"}', {}, "d.jsonl:3: the row has no answer"),
        ('{"prompt": [{"role": "user"}]}', {}, "d.jsonl:1: prompt has a malformed message: each message needs"),
        ('{"prompt": "x"}\n{"prompt": "y", "target": 1}', {}, "d.jsonl:2: .*which the first row lacks"),
        ('{"text": "x"}', {}, "set dataset.prompt_key to one of the columns text"),
        (TEXT, {"target_key": "answr"}, "target_key=answr; did you mean answer"),
    ],
)
def test_bad_data_is_refused_with_its_file_and_line(tmp_path, content, settings, message):
    with pytest.raises(InputError, match=message):
        list(read_rows(dataset(tmp_path, content, **settings)))


def test_a_final_assistant_turn_is_dropped(tmp_path):
    messages = [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "the answer"}]
    assert next(read_rows(dataset(tmp_path, [{"messages": messages}]))).prompt == messages[:1]


def test_a_templated_prompt_has_one_bos_and_one_system_message():
    assert words("w7", "w9") == "<s> system w9 <end> user w7 <end> assistant"
    own = [{"role": "system", "content": "w8"}, {"role": "user", "content": "w7"}]
    assert words(own, "w9") == "<s> system w8 <end> user w7 <end> assistant"


def test_a_tokenizer_without_a_template_takes_text_only():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    assert words("w7", None, tokenizer) == "<s> w7"
    with pytest.raises(InputError, match="set chat_template"):
        words("w7", "w9", tokenizer)


def test_a_damaged_tokenizer_or_template_is_bad_input(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "latin.jinja").write_bytes(b"caf\xe9")
    (tmp_path / "raises.jinja").write_text("{{ messages + 1 }}")
    with pytest.raises(InputError, match="cannot be read as UTF-8"):
        load_tokenizer(str(tmp_path), str(tmp_path / "latin.jinja"))
    with pytest.raises(InputError, match="d:1: the chat template fails"):
        words("w7", None, load_tokenizer(str(tmp_path), str(tmp_path / "raises.jinja")))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match=r"tokenizer in .* cannot be loaded"):
        load_tokenizer(str(tmp_path))


def test_prompts_too_long_after_templating_are_skipped_at_load(tmp_path):
    config = dataset(tmp_path, [{"prompt": "w7"}, {"prompt": "w7 w8"}, {"prompt": "w9"}])
    prompts = PromptSet(config, tiny.tokenizer(), 5, seed=0)
    assert sorted(prompts.at(index)[0].prompt for index in range(len(prompts))) == ["w7", "w9"]
    (text,) = metrics.drain().notices
    assert "skipped 1 of 3" in text and "d.jsonl:2" in text
    with pytest.raises(InputError, match=r"every prompt is longer.*has 5 tokens"):
        PromptSet(config, tiny.tokenizer(), 4, seed=0)


def test_each_epoch_visits_every_row_once_in_a_new_seeded_order(tmp_path):
    config = dataset(tmp_path, [{"prompt": "w7", "target": number} for number in range(9)])

    def visits(seed, positions):
        prompts = PromptSet(config, tiny.tokenizer(), 99, seed)
        return [prompts.at(position)[0].target for position in positions]

    order = visits(0, range(18))
    assert sorted(order[:9]) == sorted(order[9:]) == list(range(9)) and order[:9] != order[9:]
    assert visits(0, reversed(range(18))) == order[::-1] and visits(1, range(18)) != order


def test_the_bundled_task_holds_its_test_prompts_out():
    train, test = ({row["prompt"] for row in task_records("task:last_word", split)} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (1024, 256, set())


def test_data_show_prints_rows_or_one_message(tmp_path, capsys):
    path = dataset(tmp_path, [{"q": "w7", "answer": 1}]).path
    assert main(["data", "show", path, "dataset.prompt_key=q"]) == 0
    assert main(["data", "show", path, "dataset.promt_key=q"]) == 2
    out, err = capsys.readouterr()
    assert out == '{"prompt": "w7", "target": 1}\n' and "did you mean prompt_key" in err


def test_data_show_keeps_letters_and_escapes_what_could_drive_a_terminal(tmp_path, capsys):
    row = {"prompt": "Größe 北京\x1b\x9b\u202e\u2028", "target": "π"}
    assert main(["data", "show", dataset(tmp_path, [row]).path]) == 0
    assert capsys.readouterr().out == '{"prompt": "Größe 北京\\u001b\\u009b\\u202e\\u2028", "target": "π"}\n'


def test_the_worked_examples_of_the_calculator_s_task_are_right_and_give_no_answer_away():
    for row in task_records("task:multiplication", "train") + task_records("task:multiplication", "test"):
        *shown, question = (message["content"] for message in row["prompt"])
        assert question not in shown and calculator(question.removeprefix("What is ")[:-1]) == row["target"]
    calls = [call for reply in shown[1::4] for piece in JsonCalls()(reply, []) for call in piece.calls]
    assert [calculator(**call.arguments) for call in calls] == shown[2::4]
