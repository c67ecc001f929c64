"""Tells whether a run's input files are still those that it began with.

They are the training data; the model's config, tokenizer and chat template; and the files that the user's code reads
as it is imported, such as a rubric, which Python's audit events show. One that the code also writes, such as a cache,
is no input. A worker may write it long after the controller has seen it read, so each process notes that in the run's
`logs/`, before it writes.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

from forge.config.paths import WorkingFolder
from forge.errors import InputError

MAX_HASHED_STREAM_BYTES = 256 << 20

MERGED_FROM = "starting_adapter.sha256"
"""In the folder of a merged adapter, the digest of that adapter and of its base model."""
_CONFIG = ("config.json", "generation_config.json", MERGED_FROM)
_TOKENIZER = (
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")

_WRITTEN = "written_by_your_code.jsonl"
_EVENTS = frozenset(("open", "os.rename", "os.remove"))


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int


@dataclass(frozen=True)
class DataVersion:
    name: str = ""
    """The data's `path` in the config."""
    digests: dict[str, str] = field(default_factory=dict)
    """Each file's digest, in the order of reading. A file of the hub has its commit in its name."""
    by_contents: bool = True
    """False for a stream that is too large to read for this, whose digests are of sizes and times."""
    _stamps: dict[str, _Stamp | None] = field(default_factory=dict)
    _folder: WorkingFolder = field(default_factory=WorkingFolder)

    @classmethod
    def of(cls, name: str, files: Sequence[str], streaming: bool) -> "DataVersion":
        stamps = {file: _stamp(file) for file in files}
        size = sum(stamp.size for stamp in stamps.values() if stamp)
        by_contents = not streaming or size <= MAX_HASHED_STREAM_BYTES
        return cls(
            name, {file: _digest(file, by_contents) for file in files}, by_contents, stamps, WorkingFolder.here()
        )

    def require_same(self, name: str, files: Sequence[str]) -> None:
        """Call it after loading the data set `name` from `files`. Offline, a hub data set's are not known."""
        files = self._folder.first_paths(files)
        if name == self.name and files and self.digests and (others := sorted(self.digests.keys() ^ files)):
            raise _changed(f"{others[0]} has {'left' if others[0] in self.digests else 'joined'} the data set")
        self.require_unchanged(name)

    def require_unchanged(self, name: str, is_open: bool = False) -> None:
        """Call it after reading the data set `name`. A file that `is_open` is not affected by one that replaces it."""
        for file, known in self._stamps.items() if name == self.name else ():
            if not known or (now := _stamp(path := self._folder.present_path(file))) == known:
                continue
            if is_open and len(self._stamps) == 1 and (not now or now.inode != known.inode):
                continue
            if _digest(path, self.by_contents) != self.digests[file]:
                raise _changed(f"{path} has changed")
            self._stamps[file] = now


def _changed(what: str) -> InputError:
    return InputError(
        f"{what} during the run, which has to read it again. Put it back as it was and run the same command, or run "
        "that as it is to be told how to accept the change"
    )


