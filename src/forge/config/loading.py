"""From a YAML file, the files that it inherits and the command line to a checked config.

YAML may read a file in another way than its writer meant, or fail without saying why. Both are caught here.
"""

import dataclasses
import io
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from types import NoneType
from typing import Any, cast, get_origin

import yaml
from omegaconf import BooleanNode, DictConfig, IntegerNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.reader import Reader, ReaderError

from forge.config import torchforge
from forge.config.keys import AUTO, all_keys, keys_with, validate
from forge.config.other_trainers import explain_key
from forge.config.paths import expanded
from forge.config.schema import Config, TrainingConfig
from forge.config.stored import escaped, note_references, shown, stored
from forge.errors import InputError, suggest

MAX_CONFIG_BYTES = 1_000_000

_TRAPS = {
    r"^ *\t": "is indented with a tab; use spaces",
    r"^\s*```": "is a Markdown fence; remove it",
    r"^ *\xa0|^[\w -]*:\xa0": "has a no-break space, as text from a web page does; use a plain one",
}

Tree = dict[str, Any]

_NODES: dict[type, Any] = {bool: BooleanNode, int: IntegerNode}
_TYPE_NAMES = {bool: "true, false", int: "a whole number", NoneType: "null"}
_ENV = "provisioner.env"
_NOT_STORED = (
    f". A run never stores the values of {_ENV}, so give each again as {_ENV}.NAME=value. "
    "One that is given as ${oc.env:NAME} is stored as that reference"
)


def read_config_text(path: Path) -> str:
    """The text of a config file, in the encoding that YAML finds from its byte-order mark."""
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_CONFIG_BYTES // 1_000_000} MB for a config; "
            "if it is a data set, name it as dataset.path"
        )
    try:
        return content.decode(str(Reader(content).encoding)).removeprefix("\ufeff")
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: the line is not text that YAML reads ({error.reason}); save as UTF-8"
        ) from None


def likely_cause(text: str) -> str:
    """The end of a message about a file that is not YAML."""
    for number, line in enumerate(text.splitlines(), start=1):
        for pattern, cause in _TRAPS.items():
            if re.search(pattern, line):
                return f". Line {number} {cause}"
    return ""


def keep_as_typed(tree: dict[str, Any], text: str, types: Mapping[str, Any], origin: str) -> None:
    """Undo YAML's guesses by each key's type: as text `1.10` is not 1.1 nor `no` False, and as a number `010` is 10."""

    def walk(values: dict[str, Any], mapping: Any, prefix: str) -> None:
        for key, node in mapping.value if isinstance(mapping, yaml.MappingNode) else ():
            name, value = f"{prefix}{key.value}", values.get(str(key.value))
            if isinstance(value, dict):
                walk(value, node, f"{name}.")
            elif name == "dataset.sources" and isinstance(value, list):  # Each has a name, and the keys of `dataset`.
                for entry, own in zip(value, node.value, strict=True):
                    walk(entry, own, "dataset.")
            elif isinstance(node, yaml.ScalarNode) and not node.style and value is not None:
                if name == "dataset.system_prompt" and re.match(r"[ \t]+##", text[node.end_mark.index :]):
                    raise InputError(
                        f"{origin}:{node.end_mark.line + 1}: YAML drops the end of {name} as a comment, from the #; "
                        "put the text in quotes"
                    )
                if (
                    types.get(name) in (str, str | None)
                    or types.get(prefix[:-1]) == dict[str, str]
                    or name == "dataset.name"
                ):
                    values[key.value] = node.value
                elif name in types and re.fullmatch(r"0[0-9]+", node.value):
                    values[key.value] = int(node.value)

    # The parser that OmegaConf uses, which takes a tab after a value where the pure Python one does not.
    walk(tree, yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), "")


def load_config(
    name: str,
    overrides: Sequence[str] = (),
    recipes: Path | None = None,
    schema: type = Config,
    under: Tree | None = None,
) -> Any:
    """Load the file `name`, or the recipe of that name in `recipes`, then apply `key=value` overrides.

    `under` has values for keys that neither sets.
    """
    path = _find(name, Path(), recipes, "--config")
    layers = [*_read_with_parents(path, recipes, (), schema), *(parse_override(text, schema) for text in overrides)]
    layers, report = _translated(layers, schema)
    merged = _merged(schema, [(name, under or {}), *layers], "")
    config = _instance(merged, "")
    note_references(_plain(merged), config)
    config.output_dir = config.output_dir or f"runs/{path.stem}"
    validate(config)
    if report:
        print(report, file=sys.stderr)
    return config


def find_output_dir(name: str, overrides: Sequence[str], recipes: Path | None) -> str:
    """The `output_dir` of a config whose schema is not at hand."""
    path = _find(name, Path(), recipes, "--config")
    layers = [*_read_with_parents(path, recipes, (), TrainingConfig), *map(parse_override, overrides)]
    with _explained(f"{path}: "):
        merged = OmegaConf.merge(dataclasses.asdict(TrainingConfig()), *(tree for _, tree in layers))
        return merged.output_dir or f"runs/{path.stem}"


