"""`forge plan`: where a config's roles would run and whether they fit, from the model's config.json alone."""

import json
import math
from argparse import REMAINDER, ArgumentParser, Namespace
from typing import Any

from forge.config.loading import refuse_unknown
from forge.errors import InputError


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("plan", help="show placement, memory and sync cost; start nothing")
    _add_options(parser)
    # A subcommand's parser takes positional arguments only in one run, so all after the first is parsed again.
    parser.add_argument("rest", nargs=REMAINDER, metavar="key=value", help="as in trainer.parallelism.ep=8")
    parser.set_defaults(run=plan)


def _add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a recipe such as qwen3_8b or sft/quickstart")
    parser.add_argument("--algorithm", help="an app such as dpo, or your own file; default: by the config's keys")
    parser.add_argument(
        "--gpu", help="such as h100-80gb, or 48gib; default: this machine's, or what SLURM is asked for"
    )
    parser.add_argument("--gpus-per-host", type=int, metavar="N", help="default: what the config asks for or suggests")
    parser.add_argument("--link-rate", type=float, metavar="GB/s", help="of a sync; default: usual for its channel")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def plan(arguments: Namespace) -> int:
    _add_options(parser := ArgumentParser(prog="forge plan"))
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments, unknown = parser.parse_known_intermixed_args(arguments.rest, arguments)
    refuse_unknown(parser, unknown)
    if not arguments.config:
        raise InputError("forge plan needs --config=FILE")
    for option, value in {"--gpus-per-host": arguments.gpus_per_host, "--link-rate": arguments.link_rate}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option}={value} must be above 0")

    # Imported here, since they load Monarch, which other subcommands do without.
    from forge.observability.console import printable
    from forge.planning.printing import as_text
    from forge.run.algorithm import app_of, load_any
    from forge.run.plan_report import plan_report

    algorithm = arguments.algorithm or app_of(arguments.config, arguments.overrides)
    config = load_any(arguments.config, arguments.overrides, algorithm)
    found, refusal = plan_report(config, arguments.gpu, arguments.gpus_per_host, arguments.link_rate)
    found["algorithm"] = algorithm
    print(json.dumps(found, indent=2) if arguments.json else printable(as_text(found)), flush=True)
    if refusal:
        raise InputError(refusal)
    return 0
