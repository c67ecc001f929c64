"""A data set's prompts as a run sees them: measured, checked, and in a seeded order without end.

The data is measured before the run starts, in a process of its own, as the controller does without transformers.
"""

import asyncio
import heapq
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import xxhash

from forge.config import snapshot
from forge.config.keys import AUTO, given
from forge.config.model import ModelSpec
from forge.config.schema import Config, DatasetConfig, TrainingConfig
from forge.data.image_cells import images_in
from forge.data.lengths import IMAGE_COST, Lengths, text_bytes
from forge.data.rows import HEAD_ROWS, Row, RowCache, read_rows
from forge.data.tokenizer import (
    Tools,
    checked_prompts,
    describe_tools,
    encode_prompt,
    hide_torch_from_transformers,
    load_run_tokenizer,
)
from forge.errors import InputError
from forge.observability import Reduce, notice, record_metric
from forge.observability.metrics import Records, metric_scope
from forge.workers import WorkerLost, WorkerPool, in_process

_LISTED_UP_TO = 1 << 16
_ROUNDS = 6

# So many of the training rows with the most text are tokenised, and so much text: a second or two of work.
_ROWS, _BYTES = 2048, 4_000_000
_GENERATED_ROWS = 128


def permuted(place: int, size: int, seed: str) -> int:
    """What a shuffle of `range(size)` has at `place`."""
    if size <= _LISTED_UP_TO:
        return _shuffled(size, seed)[place]
    # A Feistel network permutes the numbers of 2 * half bits. Applying it until one is in range permutes the range.
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = place >> half, place & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (xxhash.xxh64_intdigest(f"{seed}/{turn}/{right}".encode()) & mask)
        if (place := left << half | right) < size:
            return place


@lru_cache(4)
def _shuffled(size: int, seed: str) -> list[int]:
    order = list(range(size))
    random.Random(seed).shuffle(order)
    return order


class PromptSet:
    def __init__(
        self,
        config: DatasetConfig,
        tokenizer: Any,
        max_tokens: int,
        seed: int | str,
        vocabulary: int | None = None,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Load the rows whose prompts have at most `max_tokens` after templating, all below `vocabulary`."""

        def encode(row: Row) -> tuple[int, ...]:
            return _checked(encode_prompt(tokenizer, row, config.system_prompt, tools, variables), row, vocabulary)

        self._config = config
        self._seed = seed
        self._lengths = Lengths(encode, max_tokens)
        self._rows = RowCache()
        self._warned = False
        self._failure: InputError | None = None
        rows = read_rows(config)
        self._stream = rows if config.streaming else None
        head = islice(rows, HEAD_ROWS if self._stream else None)
        self._rows.extend(
            self._lengths.noting(checked_prompts(tokenizer, head, config.system_prompt, tools, variables))
        )
        self._loaded = len(self._rows)
        # Only tokenising shows whether a prompt has one of the ids that the model lacks.
        self._kept = self._lengths.sift(self._rows, bool(vocabulary and len(tokenizer) > vocabulary))

    def __len__(self) -> int:
        """The prompts of an epoch. For a stream, those read so far."""
        return len(self._kept) + len(self._rows) - self._loaded

    @property
    def span(self) -> int:
        """How many positions are shuffled together: an epoch, or a stream's window. Unlike `len`, it never changes."""
        return HEAD_ROWS if self._stream and self._loaded == HEAD_ROWS else len(self)

    def at(self, position: int) -> tuple[Row, tuple[int, ...]]:
        """The prompt at a position of the run. Each epoch holds every row once; there is no cursor to save."""
        # A stream's first epoch is shuffled a window at a time, as its end is not known.
        start = position - position % HEAD_ROWS
        self._read_up_to(start + HEAD_ROWS)
        epoch, offset = divmod(position, len(self))
        if self._config.streaming and not epoch:
            size, seed = min(HEAD_ROWS, len(self) - start), f"{self._seed}/0/{start}"
        else:
            start, size, seed = 0, len(self), f"{self._seed}/{epoch}"
        row = self._row(start + permuted(offset - start, size, seed) if self._config.shuffle else offset)
        # A row that was not measured at load gives its place to a seeded draw, so that no other position moves.
        draws = random.Random(f"{self._seed}/instead/{position}")
        while not (token_ids := self._usable(row)):
            row = self._row(draws.randrange(start + size))
        return row, token_ids

    def _row(self, index: int) -> Row:
        kept = len(self._kept)
        return self._rows[self._kept[index] if index < kept else index - kept + self._loaded]

    def _usable(self, row: Row) -> tuple[int, ...] | None:
        try:
            if token_ids := self._lengths.fitting(row):
                return token_ids
            cause = f"{row.source}: the prompt is longer than max_req_tokens"
        except InputError as error:
            cause = str(error)
        record_metric("dataset/sample/count_skipped", 1, Reduce.SUM)
        if not self._warned:
            notice(f"{cause}. Another takes its place; dataset/sample/count_skipped counts such prompts")
        self._warned = True
        return None

    def _read_up_to(self, count: int) -> None:
        if self._stream and len(self) < count:
            if self._failure:  # A stream that has failed must not look as if it had ended.
                raise self._failure
            try:
                self._rows.extend(islice(self._stream, count - len(self)))
                require_unchanged(self._config)
            except InputError as error:
                self._failure = error
                raise


def require_unchanged(source: DatasetConfig) -> None:
    """Call it after reading more of training data that is open."""
    for version in snapshot.current().data:
        version.require_unchanged(source.path, is_open=True)


def with_system_prompt(row: Row, source: DatasetConfig) -> Row:
    return replace(row, system=row.system or source.system_prompt)


def prompt_encoder(config: Config, tokenizer: Any, tools: Tools | None) -> Callable[[Row], tuple[int, ...]]:
    """For rows `with_system_prompt`."""
    return lambda row: encode_prompt(tokenizer, row, None, tools, config.chat_template_kwargs)


def _first_rows(source: DatasetConfig, limit: int | None) -> Iterator[Row]:
    return (with_system_prompt(row, source) for row in islice(read_rows(source), limit))


def read_held_out(
    config: Config, name: str, encode: Callable[[Row], tuple[int, ...]], positions: int, vocabulary: int | None = None
) -> list[tuple[Row, tuple[int, ...]]]:
    """A held-out set's prompts, with none left out. Each must leave the model's `positions` room for an answer."""
    lengths, prompts = Lengths(encode, positions - 1), []
    for row in _first_rows(config.eval_source(name), given(config.eval.of(name).max_prompts, None)):
        if (token_ids := lengths.fitting(row)) is None:
            raise InputError(
                f"{row.source}: the held-out prompt has {lengths.describe(row)}, and the model only {positions} "
                "positions; shorten it, or take it out of the set"
            )
        prompts.append((row, _checked(token_ids, row, vocabulary)))
    return prompts


def _checked(token_ids: tuple[int, ...], row: Row, vocabulary: int | None) -> tuple[int, ...]:
    if not token_ids:
        raise InputError(f"{row.source}: the prompt has no tokens after templating")
    if vocabulary and max(token_ids) >= vocabulary:
        raise InputError(
            f"{row.source}: the tokenizer gives the id {max(token_ids)}, but the model has only "
            f"{vocabulary} tokens; they do not belong together"
        )
    return token_ids


@dataclass(frozen=True)
class Measured:
    training: int
    """The tokens of the longest prompt that the model can hold. 0 if the config has its own `max_req_tokens`."""
    held_out: int
    reasons: bool
    """The chat template has a place for reasoning."""
    is_partial: bool = False
    """Only the first training rows were read, of a stream or a generator."""


def measure(config: Config, spec: ModelSpec, context: int) -> Measured:
    return in_a_worker(partial(_Measurer, config, spec), config, "measure", context)


def in_a_worker(make: Callable[[], Any], config: TrainingConfig, method: str, *arguments: Any) -> Any:
    """Call a method of what `make` gives, in a new process."""
    if in_process.is_on:
        return getattr(make(), method)(*arguments)
    quiet = logging.getLogger("forge").hasHandlers()  # It shares the terminal, so it prints notices only if we do.

    async def call() -> Any:
        pool = WorkerPool(partial(_Refusing, make, quiet), 1, config.stall_timeout_s, "stall_timeout_s")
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
    def __init__(self, make: Callable[[], Any], quiet: bool) -> None:
        self._make = make
        if quiet:
            logging.getLogger("forge").addHandler(logging.NullHandler())

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._make(), method)(*arguments)
        except InputError as error:
            return error


