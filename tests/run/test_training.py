"""Whole runs of the command, on a tiny model."""

import json
from itertools import groupby
from statistics import fmean

import psutil
import pytest
import torch
import yaml

from forge.cli import main
from forge.cluster.hosts import usable_gpus
from forge.rl.types import Group, Prompt
from tests import plain, tiny
from tests.observability.runs import reported
from tests.processes import listening_beyond_loopback
from tests.run.command import SAMPLE_REWARDS, Command

pytestmark = pytest.mark.actors

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
REPLAY = "trainer.router_replay=true"
METRICS = {
    "main_perf/continuous_training/{}/duration_avg_s": "waiting_for_buffer train_step push_weights update_weights",
    "main_perf/continuous_rollouts/{}/duration_max_s": (
        "data_loading policy_generation reward_evaluation reference_model_calculate_logprobs"
    ),
    "main_perf/{}/total_duration_avg_s": "continuous_training continuous_rollouts",
    "rl_trainer/{}": (
        "avg_grpo_loss count_training_steps learning_rate grad_norm kl entropy clip_fraction gen_kl_error "
        "token_mult_prob_error tokens_per_s mfu"
    ),
    "reward/evaluate_response/{}": (
        "avg_total_reward avg_even_words_reward std_even_words_reward sum_even_words_reward count_errors count_timeouts"
    ),
    "buffer/{}": (
        "add/count_episodes_added evict/avg_policy_staleness evict/max_policy_staleness "
        "sample/avg_buffer_utilization_pct"
    ),
    "policy/generate/{}": "count_requests avg_tokens_generated sum_tokens_generated",
    "policy/update_weights/{}": "count_weight_updates paused_s",
    "{}/total_duration_avg_s": (
        "buffer_perf/add reference_perf/forward policy_perf/generate policy_worker_perf/update rl_trainer_perf/step"
    ),
    "{}": "weight_sync/bytes dataset/sample/avg_sample_len",
}


@pytest.fixture(scope="module")
def on_policy(config, tmp_path_factory):
    """Gives a finished run at age 0 on the CPU; the same arguments give the same one."""
    runs = {}

    def run(temperature, *overrides):
        if (key := (temperature, *overrides)) not in runs:
            settings = ("max_policy_age=0", f"policy.sampling_params.temperature={temperature}", *overrides)
            runs[key] = Command(config, tmp_path_factory.mktemp("run"), *settings, env=NO_GPU).finish()
        return runs[key]

    return run


@pytest.fixture
def with_experts(on_policy, model_folder):
    split = ("trainer.parallelism.ep=2", "actors.trainer.procs=2", "services.ref_model.procs=2")
    return on_policy(1.0, *split, f"model={model_folder('qwen3_moe')}", "steps=3", REPLAY)


def test_a_run_leaves_its_folder_and_a_quiet_console(on_policy):
    run = on_policy(0.7)
    status = run.status()
    assert (status["state"], status["step"]) == ("finished", 5)
    roles = {process["role"]: process["pid"] for process in status["processes"]}
    assert roles.keys() == {"dataset", "policy", "reward_actor", "ref_model", "replay_buffer", "trainer"}
    assert len(set(roles.values())) == 6
    assert {path.name for path in run.folder.glob("logs/*")} == {"controller.log", *(f"{r}-0-0.log" for r in roles)}
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["policy"]["sampling_params"]["temperature"] == 0.7

    lines = run.out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("step")] == [f"{n}/5" for n in range(1, 6)]
    choices = [line for line in lines if line.startswith(("trainer.", "policy.", "policy's", "reference.", "weight_"))]
    assert all(", " in line for line in choices) and len(choices) == 15
    assert run.err == "" and "\x1b" not in run.out and len(lines) - len(choices) < 27
    assert lines[-2:] == [f"Model saved to {run.folder / 'model'}", f"Report written to {run.folder / 'report.html'}"]


