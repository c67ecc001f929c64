"""The `forge` command. Each module here adds one subcommand."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from forge.cli import check, data, doctor, evaluate, export, plan, report, scale, trial, worker
from forge.config.loading import refuse_unknown
from forge.errors import InputError, RunError
from forge.observability.console import printable


class _Subcommand(argparse.ArgumentParser):
    """With `any_order` it takes overrides after an option too, for which Python 3.11 gives a subcommand no way."""

    def __init__(self, any_order: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._any_order = any_order

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._any_order:
            return super().parse_known_args(args, namespace)
        self._any_order = False  # The next call comes back here.
        return self.parse_known_intermixed_args(args, namespace)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="forge", epilog="To train: python -m apps.grpo.main --config=quickstart")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Subcommand)
    for module in (doctor, plan, data, trial, evaluate, report, check, export, scale, worker):
        module.register(subcommands)
    parsed, unknown = parser.parse_known_args(arguments)
    refuse_unknown(parser, unknown)
    try:
        return parsed.run(parsed)
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
