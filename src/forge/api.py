"""`forge.train`: a run from Python.

Monarch's client cannot be set up twice in one process, so the app runs in a child process.
"""

import codecs
import ctypes
import json
import os
import re
import runpy
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any, cast

from forge.config.in_memory import InMemoryFiles, flattened, search_path
from forge.config.loading import find_output_dir
from forge.config.paths import expanded
from forge.config.stored import escaped
from forge.errors import InputError, RunError, suggest
from forge.observability.run_files import find_run, read_steps

_CALLER = "FORGE_TRAIN_CALLER"
_PR_SET_PDEATHSIG = 1
_REQUEUED = 75
_ERROR = re.compile(r"^error: ", re.MULTILINE)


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
        literals = [_override(key, value) for key, value in flattened(keys) if isinstance(value, str | int | float)]
        output_dir = find_output_dir(name, literals, recipes) if config else f"runs/{Path(app).stem}"
    if not isinstance(output_dir, str | os.PathLike):
        raise InputError(f"output_dir={output_dir!r} must be a path")
    folder = expanded(os.fspath(output_dir)).absolute()

    files = InMemoryFiles(folder)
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


def _override(key: str, value: Any) -> str:
    # JSON is YAML, but for the characters that YAML takes only as escapes.
    text = json.dumps(escaped(value), ensure_ascii=False)
    return f"{key}=" + re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda char: f"\\u{ord(char[0]):04x}", text)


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
            env=os.environ | {_CALLER: str(os.getpid()), "PYTHONPATH": os.pathsep.join(search_path())},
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