def test_a_run_leaves_a_report_of_what_each_role_did(on_policy):
    run = on_policy(0.7)
    (report,) = reported(run.folder / "report.html")
    assert report["state"] == "finished" and report["curves"]["steps"] == [0, 1, 2, 3, 4, 5]
    assert [step["step"] for step in report["samples"]["rollouts"]["steps"]] == [1, 2, 3, 4, 5]
    lanes = {lane["name"]: lane["spans"] for lane in report["timeline"]["lanes"]}
    assert " ".join(lanes) == "dataset policy reward reference trainer weights evaluation checkpoint"
    trained = {step: end - start for activity, step, start, end in lanes["trainer"] if activity == "training"}
    timer = "main_perf/continuous_training/train_step/duration_avg_s"
    assert trained == pytest.approx({row["step"]: row[timer] for row in run.metrics()[1:]}, abs=1e-3)
    assert "is the bottleneck" in report["timeline"]["bottleneck"]
    assert json.loads((run.folder / "placement.json").read_text())["chosen"]["policy.engine"] == "torch"


def test_every_step_has_every_metric(on_policy):
    rows = on_policy(0.7).metrics()
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in rows if "eval/avg_reward" in row] == [0, 2, 4, 5]
    for row in rows[1:]:
        assert row.keys() >= {form.format(name) for form, names in METRICS.items() for name in names.split()}
        assert row["mine/calls"] == row["buffer/add/count_episodes_added"] == 12


def test_at_age_zero_the_trainer_agrees_with_the_sampler(on_policy, with_experts):
    for run in (on_policy(0.7), with_experts):
        rows = run.metrics()[1:]
        assert max(row["rl_trainer/gen_kl_error"] for row in rows) < 1e-6
        assert rows[0]["rl_trainer/kl"] < 1e-9 < 1e-3 < rows[-1]["rl_trainer/kl"]
        assert all(set(episode["policy_versions"]) == {episode["step"] - 1} for episode in run.episodes())


def test_updates_that_bfloat16_hides_from_a_run_are_not_in_its_export(config, tmp_path):
    overrides = ("trainer.dtype=bfloat16", "trainer.optimizer.lr=1e-5", "steps=2", "eval.path=null")
    folder = Command(config, tmp_path / "run", *overrides).finish().folder
    assert json.loads((folder / "checkpoints/step_2/state.json").read_text())["dtype"] == "bfloat16"
    assert main(["export", str(folder), "--dtype=float32", f"--output={tmp_path / 'masters'}"]) == 0
    masters, exported = (plain.load(one).state_dict() for one in (tmp_path / "masters", folder / "model"))
    assert not any(torch.equal(exported[name], one) for name, one in masters.items())
    assert all(torch.equal(exported[name], one.bfloat16().float()) for name, one in masters.items())


def test_plain_transformers_replays_the_whole_run_from_its_rollouts(on_policy, model_folder):
    run = on_policy(0.7)
    model, start = plain.load(model_folder()), plain.load(model_folder())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for step, episodes in groupby(run.episodes(), lambda episode: episode["step"]):
        groups = []
        for episode in episodes:
            sequence = (episode["prompt_ids"], episode["token_ids"], 0.7)
            assert episode["logprobs"] == pytest.approx(plain.logprobs(model, *sequence).tolist(), abs=2e-3)
            reference = plain.logprobs(start, *sequence).tolist()
            trained = tiny.episode(*sequence[:2], episode["logprobs"], None, reference, advantage=episode["advantage"])
            groups.append(Group(Prompt(None, None, sequence[0]), (trained,)))
        plain.dapo_backward(model, groups, temperature=0.7, beta=0.05)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        assert run.metrics()[step]["rl_trainer/grad_norm"] == pytest.approx(norm, rel=1e-3)
        optimizer.step()
    plain.assert_same_tensors(plain.load(run.folder / "model").state_dict(), model.state_dict(), tolerance=1e-3)


def test_either_stop_token_is_trained_and_kept_out_of_the_response(on_policy, with_experts):
    episodes = [episode for episode in on_policy(0.7).episodes() + with_experts.episodes() if not episode["truncated"]]
    assert {episode["token_ids"][-1] for episode in episodes} == {tiny.EOS, tiny.END}
    assert not any("<end>" in episode["response"] for episode in episodes)


