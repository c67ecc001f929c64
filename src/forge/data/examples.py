"""A data set as rows of token ids, which can be written to a file so that runs start at once.

Raw data is prepared at load, so both kinds are read in one way.
"""

import os
import random
import tempfile
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from forge.config.model import ModelSpec, find_model, find_tokenizer
from forge.config.paths import expanded
from forge.config.schema import DatasetConfig, OfflineConfig
from forge.data.arrow import BATCH_ROWS
from forge.data.conversations import read_conversations
from forge.data.image_cells import images_in
from forge.data.masking import Example, Masker
from forge.data.prepared import Header, PreparedRows, is_ours, is_prepared, write_rows
from forge.data.processor import takes_images
from forge.data.prompts import permuted
from forge.data.tokenizer import load_run_tokenizer
from forge.errors import InputError
from forge.images import Image
from forge.observability import notice

MAX_PACK_TOKENS = 1 << 22
"""A batch of such rows still fits Arrow's 32-bit offsets."""


def load_rows(
    source: DatasetConfig, config: OfflineConfig, tokenizer: Any, vocabulary: int | None, limit: int | None = None
) -> PreparedRows:
    """A data set's tokenised rows. Of raw data, only the first `limit` rows that can be used are read."""
    if not is_prepared(source.path):
        return cached_rows(_encoded(source, config, tokenizer, limit), source, config, tokenizer, vocabulary)
    rows = PreparedRows(expanded(source.path), source.path)
    rows.header.check(_header(source, config, tokenizer), source.path)
    rows.check_fit(config.max_sequence_tokens, vocabulary)
    return rows


def cached_rows(
    encoded: Iterable[list[Example]],
    source: DatasetConfig,
    config: OfflineConfig,
    tokenizer: Any,
    vocabulary: int | None,
) -> PreparedRows:
    """The `encoded` rows of `source`, held on the disk."""
    try:
        # The mapping outlives the name, so nothing is left behind and an edit cannot reach a live run.
        with tempfile.NamedTemporaryFile(prefix="forge-rows-") as file:
            write_rows(file, _header(source, config, tokenizer), encoded)
            rows = PreparedRows(Path(file.name), source.path)
    except OSError as error:
        raise InputError(
            f"the data cannot be copied to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
        ) from None
    rows.check_fit(config.max_sequence_tokens, vocabulary)
    return rows


def _header(source: DatasetConfig, config: OfflineConfig, tokenizer: Any) -> Header:
    name = config.tokenizer or config.model
    return Header.of(tokenizer, name, source.system_prompt, config.chat_template_kwargs, takes_images(tokenizer))


def images_of_rows(source: DatasetConfig) -> Iterator[list[Image]]:
    if not is_prepared(source.path):
        yield from (images_in(one.messages) for one in read_conversations(source))
    elif (rows := PreparedRows(expanded(source.path), source.path)).header.processor_sha256:
        yield from ([one.image for example in rows[index] for one in example.images] for index in range(len(rows)))


def rows_of_step(step: int, rows: int, config: OfflineConfig) -> list[int]:
    """Each epoch holds every row once. A step's rows depend only on the seed, so there is no cursor to save."""
    size = config.batch_shape().groups
    places = (divmod(position, rows) for position in range((step - 1) * size, step * size))
    return [
        permuted(place, rows, f"{config.seed}/{epoch}") if config.dataset.shuffle else place for epoch, place in places
    ]


def packs(rows: PreparedRows, size: int, seed: int | None) -> Iterator[list[Example]]:
    """Each sequence goes to the fullest pack that has room for it.

    They come in a seeded order, if there is a seed. Longest first would fill packs a little better, but each with
    sequences of one length, and so make steps unlike each other.
    """
    sequences = [(row, place, length) for row, own in enumerate(rows.lengths()) for place, length in enumerate(own)]
    if seed is not None:
        random.Random(seed).shuffle(sequences)
    members: list[list[tuple[int, int]]] = []
    rooms: list[tuple[int, int]] = []
    for row, place, length in sequences:
        if (fitting := bisect_left(rooms, (length, 0))) < len(rooms):
            room, pack = rooms.pop(fitting)
        else:
            room, pack = size, len(members)
            members.append([])
        members[pack].append((row, place))
        insort(rooms, (room - length, pack))
    return ([rows[row][place] for row, place in own] for own in members)


