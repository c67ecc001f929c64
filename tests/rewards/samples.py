"""Rewards as users write them, and as they break them."""

import asyncio
import os
import random
import signal
import time

from forge import Reduce, record_metric


def length(prompt, response, target):
    return len(response)


async def with_column(response, bonus, missing=0.5):
    await asyncio.sleep(0)
    record_metric("mine/calls", 1, Reduce.SUM)
    return bonus + missing if response != "skip" else None


def with_alarm(response):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    return True


def misbehaves(response):
    print("noise on standard output")
    while response == "spin":
        pass
    if response == "crash":
        os.abort()
    return {"nan": float("nan"), "inf": float("inf"), "text": "1", "zero": 0, "one": 1}[response]


def as_number(response):
    return None if response == "None" else float(response)


def doubles_the_environment(environment_reward):
    return 2 * environment_reward


def chokes_on_odd_words(response):
    """Constant where it works, so its failures are all that there is to learn from."""
    return 1 / all(word[-1] not in "13579" for word in response.split())


def passes_unless_it_hangs(hangs):
    time.sleep(600 * hangs)
    return 1


def runs_a_program(response):
    return response != "" and os.system(f"echo $$ > {response}; exec sleep 600")


def constant(response):
    return 0.0


def broken(response):
    raise ZeroDivisionError("the grader is broken")


def even_words(response):
    record_metric("mine/calls", 1, Reduce.SUM)
    return sum(word[-1] in "02468" for word in response.split()) / 8


def slow_even_words(response):
    time.sleep(random.random() / 20)
    return even_words(response)


def unhurried(response):
    """Leaves a test the time to disturb a run between its steps."""
    time.sleep(0.01)
    return even_words(response)


def plain_arguments(token_ids, truncated, messages, scale, **others):
    return token_ids, truncated, messages, scale, others


def trl_arguments(completions, **kwargs):
    return {"completions": completions, **kwargs}


def trl_ids_only(completion_ids, level, target):
    return completion_ids, level, target


async def trl_schedule(prompts, completions, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("mine/group_size", len(prompts))
    log_extra("seen", completions)
    return [trainer_state.global_step / trainer_state.max_steps, *[None] * (len(completions) - 1)]


def trl_misbehaves(completions, **kwargs):
    if "crash" in completions:
        os.abort()
    if "scalar" in completions:
        return 1.0
    return [None if text == "None" else float(text) for text in completions if text != "short"]


def parts(response, reasoning_text, answer_text):
    return response, reasoning_text, answer_text


def with_metrics(response):
    import numpy as np

    details = {"pred": np.str_("18"), "steps": [1, 2], "vector": np.ones(2), "gap": float("nan"), "none": None}
    found = {"acc": np.bool_(response == "1")} | details
    return found if response == "no score" else found | {"score": as_number(response)}


def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    return data_source, solution_str, ground_truth, extra_info, kwargs


def verl_by_data_set(model_output, ground_truth, score=1.0):
    return score * (model_output == ground_truth), "details"


def verl_batched(data_sources, solution_strs, ground_truths, extra_infos):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [{"score": (text == truth) * info["level"], "known": source == "s"} for source, text, truth, info in rows]


def counts_words(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source.endswith("data.jsonl") and extra_info["prompt"]
    return {"score": (words := len(solution_str.split())), "doubled": 2 * words, "pred": solution_str}
