"""An episode's calls of the model: the ids of each prompt, and what each sampled turn says.

A prompt is always rendered by the chat template, as a server would. Where that text is an earlier prompt, then the turn
that was sampled for it, then more, its ids are that call's ids and the rest. Otherwise the text is encoded afresh.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from forge.data.call_syntax import Piece, Schemas
from forge.data.chat_format import ChatFormat, Delimiters, Parts
from forge.data.image_cells import require_no_placeholder, with_files_read
from forge.data.messages import Message, Messages, is_unfinished, squeezed, text_or_messages
from forge.data.processor import Expansion
from forge.data.rows import Row
from forge.data.templating import Chat, template_of, tool_name
from forge.data.tokenizer import Tools, encode_text, prompt_text, row_chat
from forge.data.tool_format import as_stored, tool_format_of
from forge.environments import Reply, ToolCall
from forge.errors import InputError

_REQUEST = "the request"
_STAND_IN = {"role": "user", "content": "FORGE7PROMPT"}


@dataclass(frozen=True)
class Context:
    """What the model is given in one call."""

    ids: tuple[int, ...]
    text: str
    """The prompt as the template writes it."""
    chat: Chat
    tools: Schemas
    """The tools whose calls are read."""
    opened: Delimiters | None
    """The delimiters of the reasoning that the prompt leaves open."""
    is_started: bool = False
    """Whether the model goes on with the last message."""


@dataclass(frozen=True)
class Turn:
    """What the model said in one call."""

    reply: Reply
    message: Message
    """The assistant's message in OpenAI's form."""
    context: Context
    ids: tuple[int, ...]
    parts: Parts
    pieces: list[Piece]


class Transcript:
    def __init__(self, chat: ChatFormat) -> None:
        self._format, self._tokenizer = chat, chat.tokenizer
        self._template, self._tools = template_of(chat.tokenizer), tool_format_of(chat)
        self._turns: list[Turn] = []
        self._by_call_id: dict[str, Turn] = {}

    def of_row(self, row: Row, system_prompt: str | None, tools: Tools | None) -> Context:
        """The first prompt of a row. A run with no tools leaves the calls of a row's own to its environment."""
        chat = row_chat(row, system_prompt, tools, self._format.variables)
        text = prompt_text(self._tokenizer, tools.format.fitted(chat) if tools else chat)
        context = self._context(text, chat, (row.tools or tools.schemas) if tools else [])
        return replace(context, is_started=chat.messages[-1]["role"] == "assistant")

    def prompt(self, messages: Messages, tools: Schemas | None, variables: Mapping[str, Any] | None = None) -> Context:
        """The prompt of an agent's request, which is in OpenAI's form."""
        chat = Chat(self._received(messages), _REQUEST, tools or None, {**self._format.variables, **(variables or {})})
        if tools:
            if not all(isinstance(tool, dict) and tool_name(tool) for tool in tools):
                raise InputError(f"{_REQUEST}: each of the tools must be an object with a function that has a name")
            self._tools.require_readable()
        is_started = chat.messages[-1]["role"] == "assistant" and is_unfinished(chat.messages[-1])
        text = prompt_text(
            self._tokenizer, self._tools.fitted(chat) if self._tokenizer.chat_template else chat, is_started
        )
        # Of the turns that were sampled for one prompt, several may say the same in other tokens.
        earlier = [turn for turn in self._turns if text.startswith(turn.context.text)]
        said = {message["content"] for message in chat.messages} | _call_ids(chat.messages)
        earlier.sort(
            key=lambda turn: (len(turn.context.text), (_call_ids([turn.message]) or {turn.message["content"]}) <= said)
        )
        return replace(self._context(text, chat, tools or [], earlier[::-1]), is_started=is_started)

    def read(self, context: Context, sampled_ids: Sequence[int], stop: Sequence[str] = ()) -> Turn:
        """Parse a sampled turn, and remember it. Its message's content ends before the first of the `stop` strings."""
        reply = self._format.read(sampled_ids, context.opened)
        parts, pieces = self._parsed(self._format.decode(sampled_ids, self._tools.tokens), context)
        calls = self._with_ids([call for piece in pieces for call in piece.calls], context)
        wire = [
            replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False)) for call in calls if not call.error
        ]
        content = reply.answer
        if calls:
            left = (piece.text for piece in pieces if all(call.error for call in piece.calls))
            content = ("".join(left) if wire else parts.spoken).strip()
        content = content[: min((content.index(one) for one in stop if one and one in content), default=None)]
        message: Message = {"role": "assistant", "content": content or (None if wire else "")}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        message |= {"tool_calls": [*map(as_stored, wire)]} if wire else {}
        turn = Turn(replace(reply, calls=calls), message, context, tuple(sampled_ids), parts, pieces)
        self._turns.append(turn)
        self._by_call_id |= dict.fromkeys((call.id for call in calls), turn)
        return turn

    def follow(self, turn: Turn, messages: Messages) -> Context:
        """The prompt after a turn, with its reasoning and all its calls, and then `messages`."""
        context = turn.context
        earlier = context.chat.messages[: -1 if context.is_started else None]
        chat = replace(context.chat, messages=[*earlier, self._as_history(turn), *messages])
        try:
            return self._context(self._continued_text(chat), chat, context.tools, [turn])
        except InputError:  # A template may fail on what a model sampled, as Mistral's does on an empty turn.
            fitted = self._tools.fitted(
                replace(chat, messages=[_STAND_IN, {"role": "assistant", "content": ""}, *messages])
            )
            after = fitted.messages[[one["role"] for one in fitted.messages].index("assistant") + 1 :]
            between = self._format.between_turns(turn.ids, after, **{**chat.variables, "tools": fitted.tools})
            text = context.text + self._tokenizer.decode([*turn.ids, *between])
            return Context(context.ids + turn.ids + between, text, chat, context.tools, self._format.opened_by(text))

    def _context(self, text: str, chat: Chat, tools: Schemas, earlier: Sequence[Turn] = ()) -> Context:
        ids = next(filter(None, (self._extended(turn, text, chat) for turn in earlier)), None)
        return Context(ids or encode_text(self._tokenizer, text, chat), text, chat, tools, self._format.opened_by(text))

    def _extended(self, turn: Turn, text: str, chat: Chat) -> tuple[int, ...] | None:
        """The ids of `text`, if it is the turn's prompt, then what the turn says, then more."""
        if not text.startswith(turn.context.text):
            return None

        def says_the_same(written: str) -> bool:
            return _meaning(*self._parsed(written, turn.context)) == _meaning(turn.parts, turn.pieces)

        after = Expansion.of(self._tokenizer, text[len(turn.context.text) :], chat.messages, chat.source)
        rest = self._format.after_turn(turn.ids, after.text, says_the_same)
        return None if rest is None else turn.context.ids + turn.ids + after.with_images(rest)

    def _parsed(self, text: str, context: Context) -> tuple[Parts, list[Piece]]:
        parts = self._format.parts(text, context.opened)
        pieces = self._tools.read(parts.spoken, context.tools) if context.tools else [Piece(parts.spoken)]
        return parts, [
            one if one.calls else Piece(self._format.cleaned(one.text, self._tools.tokens)) for one in pieces
        ]

    def _with_ids(self, calls: list[ToolCall], context: Context) -> tuple[ToolCall, ...]:
        """A call keeps the id that it was sampled with, if that is new and of the form that templates ask for."""
        taken, named = {*self._by_call_id, *_call_ids(context.chat.messages)}, []
        for call in calls:
            numbers = count(len(taken))
            if self._tools.ids_hold_names:
                ids = (f"functions.{call.name}:{number}" for number in numbers)
            else:
                ids = (f"call{number:05}" for number in numbers)
            if call.id in taken or not re.fullmatch(r"[A-Za-z0-9]{9}|functions\.[\w.-]+:\d+", call.id):
                call = replace(call, id=next(one for one in ids if one not in taken))
            taken.add(call.id)
            named.append(call)
        return tuple(named)

    def _as_history(self, turn: Turn) -> Message:
        """The turn as the template is given it in Forge's own loop."""
        context, calls = turn.context, turn.reply.calls
        started = context.chat.messages[-1] if context.is_started else {"content": ""}
        message: Message = {"role": "assistant", "content": turn.parts.spoken if calls else turn.reply.answer}
        has_errors = any(call.error for call in calls)
        if calls and self._tools.writes_calls and not (has_errors and self._tools.takes_calls_as_text):
            text = "".join(piece.text for piece in turn.pieces if not piece.calls)
            message |= {"content": text.rstrip() if context.is_started else text.strip()}
            message |= {"tool_calls": [*map(as_stored, calls)]}
        # Reasoning that began in the content stays there, unless the template has a field for it.
        is_inline = (
            context.opened.opening in started["content"] if context.opened else not self._template.takes_reasoning
        )
        message["content"] = started["content"] + turn.parts.unspoken * is_inline + message["content"]
        if reasoning := started.get("reasoning_content", "") + turn.reply.reasoning * (not is_inline):
            message["reasoning_content"] = reasoning
        return self._tools.without_unwritten_text(message)

    def _continued_text(self, chat: Chat) -> str:
        """A row's prompt may have been through the template already. Only what follows it is rendered then."""
        asked = 1 + (chat.messages[0]["role"] == "system")
        if (applied := self._template.already_applied(replace(chat.up_to(asked), tools=None))) is None:
            return self._template.prompt(self._tools.fitted(chat), continues=False)
        chat = replace(chat, messages=[_STAND_IN, *chat.messages[asked:]])
        handover, rest = (
            self._template.prompt(self._tools.fitted(one), continues=False).partition(_STAND_IN["content"])[2]
            for one in (chat.up_to(1), chat)
        )
        if not applied.endswith(handover):
            raise InputError(f"{chat.source}: the prompt does not end as the chat template's do")
        return applied.removesuffix(handover) + rest

    def _received(self, messages: Messages) -> Messages:
        """An agent's messages, as templates take them."""
        try:
            if not (isinstance(messages, list) and messages):
                raise InputError("must have a list of one or more messages")
            require_no_placeholder(read := text_or_messages(messages))
            assert isinstance(read, list)
            read = with_files_read(read, None)
        except InputError as error:
            raise InputError(f"{_REQUEST} {error}") from None
        names: dict[str, str] = {}
        for index, message in enumerate(read):
            names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
            if message["role"] == "developer" and not self._template.names("developer"):
                read[index] = message | {"role": "system"}
            elif message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
                read[index] = {"name": name} | message
            elif "tool_calls" in message:
                read[index] = self._own(message)
        return read

    def _own(self, message: Message) -> Message:
        """A turn with calls that comes back unchanged is the model's, so it is never refused."""
        turn = self._by_call_id.get(str(message["tool_calls"][0].get("id")))
        if not turn or squeezed(message["content"]) != squeezed(turn.message["content"] or ""):
            return message
        sent = [as_stored(call)["function"] for call in turn.reply.calls if not call.error]
        if self._tools.writes_calls or sent != [call["function"] for call in message["tool_calls"]]:
            return self._tools.without_unwritten_text(message)
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": turn.parts.spoken}


def _call_ids(messages: Messages) -> set[str]:
    return {str(call.get("id")) for message in messages for call in message.get("tool_calls", ())}


def _meaning(parts: Parts, pieces: list[Piece]) -> list[Any]:
    """What a turn says, in order, apart from how it spaces its parts and spells its calls."""
    meaning: list[Any] = [squeezed(parts.unspoken)]
    for piece in pieces:
        meaning += [(call.name, json.dumps(call.arguments, sort_keys=True), call.id) for call in piece.calls]
        meaning += [piece.text.strip()] * bool(piece.text.strip() and not piece.calls)
    return meaning
