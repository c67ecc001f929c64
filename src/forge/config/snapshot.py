"""The user's code and chat template as a run found them at its start, for every process that it ever starts.

The controller reads them once, and each process is handed the bytes. Modules keep their own paths, so `__file__`,
tracebacks and the files beside them work as usual.
"""

import linecache
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from forge.config.input_files import DataVersion, ModelFiles, OpenedFiles
from forge.config.paths import WorkingFolder, expanded

T = TypeVar("T")


@dataclass(frozen=True)
class InputSnapshot:
    files: dict[str, bytes] = field(default_factory=dict)
    """The contents of each file, by its absolute path."""
    named: dict[str, str] = field(default_factory=dict)
    """The path of each file that the config names, with links followed."""
    data: tuple[DataVersion, ...] = ()
    """Of each source of the training data. That is too large to carry, so its readers check that it is the same."""
    working_folder: WorkingFolder = field(default_factory=WorkingFolder)
    """All paths here are those of the run's start, and the project may have been renamed since."""
    model: ModelFiles = field(default_factory=ModelFiles)
    """Libraries read these from their folders, so their readers ask `model_folder` for the path."""
    opened: OpenedFiles = field(default_factory=OpenedFiles)
    """What the code reads as it is imported. Each process that imports it checks that these are still the same."""
    images: dict[str, str] = field(default_factory=dict)
    """For each source of the training data that names image files, one digest of them all."""

    def with_logs(self, logs: Path | None) -> "InputSnapshot":
        return replace(self, opened=replace(self.opened, logs=logs))

    @cached_property
    def names(self) -> set[str]:
        """The names of the files, less `.py`, and their folders. Other imports, such as torch's, pass quickly."""
        return {part.removesuffix(".py") for file in self.files for part in Path(file).parts}

    @cached_property
    def folders(self) -> set[str]:
        """Every folder that holds a file. An agent's framework may add thousands, if it is installed from source."""
        return {str(folder) for file in self.files for folder in Path(file).parents}


_current = InputSnapshot()


def current() -> InputSnapshot:
    """The snapshot that this process uses. Outside a run it is empty, and all is read from the disk."""
    return _current


def use(snapshot: InputSnapshot) -> None:
    global _current
    _current = snapshot
    if snapshot.files:
        _hook_imports()
    snapshot.opened.note_writes(snapshot.working_folder)


def within(snapshot: InputSnapshot, function: Callable[[], T]) -> T:
    """Call `function` in a new process, which is to use its parent's snapshot, as its own children are."""
    use(snapshot)
    # A child of `spawn`, `forkserver` or joblib unpickles these settings before it imports its function.
    multiprocessing.current_process()._config["forge"] = _ForChildren()  # type: ignore[attr-defined]
    return function()


class _ForChildren:
    def __reduce__(self) -> tuple[Any, ...]:
        return within, (_current, _ForChildren)


def locate(name: str) -> Path | None:
    """The file that a config's path stands for, if there is one or was at the start of the run."""
    if name in _current.named:
        return Path(_current.working_folder.present_path(_current.named[name]))
    return path.resolve() if (path := expanded(name)).is_file() else None


def read(name: str) -> bytes:
    """The contents of a file that the config names."""
    return _current.files[_current.named[name]] if name in _current.named else expanded(name).read_bytes()


def model_folder(folder: str) -> str:
    """Where to read a model or a tokenizer now. Raises unless its small files are those that the run began with."""
    _current.model.require_unchanged(folder, present_name := _current.working_folder.present_path(folder))
    return present_name


def _source(path: str) -> bytes | None:
    if Path(path).stem not in _current.names:
        return None
    paths = [os.path.abspath(path), os.path.realpath(path)]
    paths += _current.working_folder.first_paths(paths)
    return next((_current.files[one] for one in paths if one in _current.files), None)


@cache
def _hook_imports() -> None:
    from_disk = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if (source := _source(loader.path)) is None:
            return from_disk(loader, name)
        # Tracebacks and `inspect` never read an entry again that has no time.
        linecache.cache[loader.path] = (len(source), None, decode_source(source).splitlines(True), loader.path)
        return loader.source_to_code(source, loader.path)

    # On the class, since the user's code may make loaders of its own, with `spec_from_file_location`.
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _RemovedModules)


class _RemovedModules:
    """Finds the modules of the snapshot whose files have been moved or deleted since."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if (stem := name.rpartition(".")[2]) not in _current.names:
            return None
        folders = list(sys.path if path is None else path)
        places = [os.path.abspath(os.path.join(folder, stem)) for folder in folders]
        firsts = _current.working_folder.first_paths(places)
        for index, (place, first) in enumerate(zip(places, firsts, strict=True)):
            for ending in ("/__init__.py", ".py"):
                if first + ending in _current.files and not os.path.isfile(file := place + ending):
                    earlier = PathFinder.find_spec(name, folders[:index])
                    return earlier if earlier and earlier.origin else spec_from_file_location(name, file)
        held = [place for place, first in zip(places, firsts, strict=True) if first in _current.folders]
        if not held or PathFinder.find_spec(name, folders):
            return None
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = held
        return namespace
