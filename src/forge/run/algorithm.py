"""What an algorithm is, and how the commands that serve any find the one that a config is for."""

import runpy
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from forge.config.loading import load_config, read_config_text
from forge.config.paths import expanded
from forge.config.schema import Config, TrainingConfig
from forge.controller import ForgeActor
from forge.errors import InputError, suggest
from forge.rl.datasets import Dataset, Prompts
from forge.rl.objective import Objective, PolicyObjective

if TYPE_CHECKING:
    from forge.run.run import Run


@dataclass(frozen=True)
class Algorithm:
    loop: Callable[["Run"], Awaitable[None]]
    """It is called again from the last checkpoint if the trainer fails, so it keeps no state outside that call."""
    schema: type[TrainingConfig] = Config
    """Its config's keys, whose `actors` and `services` are its roles."""
    objective: Callable[[Any], Objective] = PolicyObjective
    """It is given the config."""
    dataset: type[Dataset] = Prompts
    actors: Mapping[str, type[ForgeActor]] = field(default_factory=dict)
    """The class of each role that the schema adds. Its constructor is given the config."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Metrics for each step's line on the console, by their labels."""


def apps() -> dict[str, Path]:
    """The bundled algorithms' folders, which hold their recipes."""
    package = import_module("apps")  # A user's project may have its own.
    return {name: Path(*package.__path__, name) for name in getattr(package, "BUNDLED", ())}


def find_algorithm(name: str) -> tuple[Algorithm, Path]:
    """The `ALGORITHM` of an app or of a Python file, and the folder of its recipes."""
    if name in apps():
        return import_module(f"apps.{name}.main").ALGORITHM, apps()[name]
    if not (path := expanded(name)).is_file():
        raise InputError(f"there is no algorithm {name}; {suggest(name, apps())} (your own is its file)")
    sys.path.append(str(path.resolve().parent))  # It may import its neighbours, as it can when it is run.
    if not isinstance(algorithm := runpy.run_path(str(path)).get("ALGORITHM"), Algorithm):
        raise InputError(f"{name} must define ALGORITHM, a forge.run.Algorithm")
    return algorithm, path.parent


def load_any(name: str, overrides: Sequence[str] = (), algorithm: str | None = None) -> Any:
    """Load a file, or a recipe such as `qwen3_8b` or `sft/quickstart`, by default for the app that it suits best."""
    found, folder = find_algorithm(algorithm or app_of(name, overrides))
    return load_config(name, overrides, folder, found.schema)


def app_of(name: str, overrides: Sequence[str]) -> str:
    keys, recipes = {text.partition("=")[0].partition(".")[0] for text in overrides}, []
    for source in _sources(name, Path(), ()):
        keys |= source.keys() if isinstance(source, dict) else set()
        recipes += [source.removesuffix(".yaml")] if isinstance(source, str) else []

    def misfit(app: str) -> tuple[int, ...]:
        known = {one.name for one in fields(find_algorithm(app)[0].schema)}
        own = [(apps()[app] / f"{recipe.removeprefix(f'{app}/')}.yaml").is_file() for recipe in recipes]
        return own.count(False), len(keys - known), 0 if recipes else len(known)

    if not apps():
        raise InputError("another package named apps hides Forge's; take it off the path, or give --algorithm=FILE")
    return min(apps(), key=misfit)


def _sources(name: str, folder: Path, children: tuple[Path, ...]) -> Iterator[dict[str, Any] | str]:
    """A file's keys and those that it inherits, and the names of the recipes. Loading reports what is wrong."""
    if not (path := folder / expanded(name)).is_file():
        yield name
        return
    tree = None
    with suppress(OSError, yaml.YAMLError):
        tree = yaml.load(read_config_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if isinstance(tree, dict) and path.resolve() not in children:
        parents = tree.pop("defaults", None) or []
        yield tree
        for parent in parents if isinstance(parents, list) else [parents]:
            yield from _sources(str(parent), path.parent, (*children, path.resolve()))
