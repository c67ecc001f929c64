"""Tells whether a model's config, tokenizer and chat template are those that a run began with."""

import hashlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from forge.errors import InputError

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
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")


@dataclass(frozen=True)
class ModelFiles:
    _patterns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names that count in each folder, whether or not a file has them yet."""
    _digests: dict[str, dict[str, str]] = field(default_factory=dict)
    """By folder and name."""

    @classmethod
    def of(cls, model_folder: str, tokenizer_folder: str, with_template: bool) -> "ModelFiles":
        """Without `with_template` the run has a chat template of its own."""
        patterns: dict[str, tuple[str, ...]] = {model_folder: _CONFIG}
        patterns[tokenizer_folder] = patterns.get(tokenizer_folder, ()) + _TOKENIZER + _TEMPLATES * with_template
        return cls(patterns, {folder: _digests(folder, names) for folder, names in patterns.items()})

    @property
    def digests(self) -> dict[str, str]:
        """Of each file, by its path."""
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
        str(path.relative_to(folder)): _digest(path, status.st_ino, status.st_size, status.st_ctime_ns)
        for path, status in sorted(files.items())
    }


@cache
def _digest(path: Path, *stamp: int) -> str:
    """Once for each `stamp`: a tokenizer has up to tens of MB, and a role asks several times as it starts."""
    return hashlib.sha256(path.read_bytes()).hexdigest()
