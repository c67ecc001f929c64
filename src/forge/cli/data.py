"""`forge data show`: the rows of a data set as a run would see them. `forge data prepare`: its tokens, for SFT."""

import json
import sys
from argparse import Namespace
from typing import Any

from forge.config.keys import validate
from forge.config.loading import build, load_config, parse_override
from forge.config.schema import DatasetConfig
from forge.data.image_cells import images_in
from forge.data.processor import naming
from forge.data.rows import read_rows
from forge.errors import InputError
from forge.images import Image
from forge.observability.console import printable


def register(subcommands: Any) -> None:
    actions = subcommands.add_parser("data", help="look at a data set, or tokenise it").add_subparsers(
        required=True, metavar="ACTION"
    )
    parser = actions.add_parser("show", help="print each row's prompt and target as JSON Lines", any_order=True)
    parser.add_argument("file", help="a data file, a folder, a hub data set, or a task such as task:last_word")
    parser.add_argument("overrides", nargs="*", metavar="dataset.key=value")
    parser.set_defaults(run=show)

    parser = actions.add_parser("prepare", help="tokenise and pack a chat data set for SFT", any_order=True)
    parser.add_argument("file", help="a data file, a folder or a hub data set")
    parser.add_argument("output", help="the Arrow file to write, for dataset.path")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="SFT's keys, as in model=Qwen/Qwen3-8B")
    parser.add_argument("--config", metavar="FILE", help="take the keys from this SFT config or recipe")
    parser.add_argument("--pack", type=int, metavar="TOKENS", help="fill each row with conversations, up to this size")
    parser.set_defaults(run=prepare)


def show(arguments: Namespace) -> int:
    layers = [(arguments.file, {"path": arguments.file})]
    for origin, tree in map(parse_override, arguments.overrides):
        if not isinstance(tree.get("dataset"), dict):
            raise InputError(f"{origin}: only dataset keys apply here, as in dataset.prompt_key=question")
        layers.append((origin, tree["dataset"]))
    for row in read_rows(build(DatasetConfig, layers, "dataset.")):
        with naming(row.source):
            for image in images_in(row.prompt):
                image.checked_size()
        beside = {"system": row.system, "tools": row.tools, "chat_template_kwargs": row.chat_template_kwargs}
        print(_readable({"prompt": row.prompt, "target": row.target} | {k: v for k, v in beside.items() if v}))
    return 0


def prepare(arguments: Namespace) -> int:
    from forge.data.examples import prepare_file
    from forge.run.algorithm import find_algorithm

    algorithm, recipes = find_algorithm("sft")
    overrides = [*arguments.overrides, f"dataset.path={arguments.file}"]
    if arguments.config:
        config = load_config(arguments.config, overrides, recipes, algorithm.schema)
    else:
        validate(config := build(algorithm.schema, [parse_override(text, algorithm.schema) for text in overrides]))
    print(printable(prepare_file(config, arguments.output, arguments.pack)))
    return 0


def _readable(value: Any) -> str:
    """JSON in which every script's letters stay letters, so that a wrong encoding shows. Controls are escaped."""
    text = json.dumps(value, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8", default=Image.described)
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
