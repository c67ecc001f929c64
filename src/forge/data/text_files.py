"""Reads records from text files as people save them, a piece at a time. chardet names the encoding.

JSON objects may be on lines of their own, indented, or in an array. In CSV and TSV every cell stays the text that was
typed.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from forge.data.records import (
    MAX_DEPTH,
    MAX_ROW_SIZE,
    PROMPT_KEYS,
    Record,
    RecordStream,
    is_too_deep,
    plain_name,
    refuse_repeats,
    too_large,
)
from forge.errors import InputError
from forge.observability import notice

PIECE = 1 << 16

_SAMPLE = 1 << 16
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# The only code page on offer: given others too, chardet 7.8 takes short French prompts for Cyrillic.
_WESTERN = "cp1252"
_ACCENTED = "\udcc0-\udcff"  # Its letters beyond ASCII, as `surrogateescape` gives their bytes.
_ACCENTED_WORD = f"(?<=[^A-Za-z{_ACCENTED}])[{_ACCENTED}]{{2,}}(?![A-Za-z{_ACCENTED}])"

# Joined files leave byte-order marks between rows, and DOS ends a file with Ctrl-Z.
_GAP = re.compile("[\\s,\ufeff\x1a]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items")

_HEADER_WITHIN = 50
_LONGEST_HEADER = 4096
"""How much of a line is given to `csv.Sniffer`, whose time is not linear."""
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
# Before the delimiter is known, any that is likely may precede a cell's quote.
_LINE = re.compile(r"""(?=.)(?:(?<![^,;\t|\n \ufeff])"(?:[^"]|"")*+"?|[^\n])*+\n?""", re.DOTALL)
_NAMES_PROMPT, _NAMES_BOTH = 2, 3

Rate = Callable[[list[str]], int]
"""2 for cells that name the prompt's column, and 1 more if they name the target's."""


_INVALID = "\udc81"
codecs.register_error("forge_mark", lambda error: (_INVALID, error.end))


def read_text(file: io.BufferedIOBase, name: str) -> Iterator[str]:
    """Yield pieces with `\\n` as every line's end. A piece ends with a line, unless that is too long for a row."""
    encoding, decoder = "", codecs.getincrementaldecoder("ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, text, block, not_utf8 = 1, "", b"?", 0
    while block:
        block = file.read(PIECE)
        # ASCII says nothing of the encoding, and a file may have gigabytes of it before its first accent.
        if not encoding and (not block.isascii() or b"\0" in block):
            block += file.read(_SAMPLE)
            encoding = _encoding(block)
            decoder = codecs.getincrementaldecoder(encoding)("forge_mark")
        if encoding == _WESTERN:
            not_utf8 = _check_western(block, name, line, not_utf8)
        text += newlines.decode(decoder.decode(block, final=not block), final=not block)
        for mark, problem in ((_INVALID, f"the line is not valid {encoding}"), ("\0", "a NUL byte")):
            if (at := text.find(mark)) >= 0:
                where = line + text.count("\n", 0, at)
                raise InputError(f"{name}:{where}: {problem}; the file is damaged, mixes encodings, or is not text")
        end = text.rfind("\n") + 1
        if piece := text[:end] if block and len(text) - end <= MAX_ROW_SIZE else text:
            yield piece
            line, text = line + piece.count("\n"), text[len(piece) :]


def _encoding(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=(*_UNICODE, _WESTERN), compat_names=False)
    return found["encoding"] or "utf-8"  # None is for what is no text at all, and decoding it shows where.


def _check_western(block: bytes, name: str, line: int, not_utf8: int) -> int:
    """Almost any bytes decode as Windows-1252, so refuse what would come out garbled, and report the rest.

    `not_utf8`, which is also returned, is the first line that is not UTF-8, or 0 if the blocks so far have none.
    """
    text = block.decode("utf-8", "surrogateescape")

    def line_of(pattern: str) -> int:
        found = re.search(pattern, text)
        return line + len(re.findall(r"\r\n?|\n", text[: found.start()])) if found else 0

    first = not_utf8 or line_of("[\udc80-\udcff]") or line
    # The last letter of a word and the quote after it, as in “CAFÉ” or „Fuß“, are valid UTF-8 by chance.
    if utf8 := line_of("(?!(?<=[A-Za-z])[\u0180-\u07ff])[^\0-\x7f\udc80-\udcff]"):
        raise InputError(f"{name}:{first}: the line is not UTF-8, though line {utf8} has UTF-8; save it all as UTF-8")
    # Cyrillic, Greek or CJK would become a run of accented letters, or a word of nothing else.
    if foreign := line_of(f"[{_ACCENTED}]{{4}}|[\udc80-\udcff]{{7}}|{_ACCENTED_WORD}"):
        raise InputError(f"{name}:{foreign}: the line is neither UTF-8 nor Windows-1252; save the file as UTF-8")
    if not not_utf8:
        word = next((word for word in block.split() if not word.isascii()), b"").decode(_WESTERN, "replace")
        notice(f"{name}:{first} is not UTF-8, so the file is read as Windows-1252, which gives {word!r:.60} there")
    return first


def read_json(pieces: Iterator[str], name: str, split: str) -> RecordStream:
    records = _objects(pieces, name)
    head = list(islice(records, 2))
    if len(head) == 1 and (key := _wrapping_key(head[0][1], split)):
        return ((f"{name}:{key}[{index}]", record) for index, record in enumerate(head[0][1][key]))
    if len(head) == 1 and (rows := _rows_of_frame(head[0][1], name)):
        return ((f"{name} (row {number})", record) for number, record in enumerate(rows, start=1))
    return chain(head, records)


def _rows_of_frame(whole: Record, name: str) -> list[Record] | None:
    """The rows of a file that `to_json`, of `datasets` or pandas, wrote with `orient` "split", "index" or "columns"."""
    if whole.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in whole.values()):
        refuse_repeats(names := [str(column) for column in whole["columns"]], name)
        if not all(isinstance(row, list) and len(row) == len(names) for row in whole["data"]):
            raise InputError(f"{name}: each row of data must be a list with a value for each of the columns")
        return [dict(zip(names, row, strict=True)) for row in whole["data"]]
    parts = list(whole.values())
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    if all(map(str.isdigit, whole)):
        return parts
    if all(map(str.isdigit, parts[0])) and all(part.keys() == parts[0].keys() for part in parts):
        return [{column: cells[index] for column, cells in whole.items()} for index in parts[0]]
    return None


