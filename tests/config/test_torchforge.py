import copy
import math

import pytest
import yaml

from forge.config.loading import load_config, to_yaml
from forge.config.schema import TrainingConfig
from forge.errors import InputError
from forge.rewards.functions import configured_rewards, load_reward
from forge.training.optimizer import learning_rate

FILE = yaml.safe_load("""
model: acme/small
group_size: 6
local_batch_size: 12
off_by_n: 2
max_req_tokens: 70
max_res_tokens: 30
compile: true
rollout_threads: 3
dataset: {path: acme/sums, revision: easy, data_split: dev, model: "${model}"}
metric_logging: {console: {logging_mode: global_reduce}}
policy:
  sampling_params: {n: "${group_size}", max_tokens: "${max_res_tokens}", top_k: -1}
  engine_args: {model: "${model}", tensor_parallel_size: 2, enforce_eager: "${not:${compile}}"}
replay_buffer:
  dp_size: ${trainer.parallelism.data_parallel_shard_degree}
  max_policy_age: ${off_by_n}
  batch_size: ${local_batch_size}
trainer:
  training: {steps: 50, max_norm: 0.5, dtype: bfloat16, seq_len: "${sum:${max_req_tokens},${max_res_tokens}}"}
  optimizer: {lr: 3.0e-6}
  lr_scheduler: {warmup_steps: 5}
  parallelism: {data_parallel_shard_degree: 2, tensor_parallel_degree: 2}
  checkpoint: {enable: true, interval: 7, initial_load_path: "hf://${model}", initial_load_in_hf: true}
  activation_checkpoint: {mode: full}
ref_model: {model: {flavor: small, hf_assets_path: "hf://${model}"}}
actors:
  trainer: {procs: 4, with_gpus: true}
  compute_advantages: {procs: 1}
services:
  policy: {procs: "${policy.engine_args.tensor_parallel_size}", num_replicas: 3}
""")


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    (path := tmp_path_factory.mktemp("torchforge") / "theirs.yaml").write_text(yaml.safe_dump(FILE))
    return load_config(str(path))


@pytest.fixture
def load(tmp_path):
    """Loads FILE with `edits` made in it, where None removes a key."""

    def loaded(*overrides, edits=None):
        tree = copy.deepcopy(FILE)
        for key, value in (edits or {}).items():
            *sections, last = key.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node.pop(last) if value is None else node.update({last: value})
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(tree))
        return load_config(str(tmp_path / "theirs.yaml"), overrides)

    return loaded


