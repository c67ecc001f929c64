"""Checks the user's tools, environment and agent against the data, and calls them in a worker process."""

import asyncio
import inspect
import json
import math
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from forge.config.schema import Config, EnvironmentConfig
from forge.config.user_code import is_async, load_callable
from forge.environments import Reply, Step, ToolCall, load_environment, load_tools, tool_methods
from forge.errors import InputError, suggest
from forge.images import contents_of, data_url, for_lacking
from forge.observability import notice
from forge.workers import result_of, show_exception

Values = Mapping[str, Any]
"""What the user's code may name of a row: `prompt`, `target` and the columns."""

_CONNECTION = ("base_url", "api_key")


@dataclass(frozen=True)
class Failure:
    text: str

    @classmethod
    def here(cls) -> "Failure":
        """With the traceback of the exception that is being handled."""
        show_exception()
        return cls(traceback.format_exc().rstrip())


class _Signature:
    """The parameters of a function that gets the values that it names."""

    def __init__(self, function: Callable[..., Any], what: str, skipped: int = 0) -> None:
        self._what = what
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._required = [name for name, parameter in self.named.items() if parameter.default is parameter.empty]

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self.named

    def check(self, available: Collection[str]) -> None:
        for name in self._required:
            if name not in available:
                raise InputError(
                    f"{self._what} has a parameter {name}, which is neither the prompt, the data's target nor one of "
                    f"its columns; {suggest(name, available)}"
                )

    def arguments(self, values: Values) -> dict[str, Any]:
        """A column that this row lacks is the parameter's default, or else empty."""
        given = {name: value for name, value in values.items() if self.takes(name)}
        return {name: for_lacking(name) for name in self._required} | given


