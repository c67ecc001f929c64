"""`forge check`: whether a run's metrics pass some gates."""

from argparse import Namespace
from typing import Any

from forge.config.schema import TrainingConfig
from forge.config.stored import resolved
from forge.errors import InputError
from forge.observability import run_files
from forge.observability.console import printable
from forge.observability.gates import judge, parse_gate


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("check", help="test a run's metrics against gates")
    parser.add_argument("folder", metavar="RUN", help="the run's output_dir")
    parser.add_argument(
        "gates", nargs="*", metavar="GATE", help="such as 'mean(rl_trainer/kl[-5:]) < 0.1'; default: the config's gates"
    )
    parser.set_defaults(run=check)


def check(arguments: Namespace) -> int:
    folder = run_files.find_run(arguments.folder)
    try:
        config = run_files.read_config(folder)
        texts = arguments.gates or resolved(config, TrainingConfig).get("gates")
        if not texts or not isinstance(texts, list):
            raise InputError(f"the config of {folder} lists no gates; give one, such as 'last(eval/avg_reward) > 0.5'")
        results = judge([parse_gate(str(text)) for text in texts], run_files.read_steps(folder))
        status = run_files.read_status(folder)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None

    rows = [("", "Gate", "Found")]
    rows += [("pass" if r.passed else "FAIL", _one_line(r.gate.text), _one_line(r.found)) for r in results]
    width = max(len(gate) for _, gate, _ in rows)
    for mark, gate, found in rows:
        print(f"{mark:4}  {gate:{width}}  {found}")
    passed, state = sum(result.passed for result in results), status.get("state", "finished")
    unfinished = "" if state == "finished" else f"; the run has not finished ({state}, step {status.get('step')})"
    print(_one_line(f"{passed} of {len(results)} passed{unfinished}"))
    return 0 if passed == len(results) else 1


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
