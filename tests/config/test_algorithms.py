from dataclasses import asdict

import pytest

from apps.sft.main import SftConfig
from forge.config.schema import Config
from forge.errors import InputError
from forge.run.algorithm import load_any, schema_of

COMMON = "model: m\ndataset: {path: d}\n"


@pytest.mark.parametrize(
    ("text", "overrides", "schema"),
    [
        (COMMON, (), SftConfig),
        (COMMON, ("rewards=[math]",), Config),
        (COMMON + "rewards: [math]", (), Config),
        ("defaults: quickstart", (), Config),
        ("defaults: sft/quickstart", (), SftConfig),
        ("defaults: quickstart\nrows_per_step: 2", (), SftConfig),
        ("defaults: [parent.yaml]\nsteps: 3", (), Config),
    ],
)
def test_a_files_keys_and_then_its_parents_tell_its_algorithm(tmp_path, text, overrides, schema):
    (tmp_path / "parent.yaml").write_text(COMMON + "rewards: [math]")
    (tmp_path / "run.yaml").write_text(text)
    config = load_any(str(tmp_path / "run.yaml"), overrides)
    assert type(config) is schema is schema_of(asdict(config))


def test_a_recipe_name_that_both_apps_have_is_grpos_unless_it_names_the_app():
    assert type(load_any("quickstart")) is Config and list(load_any("sft/quickstart").roles()) == ["trainer", "dataset"]


@pytest.mark.parametrize(
    "override",
    ["rows_per_step=0", "max_sequence_tokens=1", "trainer.router_replay=true", "dataset.streaming=true", "steps=0"],
)
def test_sft_refuses_values_that_it_cannot_use(override):
    with pytest.raises(InputError, match=override):
        load_any("sft/quickstart", [override])