def build(schema: type, layers: Sequence[tuple[str, Tree]], prefix: str = "") -> Any:
    """Merge (origin, tree) layers, later ones winning, into an instance of the dataclass `schema`."""
    return _instance(_merged(schema, layers, prefix), prefix)


def _merged(schema: type, layers: Sequence[tuple[str, Tree]], prefix: str) -> Any:
    merged = OmegaConf.structured(schema)
    for origin, tree in layers:
        _check_shape(tree, schema, origin, prefix, Config if prefix else schema)
        if tree.get("epochs") and "steps" in tree:
            raise InputError(f"{origin}: epochs takes the place of steps; set one of them")
        if isinstance(data := tree.get("dataset"), dict) and (data.get("path") or data.get("sources")):
            if data.get("path") and data.get("sources"):
                raise InputError(f"{origin}: dataset.sources takes the place of dataset.path; set one of them")
            tree = tree | {"dataset": {"path": "", "sources": []} | data}
        with _explained(f"{origin}: {prefix}"):
            merged.merge_with({"epochs": None} | tree if "steps" in tree else tree)  # Whichever is given later wins.
    return merged


def _instance(merged: Any, prefix: str) -> Any:
    with _explained(prefix):
        missing = sorted(OmegaConf.missing_keys(merged))
        if "rewards" in missing and "dataset.path" not in missing:  # The data may have its own; `check` knows.
            merged.rewards = []
            missing.remove("rewards")
        if missing:
            hint = _NOT_STORED if any(key.startswith(_ENV) for key in missing) else ""
            raise InputError(f"the config must set {', '.join(prefix + key for key in missing)}{hint}")
        _refuse_references_to_auto(merged, prefix)
        config = OmegaConf.to_object(merged)
    _convert_autos(config, prefix)
    return config


def _refuse_references_to_auto(merged: Any, prefix: str) -> None:
    """References are resolved now, and would give `auto` in place of the number that a run settles on later."""
    for key in re.findall(r"\$\{([\w.]+)\}", str(_plain(merged))):
        if OmegaConf.select(merged, key) == AUTO:
            raise InputError(f"${{{key}}} refers to a key that is auto, and has no value yet; set {prefix}{key}")


def _convert_autos(section: Any, prefix: str) -> None:
    """OmegaConf takes anything for a key that may be `auto`. This has it convert a given value as it does others."""
    for field in dataclasses.fields(section):
        value, types = getattr(section, field.name), field.metadata.get("types")
        if dataclasses.is_dataclass(value):
            _convert_autos(value, f"{prefix}{field.name}.")
        elif kind := field.metadata.get("each"):
            for at, entry in _entries(value):
                value[at] = _typed_entry(
                    entry, kind, prefix + field.name + (f"[{at}]" if type(value) is list else f".{at}")
                )
        elif types and value != AUTO and type(value) not in types:
            try:
                setattr(section, field.name, _NODES[types[0]](value, is_optional=False)._value())
            except OmegaConfBaseException:
                allowed = ", ".join(_TYPE_NAMES[kind] for kind in types)
                raise InputError(f"{prefix}{field.name}={value} must be {allowed} or auto") from None


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(value) if isinstance(value, list) else value.items()


def _typed_entry(entry: Any, kind: type, name: str) -> Tree | None:
    """Some of the keys of `kind`, checked and converted as a section's are."""
    if entry is None:
        return None
    if not isinstance(entry, dict):
        raise InputError(f"{name} must hold keys and values, as in {{path: FILE}}")
    section = build(kind, [("the config", escaped(entry))], f"{name}.")
    return {key: getattr(section, key) for key in entry}


def parse_override(text: str, schema: type = Config) -> tuple[str, Tree]:
    """How messages name the override, and its keys."""
    key, equals, value = text.partition("=")
    origin = shown(text)
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise InputError(f"{origin!r} is not an override; write key=value, as in trainer.optimizer.lr=1e-6")
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    is_text = dict(_all_keys(schema)).get(key) in (str, str | None) or key.startswith(f"{_ENV}.")
    if is_text and value != "null" and not quoted:
        # As YAML, `010` would be 8, `no` False, and all after ` #` a comment.
        tree: Any = value
        for part in reversed(key.split(".")):
            tree = {part: tree}
        return origin, tree
    try:
        return origin, _plain(OmegaConf.from_dotlist([text]))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{origin}: the value is not valid YAML ({_first_line(error)}); quote it") from None


def refuse_unknown(parser: ArgumentParser, unknown: Sequence[str]) -> None:
    """Exit for arguments that `parser` does not know. It would quote them all, `--provisioner.env.A=secret` too."""
    if unknown:
        parser.error(f"unrecognized argument: {shown(unknown[0])}")


def to_yaml(config: TrainingConfig) -> str:
    return OmegaConf.to_yaml(stored(config))


def _translated(layers: list[tuple[str, Tree]], schema: type) -> tuple[list[tuple[str, Tree]], str]:
    """The layers, with one of Forge's keys for a torchforge file and all that follows it; and the report on that."""
    for index, (origin, tree) in enumerate(layers):
        if torchforge.is_torchforge(tree):
            if "policy" not in dict(all_keys(schema)):
                raise InputError(f"{origin} is one of torchforge's GRPO files; run it with apps.grpo.main")
            tree, report = torchforge.translate(layers[index:], dict(_all_keys(schema)))
            return [*layers[:index], (f"{origin}, as translated", tree)], report
    return layers, ""


