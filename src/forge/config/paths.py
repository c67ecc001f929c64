"""Paths as users type them, and paths that follow a folder when it is renamed."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from forge.errors import InputError

IN_MEMORY = "in_memory"
"""In a run's folder, the rows and functions that `forge.train` was given, each in a folder named for its contents."""


def expanded(text: str) -> Path:
    """The path with `~` expanded. One that the system cannot even look for is an error, unlike a missing one."""
    path = Path(os.path.expanduser(text))
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"{text} cannot be opened: {error.strerror}") from None
    return path


def unused(path: Path) -> Path:
    """`path`, or if that is taken, the first of `path.1`, `path.2` and so on that is not."""
    names = (path.with_name(f"{path.name}.{number}") if number else path for number in count())
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def following(folder: Path) -> Iterator[Path]:
    """A path that leads to this very folder, even once it is renamed and another takes its name.

    It works on this host only. Its `resolve()` gives the folder's name at that moment.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Path("/proc/self/fd").resolve() / str(descriptor)
    finally:
        os.close(descriptor)


def with_folder_names(text: str) -> str:
    """A message in which each of this process's paths from `following` has its folder's name."""
    return re.sub(rf"{Path('/proc/self/fd').resolve()}/\d+", lambda found: os.path.realpath(found[0]), text)


@dataclass(frozen=True)
class WorkingFolder:
    """Translates absolute paths across renames of the working folder and of those above it.

    A process stays in its working folder whatever that is called, and so do those that it starts.
    """

    _inodes: dict[str, int] = field(default_factory=dict)
    """Each folder's inode, by its first name."""
    _first_names: dict[str, str] = field(default_factory=dict)
    """Each folder's first name, by each later one seen here, since a module's path keeps the name of its time."""

    @classmethod
    def here(cls) -> "WorkingFolder":
        return cls(_enclosing_folders())

    def present_path(self, path: str) -> str:
        """Where a path from the time of `here` has gone."""
        return _rebased(path, self._present_names())

    def first_paths(self, paths: Iterable[str]) -> list[str]:
        """What paths were at the time of `here`."""
        self._present_names()
        return [_rebased(path, self._first_names) for path in paths]

    def _present_names(self) -> dict[str, str]:
        # Only new names count: another host may have copies of the folders, with any inodes.
        new = {inode: name for name, inode in _enclosing_folders().items() if name not in self._inodes}
        names = {first: new[inode] for first, inode in self._inodes.items() if inode in new}
        self._first_names.update({name: first for first, name in names.items()})
        return names


def _enclosing_folders() -> dict[str, int]:
    """The inodes of the working folder and of those above it. A mount point is never renamed, and shares its number."""
    inodes = {}
    with suppress(OSError):
        for folder in (Path.cwd(), *Path.cwd().parents):
            if not folder.is_mount():
                inodes[str(folder)] = folder.stat().st_ino
    return inodes


def _rebased(path: str, names: dict[str, str]) -> str:
    """The path, with the innermost of its folders that is a key of `names` replaced."""
    old = max((name for name in names if f"{path}/".startswith(f"{name}/")), key=len, default=None)
    return names[old] + path.removeprefix(old) if old else path
