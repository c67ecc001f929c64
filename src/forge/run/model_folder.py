"""Replaces a run's `model/` in one step, and keeps whatever the user has put or edited in it."""

import ctypes
import filecmp
import os
import re
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from forge.config.model import INCOMPLETE
from forge.config.paths import unused
from forge.training.checkpoint_format import sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ADAPTER = re.compile(r"adapter_model\.safetensors")
_WHOLE_WEIGHTS = re.compile(rf"model(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index\.json|{INCOMPLETE}")
# Left beside a model of another kind, or with another template, they would change what is loaded.
_LOADED = re.compile(
    rf"(generation_|adapter_)?config\.json|chat_template\.(jinja|json)|{_ADAPTER.pattern}|{_WHOLE_WEIGHTS.pattern}"
)


class ModelFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / "model"
        self._old = run / ".model.old"

    def recover(self) -> None:
        """Put back a model that was set aside by a run which died before the new one took its place."""
        if self._old.exists() and not self.path.exists():
            self._old.rename(self.path)

    def clean_up(self) -> None:
        """Finish what an interrupted export or `publish` has left."""
        for partial in self.path.parent.glob(".model*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        self._retire_old()

    def new_partial(self) -> Path:
        """An empty folder for an export. No other run's folder has its parent, so no export can go astray."""
        self.clean_up()
        (partial := self.path.with_name(f".model.{uuid.uuid4().hex[:8]}.partial") / "model").mkdir(parents=True)
        return partial

    def publish(self, partial: Path) -> None:
        """Make a whole folder the run's `model/`, in place of any earlier one."""
        for path in (*partial.iterdir(), partial):
            sync(path)
        if not os.path.lexists(self.path):
            partial.rename(self.path)
        # By way of this name, so that the user's files are never in a folder that a later run would just remove.
        elif not _exchange(partial.rename(self._old), self.path):
            self._old.rename(partial)
            self.path.rename(self._old)
            with ExitStack() as failed:
                failed.callback(self._old.rename, self.path)
                partial.rename(self.path)
                failed.pop_all()
        sync(self.path.parent)
        self.clean_up()

    def _retire_old(self) -> None:
        """Remove the old weights, and move all else that the new model lacks into it."""
        if self._old.is_symlink() or self._old.is_file():
            self._old.rename(unused(self.path.with_name("model.previous")))
        if not self._old.exists():
            return
        # Those of the other kind may be the user's, who has merged an adapter in place.
        replaced = _ADAPTER if any(map(_ADAPTER.fullmatch, os.listdir(self.path))) else _WHOLE_WEIGHTS
        for old in self._old.iterdir():
            new = self.path / old.name
            if replaced.fullmatch(old.name) or (new.is_file() and old.is_file() and filecmp.cmp(old, new, False)):
                old.unlink()
            elif os.path.lexists(new) or _LOADED.fullmatch(old.name):
                old.rename(unused(new.with_name(f"{new.name}.previous")))
            else:
                old.rename(new)
        with suppress(OSError):  # NFS keeps a file that is open under a hidden name.
            self._old.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, if the system can. NFS cannot."""
    with suppress(AttributeError):
        return not ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return False
