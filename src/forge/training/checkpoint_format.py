"""A checkpoint's files, and how it becomes whole or is removed in one step. It needs no torch.

checkpoints/step_N/
    manifest.json            the format version, and the size and checksum of every other file
    state.json               `State`
    groups.jsonl             sampled and not yet trained
    .metadata, __*.distcp    the tensors, as one `torch.distributed.checkpoint`
"""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from forge.config.paths import unused
from forge.errors import InputError

FORMAT_VERSION = 2
FOLDER = "checkpoints"
MANIFEST, STATE, GROUPS, INDEX = "manifest.json", "state.json", "groups.jsonl", ".metadata"

# Any other error, such as a lack of permission, says nothing about the checkpoint.
_LOST = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EIO)


class Damaged(Exception):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checksum:
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            return cls(file.tell(), digest.hexdigest())


@dataclass(frozen=True)
class State:
    step: int
    version: int
    skipped_in_a_row: int
    config: dict[str, Any]
    inputs: dict[str, str | None]
    """The config's `model`, `tokenizer` and `chat_template` as absolute paths, for an export from anywhere; and
    the checksum of the starting `weights`, which hold all that is not trained."""
    digests: dict[str, Any] = field(default_factory=dict)
    """The digests of the user's code and the data that it was trained with."""
    chat_template: str | None = None
    """The text of the config's `chat_template`, as the file may be edited before an export."""
    dtype: str | None = None
    """What the trainer computed in. Release 0.1 did not note it."""

    def require_weights(self, checksum: str, folder: str) -> None:
        """What was trained would fit the frozen weights of any model of the same shape."""
        if self.inputs.get("weights") not in (None, checksum):
            raise InputError(
                f"step {self.step} was trained on other weights than {folder} now holds; "
                "put the starting model back there"
            )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State
    tensor_files: dict[str, Checksum]
    """The tensors' files, which have the right sizes. Their contents are left to `find_damage`."""


def steps_in(root: Path) -> dict[int, Path]:
    """The checkpoints in a run's `checkpoints/`, whole or not, the newest first."""
    found = {int(path.name[5:]): path for path in root.glob("step_*") if re.fullmatch(r"step_(0|[1-9]\d*)", path.name)}
    return dict(sorted(found.items(), reverse=True))


def open_checkpoint(path: Path) -> Checkpoint:
    """Check all but the contents of the tensors' files. Raises Damaged, or InputError for a newer format."""
    try:
        files = _read_manifest(path)
        _check_sizes(path, files)
        if damage := find_damage(path, {name: files.pop(name) for name in (STATE, GROUPS)}):
            raise Damaged(damage)
        stored = json.loads((path / STATE).read_bytes())
        state = State(**{part.name: stored[part.name] for part in fields(State) if part.name in stored})
    except OSError as error:
        if error.errno not in _LOST:
            raise InputError(f"{error.filename or path} cannot be read: {error.strerror}") from None
        raise Damaged(f"{Path(error.filename or path).name} cannot be read: {error.strerror}") from None
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise Damaged(f"{STATE} is not valid: {error}") from None
    if path.name != f"step_{state.step}":
        raise Damaged(f"it holds step {state.step}")
    return Checkpoint(path, state, files)


def _read_manifest(path: Path) -> dict[str, Checksum]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format_version"]
        files = {} if version not in (1, FORMAT_VERSION) else {k: Checksum(**v) for k, v in manifest["files"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Damaged(f"{MANIFEST} is not valid: {type(error).__name__}: {error}") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this Forge reads up to {FORMAT_VERSION}; upgrade Forge")
    if not {STATE, GROUPS, INDEX} <= files.keys() or any(Path(name).name != name or "\0" in name for name in files):
        raise Damaged(f"{MANIFEST} does not list the files of format {FORMAT_VERSION}")
    return files


def _check_sizes(path: Path, files: Mapping[str, Checksum]) -> None:
    for name, expected in files.items():
        if (size := (path / name).stat().st_size) != expected.bytes:
            raise Damaged(f"{name} has {size} bytes, not {expected.bytes}")


def find_damage(path: Path, files: Mapping[str, Checksum]) -> str | None:
    for name, expected in files.items():
        try:
            if Checksum.of(path / name) != expected:
                return f"{name} does not match its checksum"
        except OSError as error:
            # A file that the controller sees and a rank does not is a fault of the mounts.
            if error.errno != errno.EIO:
                raise InputError(f"{path / name} cannot be read: {error.strerror}") from None
            return f"{name} cannot be read: {error.strerror}"
    return None


def partial_path(root: Path, step: int) -> Path:
    """A new name each time, so that a rank which still writes an abandoned save cannot reach a later one."""
    return root / f".step_{step}.{uuid.uuid4().hex[:8]}.partial"


def seal(partial: Path, state: State, groups: Iterable[str], tensor_files: Mapping[str, Checksum]) -> None:
    """Add the JSON to the ranks' files, and put all of it on the disk."""
    _check_sizes(partial, tensor_files)
    files = dict(tensor_files)
    for name, lines in {STATE: [json.dumps(asdict(state), indent=1, default=str)], GROUPS: groups}.items():
        _write(partial / name, lines)
        files[name] = Checksum.of(partial / name)
    manifest = {"format_version": FORMAT_VERSION, "files": {name: asdict(files[name]) for name in sorted(files)}}
    _write(partial / MANIFEST, [json.dumps(manifest, indent=1)])
    sync(partial)


def commit(partial: Path, step: int) -> None:
    partial.rename(partial.with_name(f"step_{step}"))
    sync(partial.parent)
    sync(partial.parent.parent)


def surplus(root: Path, keep: int, best: int | None = None) -> dict[int, Path]:
    """The checkpoints that are neither among the `keep` newest nor that of the step `best`."""
    return {step: path for step, path in list(steps_in(root).items())[keep:] if step != best}


def prune(root: Path, keep: int, best: int | None = None) -> None:
    for step, path in surplus(root, keep, best).items():
        _keep_foreign_files(path)
        # Half removed under its own name, it would look damaged.
        path.rename(partial_path(root, step))
    clear_partial(root)


def _keep_foreign_files(path: Path) -> None:
    """Move what the user has put in a checkpoint to a folder beside it."""
    ours = re.compile(rf"{MANIFEST}|{STATE}|{GROUPS}|\{INDEX}|__\d+_\d+\.distcp")
    if not path.is_symlink() and (foreign := [one for one in path.glob("*") if not ours.fullmatch(one.name)]):
        (kept := unused(path.with_name(f"{path.name}.kept"))).mkdir()
        for one in foreign:
            one.rename(kept / one.name)


def clear_partial(root: Path) -> None:
    for path in root.glob(".step_*.partial"):
        if path.is_symlink():
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Path) -> Path:
    return path.rename(unused(path.with_name(f"{path.name}.damaged")))


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _write(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    sync(path)
