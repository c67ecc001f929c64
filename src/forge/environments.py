"""The user's tools and environments: what they are, how they are loaded from the config, and how they are called.

`calculator` is an example of a tool. It reads arithmetic as a tree and does the sums itself, so it runs none of the
model's code.
"""

import ast
import inspect
import json
import math
import operator
import pickle
import traceback
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

from forge.config.schema import EnvironmentConfig
from forge.config.user_code import load_callable
from forge.errors import InputError, suggest
from forge.workers import awaited

_MAX_EXPRESSION_CHARACTERS = 500
_MAX_BITS = 4096
_UNARY: dict[type, Callable[..., Any]] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
_BINARY: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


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
    """An environment's answer to one turn of the model."""

    say: str | list[dict[str, Any]] | None = None
    """What the model reads next: a user's text, or chat messages. None ends the episode."""
    reward: float = 0.0
    """Summed over the episode, for the built-in reward `environment`."""


class Environment(Protocol):
    """One is made for each episode. Its constructor names what it needs: `prompt`, `target`, or any data column.

    It is pickled between turns, so that any worker process can take the next one.
    """

    def step(self, reply: str) -> Step | Awaitable[Step]:
        """Answer a turn in which the model called no tool.

        `reply` is the answer alone. A further parameter `reasoning_text` gets the reasoning, and `response` both.
        """


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and parentheses, such as (2 + 3) * 4.5
    """
    if len(expression := str(expression).strip()) > _MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_EXPRESSION_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression, mode="eval").body)
        return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"
    except SyntaxError:
        raise ValueError("that is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("it divides by zero") from None
    except (OverflowError, RecursionError):
        raise ValueError("it is too large") from None


def _value(node: ast.expr) -> Fraction:
    """Exact, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return _bounded(number)
        case ast.UnaryOp(sign, operand) if type(sign) in _UNARY:
            return _UNARY[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _BINARY:
            first, second = _value(left), _value(right)
            if isinstance(sign, ast.Pow) and (_bits(first) - 1) * abs(second) > _MAX_BITS:
                raise OverflowError
            return _bounded(_BINARY[type(sign)](first, second))
    raise ValueError("only numbers, + - * / // % ** and parentheses are allowed")


def _bounded(number: Any) -> Fraction:
    if isinstance(number, complex):
        raise ValueError("the result is not a real number")
    exact = Fraction(str(number)) if isinstance(number, float) and abs(number) < float("inf") else Fraction(number)
    if _bits(exact) > _MAX_BITS:
        raise OverflowError
    return exact


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


BUILT_IN_TOOLS = {"calculator": calculator}


@dataclass(frozen=True)
class Failure:
    text: str


def load_tools(config: EnvironmentConfig) -> dict[str, Callable[..., Any]]:
    tools: dict[str, Callable[..., Any]] = {}
    for name in map(str, config.tools):
        if ":" not in name and name not in BUILT_IN_TOOLS:
            raise InputError(f"unknown tool {name}; {suggest(name, BUILT_IN_TOOLS)} (your own is file.py:function)")
        tool = BUILT_IN_TOOLS.get(name) or load_callable(name, "the tool")
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise InputError(f"the tool {name} must be a plain function, with type hints and a docstring")
        if tool.__name__ in tools:
            raise InputError(f"environment.tools has two tools named {tool.__name__}")
        tools[tool.__name__] = tool
    return tools


class UserCode:
    """The tools and the environment's class. But for `takes` and `check`, its methods run in a worker process."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._name = config.fn
        self._tools = load_tools(config)
        self._make = load_callable(config.fn, "the environment", allow_class=True) if config.fn else None
        parameters = inspect.signature(self._make).parameters.values() if self._make else ()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    def takes(self, column: str) -> bool:
        return self._takes_all or column in self._parameters

    def check(self, columns: Collection[str], has_target: bool = True) -> None:
        """Refuse an environment that data with these columns cannot make."""
        if inspect.isclass(self._make) and not hasattr(self._make, "step"):
            raise InputError(f"the environment {self._name} has no method step")
        available = {"prompt", *["target"] * has_target, *columns}
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in available:
                raise InputError(
                    f"the environment {self._name} has a parameter {name}, which is neither the prompt, the data's "
                    f"target nor one of its columns; {suggest(name, available)}"
                )

    def call_tool(self, call: ToolCall, offered: Collection[str] = ()) -> str | Failure:
        """`offered` narrows the tools down to those of the episode's row."""
        offered = offered or self._tools
        if not call.name:
            return Failure('a tool call must be JSON, as in {"name": "...", "arguments": {...}}')
        if call.name not in offered:
            return Failure(f"there is no tool {call.name}; there is {', '.join(offered)}")
        if not isinstance(call.arguments, dict):
            return Failure(f"the arguments of {call.name} must be a JSON object")
        try:
            result = awaited(self._tools[call.name](**call.arguments))
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            return Failure(f"{type(error).__name__}: {error}")

    def step(self, state: bytes | Mapping[str, Any], reply: Reply) -> tuple[Step, bytes] | Failure:
        """`state` is the pickled environment, or at its first turn the row's values. Returns the next state too."""
        try:
            environment = pickle.loads(state) if isinstance(state, bytes) else self._new(state)
            named = list(inspect.signature(environment.step).parameters)[1:]
            parts = {"reasoning_text": reply.reasoning, "response": reply.text}
            asked = {name: part for name, part in parts.items() if name in named}
            step = _checked(awaited(environment.step(reply.answer, **asked)))
            return step, pickle.dumps(environment) if step.say else b""
        except Exception:
            return Failure(traceback.format_exc().rstrip())

    def _new(self, values: Mapping[str, Any]) -> Any:
        assert self._make
        lacking = {name: None for name, parameter in self._parameters.items() if parameter.default is parameter.empty}
        given = {name: value for name, value in values.items() if self.takes(name)}
        return awaited(self._make(**lacking | given))


def _checked(step: Any) -> Step:
    """The step, with what it says as messages, in plain JSON's types."""
    if not isinstance(step, Step):
        raise TypeError(f"step returned {step!r}, and must return a forge.environments.Step")
    if not math.isfinite(step.reward):
        raise ValueError(f"step returned the reward {step.reward}")
    say = [{"role": "user", "content": step.say}] if isinstance(step.say, str) else step.say or []
    if not all(isinstance(one, dict) and "role" in one and isinstance(one.get("content"), str) for one in say):
        raise TypeError(f"Step.say is {step.say!r}, and must be text, or a list of messages with a role and content")
    return Step(json.loads(json.dumps(say)) or None, float(step.reward))
