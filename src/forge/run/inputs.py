"""The code and the data that a run trains with: their snapshot, their digests, and what differs from earlier ones."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from forge.config.input_files import DataVersion, ModelFiles, OpenedFiles, written_files
from forge.config.model import ModelSpec, weights_checksum
from forge.config.paths import WorkingFolder, expanded
from forge.config.schema import TrainingConfig
from forge.config.snapshot import InputSnapshot, model_folder
from forge.config.user_code import files_read_on_import, read_user_modules
from forge.data.sources import data_files
from forge.errors import InputError
from forge.run.algorithm import apps

_MAX_NAMED = 5
# Left out of digests, or a program that holds its own arguments would change with each value that it is given.
_TOKEN = re.compile(rb"(?<=change-)[0-9a-f]{12}")


def take_snapshot(
    config: TrainingConfig,
    programs: Sequence[Path],
    model: ModelSpec | None = None,
    images: Mapping[str, str] | None = None,
) -> InputSnapshot:
    """Read the user's code and chat template as they are now, and note the versions of the data and the model.

    `programs` are the files that define the algorithm, and `images` are the plan's `image_digests`.
    """
    sources = [source for name in config.user_code() if (source := name.rpartition(":")[0])]
    named = {source: str(expanded(source).resolve()) for source in sources if source.endswith(".py")}
    ours = [Path(__file__).resolve().parents[1], *(folder.resolve() for folder in apps().values())]
    paths = [*map(Path, named.values()), *(one for one in programs if not any(map(one.is_relative_to, ours)))]
    try:
        files = read_user_modules(paths, [source for source in sources if source not in named])
        opened = OpenedFiles.of(files_read_on_import(files, expanded(str(config.output_dir))))
        if template := config.chat_template:
            named[template] = str(expanded(template).resolve())
            files[named[template]] = Path(named[template]).read_bytes()
        trained = config.training_sources() * config.trains
        data = tuple(DataVersion.of(source.path, data_files(source), source.streaming) for source in trained)
        small = (
            ModelFiles.of(
                model.folder, model.tokenizer_folder, not template, config.trust_remote_code, images is not None
            )
            if model
            else ModelFiles()
        )
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    return InputSnapshot(files, named, data, WorkingFolder.here(), small, opened, dict(images or {}))


@dataclass(frozen=True)
class InputDigests:
    """What a checkpoint and a run's folder record. A part that is None is not known, and so is not compared."""

    code: dict[str, str] | None = None
    """Of each file of the user's code, and of the chat template."""
    data: dict[str, str] | None = None
    """Of each file of the training data, in order."""
    environment: dict[str, str] = field(default_factory=dict)
    """Of each key that may not change and comes from the environment, as no stored config has its value."""
    reference: dict[str, str] | None = None
    """Of the weights of each frozen model, such as the reference, by their folder. No checkpoint holds those."""
    model: dict[str, str] | None = None
    """Of the starting model's config, tokenizer and chat template, which no checkpoint holds either."""
    opened: dict[str, str] | None = None
    """Of each file that the user's code reads as it is imported."""
    reward_models: dict[str, str] | None = None
    """Of each one's weights, config, tokenizer and chat template, by its folder."""

    @classmethod
    def of(
        cls, snapshot: InputSnapshot, environment: dict[str, str], frozen: Sequence[str], rewards: Sequence[str] = ()
    ) -> "InputDigests":
        code = {
            path: hashlib.sha256(_TOKEN.sub(b"", text)).hexdigest() for path, text in sorted(snapshot.files.items())
        }
        weights = {folder: weights_checksum(folder) for folder in frozen} or None
        return cls(
            code,
            _data_digests(snapshot.data) | snapshot.images or None,
            environment,
            weights,
            snapshot.model.digests or None,
            snapshot.opened.digests,
            {folder: _model_digest(folder) for folder in rewards} or None,
        )

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "InputDigests":
        return cls(**{part.name: stored[part.name] for part in fields(cls) if isinstance(stored.get(part.name), dict)})

    def without_written(self, run_folder: Path) -> "InputDigests":
        """Without the files that the run's own code has written since, such as a cache."""
        written = written_files(run_folder / "logs")
        return replace(self, opened={path: one for path, one in (self.opened or {}).items() if path not in written})

    def has_data_of(self, earlier: "InputDigests") -> bool:
        """Whether both are known to hold the same data, wherever it is."""
        return bool(self.data and earlier.data and [*self.data.values()] == [*earlier.data.values()])

    def require_same_reference(self) -> None:
        """Call it when a role has loaded the starting weights."""
        for folder, checksum in (self.reference or {}).items():
            require_same_weights(folder, checksum)

    def require_same_reward_models(self) -> None:
        """Call it when a replica has loaded them."""
        for folder, digest in (self.reward_models or {}).items():
            if _model_digest(folder) != digest:
                raise InputError(
                    f"the reward model in {folder} has changed during the run, which has to load it again. Put it "
                    "back and run the same command"
                )

    def changes_since(self, earlier: "InputDigests") -> list[str]:
        """A phrase for each change. A file that has only moved is none."""
        changes = []
        if self.code is not None and earlier.code is not None:
            changes += _changed_files(earlier.code, self.code)
        if self.opened is not None and earlier.opened:
            names = {Path(path).name for path in earlier.opened}  # A new one may be a cache that the run has made.
            known = {path: digest for path, digest in self.opened.items() if Path(path).name in names}
            changes += _changed_files(earlier.opened, known)
        if self.data and earlier.data and not self.has_data_of(earlier):
            files = _changed_files(earlier.data, self.data) or ["the order of the files has changed"]
            changes += [f"in the data, {change}" for change in files]
        if self.reference and earlier.reference and [*self.reference.values()] != [*earlier.reference.values()]:
            changes += [f"the reference model's weights in {_shown(folder)} have changed" for folder in self.reference]
        if self.reward_models and earlier.reward_models:
            changes += [f"the reward model {one}" for one in _changed_files(earlier.reward_models, self.reward_models)]
        if self.model and earlier.model:
            changes += _changed_files(earlier.model, self.model)
        for key in sorted(self.environment.keys() & earlier.environment.keys()):
            if self.environment[key] != earlier.environment[key]:
                changes.append(f"{key} has another value from the environment")
        return changes

    def token(self, earlier: "InputDigests") -> str:
        """The value of `accept_changes` that accepts these inputs in place of the `earlier` ones, and no others."""
        parts = [[[*(part or {}).values()] for part in astuple(one)] for one in (earlier, self)]
        return f"change-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]}"


