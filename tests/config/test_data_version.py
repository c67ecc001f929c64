"""A run notices that its training data has changed wherever it reads that data again."""

import pytest

from forge.config import snapshot
from forge.config.input_files import DataVersion
from forge.data.prompts import PromptSet
from forge.data.rows import HEAD_ROWS
from forge.errors import InputError
from tests import tiny
from tests.data.files import saved


@pytest.fixture
def shards(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    return [str(tmp_path / name) for name in "ab"]


def test_an_edit_is_refused_and_the_same_bytes_saved_again_are_not(tmp_path, shards):
    version = DataVersion.of("data", shards, streaming=False)
    (tmp_path / "b").unlink()
    (tmp_path / "b").write_text("b")
    version.require_same("data", shards)
    (tmp_path / "b").write_text("bb")
    with pytest.raises(InputError, match="/b has changed during the run"):
        version.require_same("data", shards)


def test_a_shard_that_joins_or_leaves_is_refused(shards):
    with pytest.raises(InputError, match="/b has joined the data set"):
        DataVersion.of("data", shards[:1], streaming=False).require_same("data", shards)
    with pytest.raises(InputError, match="/b has left the data set"):
        DataVersion.of("data", shards, streaming=False).require_same("data", shards[:1])


def test_a_stream_that_is_edited_in_place_stops_at_its_next_window(tmp_path, monkeypatch):
    config = saved(tmp_path / "d.jsonl", [{"prompt": "w7"}] * (HEAD_ROWS + 1), streaming=True)
    version = DataVersion.of(config.path, [config.path], streaming=True)
    monkeypatch.setattr(snapshot, "_current", snapshot.InputSnapshot(data=(version,)))
    prompts = PromptSet(config, tiny.tokenizer(), 100, 0)
    with open(config.path, "a") as file:
        file.write('{"prompt": "w8"}\n')
    with pytest.raises(InputError, match="has changed during the run"):
        prompts.at(HEAD_ROWS)
