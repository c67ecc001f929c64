"""The user's tools, environments and agents: what they are given and return, and how they are loaded."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, Protocol

from forge.config.schema import EnvironmentConfig
from forge.config.user_code import load_callable
from forge.environments.arithmetic import calculator
from forge.errors import InputError, suggest

BUILT_IN_TOOLS = {"calculator": calculator}
LIFE_CYCLE = ("reset", "step", "get_reward", "close")
"""The methods of an environment that Forge calls, and the model cannot."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    id: str = ""
    error: str = ""
    """Why the call cannot be run, for the model to read."""


@dataclass(frozen=True)
class Reply:
    """One turn of the model, in its parts."""

    text: str
    """The whole turn, with its reasoning."""
    answer: str
    """What follows the reasoning. Empty if the reasoning never closes."""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    """The tool calls in the answer."""


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn of the model, or to a call of one of its methods."""

    say: str | list[dict[str, Any]] | None = None
    """What the model reads next: a user's text, or chat messages. None ends the episode."""
    reward: float = 0.0
    """Summed over the episode, for the built-in reward `environment`."""


class Environment(Protocol):
    """One object lives for each episode. Its constructor names what it needs: `prompt`, `target`, or any data column.

    It may also have `reset`, which names what it needs too and may return the first observation; `get_reward`, for
    the episode's end; and `close`, which is called however that comes. Each method may be plain or async.
    """

    def step(self, reply: str) -> Step | Awaitable[Step]:
        """Answer a turn in which the model called no tool. Without it, the public methods are the episode's tools.

        `reply` is the answer alone. A further parameter `reasoning_text` gets the reasoning, and `response` both.
        """


def load_environment(config: EnvironmentConfig) -> Callable[..., Any] | None:
    return load_callable(config.fn, "the environment", allow_class=True) if config.fn else None


def tool_methods(config: EnvironmentConfig) -> dict[str, Callable[..., Any]]:
    """The environment's methods that are tools: those in `tools`, or else all public ones of a class with no `step`."""
    if not inspect.isclass(kind := load_environment(config)):
        return {}
    methods: dict[str, Callable[..., Any]] = {
        name: MethodType(function, kind) if inspect.isfunction(inspect.getattr_static(kind, name)) else function
        for name, function in inspect.getmembers(kind, inspect.isroutine)
        if not name.startswith("_") and name not in LIFE_CYCLE
    }
    named = {name: methods[name] for name in config.tools if name in methods}
    return named if named or hasattr(kind, "step") else methods


def load_tools(config: EnvironmentConfig) -> dict[str, Callable[..., Any]]:
    """All tools by name. A method is there for its signature and docstring, as no object exists yet."""
    tools = dict(methods := tool_methods(config))
    for name in (str(name) for name in config.tools if name not in methods):
        if ":" not in name and name not in BUILT_IN_TOOLS:
            raise InputError(
                f"unknown tool {name}; {suggest(name, [*BUILT_IN_TOOLS, *methods])} "
                "(your own is file.py:function, or the name of a method of environment.fn)"
            )
        tool = BUILT_IN_TOOLS.get(name) or load_callable(name, "the tool")
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise InputError(f"the tool {name} must be a plain function, with type hints and a docstring")
        if tool.__name__ in tools:
            raise InputError(f"environment.tools has two tools named {tool.__name__}")
        tools[tool.__name__] = tool
    return tools