def _find(name: str, folder: Path, recipes: Path | None, where: str) -> Path:
    path = folder / expanded(name)
    if path.is_file() or name == os.devnull:
        return path
    bundled = {recipe.stem: recipe for recipe in recipes.glob("*.yaml")} if recipes else {}
    # `sft/quickstart` is how commands that serve every app name a recipe.
    if recipes and (recipe := bundled.get(name.removesuffix(".yaml").removeprefix(f"{recipes.name}/"))):
        return recipe
    hint = f", nor a bundled recipe; {suggest(name, bundled)}" if bundled else ""
    raise InputError(f"{where}: {path} is not a file{hint}")


def _read_with_parents(
    path: Path, recipes: Path | None, children: tuple[Path, ...], schema: type
) -> list[tuple[str, Tree]]:
    if path.resolve() in children:
        raise InputError(f"{path} inherits from itself through `defaults`")
    tree = _read(path, schema)
    parents = tree.pop("defaults", None) or []
    layers = []
    for parent in parents if isinstance(parents, list) else [parents]:
        found = _find(str(parent), path.parent, recipes, f"{path}: defaults")
        layers += _read_with_parents(found, recipes, (*children, path.resolve()), schema)
    _anchor_paths(tree, path.parent, schema)
    return [*layers, (str(path), tree)]


def _read(path: Path, schema: type) -> Tree:
    text = ""
    try:
        text = read_config_text(path)
        with _explained(f"{path} cannot be read as YAML: "):
            loaded = OmegaConf.load(io.StringIO(text))
        if not isinstance(loaded, DictConfig):
            raise InputError(f"{path} must hold keys and values, not a list")
        keep_as_typed(tree := _plain(loaded), text, dict(_all_keys(schema)), str(path))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}{likely_cause(text)}") from None
    return tree


def _anchor_paths(tree: Tree, folder: Path, schema: type) -> None:
    """Point inputs that are not in the working directory at the folder of the file that names them."""

    def anchored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: anchored(item) if key in ("fn", "model") else item for key, item in value.items()}
        if isinstance(value, list):
            return [anchored(item) for item in value]
        if isinstance(value, str) and value:
            file = value.rpartition(":")[0] if ".py:" in value else value
            if os.path.exists(folder / file) and not os.path.exists(file):
                return str(folder / value)
        return value

    for *sections, key in (name.split(".") for name in keys_with(schema, "path", "code")):
        with suppress(LookupError, TypeError):  # The file does not set it.
            section = reduce(getitem, sections, tree)
            section[key] = anchored(section[key])
    for named, field in all_keys(schema):
        with suppress(LookupError, TypeError, AttributeError):
            for _, entry in _entries(reduce(getitem, named.split("."), tree)) if "each" in field.metadata else ():
                _anchor_paths(entry, folder, field.metadata["each"])


def _check_shape(tree: Tree, schema: type, origin: str, prefix: str, root: type) -> None:
    types = {field.name: field.type for field in dataclasses.fields(schema)}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if key not in types:
            if explanation := explain_key(prefix, str(key), value, dict(_all_keys(root))):
                raise InputError(f"{origin}: {explanation}")
            elsewhere = [known for known, _ in _all_keys(root) if known.endswith(f".{key}")]
            hint = suggest(str(key), types)
            if elsewhere and not hint.startswith("did"):
                hint = f"did you mean {' or '.join(elsewhere)}?"
            raise InputError(f"{origin}: unknown key {name}; {hint}")
        if isinstance(value, str) and value.startswith("${"):
            continue
        kind = cast(type, types[key])
        if (dataclasses.is_dataclass(kind) or get_origin(kind) is dict) and not isinstance(value, dict):
            found = "" if name in ("provisioner", _ENV) else f", not {value!r}"
            raise InputError(f"{origin}: {name} must hold keys and values{found}")
        if not isinstance(value, list) and (get_origin(kind) is list or (kind == list[Any] | None and value)):
            raise InputError(f"{origin}: {name} must be a list, given whole, as in {name}=[a,b]")
        if dataclasses.is_dataclass(kind):
            _check_shape(value, kind, origin, f"{name}.", root)


def _all_keys(schema: Any) -> Iterator[tuple[str, Any]]:
    return ((name, field.type) for name, field in all_keys(schema))


@contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        cause = _first_line(error)
        if unset := re.search(r"Environment variable '(.+)' not found", cause):
            cause = f"it needs the environment variable {unset[1]}, which is not set"
        elif str(error.full_key).startswith(f"{_ENV}."):  # OmegaConf would quote the value.
            cause = "its value is not plain text or a valid reference; write a literal ${ as \\${"
        raise InputError(f"{where}{error.full_key}: {cause}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]


def _plain(config: DictConfig) -> Tree:
    return cast(Tree, OmegaConf.to_container(config, resolve=False))
