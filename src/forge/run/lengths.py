"""Settles the `auto` lengths from the model and the data alone, so that they are the same on all hardware."""

import math
import sys
from dataclasses import dataclass
from typing import Generic

from forge.config.keys import AUTO, given
from forge.config.model import ModelSpec
from forge.config.schema import SameConfig
from forge.data.prompts import Measured, measure
from forge.models.layer_sizes import Settings
from forge.planning.advice import changed
from forge.planning.workload import check_positions, context_length

ANSWER_TOKENS, REASONING_TOKENS = 1024, 8192
ASSUMED_PROMPT_TOKENS = 1024
_FEWEST_PROMPT_TOKENS, _UNIT = 256, 64
# Only the rows with the most text are tokenised, and of a stream or a generator only the first.
_HEADROOM, _STREAMS_HEADROOM = 1.25, 2


@dataclass(frozen=True)
class SettledLengths(Generic[SameConfig]):
    config: SameConfig
    max_tokens: int
    """The longest sequence of the run, which may be a held-out prompt's."""
    reasons: dict[str, str]


def settle_lengths(asked: SameConfig, settings: Settings, spec: ModelSpec | None) -> SettledLengths[SameConfig]:
    """`settings` are the model's config.json. With no `spec` the data is not read, and its prompts are assumed."""
    if not (config := asked.online):
        check_positions(asked, settings)
        return SettledLengths(asked, asked.batch_shape().longest, {})
    context = context_length(settings) or sys.maxsize
    shortest = {"max_req_tokens": given(config.max_req_tokens, 1), "max_res_tokens": given(config.max_res_tokens, 1)}
    check_positions(changed(config, shortest), settings)
    room = context - given(config.max_res_tokens, min(ANSWER_TOKENS, context // 2))
    found = Measured(0, 0, reasons=False)
    if spec and (config.eval.names or AUTO in (config.max_req_tokens, config.max_res_tokens)):
        found = measure(config, spec, context)

    prompt, response, reasons = config.max_req_tokens, config.max_res_tokens, {}
    if prompt == AUTO and spec:
        wanted = found.training * (_STREAMS_HEADROOM if found.is_partial else _HEADROOM)
        # Where no prompt fits, the dataset actor's refusal then names the model's own limit.
        rounded = math.ceil(wanted / _UNIT) * _UNIT if wanted or context == sys.maxsize else room
        prompt = min(max(_FEWEST_PROMPT_TOKENS, rounded), room)
        why = f"the longest prompt that the model can hold has {found.training}"
        if found.training > room:
            why = f"answers need the rest of the model's {context} positions, though a prompt has {found.training}"
        reasons["max_req_tokens"] = f"{prompt}, as {why}"
    elif prompt == AUTO:
        prompt = min(ASSUMED_PROMPT_TOKENS, room)
        reasons["max_req_tokens"] = f"{prompt}, assumed, as the data or the tokenizer cannot be read here"
    if response == AUTO:
        turns = config.environment.max_turns if "environment" in config.roles() else 1
        wanted = max(ANSWER_TOKENS * turns, REASONING_TOKENS * found.reasons)
        response = min(wanted, context - prompt)
        if response < wanted:
            why = f"the model has only {context} positions"
        elif found.reasons:
            why = "the model reasons"
        else:
            why = f"that is room for {turns} turns" if turns > 1 else "that is room for an answer"
        reasons["max_res_tokens"] = f"{response}, as {why}"
    settled = changed(asked, {"max_req_tokens": prompt, "max_res_tokens": response})
    return SettledLengths(settled, min(max(prompt, found.held_out) + response, context), reasons)
