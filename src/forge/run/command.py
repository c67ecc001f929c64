"""A training command from its arguments to its exit status."""

import argparse
import asyncio
import errno
import logging
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn, TextIO

from monarch.actor import ActorError

from forge.cluster.monarch_setup import keep_exit_status
from forge.config import snapshot
from forge.config.loading import load_config, refuse_unknown
from forge.config.paths import with_folder_names
from forge.errors import InputError, RunError
from forge.observability.console import Console, printable
from forge.observability.logs import redirect_output
from forge.observability.report import FILE, write_at_exit
from forge.observability.sinks import enabled_sinks, open_sinks
from forge.run import time_limit
from forge.run.algorithm import Algorithm
from forge.run.capacity import explain_out_of_memory
from forge.run.folder import RunFolder
from forge.run.preflight import Plan, preflight
from forge.run.run import Run
from forge.run.supervisor import Stopped, Supervisor, first_cause

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def launch(
    algorithm: Algorithm | Callable[[Run], Awaitable[None]],
    recipes: Path | None = None,
    arguments: Sequence[str] | None = None,
) -> NoReturn:
    """Run `algorithm` as a program. Exits with 0, 1 (failed), 2 (bad input), 124 (time limit) or 128 + a signal.

    A loop alone is an algorithm with the default schema, objective and data set.
    """
    with suppress(RuntimeError):  # No loop is running.
        asyncio.get_running_loop()
        raise InputError("launch takes over its process, so it cannot run in an event loop; use forge.train")
    algorithm = algorithm if isinstance(algorithm, Algorithm) else Algorithm(algorithm)
    names = ", ".join(sorted(path.stem for path in recipes.glob("*.yaml"))) if recipes else "none"
    module = sys.modules[algorithm.loop.__module__]
    parser = argparse.ArgumentParser(description=module.__doc__)
    parser.add_argument("--config", required=True, metavar="FILE", help=f"a YAML file, or a recipe: {names}")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in trainer.optimizer.lr=1e-6")
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    refuse_unknown(parser, unknown)

    # Notices reach the console by their own road; until there is a log, their copies for it go nowhere.
    logging.getLogger("forge").addHandler(logging.NullHandler())
    try:
        config = load_config(parsed.config, parsed.overrides, recipes, algorithm.schema)
        os.environ.update(config.provisioner.env)
        plan = preflight(config, algorithm)
        # A program may bring another's loop, and its own schema or objective.
        parts = (algorithm.loop, algorithm.schema, algorithm.objective, algorithm.dataset, *algorithm.actors.values())
        files = {getattr(sys.modules.get(getattr(part, "__module__", "")), "__file__", None) for part in parts}
        frozen = [plan.frozen_model(role).folder for role in config.frozen_models()]
        programs = [Path(file).resolve() for file in files if file]
        folder = RunFolder(
            plan.asked, programs, frozen, plan.model, [one.folder for one in plan.reward_models], plan.image_digests
        )
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)

    if folder.finished:
        key = "epochs" if config.epochs else "steps"
        print(f"The run in {folder.first_name} has finished its {plan.config.steps} steps; raise {key} to extend it")
        sys.exit(0)

    snapshot.use(folder.snapshot.with_logs(folder.logs.resolve()))
    # From here on the terminal is the console's alone, and all that libraries print goes to the log.
    out, err = (os.fdopen(os.dup(fd), "w", buffering=1, errors="backslashreplace") for fd in (1, 2))
    redirect_output(folder.logs / "controller.log")
    status = asyncio.run(_supervise(plan, folder, out, err))
    keep_exit_status()
    sys.exit(status)


