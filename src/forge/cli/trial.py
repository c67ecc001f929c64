"""`forge try`: a few of a config's prompts, with their episodes and rewards."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from forge.config.loading import load_config
from forge.data.columns import as_messages
from forge.errors import InputError, RunError
from forge.images import Image
from forge.observability.console import printable

if TYPE_CHECKING:
    from forge.rl.types import Group


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("try", help="sample and score a few rows in one process", any_order=True)
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in group_size=2")
    parser.add_argument("-n", type=int, default=8, metavar="ROWS", help="default: 8")
    parser.add_argument("--algorithm", help="an app such as grpo, or your own file; default: by the config's keys")
    parser.set_defaults(run=try_rows)


def try_rows(arguments: Namespace) -> int:
    # Imported here, since they load Monarch, which other subcommands do without.
    from forge.run.algorithm import app_of, find_algorithm
    from forge.run.supervisor import first_cause
    from forge.run.trial import try_prompts

    if arguments.n < 1:
        raise InputError(f"-n {arguments.n} must be at least 1")
    sys.dont_write_bytecode = True
    logging.getLogger("forge").addHandler(_Warnings())
    # It would call a hybrid slow for lack of kernels, which the engine does not use.
    logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    algorithm, recipes = find_algorithm(arguments.algorithm or app_of(arguments.config, arguments.overrides))
    config = load_config(arguments.config, arguments.overrides, recipes, algorithm.schema)
    os.environ.update(config.provisioner.env)
    failed: list[bool] = []

    def show(group: "Group") -> None:
        failed.extend(episode.reward_failed or episode.environment_failed for episode in group.episodes)
        text = printable("\n".join(_lines(group)))
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)

    try:
        try_prompts(config, algorithm, arguments.n, show)
    except KeyboardInterrupt:
        return 130
    except ExceptionGroup as errors:
        raise first_cause(errors) from None
    if any(failed):
        raise RunError(f"a reward, the environment or the agent failed in {sum(failed)} of {len(failed)} episodes")
    return 0


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._shown:
            self._shown.add(text)
            print(f"warning: {printable(text)}", file=sys.stderr)


def _lines(group: "Group") -> Iterator[str]:
    row, source = group.prompt.row, group.prompt.source
    yield f"== {row.source}" + f", of {source}" * bool(source)
    yield from _conversation(as_messages(row.prompt, row.system))
    if row.target is not None:
        yield _labelled("target", row.target)
    for number, episode in enumerate(group.episodes, start=1):
        marks = {"truncated": episode.truncated, "FAILED": episode.reward_failed or episode.environment_failed}
        yield ", ".join([f"-- episode {number}: {episode.targets} tokens", *filter(marks.get, marks)])
        yield from _conversation(episode.messages or [{"role": "assistant", "content": episode.response}])
        parts = ", ".join(f"{name} {_number(value)}" for name, value in episode.rewards.items())
        yield f"reward: {_number(episode.reward)}" + f" ({parts})" * bool(parts)
    yield ""


def _conversation(messages: list[dict[str, Any]]) -> Iterator[str]:
    for message in messages:
        for field, label in (("reasoning_content", " (reasoning)"), ("content", ""), ("tool_calls", " (calls)")):
            if message.get(field) or not label:
                yield _labelled(f"{message['role']}{label}", message.get(field) or "")
        for image in (one for one in message.get("images") or () if isinstance(one, Image)):
            yield _labelled("image", f"{image.path or image.digest}, {image.width} × {image.height}")


def _labelled(label: str, value: Any) -> str:
    """Further lines are indented, so that none passes for a heading or a reward."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return "  " + f"{label}: {text}".replace("\n", "\n    ")


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:g}"
