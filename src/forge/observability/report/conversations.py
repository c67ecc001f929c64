"""Turns a prompt or an episode's messages into turns for the page, within a limit of characters."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from forge.observability.report.sampling import MAX_CHARACTERS, clipped
from forge.observability.run_files import Row

MAX_TURNS = 60
MAX_CALLS = 16
MAX_CONVERSATION_CHARACTERS = 16_000
_MAX_LABEL = 200


class Turn(NamedTuple):
    role: str
    """Plain text has none."""
    name: str
    """The tool whose result this is."""
    parts: list[tuple[str, str]]
    """Each is a kind and its text. The kinds are `text`, `reasoning`, `call`, and `gap` for what is left out."""


def read_turns(content: Any) -> list[Turn]:
    if not isinstance(content, list) or not all(isinstance(message, dict) for message in content):
        return [Turn("", "", [("text", clipped(content))])]
    turns = list(_turns(content))
    if (extra := len(turns) - MAX_TURNS) > 0:
        turns[MAX_TURNS // 2 : -MAX_TURNS // 2] = [Turn("", "", [("gap", f"{extra:,} messages left out")])]
    limit = _even_limit([len(text) for turn in turns for _, text in turn.parts])
    return [turn._replace(parts=[(kind, clipped(text, limit)) for kind, text in turn.parts]) for turn in turns]


def size(turns: list[Turn]) -> int:
    return sum(len(turn.role) + len(turn.name) + sum(len(text) for _, text in turn.parts) for turn in turns)


def _even_limit(lengths: list[int]) -> int:
    """The length to which the longest texts are clipped, so that all fit and the short ones stay whole."""
    room = MAX_CONVERSATION_CHARACTERS
    for index, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - index)):
            return min(share, MAX_CHARACTERS)
        room -= length
    return MAX_CHARACTERS


def _turns(messages: list[Row]) -> Iterator[Turn]:
    tools: dict[str, Any] = {}
    for message in messages:
        text, reasoning = _text(message.get("content")), _text(message.get("reasoning_content"))
        if reasoning and reasoning in text:  # An environment's turns have the whole text as their content.
            before, _, text = text.partition(reasoning)
            reasoning = before + reasoning
        parts = [part for part in [("reasoning", reasoning), ("text", text)] if part[1]]
        calls = message.get("tool_calls") or []
        calls = calls if isinstance(calls, list) else [calls]
        for call in calls[:MAX_CALLS]:
            try:
                function = call.get("function", call)
                tools[str(call.get("id"))] = function["name"]
                parts.append(("call", f"{function['name']}({_arguments(function.get('arguments'))})"))
            except (AttributeError, KeyError):  # A user's rollout may give its messages any form.
                parts.append(("call", _text(call)))
        if len(calls) > MAX_CALLS:
            parts.append(("gap", f"{len(calls) - MAX_CALLS:,} calls left out"))
        name = message.get("name") or (message.get("tool_call_id") and tools.get(str(message["tool_call_id"])))
        yield Turn(clipped(message.get("role", ""), _MAX_LABEL), clipped(name or "", _MAX_LABEL), parts)


def _arguments(arguments: Any) -> str:
    """JSON text is written again, so that escaped letters can be read."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.dumps(json.loads(arguments), ensure_ascii=False)
    return _text(arguments)


def _text(content: Any) -> str:
    """A message's content as text. A part that is no text, such as an image, is only named."""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "\n".join(_text(part.get("text", f"[{part['type']}]")) for part in content)
    return "" if content is None else content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