def test_replicas_and_ranks_overlap_within_the_age_and_stay_on_loopback(config, tmp_path):
    overrides = (
        "services.policy.num_replicas=2",
        "services.reward_actor.num_replicas=2",
        "actors.trainer.procs=2",
        "weight_sync.transport=torchstore",
        f"rewards=[{SAMPLE_REWARDS}:slow_even_words]",
        *("loss.beta=0", "max_policy_age=2", "prompts_per_step=7", "steps=20", "trainer.optimizer.lr=1e-3"),
    )
    with Command(config, tmp_path, *overrides) as run:
        run.wait_for_step(1)
        assert not listening_beyond_loopback(run.pids())
        maps = {role: str(psutil.Process(run.pid(role)).memory_maps()) for role in ("dataset", "trainer")}
        assert "libtorch" in maps["trainer"] and "libtorch" not in maps["dataset"]
        run.finish()
    episodes, rows = run.episodes(), run.metrics()
    assert {episode["step"] - 1 - version for episode in episodes for version in episode["policy_versions"]} == {
        0,
        1,
        2,
    }
    assert "ref_model" not in {process["role"] for process in run.status()["processes"]}
    for step, own in groupby(episodes, lambda episode: episode["step"]):
        own = list(own)
        # Seven groups from five rows: repeats stay separate groups, and get samples of their own.
        assert [episode["group"] for episode in own] == sorted([*range(7)] * 4)
        samples = [str([episode["token_ids"] for episode in own if episode["group"] == group]) for group in range(7)]
        assert len(set(samples)) == 7
        assert rows[step]["reward/evaluate_response/avg_total_reward"] == pytest.approx(fmean(e["reward"] for e in own))
        assert rows[step]["policy/update_weights/count_weight_updates"] == 2
    rewards = [row["reward/evaluate_response/avg_total_reward"] for row in rows[1:]]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.1


def test_a_mixture_of_experts_trains_with_its_experts_split_and_its_routing_replayed(with_experts):
    rows = with_experts.metrics()[1:]
    assert rows[0]["moe/max_expert_load"] > 1
    # In float32 the routers agree, so a token given another's experts, or older weights', would show.
    assert [row["moe/rerouted_fraction"] for row in rows] == [0, 0, 0]


@pytest.mark.gpu
@pytest.mark.vllm
def test_vllm_and_the_fused_dispatcher_agree_over_several_syncs_with_routing_replayed(config, model_folder, tmp_path):
    split = ("trainer.parallelism.ep=2", "actors.trainer.procs=2", "trainer.backend.dispatcher=fused")
    sampling = ("policy.engine=vllm", "max_policy_age=0", "max_res_tokens=64", "group_size=8")
    model = f"model={model_folder('qwen3_moe')}"
    rows = Command(config, tmp_path, model, *split, *sampling, REPLAY).finish().metrics()[1:]
    assert len(rows) == 5 and rows[-1]["rl_trainer/kl"] > 1e-3
    assert max(row["rl_trainer/gen_kl_error"] for row in rows) < 2e-3
    # In bfloat16 some choices differ; with experts of the wrong tokens, most would.
    assert 0 < max(row["moe/rerouted_fraction"] for row in rows) < 0.15


@pytest.mark.vllm
def test_replicas_of_vllm_train_on_policy_and_stay_on_loopback(config, tmp_path):
    overrides = ("policy.engine=vllm", "services.policy.num_replicas=2", "max_policy_age=0", "steps=20")
    with Command(config, tmp_path, *overrides, "policy.sampling_params.temperature=0.7") as run:
        run.wait_for_step(1)
        assert not listening_beyond_loopback(run.pids())
        run.finish()
    assert max(row["rl_trainer/gen_kl_error"] for row in run.metrics()[1:]) < (2e-3 if usable_gpus() else 1e-6)
