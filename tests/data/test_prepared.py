import json
from pathlib import Path

import pyarrow as pa
import pytest

from forge.cli import main
from forge.config.schema import DatasetConfig
from forge.data.examples import rows_of_step
from forge.data.rows import read_rows
from forge.errors import InputError
from tests import tiny
from tests.data.chats import marked, random_chats, rows_of, sft_config
from tests.data.files import saved

SAMPLE = Path(__file__).parent / "samples" / "prepared_1.arrow"


@pytest.fixture
def prepare(tmp_path, model_folder):
    raw = saved(tmp_path / "raw.jsonl", random_chats(300)).path

    def run(*arguments, output=tmp_path / "data.arrow"):
        return main(
            ["data", "prepare", raw, str(output), f"model={model_folder()}", "max_sequence_tokens=64", *arguments]
        )

    return run


def test_rows_and_packs_hold_the_raw_files_sequences(tmp_path, prepare, capsys):
    raw = marked(rows_of(tmp_path / "raw.jsonl"))
    assert prepare() == 0 and "in 300 rows" in capsys.readouterr().out
    assert marked(rows_of(tmp_path / "data.arrow")) == raw

    assert prepare("--pack", "256", "seed=1") == 0
    packs = rows_of(tmp_path / "data.arrow")
    sizes = [sum(map(len, pack)) for pack in packs]
    assert sorted(marked(packs)) == sorted(raw) and max(sizes) <= 256 and sum(sizes) > 0.9 * 256 * len(packs)
    assert f"{sum(sizes):,} tokens in {len(packs)} packs" in capsys.readouterr().out


def test_a_file_of_version_1_is_still_read():
    assert [marked([pack]) for pack in rows_of(SAMPLE)] == [
        [
            "<s> user w7 <end> assistant w8* w9* <end>* user w10 <end> assistant w11* <end>*",
            "<s> user w12 <end> assistant w13* <end>*",
        ],
        ["<s> user w14 w15 <end> assistant w16* <end>*"],
    ]


def test_a_run_that_would_have_made_other_ids_is_refused():
    larger, templated = tiny.tokenizer(), tiny.tokenizer()
    larger.add_tokens(["w64"])
    templated.chat_template += " "
    for message, overrides, options in [
        ("prepared with the tokenizer of", (), {"tokenizer": larger}),
        ("another chat template", (), {"tokenizer": templated}),
        ("another dataset.system_prompt", ("dataset.system_prompt=w7",), {}),
        ("a sequence of 14 tokens, and max_sequence_tokens=13", ("max_sequence_tokens=13",), {}),
        ("gives the id 16, but the model has only 16 tokens", (), {"vocabulary": 16}),
    ]:
        with pytest.raises(InputError, match=message):
            rows_of(SAMPLE, *overrides, **options)


def test_other_versions_and_damage_are_refused(tmp_path):
    table = pa.ipc.open_file(SAMPLE).read_all()
    header = json.loads(table.schema.metadata[b"forge"])
    changed = {
        "format version 3": table.replace_schema_metadata({"forge": json.dumps(header | {"format_version": 3})}),
        "lengths of row 1": table.set_column(2, table.field(2), pa.array([[13, 8], [8]], table.field(2).type)),
        "its columns are not": table.drop_columns("loss_mask"),
    }
    path = tmp_path / "data.arrow"
    for message, content in changed.items():
        with pa.ipc.new_file(path, content.schema) as writer:
            writer.write_table(content)
        with pytest.raises(InputError, match=message):
            rows_of(path)
    path.write_bytes(SAMPLE.read_bytes()[:-20])
    with pytest.raises(InputError, match="is damaged"):
        rows_of(path)
    with pytest.raises(InputError, match=r"apps\.sft\.main alone reads one"):
        next(read_rows(DatasetConfig(str(SAMPLE))))


def test_a_failure_leaves_the_earlier_file_and_no_other_file_is_replaced(tmp_path, prepare, capsys):
    assert prepare() == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert prepare("max_sequence_tokens=2") == prepare("--pack=63") == prepare(output=tmp_path / "raw.jsonl") == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    errors = capsys.readouterr().err
    assert "no row to learn from" in errors and "--pack=63 must be" in errors and "is not prepared data" in errors


def test_each_epoch_holds_every_row_once_in_an_order_of_its_own():
    rows = [row for step in range(1, 6) for row in rows_of_step(step, 10, sft_config("x", "rows_per_step=4"))]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10)) and rows[:10] != rows[10:]
    assert rows_of_step(3, 10, sft_config("x", "rows_per_step=4", "dataset.shuffle=false")) == [8, 9, 0, 1]
