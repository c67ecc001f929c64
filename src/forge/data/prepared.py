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
from forge.errors import InputError

FORMAT_VERSION = 1
_ARROW_MAGIC = b"ARROW1"
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_()), "lengths": pa.list_(pa.int32())}
)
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

    @classmethod
    def of(cls, tokenizer: Any, name: str, system_prompt: str | None, variables: dict[str, Any]) -> "Header":
        """Describe a tokenizer by what it does, since its files differ with the version of transformers."""
        identity = [tokenizer.get_vocab(), tokenizer.encode(_PROBE), tokenizer.bos_token, tokenizer.eos_token]
        return cls(name, _sha256(identity), _sha256(tokenizer.chat_template), system_prompt, variables)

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
    schema = _SCHEMA.with_metadata({"forge": json.dumps({"format_version": FORMAT_VERSION, **asdict(header)})})
    rows = iter(rows)
    with pa.ipc.new_file(file, schema) as writer:
        while batch := list(islice(rows, BATCH_ROWS)):
            columns = {
                "input_ids": [np.concatenate([example.token_ids for example in row]) for row in batch],
                "loss_mask": [np.concatenate([example.loss_mask for example in row]) for row in batch],
                "lengths": [list(map(len, row)) for row in batch],
            }
            writer.write_batch(pa.record_batch(columns, schema))
    file.flush()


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
        return list(map(Example, np.split(ids, stops[:-1]), np.split(mask, stops[:-1])))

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
    if (version := stored["format_version"]) != FORMAT_VERSION:
        raise InputError(f"{name} has format version {version}, and this Forge reads {FORMAT_VERSION}; {_AGAIN}")
    if not schema.equals(_SCHEMA):
        raise ValueError(f"its columns are not {', '.join(_SCHEMA.names)}")
    del stored["format_version"]
    return Header(**stored)


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
