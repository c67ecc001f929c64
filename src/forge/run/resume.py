"""Whether a config may go on with the run that a folder holds."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

import yaml

from forge.config.keys import AUTO, REQUIRED, keys_with
from forge.config.paths import IN_MEMORY, expanded
from forge.config.schema import LossConfig, MixtureConfig, SameConfig, TrainingConfig
from forge.config.snapshot import InputSnapshot
from forge.config.stored import environment_digests, resolved
from forge.errors import InputError
from forge.observability import notice
from forge.planning.advice import changed
from forge.rewards.functions import JUDGE
from forge.rewards.judge import CONNECTION_OPTIONS
from forge.run.algorithm import apps, find_algorithm
from forge.run.inputs import InputDigests
from forge.training import checkpoint_format as disk

DIGESTS = "inputs.json"
# All that release 0.1 recorded of its inputs.
_DATA_CHECKSUM = "data.sha256"
_BLOCKS, _BLOCK_BYTES = 256, 1 << 20


def with_started_values(config: SameConfig) -> tuple[SameConfig, dict[str, str]]:
    """A run that goes on keeps what it started with for these keys, where they are `auto`. Returns the reasons too."""
    folder, earlier = expanded(str(config.output_dir)), {}
    changes: dict[str, Any] = {}
    with suppress(InputError, OSError):  # `check` says what is wrong with a folder.
        if _has_trained(folder):
            earlier = _started_with(folder, _newest_checkpoint(folder), type(config))
    for key in keys_with(config, "kept"):
        with suppress(LookupError, TypeError):  # The run there is of another algorithm.
            if attrgetter(key)(config) == AUTO and type(value := reduce(getitem, key.split("."), earlier)) is int:
                changes[key] = value
    return changed(config, changes), {key: f"{value}, as the run started with it" for key, value in changes.items()}


def fixed_environment(config: TrainingConfig, snapshot: InputSnapshot) -> dict[str, str]:
    """The digests of the keys that come from the environment and may not change. Data in files may move."""
    movable = [key for key, data in zip(_path_keys(config), snapshot.data, strict=False) if data.digests]
    free = [*keys_with(config, "may_change"), *movable, *_connection_keys(config)]
    return {key: digest for key, digest in environment_digests(config).items() if not _is_within(key, free)}


def _path_keys(config: TrainingConfig) -> list[str]:
    """The key of each training source's path."""
    return [f"dataset.sources.{index}.path" for index in range(len(config.dataset.sources))] or ["dataset.path"]


def _connection_keys(config: TrainingConfig) -> Iterator[str]:
    """The keys that say how each judge of the training data is reached."""
    lists = {f"dataset.sources.{i}.rewards": own.get("rewards", ()) for i, own in enumerate(config.dataset.sources)}
    for key, entries in (lists | {"rewards": config.online.rewards if config.online else ()}).items():
        for index, entry in enumerate(entries):
            if isinstance(entry, dict) and entry.get("fn") == JUDGE:
                yield from (f"{key}.{index}.options.{name}" for name in CONNECTION_OPTIONS)