def warnings(capsys):
    return "\n".join(line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: "))


def test_a_file_means_what_it_means_to_torchforge(unchanged):
    config = unchanged
    assert (config.model, config.tokenizer, config.steps, config.max_policy_age) == ("acme/small", None, 50, 2)
    assert (config.prompts_per_step, config.group_size, config.max_req_tokens, config.max_res_tokens) == (4, 6, 70, 30)
    data, optimizer = config.dataset, config.trainer.optimizer
    assert (data.path, data.subset, data.revision, data.split) == ("acme/sums", "easy", None, "dev")
    assert "<think>" in data.system_prompt and "<answer>" in data.system_prompt
    assert (config.loss.resolved().average, config.loss.beta) == ("episodes", 0.1)
    assert (optimizer.lr, optimizer.max_grad_norm) == (3e-6, 0.5)
    assert (optimizer.betas, optimizer.weight_decay) == ([0.9, 0.95], 0.1)
    assert (config.policy.engine_args, config.policy.sampling_params.top_k) == ({"enforce_eager": False}, 0)
    assert (config.services.policy.procs, config.services.policy.num_replicas, config.actors.trainer.ranks) == (2, 3, 4)
    assert config.trainer.activation_checkpointing and config.checkpoint.every == 7
    assert config.metric_logging == {"console": {}}


def test_the_trainers_switch_for_compiling_is_followed_and_can_be_overridden(load, unchanged):
    edits = {"trainer.compile.enable": "${compile}"}
    assert load(edits=edits).trainer.compile is True and unchanged.trainer.compile == "auto"
    assert not any(load(f"{key}=false", edits=edits).trainer.compile for key in ("compile", "trainer.compile"))


def test_the_rate_warms_up_and_then_falls_as_torchtitans_does(unchanged):
    optimizer = unchanged.trainer.optimizer
    rates = [learning_rate(optimizer, step, 50) / 3e-6 for step in (1, 5, 6, 7, 50)]
    assert rates == pytest.approx([1 / 5, 1, 1, 44 / 45, 1 / 45])


def test_epochs_take_the_place_of_the_files_steps(load, capsys):
    assert load("epochs=2").epochs == 2 and "trainer.training.steps  (epochs is set)" in capsys.readouterr().err


def test_a_decay_ratio_holds_the_rate_until_the_last_steps(load):
    optimizer = load(edits={"trainer.lr_scheduler.decay_ratio": 0.2}).trainer.optimizer
    rates = [learning_rate(optimizer, step, 50) / 3e-6 for step in (1, 6, 41, 42, 50)]
    assert rates == pytest.approx([1 / 5, 1, 1, 9 / 10, 1 / 10])


def test_a_key_that_forge_lacks_loads_where_it_does_nothing_or_is_set_to_null(load, unchanged):
    edits = {"policy.sampling_params.min_p": 0.0, "trainer.model.converters": []}
    assert load(edits=edits | {"policy.engine_args.tokenizer": "${model}"}) == unchanged
    assert load("shaping.bonus=null", edits={"shaping.bonus": 2}) == unchanged


def test_values_from_the_environment_are_neither_reported_nor_stored(load, monkeypatch, capsys):
    monkeypatch.setenv("KEY", "canary-1")
    edits = {"token": "${oc.env:KEY}", "policy.engine_args.hf_token": "${token}-${off_by_n}"}
    edits |= {"provisioner.env": {"A": "${oc.env:KEY}"}, "metric_logging.wandb.notes": "${provisioner.env.B}"}
    config = load("provisioner.env.B=canary-2", edits=edits)
    assert config.provisioner.env == {"A": "canary-1", "B": "canary-2"}
    assert config.policy.engine_args["hf_token"] == "canary-1-2"
    assert config.metric_logging["wandb"] == {"notes": "canary-2"}
    assert "canary" not in capsys.readouterr().err + to_yaml(config)
    assert "hf_token: ${oc.env:KEY}-2" in to_yaml(config)


def test_the_report_names_what_is_mapped_and_ignored_and_leaves_stdout_alone(load, capsys):
    load()
    out, err = capsys.readouterr()
    mapped, ignored = err.split("Ignored:")
    assert not out and "prompts_per_step=4  (from replay_buffer.batch_size" in mapped
    assert all(key in ignored for key in ("rollout_threads", "actors.compute_advantages.procs", "training.seq_len"))
    assert "tensor_parallel_degree=2 becomes FSDP sharding over the trainer's 4 rank" in ignored
    assert "not applied" not in err and "is not used" not in err


def test_the_resolved_config_is_an_ordinary_file(load, tmp_path, capsys):
    (tmp_path / "ours.yaml").write_text(to_yaml(config := load()))
    capsys.readouterr()
    assert load_config(str(tmp_path / "ours.yaml")) == config and not capsys.readouterr().err


def test_older_and_newer_spellings_give_the_same_config(load, unchanged):
    sampling, engine = FILE["policy"]["sampling_params"], FILE["policy"]["engine_args"]
    older = {"policy": {"sampling_config": sampling, "engine_config": engine}, "services.policy.procs": 1}
    older |= {"actors.trainer": None, "services.trainer": {"procs_per_replica": 4, "with_gpus": True}}
    older |= {"local_batch_size": None, "batch_size": "12", "replay_buffer.batch_size": "${batch_size}"}
    newer = {"policy": None, "generator": FILE["policy"], "services": {"generator": {"num_replicas": 3}}}
    assert load(edits=older) == unchanged == load(edits=newer)
    assert load("services.policy.num_replicas=5", edits=newer).services.policy.num_replicas == 5


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("off_by_n=0", "max_policy_age=0"),
        ("local_batch_size=24", "prompts_per_step=8"),
        ("trainer.training.steps=3", "steps=3"),
        ("dataset.data_split=train", "dataset.split=train"),
        ("policy.sampling_params.n=3", "group_size=3"),
        ("policy.engine_args.tensor_parallel_size=1", "services.policy.procs=1"),
        ("trainer.parallelism.expert_parallel_degree=2", "trainer.parallelism.ep=2"),
        ("trainer.checkpoint.enable=false", "checkpoint.keep=0"),
        ("trainer.checkpoint.folder=out", "output_dir=out"),
        ("provisioner.memMB=900", "provisioner.slurm.memory=900M"),
        ("provisioner.cpu=9", "provisioner.slurm.cpus_per_node=9"),
    ],
)
def test_an_override_works_by_either_name(load, unchanged, theirs, ours):
    assert load(theirs) == load(ours) != unchanged