def _stamp(file: str) -> _Stamp | None:
    if not os.path.isfile(file):
        return None
    status = os.stat(file)
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _digest(file: str, by_contents: bool) -> str:
    if (stamp := _stamp(file)) and by_contents:
        with open(file, "rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest()
    # Whole seconds, as some tools that copy a file with its time keep no more.
    return hashlib.sha256((f"{stamp.size} {stamp.modified_ns // 10**9}" if stamp else file).encode()).hexdigest()


@dataclass(frozen=True)
class ModelFiles:
    _patterns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names that count in each folder, whether or not a file has them yet."""
    _digests: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each file's digest, by folder and name."""

    @classmethod
    def of(
        cls,
        model_folder: str,
        tokenizer_folder: str,
        with_template: bool,
        with_code: bool = False,
        with_processor: bool = False,
    ) -> "ModelFiles":
        """Take the files' digests. Without `with_template` the run has a chat template of its own."""
        patterns: dict[str, tuple[str, ...]] = {model_folder: _CONFIG + PROCESSOR_FILES * with_processor}
        patterns[tokenizer_folder] = patterns.get(tokenizer_folder, ()) + _TOKENIZER + _TEMPLATES * with_template
        patterns = {folder: names + ("*.py",) * with_code for folder, names in patterns.items()}
        return cls(patterns, {folder: _digests(folder, names) for folder, names in patterns.items()})

    @property
    def digests(self) -> dict[str, str]:
        """Each file's digest, by its path."""
        return {f"{folder}/{name}": one for folder, files in self._digests.items() for name, one in files.items()}

    def require_unchanged(self, folder: str, present_name: str) -> None:
        if (first := self._digests.get(folder)) is None:
            return
        if not Path(present_name).is_dir():
            raise InputError(
                f"{present_name} has been moved or deleted during the run, which has to read it again. Put it back "
                "and run the same command"
            )
        for name, _ in sorted(first.items() ^ _digests(present_name, self._patterns[folder]).items()):
            raise InputError(
                f"{present_name}/{name} has changed during the run, which has to read it again. Put it back as it was "
                "and run the same command, or run that as it is to be told how to accept the change"
            )


def _digests(folder: str, patterns: tuple[str, ...]) -> dict[str, str]:
    files = {path: path.stat() for pattern in patterns for path in Path(folder).glob(pattern) if path.is_file()}
    return {
        str(path.relative_to(folder)): _model_file_digest(path, status.st_ino, status.st_size, status.st_ctime_ns)
        for path, status in sorted(files.items())
    }


@cache
def _model_file_digest(path: Path, *stamp: int) -> str:
    """A file's digest, once for each `stamp`: a tokenizer has tens of MB, and a starting role asks several times."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Read(NamedTuple):
    path: str
    module: str
    """The file of the innermost module that was being imported."""
    caller: str
    """The file that asked, the standard library apart."""


_reads: set[Read] = set()
_writes: set[str] = set()
_is_importing = False


@contextmanager
def noting_reads() -> Iterator[None]:
    global _is_importing
    _hook_reads()
    before, _is_importing = _is_importing, True
    try:
        yield
    finally:
        _is_importing = before


def reads() -> list[Read]:
    """The reads within `noting_reads`, of files that nothing there wrote."""
    written = set(map(os.path.realpath, _writes))
    return [read for read in _reads if os.path.realpath(read.path) not in written]


@cache
def _hook_reads() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if not _is_importing or event not in _EVENTS:
            return
        for path, is_write in _accesses(event, arguments):
            if is_write:
                _writes.add(path)
            elif not path.endswith((".py", ".pyc")):
                codes = [
                    frame.f_code
                    for frame, _ in walk_stack(sys._getframe(1))
                    if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
                ]
                if module := next((code for code in codes if code.co_name == "<module>"), None):
                    _reads.add(Read(path, os.path.abspath(module.co_filename), os.path.abspath(codes[0].co_filename)))

    sys.addaudithook(note)


def _accesses(event: str, arguments: tuple[Any, ...]) -> Iterator[tuple[str, bool]]:
    """Each path of an event, and whether its file is written."""
    is_write = event != "open" or arguments[2] & os.O_ACCMODE != os.O_RDONLY
    for path in arguments[: 2 if event == "os.rename" else 1]:
        with suppress(TypeError, OSError):  # It is a descriptor, or the working folder is gone.
            yield os.path.abspath(os.fsdecode(path)), is_write


def written_files(logs: Path | None) -> set[str]:
    """The files that the code of a run with these logs has written, of the ones that it reads as it is imported."""
    paths = set()
    with suppress(OSError):
        for line in (logs / _WRITTEN).read_bytes().splitlines() if logs else ():
            with suppress(ValueError):  # A full disk has cut it short.
                paths.add(json.loads(line))
    return paths


@dataclass(frozen=True)
class OpenedFiles:
    _versions: dict[str, DataVersion] = field(default_factory=dict)
    logs: Path | None = None
    """The run's, by a path that works on this host."""

    @classmethod
    def of(cls, paths: Iterable[str]) -> "OpenedFiles":
        return cls({path: DataVersion.of(path, [path], streaming=True) for path in paths})

    @property
    def digests(self) -> dict[str, str]:
        return {path: version.digests[path] for path, version in self._versions.items()}

    def require_unchanged(self) -> None:
        """Call it after importing the user's code."""
        for path, version in self._versions.items():
            try:
                version.require_unchanged(path)
            except InputError:
                if path not in written_files(self.logs):
                    raise

    def note_writes(self, folder: WorkingFolder) -> None:
        """Note this process's writes from now on."""
        logs, unwritten = self.logs, self._versions.keys() - written_files(self.logs)
        if not logs or not unwritten:
            return
        names = {os.path.basename(name) for file in unwritten for name in (file, os.path.realpath(file))}

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            for path, is_write in _accesses(event, arguments) if event in _EVENTS else ():
                for file in [*unwritten] if is_write and os.path.basename(path) in names else ():
                    if os.path.realpath(folder.present_path(file)) == os.path.realpath(path):
                        with suppress(OSError), (logs / _WRITTEN).open("a") as record:
                            record.write(json.dumps(file) + "\n")
                        unwritten.discard(file)

        sys.addaudithook(note)
