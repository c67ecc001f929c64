"""The report names the bottleneck, and advises only what would help that run."""

import re
from dataclasses import replace

import pytest

from forge.cluster.hosts import Gpu, Host
from forge.config.loading import load_config
from forge.observability.report import summarise
from forge.planning.placement import place
from forge.run.folder import RunFolder
from tests.observability.runs import LAUNCHED, ROLLOUTS, TRAINING, step_spans, write_lines

TURN, CALL = "environment_perf/turn", "policy_perf/generate"
TRUNCATED, LENGTH = "policy/generate/truncated_fraction", "policy/generate/avg_tokens_generated"
TOOLS, LARGE = "environment.tools=[calculator]", "prompts_per_step=64"
FROZEN = f"{ROLLOUTS}/reference_model_calculate_logprobs"


@pytest.fixture
def timeline(tmp_path):
    """The timeline of a run of one step, with a real config that is placed on a host with `gpus`."""

    def report(spans, overrides="", gpus=0, metrics=None):
        base = "model=tiny dataset.path=task:last_word rewards=[last_word] max_res_tokens=1000"
        config = load_config("/dev/null", f"{base} output_dir={tmp_path / 'run'} {overrides}".split())
        host = replace(Host.here(), cores=16, gpus=tuple(Gpu(str(index), "", 0) for index in range(gpus)))
        folder = RunFolder(config)
        folder.write_placement(config, place(config, replace(host, packages=frozenset({"vllm"}))))
        folder.release()
        write_lines(tmp_path / "run/timeline.jsonl", [{"launched": LAUNCHED, "spans": spans}])
        write_lines(tmp_path / "run/metrics.jsonl", [{"step": 1, **(metrics or {})}])
        return summarise(tmp_path / "run", "run")["timeline"]

    return report


def slow(phase):
    """A step that spends most of its time in one phase, and an eighth or more in training."""
    if phase in ("generation", "rewards", "training"):
        return step_spans(1, 0, **{"training": 2, phase: 8})
    if phase == TURN:
        return [*slow("generation"), [CALL, 1, 0, 1], [TURN, 1, 1, 8]]
    return [[phase, 1, 0, 8], [f"{TRAINING}/waiting_for_buffer", 1, 0, 8], [f"{TRAINING}/train_step", 1, 8, 10]]


def trained(tokens):
    return {"rl_trainer/tokens_per_s": tokens / 8, "rl_trainer_perf/step/total_duration_avg_s": 8}


def turns(environment, policy):
    return {f"{TURN}/total_duration_avg_s": environment, f"{CALL}/total_duration_avg_s": policy}


HUNG = turns(1, 1) | {f"{TURN}/total_duration_max_s": 30.1, "environment/count_errors": 1}
TAIL = {TRUNCATED: 0.02, LENGTH: 100}
AGE_0, MICROBATCH = "max_policy_age=0", "trainer.max_tokens_per_microbatch"
STEP_OF_10_S = {"main_perf/step/total_duration_avg_s": 10}

