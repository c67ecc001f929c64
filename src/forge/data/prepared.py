"""Tokenised data for SFT, as an Arrow IPC file. docs/algorithms.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forge.config.paths import expanded
from forge.data.arrow import BATCH_ROWS
from forge.data.masking import Example
from forge.data.processor import processor_of
from forge.errors import InputError
from forge.images import Image, PlacedImage

FORMAT_VERSION = 2
"""Format 1 has no images."""
_ARROW_MAGIC = b"ARROW1"
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_()), "lengths": pa.list_(pa.int32())}
)
_IMAGE = {
    "digest": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
    "path": pa.string(),
    "data": pa.large_binary(),
}
_PLACED = pa.struct({"sequence": pa.int32(), "runs": pa.list_(pa.list_(pa.int32())), "image": pa.struct(_IMAGE)})
_SCHEMAS = {1: _SCHEMA, 2: _SCHEMA.append(pa.field("images", pa.list_(_PLACED)))}
_AGAIN = "run forge data prepare again"
# Its ids show how text is normalised and split, which the vocabulary does not. Changing it changes the format.
_PROBE = "Forge's  2,048 ﬁne-tuned MODELS\n\n\tsay: «naïve café» 你好 🙂 f(x)=x**2; "


@dataclass(frozen=True)
class Header:
    """What the ids were made with."""

    tokenizer_name: str
    tokenizer_sha256: str
    chat_template_sha256: str
    system_prompt: str | None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    processor_sha256: str | None = None
    """Of the image processor's settings. Only rows that may have images have it, and format 2."""

    @classmethod
    def of(
        cls, tokenizer: Any, name: str, system_prompt: str | None, variables: dict[str, Any], with_images: bool = False
    ) -> "Header":
        """Describe a tokenizer by what it does, since its files differ with the version of transformers."""
        identity = [tokenizer.get_vocab(), tokenizer.encode(_PROBE), tokenizer.bos_token, tokenizer.eos_token]
        processor = _sha256(processor_of(tokenizer).settings()) if with_images else None
        return cls(name, _sha256(identity), _sha256(tokenizer.chat_template), system_prompt, variables, processor)

    def check(self, run: "Header", path: str) -> None:
        """Refuse a run that would have made other ids. It need not repeat the system prompt."""
        if self.tokenizer_sha256 != run.tokenizer_sha256:
            raise InputError(
                f"{path} was prepared with the tokenizer of {self.tokenizer_name}, and that of {run.tokenizer_name} "
                f"is another; {_AGAIN}"
            )
        if self.chat_template_sha256 != run.chat_template_sha256:
            raise InputError(f"{path} was prepared with another chat template; set chat_template to it, or {_AGAIN}")
        if self.chat_template_kwargs != run.chat_template_kwargs:
            raise InputError(
                f"{path} was prepared with chat_template_kwargs={json.dumps(self.chat_template_kwargs)}; "
                f"set the same, or {_AGAIN}"
            )
        if self.processor_sha256 not in (None, run.processor_sha256):
            raise InputError(f"{path} was prepared with another image processor or image_processor_kwargs; {_AGAIN}")
        if run.system_prompt not in (None, self.system_prompt):
            raise InputError(f"{path} was prepared with another dataset.system_prompt; set it to null, or {_AGAIN}")


def is_prepared(name: str) -> bool:
    """Whether it is a file of ours, or an Arrow file that is too damaged to tell."""
    with suppress(OSError):  # The other readers say what is wrong with it.
        if (path := expanded(name)).is_file():
            with path.open("rb") as file:
                return file.read(len(_ARROW_MAGIC)) == _ARROW_MAGIC and _has_header(path) is not False
    return False


def is_ours(path: Path) -> bool:
    """Whether `write_rows` wrote it, in any version."""
    return is_prepared(str(path)) and bool(_has_header(path))


def _has_header(path: Path) -> bool | None:
    """Whether a file has Forge's header. None if it cannot be opened as Arrow."""
    with suppress(pa.ArrowException, OSError):
        return b"forge" in (pa.ipc.open_file(str(path)).schema.metadata or ())
    return None


