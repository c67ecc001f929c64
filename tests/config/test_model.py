"""Finding a model's files."""

from fnmatch import fnmatch

import pytest

from forge.config.model import find_model


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_each_download_matches_a_file_as_the_hub_warns_of_one_that_does_not(tmp_path, monkeypatch, weights):
    def download(name, allow_patterns, **_):
        files = [file for file in ("config.json", weights) if any(fnmatch(file, one) for one in allow_patterns)]
        unmatched.extend([] if files else [allow_patterns])
        for file in files:
            (tmp_path / file).write_text("{}")
        return tmp_path

    unmatched = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert find_model("owner/name", with_weights=True) == str(tmp_path) and not unmatched
