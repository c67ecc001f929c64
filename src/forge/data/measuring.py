"""Measures a run's data before it starts, in a process of its own, as the controller does without transformers."""

import asyncio
import heapq
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from forge.config.keys import AUTO
from forge.config.schema import Config, TrainingConfig
from forge.data.lengths import Lengths, text_bytes
from forge.data.prompts import prompt_encoder, read_held_out
from forge.data.rows import HEAD_ROWS, read_rows
from forge.data.tokenizer import hide_torch_from_transformers, load_tokenizer
from forge.data.turns import describe_tools
from forge.errors import InputError
from forge.observability.metrics import Records, metric_scope
from forge.workers.pool import WorkerLost, WorkerPool

# So many of the training rows with the most text are tokenised, and so much text: a second or two of work.
_ROWS, _BYTES = 2048, 4_000_000


@dataclass(frozen=True)
class Measured:
    training: int
    """The tokens of the longest prompt that the model can hold. 0 if the config has its own `max_req_tokens`."""
    held_out: int
    reasons: bool
    """The chat template has a place for reasoning."""


def measure(config: Config, tokenizer_folder: str, context: int) -> Measured:
    return in_a_worker(partial(_Measurer, config, tokenizer_folder), config, "measure", context)


def in_a_worker(make: Callable[[], Any], config: TrainingConfig, method: str, *arguments: Any) -> Any:
    """Call a method of what `make` gives, in a new process."""

    async def call() -> Any:
        pool = WorkerPool(partial(_Refusing, make), 1, config.stall_timeout_s, "stall_timeout_s")
        await pool.start()
        try:
            with metric_scope(Records()):  # The dataset actor will record the same.
                return await pool.call("call", method, *arguments)
        except WorkerLost as loss:
            return InputError(f"the data could not be measured: {loss}")
        finally:
            await pool.close()

    if isinstance(result := asyncio.run(call()), InputError):
        raise result
    return result


class _Refusing:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._make(), method)(*arguments)
        except InputError as error:
            return error


class _Measurer:
    def __init__(self, config: Config, tokenizer_folder: str) -> None:
        self._config, self._tokenizer_folder = config, tokenizer_folder
        if not config.environment.tools:  # The user's tools may load a model.
            os.environ["TRANSFORMERS_VERBOSITY"] = "error"
            hide_torch_from_transformers()

    def measure(self, context: int) -> Measured:
        config = self._config
        tokenizer = load_tokenizer(self._tokenizer_folder, config.chat_template)
        encode = prompt_encoder(
            config, tokenizer, describe_tools(tokenizer, config.environment, config.chat_template_kwargs)
        )
        training = self._longest(Lengths(encode, context - 1)) if config.max_req_tokens == AUTO else 0
        held_out = max((len(ids) for _, ids in read_held_out(config, encode, context)), default=0)
        reasons = any(word in str(tokenizer.chat_template) for word in ("think", "reasoning"))
        return Measured(training, held_out, reasons)

    def _longest(self, lengths: Lengths) -> int:
        source, longest, spent = self._config.dataset, 0, 0
        rows = islice(read_rows(source), HEAD_ROWS if source.streaming else None)
        for row in heapq.nlargest(_ROWS, filter(lengths.may_fit, rows), key=text_bytes):
            with suppress(InputError):  # The dataset actor says what is wrong with a row.
                longest = max(longest, len(lengths.fitting(row) or ()))
            if longest and (spent := spent + text_bytes(row)) > _BYTES:
                break
        return longest
