import pytest

from apps.distill.main import DistillConfig
from apps.dpo.main import DpoConfig
from apps.sft.main import SftConfig
from forge.config.loading import to_yaml
from forge.config.schema import Config
from forge.errors import InputError
from forge.run.algorithm import load_any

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
        (COMMON + "loss: {beta: 0.2}", (), DpoConfig),
        (COMMON + "prompts_per_step: 8\nmax_sequence_tokens: 64", (), DpoConfig),
        (COMMON + "prompts_per_step: 8\nloss: {beta: 0.2}", ("rewards=[math]",), Config),
        (COMMON + "teacher: t", (), DistillConfig),
        ("defaults: [parent.yaml]", ("teacher=t",), DistillConfig),
        ("defaults: distill/quickstart", (), DistillConfig),
    ],
)
def test_a_files_keys_and_then_its_parents_tell_its_algorithm(tmp_path, text, overrides, schema):
    (tmp_path / "parent.yaml").write_text(COMMON + "rewards: [math]")
    (tmp_path / "run.yaml").write_text(text)
    config = load_any(str(tmp_path / "run.yaml"), overrides)
    (tmp_path / "stored.yaml").write_text(to_yaml(config))
    assert type(config) is schema is type(load_any(str(tmp_path / "stored.yaml")))


def test_a_recipe_name_that_both_apps_have_is_grpos_unless_it_names_the_app():
    assert type(load_any("quickstart")) is Config and list(load_any("sft/quickstart").roles()) == ["trainer", "dataset"]
    with pytest.raises(InputError, match="unknown key group_size"):
        load_any("sft/quickstart", ["group_size=2"])


@pytest.mark.parametrize(
    "override",
    ["rows_per_step=0", "max_sequence_tokens=1", "trainer.router_replay=true", "dataset.streaming=true", "steps=0"],
)
def test_sft_refuses_values_that_it_cannot_use(override):
    with pytest.raises(InputError, match=override):
        load_any("sft/quickstart", [override])


@pytest.mark.parametrize(
    ("app", "overrides", "message"),
    [
        ("dpo", "loss.beta=0", "loss.beta=0.0 must be above 0"),
        ("dpo", "prompts_per_step=0", "prompts_per_step=0 must be above 0"),
        ("dpo", "updates_per_batch=17", "at most a step's 16 groups"),
        ("dpo", "services.policy.procs=1", "unknown key services.policy"),
        ("distill", "steps=1", "must set teacher"),
        ("distill", "teacher=t kl_weight=0", "kl_weight=0.0 must be above 0"),
        ("distill", "teacher=t services.teacher.num_replicas=0", "services.teacher.num_replicas=0 must be above 0"),
        ("distill", "teacher=t eval.path=d", "eval.path needs rewards"),
        ("distill", "teacher=t dynamic_sampling.enabled=true", "dynamic_sampling needs rewards"),
        ("ppo", "steps=1", "there is no algorithm ppo"),
    ],
)
def test_an_app_refuses_values_that_it_cannot_use(tmp_path, app, overrides, message):
    (tmp_path / "run.yaml").write_text(COMMON)
    with pytest.raises(InputError, match=message):
        load_any(str(tmp_path / "run.yaml"), overrides.split(), app)