def test_forges_name_wins_when_both_are_set(load):
    config = load("group_size=3", "policy.sampling_params.n=2", "steps=9", "trainer.training.steps=8")
    assert (config.group_size, config.steps) == (3, 9)


def test_overrides_replace_the_model_everywhere_and_what_torchforge_fixes(load, tmp_path):
    (data := tmp_path / "d.jsonl").touch()
    overrides = ["model=hf://m/x", f"dataset.path={data}", "rewards=[math]", "loss.beta=0", "output_dir=r/${seed}"]
    config = load(*overrides, "dataset.system_prompt=null", edits={"ref_model.model.hf_assets_path": "/else"})
    assert (config.model, config.rewards, config.loss.beta, config.output_dir) == ("m/x", ["math"], 0, "r/0")
    assert (config.tokenizer, config.dataset.subset, config.dataset.system_prompt) == (None, None, None)
    data = load("dataset.subset=hard", "dataset.revision=abc").dataset
    assert (data.subset, data.revision) == ("hard", "abc")


def test_a_forge_file_may_inherit_one_and_its_own_typos_stay_errors(load, tmp_path):
    load()
    (child := tmp_path / "child.yaml").write_text("defaults: theirs.yaml\nlocal_batch_size: 6\nseed: 4\nmodel: m")
    config = load_config(str(child))
    assert (config.prompts_per_step, config.seed, config.model) == (2, 4, "m")
    child.write_text("defaults: theirs.yaml\nstep: 4")
    with pytest.raises(InputError, match=r"child.yaml: unknown key step; did you mean steps"):
        load_config(str(child))


