import dataclasses
from pathlib import Path

import pytest
import yaml

from apps.sft.main import SftConfig
from forge.config import env
from forge.config.loading import load_config, to_yaml
from forge.errors import InputError

RECIPES = Path(__file__).parents[2] / "apps" / "grpo"
MINIMAL = "model: m\ndataset: {path: d.jsonl}\nrewards: [exact_match]\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def test_later_parents_then_the_file_then_overrides_win(tmp_path):
    write(tmp_path / "base/a.yaml", MINIMAL + "steps: 1\nseed: 1\ngroup_size: 11\ntrainer: {optimizer: {lr: 1e-3}}")
    write(tmp_path / "base/b.yaml", "defaults: a.yaml\nsteps: 2\nseed: 2\nmax_res_tokens: 2")
    write(tmp_path / "c.yaml", "steps: 3\nseed: 3\nmax_res_tokens: 3")
    path = write(tmp_path / "run.yaml", "defaults: [base/b.yaml, c.yaml]\nsteps: 4\nseed: 4")
    config = load_config(path, ["steps=5", "trainer.optimizer.eps=1e-6", "rewards=[a,{fn: b}]"])
    assert (config.group_size, config.max_res_tokens, config.seed, config.steps) == (11, 3, 4, 5)
    assert (config.trainer.optimizer.lr, config.trainer.optimizer.eps) == (1e-3, 1e-6)
    assert config.rewards == ["a", {"fn": "b"}] and config.output_dir == "runs/run"


@pytest.mark.parametrize(
    ("parent", "own", "overrides", "epochs"),
    [
        ("steps: 3", "epochs: 2", [], 2),
        ("epochs: 2", "steps: 3", [], None),
        ("epochs: 2", "seed: 1", [], 2),
        ("epochs: 2", "steps: 3\nepochs: null", [], None),
        ("steps: 7", "epochs: 2", ["steps=3"], None),
        ("epochs: 2", "steps: 3", ["epochs=0.5"], 0.5),
    ],
)
def test_of_epochs_and_steps_the_later_one_wins(tmp_path, parent, own, overrides, epochs):
    write(tmp_path / "parent.yaml", MINIMAL + parent)
    config = load_config(write(tmp_path / "run.yaml", f"defaults: parent.yaml\n{own}"), overrides)
    assert config.epochs == epochs and (epochs or config.steps == 3)


def test_a_file_can_inherit_a_bundled_recipe(tmp_path):
    config = load_config(write(tmp_path / "mine.yaml", "defaults: quickstart\nsteps: 3"), recipes=RECIPES)
    assert (config.steps, config.dataset.path) == (3, "task:last_word")


def test_an_explicit_backend_survives_children_and_later_parents_that_do_not_name_it(tmp_path):
    write(tmp_path / "a.yaml", MINIMAL + "trainer: {backend: {dispatcher: torch, experts: torch_mm}}")
    write(tmp_path / "b.yaml", "trainer: {parallelism: {ep: 2}, backend: {dispatch_timeout_s: 5}}")
    write(tmp_path / "c.yaml", "defaults: [a.yaml, b.yaml]\ntrainer: {backend: {}}")
    path = write(tmp_path / "run.yaml", "defaults: c.yaml\ntrainer: {optimizer: {lr: 0.1}}")
    backend = load_config(path, ["trainer.backend.dispatch_timeout_s=9"]).trainer.backend
    assert (backend.dispatcher, backend.experts, backend.dispatch_timeout_s) == ("torch", "torch_mm", 9)


@pytest.mark.parametrize("name", ["small", "small.yaml", "other/small"])
def test_a_bare_name_is_a_recipe_of_the_app_that_loads_it(tmp_path, name):
    write(tmp_path / "other/quickstart.yaml", "model: own\ndataset: {path: d.jsonl}")
    write(tmp_path / "other/small.yaml", "defaults: quickstart\nsteps: 3")
    config = load_config(name, recipes=tmp_path / "other", schema=SftConfig)
    assert (type(config), config.model, config.steps, config.output_dir) == (SftConfig, "own", 3, "runs/small")
    with pytest.raises(InputError, match=r"unknown key beta; (?!.*loss)"):
        load_config(name, ["beta=1"], tmp_path / "other", SftConfig)


@pytest.mark.parametrize("recipe", [path.stem for path in RECIPES.glob("*.yaml")])
def test_the_resolved_config_of_every_recipe_loads_as_itself(tmp_path, recipe):
    config = load_config(recipe, recipes=RECIPES)
    assert load_config(write(tmp_path / "again.yaml", to_yaml(config))) == config
    assert yaml.safe_load(to_yaml(config)) == dataclasses.asdict(config)