def _wrapping_key(record: Record, split: str) -> str | None:
    """The key of the rows, in a file such as `{"version": 1, "data": [...]}`."""
    if any(plain_name(name) in PROMPT_KEYS for name in record):
        return None
    for key in (split, *_WRAPPERS):
        if isinstance(rows := record.get(key), list) and all(isinstance(row, dict) for row in rows):
            return key
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                raise ValueError(f"the key {key} appears twice, with different values")
    return record


# pandas and Python write NaN for a missing value.
_decode = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_constant=lambda word: None if word == "NaN" else float(word)
).raw_decode


def _objects(pieces: Iterator[str], name: str) -> RecordStream:
    text, at = "", 0
    line, counted = 1, 0  # The line of text[counted].
    count, in_array, closed = 0, False, False
    while True:
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, at)
        counted = at
        if at == len(text):
            text, at, counted = next(pieces, ""), 0, 0
            if text:
                continue
            if in_array and not closed:
                raise InputError(f"{name}:{line}: the array is never closed; is the file cut short?")
            return
        # A whole array is often on one line.
        source = f"{name}:{line} (row {count + 1})" if in_array else f"{name}:{line}"
        if closed:
            raise InputError(f"{name}:{line}: there is more after the array's end; each row must be one JSON object")
        if text[at] == ("]" if in_array else "[") and (in_array or not count):
            in_array, closed, at = True, in_array, at + 1
            continue
        try:
            record, end = _decode(text, at)
        except json.JSONDecodeError as error:
            # No token spans lines, so only an error on the last line can be due to the end of the piece.
            if text.find("\n", error.pos) < 0:
                if len(text) - at > MAX_ROW_SIZE:
                    raise too_large(source) from None
                # Doubling keeps a large row from being parsed again for every piece.
                if more := _at_least(pieces, len(text) - at):
                    text, at, counted = text[at:] + more, 0, 0
                    continue
            raise InputError(f"{source}: not JSON ({_cause(error, at, line)})") from None
        except RecursionError:
            raise _too_deep(source) from None
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
        if type(record) is not dict:
            raise InputError(f"{source}: each row must be one JSON object, not a {type(record).__name__}")
        if end - at > 2 * MAX_DEPTH:
            if end - at > MAX_ROW_SIZE:
                raise too_large(source)
            if text.count("{", at, end) + text.count("[", at, end) > MAX_DEPTH and is_too_deep(record):
                raise _too_deep(source)
        yield source, record
        count, at = count + 1, end


def _at_least(pieces: Iterator[str], size: int) -> str:
    text = ""
    while len(text) < size and (piece := next(pieces, "")):
        text += piece
    return text


def _cause(error: json.JSONDecodeError, start: int, line: int) -> str:
    if not error.doc[error.pos :].strip():
        return "the file ends inside this row"
    line += error.doc.count("\n", start, error.pos)
    before, rest = error.doc[start : error.pos].rstrip(), error.doc[error.pos : error.pos + 80]
    if rest.startswith(("#", "//", "/*")):
        cause = "JSON has no comments; remove the one"
    elif rest.startswith("```"):
        cause = "remove the Markdown fence"
    elif before.endswith(",") and rest[0] in "]}":
        cause = "a comma before the closing bracket"
    else:
        cause = error.msg.removesuffix(" at")
    return f"{cause} at line {line}, column {error.colno}"


def _too_deep(source: str) -> InputError:
    return InputError(f"{source}: not JSON that Forge reads: it is nested deeper than the limit of {MAX_DEPTH} levels")


