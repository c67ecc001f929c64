"""Answers the model's turns, by running its tool calls or else stepping the episode's environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from forge.config.schema import EnvironmentConfig
from forge.environments import Failure, Reply, ToolCall, UserCode
from forge.errors import RunError
from forge.observability import Reduce, notice, record_metric
from forge.workers import WorkerLost, WorkerPool

MAX_CALLS_A_TURN = 16
# An environment that fails in this many turns in a row stops the run.
FAILURES_AT_START, FAILURES_LATER = 8, 128


@dataclass
class Dialogue:
    """One episode, as the environment's side knows it."""

    state: bytes | Mapping[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)
    reward: float = 0.0
    failed: bool = False
    tools: tuple[str, ...] = ()
    """The names of those that its prompt offers, and that Forge runs."""


class Responder:
    def __init__(self, config: EnvironmentConfig) -> None:
        self._config = config
        self.pool = WorkerPool(partial(UserCode, config), config.workers, config.timeout_s, "environment.timeout_s")
        self._failures, self._has_worked = 0, False
        self._told: set[str] = set()

    async def answer(self, dialogue: Dialogue, reply: Reply, last: bool) -> list[dict[str, Any]] | None:
        """The messages that follow `reply`, or None if the episode is over. In the `last` turn no tool is run."""
        if reply.calls:
            calls = reply.calls[: MAX_CALLS_A_TURN + 1]
            return [] if last else [await self._run_tool(dialogue, index, call) for index, call in enumerate(calls)]
        if not self._config.fn:
            return None
        result = await self._call("step", dialogue.state, reply)
        record_metric("environment/count_errors", isinstance(result, Failure), Reduce.SUM)
        if isinstance(result, Failure):
            dialogue.failed = True
            self._note_failure(result)
            return None
        step, dialogue.state = result
        dialogue.reward += step.reward
        self._failures, self._has_worked = 0, True
        return step.say

    async def _run_tool(self, dialogue: Dialogue, index: int, call: ToolCall) -> dict[str, Any]:
        """A tool's error is the model's to read: it is usually the model's mistake."""
        if index < MAX_CALLS_A_TURN:
            result = await self._call("call_tool", call, dialogue.tools)
        else:
            result = Failure(f"a turn may have {MAX_CALLS_A_TURN} calls, so this one and any later were not run")
        record_metric("environment/count_tool_calls", 1, Reduce.SUM)
        record_metric("environment/count_tool_errors", isinstance(result, Failure), Reduce.SUM)
        if isinstance(result, Failure):
            self._tell_once(
                "tool", f"a tool call failed ({result.text[:200]}); the model reads such errors, and goes on"
            )
            result = f"Error: {result.text}"
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return {"role": "tool", "name": _encodable(call.name), "content": _encodable(result)}

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return await self.pool.call(method, *arguments)
        except WorkerLost as loss:
            return Failure(str(loss))

    def _note_failure(self, failure: Failure) -> None:
        self._failures += 1
        if self._failures >= (FAILURES_LATER if self._has_worked else FAILURES_AT_START):
            raise RunError(f"the environment {self._config.fn} fails in every turn:\n{failure.text}")
        cause = failure.text.splitlines()[-1]
        self._tell_once("step", f"the environment failed ({cause}); such episodes are scored as when a reward fails")

    def _tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            notice(text)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