def _encoded(
    source: DatasetConfig, config: OfflineConfig, tokenizer: Any, limit: int | None
) -> Iterator[list[Example]]:
    max_tokens = config.max_sequence_tokens
    masker, conversations = Masker(tokenizer, max_tokens, config.chat_template_kwargs), read_conversations(source)
    too_long = _Skipped(f"are longer than max_sequence_tokens={max_tokens} after templating")
    unanswered = _Skipped("have no answer of the role assistant that is to be learnt")
    read = kept = split = 0
    while batch := list(islice(conversations, min(BATCH_ROWS, limit - kept) if limit else BATCH_ROWS)):
        read += len(batch)
        for conversation, examples in zip(batch, masker.encode(batch), strict=True):
            if examples:
                kept, split = kept + 1, split + (len(examples) > 1)
                yield examples
            else:
                (too_long if examples is None else unanswered).add(conversation.source)
    causes = [skipped.describe(read) for skipped in (too_long, unanswered) if skipped.count]
    if not kept:
        raise InputError(f"{source.path} has no row to learn from: {', and '.join(causes)}")
    for cause in causes:
        notice(f"skipped in {source.path}: {cause}")
    if split:
        notice(
            f"the chat template rewrites earlier turns, so {split} of the {kept} conversations of {source.path} are "
            "learnt as several sequences, which repeat those turns"
        )


class _Skipped:
    def __init__(self, why: str) -> None:
        self.count = 0
        self._why = why
        self._first = ""

    def add(self, source: str) -> None:
        self.count, self._first = self.count + 1, self._first or source

    def describe(self, read: int) -> str:
        return f"{self.count} of {read} rows {self._why}; the first is {self._first}"


def prepare_file(config: OfflineConfig, output: str, pack: int | None) -> str:
    """Write `config.dataset`, a conversation a row or in packs of `pack` tokens. Returns what it wrote, in words."""
    if pack is not None and not config.max_sequence_tokens <= pack <= MAX_PACK_TOKENS:
        raise InputError(
            f"--pack={pack} must be from max_sequence_tokens={config.max_sequence_tokens} to {MAX_PACK_TOKENS}"
        )
    if (path := expanded(output)).exists() and not is_ours(path):
        raise InputError(f"{output} exists, and is not prepared data; choose another name, or delete it")
    with _replacing(path) as file:
        rows = load_rows(config.dataset, config, load_run_tokenizer(_spec(config), config.chat_template), None)
        seed = config.seed if config.dataset.shuffle else None
        arranged = packs(rows, pack, seed) if pack else (rows[i] for i in range(len(rows)))
        write_rows(file, rows.header, ([*map(_self_contained, row)] for row in arranged))
    written = PreparedRows(path, output)
    tokens = sum(map(sum, written.lengths()))
    layout = f"{len(written):,} packs, {tokens / len(written) / pack:.1%} full" if pack else f"{len(written):,} rows"
    steps = -(-len(written) // (each := config.batch_shape().groups))
    return (
        f"Wrote {output}: {tokens:,} tokens in {layout}. "
        f"At rows_per_step={each} an epoch is {steps:,} step{'s' * (steps > 1)}"
    )


def _spec(config: OfflineConfig) -> ModelSpec:
    """Text needs only a tokenizer."""
    tokenizer = find_tokenizer(config.tokenizer or config.model)
    spec = ModelSpec(tokenizer, tokenizer, trust_remote_code=config.trust_remote_code)
    if not any(images_of_rows(config.dataset)):
        return spec
    folder = find_model(config.model, with_weights=False)
    return replace(spec, folder=folder, vision="trained", image_processor_kwargs=config.image_processor_kwargs)


def _self_contained(example: Example) -> Example:
    """With the contents of its images in place of their paths."""
    images = (replace(one, image=Image.of(one.image.read())) for one in example.images)
    return replace(example, images=tuple(images))


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}") from None
