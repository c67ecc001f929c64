"""A data set as a run sees it: checked, and in a seeded order without end."""

import random
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from forge.config import snapshot
from forge.config.keys import given
from forge.config.schema import Config, DatasetConfig
from forge.data.lengths import Lengths
from forge.data.order import permuted
from forge.data.rows import HEAD_ROWS, Row, eval_source, read_rows
from forge.data.spool import Spool
from forge.data.tokenizer import checked_prompts, encode_prompt
from forge.data.turns import Tools
from forge.errors import InputError
from forge.observability import Reduce, notice, record_metric


class PromptSet:
    def __init__(
        self,
        config: DatasetConfig,
        tokenizer: Any,
        max_tokens: int,
        seed: int,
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
        self._rows = Spool()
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
                snapshot.current().data.require_unchanged(self._config.path, is_open=True)
            except InputError as error:
                self._failure = error
                raise


def prompt_encoder(config: Config, tokenizer: Any, tools: Tools | None) -> Callable[[Row], tuple[int, ...]]:
    return lambda row: encode_prompt(tokenizer, row, config.dataset.system_prompt, tools, config.chat_template_kwargs)


def read_held_out(
    config: Config, encode: Callable[[Row], tuple[int, ...]], positions: int, vocabulary: int | None = None
) -> list[tuple[Row, tuple[int, ...]]]:
    """Evaluation's prompts, of which none is left out. Each must leave the model's `positions` room for an answer."""
    source, lengths, prompts = eval_source(config), Lengths(encode, positions - 1), []
    for row in islice(read_rows(source), given(config.eval.max_prompts, None)) if source else ():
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