def _is_within(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def check(folder: Path, config: TrainingConfig, digests: InputDigests) -> bool:
    """Raise unless `config` may use the folder. Returns whether the run there is complete. It writes nothing."""
    status, checkpoint = _read_status(folder), _newest_checkpoint(folder)
    elsewhere = "choose another output_dir, or delete it"
    if not status and not checkpoint:
        ours = ("model", "rollouts", "eval", disk.FOLDER, "config.yaml", "metrics.jsonl", "status.json")
        if taken := [name for name in (*ours, "report.html", "placement.json", DIGESTS) if (folder / name).exists()]:
            raise InputError(f"output_dir={folder} already holds {' and '.join(taken)}, but no run; {elsewhere}")
        return False
    if not _has_trained(folder):
        return False

    has_model, earlier = (folder / "model").exists(), _started_with(folder, checkpoint, type(config))
    if _is_another_algorithms(earlier, config):
        raise InputError(
            f"output_dir={folder} holds a run of another algorithm; choose another output_dir. "
            f"To start from what it has learnt, set model={folder / 'model'}"
        )
    changes = forbidden_changes(earlier, config)
    earlier_digests = _digests_of(folder, checkpoint, config, digests).without_written(folder)
    for key in changes:
        if any(_is_within(hidden, [key]) for hidden in (*environment_digests(config), *earlier_digests.environment)):
            changes[key] = f"{key} has changed"  # A value from the environment may be a secret.
    if digests.has_data_of(earlier_digests):  # It has only moved.
        changes = {key: change for key, change in changes.items() if key not in _path_keys(config)}
    if changes:
        raise InputError(
            f"output_dir={folder} holds a run that this config cannot resume: {'; '.join(changes.values())}. "
            "Change that back, or choose another output_dir"
        )

    ended_at = status["step"] if has_model and status.get("state") == "finished" else None
    reached = max(ended_at or 0, checkpoint.state.step if checkpoint else 0)
    if config.steps < reached:
        raise InputError(f"steps={config.steps}, but the run in {folder} has already reached step {reached}")
    if has_model and not checkpoint and ended_at != config.steps:
        raise InputError(f"output_dir={folder} already holds model, and no whole checkpoint to go on from; {elsewhere}")
    if edits := digests.changes_since(earlier_digests):
        if config.accept_changes != (token := digests.token(earlier_digests)):
            raise InputError(
                f"output_dir={folder} holds a run that was trained with other code or data: {'; '.join(edits)}. "
                f"Change that back, choose another output_dir, or go on with the change: accept_changes={token}"
            )
        if ended_at != config.steps:
            notice(f"as accept_changes allows, the run goes on although {'; '.join(edits)}")
    if checkpoint and earlier.get("steps") != config.steps and config.trainer.optimizer.decay != "constant":
        notice(f"steps has changed, so the learning rate now follows a decay over {config.steps} steps")
    if checkpoint and (rate := earlier["trainer"]["optimizer"]["lr"]) != config.trainer.optimizer.lr:
        notice(f"the run goes on with trainer.optimizer.lr={config.trainer.optimizer.lr:g}, in place of {rate}")
    keeps_best = config.checkpoint.best and earlier.get("checkpoint", {}).get("best")
    if checkpoint and keeps_best and _scoring(earlier["eval"]) != _scoring(asdict(config.eval)):
        notice("eval has changed, and checkpoint.best compares new scores with those from before the change")
    return ended_at == config.steps


def _scoring(settings: Any) -> Any:
    """The `eval` section without the keys that cannot change a score."""
    if not isinstance(settings, dict):
        return _resolved(settings)
    return {key: _scoring(value) for key, value in settings.items() if key != "every"}


def _is_another_algorithms(earlier: dict[str, Any], config: TrainingConfig) -> bool:
    """Any other unknown key may be one that a release has retired. A user's own algorithm shows as changed code."""
    defaults = vars(type(config)())
    if any(defaults[key] == REQUIRED for key in defaults.keys() - earlier.keys()):
        return True
    unknown = earlier.keys() - defaults.keys()
    return bool(unknown) and any(one.name in unknown for app in apps() for one in fields(find_algorithm(app)[0].schema))


def _digests_of(
    folder: Path, checkpoint: disk.Checkpoint | None, config: TrainingConfig, now: InputDigests
) -> InputDigests:
    """The checkpoint's come first: a change that was accepted, and never saved with, has left no trace."""
    if checkpoint and checkpoint.state.digests:
        return InputDigests.parse(checkpoint.state.digests)
    with suppress(FileNotFoundError, ValueError, AttributeError):
        return InputDigests.parse(json.loads((folder / DIGESTS).read_bytes()))
    with suppress(FileNotFoundError):
        if checksum := (folder / _DATA_CHECKSUM).read_text(errors="replace").strip():
            path = expanded(config.dataset.path).absolute()
            is_same = path.is_file() and checksum == _data_checksum(path)
            return InputDigests(data=now.data if is_same else {str(path): checksum})
    return InputDigests()


def _data_checksum(path: Path) -> str:
    """As `_DATA_CHECKSUM` holds it. Of a large file it takes the size, and blocks from its start to its end."""
    if (size := path.stat().st_size) <= _BLOCKS * _BLOCK_BYTES:
        return disk.Checksum.of(path).sha256
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek(block * (size - _BLOCK_BYTES) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _read_status(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        status = json.loads((folder / "status.json").read_bytes())
        if isinstance(status, dict) and {"format_version", "state"} <= status.keys():
            return status if isinstance(status.get("step"), int) else {}
    return {}


def _newest_checkpoint(folder: Path) -> disk.Checkpoint | None:
    for path in disk.steps_in(folder / disk.FOLDER).values():
        with suppress(disk.Damaged):  # Restoring reports it.
            return disk.open_checkpoint(path)
    return None


def _has_trained(folder: Path) -> bool:
    """A run that failed before its first step left nothing worth keeping."""
    return bool(
        (folder / "model").exists() or disk.steps_in(folder / disk.FOLDER) or any(folder.glob("rollouts/step_*"))
    )


def _started_with(folder: Path, checkpoint: disk.Checkpoint | None, schema: type) -> dict[str, Any]:
    """The folder's config.yaml may be the very file that the user has edited, so a checkpoint's copy comes first."""
    if checkpoint:
        return resolved(checkpoint.state.config, schema)
    with suppress(OSError, ValueError, yaml.YAMLError):
        if isinstance(config := yaml.safe_load((folder / "config.yaml").read_bytes()), dict):
            return resolved(config, schema)
    raise InputError(f"output_dir={folder} holds a run whose config.yaml cannot be read; choose another output_dir")


def forbidden_changes(earlier: dict[str, Any], config: TrainingConfig) -> dict[str, str]:
    """The keys that may not change and did, each with a sentence. One that `earlier` lacks had its default."""
    paths, free = keys_with(config, "path", "code"), keys_with(config, "may_change")
    paths += [f"dataset.sources.{i}.{name}" for i in range(len(config.dataset.sources)) for name in ("path", "rewards")]
    return {
        key: f"{key} was {_shown(old)} and is now {_shown(new)}"
        for key, old, new in _keys(earlier, type(config)(), config, "")
        if not _is_within(key, free) and (_resolved(old) != _resolved(new) if key in paths else old != new)
    }


def _keys(earlier: Any, default: Any, current: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    stored = {one.name: getattr(default, one.name) for one in fields(current)}
    stored |= {name: value for name, value in earlier.items() if name in stored} if isinstance(earlier, dict) else {}
    if isinstance(current, LossConfig):  # A null stands for the type's own setting, so spelling that out is no change.
        stored, current = vars(type(current)(**stored).resolved()), current.resolved()
    for name, old in stored.items():
        if is_dataclass(value := getattr(current, name)):
            yield from _keys(old, getattr(default, name), value, f"{prefix}{name}.")
        elif name == "sources" and isinstance(current, MixtureConfig):
            yield from _source_keys(old, current)
        else:
            yield prefix + name, old, value


def _source_keys(earlier: list[dict[str, Any]], data: MixtureConfig) -> Iterator[tuple[str, Any, Any]]:
    """Spelling out what a source inherits is no change."""
    before, now = ([source["name"] for source in sources] for sources in (earlier, data.sources))
    yield "dataset.sources", before, now
    for index, (old, new) in enumerate(zip(earlier, data.sources, strict=True) if before == now else ()):
        inherited = vars(data.source())
        for name in old | new:
            yield f"dataset.sources.{index}.{name}", (inherited | old)[name], (inherited | new).get(name)


def _resolved(value: Any) -> Any:
    """With one spelling for each path, and for the file in `file.py:function`; without how a judge is reached."""
    if isinstance(value, list):
        return [_resolved(item) for item in value]
    if isinstance(value, dict):
        if value.get("fn") == JUDGE and isinstance(options := value.get("options"), dict):
            value = value | {"options": {name: options[name] for name in options.keys() - CONNECTION_OPTIONS}}
        return {key: _resolved(item) if key in ("fn", "model") else item for key, item in value.items()}
    if isinstance(value, str):
        if found := re.fullmatch(rf".*/{IN_MEMORY}/[0-9a-f]{{16}}/(.*)", value):
            return found[1]  # Its folder changes with its contents, which the digests compare.
        file, colon, function = value.rpartition(":") if ".py:" in value else (value, "", "")
        if os.path.exists(path := os.path.expanduser(file)):
            return os.path.realpath(path) + colon + function
    return value


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
