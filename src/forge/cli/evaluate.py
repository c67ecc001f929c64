"""`forge eval`: a model's figures on a config's held-out sets."""

import json
import logging
import math
import os
from argparse import Namespace
from typing import Any

from forge.config.loading import load_config
from forge.config.paths import expanded
from forge.errors import InputError
from forge.observability.console import printable


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("eval", help="evaluate a model, with no training", any_order=True)
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in model=runs/quickstart/model")
    parser.add_argument("--algorithm", help="an app such as grpo, or your own file; default: by the config's keys")
    parser.add_argument("--json", action="store_true", help="print one JSON object of metrics")
    parser.add_argument("--answers", metavar="FILE", help="write every episode to this new JSON Lines file")
    parser.set_defaults(run=evaluate)


def evaluate(arguments: Namespace) -> int:
    # Imported here, since they load Monarch, which other subcommands do without.
    from forge.run import evaluator
    from forge.run.algorithm import app_of, find_algorithm
    from forge.run.folder import episode_lines

    answers = expanded(arguments.answers) if arguments.answers else None
    if answers and (answers.exists() or not os.access(answers.parent, os.W_OK)):
        raise InputError(f"--answers={answers} must be a new file, in a folder that can be written")
    # Standard output holds the result alone, whatever the user's code prints as it is imported.
    out, terminal = (os.fdopen(os.dup(fd), "w", buffering=1, errors="backslashreplace") for fd in (1, 2))
    os.dup2(2, 1)
    logging.getLogger("forge").addHandler(logging.NullHandler())  # Notices reach the console by their own road.

    algorithm, recipes = find_algorithm(arguments.algorithm or app_of(arguments.config, arguments.overrides))
    config = load_config(arguments.config, arguments.overrides, recipes, algorithm.schema, {"dataset": {"path": ""}})
    os.environ.update(config.provisioner.env)
    sets, results = evaluator.evaluate(config, algorithm, terminal)
    os.dup2(terminal.fileno(), 2)

    finite = {key: value if math.isfinite(value) else None for key, value in results.items()}
    print(json.dumps(finite, sort_keys=True) if arguments.json else printable("\n".join(map(_text, sets))), file=out)
    if answers:
        try:
            with answers.open("xb") as file:
                file.writelines(line for one in sets for group in one.groups for line in episode_lines(group))
        except OSError as error:
            raise InputError(f"--answers={answers} cannot be written: {error.strerror}") from None
    for one in sets:
        if all(episode.reward_failed for group in one.groups for episode in group.episodes):
            print("error: every episode of a set has failed, so its figures say nothing of the model", file=terminal)
            return 1
    return 0


def _text(answers: Any) -> str:
    return "\n".join([answers.describe(), *(f"  {name:<10}  {figure}" for name, figure in answers.figures.items())])
