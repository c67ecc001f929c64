import csv
import datetime
import decimal
import gzip
import json
import lzma
import os
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forge.config.schema import DatasetConfig
from forge.data import text_files as text
from forge.data.records import MAX_DEPTH, MAX_ROW_SIZE
from forge.data.rows import read_rows
from forge.errors import InputError
from forge.observability import metrics
from tests.data.files import as_jsonl, as_table, pairs, saved

RIGHT = [('Café, or "tea"?\nSay; why', "007"), ("Sodium’s symbol", "NA")]
RECORDS = [{"question": question, "answer": answer} for question, answer in RIGHT]
CSV, JSONL = as_table(RECORDS), as_jsonl(RECORDS, ensure_ascii=False)
SEMICOLONS = as_table(RECORDS, delimiter=";")
BODY = CSV.partition("\n")[2]

SAVED = {
    "clean.csv": CSV,
    "unmarked-utf32.csv": CSV.encode("utf-32-le"),
    "comma-in-a-name.csv": as_table([record | {"Price, EUR": 1} for record in RECORDS], delimiter=";"),
    "prose-title.csv": f"My problems, set 3\n{CSV}",
    "inches-in-title.csv": f'My 12" records\n{CSV}',
    "wrapped-name.csv": as_table([{"Notes\n(internal)": "a"} | record for record in RECORDS]),
    "wrapped-last-name.csv": as_table([record | {"Notes\n(internal)": "a"} for record in RECORDS], delimiter=";"),
    "padded-title.csv": f"My problems,\n{CSV}",
    "exported.csv": f"Exported by,Bob\n\n{CSV}",
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "unmarked-utf16.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "blank.csv": f"\n\n{CSV},\n \n\x1a",
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "sep=:\n" + as_table(RECORDS, delimiter=":"),
    "title.csv": f"Question\nMy problems, set 3\n;\n{SEMICOLONS}",
    "names.csv": f" Question ,ANSWER\xa0\n{BODY}",
    "typed.csv": 'question, answer\n"Café, or ""tea""?\nSay; why", "007"\nSodium’s symbol, NA',
    "pandas.csv": as_table([{"": index} | record for index, record in enumerate(RECORDS)]),
    "joined.csv": as_table(RECORDS[:1]).encode("utf-8-sig") + as_table(RECORDS[1:]).encode("utf-8-sig"),
    "tabs.csv": as_table(RECORDS, delimiter="\t"),
    "commas.tsv": CSV,
    "lines.json": JSONL,
    "lines.txt": JSONL.encode("cp1252"),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": as_jsonl(RECORDS, indent=2),
    "commas.json": "[\n" + JSONL.replace("}\n", "},\n") + "]",
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "names.jsonl": JSONL.replace('"answer"', '" Answer"', 1),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "clean.parquet": RECORDS,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(tmp_path, name):
    assert pairs(saved(tmp_path / name, SAVED[name])) == RIGHT


BROKEN = [
    ("d.csv", CSV + "What is 1,000 + 1?,1001\n", "d.csv:5: the row has 3 cells, but the header on line 1 has 2"),
    ("d.csv", "question,answer,\nWhat is 1,000?,1000\n", "d.csv:2: the row has 3 cells"),
    ("d.csv", 'question,"A\nnote"\nq,a\nq\n', "d.csv:4: the row has 1 cells"),
    ("d.csv", "A title\n" + CSV + "cut sh", "d.csv:6: the row has 1 cells"),
    ("d.csv", CSV + '"open,1\nnext,2\n', "d.csv:5: a quote is never closed"),
    ("d.tsv", 'question\tanswer\n"Hi" he said\t1\n', "d.tsv:2: text follows a closing quote"),
    ("d.csv", "question,answer,answer\nq,1,2\n", "d.csv:1: two columns are named answer"),
    ("d.csv", "question,answer,Answer\nq,1,2\n", "d.csv:2: set dataset.target_key to one of 'answer' and 'Answer'"),
    ("d.csv", "text;label\nq;1\n", "d.csv:2: set dataset.prompt_key to one of the columns text, label"),
    ("d.csv", "Exported by,Bob\n" + CSV, "d.csv:1: either this line or line 2 is the header.*remove it"),
    ("d.csv", ("question\n" + "How many are left?\n" * 9000 + "Сколько?").encode("cp1251"), "d.csv:9002: .*neither"),
    (
        "d.csv",
        b"question\ncaf\xc3\xa9\n" + b"tea\n" * 50_000 + b"caf\xe9\n",
        "d.csv:50003: the line is not valid utf-8",
    ),
    ("d.csv", b"question\ncaf\xe9\n" + b"tea\n" * 50_000 + b"caf\xc3\xa9\n", "d.csv:2: .*though line 50003 has"),
    ("d.csv", "question\ntea\n\0\0", "d.csv:3: a NUL byte"),
    ("d.db", b"SQLite format 3\0", "an SQLite database"),
    ("d.arrow", b"\xff\xff\xff\xff and no more", "d.arrow cannot be read as an Arrow stream"),
    ("d.json", '{"columns": ["prompt"], "data": [["a", "b"]]}', "d.json: each row of data must be a list"),
    ("d.jsonl.xz", lzma.compress(JSONL.encode())[:-30], "d.jsonl.xz cannot be read"),
    ("d.csv", "question,answer\n", "holds no rows"),
    ("d.csv", "question,answer\nYes?,да\n".encode("cp1251"), "d.csv:2: .*neither UTF-8 nor Windows-1252"),
    ("d.csv", "question,answer\nYes?,是".encode("gbk"), "d.csv:2: .*neither UTF-8 nor Windows-1252"),
    ("d.csv", "question\nСколько будет?\n".encode("cp1251"), "d.csv:2: .*neither UTF-8 nor Windows-1252"),
    ("d.csv", b"question\ncaf\xe9\ncaf\xc3\xa9\n", "d.csv:2: the line is not UTF-8, though line 3"),
    ("d.csv", CSV.encode("utf-16")[:-1], "d.csv:4: the line is not valid utf-16"),
    ("d.csv", CSV + "\0\0", "d.csv:5: a NUL byte"),
    ("d.csv", b"PK\x03\x04", "an Excel workbook"),
    ("d.csv", as_table([{"prompt": "[{'role': 'user', 'content': 'cut"}]), "d.csv:2: prompt starts like a list"),
    ("d.json", json.dumps(RECORDS, indent=1)[:-1], "d.json:10: the array is never closed"),
    ("d.json", json.dumps([*RECORDS, 5]), r"d.json:1 \(row 3\): .*not a int"),
    ("d.json", json.dumps(RECORDS) + "\n" + JSONL, "d.json:2: there is more after the array's end"),
    ("d.jsonl", "// mine\n" + JSONL, "d.jsonl:1: not JSON .*no comments"),
    ("d.json", "```json\n" + JSONL, "d.json:1: not JSON .*Markdown fence"),
    ("d.csv", f"```csv\n{CSV}```", "d.csv:6: .*Markdown fence"),
    ("d.jsonl", '{"question": "q", }', "d.jsonl:1: not JSON .*a comma before the closing bracket"),
    ("d.jsonl", "{'question': 'q'}", "d.jsonl:1: not JSON .*double quotes"),
    ("d.jsonl", JSONL + '{"question": "cut', "d.jsonl:3: not JSON"),
    ("d.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "d.jsonl:1: the key answer appears twice"),
    ("d.jsonl", '{"question": "\\ud83d"}', "d.jsonl:1: question holds half of a character"),
    ("d.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "d.jsonl.gz cannot be read"),
    ("d.parquet", b"PAR1 and no more", "d.parquet cannot be read as Parquet"),
    ("d.parquet", [*RECORDS, {"answer": "1"}], "d.parquet:3: question must be text"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_what_is_broken_or_ambiguous_is_refused_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        pairs(saved(tmp_path / name, content))


def test_a_guessed_encoding_and_empty_targets_are_reported(tmp_path):
    pairs(saved(tmp_path / "d.csv", (CSV + "Total,\n").encode("cp1252")))
    encoding, empty = metrics.drain().notices
    assert "d.csv:2 is not UTF-8" in encoding and "Café" in encoding
    assert "empty in 1 of" in empty and empty.endswith("d.csv:5")


@pytest.mark.parametrize(
    "word", ["Müller", "José", "£5", "naïve", "3 × 4 ÷ 2", "Janet’s", "10 m³", "“CAFÉ”", "„Fuß“", "à"]
)
@pytest.mark.parametrize("plain_rows", [0, 30_000])
def test_one_accent_in_windows_1252_is_read_wherever_it_is(tmp_path, word, plain_rows):
    content = "prompt,target\n" + "tea,1\n" * plain_rows + f"{word},7\n"
    assert pairs(saved(tmp_path / "d.csv", content.encode("cp1252")))[-1] == (word, "7")
    (warning,) = metrics.drain().notices
    assert f"d.csv:{plain_rows + 2} is not UTF-8" in warning


@pytest.mark.parametrize(
    "prompt", ["Ã© â€™", "<meta charset=windows-1252> é", "~{ab~} +AGE-", "\x1b[0m░▒▓", "你" * 99_999], ids=range(5)
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path, prompt):
    assert pairs(saved(tmp_path / "d.csv", f"prompt\n{prompt}\n")) == [(prompt, None)]
    assert not metrics.drain().notices


def test_commas_in_a_name_do_not_outvote_the_delimiter(tmp_path):
    table = "question;price (EUR, net, rounded);answer\nHow much?;4,5;4\n"
    assert pairs(saved(tmp_path / "d.csv", table)) == [("How much?", "4")]


LIKE_A_HEADER = [
    [("Which word means query?", "question"), ("Go.", "order")],
    [("Go.", "order"), ("Which word means cue?", "Prompt"), ("Stop.", "order")],
    [("question", "answer"), ("hot", "cold")],
    [("Which word means reply?", "answer"), ("problem", "solution")],
    [("Parse this:\n\nquestion;answer;id\nWhy?;No;1", "table")],
]


@pytest.mark.parametrize("rows", LIKE_A_HEADER)
@pytest.mark.parametrize("title", ["", "My problems\n"])
@pytest.mark.parametrize("index", [False, True])
def test_a_row_that_holds_the_name_of_a_column_is_never_the_header(tmp_path, rows, title, index):
    def table(prompt):
        records = [{prompt: text, "label": label} for text, label in rows]
        return title + as_table([{"": number} | one for number, one in enumerate(records)] if index else records)

    assert pairs(saved(tmp_path / "d.csv", table("text"), prompt_key="text", target_key="label")) == rows
    assert pairs(saved(tmp_path / "d.csv", table("prompt"))) == [(text, None) for text, _ in rows]
    for keys in ({}, {"prompt_key": "question"}):
        with pytest.raises(InputError, match=r"dataset\.prompt_key|header"):
            pairs(saved(tmp_path / "d.csv", table("text"), **keys))


def test_a_word_in_a_table_of_one_column_is_not_its_header_and_a_title_may_stand_apart(tmp_path):
    with pytest.raises(InputError, match=r"d\.csv:1: either this line or line 3 .* one of the columns word\."):
        pairs(saved(tmp_path / "d.csv", "word\napple\nquestion\npear\n"))
    assert pairs(saved(tmp_path / "d.csv", "My prompts\n\nprompt\napple\n")) == [("apple", None)]


def test_commas_stay_in_a_tsv_file_of_one_column(tmp_path):
    assert pairs(saved(tmp_path / "d.tsv", "prompt\na, b\n")) == [("a, b", None)]


@pytest.mark.parametrize(("name", "line"), [("d.jsonl", 2), ("d.csv", 3), ("d.parquet", 2)])
def test_a_row_past_the_size_limit_is_refused(tmp_path, name, line):
    records = [{"prompt": "x" * 200_000}, {"prompt": "x" * (MAX_ROW_SIZE + 1)}]
    rows = read_rows(saved(tmp_path / name, as_table(records) if name == "d.csv" else records))
    with pytest.raises(InputError, match=f"{name}:{line}: the row is larger than the limit of 16 MB"):
        list(rows)


def test_a_row_may_be_nested_as_deep_as_the_limit_and_no_deeper(tmp_path):
    def nested(levels):
        return saved(tmp_path / "d.jsonl", f'{{"prompt": "q", "target": {"[" * (levels - 1)}{"]" * (levels - 1)}}}')

    assert len(pairs(nested(MAX_DEPTH))) == 1
    with pytest.raises(InputError, match=r"d.jsonl:1: .*deeper than the limit of 64"):
        pairs(nested(MAX_DEPTH + 1))


def test_targets_of_any_parquet_type_can_be_written_as_json(tmp_path):
    target = {"day": datetime.date(2024, 2, 1), "sum": decimal.Decimal("1.10"), "raw": b"ab", "x": [float("nan"), 1.5]}
    ((_, read),) = pairs(saved(tmp_path / "d.parquet", [{"prompt": "q", "target": target}]))
    assert read == {"day": "2024-02-01", "sum": "1.10", "raw": "ab", "x": [None, 1.5]}


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        pairs(DatasetConfig(str(tmp_path / "pipe")))


CELLS = st.text(
    st.sampled_from(" ,;\t|\"'\n\\{}]07.é€\u2028") | st.characters(min_codepoint=36, codec="utf-8"), max_size=12
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=5,
)
SAVING = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(["\n", "\r\n"]), st.integers(1, 200)
)


def records_of(targets):
    prompts = CELLS.map(lambda cell: cell + "?")
    return st.lists(st.fixed_dictionaries({"prompt": prompts, "target": targets}), min_size=1, max_size=5)


def read_back(path, content, saving):
    encoding, line_end, piece = saving
    with patch.object(text, "PIECE", piece):
        return list(read_rows(saved(path, content.replace("\n", line_end).encode(encoding))))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(records_of(CELLS), st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), SAVING)
def test_any_table_is_read_back_as_written_with_the_line_of_each_row(folder, records, delimiter, quoting, saving):
    rows = read_back(folder / "d.csv", as_table(records, delimiter=delimiter, quoting=quoting), saving)
    assert [row.columns for row in rows] == records
    line = 2
    for row in rows:
        assert row.source.endswith(f"d.csv:{line}")
        line += 1 + (row.prompt + row.target).count("\n")


@given(records_of(VALUES), st.booleans(), st.sampled_from([None, 2]), st.booleans(), SAVING)
def test_any_json_is_read_back_as_written(folder, records, array, indent, escaped, saving):
    content = (json.dumps if array else as_jsonl)(records, indent=indent, ensure_ascii=escaped)
    rows = read_back(folder / "d.json", content, saving)
    assert repr([(row.prompt, row.target) for row in rows]) == repr([(one["prompt"], one["target"]) for one in records])
    if not array and not indent:
        assert [row.source.rpartition(":")[2] for row in rows] == [str(line + 1) for line in range(len(records))]


@settings(max_examples=300)
@given(st.sampled_from(sorted(SAVED)), st.integers(0, 2000), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_file_gives_rows_that_json_can_hold_or_a_message(folder, name, start, removed, added):
    saved(folder / name, SAVED[name])
    content = (folder / name).read_bytes()
    start %= len(content)
    with suppress(InputError):
        rows = pairs(saved(folder / name, content[:start] + added + content[start + removed :]))
        assert rows and json.dumps(rows, allow_nan=False, ensure_ascii=False).encode()
