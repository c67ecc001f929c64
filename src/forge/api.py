"""`forge.train`: a run from Python.

Monarch's client cannot be set up twice in one process, so the app runs in a child process. Rows and functions reach it
as files in the run's folder, where other hosts and a resume find them too.
"""

import codecs
import ctypes
import dis
import hashlib
import json
import operator
import os
import pickle
import re
import runpy
import selectors
import shutil
import signal
import site
import subprocess
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from functools import _lru_cache_wrapper, lru_cache
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import cloudpickle

from forge.config.loading import find_output_dir
from forge.config.paths import IN_MEMORY, expanded
from forge.config.stored import escaped
from forge.errors import InputError, RunError, suggest
from forge.observability.run_files import find_run, read_steps

_CALLER = "FORGE_TRAIN_CALLER"
_PR_SET_PDEATHSIG = 1
_REQUEUED = 75
_ERROR = re.compile(r"^error: ", re.MULTILINE)
_LOADER = '''"""What forge.train was given as `{key}`. Its fingerprint is {digest}."""

from forge.api import unpickle

if False:  # A run's snapshot of the user's code follows these imports.
    import {modules}

[{names}] = unpickle(__name__)
'''


@dataclass(frozen=True)
class Result:
    """A finished run."""

    output_dir: Path
    model: Path
    """The trained model or adapter, for `from_pretrained`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl, one for each step."""


def train(app: str | os.PathLike[str], /, config: str | os.PathLike[str] | None = None, **keys: Any) -> Result:
    """Run an app, such as "grpo" or "my_main.py", to its end, or resume the run that `output_dir` holds.

    `config` is a YAML file or a recipe, and each keyword sets a config key on top of it. `dataset` and `eval` may be
    rows, and a key that names code may be the function itself. Raises `InputError` for bad input, and `RunError` with
    the first cause of a failure.
    """
    if _CALLER in os.environ:
        raise InputError('forge.train was called by code that a run imports; put it under if __name__ == "__main__"')
    program, recipes = _find_app(os.fspath(app))
    name = os.devnull if config is None else os.fspath(config)
    for key in ("dataset", "eval"):
        if key in keys and not isinstance(keys[key], Mapping):
            keys[key] = {"path": keys[key]}

    if not (output_dir := keys.pop("output_dir", None)):
        literals = [_override(key, value) for key, value in _flattened(keys) if isinstance(value, str | int | float)]
        output_dir = find_output_dir(name, literals, recipes) if config else f"runs/{Path(app).stem}"
    if not isinstance(output_dir, str | os.PathLike):
        raise InputError(f"output_dir={output_dir!r} must be a path")
    folder = expanded(os.fspath(output_dir)).absolute()

    files = _InMemoryFiles(folder)
    try:
        overrides = [_override(key, value) for key, value in files.store(keys | {"output_dir": output_dir}).items()]
        _run([program, f"--config={name}", *overrides])
    finally:
        files.remove_unused()
    return Result(folder, folder / "model", list(read_steps(find_run(str(folder)))))


def _find_app(app: str) -> tuple[str, Path]:
    """The module or the file to run, and the folder of its recipes."""
    if app.endswith(".py"):
        if not (path := expanded(app).absolute()).is_file():
            raise InputError(f"there is no file {app}")
        return str(path), path.parent
    locations = (spec.submodule_search_locations if (spec := find_spec("apps")) else None) or ()
    apps = {main.parent.name: main.parent for location in locations for main in Path(location).glob("*/main.py")}
    if app not in apps:
        raise InputError(f"unknown app {app}; {suggest(app, apps)} (your own is file.py)")
    return f"apps.{app}.main", apps[app]