class EnvironmentCode:
    """The tools and the environment's class, and in a worker the live objects of its episodes, each under a key."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._name, self._make = config.fn, load_environment(config)
        self.tools, self.methods = load_tools(config), tool_methods(config)
        self._signatures = [_Signature(self._make, f"the environment {config.fn}")] if self._make else []
        if inspect.isclass(self._make) and hasattr(self._make, "reset"):
            self._signatures.append(_Signature(self._make.reset, f"the reset of {config.fn}", skipped=1))
        self._live: dict[int, Any] = {}

    @property
    def may_observe(self) -> bool:
        """Whether an episode may begin with an observation. What a function makes cannot be known beforehand."""
        return bool(self._make) and (not inspect.isclass(self._make) or hasattr(self._make, "reset"))

    @property
    def is_async(self) -> bool:
        """Whether episodes can share a process, as none of the methods that may take long blocks it."""
        own = [getattr(self._make, name) for name in ("reset", "step", "get_reward") if hasattr(self._make, name)]
        return inspect.isclass(self._make) and all(map(is_async, (*own, *self.methods.values())))

    def awaits(self, tool: str) -> bool:
        return is_async(self.tools[tool])

    def takes(self, column: str) -> bool:
        return any(signature.takes(column) for signature in self._signatures)

    def check(self, columns: Collection[str], has_target: bool = True) -> None:
        """Refuse an environment that data with these columns cannot make."""
        if inspect.isclass(self._make) and not hasattr(self._make, "step") and not self.methods:
            raise InputError(f"the environment {self._name} has no method step, and no public method to be a tool")
        for signature in self._signatures:
            signature.check({"prompt", *["target"] * has_target, *columns})

    async def call_tool(self, call: ToolCall, key: int = 0) -> Step | Failure:
        """`key` is for a method. Only that may return a `Step`; any other result is what the model reads."""
        try:
            tool = getattr(self._live[key], call.name) if key else self.tools[call.name]
            result = await result_of(tool(**call.arguments))
            if key and isinstance(result, Step):
                return Step(None if result.say is None else _text(result.say), _finite(result.reward, call.name))
            return Step(_text(result))
        except Exception as error:
            show_exception()
            return Failure(f"{type(error).__name__}: {error}")

    async def open(self, key: int, values: Values) -> Step | Failure:
        try:
            assert self._make
            self._live[key] = await result_of(self._make(**self._signatures[0].arguments(values)))
            return Step()
        except Exception:
            return Failure.here()

    async def reset(self, key: int, values: Values) -> Step | Failure:
        try:
            if not (reset := getattr(self._live[key], "reset", None)):
                return Step()
            first = await result_of(reset(**_Signature(reset, "reset").arguments(values)))
            return _checked(first if isinstance(first, Step) else Step(first or None), "reset")
        except Exception:
            return Failure.here()

    async def step(self, key: int, reply: Reply) -> Step | Failure:
        try:
            if self.methods and not hasattr(self._live[key], "step"):
                return Step()
            named = list(inspect.signature(step := self._live[key].step).parameters)[1:]
            parts = {"reasoning_text": reply.reasoning, "response": reply.text}
            asked = {name: part for name, part in parts.items() if name in named}
            return _checked(await result_of(step(reply.answer, **asked)), "step")
        except Exception:
            return Failure.here()

    async def get_reward(self, key: int) -> Step | Failure:
        try:
            last = getattr(self._live[key], "get_reward", float)
            return Step(reward=_finite(await result_of(last()), "get_reward"))
        except Exception:
            return Failure.here()

    async def close(self, key: int) -> Step | Failure:
        try:
            if close := getattr(self._live.pop(key, None), "close", None):
                await result_of(close())
            return Step()
        except Exception:
            return Failure.here()


class AgentCode:
    def __init__(self, config: Config) -> None:
        self._name, self._has_system_prompt = config.agent, any(one.system_prompt for one in config.data_sources())
        self._solve = load_callable(str(config.agent), "the agent")
        self._signature = _Signature(self._solve, f"the agent {config.agent}")
        self.takes = self._signature.takes

    def awaits(self) -> bool:
        return is_async(self._solve)

    def check(self, columns: Collection[str], has_target: bool = True) -> None:
        """Refuse an agent that could not reach the policy, or that data with these columns cannot call."""
        if not all(map(self.takes, _CONNECTION)):
            raise InputError(f"the agent {self._name} must take base_url and api_key, and hand them to its client")
        if self._has_system_prompt and not self.takes("messages"):
            raise InputError(
                f"dataset.system_prompt would not reach the model, as the agent {self._name} does not take messages"
            )
        for column, *ways in (("system", "messages"), ("system_instruction", "messages"), ("tools",), ("functions",)):
            if column in columns and not any(map(self.takes, (column, *ways))):
                notice(f"the data's column {column} does not reach the model, as the agent does not take it")
        self._signature.check({*_CONNECTION, "model", "prompt", "messages", "target", *columns})

    async def solve(self, values: Values) -> float | Failure | None:
        try:
            reward = await result_of(self._solve(**self._signature.arguments(values)))
            return None if reward is None else _finite(reward, "the agent")
        except Exception:
            return Failure.here()

    async def close_all(self) -> None:
        """Let the tasks that the agent has left running clean up, as `asyncio.run` does."""
        await asyncio.sleep(0)  # Into the event loop.
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _text(result: Any) -> str | list[dict[str, Any]]:
    """A tool's result as text, or as the parts of a message if it is an image or a list with some."""
    items = result if isinstance(result, list | tuple) else [result]
    if any(images := [*map(contents_of, items)]):
        return [
            {"type": "image", "image": data_url(image)} if image else {"type": "text", "text": _text(item)}
            for item, image in zip(items, images, strict=True)
        ]
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _finite(reward: Any, giver: str) -> float:
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise ValueError(f"{giver} returned the reward {reward!r:.200}, which is not a finite number")
    return float(reward)


def _as_url(value: Any) -> str:
    if not (image := contents_of(value)):
        raise TypeError(f"a message cannot hold a value of the type {type(value).__name__}")
    return data_url(image)


def _checked(step: Any, method: str) -> Step:
    """The step, with what it says as messages, in plain JSON's types."""
    if not isinstance(step, Step):
        raise TypeError(f"{method} returned {step!r:.200}, and must return a forge.environments.Step")
    say = [{"role": "user", "content": step.say}] if isinstance(step.say, str) else step.say or []
    if not all(isinstance(one, dict) and "role" in one and isinstance(one.get("content"), str | list) for one in say):
        raise TypeError(
            f"{method} says {step.say!r:.200}, which must be text, or a list of messages with a role and content"
        )
    return Step(json.loads(json.dumps(say, default=_as_url)) or None, _finite(step.reward, method))
