"""A data set's rows: the prompt and the target of each record, and a cache that keeps them on disk."""

import os
import pickle
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from forge.config.schema import DatasetConfig
from forge.data.columns import after_prompt, as_messages, check_whole, is_empty, read_input
from forge.data.image_cells import images_in
from forge.data.messages import Messages, is_unfinished, says_something, text_or_messages
from forge.data.records import (
    ABSENT,
    ALPACA_PROMPT,
    PROMPT_KEYS,
    TARGET_KEYS,
    WHOLE_CHATS,
    Key,
    Record,
    about,
    final_answer,
    find_key,
    lacks,
    look_up,
    plain,
    with_plain_names,
)
from forge.data.sources import read_records
from forge.errors import InputError
from forge.observability import Reduce, notice, record_metric

HEAD_ROWS = 10_000
"""How many rows preflight reads, and how many of a stream are checked at load."""


_MAX_START_LENGTH = 200
_DANGLES = re.compile(r"([:=,({\[]|\b(is|are)|```\w+)\s*$")
_ANSWERS_THAT_DANGLE = ("is", "are", "=", ":(")
_STATES_AN_ANSWER = re.compile(r"(\\boxed\{.*\}|</answer>|^#### .+)\W*\Z", re.MULTILINE)


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    """Messages that end with the assistant's are a started turn, which the policy continues."""
    target: Any
    columns: dict[str, Any]
    """The whole record, each column under its plain name too; a reward gets the columns that it names.

    Where the prompt has images, `images` lists them.
    """
    source: str
    """File and line, for messages."""
    tools: list[dict[str, Any]] | None = None
    """The JSON schemas of the row's `tools` column."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own template variables. Each overrides the config's of the same name."""
    system: str | None = None
    """The row's `system` column. In a run's `Prompt` it is otherwise the `system_prompt` of the row's data."""


def read_rows(config: DatasetConfig, unread: Sequence[str] = ()) -> Iterator[Row]:
    """Yield checked rows. The first record decides which columns hold the prompt and the target.

    `unread` are those of the `PARTS_OF_A_PROMPT` that no reward or environment names.
    """
    layout = None
    empty, first_empty, warned = 0, "", False
    for number, (source, record) in enumerate(read_records(config)):
        layout = layout or _Layout(config, record, source)
        try:
            row = layout.row(record, source)
            if unread and not config.prompt_key:
                messages = as_messages(row.prompt, row.system or config.system_prompt)
                check_whole(row.columns, messages, layout.prompt, layout.target, source, unread)
        except InputError as error:
            if not config.streaming or number < HEAD_ROWS:
                raise
            # The run is under way, and one row is not worth it.
            record_metric("dataset/sample/count_skipped", 1, Reduce.SUM)
            if not warned:
                notice(f"{error}. This row of the stream is skipped; dataset/sample/count_skipped counts such rows")
            warned = True
            continue
        if layout.target and row.target in (None, ""):
            empty, first_empty = empty + 1, first_empty or source
        yield row
    if layout is None:
        raise InputError(f"{config.path} holds no rows")
    if empty:
        notice(f"the target is empty in {empty} of the rows of {config.path}; the first is {first_empty}")


def survey(config: DatasetConfig, whole: bool, unread: Sequence[str] = ()) -> tuple[list[str], bool]:
    """The columns of the first rows, or of all, and whether any of those has a target."""
    columns: set[str] = set()
    has_target = False
    limit = None if whole and not config.streaming else HEAD_ROWS
    for row in islice(read_rows(config, unread), 1 if config.is_reasoning_gym else limit):  # Its rows are all alike.
        columns.update(row.columns)
        has_target |= row.target is not None
    return sorted(columns), has_target