def write_rows(file: IO[bytes], header: Header, rows: Iterable[Sequence[Example]]) -> None:
    stored = asdict(header) | {"format_version": (version := FORMAT_VERSION if header.processor_sha256 else 1)}
    if version == 1:
        del stored["processor_sha256"]
    schema = _SCHEMAS[version].with_metadata({"forge": json.dumps(stored)})
    rows = iter(rows)
    with pa.ipc.new_file(file, schema) as writer:
        while batch := list(islice(rows, BATCH_ROWS)):
            columns = {
                "input_ids": [np.concatenate([example.token_ids for example in row]) for row in batch],
                "loss_mask": [np.concatenate([example.loss_mask for example in row]) for row in batch],
                "lengths": [list(map(len, row)) for row in batch],
            }
            writer.write_batch(pa.record_batch(columns | {"images": [*map(_stored_images, batch)]}, schema))
    file.flush()


def _stored_images(row: Sequence[Example]) -> list[dict[str, Any]]:
    return [{"sequence": index} | asdict(one) for index, example in enumerate(row) for one in example.images]


class PreparedRows:
    """The file is mapped, so memory holds only the rows that are asked for."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        try:
            self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            self.header = _header(self._table.schema, name)
            self._table.validate(full=True)
        except (pa.ArrowException, OSError, ValueError, TypeError, LookupError) as error:
            raise self._damaged(error) from None
        if not len(self):
            raise InputError(f"{name} holds no rows")

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> list[Example]:
        ids, mask, lengths = (self._table[name][index].values.to_numpy(zero_copy_only=False) for name in _SCHEMA.names)
        stops = np.cumsum(lengths)
        whole = len(lengths) and lengths.min() > 1 and len(ids) == len(mask) == stops[-1]
        if not whole or mask[stops - lengths].any() or not mask[stops - 1].all():
            raise self._damaged(f"the lengths of row {index + 1} do not fit its ids and its mask")
        images: list[tuple[PlacedImage, ...]] = [()] * len(lengths)
        for one in self._table["images"][index].as_py() if self.header.processor_sha256 else ():
            images[one["sequence"]] += (PlacedImage(Image(**one["image"]), tuple(map(tuple, one["runs"]))),)
        return list(map(Example, np.split(ids, stops[:-1]), np.split(mask, stops[:-1]), images))

    def lengths(self) -> list[list[int]]:
        """The lengths of each row's sequences."""
        return self._table["lengths"].to_pylist()

    def check_fit(self, max_tokens: int, vocabulary: int | None) -> None:
        if (longest := pc.max(pc.list_flatten(self._table["lengths"])).as_py()) > max_tokens:
            raise InputError(
                f"{self.name} has a sequence of {longest} tokens, and max_sequence_tokens={max_tokens}; "
                f"raise that, or {_AGAIN} with it"
            )
        ids = pc.min_max(pc.list_flatten(self._table["input_ids"])).as_py()
        if ids["min"] < 0:
            raise self._damaged(f"it has the id {ids['min']}")
        if vocabulary and ids["max"] >= vocabulary:
            raise InputError(
                f"{self.name}: the tokenizer gives the id {ids['max']}, but the model has only {vocabulary} tokens; "
                "they do not belong together"
            )

    def _damaged(self, cause: object) -> InputError:
        return InputError(f"{self.name} is damaged ({cause}); copy it or {_AGAIN}")


def _header(schema: pa.Schema, name: str) -> Header:
    stored = json.loads(schema.metadata[b"forge"])
    if (version := stored["format_version"]) not in _SCHEMAS:
        raise InputError(f"{name} has format version {version}, and this Forge reads up to {FORMAT_VERSION}; {_AGAIN}")
    if not schema.equals(_SCHEMAS[version]):
        raise ValueError(f"its columns are not {', '.join(_SCHEMAS[version].names)}")
    del stored["format_version"]
    return Header(**stored)


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