# The slow phase, overrides, GPUs, metrics, and how each piece of advice starts.
CASES = {
    "the quick start": ("training", "", 0, trained(450), []),
    "a micro-batch that no step fills": ("training", f"{MICROBATCH}=512", 0, trained(450), []),
    "a small micro-batch": ("training", f"{MICROBATCH}=512", 0, trained(5000), [f"Set {MICROBATCH}=auto"]),
    "a micro-batch that is large enough": ("training", f"{MICROBATCH}=8192", 1, trained(1e5), []),
    "a micro-batch that was split": (
        "training", f"{MICROBATCH}=512", 1, trained(5000) | {"faults/count_microbatch_splits": 1}, [],
    ),
    "ranks on a CPU": ("training", "", 0, trained(1e5), []),
    "ranks with every GPU in use": ("training", "", 2, trained(1e5), []),
    "ranks with too few tokens": ("training", "", 4, trained(450), []),
    "ranks with idle GPUs": ("training", "", 4, trained(1e5), ["Raise actors.trainer.procs from 1: its host has 2"]),
    "a trainer kept off the GPU": (
        "training", "actors.trainer.with_gpus=false", 2, {}, ["Set actors.trainer.with_gpus=auto"],
    ),
    "a slow environment": (TURN, f"{TOOLS} {LARGE}", 4, turns(7, 1) | TAIL, []),
    "a slow environment at age 0": (TURN, f"{TOOLS} {AGE_0}", 0, turns(7, 1), ["Set max_policy_age=1"]),
    "an environment that hangs": (TURN, TOOLS, 0, HUNG, ["Lower environment.timeout_s from 30"]),
    "an environment that fails in time": (TURN, f"{TOOLS} environment.timeout_s=60", 0, HUNG, []),
    "age 0 on two GPUs": ("generation", AGE_0, 2, {}, ["Set max_policy_age=1"]),
    "age 1 on two GPUs": ("generation", "", 2, {}, []),
    "age 0 on one GPU": ("generation", AGE_0, 1, {}, []),
    "age 0 on the same CPUs": ("generation", AGE_0, 0, {}, []),
    "age 0 with a policy that pauses": ("rewards", f"{AGE_0} policy.pause_for_training=true", 1, {}, []),
    "age 0 with slow rewards": ("rewards", AGE_0, 0, {}, ["Set max_policy_age=1"]),
    "replicas on a CPU": ("generation", LARGE, 0, {}, []),
    "replicas with few episodes": ("generation", "", 4, {}, []),
    "replicas with idle GPUs": ("generation", LARGE, 4, {}, ["Raise services.policy.num_replicas from 1"]),
    "the embedded engine on a GPU": ("generation", "policy.engine=torch", 1, {}, ["Set policy.engine=vllm"]),
    "a decode batch that no step fills": ("generation", "policy.max_batch_size=32", 0, {}, []),
    "a small decode batch": ("generation", "policy.max_batch_size=8", 0, {}, ["Set policy.max_batch_size=auto"]),
    "a length that no response reaches": ("generation", "", 0, TAIL | {TRUNCATED: 0}, []),
    "a length that many responses need": ("generation", "", 0, TAIL | {TRUNCATED: 0.2}, []),
    "a long tail": ("generation", "", 0, TAIL, ["Lower max_res_tokens from 1,000"]),
    "slow rewards": ("rewards", LARGE, 4, {}, []),
    "rewards that hang": ("rewards", "", 0, {"reward/evaluate_response/count_timeouts": 1}, ["Mend the reward"]),
    "a reference": (FROZEN, "loss.beta=0.1", 0, {}, ["Set loss.beta=0"]),
    "a reference with idle GPUs": (
        FROZEN, "loss.beta=0.1", 4, {}, ["Raise services.ref_model.num_replicas", "Set loss.beta=0"],
    ),
    "no reference": (FROZEN, "", 4, {}, []),
    "evaluations": ("main_perf/evaluation", "", 0, {}, ["Raise eval.every from 10"]),
    "no evaluation between steps": ("main_perf/evaluation", "eval.every=0", 0, {}, []),
    "checkpoints by the step": (
        "checkpoint_perf/copy", "checkpoint.every=1", 0, STEP_OF_10_S, ["Raise checkpoint.every from 1"],
    ),
    "checkpoints by the clock": ("checkpoint_perf/copy", "", 0, STEP_OF_10_S, ["Raise checkpoint.every_minutes"]),
    "weights in shared memory": (f"{TRAINING}/push_weights", "", 0, {}, []),
    "weights in files": (
        f"{TRAINING}/push_weights", "weight_sync.transport=dcp", 0, {}, ["Set weight_sync.transport=shared_memory"],
    ),
}  # fmt: skip


@pytest.mark.parametrize(("phase", "overrides", "gpus", "metrics", "expected"), CASES.values(), ids=CASES)
def test_advice_is_only_what_would_help(timeline, phase, overrides, gpus, metrics, expected):
    advice = timeline(slow(phase), overrides, gpus, metrics)["advice"]
    assert len(advice) == len(expected) and all(map(str.startswith, advice, expected)), advice


def test_overlap_is_not_advised_where_training_is_too_short_to_hide_a_wait(timeline):
    assert not timeline(step_spans(1, 0, rewards=50), AGE_0)["advice"]


