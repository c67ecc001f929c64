"""Finds, checks and loads the user's own code, which a config names as `file.py:name` or `module:name`.

Two things are read from the source alone: whether a function is there, where the controller must not import it since it
needs torch; and which of the user's modules a file imports, as an import may be inside a function.
"""

import ast
import importlib
import importlib.util
import inspect
import os
import re
import symtable
import sys
import sysconfig
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from forge.config import snapshot
from forge.config.input_files import noting_reads, reads
from forge.config.paths import expanded
from forge.errors import InputError, suggest

_imported: defaultdict[str, set[str]] = defaultdict(set)

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
_SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/run", "/sys", "/tmp", "/usr", "/var")
_IMPORTING_CALLS = {"import_module", "__import__", "spec_from_file_location", "SourceFileLoader"}


def load_callable(name: str, what: str, allow_class: bool = False) -> Callable[..., Any]:
    """Import `name`. An error starts with `what`, such as "the reward", and then the name."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(f"{what} {name} must be written as file.py:name or module:name")
    file = snapshot.locate(source) if source.endswith(".py") else None
    if source.endswith(".py") and not file:
        raise InputError(f"{what} {name}: there is no file {source}")
    before = {*sys.modules, "__mp_main__"}  # multiprocessing gives the running program that second name.
    try:
        with nullcontext() if snapshot.current().files else noting_reads():  # For the snapshot, so only before it.
            module = _import_file(file) if file else _import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} {name} cannot be imported: {type(error).__name__}: {error}") from None
    finally:
        snapshot.current().opened.require_unchanged()
    _imported[str(file or source)] |= sys.modules.keys() - before

    def fits(value: Any) -> bool:
        return callable(value) and (allow_class or not inspect.isclass(value))

    found: Any = getattr(module, attribute, None)
    if not fits(found):
        kind = "function or class" if allow_class else "function"
        others = [key for key, value in vars(module).items() if fits(value)]
        raise InputError(f"{what} {name}: {source} has no {kind} {attribute}; {suggest(attribute, others)}")
    return found


def imported_by(source: str) -> set[str]:
    """The names of the modules that this process imported as it loaded a file, given by its real path, or a module."""
    return _imported[source]


def is_async(function: Callable[..., Any]) -> bool:
    """Whether a function, or an object that is called as one, is written with `async def`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def library_modules() -> list[str]:
    """The names of the modules that this process has imported, but for the user's own, even if those are installed."""
    own = {source.partition(".")[0] for source in _imported} - {"forge"}
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    roots = tuple(f"{folder}/" for folder in _NOT_THE_USERS)
    return [
        name
        for name, file in files.items()
        if isinstance(file, str)
        and name.partition(".")[0] not in own
        and (file.startswith(roots) or not _LIBRARY_FOLDERS.isdisjoint(file.split("/")))
    ]


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _import_module(source: str) -> ModuleType:
    _search(os.getcwd())
    return importlib.import_module(source)


@cache
def _import_file(path: Path) -> ModuleType:
    # The file may import its neighbours, as it could when run as a script.
    _search(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"forge_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def check_function(name: str, what: str, parameters: tuple[str, ...]) -> None:
    """Refuse `file.py:function` or `module:function` if it is plain that it cannot be called with `parameters`."""
    source, _, attribute = name.rpartition(":")
    where = f"{what} {name}"
    if not source or not attribute:
        raise InputError(f"{where} must be written as file.py:name or module:name")
    path = expanded(source) if source.endswith(".py") else _module_file(source, where)
    if path is None:
        return
    if not path.is_file():
        raise InputError(f"{where}: there is no file {source}")
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        symbols = symtable.symtable(ast.unparse(tree), str(path), "exec").get_symbols()
    except (SyntaxError, ValueError, OSError) as error:
        raise InputError(f"{where} cannot be imported: {type(error).__name__}: {error}") from None

    bound = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
    open_ended = "__getattr__" in bound or any(isinstance(n, ast.alias) and n.name == "*" for n in ast.walk(tree))
    if attribute not in bound and not open_ended:
        raise InputError(f"{where}: {source} has no function {attribute}; {suggest(attribute, bound)}")

    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    reassigned = any(
        isinstance(node, ast.Name) and node.id == attribute and isinstance(node.ctx, ast.Store)
        for statement in tree.body
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for node in ast.walk(statement)
    )
    if (function := functions.get(attribute)) and not function.decorator_list and not reassigned:
        given = function.args
        most = len(given.posonlyargs) + len(given.args)
        fits = most - len(given.defaults) <= len(parameters) and (given.vararg or len(parameters) <= most)
        if not fits or None in given.kw_defaults or isinstance(function, ast.AsyncFunctionDef):
            raise InputError(f"{where} must be written as def {attribute}({', '.join(parameters)})")


def _module_file(module: str, where: str) -> Path | None:
    """A module's Python source file, if it has one. `find_spec` alone would import the packages above it."""
    top, *parts = module.split(".")
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [os.getcwd()])
    except (ImportError, ValueError):
        spec = None
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not spec:
        raise InputError(f"{where}: there is no module {module}")
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def read_user_modules(files: Sequence[Path], modules: Sequence[str]) -> dict[str, bytes]:
    """The source of these files and modules, and of all that they import, libraries apart, by absolute path."""
    finder = _Finder([os.getcwd(), *(str(file.parent) for file in files)], modules)
    # These include what a library has imported for the user's code, by a name that it was given.
    loaded = [sys.modules.get(name) for source in (*map(str, files), *modules) for name in imported_by(source)]
    paths = [
        Path(file) for module in loaded if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
    ]
    waiting = [*files, *(file for module in modules for file in finder.files_of(module)), *filter(finder.is_own, paths)]
    sources: dict[str, bytes] = {}
    while waiting:
        if (path := os.path.abspath(waiting.pop())) not in sources and os.path.isfile(path):
            sources[path] = Path(path).read_bytes()
            waiting += finder.imports_of(Path(path), sources[path])
    return sources