def _data_digests(sources: Sequence[DataVersion]) -> dict[str, str]:
    """In a mixture each digest has its sources' places, and a source with no files has the digest of its path."""
    if len(sources) == 1:
        return sources[0].digests
    digests: dict[str, str] = {}
    for index, source in enumerate(sources):
        own = source.digests or {f"dataset.sources[{index}]": hashlib.sha256(source.name.encode()).hexdigest()}
        digests |= {file: f"{digests.get(file, digest)}/{index}" for file, digest in own.items()}
    return digests


def require_same_weights(folder: str, checksum: str) -> None:
    if weights_checksum(folder) != checksum:
        raise InputError(
            f"the weights in {folder} have changed during the run, which has to load them again. Put them back and "
            "run the same command"
        )


def _model_digest(folder: str) -> str:
    files = ModelFiles.of(present := model_folder(folder), present, with_template=True).digests
    return hashlib.sha256(json.dumps([weights_checksum(folder), *files.values()]).encode()).hexdigest()


def _changed_files(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    def unmatched(files: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
        moved = {(Path(path).name, digest) for path, digest in others.items()}
        return [
            path
            for path, digest in files.items()
            if (others[path] != digest if path in others else (Path(path).name, digest) not in moved)
        ]

    new, old = unmatched(now, earlier), unmatched(earlier, now)
    both = {Path(path).name for path in new} & {Path(path).name for path in old}
    changes = [f"{_shown(path)} {'has changed' if Path(path).name in both else 'is new'}" for path in new]
    changes += [f"{_shown(path)} is no longer used" for path in old if Path(path).name not in both]
    more = len(changes) - _MAX_NAMED
    return [*changes[:_MAX_NAMED], f"{more} more files differ"] if more > 1 else changes


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