async def _supervise(plan: Plan, folder: RunFolder, out: TextIO, err: TextIO) -> int:
    config, supervisor = plan.config, None
    try:
        with ExitStack() as stack:
            show_steps = "console" in enabled_sinks(config.metric_logging)
            console = Console(out, config.steps, show_steps, folder.path, plan.algorithm.columns)
            stack.callback(console.close)
            console.say(f"Training {config.model} for {config.steps} steps in {folder.first_name}", "bold")
            sinks = open_sinks(folder.path, config)
            for sink in sinks:
                stack.callback(sink.close)
            supervisor = Supervisor(plan, folder, console, sinks)
            received = _stop_on_signals(supervisor.stop, console)
            await supervisor.execute()
        state, status, message = "finished", 0, None
    except (Stopped, asyncio.CancelledError):
        if supervisor and not received:
            state, status, message = "stopped", time_limit.EXIT_STATUS, supervisor.time_limit.message()
        else:
            state, status, message = "stopped", 128 + received[0], f"stopped by {received[0].name}"
    except Exception as error:
        traceback.print_exc()
        state, (status, message) = "failed", _explain(error, folder)
        placed = supervisor.plan if supervisor else plan
        message += explain_out_of_memory(message, placed.config, plan.model, placed.assignment)

    # A closed terminal must not cost the status file, nor a full disk the message or the exit status.
    with suppress(OSError):
        if message:
            print(printable(message), file=err)
    folder.free_reserve()
    with suppress(OSError):
        if supervisor:
            supervisor.logger.write_status(state, message)
        else:
            folder.write_status(state, 0, [], message)
    _report(folder, out)  # Before the job is queued again, which ends it.
    if supervisor and status == time_limit.EXIT_STATUS and supervisor.time_limit.requeues:
        try:
            supervisor.time_limit.requeue(out, err)
        except RunError as error:
            message = f"stopped, as {supervisor.time_limit.reason}, and could not be queued again: {error}"
            supervisor.logger.write_status(state, message)
            print(printable(message), file=err)
    return status


def _report(folder: RunFolder, out: TextIO) -> None:
    problem = write_at_exit(folder.path.resolve())
    said = f"warning: {FILE} was not written: {problem}" if problem else f"Report written to {folder.path / FILE}"
    with suppress(OSError):
        print(printable(with_folder_names(said)), file=out)


def _stop_on_signals(stop: Callable[[], None], console: Console) -> list[signal.Signals]:
    """The first signal calls `stop`, and a further SIGINT cancels this task. Schedulers repeat the other signals."""
    task, received = asyncio.current_task(), []

    def on_signal(number: signal.Signals) -> None:
        received.append(number)
        if len(received) == 1:
            console.say("stopping with a checkpoint; Ctrl-C now stops without one", "yellow")
            stop()
        elif number == signal.SIGINT and task and not task.cancelling():
            task.cancel()

    handle_signals(on_signal)
    return received


def handle_signals(handler: Callable[[signal.Signals], None]) -> None:
    """Have the event loop call `handler` with each signal that asks a command to stop."""
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, handler, number)


def _explain(error: BaseException, folder: RunFolder) -> tuple[int, str]:
    error = first_cause(error)
    if folder.is_lost:  # Whatever failed first is only the sign of it.
        return 1, f"error: output_dir={folder.first_name} was deleted, or moved where the run cannot follow it"
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        text = f"{error.filename or folder.path} cannot be written: {error.strerror}; make room, and resume the run"
        return 1, with_folder_names(f"error: {text}")
    return explain(error, folder.logs)


def explain(error: BaseException, logs: Path) -> tuple[int, str]:
    """The exit status and the message for the first cause of a failure."""
    cause = error.exception if isinstance(error, ActorError) else error
    if isinstance(cause, InputError):
        return 2, with_folder_names(f"error: {cause}")
    if isinstance(cause, RunError):
        text = str(cause)
    elif isinstance(error, ActorError):
        text = str(error).rstrip()
    else:
        text = "".join(traceback.format_exception(error)).rstrip()
    return 1, with_folder_names(f"error: {text}\nEach process's output is in {logs}")
