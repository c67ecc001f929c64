"""An episode's calls of the model: the ids of each prompt, and what each sampled turn says."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forge.data.chat_format import ChatFormat
from forge.data.messages import Message, Messages, text_or_messages
from forge.data.rows import Row
from forge.data.templating import Chat, template_of, tool_name
from forge.data.tokenizer import Tools, encode_prompt, row_chat
from forge.environments import Reply


@dataclass(frozen=True)
class Context:
    """What the model is given in one call."""

    ids: tuple[int, ...]
    chat: Chat
    offered: tuple[str, ...] = ()


@dataclass(frozen=True)
class Turn:
    """What the model said in one call."""

    reply: Reply
    message: Message
    """The assistant's message in OpenAI's form."""
    context: Context
    ids: tuple[int, ...]


class Transcript:
    def __init__(self, chat: ChatFormat) -> None:
        self._format, self._tokenizer = chat, chat.tokenizer
        self._turns: list[Turn] = []
        self._calls = 0

    def of_row(self, row: Row, system_prompt: str | None, tools: Tools | None) -> Context:
        settings = (system_prompt, tools, self._format.variables)
        offered = tuple(map(tool_name, row.tools or tools.schemas)) if tools else ()
        return Context(encode_prompt(self._tokenizer, row, *settings), row_chat(row, *settings), offered)

    def prompt(
        self, messages: Messages, tools: list[dict[str, Any]] | None, variables: Mapping[str, Any] | None = None
    ) -> Context:
        chat = Chat(_read(messages), "the request", tools or None, {**self._format.variables, **(variables or {})})
        for turn in reversed(self._turns):
            earlier = [*turn.context.chat.messages, *_read([turn.message])]
            if len(earlier) < len(chat.messages) and chat.up_to(len(earlier)) == replace(
                turn.context.chat, messages=earlier
            ):
                return self.follow(turn, chat.messages[len(earlier) :])
        ids = self._tokenizer.encode(template_of(self._tokenizer).prompt(chat), add_special_tokens=False)
        return Context(tuple(ids), chat, tuple(map(tool_name, tools or ())))

    def read(self, context: Context, sampled_ids: Sequence[int], stop: Sequence[str] = ()) -> Turn:
        reply = self._format.read(sampled_ids, self._format.open_reasoning(context.ids), context.offered)
        calls = []
        for call in reply.calls:
            self._calls += 1
            good = call.name in context.offered and isinstance(call.arguments, dict)
            calls.append(replace(call, id=f"call{self._calls:05}", error="" if good else "that is no call of a tool"))
        wire = [
            {"id": one.id, "type": "function", "function": {"name": one.name, "arguments": json.dumps(one.arguments)}}
            for one in calls
            if not one.error
        ]
        content = reply.answer
        for text in stop:
            content = content.partition(text)[0]
        message = {"role": "assistant", "content": None if wire else content} | ({"tool_calls": wire} if wire else {})
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        self._turns.append(turn := Turn(replace(reply, calls=tuple(calls)), message, context, tuple(sampled_ids)))
        return turn

    def follow(self, turn: Turn, messages: Messages) -> Context:
        chat = turn.context.chat
        between = self._format.between_turns(turn.ids, messages, **{**chat.variables, "tools": chat.tools})
        chat = replace(chat, messages=[*chat.messages, *_read([turn.message]), *messages])
        return Context(turn.context.ids + turn.ids + between, chat, turn.context.offered)


def _read(messages: Messages) -> Messages:
    assert not isinstance(read := text_or_messages(messages), str)
    return read