def _flattened(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key. A mapping whose keys cannot be written that way stays whole."""
    for key, value in keys.items():
        if isinstance(value, Mapping) and value and all(re.fullmatch(r"[\w-]+", str(name)) for name in value):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _override(key: str, value: Any) -> str:
    # JSON is YAML, but for the characters that YAML takes only as escapes.
    text = json.dumps(escaped(value), ensure_ascii=False)
    return f"{key}=" + re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda char: f"\\u{ord(char[0]):04x}", text)


def _as_json(value: Any) -> Any:
    """What stands in JSON for a path, a date, a decimal, an array or a mapping."""
    if isinstance(value, os.PathLike | date | time | Decimal):
        return value.isoformat() if isinstance(value, date | time) else str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a value of the type {type(value).__name__}")


class _InMemoryFiles:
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

    def store(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords by dotted key, with the name of a file in place of rows and of functions."""
        stored: dict[str, Any] = {}
        try:
            for key, value in _flattened(keys):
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
        if re.fullmatch(r"(dataset|eval)\.(.*\.)?path", key) and not isinstance(value, os.PathLike):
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
        functions = self._functions[section := key.partition(".")[0]]
        inner = getattr(function, "func", function)
        base = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
        name, number = "lambda_1" if base == "lambda" else base, 1
        while name in functions:
            name = f"{base}_{(number := number + 1)}"
        functions[name] = function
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
                    line = json.dumps(row, default=_as_json).encode() + b"\n"
                except (TypeError, ValueError) as error:
                    raise InputError(f"{key}[{index}]: {error}") from None
                digest.update(line)
                file.write(line)
        return self._commit(digest.hexdigest(), name)

    def _write_code(self, key: str, functions: dict[str, Callable[..., Any]]) -> str:
        name = f"pickled_{key}"
        self._staging.mkdir(parents=True)
        (pickled := self._staging / f"{name}.pkl").touch(0o600)  # A function may have captured a secret.
        try:
            with pickled.open("wb") as file:
                pickler = _Pickler(file)
                for part in (_search_path(), [*functions.values()], pickler.classes):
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
    # Plain `pickle` finds an instance's class by its name, as it must for an environment between turns.
    for kind in classes:
        kind.__module__, kind.__qualname__ = module_name, kind.__name__
        while hasattr(module, kind.__qualname__):
            kind.__qualname__ += "_"
        setattr(module, kind.__qualname__, kind)
    return functions


def _search_path() -> list[str]:
    """This process's `sys.path` without Python's own folders, which another host or container has elsewhere."""
    library = os.path.dirname(os.__file__)
    own = (library, os.path.join(library, "lib-dynload"), *site.getsitepackages())
    return [folder for folder in map(os.path.abspath, sys.path) if folder not in own and os.path.exists(folder)]


def _run(arguments: list[str]) -> None:
    """Run an app's command line in a child process. It is sent through a pipe, as it may hold secrets."""
    status = _REQUEUED
    while status == _REQUEUED:
        # In a session of its own, or a Ctrl-C would reach it twice, which stops it without a checkpoint.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {_CALLER: str(os.getpid()), "PYTHONPATH": os.pathsep.join(_search_path())},
            start_new_session=True,
        ) as child:
            errors = _follow(child, json.dumps(arguments).encode())
        status = child.returncode
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        message = _ERROR.split(errors, 1)[1] if _ERROR.search(errors) else f"the run {ending}\n{errors[-2000:]}"
        raise (InputError if status == 2 else RunError)(message.strip())


def _follow(child: subprocess.Popen[bytes], request: bytes) -> str:
    """Show what a child prints until it ends, but for its error message. Returns all that it wrote to stderr.

    An interrupt stops the run with a checkpoint, a second one without, and a third kills it. The first is then raised.
    """
    stdin, stdout, stderr = cast(list[BytesIO], [child.stdin, child.stdout, child.stderr])
    errors, interrupts = "", list[BaseException]()
    with selectors.DefaultSelector() as selector:
        for pipe in (stdout, stderr):
            selector.register(pipe, selectors.EVENT_READ, codecs.getincrementaldecoder("utf-8")("replace"))
        while True:
            try:
                with suppress(BrokenPipeError):
                    while request and not stdin.closed:
                        request = request[stdin.write(request) :]
                stdin.close()
                # A process that the user's code has started may keep the pipes open, so their end is not waited for.
                has_ended, ready = child.poll() is not None, selector.select(0.1)
                for key, _ in ready:
                    if not (data := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fileobj)
                    text, stream = key.data.decode(data), sys.stdout
                    if key.fileobj is stderr:
                        shown, errors = len(errors), errors + text
                        text, stream = _ERROR.split(errors, 1)[0][shown:], sys.stderr
                    with suppress(OSError, ValueError):  # A closed terminal must not end the run.
                        print(text, end="", file=stream, flush=True)
                if has_ended and not ready:
                    break
            except BaseException as interrupt:
                interrupts.append(interrupt)
                stdin.close()
                child.send_signal(signal.SIGINT if len(interrupts) < 3 else signal.SIGKILL)
    if interrupts:
        raise interrupts[0]
    return errors


def _child() -> None:
    """Run the command line that stdin holds. SIGTERM stops the run, with a checkpoint, when the caller has ended."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
    if os.getppid() != int(os.environ[_CALLER]):
        sys.exit("error: the program that called forge.train has ended")
    if not (request := sys.stdin.buffer.read()):  # At a time limit the run has executed this program again.
        sys.exit(_REQUEUED)
    sys.argv = json.loads(request)
    if (program := sys.argv[0]).endswith(".py"):
        sys.path.insert(0, os.path.dirname(program))
        runpy.run_path(program, run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _child()
