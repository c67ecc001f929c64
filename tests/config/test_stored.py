import json
from dataclasses import asdict, replace

import pytest
import yaml

from forge import cli
from forge.config.loading import load_config, to_yaml
from forge.config.schema import Config
from forge.config.stored import environment_digests, resolved, stored
from forge.errors import InputError
from forge.run.command import launch

SECRET = "canary-5e1f7"
REFERENCES = {
    "seed": "${oc.env:SEED}",
    "max_res_tokens": "${oc.env:UNSET,64}",
    "trainer": {"optimizer": {"lr": "${oc.env:LR}", "betas": "${oc.decode:${oc.env:BETAS}}"}},
    "rewards": [{"fn": "my.py:judge", "options": {"key": "Bearer ${oc.env:KEY}", "again": "${provisioner.env.TOKEN}"}}],
    "provisioner": {"env": {"TOKEN": "${oc.env:KEY}"}},
}


def train(arguments):
    launch(train, arguments=arguments)


def plan(arguments):
    cli.main(["plan", *arguments])


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name, value in {"KEY": SECRET, "SEED": "7", "LR": "1e-4", "BETAS": "[0.8,0.9]"}.items():
        monkeypatch.setenv(name, value)

    def load(tree, *overrides):
        required = {"model": "m", "dataset": {"path": "d"}, "rewards": ["math"]}
        (path := tmp_path / "run.yaml").write_text(tree if isinstance(tree, str) else json.dumps(required | tree))
        return load_config(str(path), overrides)

    return load


def test_a_stored_config_keeps_each_reference_to_the_environment_and_loads_as_the_same_config(load):
    config = load(REFERENCES, "eval.every=${steps}", "checkpoint.every=${seed}")
    assert (config.seed, config.trainer.optimizer.lr, config.provisioner.env) == (7, 1e-4, {"TOKEN": SECRET})
    tree = yaml.safe_load(text := to_yaml(config))
    assert SECRET not in text
    assert all(tree[key] == REFERENCES[key] for key in ("seed", "max_res_tokens", "rewards"))
    assert tree["trainer"]["optimizer"].items() >= REFERENCES["trainer"]["optimizer"].items()
    assert (tree["eval"]["every"], tree["checkpoint"]["every"]) == (20, "${seed}")
    assert resolved(tree, Config) == asdict(config)
    assert load(text) == config


def test_a_value_that_the_run_has_settled_is_stored_in_place_of_its_reference(load):
    assert (
        stored(replace(load({"max_req_tokens": "${oc.env:UNSET,auto}"}), max_req_tokens=300))["max_req_tokens"] == 300
    )


def test_another_process_resolves_a_stored_config_with_the_types_of_its_keys(load, monkeypatch):
    tree = stored(load(REFERENCES))
    load({})
    monkeypatch.delenv("KEY")
    found = resolved(tree, Config)
    assert (found["seed"], found["trainer"]["optimizer"]["lr"]) == (7, 1e-4)
    assert found["trainer"]["optimizer"]["betas"] == [0.8, 0.9]
    assert found["rewards"] == REFERENCES["rewards"]


def test_a_literal_of_provisioner_env_is_not_stored_and_the_stored_file_asks_for_it(load):
    override = f"provisioner.env.TOKEN={SECRET}"
    config = load({"dataset": {"path": "d", "system_prompt": "${provisioner.env.TOKEN}"}}, override)
    text = to_yaml(config)
    assert SECRET not in text
    with pytest.raises(InputError, match=r"must set .*provisioner\.env\.TOKEN.* give each again"):
        load(text)
    assert load(text, override) == config


@pytest.mark.parametrize("value", ["010", "no", "a: b #c", "[x"])
def test_a_variable_on_the_command_line_is_taken_as_typed(load, value):
    assert load({}, f"provisioner.env.X={value}").provisioner.env == {"X": value}


@pytest.mark.parametrize("value", ["010", "no", "1.10"])
def test_a_variable_in_a_file_is_taken_as_typed(load, value):
    text = f"model: m\ndataset: {{path: d}}\nrewards: [math]\nprovisioner:\n  env:\n    X: {value}"
    assert load(text).provisioner.env == {"X": value}


def test_a_stored_config_names_the_variable_that_it_needs_again(load, monkeypatch):
    text = to_yaml(load({"provisioner": REFERENCES["provisioner"]}))
    monkeypatch.delenv("KEY")
    with pytest.raises(InputError, match=r"provisioner\.env\.TOKEN: it needs the environment variable KEY, which is"):
        load(text)


@pytest.mark.parametrize(
    "override",
    ["provisioner.env={0}", "provisioner.env.X='{0}''", "provisioner.env.X =${0}", "provisioner={{env: {{X: [{0}]}}}}"],
)
def test_a_mistake_in_provisioner_env_is_named_without_its_value(load, override):
    with pytest.raises(InputError, match=r"provisioner\.env") as refusal:
        load({}, override.format(SECRET))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("key", ["+provisioner.env.A", "provisioner.evn.A", "provisoner.env.token", "env.A"])
def test_a_misspelt_key_of_provisioner_env_is_named_without_its_value(load, key):
    with pytest.raises(InputError) as refusal:
        load({}, f"{key}={SECRET}")
    assert f"{key}=..." in str(refusal.value) and SECRET not in str(refusal.value)


@pytest.mark.parametrize("option", [[f"--provisioner.env.A={SECRET}"], ["--provisioner.env.A", SECRET]])
@pytest.mark.parametrize("command", [train, plan], ids=["train", "plan"])
@pytest.mark.parametrize("before", [[], ["steps=1"]])
def test_a_key_of_provisioner_env_given_as_an_option_is_named_without_its_value(command, before, option, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(["--config=quickstart", *before, *option])
    said = capsys.readouterr().err
    assert "--provisioner.env.A" in said and SECRET not in said


def test_text_that_only_looks_like_a_reference_stays_text(load):
    config = load({"dataset": {"path": "d", "system_prompt": r"Write \${oc.env:KEY} or \\\${x}"}})
    assert config.dataset.system_prompt == r"Write ${oc.env:KEY} or \${x}"
    assert load(to_yaml(config)) == config
    assert resolved(stored(config), Config) == asdict(config)


def test_digests_tell_which_value_from_the_environment_has_changed(load, monkeypatch):
    before = environment_digests(load(REFERENCES))
    monkeypatch.setenv("LR", "2e-4")
    after = environment_digests(load(REFERENCES))
    assert [key for key in before if before[key] != after[key]] == ["trainer.optimizer.lr"]


@pytest.mark.parametrize("value", [f"a${{{SECRET}", f"${{{SECRET}}}"])
def test_a_secret_that_looks_like_a_reference_is_refused_unseen_and_may_be_escaped(load, value):
    for tree, overrides in (({}, [f"provisioner.env.X={value}"]), ({"provisioner": {"env": {"X": value}}}, [])):
        with pytest.raises(InputError, match=r"provisioner\.env\.X") as refusal:
            load(tree, *overrides)
        assert SECRET not in str(refusal.value)
    config = load({}, "provisioner.env.X=" + value.replace("${", "\\${"))
    assert (config.provisioner.env, stored(config)["provisioner"]["env"]) == ({"X": value}, {"X": "???"})