def test_a_shard_degree_of_minus_one_counts_the_ranks_that_are_left(load):
    config = load("trainer.parallelism.data_parallel_shard_degree=-1", "actors.trainer.procs=8")
    assert config.prompts_per_step == 12 * (8 // 2) // 6


def test_a_gpu_is_demanded_only_of_a_launchers_hosts_or_by_an_override(load):
    assert load().actors.trainer.with_gpus == "auto"
    assert load("actors.trainer.hosts=1").actors.trainer.with_gpus is True
    assert load("actors.trainer.with_gpus=true").actors.trainer.with_gpus is True


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({"local_batch_size": 4}, "12 episodes and not the file's 8"),
        ({"replay_buffer.dp_size": 4}, "the degrees give 2 data-parallel ranks"),
        ({"provisioner.constraint": "h100"}, "provisioner.constraint is not applied"),
        ({"policy.sampling_params.max_tokens": 9}, "max_res_tokens=30 is not used"),
        ({"policy.sampling_params.temperature": 0.7}, "also scales the trainer's log-probs"),
        ({"ref_model.training.dtype": "float32"}, "dtype=float32 is not used"),
        ({"trainer.checkpoint.folder": "${nowhere}"}, "written under runs/"),
        ({"metric_logging.wandb.group": "${oc.env:NOT_SET_ANYWHERE}"}, "wandb.group is left out"),
    ],
)
def test_a_setting_that_is_not_followed_gets_a_warning(load, capsys, edits, said):
    load(edits=edits)
    assert said in warnings(capsys)


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({"trainer.optimizer.name": "SGD"}, "only AdamW"),
        ({"policy.sampling_params.min_p": 0.1}, "cannot apply policy.sampling_params.min_p, "),
        ({"trainer.model.converters": ["quantize.linear.float8"]}, "cannot apply trainer.model.converters, "),
        ({"policy.engine_args.tokenizer": "acme/other"}, "the data has that of acme/small"),
        ({"ref_model.model.hf_assets_path": "hf://acme/large"}, "all roles start from one model"),
        ({"trainer.checkpoint.initial_load_in_hf": False}, "in torchtitan's format"),
        ({"trainer.checkpoint.load_step": 9}, "cannot resume"),
        ({"replay_buffer.max_resample_count": 2}, "each episode once"),
        ({"services.critic.procs": 1}, "services.critic is no role"),
        ({"policy.engine_args.pipeline_parallel_size": 2}, "pipeline_parallel_size=2 is not supported"),
        ({"local_batch_size": "many"}, "batch_size=many must be a whole number"),
        ({"off_by_n": None}, "max_policy_age: .*off_by_n"),
        ({"provisioner.time": 14400}, "needs quotes"),
    ],
)
def test_a_setting_that_asks_for_another_experiment_is_refused(load, edits, said):
    with pytest.raises(InputError, match=said):
        load(edits=edits)


def test_a_folder_that_torchforge_would_resume_from_is_not_started_over_in_silence(load, tmp_path):
    (tmp_path / "saved/step-500").mkdir(parents=True)
    edits = {"trainer.checkpoint.folder": str(tmp_path / "saved")}
    with pytest.raises(InputError, match="holds torchtitan's checkpoints"):
        load(edits=edits)
    assert load("output_dir=new", edits=edits).output_dir == "new"


@pytest.mark.parametrize(("typo", "meant"), [("off_by_m", "off_by_n"), ("trainer.lora.rnak", "trainer.lora.rank")])
def test_a_mistyped_override_is_an_error(load, typo, meant):
    with pytest.raises(InputError, match=f"unknown key {typo}; did you mean {meant}"):
        load(f"{typo}=1")


@pytest.mark.parametrize(
    "slip",
    [
        "off_by_n: 1",
        "off_by_n: 1\nlocal_batch_size: 8",
        "replay_buffer: {procs: 1}\nref_model: {procs: 1}\ntrainer: {training: {steps: 3}}",
    ],
)
def test_a_forge_file_with_a_slip_is_not_taken_for_torchforges(tmp_path, slip):
    (path := tmp_path / "ours.yaml").write_text(f"model: m\ndataset: {{path: d}}\nrewards: [math]\n{slip}")
    with pytest.raises(InputError, match="unknown key"):
        load_config(str(path))


def test_another_algorithm_refuses_the_file(load, tmp_path):
    load()
    with pytest.raises(InputError, match=r"run it with apps\.grpo\.main"):
        load_config(str(tmp_path / "theirs.yaml"), schema=TrainingConfig)


@pytest.mark.parametrize(
    ("response", "maths", "thinking"),
    [
        ("<think>so</think><answer> $1,200.0 </answer>", 1, 1),
        ("Well < THINK >1200</ think ><answer>7</answer>", 0.1, 1),
        ("<think> </think><answer>7</answer><answer>1200</answer>", 0, 0.2),
        ("<think>it is 1200", 0.1, 0.2),
        ("<answer>1200 apples</answer>", 0, 0),
        ("", 0, 0),
    ],
)
def test_the_default_reward_is_the_mean_of_torchforges_two(unchanged, response, maths, thinking):
    specs = configured_rewards(unchanged)
    scores = {spec.name: load_reward(spec.fn)("", response, "1,200") for spec in specs}
    assert scores == {"math": maths, "thinking": thinking}
    assert math.isclose(sum(spec.weight * scores[spec.name] for spec in specs), (maths + thinking) / 2)
