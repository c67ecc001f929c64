"""Writes a data set's tokens to a file, so that runs start at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from forge.config.model import find_tokenizer
from forge.config.paths import expanded
from forge.config.schema import OfflineConfig
from forge.data.examples import load_rows, packs
from forge.data.prepared import PreparedRows, is_ours, write_rows
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError

MAX_PACK_TOKENS = 1 << 22
"""A batch of such rows still fits Arrow's 32-bit offsets."""


def prepare_file(config: OfflineConfig, output: str, pack: int | None) -> str:
    """Write `config.dataset`, a conversation a row or in packs of `pack` tokens. Returns what it wrote, in words."""
    if pack is not None and not config.max_sequence_tokens <= pack <= MAX_PACK_TOKENS:
        raise InputError(
            f"--pack={pack} must be from max_sequence_tokens={config.max_sequence_tokens} to {MAX_PACK_TOKENS}"
        )
    if (path := expanded(output)).exists() and not is_ours(path):
        raise InputError(f"{output} exists, and is not prepared data; choose another name, or delete it")
    with _replacing(path) as file:
        tokenizer = load_tokenizer(find_tokenizer(config.tokenizer or config.model), config.chat_template)
        rows = load_rows(config.dataset, config, tokenizer, None)
        seed = config.seed if config.dataset.shuffle else None
        write_rows(file, rows.header, packs(rows, pack, seed) if pack else (rows[i] for i in range(len(rows))))
    written = PreparedRows(path, output)
    tokens = sum(map(sum, written.lengths()))
    layout = f"{len(written):,} packs, {tokens / len(written) / pack:.1%} full" if pack else f"{len(written):,} rows"
    steps = -(-len(written) // (each := config.batch_shape().groups))
    return (
        f"Wrote {output}: {tokens:,} tokens in {layout}. "
        f"At rows_per_step={each} an epoch is {steps:,} step{'s' * (steps > 1)}"
    )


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
