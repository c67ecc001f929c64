"""The rows of `reasoning_gym:NAME`, from that generator of the package Reasoning Gym."""

import os
import pickle
import subprocess
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import fields
from importlib.metadata import version
from importlib.util import find_spec
from io import StringIO
from itertools import count, islice
from typing import Any

from forge.config.schema import REASONING_GYM, DatasetConfig
from forge.data.records import Record, RecordStream
from forge.errors import InputError, suggest
from forge.observability import notice

SIZES = {"train": 2000, "test": 128}

# The next two are of reasoning-gym 0.1.25. benchmarks/reasoning_gym_graders.py checks them.
RUN_ANSWERS = frozenset(
    {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
    | {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
)
"""Their graders pass the model's answer to `eval`, directly or through SymPy."""
NEED_HASH_SEED = frozenset(
    {"isomorphic_strings", "knight_swap", "polynomial_multiplication", "ransom_note", "word_ladder"}
)
"""They walk through sets of text, whose order differs from process to process."""

_ONE_HELD_OUT_IN = 5
# Some generators make all of their problems at once, and some make others for another size.
_CHUNK = 500
_MAX_MISSES = 200


def release() -> str:
    """What stands for the data in a run's digests, as another release may make other problems."""
    _require_package()
    return f"reasoning-gym {version('reasoning-gym')}"


def _require_package() -> None:
    if not find_spec("reasoning_gym"):
        raise InputError("reasoning_gym:NAME needs the package reasoning-gym: pip install 'forge-rl[reasoning-gym]'")


def records(config: DatasetConfig) -> RecordStream:
    _require_package()
    name, options = config.path.partition(":")[2], dict(config.options)
    if config.split not in SIZES:
        raise InputError(f"{config.path} has no split {config.split}; {suggest(config.split, SIZES)}")
    size, seed = options.pop("size", SIZES[config.split]), options.pop("seed", 0)
    if type(size) is not int or type(seed) is not int or size < 1:
        raise InputError(f"{config.path}: options.size must be a whole number above 0, and options.seed a whole number")
    _check(name, options)
    from reasoning_gym.utils import SYSTEM_PROMPTS

    if name in RUN_ANSWERS:
        notice(f"the grader of {config.path} runs the model's answers as Python code, with no sandbox")
    if config.system_prompt and "<answer>" not in config.system_prompt:
        notice(f"the system_prompt of {config.path} does not ask for <answer> tags, which its reward reads")
    # The package's own asks for them.
    system = {"system": SYSTEM_PROMPTS["default"].strip()} if config.system_prompt is None else {}
    entries = (_entries_of_child if name in NEED_HASH_SEED else _entries)(name, options, seed, config.split)
    for number, entry in enumerate(islice(entries, size), start=1):
        row = {"prompt": entry["question"], "target": entry["answer"], "metadata": entry["metadata"], **system}
        yield f"{config.path}:{number}", row | {REASONING_GYM: {"name": name, "options": options, "entry": entry}}


def _check(name: str, options: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # cellpylib 2.4 has some.
        from reasoning_gym.factory import DATASETS

    if name == "composite":
        raise InputError(f"{REASONING_GYM}:composite is not supported; dataset.sources mixes generators")
    if name not in DATASETS:
        raise InputError(f"reasoning-gym has no generator {name}; {suggest(name, DATASETS)}")
    known = [one.name for one in fields(DATASETS[name][1])]
    for option in options.keys() - known:
        raise InputError(f"{REASONING_GYM}:{name} has no option {option}; {suggest(str(option), known)}")


def _entries(name: str, options: dict[str, Any], seed: int, split: str) -> Iterator[Record]:
    """A split's problems, without end. A question's hash decides its split, so none is in both, whatever the seeds.

    Other seeds would not do: problem i of seed s is problem 0 of seed s + i, and small generators repeat themselves.
    """
    from reasoning_gym import create_dataset

    misses = 0
    for start in count(zlib.crc32(f"{seed}/{split}".encode()) >> 1, _CHUNK):
        try:
            generator = create_dataset(name, size=_CHUNK, seed=start, **options)
        except Exception as error:
            raise InputError(f"{REASONING_GYM}:{name} refuses its options: {error!r}") from None
        for index in range(_CHUNK):
            try:
                with redirect_stdout(StringIO()):  # Some print their progress.
                    entry = generator[index]
            except Exception as error:  # Some give up on a seed.
                cause = repr(error)
            else:
                cause = "they allow too few questions"
                if (zlib.crc32(entry["question"].encode()) % _ONE_HELD_OUT_IN == 0) == (split == "test"):
                    misses = 0
                    yield entry
                    continue
            if (misses := misses + 1) == _MAX_MISSES:
                raise InputError(f"{REASONING_GYM}:{name} makes no {split} problem with its options: {cause}")


def _entries_of_child(*arguments: Any) -> Iterator[Record]:
    """`_entries`, from a process with a fixed hash seed."""
    command, variables = [sys.executable, "-P", "-m", __name__], os.environ | {"PYTHONHASHSEED": "0"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump(arguments, child.stdin)
            child.stdin.close()
            while not isinstance(entry := pickle.load(child.stdout), InputError):
                yield entry
            raise entry
        finally:
            child.kill()


def _serve_parent() -> None:
    def send(value: Record | InputError) -> None:
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.flush()

    try:
        for entry in _entries(*pickle.load(sys.stdin.buffer)):
            send(entry)
    except InputError as error:
        send(error)


if __name__ == "__main__":
    _serve_parent()