class _Measurer:
    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self._config, self._spec = config, spec
        if not config.environment.in_use and spec.vision == "unused":  # Tools and processors may need torch.
            os.environ["TRANSFORMERS_VERBOSITY"] = "error"
            hide_torch_from_transformers()

    def measure(self, context: int) -> Measured:
        config = self._config
        tokenizer = load_run_tokenizer(self._spec, config.chat_template)
        tools = describe_tools(tokenizer, config.environment, config.chat_template_kwargs, config.tool_parser)
        encode = prompt_encoder(config, tokenizer, tools)
        sets = (read_held_out(config, name, encode, context) for name in config.eval.names)
        held_out, training = max((len(ids) for prompts in sets for _, ids in prompts), default=0), 0
        sources = [source for source in config.training_sources() if source.path]  # `forge eval` may be given none.
        if config.max_req_tokens == AUTO:
            training = max((self._longest(one, Lengths(encode, context - 1)) for one in sources), default=held_out)
        reasons = any(word in str(tokenizer.chat_template) for word in ("think", "reasoning"))
        return Measured(training, held_out, reasons, any(one.streaming or one.is_reasoning_gym for one in sources))

    def _longest(self, source: DatasetConfig, lengths: Lengths) -> int:
        longest = spent = 0
        rows = _first_rows(
            source, _GENERATED_ROWS if source.is_reasoning_gym else HEAD_ROWS if source.streaming else None
        )
        for row in heapq.nlargest(_ROWS, filter(lengths.may_fit, rows), key=_likely_size):
            with suppress(InputError):  # The dataset actor says what is wrong with a row.
                longest = max(longest, len(lengths.fitting(row) or ()))
            if longest and (spent := spent + text_bytes(row) + IMAGE_COST * len(images_in(row.prompt))) > _BYTES:
                break
        return longest


def _likely_size(row: Row) -> int:
    """In bytes of text. An image has up to a token for every few hundred pixels, and some hundreds at least."""
    return text_bytes(row) + sum(1000 + one.width * one.height // 200 for one in images_in(row.prompt))
