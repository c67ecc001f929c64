"""Reads Arrow's tables: Parquet files, streams, and through `datasets` the hub's data sets and folders like them."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from forge.config.paths import expanded
from forge.config.schema import DatasetConfig
from forge.data.records import MAX_DEPTH, MAX_ROW_SIZE, Record, RecordStream, is_too_deep, refuse_repeats, too_large
from forge.data.repairs import may_be_padded, without_padding
from forge.errors import InputError, suggest

BATCH_ROWS = 256

HUB_PREFIX = "hub:"


def read_parquet(path: Path, name: str) -> RecordStream:
    import pyarrow.parquet

    try:
        # With no buffer it reads a row group whole, which may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from read_batches(file.iter_batches(BATCH_ROWS, use_threads=False), name)
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from None


def read_stream(path: Path, name: str) -> RecordStream:
    """One of the `.arrow` files that `save_to_disk` writes, or that `datasets` keeps in its cache."""
    import pyarrow.ipc

    try:
        with pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))) as stream:
            yield from read_batches(_checked_slices(stream), name)
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as an Arrow stream: {error}") from None


def _checked_slices(stream: Iterable[Any]) -> Iterator[Any]:
    for batch in stream:
        batch.validate(full=True)  # Arrow trusts the offsets in a stream, and a damaged one would crash the process.
        yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))


def read_batches(batches: Iterable[Any], name: str) -> RecordStream:
    """Rows are counted from 1, as lines are."""
    number = 0
    for batch in batches:
        if not number:
            refuse_repeats(batch.schema.names, name)
            if deep := [field.name for field in batch.schema if _depth(field.type) >= MAX_DEPTH]:
                raise InputError(f"{name}: {deep[0]} is nested deeper than the limit of {MAX_DEPTH} levels")
        if batch.nbytes > MAX_ROW_SIZE:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                    raise too_large(f"{name}:{number + index + 1}")
        is_padded = may_be_padded(_names(batch.schema))
        encoded = [field for field in batch.schema if _is_encoded(field.type)]
        for record in batch.to_pylist():
            number += 1
            source = f"{name}:{number}"
            # Before JSON is decoded, as the nulls in it are no padding.
            record = without_padding(record) if is_padded else record
            yield source, _decoded_row(record, encoded, source) if encoded else record


def _fields(kind: Any) -> list[Any]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _names(fields: Iterable[Any]) -> Iterator[str]:
    """The names of the lists and structs among the fields, at any depth."""
    for field in fields:
        if inner := _fields(field.type):
            yield field.name
            yield from _names(inner)


def _depth(kind: Any) -> int:
    return max((1 + _depth(field.type) for field in _fields(kind)), default=0)


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _is_encoded(kind: Any) -> bool:
    """Whether it holds Arrow's JSON type, which comes as text, or a map, which comes as pairs."""
    return _is_json(kind) or hasattr(kind, "key_type") or any(_is_encoded(field.type) for field in _fields(kind))


def _decoded_row(record: Record, fields: list[Any], source: str) -> Record:
    for field in fields:
        try:
            record[field.name] = _decoded(record[field.name], field.type)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}: {field.name} has the type JSON, but is not JSON ({error})") from None
    if is_too_deep(record):
        raise InputError(f"{source}: the row is nested deeper than the limit of {MAX_DEPTH} levels")
    return record


def _decoded(value: Any, kind: Any) -> Any:
    if value is None or not _is_encoded(kind):
        return value
    if _is_json(kind):
        return json.loads(value)
    if hasattr(kind, "key_type"):
        return {key: _decoded(item, kind.item_type) for key, item in value}
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return [_decoded(item, kind.value_type) for item in value]


def is_hub_name(path: str) -> bool:
    """`owner/name`, unless it has a file's extension or `owner` is a folder here."""
    if path.startswith(HUB_PREFIX):
        return True
    found = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", path)
    return bool(found and not os.path.isdir(found[1]) and not re.search(r"\.[A-Za-z]\w*$", path))


def read_data_set(config: DatasetConfig, read_file: Callable[[str], RecordStream]) -> RecordStream:
    folder = expanded(config.path)
    what = f"the folder {config.path}" if folder.is_dir() else f"{config.path} is not a file, and as a hub data set it"
    try:
        import datasets
    except ImportError:
        raise InputError(f"{what} needs the datasets package: pip install 'forge-rl[datasets]'") from None

    datasets.disable_progress_bars()
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(str(folder))
            rows = _split(saved, config) if isinstance(saved, dict) else saved
        else:
            path = str(folder) if folder.is_dir() else config.path.removeprefix(HUB_PREFIX)
            settings = {"path": path, "name": config.subset, "revision": config.revision}
            if folder.is_dir() and (builder := datasets.load_dataset_builder(**settings)).name in ("csv", "json"):
                # `datasets` guesses a column's type, which turns 007 into 7 and NA into nothing.
                for file in _split(builder.config.data_files, config):
                    yield from read_file(file)
                return
            rows = datasets.load_dataset(**settings, split=config.split, streaming=config.streaming)
        yield from read_batches(rows.with_format("arrow").iter(BATCH_ROWS), f"{config.path}[{config.split}]")
    except InputError:
        raise
    except Exception as error:  # Each of its formats and file systems has errors of its own.
        hint = " (dataset.subset names one)" if "config" in str(error).lower() else ""
        raise InputError(f"{what} cannot be read: {' '.join(str(error).split()) or repr(error)}{hint}") from None


def files_of_split(config: DatasetConfig) -> list[str]:
    """Absolute paths, or addresses on the hub with their commit. Offline, the hub's are not known."""
    folder = expanded(config.path).absolute()
    for saved in (folder / config.split, folder):
        if (saved / "state.json").exists():
            return sorted(map(str, saved.glob("data-*.arrow")))
    with suppress(Exception):  # `read_data_set` says what is wrong.
        import datasets

        path = str(folder) if folder.is_dir() else config.path.removeprefix(HUB_PREFIX)
        splits = datasets.load_dataset_builder(path, config.subset, revision=config.revision).config.data_files
        # A split may be a sum of slices, as in train[:10%]+test.
        return [str(file) for name in re.findall(r"(?:^|\+)\s*([\w.]+)", config.split) for file in splits[name]]
    return []


def _split(splits: dict[Any, Any], config: DatasetConfig) -> Any:
    if config.split not in splits:
        raise InputError(f"{config.path} has no split {config.split}; {suggest(config.split, map(str, splits))}")
    return splits[config.split]
