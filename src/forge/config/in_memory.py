"""Rows and functions that `forge.train` is given, as files in the run's folder, for other hosts and a resume."""

import dis
import hashlib
import json
import operator
import os
import pickle
import re
import shutil
import site
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import _lru_cache_wrapper, lru_cache
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from forge.config.paths import IN_MEMORY
from forge.errors import InputError
from forge.images import contents_of

_LOADER = '''"""What forge.train was given as `{key}`. Its fingerprint is {digest}."""

from forge.config.in_memory import unpickle

if False:  # A run's snapshot of the user's code follows these imports.
    import {modules}

[{names}] = unpickle(__name__)
'''


def flattened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key. A mapping whose keys cannot be written that way stays whole."""
    for key, value in keys.items():
        if isinstance(value, Mapping) and value and all(re.fullmatch(r"[\w-]+", str(name)) for name in value):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_json(value: Any) -> Any:
    """What stands in JSON for a path, a date, a decimal, an array or a mapping."""
    if isinstance(value, os.PathLike | date | time | Decimal):
        return value.isoformat() if isinstance(value, date | time) else str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a value of the type {type(value).__name__}")


class InMemoryFiles:
    """Writes rows and functions to a run's folder.

    Each goes to a folder that is named for its contents, so a call that is then refused has overwritten nothing.
    """

    def __init__(self, output_dir: Path) -> None:
        self._root = output_dir / IN_MEMORY
        self._staging = self._root / f".{uuid.uuid4().hex}"
        self._new_parents = [folder for folder in (self._root, *self._root.parents) if not folder.exists()]
        self._added: list[Path] = []
        self._functions: defaultdict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)
        self._code: dict[str, str] = {}
        self._listed: defaultdict[str, set[str]] = defaultdict(set)
        """The names of the functions in each list of rewards, and in each other section."""

    def store(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords by dotted key, with the name of a file in place of rows and of functions."""
        stored: dict[str, Any] = {}
        try:
            for key, value in flattened(keys):
                if key in stored:
                    raise InputError(f"{key} is given twice")
                stored[key] = self._plain(value, key)
            # A section's functions share a file, and so share what they capture, as those of a module do.
            self._code = {section: self._write_code(section, found) for section, found in self._functions.items()}
        except OSError as error:
            raise InputError(f"output_dir={self._root.parent} cannot be written: {error.strerror}") from None
        return json.loads(json.dumps(stored, default=lambda reference: reference()))

    def remove_unused(self) -> None:
        """Remove what this call has added, unless the run has taken it."""
        config = b""
        with suppress(OSError):
            config = (self._root.parent / "config.yaml").read_bytes()
        for folder in (self._staging, *self._added):
            if folder.name.encode() not in config:
                shutil.rmtree(folder, ignore_errors=True)
        for folder in self._new_parents:
            with suppress(OSError):
                folder.rmdir()

    def _plain(self, value: Any, key: str) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if (
            re.fullmatch(r"(dataset|eval)\.(.*\.)?path", key)
            and ".options." not in key
            and not isinstance(value, os.PathLike)
        ):
            return self._write_rows(key.removesuffix(".path"), value)
        if hasattr(value, "save_pretrained"):
            raise InputError(
                f"{key} is a loaded {type(value).__name__}; give its name, or a folder that it is saved in"
            )
        if callable(value):
            return self._add_function(key, value)
        if isinstance(value, Mapping):
            return {name: self._plain(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item, f"{key}.{index}") for index, item in enumerate(value)]
        try:
            return self._plain(_as_json(value), key)
        except TypeError as error:
            hint = "; give one split, as in dataset['train']" if hasattr(value, "features") else ""
            raise InputError(f"{key}: {error}{hint}") from None

    def _add_function(self, key: str, function: Callable[..., Any]) -> Callable[[], str]:
        """Returns what gives the function's `file.py:name`, once that file is written.

        Metrics use the name too: lambda_1, lambda_2, or the function's own, with a number if that is taken.
        """
        if ".options." in key:
            raise InputError(f"{key} is a function, and options are plain values; bind it with functools.partial")
        owner = re.match(r"(dataset|eval)\.(.*\.)?rewards\.", key)
        section = "rewards" if owner else key.partition(".")[0]
        functions, listed = self._functions[section], self._listed[owner[0] if owner else section]
        inner = getattr(function, "func", function)
        base = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
        name, number = "lambda_1" if base == "lambda" else base, 1
        while name in listed or functions.get(name, function) != function:  # Sources may share a reward.
            name = f"{base}_{(number := number + 1)}"
        functions[name] = function
        listed.add(name)
        return lambda: f"{self._code[section]}:{name}"

    def _write_rows(self, key: str, rows: Any) -> str:
        # `datasets` has streams that never end, and a DataFrame gives the names of its columns.
        if not isinstance(rows, Iterable) or not hasattr(rows, "__len__") or hasattr(rows, "keys"):
            raise InputError(f"{key} must be a list of dicts or a datasets.Dataset, not a {type(rows).__name__}")
        digest, name = hashlib.sha256(key.encode()), f"{key}.jsonl"
        self._staging.mkdir(parents=True)
        with (self._staging / name).open("wb") as file:
            for index, row in enumerate(rows):
                if not isinstance(row, Mapping):
                    raise InputError(f'{key}[{index}] must be a dict, such as {{"prompt": ...}}, not {row!r:.80}')
                try:
                    line = json.dumps(row, default=self._cell).encode() + b"\n"
                except (TypeError, ValueError) as error:
                    raise InputError(f"{key}[{index}]: {error}") from None
                digest.update(line)
                file.write(line)
        return self._commit(digest.hexdigest(), name)

    def _cell(self, value: Any) -> Any:
        """An image is written to a file beside the rows, which is named for its contents."""
        if not (image := contents_of(value)):
            return _as_json(value)
        (self._staging / (name := f"{hashlib.sha256(image).hexdigest()[:32]}.image")).write_bytes(image)
        return name

    def _write_code(self, key: str, functions: dict[str, Callable[..., Any]]) -> str:
        name = f"pickled_{key}"
        self._staging.mkdir(parents=True)
        (pickled := self._staging / f"{name}.pkl").touch(0o600)  # A function may have captured a secret.
        try:
            with pickled.open("wb") as file:
                pickler = _Pickler(file)
                for part in (search_path(), [*functions.values()], pickler.classes):
                    pickler.dump(part)
            digest = fingerprint((key, functions))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{key}: {', '.join(functions)} cannot be sent to the run's processes ({error}). Make clients, locks "
                "and open files inside the function, or in a function with functools.cache that it calls"
            ) from None
        modules = ", ".join(sorted(filter(re.compile(r"(?!__main__)[^\W\d]\w*(\.\w+)*").fullmatch, pickler.modules)))
        loader = _LOADER.format(key=key, digest=digest, modules=modules or "forge", names=", ".join(functions))
        (self._staging / f"{name}.py").write_text(loader, encoding="utf-8")
        return self._commit(digest, f"{name}.py")

    def _commit(self, digest: str, name: str) -> str:
        try:
            self._added.append(self._staging.rename(folder := self._root / digest[:16]))
        except OSError:
            if not folder.is_dir():
                raise
            shutil.rmtree(self._staging)
        return str(folder / name)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        """The modules that the pickle or its functions import."""
        self.classes: list[type] = []
        """The classes that the pickle holds by value."""

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ:  # A copy would put every secret in the file, and lack `provisioner.env`.
            return getattr, (os, "environ")
        if isinstance(value, _lru_cache_wrapper) and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return operator.call, (lru_cache(**value.cache_parameters()), value.__wrapped__)
        reduced = super().reducer_override(value)
        if isinstance(value, CodeType):
            for step in dis.get_instructions(value):
                if step.opname == "IMPORT_NAME":
                    self.modules.add(package := step.argval)
                elif step.opname == "IMPORT_FROM":
                    self.modules.add(f"{package}.{step.argval}")
            # cloudpickle 3.1.3 drops the file's name, which a traceback needs to show the line.
            make, parts = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif reduced is NotImplemented and isinstance(value, type | FunctionType):
            self.modules.add(value.__module__)
        elif isinstance(value, type) and len(reduced) > 2:
            self.classes.append(value)
        elif isinstance(value, FunctionType):
            # Monarch 0.7, once imported, adds this. It would change the fingerprint, and load Monarch in workers.
            reduced[2][1]["__globals__"].pop("__loader__", None)
        return reduced


