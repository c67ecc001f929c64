"""How a model is told of tools, how it calls them, and how it reads their results.

Trial conversations show what its chat template does. What the template has no place for is written as text.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any

from forge.config.user_code import load_callable
from forge.data.call_syntax import (
    PYTHON_LIST,
    SYNTAXES,
    CallReader,
    JsonCalls,
    Piece,
    Schemas,
    parser_reader,
    response_template_reader,
)
from forge.data.chat_format import ChatFormat
from forge.data.image_cells import joined
from forge.data.messages import Message, Messages, squeezed
from forge.data.templating import Chat, template_of, tool_name
from forge.environments import ToolCall
from forge.errors import InputError

_JSON_EXAMPLE = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'
_PYTHON_EXAMPLE = '<|tool_call_start|>[tool_name(parameter="value")]<|tool_call_end|>'
_MAX_NESTING = 32  # Templates write arguments by recursion.

_NAME, _VALUE = "FORGE7TOOL", "FORGE7VALUE"
_PARAMETERS = {"type": "object", "properties": {"parameter": {"type": "string", "description": "."}}, "required": []}
_TOOLS: Schemas = [{"type": "function", "function": {"name": _NAME, "description": ".", "parameters": _PARAMETERS}}]


def _said(role: str, number: int = 1) -> Message:
    return {"role": role, "content": f"FORGE7{role.upper()}{number}"}


_ASKED = _said("user")


def as_stored(call: ToolCall) -> dict[str, Any]:
    """A call as a message holds it."""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


@lru_cache(4)
def tool_format_of(chat: ChatFormat) -> "ToolFormat":
    return ToolFormat(chat)


class ToolFormat:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._template = chat, template_of(chat.tokenizer)
        self._parser = parser_reader(load_callable(chat.parser, "tool_parser")) if chat.parser else None
        self.lists_tools = _NAME in self._render([_ASKED], _TOOLS, add_generation_prompt=True)
        # Kimi's template writes only a call's id, which holds the name.
        self.ids_hold_names = False
        if _VALUE in (written := self._written_call()) and _NAME not in written:
            self.ids_hold_names = True
            written = self._written_call()
        self._written = written if _VALUE in written else ""
        self._reader = next(filter(self._reads_trial, self._candidates()), None) if self._written else None
        self.writes_calls = self._reader is not None
        """Whether calls go into `tool_calls`. Otherwise they stay in the content, as they were sampled."""
        self._example = self._written.replace(_NAME, "tool_name").replace(_VALUE, "value") or _JSON_EXAMPLE
        # LFM2's template lists tools and writes no calls, though its vocabulary has their tags.
        if self.lists_tools and not self._written and chat.special_in(_PYTHON_EXAMPLE):
            self._reader, self._example = PYTHON_LIST, _PYTHON_EXAMPLE
        self.tokens = chat.special if chat.parser else chat.special_in(self._example + _JSON_EXAMPLE)
        """The special tokens without which calls could not be read."""

    def require_readable(self) -> None:
        """Refuse a model whose calls would never be seen."""
        if self._parser:
            if errors := [call.error for piece in self._parser("Hello.", _TOOLS) for call in piece.calls if call.error]:
                raise InputError(
                    f"tool_parser={self._chat.parser} fails on the text 'Hello.' ({errors[0]}); it must take the text "
                    "and the tools, and return the text without its calls, and a list of {name, arguments}"
                )
        elif self._written and not self.writes_calls:
            raise InputError(
                f"this chat template writes tool calls in another form than those that Forge reads, {self._example!r}; "
                "set tool_parser to a function that reads it, or set chat_template"
            )

    def require_turns(self, tools: Schemas) -> None:
        """Refuse a template that fails on these tools, or loses a part of a conversation with a call."""
        messages = [_ASKED, *self._round(1)]
        self._template.prompt(self.fitted(Chat(messages, "a trial call of a tool", tools, self._chat.variables)))

    def read(self, text: str, tools: Schemas) -> list[Piece]:
        """An answer's text and calls, in order. A call that cannot be run has an error."""
        reader = self._parser or self._reader
        pieces = reader(text, tools) if reader else []
        if not (self._parser or any(piece.calls for piece in pieces)):
            pieces = JsonCalls()(text, tools)
        names = [*map(tool_name, tools)]
        return [Piece(one.text, tuple(self._checked(call, one.text, names) for call in one.calls)) for one in pieces]

    def _checked(self, call: ToolCall, text: str, names: list[str]) -> ToolCall:
        name = call.name.encode(errors="replace").decode()
        if _is_json_object(call.arguments):
            error = "" if name in names else f"there is no tool {name}; there is {', '.join(names)}"
            return replace(call, name=name, error=error)
        error = "the tool call is malformed" + ("" if self._parser else f"; write it as {self._example}")
        # Where a template needs a call for each result, this stands for what was sampled.
        arguments = {"malformed": re.sub(r"<[^<>]*>|\[/?[A-Z_]+\]", "", text).strip()}
        return ToolCall(name or "unknown", arguments, error=call.error or error)

    def fitted(self, chat: Chat) -> Chat:
        """The conversation, with all that the template has no place for as text, in messages that it takes."""
        messages = [*self._one_by_one(chat.messages)] if self._takes_one_call else chat.messages
        messages = [*self._as_text(messages)]
        if chat.tools and not self.lists_tools:
            listing = "\n".join(json.dumps(tool.get("function", tool)) for tool in chat.tools)
            how = "" if self._parser else f"\nTo call one, write {self._example} and end your turn."
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            messages.insert(0, joined([system, {"content": f"You can call these tools:\n{listing}{how}"}]))
        merged: Messages = []
        for message in messages:
            if message["role"] == "system" and not self._takes_system:
                message = message | {"role": "user"}
            if merged and merged[-1]["role"] == message["role"] and message["role"] in self._never_twice:
                message = joined([merged.pop(), message])
            merged.append(message)
        return replace(chat, messages=merged, tools=chat.tools if self.lists_tools else None)

    def without_unwritten_text(self, message: Message) -> Message:
        """The model's own turn, less its text beside calls where the template has no place for that, as Llama's."""
        if "tool_calls" in message and self.writes_calls and not self._writes_text["reasoning_content" in message]:
            return message | {"content": ""}
        return message

    def _as_text(self, messages: Messages) -> Iterator[Message]:
        for role, group in groupby(messages, itemgetter("role")):
            if role == "tool" and not self._takes_results:
                results = [one | {"content": f"<tool_response>\n{one['content']}\n</tool_response>"} for one in group]
                yield joined([{"role": "user", "content": ""}, *results])
            else:
                yield from (
                    one if "tool_calls" not in one or self.writes_calls else _calls_as_text(one) for one in group
                )

    def _one_by_one(self, messages: Messages) -> Iterator[Message]:
        """Parallel calls as a turn each, followed by its result."""
        done = 0
        for index, message in enumerate(messages):
            calls = message.get("tool_calls", ())
            results = [*takewhile(lambda one: one["role"] == "tool", messages[index + 1 :])] if calls else []
            if len(calls) == len(results) > 1:
                by_id = {one.get("tool_call_id"): one for one in results}
                if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
                    results = [by_id[call.get("id")] for call in calls]
                for call, result in zip(calls, results, strict=True):
                    yield from (message | {"tool_calls": [call]}, result)
                    message = {"role": "assistant", "content": ""}
                done = index + 1 + len(results)
            elif index >= done:
                yield message

    @cached_property
    def takes_calls_as_text(self) -> bool:
        """Whether a turn may hold its calls in the content, and the template then writes the same."""
        if not self.writes_calls:
            return True
        called, result = self._round(1)
        texts = (
            self._render([_ASKED, one, result]) for one in (called, _said("assistant") | {"content": self._written})
        )
        return len({*map(squeezed, texts)}) == 1

    @cached_property
    def _takes_one_call(self) -> bool:
        return self.writes_calls and self._render([_ASKED, self._round(2)[0]]).count(_VALUE) < 2

    @cached_property
    def _takes_results(self) -> bool:
        called, *results = self._round(1 if self._takes_one_call else 2)
        return self._writes(_ASKED, called if self.writes_calls else _said("assistant"), *results)

    @cached_property
    def _takes_system(self) -> bool:
        return self._writes(_said("system"), _ASKED)

    @cached_property
    def _never_twice(self) -> set[str]:
        """The roles whose messages are joined where one follows another."""
        trials = {"system": [_said("system"), _said("system", 2), _ASKED], "user": [_ASKED, _said("user", 2)]}
        return {role for role, messages in trials.items() if not self._writes(*messages)}

    @cached_property
    def _writes_text(self) -> list[bool]:
        """Whether the template writes the text beside a call, without reasoning and with it."""
        called = self._round(1)[0] | _said("assistant")
        return [called["content"] in self._render([_ASKED, called | more]) for more in ({}, {"reasoning_content": "."})]

    def _candidates(self) -> list[CallReader]:
        if self._parser:
            return [self._parser]
        before, _, after = self._written.partition(_VALUE)
        openings, closings = self._chat.markers(before.partition(_NAME)[0])[:1], self._chat.markers(after)[-1:]
        tagged = JsonCalls((*JsonCalls.openings, *openings), (*JsonCalls.closings, *closings))
        own = getattr(self._chat.tokenizer, "response_template", None)
        return [*SYNTAXES, tagged, *([response_template_reader(self._chat.tokenizer)] if own else [])]

    def _reads_trial(self, reader: CallReader) -> bool:
        calls = [(call.name, call.arguments) for piece in reader(self._written, _TOOLS) for call in piece.calls]
        return calls == [(_NAME, {"parameter": _VALUE})]

    def _written_call(self) -> str:
        """What the model says, by its template, in a turn with one call."""
        prompt = self._render([_ASKED], add_generation_prompt=True).rpartition(_ASKED["content"])[2]
        whole = self._render([_ASKED, self._round(1)[0]]).rpartition(_ASKED["content"])[2]
        shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        return self._chat.parts(self._chat.first_turn(whole[len(shared) :])).spoken.strip()

    def _round(self, count: int) -> Messages:
        """A turn with `count` calls, and their results."""
        ids = [f"functions.{_NAME}:{n}" if self.ids_hold_names else f"call0000{n}" for n in range(count)]
        calls = [as_stored(ToolCall(_NAME, {"parameter": _VALUE}, one)) for one in ids]
        results = [_said("tool", n) | {"name": _NAME, "tool_call_id": one} for n, one in enumerate(ids)]
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    def _writes(self, *messages: Message) -> bool:
        text = self._render(list(messages), add_generation_prompt=True)
        return all(message["content"] in text for message in messages)

    def _render(self, messages: Messages, tools: Schemas | None = None, **options: Any) -> str:
        """Nothing, if the template fails on these messages."""
        with suppress(InputError):
            offered = tools or (_TOOLS if self.lists_tools else None)
            return self._template.render(Chat(messages, "", offered, self._chat.variables), **options)
        return ""


def _calls_as_text(message: Message) -> Message:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return joined([rest, {"content": "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)}])


def _is_json_object(value: Any) -> bool:
    """Whether arguments can be sent and tokenised: JSON can spell NaN and half of a surrogate pair, Python a set."""
    with suppress(ValueError, TypeError, RecursionError):
        json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True).encode()
        return isinstance(value, dict) and _nesting(value) <= _MAX_NESTING
    return False


def _nesting(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return 1 + max(map(_nesting, items), default=0)