def test_inputs_are_found_beside_the_file_that_names_them(tmp_path):
    data, rewards = write(tmp_path / "d.jsonl", ""), write(tmp_path / "r.py", "")
    config = load_config(write(tmp_path / "run.yaml", "model: m\ndataset: {path: d.jsonl}\nrewards: [{fn: 'r.py:f'}]"))
    assert (config.dataset.path, config.rewards) == (data, [{"fn": f"{rewards}:f"}])


@pytest.mark.parametrize("text", ["Reply with #### and a number", "no", "010", "0.10", "Answer: briefly", "[a]"])
def test_an_override_of_text_is_taken_as_typed(tmp_path, text):
    path = write(tmp_path / "run.yaml", MINIMAL + "tokenizer: t")
    config = load_config(path, [f"dataset.system_prompt={text}", f"output_dir='{text}'", "tokenizer=null"])
    assert (config.dataset.system_prompt, config.output_dir, config.tokenizer) == (text, text, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes((MINIMAL + "output_dir: größe\n").replace("\n", "\r\n").encode(encoding))
    assert load_config(str(tmp_path / "run.yaml")).output_dir == "größe"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "unknown key stpes; did you mean steps"),
        ("trainer.optimizer.lrr=1", "unknown key trainer.optimizer.lrr; did you mean lr"),
        ("lr=1", "did you mean trainer.optimizer.lr"),
        ("services.polcy.procs=1", "services.polcy; did you mean policy"),
        ("trainer.backend.enable_deepep=true", "not supported; set trainer.backend.dispatcher=deepep"),
        ("trainer.backend.fp8_dispatch=true", "needs trainer.backend.dispatcher=fused"),
        ("steps=many", "steps.*'many'"),
        ("steps=2.5", "steps.*2.5"),
        ("steps=0", "steps=0 must be above 0"),
        ("steps=null", "steps"),
        ("steps", "write key=value"),
        ("[=1", "write key=value"),
        ("trainer.optimizer.betas=[[1],[2]]", "betas"),
        ("steps=[1", "not valid YAML"),
        ("steps=${nowhere}", "nowhere"),
        ("trainer=fast", "trainer must hold keys"),
        ("rewards=exact_match", "rewards must be a list"),
        ("rewards=[]", "at least one reward"),
        ("policy.engine=vlm", "policy.engine=vlm is not known; did you mean vllm"),
        ("loss.beta=.nan", "loss.beta=nan"),
        ("policy.sampling_params.temperature=0", "temperature=0.0 must be at least"),
        ("trainer.optimizer.betas=[0.9]", "betas"),
        ("actors.trainer.with_gpus=maybe", "with_gpus=maybe must be true, false or auto"),
        ("actors.trainer.with_gpus=null", "with_gpus=None must be true, false or auto"),
        ("actors.dataset.procs=2", "actors.dataset.procs=2 must be 1"),
        ("services.policy.hosts=2", "services.policy.hosts=2"),
        ("services.environment.procs=2", "services.environment.procs=2 must be 1"),
        ("epochs=0", "epochs=0.0 must be above 0"),
        ("updates_per_batch=0", "updates_per_batch=0 must be above 0"),
        ("updates_per_batch=5", "updates_per_batch=5 must be at most a step's 4 groups"),
        ("loss.advantage=rlo", "loss.advantage=rlo is not known; did you mean rloo"),
        ("loss={advantage: 'my.py:f', advantage_scale: group}", "does not apply to your own loss.advantage"),
        ("loss.off_policy_mask_threshold=-1", "off_policy_mask_threshold=-1.0 must be 0 or more"),
    ],
)
def test_a_wrong_key_or_value_is_named(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path / "run.yaml", MINIMAL), [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 3", "must set dataset.path, model, rewards"),
        ("", "must set"),
        ("- a\n- b", "not a list"),
        ("a: [1\nb: 2", "line 2"),
        (MINIMAL + "model: again", "duplicate key"),
        ("defaults: run.yaml", "inherits from itself"),
        ("defaults: gone.yaml", "gone.yaml is not a file"),
        (MINIMAL + "eval: {evry: 1}", "run.yaml: unknown key eval.evry"),
        (MINIMAL + "epochs: 2\nsteps: 3", "run.yaml: epochs takes the place of steps"),
        (MINIMAL.replace("}", ", streaming: true}") + "epochs: 2", "epochs needs the number of rows"),
        (MINIMAL + "rollout: my.py:run\nenvironment: {tools: [calculator]}", "rollout takes the place of the turns"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path / "run.yaml", text))


def test_flags_are_checked_and_exported_as_digits(monkeypatch):
    monkeypatch.setenv("DISABLE_PERF_METRICS", "True")
    assert env.exported() == {"DISABLE_PERF_METRICS": "1"}
    monkeypatch.setenv("DISABLE_PERF_METRICS", "perhaps")
    with pytest.raises(InputError, match="DISABLE_PERF_METRICS=perhaps"):
        env.exported()