@dataclass(frozen=True)
class _Line:
    """A line, read as if it were the header. A quoted cell may carry it on over line breaks."""

    index: int
    text: str
    delimiter: str
    spaced: bool
    """Whether a space follows every delimiter, as in prose or in a table that was typed by hand."""

    @property
    def stop(self) -> int:
        """The index of the line after it."""
        return self.index + self.text.count("\n", 0, -1) + 1

    @property
    def names(self) -> list[str]:
        return _names(self.cells_of(self.text))

    def cells_of(self, text: str) -> list[str]:
        return next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True))


def read_table(pieces: Iterator[str], name: str, rate: Rate, usual_delimiter: str) -> RecordStream:
    """`usual_delimiter` is that of the file's extension, for a header of one column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _lines(pieces, name)
    head = list(islice(lines, _HEADER_WITHIN))
    if not (filled := _filled_lines(head, usual_delimiter, rate)):
        return
    header = _find_header(filled, rate, name)
    below, names = head[header.stop :], header.names
    refuse_repeats(names, f"{name}:{header.index + 1}")
    width, has_unnamed = len(names), "" in names
    source, size = "", 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in chain(below, lines):
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise InputError(f"{too_large(source)}; is a quote never closed?")
            yield line

    reader = csv.reader(measured(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        source, size = f"{name}:{header.stop + reader.line_num + 1}", 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
            raise InputError(
                f'{source}: {cause}; put the whole cell in quotes, and write a quote in it as ""'
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip(" \t\xa0\x1a"):
            continue
        if cells[0].lstrip("\ufeff").strip() == names[0] and _names(cells) == names:
            continue  # Joined files repeat the header.
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            if cells == ["```"]:
                raise InputError(f"{source}: remove the Markdown fence around the table")
            raise InputError(
                f"{source}: the row has {len(cells)} cells, but the header on line {header.index + 1} has {width}; "
                f"a cell that holds {header.delimiter!r} or a line break must be in quotes"
            )
        record = dict(zip(names, cells, strict=False))
        if has_unnamed:
            del record[""]  # The index that pandas writes, or a spreadsheet's margin.
        yield source, record


def _lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    line = 1
    for piece in pieces:
        line += piece.count("\n")
        if len(piece) - piece.rfind("\n") > MAX_ROW_SIZE:
            raise too_large(f"{name}:{line}")
        yield from io.StringIO(piece)


def _filled_lines(head: list[str], usual_delimiter: str, rate: Rate) -> list[_Line]:
    """Each line is sniffed alone: the cells of a data set are prose, which is full of commas and line breaks."""
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t"]  # Of the others it takes the most frequent.
    filled: list[_Line] = []
    delimiters, stop = ",;\t|", 0
    for text in _LINE.findall("".join(head)):
        index, stop = stop, stop + text.count("\n")
        if not filled and (hint := _EXCEL_HINT.fullmatch(text)):
            delimiters = usual_delimiter = hint[1]
            continue
        line = _Line(index, text, usual_delimiter, False)
        with suppress(csv.Error):  # It has no delimiter.
            dialect = sniffer.sniff(text[:_LONGEST_HEADER].strip().replace("\n", " "), delimiters)
            line = _Line(index, text, dialect.delimiter, bool(dialect.skipinitialspace))
        # In `question;answer (EUR, net, rounded)` the delimiter is not the most frequent.
        for delimiter in () if filled else delimiters:
            with suppress(csv.Error, ValueError):
                line = max(line, _Line(index, text, delimiter, False), key=lambda reading: rate(reading.names))
        with suppress(csv.Error, ValueError):
            filled += [line] if line.names else []
    return filled


def _find_header(lines: list[_Line], rate: Rate, name: str) -> _Line:
    """The first line, unless it is a title: one of those that cannot be the start of the table that follows them."""
    header, rating, doubted = lines[0], rate(lines[0].names), None
    for count, line in enumerate(lines[1:], start=1):
        if (own := rate(line.names)) <= max(rating, _NAMES_PROMPT - 1):
            continue
        is_plain = own == _NAMES_BOTH or len(line.names) == 1
        is_set_apart = line.index > lines[count - 1].stop and _next_index(lines, count) == line.stop
        rivals = [above for above in lines[:count] if len(_names(line.cells_of(above.text))) >= len(line.names)]
        if is_plain:
            rivals = [] if is_set_apart else [above for above in rivals if line.spaced or not above.spaced]
        if not rivals:
            header, rating = line, own
        doubted = doubted or (rivals and (rivals[0], line))
    if doubted and rating < _NAMES_PROMPT:
        above, line = doubted
        raise InputError(
            f"{name}:{above.index + 1}: either this line or line {line.index + 1} is the header. If this one is, set "
            f"dataset.prompt_key to one of the columns {', '.join(above.names):.500}. If it is a title, remove it"
        )
    return header


def _next_index(lines: list[_Line], position: int) -> int | None:
    return lines[position + 1].index if position + 1 < len(lines) else None


def _names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
