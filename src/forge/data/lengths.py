"""Finds the prompts that are too long, and tokenises as few as it can to do so."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from forge.data.image_cells import images_in
from forge.data.rows import Row, RowCache
from forge.errors import InputError
from forge.observability import notice

BUDGET = 8_000_000
"""How much is tokenised at load, in tokens by the bound. A few seconds' worth."""
_ROW_COST = 200
_SAMPLE = 256
# Where a message meets the template, a tokenizer may add a space or split the template's text in another way.
_SEAM = 4
# No text has this many bytes a token. Tokenising megabytes to learn that they are too many takes gigabytes.
HOPELESS_BYTES_A_TOKEN = 1000
IMAGE_COST = 20_000
"""Counting an image's tokens may take as long as tokenising so many bytes."""


class Lengths:
    """A token covers at least a byte, so a prompt has at most its text's bytes plus the template's own tokens."""

    def __init__(self, encode: Callable[[Row], tuple[int, ...]], max_tokens: int) -> None:
        self._encode = encode
        self._max_tokens = max_tokens
        self._bounds, self._images = array("i"), array("i")
        self._overheads: dict[tuple[object, ...], int] = {}

    def noting(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self._bounds.append(self._bound(row))
            self._images.append(len(images_in(row.prompt)))
            yield row

    def may_fit(self, row: Row) -> bool:
        return text_bytes(row) <= HOPELESS_BYTES_A_TOKEN * self._max_tokens

    def fitting(self, row: Row) -> tuple[int, ...] | None:
        """The prompt's ids, unless they are too many."""
        if not self.may_fit(row):
            return None
        token_ids = self._encode(row)
        return token_ids if len(token_ids) <= self._max_tokens else None

    def describe(self, row: Row) -> str:
        return f"{len(self._encode(row))} tokens" if self.may_fit(row) else f"{text_bytes(row)} bytes"

    def sift(self, rows: RowCache, measure_all: bool) -> np.ndarray:
        """The indices of the noted rows that are not known to be too long. It reports the others."""
        bounds = np.array(self._bounds)
        too_long = np.zeros(len(rows), bool)
        sample = np.unique(np.linspace(0, len(rows) - 1, _SAMPLE).astype(int))
        too_long[sample] = [self.fitting(rows[index]) is None for index in sample]
        doubtful = bounds > self._max_tokens
        # A template that repeats the text breaks the bound, and so does a tokenizer that expands it.
        if measure_all or (too_long & ~doubtful).any():
            doubtful[:] = measure_all = True
        doubtful[sample] = False
        queue = np.flatnonzero(doubtful)
        queue = queue[np.argsort(-bounds[queue], kind="stable")]
        costs = np.where(bounds[queue] > HOPELESS_BYTES_A_TOKEN * self._max_tokens, 0, bounds[queue]) + _ROW_COST
        costs += IMAGE_COST * np.array(self._images)[queue]
        # Where most are too long, a run would spend its time on drawing others.
        exact = measure_all or too_long[sample].mean() > 0.5
        affordable = len(queue) if exact else int(np.searchsorted(np.cumsum(costs), BUDGET, side="right"))
        for index in queue[:affordable]:
            too_long[index] = self.fitting(rows[index]) is None
        if too_long.all():
            shortest = rows[int(bounds.argmin())]
            raise InputError(
                f"every prompt is longer than max_req_tokens={self._max_tokens} after templating; "
                f"the shortest, {shortest.source}, has {self.describe(shortest)}"
            )
        if too_long.any():
            first, unmeasured = rows[int(too_long.argmax())], len(queue) - affordable
            rest = f". {unmeasured} shorter ones may be too, and are measured when the run reaches them"
            notice(
                f"skipped {too_long.sum()} of {len(rows)} prompts that are longer than max_req_tokens="
                f"{self._max_tokens}; the first is {first.source}, with {self.describe(first)}{rest * bool(unmeasured)}"
            )
        return np.flatnonzero(~too_long)

    def _bound(self, row: Row) -> int:
        prompt = row.prompt
        # A blank message stays blank in the probe, as a template that has no place for its role would refuse text.
        turns = None if isinstance(prompt, str) else tuple([(m["role"], m["content"].strip() and "x") for m in prompt])
        if row.tools or (turns and any(len(message) > 2 for message in prompt)):
            return (
                self._max_tokens + 1 + text_bytes(row)
            )  # There is no telling what a template makes of tools or images.
        if (shape := (turns, bool(row.system), repr(row.chat_template_kwargs))) not in self._overheads:
            marks = [{"role": role, "content": text} for role, text in turns] if turns else "x"
            probe = replace(row, prompt=marks, system=row.system and "x")
            self._overheads[shape] = len(self._encode(probe)) + _SEAM * (len(marks) + bool(row.system))
        return self._overheads[shape] + text_bytes(row)


def text_bytes(row: Row) -> int:
    """The size of all that a row gives the template."""
    if isinstance(row.prompt, str):
        if not (row.system or row.tools or row.chat_template_kwargs):
            return len(row.prompt.encode())
        texts: list[object] = [row.prompt]
    else:
        texts = [value for message in row.prompt for name, value in message.items() if name not in ("role", "images")]
    texts += filter(None, (row.system, row.tools, row.chat_template_kwargs))
    return len("".join([text if isinstance(text, str) else json.dumps(text) for text in texts]).encode())