@pytest.mark.parametrize(
    ("calls", "waits", "means", "environment"),
    [
        ([(0, 8)], [(0, 8)], (7, 1), 0.7),
        ([(0, 8)], [(0, 8)], (1, 7), 0.1),
        ([(0, 1)], [(0, 8)], (0.1, 0.1), 0.75),
        ([(0, 1), (4, 5)], [(1, 4), (5, 8)], (3, 1), 0.6),
    ],
    ids=["overlapping slow turns", "overlapping slow calls", "one straggler", "in rounds"],
)
def test_a_rollouts_time_is_split_between_the_environment_and_generation(timeline, calls, waits, means, environment):
    spans = [*step_spans(1, 0, generation=8), *([CALL, 1, *one] for one in calls), *([TURN, 1, *one] for one in waits)]
    found = timeline([*spans, [CALL, 2, 0, 10], [TURN, 2, 0, 10]], TOOLS, metrics=turns(*means))
    expected = {"environment": environment, "generation": 0.8 - environment, "rewards": 0.1, "training": 0.1}
    assert found["shares"] == pytest.approx(expected)
    assert found["bottleneck"].startswith("Waiting for " + ("the environment" if environment > 0.4 else "generation"))
    assert found["bottleneck"].endswith("A turn takes {} s in the environment and {} s in the policy.".format(*means))


def test_turns_that_were_not_timed_are_not_blamed_on_generation(timeline):
    found = timeline(slow("generation"), f"{TOOLS} {LARGE}", gpus=4)
    assert found["bottleneck"].startswith("Waiting for rollouts") and not found["advice"]


def test_calls_without_a_step_still_count_as_generation(timeline):
    found = timeline([*slow("generation"), [CALL, 0, 0, 8], [TURN, 1, 0, 8]], TOOLS, metrics=turns(1, 7))
    assert found["bottleneck"].startswith("Waiting for generation")


def judge(limit):
    return {"fn": "judge", "options": {"max_concurrency": limit}}


LOADING, EVALUATION = f"{TRAINING}/data_loading", "main_perf/evaluation"
ONE_REWARD_ACTOR = {"rewards": ["my.py:slow"], "services": {"reward_actor": {"num_replicas": 1}}}
RETRIES = {"reward/evaluate_response/judge/count_retries": 8}
SETS = {"every": 1, "sets": {"hard": {"every": 2}, "dropped": None}}
# The slow phase, the config, metrics, and a pattern for the bottleneck with its advice.
OTHER_CASES = {
    "a teacher": (FROZEN, {"teacher": "large"}, {}, "Waiting for the teacher [^.]*."),
    "SFT": (LOADING, {}, {}, "Waiting for batches is [^.]*."),
    "DPO": (LOADING, {}, {"reference_perf/forward/total_duration_avg_s": 8}, "[^.]* reference is [^.]*."),
    "a judge at its limit": ("rewards", {"rewards": [judge(8), "thinking"]}, {}, ".*Raise the judge's max_conc.*"),
    "a judge below its limit": ("rewards", {"rewards": [judge(16)]}, {}, "[^.]*."),
    "a judge that is refused": ("rewards", {"rewards": [judge(8)]}, RETRIES, "[^.]*.The judge's calls [^.]*."),
    "a judge beside a source's reward": (
        "rewards", {"rewards": [judge(8)], "dataset": {"sources": [{"rewards": ["my.py:slow"]}]}}, {}, "[^.]*.",
    ),
    "a reward at its limit": ("rewards", ONE_REWARD_ACTOR | {"reward_concurrency": 8}, {}, ".*Raise reward_conc.*"),
    "a reward below its limit": ("rewards", ONE_REWARD_ACTOR | {"reward_concurrency": 16}, {}, "[^.]*."),
    "agents at their limit": (TURN, {"agent": "a.py:b", "environment": {"max_episodes": 8}}, {}, ".*max_episodes.*"),
    "agents below their limit": (TURN, {"agent": "a.py:b", "environment": {"max_episodes": 16}}, {}, "[^.]*."),
    "a set with its own period": (EVALUATION, {"eval": SETS}, {}, ".*Raise eval.sets.hard.every from 2."),
    "unknown devices": ("generation", {"max_policy_age": 0}, {}, "Waiting for generation [^.]*."),
}  # fmt: skip


@pytest.mark.parametrize(("phase", "config", "metrics", "pattern"), OTHER_CASES.values(), ids=OTHER_CASES)
def test_advice_without_a_placement_follows_from_the_config(tmp_path, phase, config, metrics, pattern):
    write_lines(tmp_path / "config.yaml", [{"steps": 20, "prompts_per_step": 4, "group_size": 4} | config])
    write_lines(tmp_path / "timeline.jsonl", [{"launched": LAUNCHED, "spans": slow(phase)}])
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, **metrics}])
    found = summarise(tmp_path, "run")["timeline"]
    assert re.fullmatch(pattern, found["bottleneck"] + "".join(found["advice"]))