class _Layout:
    def __init__(self, config: DatasetConfig, first: Record, source: str) -> None:
        self._config = config
        if not (prompt := find_key(first, config, "prompt_key", source, PROMPT_KEYS)):
            raise InputError(f"{source}: set dataset.prompt_key to one of the columns {', '.join(first):.500}")
        self.prompt = prompt
        self._usual = (*TARGET_KEYS, "output") if prompt == ALPACA_PROMPT else TARGET_KEYS
        self.target = find_key(first, config, "target_key", source, self._usual)
        self._or_solution = self.target == ("answer",) and not config.target_key
        self._without_target = tuple(first)
        self._last_turns = _LastTurns(prompt[-1] in WHOLE_CHATS, has_target=bool(self.target))

    def row(self, record: Record, source: str) -> Row:
        columns = with_plain_names(record)
        key, cell = self._target(record, columns, source)
        given = read_input(columns, self.prompt, self.target, source)
        try:
            target = self._answer(cell, key[-1], given.prompt) if key else None
        except InputError as error:
            raise about(key or self.prompt, source, error) from None
        try:
            prompt, last_turn = self._without_answer(given.prompt, target)
            target = target if key else final_answer(last_turn, "completion")
        except InputError as error:
            raise about(self.prompt, source, error) from None
        if (images := images_in(prompt)) or ("images" in columns and is_empty(columns["images"])):
            columns = columns | {"images": images}
        return Row(prompt, target, columns, source, given.tools, given.chat_template_kwargs, given.system)

    def _answer(self, cell: Any, column: str, prompt: str | Messages) -> Any:
        """The target in a cell. Only a column that Forge chose is cut down to its final answer."""
        if column in ("completion", "output") and cell:
            with suppress(InputError):  # It need not be messages.
                turns = text_or_messages(cell, "assistant")
                # Text that holds some other conversation is an answer in JSON.
                if isinstance(turns, list) and (not isinstance(cell, str) or after_prompt(turns, prompt)):
                    cell = turns[-1]["content"]
        return plain(cell) if self._config.target_key else final_answer(cell, column)

    def _without_answer(self, prompt: str | Messages, target: Any) -> tuple[str | Messages, str | None]:
        """The prompt, and the text of a finished turn of the assistant at its end, which the policy must not see."""
        if isinstance(prompt, str):
            return prompt, None
        asked = len(prompt)
        while asked and prompt[asked - 1]["role"] == "assistant":
            asked -= 1
        if not any(map(says_something, prompt[:asked])):
            raise InputError("is empty")
        if asked == len(prompt):
            return prompt, None
        speaks = says_something(turn := prompt[-1]) and "tool_calls" not in turn
        if speaks and (is_unfinished(turn) or self._last_turns.is_started(turn["content"], target)):
            return prompt, None
        return prompt[:asked], turn["content"]

    def _target(self, record: Record, columns: Record, source: str) -> tuple[Key | None, Any]:
        if self.target is None:
            if (names := tuple(record)) != self._without_target:
                if late := find_key(record, self._config, "target_key", source, self._usual):
                    raise InputError(
                        f"{source}: the row has the target column {'.'.join(late)}, which the first row lacks"
                    )
                self._without_target = names
            return None, None
        cell = look_up(columns, self.target)
        if self._or_solution and cell in (ABSENT, None, "") and columns.get("solution"):
            return ("solution",), columns["solution"]
        if cell is ABSENT:
            raise lacks(self.target, source)
        return self.target, cell


class _LastTurns:
    """Tells a started turn of the assistant from a finished one, where the turn has no mark."""

    def __init__(self, whole_chats: bool, has_target: bool) -> None:
        self._whole_chats = whole_chats
        self._has_target = has_target
        self._earlier: tuple[str | None, Any, bool | None] = (None, None, None)
        """The text and the target of the last row that needed telling, and whether its turn was started."""

    def is_started(self, text: str, target: Any) -> bool:
        dangles = len(text) <= _MAX_START_LENGTH and bool(_DANGLES.search(text))
        if not self._has_target:
            started = self._judge_without_target(text, dangles and text.strip() not in _ANSWERS_THAT_DANGLE)
        elif dangles and not f" {text.strip()}".endswith(f" {str(target).strip()}"):
            return True
        else:
            started = self._judge(text, target)
        self._earlier = (text, target, started)
        return started

    def _judge_without_target(self, text: str, dangles: bool) -> bool:
        earlier_text, _, earlier_started = self._earlier
        if self._whole_chats:  # Among many real answers, a few are cut short.
            if dangles and text == earlier_text:
                raise _unclear("that breaks off, and that an earlier row has too")
            return False
        if earlier_started not in (None, dangles):
            raise _unclear(f"that looks {'started' if dangles else 'finished'}, unlike those of earlier rows")
        if not dangles and text == earlier_text and len(text.split()) > 2 and not _STATES_AN_ANSWER.search(text):
            raise _unclear("that an earlier row has too")
        return dangles

    def _judge(self, text: str, target: Any) -> bool:
        earlier_text, earlier_target, earlier_started = self._earlier
        if self._whole_chats:
            if text == earlier_text and target != earlier_target and len(text.split()) > 2:
                raise _unclear("that an earlier row with another target has too")
            return False
        if text == earlier_text and earlier_started:
            return True
        answer = re.escape(str(target).strip()) if isinstance(target, str | int | float) else ""
        finished = bool(
            _STATES_AN_ANSWER.search(text) or (answer and re.search(rf"(?<!\w){answer}(\W|</\w+>)*$", text))
        )
        if earlier_started == finished:
            raise _unclear(f"that looks {'finished' if finished else 'started'}, unlike those of earlier rows")
        if not finished and earlier_started:
            raise _unclear("that does not break off, and differs from row to row")
        if not finished and answer and re.search(rf"(?<!\w){answer}(?!\w)", text):
            raise _unclear(f"that has the target, {target!r:.80}, in it")
        return not finished


def _unclear(why: str) -> InputError:
    return InputError(
        f"ends with a turn of the assistant {why}. If the policy is to continue such turns, give each "
        '"prefix": true; if they are answers, take them out, and give the target a column of its own'
    )


class RowCache:
    """Keeps rows on disk, so that memory holds only where each starts."""

    """A copy in a file with no name: it suits every format, and an edit of the original cannot reach a live run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def extend(self, rows: Iterable[Row]) -> None:
        end = self._offsets[-1]
        try:
            for row in rows:
                end += self._file.write(pickle.dumps(tuple(vars(row).values())))
                self._offsets.append(end)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"the data cannot be copied to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to another folder"
            ) from None

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index : index + 2]
        return Row(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing writes again what a full disk has refused.
        file.close()
