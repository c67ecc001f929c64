"""`forge scale`: changes how many replicas of the policy a live run has."""

import re
import signal
from argparse import Namespace
from typing import Any

from forge.config.paths import expanded
from forge.errors import InputError
from forge.observability.console import printable


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("scale", help="change the number of policy replicas in a live run")
    parser.add_argument("folder", metavar="RUN", help="a run's output_dir")
    parser.add_argument("target", metavar="policy=N", help="how many replicas it is to have")
    parser.set_defaults(run=scale)


def scale(arguments: Namespace) -> int:
    if not (found := re.fullmatch(r"policy=0*([1-9][0-9]{0,3})", arguments.target)):
        raise InputError(f"{arguments.target} must be policy=N, with N from 1 to 9999; no other role can be scaled")

    from forge.run.control_channel import ask  # Its package loads Monarch, which other subcommands do without.

    def say(text: str) -> None:
        print(printable(text), flush=True)

    try:
        say(ask(expanded(arguments.folder), {"policy": int(found[1])}, say))
    except KeyboardInterrupt:
        say("a wait for hosts is given up; replicas that are already starting or draining go on")
        return 128 + signal.SIGINT
    return 0
