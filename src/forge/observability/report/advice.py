"""Names a run's bottleneck, and advises only the changes that its config, devices and metrics show would help."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from forge.observability.report.facts import CALL_SECONDS, TURN_SECONDS, RunFacts
from forge.observability.report.sampling import finite
from forge.observability.run_files import Row

# Overlapping a wait with training saves at most the trainer's share of the time, which must be worth stale samples.
_WORTH_OVERLAPPING = 0.1
# A pass of fewer tokens leaves a device partly idle.
_BUSY_GPU_TOKENS, _BUSY_CPU_TOKENS = 4096, 1024
# A decode step of fewer sequences takes about as long as one of half as many.
_BUSY_DECODE_BATCH = 64
_LEAST_AUTO_BATCH = 256
# Responses have a long tail if few reach the limit, and their mean is far below it.
_TAIL_RESPONSES, _TAIL_MEAN = 0.1, 0.25
_JUDGE_CONCURRENCY = 256  # Its default.
# With more retries for each answer, a judge's server is the limit.
_RETRIED = 0.05
_MODEL_ROLES = {
    "generation": "policy",
    "weights": "policy",
    "reference": "ref_model",
    "teacher": "teacher",
    "rewards": "reward_model",
}


def bottleneck(facts: RunFacts, shares: dict[str, float]) -> Row:
    """A sentence on the largest of the `shares` of the trainer's time, and a list of advice, which may be empty."""
    if not shares:
        return {"bottleneck": None, "advice": []}
    cause = max(shares, key=shares.__getitem__)
    subject, advisers = _CAUSES[cause]
    if cause == "loading" and facts.values("reference_perf/forward/total_duration_avg_s"):
        subject, advisers = "Waiting for batches and their reference", [partial(_more_gpus, "ref_model")]
    sentence = f"{subject} is the bottleneck, at {shares[cause]:.0%} of the time."
    if cause in ("environment", "generation") and (turn := facts.mean(TURN_SECONDS)):
        sentence += f" A turn takes {turn:.3g} s in the environment and {facts.mean(CALL_SECONDS):.3g} s in the policy."
    advice = [text for adviser in advisers for text in adviser(facts)]
    if shares.get("training", 0) >= _WORTH_OVERLAPPING and _could_overlap(facts, cause):
        advice.insert(0, "Set max_policy_age=1, so that the trainer works meanwhile, on samples one version old.")
    return {"bottleneck": sentence, "advice": advice}


def _could_overlap(facts: RunFacts, cause: str) -> bool:
    if facts.setting("max_policy_age") != 0 or facts.chosen("policy.pause_for_training") is True:
        return False
    if devices := facts.devices(_MODEL_ROLES.get(cause, "")):
        return not devices & facts.devices("trainer")  # Roles on one device take turns, whatever the age.
    return cause in ("environment", "rewards")


def _episodes(facts: RunFacts) -> float:
    """The number of episodes in a step."""
    return facts.number("prompts_per_step") * facts.number("group_size")


def _more_gpus(role: str, facts: RunFacts, has_work: bool = True) -> Iterator[str]:
    """`has_work`: there is enough of it to keep more GPUs busy."""
    section = f"actors.{role}" if role == "trainer" else f"services.{role}"
    if not (idle := facts.idle_gpus(role)) or idle < facts.number(f"{section}.procs"):
        return
    reason = f"its host has {idle} idle GPU{'s' * (idle > 1)}"
    if not facts.has_gpus(role):
        if facts.setting(f"{section}.with_gpus") is False:
            yield f"Set {section}.with_gpus=auto: the role runs on a CPU, and {reason}."
    elif has_work:
        key = f"{section}.{'procs' if role == 'trainer' else 'num_replicas'}"
        yield f"Raise {key} from {facts.number(key):.0f}: {reason}."


