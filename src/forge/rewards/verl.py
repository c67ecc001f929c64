"""The arguments with which verl 0.9 calls a `compute_score`: for one response, or for a batch."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forge.rewards.functions import Problem, Response

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_ARGUMENTS = tuple(f"{name}s" for name in ARGUMENTS)
OTHER_NAMES = ("model_output", "predict_str")
"""For `solution_str`, in those of verl's graders that it calls by position."""


def is_compute_score(parameters: Collection[str]) -> bool:
    if {"response", "completions"} & {*parameters}:
        return False
    by_position = "ground_truth" in parameters and any(name in parameters for name in OTHER_NAMES)
    return by_position or "solution_str" in parameters or "solution_strs" in parameters


def arguments(problem: "Problem", response: "Response") -> dict[str, Any]:
    """Data without verl's columns has its path as the `data_source`, and each row as the `extra_info`."""
    extra_info = deepcopy(problem.columns.get("extra_info", problem.columns) or {})
    if isinstance(extra_info, Mapping):
        turns = 1 + len(response.messages) if response.messages else 2  # verl counts the prompt as one.
        extra_info = {**extra_info, "num_turns": turns, "rollout_reward_scores": {}}
    source = problem.columns.get("data_source", problem.data_source)
    return dict(zip(ARGUMENTS, (source, response.text, problem.target, extra_info), strict=True))


def batch_arguments(problem: "Problem", responses: Sequence["Response"]) -> dict[str, Any]:
    each = [arguments(problem, response) for response in responses]
    return {f"{name}s": [one[name] for one in each] for name in ARGUMENTS}
