import pytest

from forge.config.loading import MAX_CONFIG_BYTES, load_config
from forge.errors import InputError
from forge.run.algorithm import load_any

START = "model: größe\nrewards: [exact_match]\ndataset:\n  path: d.csv\n"


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return load_config(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_typed_and_not_as_yaml_guesses(tmp_path, encoding):
    lines = "  subset: no\n  revision: 0123456\n  prompt_key: null\n  system_prompt: Be brief. # why\n"
    config = load(tmp_path, f"{START}{lines}output_dir: 1.10\t\nseed: 010\ntokenizer: ${{model}}\n", encoding)
    data = config.dataset
    assert (data.subset, data.revision, data.prompt_key, data.system_prompt) == ("no", "0123456", None, "Be brief.")
    assert (config.output_dir, config.seed, config.tokenizer) == ("1.10", 10, "größe")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "  system_prompt: End with #### and the number\n", "run.yaml:5: YAML drops the end of dataset.sys"),
        (START.replace("  ", "\t"), "Line 4 is indented with a tab"),
        (START.replace(": g", ":\xa0g"), "Line 1 has a no-break space"),
        (f"```yaml\n{START}```", "Line 1 is a Markdown fence"),
    ],
)
def test_a_trap_of_yaml_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text.replace("\n", "\r\n"))


def test_a_config_in_a_code_page_is_refused_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"run\.yaml:2: .*save as UTF-8"):
        load(tmp_path, f"seed: 1\n{START}", "cp1252")


def test_a_config_may_be_as_large_as_the_limit(tmp_path):
    assert load(tmp_path, START + "#" * (MAX_CONFIG_BYTES - len(START.encode()))).model == "größe"


@pytest.mark.parametrize("read", [load_config, load_any])
@pytest.mark.parametrize("name", ["rows.jsonl", "child.yaml"])
def test_a_larger_file_is_refused_unread_even_as_a_parent(tmp_path, read, name):
    with (tmp_path / "rows.jsonl").open("wb") as file:
        file.truncate(1 << 40)  # Sparse, and more than any memory holds.
    (tmp_path / "child.yaml").write_text("defaults: rows.jsonl\n")
    with pytest.raises(InputError, match=r"rows\.jsonl is larger than the limit of 1 MB for a config"):
        read(str(tmp_path / name))