def _trainer(facts: RunFacts) -> Iterator[str]:
    ranks = (facts.number("actors.trainer.procs") or 1) * (facts.number("actors.trainer.hosts") or 1)
    tokens = facts.mean("rl_trainer/tokens_per_s") * facts.mean("rl_trainer_perf/step/total_duration_avg_s")
    tokens /= ranks * (facts.number("updates_per_batch") or 1)
    yield from _more_gpus("trainer", facts, tokens >= 2 * _BUSY_GPU_TOKENS)
    limit = facts.number(key := "trainer.max_tokens_per_microbatch")
    is_small = 0 < limit < (_BUSY_GPU_TOKENS if facts.has_gpus("trainer") else _BUSY_CPU_TOKENS)
    if is_small and tokens >= 2 * limit and not facts.mean("faults/count_microbatch_splits"):
        yield f"Set {key}=auto: a rank's {tokens:,.0f} tokens a step go in passes of {limit:,.0f}."


def _policy(facts: RunFacts) -> Iterator[str]:
    replicas = facts.number("services.policy.num_replicas") or 1
    in_flight = _episodes(facts) * (facts.number("max_policy_age") + 1) / replicas
    is_busy = in_flight >= max(_BUSY_DECODE_BATCH, 2 * facts.number("group_size"))  # A group stays on one replica.
    yield from _more_gpus("policy", facts, is_busy)
    if facts.has_gpus("policy") and facts.chosen("policy.engine") == "torch":
        how = "Install vLLM" if facts.setting("policy.engine") == "auto" else "Set policy.engine=vllm"
        yield f"{how}, which is faster on a GPU than the embedded engine."
    if facts.is_multi_turn:  # Episodes are then not all at the policy, and the limit of tokens spans their turns.
        return
    limit = facts.number("policy.max_batch_size")
    if 0 < limit < min(in_flight, _LEAST_AUTO_BATCH) and not facts.mean("policy/generate/count_preemptions"):
        yield f"Set policy.max_batch_size=auto: a replica decodes only {limit:,.0f} of its {in_flight:,.0f} episodes."
    limit, length = facts.number("max_res_tokens"), facts.mean("policy/generate/avg_tokens_generated")
    share = facts.mean(truncated := "policy/generate/truncated_fraction")
    if _in_most_steps(facts.values(truncated)) and share <= _TAIL_RESPONSES and length <= _TAIL_MEAN * limit:
        yield (
            f"Lower max_res_tokens from {limit:,.0f}, if you can truncate more: steps wait for the {share:.1%} of "
            f"responses that reach it, and the mean is {length:,.0f}."
        )


def _in_most_steps(values: list[float] | list[bool]) -> bool:
    return sum(map(bool, values)) > len(values) / 2


def _environment(facts: RunFacts) -> Iterator[str]:
    limit, longest = facts.number("environment.timeout_s"), facts.values("environment_perf/turn/total_duration_max_s")
    failures = facts.mean("environment/count_errors") + facts.mean("environment/count_tool_errors")
    if (
        failures
        and facts.mean(TURN_SECONDS) < limit / 2
        and _in_most_steps([limit <= one < 2 * limit for one in longest])
    ):
        yield f"Lower environment.timeout_s from {limit:g}, or mend what hangs: most steps wait that long."


def _admission(facts: RunFacts) -> Iterator[str]:
    if 0 < (limit := facts.number("environment.max_episodes")) < (episodes := _episodes(facts)):
        yield f"Raise environment.max_episodes from {limit:,.0f}, if more can run: a step has {episodes:,.0f}."