class _Fingerprinter(_Pickler):
    """Writes the same bytes for the same code and captured values, in any process. They cannot be loaded.

    A pickle differs with file names, line numbers, the order of sets, addresses and the ids that cloudpickle draws.
    """

    _MODULE = frozenset(("__name__", "__package__", "__path__", "__file__"))
    _INCIDENTAL = frozenset(("_cloudpickle_submodules", "__firstlineno__", "__slotnames__"))

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            is_drawn = value in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
            return b"" if is_drawn else value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if type(value) is CodeType:
            return value.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
        if type(value) is dict and "__name__" in value and value.keys() <= self._MODULE:
            return ()
        if type(value) is dict and not self._INCIDENTAL.isdisjoint(value):
            return {key: item for key, item in value.items() if key not in self._INCIDENTAL}
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return str(value.dtype), [*value.shape], hashlib.sha256(data).digest()
        return None


def fingerprint(value: Any) -> str:
    """A digest that changes with a function's code and captured values, and not with where it was defined."""
    _Fingerprinter(described := BytesIO()).dump(value)
    return hashlib.sha256(described.getbuffer()).hexdigest()


def unpickle(module_name: str) -> list[Callable[..., Any]]:
    """The functions of a module that `train` has written."""
    module = sys.modules[module_name]
    with Path(str(module.__file__)).with_suffix(".pkl").open("rb") as file:
        unpickler = pickle.Unpickler(file)
        sys.path += [folder for folder in unpickler.load() if folder not in sys.path]
        functions, classes = unpickler.load(), unpickler.load()
    # Plain `pickle` finds an instance's class by its name, as it must for the user's own child processes.
    for kind in classes:
        kind.__module__, kind.__qualname__ = module_name, kind.__name__
        while hasattr(module, kind.__qualname__):
            kind.__qualname__ += "_"
        setattr(module, kind.__qualname__, kind)
    return functions


def search_path() -> list[str]:
    """This process's `sys.path` without Python's own folders, which another host or container has elsewhere."""
    library = os.path.dirname(os.__file__)
    own = (library, os.path.join(library, "lib-dynload"), *site.getsitepackages())
    return [folder for folder in map(os.path.abspath, sys.path) if folder not in own and os.path.exists(folder)]