def files_read_on_import(code: Collection[str], output_dir: Path) -> list[str]:
    """The user's own files that the modules at these paths have read as this process imported them."""
    projects = {Path.cwd(), *(Path(file).parent for file in code)} - {Path("/")}
    system = (*_SYSTEM_FOLDERS, tempfile.gettempdir())

    def is_own(path: Path, is_asked_for: bool) -> bool:
        """Outside the project it counts only if the user's code opens it itself, and not a library for it."""
        if not _LIBRARY_FOLDERS.isdisjoint(path.parts):
            return False
        if any(map(path.resolve().is_relative_to, (*_NOT_THE_USERS, output_dir.resolve()))):
            return False
        folders = [folder for folder in projects if path.is_relative_to(folder)]
        if not folders and is_asked_for and not any(map(path.is_relative_to, system)):
            folders = [Path("/")]
        # Hidden ones are credentials, which rotate, and the caches of libraries.
        return any("/." not in f"/{path.relative_to(folder)}" for folder in folders)

    found = (read for read in reads() if read.module in code and os.path.isfile(read.path))
    return sorted({read.path for read in found if is_own(Path(read.path), read.caller in code)})


class _Finder:
    def __init__(self, roots: Sequence[str], named: Sequence[str]) -> None:
        """`roots` are searched besides `sys.path`. The package of a `named` module counts even if it is installed."""
        self._roots = [*dict.fromkeys(roots)]
        specs = (spec for module in named for spec in self._top_level(module.partition(".")[0]))
        self._named = {
            Path(place) for spec in specs for place in spec.submodule_search_locations or [spec.origin or ""]
        }

    def is_own(self, path: Path) -> bool:
        if path.suffix != ".py" or not path.is_absolute():
            return False
        if _LIBRARY_FOLDERS.isdisjoint(path.parts):
            return not any(map(path.resolve().is_relative_to, _NOT_THE_USERS))
        return not self._named.isdisjoint((path, *path.parents)) and not path.is_relative_to(_NOT_THE_USERS[1])

    def files_of(self, module: str, within: Path | None = None) -> list[Path]:
        """The user's files that importing a module runs: its own and its packages'. With `within` it is relative."""
        parts, files = module.split("."), []
        if within:
            folders = [within]
            files.append(within / "__init__.py")
        else:
            specs = self._top_level(parts.pop(0))
            folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
            files += [Path(spec.origin) for spec in specs if spec.origin]
        for part in filter(None, parts):
            files += [file for folder in folders for file in (folder / part / "__init__.py", folder / f"{part}.py")]
            folders = [folder / part for folder in folders]
        return list(filter(self.is_own, files))

    def imports_of(self, path: Path, source: bytes) -> Iterator[Path]:
        try:
            with warnings.catch_warnings(action="ignore"):
                nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError):  # Importing it reports that.
            return
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        if any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes):
            self._roots += [root for root in _folders_named(texts, path) if root not in self._roots]
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from (file for alias in node.names for file in self.files_of(alias.name))
            elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
                within = path.parents[node.level - 1] if node.level else None
                for alias in node.names:
                    yield from self.files_of(f"{node.module or ''}.{alias.name}", within)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _IMPORTING_CALLS:
                if len(node.args) == 1 and isinstance(name := getattr(node.args[0], "value", None), str):
                    yield from self.files_of(name)
                else:
                    yield from filter(self.is_own, _within_reach(path, texts))

    def _top_level(self, name: str) -> list[ModuleSpec]:
        """Every candidate, as the processes of a run differ in the order of their search paths."""
        specs = [PathFinder.find_spec(name, [root]) for root in self._roots if name]
        with suppress(ImportError, ValueError):
            specs.append(importlib.util.find_spec(name))
        return list(filter(None, specs))


def _folders_named(texts: Iterable[str], path: Path) -> list[str]:
    """The folders that a file which changes `sys.path` may add: its own, the one above, and those that it names."""
    bases = (path.parent, path.parent.parent)
    named = (os.path.abspath(base / text) for text in ("", *texts) if "\0" not in text for base in bases)
    return [folder for folder in dict.fromkeys(named) if os.path.isdir(folder)]


def _within_reach(path: Path, texts: Iterable[str]) -> list[Path]:
    """What an import by a computed name may mean: the file's neighbours, and all in the folders that it names."""
    words = {word for text in texts for word in re.findall(r"\w+", text)}
    folders = [one for one in path.parent.iterdir() if one.name in words or path.name == "__init__.py"]
    return [*path.parent.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