def _rewards(facts: RunFacts) -> Iterator[str]:
    if _in_most_steps(facts.values("reward/evaluate_response/count_timeouts")):
        yield "Mend the reward that times out: most steps wait for a call that does."
        return
    lists = [facts.setting("rewards"), *(source.get("rewards") for source in facts.setting("dataset.sources") or ())]
    entries = [one if isinstance(one, dict) else {"fn": one} for own in lists for one in own or ()]
    # The other built-in rewards are quick.
    slow = [one for one in entries if one.get("model") or re.search(r":|^judge$|^math$", str(one.get("fn")))]
    if len(slow) != 1:  # Rewards are timed together, so nothing tells which of several it is.
        return
    (reward,), episodes = slow, _episodes(facts)
    if reward.get("model"):
        yield from _more_gpus("reward_model", facts, _has_groups_for_more("reward_model", facts))
    elif reward["fn"] == "judge":
        limit = finite((reward.get("options") or {}).get("max_concurrency")) or _JUDGE_CONCURRENCY
        if facts.mean(f"reward/evaluate_response/{reward.get('name') or 'judge'}/count_retries") > _RETRIED * episodes:
            yield "The judge's calls are often tried again: see that its server takes this load."
        elif limit < episodes:
            yield f"Raise the judge's max_concurrency from {limit:,.0f}: a step has {episodes:,.0f} answers."
    elif reward["fn"] != "math":
        limit = facts.number("reward_concurrency")
        if 0 < limit * facts.number("services.reward_actor.num_replicas") < episodes:
            yield f"Raise reward_concurrency from {limit:,.0f}, if its calls wait: a step has {episodes:,.0f} answers."


def _has_groups_for_more(role: str, facts: RunFacts) -> bool:
    return facts.number("prompts_per_step") > facts.number(f"services.{role}.num_replicas")


def _frozen_model(role: str, facts: RunFacts) -> Iterator[str]:
    yield from _more_gpus(role, facts, _has_groups_for_more(role, facts))
    if role == "ref_model":
        yield "Set loss.beta=0, if the run can do without its KL penalty: no reference then runs."


def _evaluation(facts: RunFacts) -> Iterator[str]:
    sets = {name: own for name, own in (facts.setting("eval.sets") or {}).items() if own}
    keys = [f"eval.sets.{name}.every" if "every" in own else "eval.every" for name, own in sets.items()]
    keys += ["eval.every"] if facts.setting("eval.path") or not sets else []
    if in_use := [key for key in keys if 0 < facts.number(key) < facts.number("steps")]:
        key = min(in_use, key=facts.number)
        yield f"Raise {key} from {facts.number(key):.0f}."


def _checkpoints(facts: RunFacts) -> Iterator[str]:
    step_minutes = facts.mean("main_perf/step/total_duration_avg_s") / 60
    periods = {"checkpoint.every": step_minutes, "checkpoint.every_minutes": 1}
    if in_use := [key for key in periods if facts.number(key)]:
        key = min(in_use, key=lambda key: facts.number(key) * periods[key])
        yield f"Raise {key} from {facts.number(key):g}."


def _weights(facts: RunFacts) -> Iterator[str]:
    hosts, transport = facts.hosts("trainer") | facts.hosts("policy"), facts.chosen("weight_sync.transport")
    if len(hosts) == 1 and transport != "shared_memory":
        yield "Set weight_sync.transport=shared_memory: the trainer and the policy are on one host."
    elif len(hosts) > 1 and transport == "dcp":
        yield "Install TorchStore and set weight_sync.transport=torchstore: the weights now go through files."


def _restarts(facts: RunFacts) -> Iterator[str]:
    if facts.mean("faults/count_restarts"):
        yield "Roles were restarted in this time; Faults says why."


_CAUSES: dict[str, tuple[str, list[Callable[[RunFacts], Iterator[str]]]]] = {
    "training": ("Training", [_trainer]),
    "checkpoint": ("Copying checkpoints", [_checkpoints]),
    "data": ("Waiting for prompts", []),
    "loading": ("Waiting for batches", []),
    "rollouts": ("Waiting for rollouts", []),
    "generation": ("Waiting for generation", [_policy, _admission]),
    "environment": ("Waiting for the environment", [_environment, _admission]),
    "rewards": ("Waiting for rewards", [_rewards]),
    "reference": ("Waiting for the reference", [partial(_frozen_model, "ref_model")]),
    "teacher": ("Waiting for the teacher", [partial(_frozen_model, "teacher")]),
    "evaluation": ("Evaluation", [_evaluation]),
    "weights": ("Moving weights", [_weights]),
    "other": ("Time outside every timer", [_restarts]),
}
