"""Applies a chat template so that all of a row reaches the model, once.

A template drops what it has no place for without a word. So each shape of conversation is rendered once with a mark
in place of every text, and a mark that does not come out is a refusal.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import jinja2

from forge.data.chat_format import find_turn_end
from forge.data.image_cells import MARK, images_in
from forge.data.messages import REASONING_FIELDS, ROLES, Message, Messages, squeezed
from forge.data.processor import apply_template
from forge.errors import InputError

_MARK = "FORGE7PART"
_OWN_ARGUMENTS = re.compile(
    r"messages|conversation|tools|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs"
    r"|padding|truncation|max_length|return_(tensors|dict|assistant_tokens_mask)"
)
# Any other field of a message is taken for a note about it, unless it holds a sentence.
_SAID = re.compile(
    r"refusal|thought|analysis|reasoning_details|tool_(plan|responses)|function_calls|functions|tools|audio|video"
)
# Capitalised words do not count, so that the name of a country is no sentence.
_WORD = re.compile(r"(?<!\S)[^\W\dA-Z]|[\u3040-\u9fff]{2}")
_CONTROL_TOKEN = re.compile(  # `<s>old</s>` is HTML.
    r"<[|｜][^<>\s]+>|〈\|\w+\|〉|<s>(?![^<\[\n:]*</s>)|<(?:bos|start_of_turn)>|\[(?:INST|gMASK|SYSTEM_PROMPT)\]"
)
_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_REASONING_FIELD = re.compile(rf"""(\w\.|\[['"]|get\(['"])({"|".join(REASONING_FIELDS)})\b""")
_SPEAKER = re.compile(r"user|assistant|\[INST\]", re.IGNORECASE)
_QUESTION: Message = {"role": "user", "content": f"{_MARK}Q"}
_ANSWER: Message = {"role": "assistant", "content": f"{_MARK}A"}
_TRIAL = "a trial conversation"
_WITHOUT_REASONING = f"put it in the content, or take out the field or column ({', '.join(REASONING_FIELDS)})"


@dataclass(frozen=True)
class Chat:
    """All that a template is given for one row."""

    messages: Messages
    source: str
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def up_to(self, count: int) -> "Chat":
        return replace(self, messages=self.messages[:count])


def template_of(tokenizer: Any) -> "Template":
    return _template(tokenizer, str(tokenizer.chat_template))


def unlisted(tools: list[dict[str, Any]] | None, messages: Messages) -> list[dict[str, Any]] | None:
    """The tools, unless the system prompt has their schemas already, as in Hermes's data."""
    if not (tools and messages and messages[0]["role"] == "system"):
        return tools
    system = squeezed(messages[0]["content"]).replace("'", '"')
    return None if '"parameters":' in system and all(f'"name":"{tool_name(one)}"' in system for one in tools) else tools


def check_plain(chat: Chat) -> None:
    """Refuse a prompt that a tokenizer with no template cannot take as it is."""
    if (
        [message["role"] for message in chat.messages] != ["user"]
        or chat.tools
        or chat.variables
        or images_in(chat.messages)
    ):
        raise InputError(
            f"{chat.source}: chat messages, system prompts, images, tools and chat_template_kwargs need a chat "
            "template, and the tokenizer has none; set chat_template to a Jinja file"
        )


class Template:
    def __init__(self, tokenizer: Any, text: str) -> None:
        self._tokenizer = tokenizer
        self._words = frozenset(re.findall(r"\w+", text))
        self._tags_results = "<tool_response>" in text
        self._checked: set[int] = set()
        self.turn_end = find_turn_end(tokenizer)
        ends = [self.turn_end.closing.strip(), *tokenizer.convert_ids_to_tokens(list(self.turn_end.token_ids))]
        self._ends = ends[:2]
        self._logged_ends = tuple(filter(None, (*ends, tokenizer.eos_token)))

    def names(self, word: str) -> bool:
        return word in self._words

    @cached_property
    def takes_reasoning(self) -> bool:
        """Whether the template reads reasoning from a field of a message."""
        return bool(_REASONING_FIELD.search(str(self._tokenizer.chat_template)))

    def without_ends(self, messages: Messages) -> Messages:
        """A new list, in which an answer that was logged with the end of its turn loses it, so that it ends once."""
        messages = list(messages)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                while (text := message["content"].rstrip()).endswith(self._logged_ends):
                    end = next(filter(text.endswith, self._logged_ends))
                    messages[index] = message = message | {"content": text.removesuffix(end)}
        return messages

    def prompt(self, chat: Chat, continues: bool = True) -> str:
        """The text after which the model speaks. If it `continues`, that is within a final turn of the assistant."""
        if (text := self.already_applied(chat)) is not None:
            return text
        continues &= (last := chat.messages[-1])["role"] == "assistant"
        self._check(chat, answered=continues)
        if not continues:
            return self.render(chat, add_generation_prompt=True)
        if not (started := last["content"].strip()):
            name = next((name for name in REASONING_FIELDS if name in self._words), REASONING_FIELDS[0])
            return self.render(chat, continue_final_message=name)
        text = self.render(chat, continue_final_message=True)
        if started.startswith("<think>") and "</think>" not in started:
            # Qwen3's and others take a turn with no </think> for one without reasoning, and put an empty block first.
            before, _, after = text.rpartition(started)
            return re.sub(r"(<think>\s*)?</think>\s*$", "", before) + started + after
        return text

    def answered(self, chat: Chat) -> str:
        """The text of a conversation that ends with an answer, all of which must be in it."""
        self._check(chat, answered=True)
        text, answer = self.render(chat), chat.messages[-1]
        for name in ("content", "reasoning_content"):  # DeepSeek-R1's cuts the reasoning out of the content.
            if (said := answer.get(name, "")) not in text and squeezed(said) not in squeezed(text):
                raise InputError(
                    f"{chat.source}: the chat template does not write all of message {len(chat.messages)}; "
                    "set chat_template to a Jinja file that does"
                )
        return text

    def check(self, chat: Chat) -> None:
        """Refuse a prompt of which a part would not reach the model. A shape that has passed is not rendered again."""
        if self.already_applied(chat) is None:
            self.check_role(chat, len(chat.messages) - 1)
            if chat.messages[-1]["role"] == "assistant":  # Whether a turn can be continued depends on its text.
                self.prompt(chat)
            else:
                self._check(chat, answered=False)

    def check_role(self, chat: Chat, index: int) -> None:
        """Refuse a message that could be the assistant's under another name."""
        if (role := chat.messages[index]["role"]) not in ROLES and role not in self._words:
            raise InputError(
                f"{chat.source}: message {index + 1} has the role {role!r:.80}, which is neither a usual one nor one "
                "that the chat template names, so it may be an answer; call it assistant or user"
            )

    def render(self, chat: Chat, **options: Any) -> str:
        calls = any("tool_calls" in message for message in chat.messages)
        return self._apply(chat, self._takes_parts, calls and self._takes_json_text, **options)

    def may_be_applied(self, text: str) -> bool:
        """A quick test, which ordinary text fails, for whether a user's text has been through a template."""
        if text.lstrip().startswith(self._starts):
            return True
        # Looking for a character is many times as fast as the pattern.
        return ("<" in text or "[" in text or "〈" in text) and bool(_CONTROL_TOKEN.search(text))

    def _starts_as_applied(self, text: str) -> bool:
        return bool(text.startswith(self._starts) or _CONTROL_TOKEN.match(text))

    def already_applied(self, chat: Chat) -> str | None:
        """The prompt's own text, if it has been through the template already. None for an ordinary prompt."""
        *system, last = chat.messages
        if last["role"] != "user" or [message["role"] for message in system] not in ([], ["system"]):
            return None
        bos, openings, handover = self._frame
        text = last["content"].lstrip()
        if not self._starts_as_applied(text):
            if not (_CONTROL_TOKEN.search(text) and handover and squeezed(text).endswith(handover)):
                return None
            problem = "only its end has been"
        elif not (handover and handover in squeezed(text)):
            if not (_CONTROL_TOKEN.match(text) and _SPEAKER.search(text)):
                return None
            problem = "it lacks this template's generation prompt"
        elif any(end and squeezed(end) in squeezed(text).rpartition(handover)[2] for end in (*self._ends, *openings)):
            problem = "its last turn is not an open one of the assistant"
        elif missing := next(self._not_in(text, chat), None):
            problem = f"it lacks {missing}, which can no longer be added"
        else:
            return text if text.startswith(bos) else bos + text
        raise InputError(
            f"{chat.source}: the prompt has been through a chat template already, but {problem}; store its messages"
        )

    def _not_in(self, text: str, chat: Chat) -> Iterator[str]:
        if len(chat.messages) > 1 and squeezed(chat.messages[0]["content"]) not in squeezed(text):
            yield "the system prompt"
        if images_in(chat.messages):
            yield "the images"
        if any(tool_name(tool) not in text for tool in chat.tools or ()):
            yield "the tools"
        if chat.variables:
            self._check_variables(chat)
            plain, wanted = (self._trial([_QUESTION], own, add_generation_prompt=True) for own in ({}, chat.variables))
            sides = zip(plain.split(_QUESTION["content"]), wanted.split(_QUESTION["content"]), strict=False)
            if any(old != new and squeezed(new) not in squeezed(self._frame[0] + text) for old, new in sides):
                yield "what chat_template_kwargs ask for"

    def _check(self, chat: Chat, answered: bool) -> None:
        parts = list(map(_parts, chat.messages))
        roles = [message["role"] for message in chat.messages]
        if (asked := 1 + (roles[0] == "system")) < len(roles) and self.already_applied(chat.up_to(asked)):
            raise InputError(
                f"{chat.source}: message {asked} has been through a chat template already, and others follow it; "
                "store only what the user said in it"
            )
        wrapped = ["function" in tool for tool in chat.tools or ()]
        if (shape := hash((*parts, *roles, answered, *wrapped, repr(chat.variables)))) in self._checked:
            return
        self._check_variables(chat)
        tools = [_renamed(tool, _mark(index, "tool")) for index, tool in enumerate(chat.tools or ())]
        messages = [_marked(message, index) for index, message in enumerate(chat.messages)]
        marked = replace(chat, messages=messages, tools=tools or None)
        text = self.render(marked, add_generation_prompt=not answered)
        if any(tool_name(tool) not in text for tool in tools):
            raise InputError(
                f"{chat.source}: the chat template does not write tools; set chat_template to a Jinja file that does, "
                "or take the column out"
            )
        for index, own in enumerate(parts):
            earlier = roles[index] == "assistant" and index < len(parts) - answered
            for part in own:
                if _mark(index, part) in text:
                    continue
                # Templates drop an earlier turn's reasoning by design, and with it what gpt-oss says before a call.
                if earlier and (
                    part == "reasoning_content" or _mark(index, part) in self.render(marked.up_to(index + 1))
                ):
                    continue
                raise InputError(
                    f"{chat.source}: the chat template does not write {part} of message {index + 1}, whose role is "
                    f"{roles[index]}; set chat_template to a Jinja file that does, or "
                    + (_WITHOUT_REASONING if part == "reasoning_content" else "take that out of the data")
                )
        self._checked.add(shape)

    def _check_variables(self, chat: Chat) -> None:
        for name, value in chat.variables.items():
            if _OWN_ARGUMENTS.fullmatch(name):
                raise InputError(f"{chat.source}: chat_template_kwargs cannot set {name}, which is Forge's to set")
            asks_nothing = value in (None, "", [], {}) or (name == "enable_thinking" and not (value or self._reasons))
            if name not in self._variables and not asks_nothing:
                raise InputError(
                    f"{chat.source}: chat_template_kwargs has {name}, which the chat template never reads; correct "
                    "the name, or take it out"
                )

    def _apply(self, chat: Chat, parts: bool, json_text: bool, **options: Any) -> str:
        messages = [_as_taken(self._untagged(message), parts, json_text) for message in chat.messages]
        try:
            return apply_template(self._tokenizer, messages, tools=chat.tools, **options, **chat.variables)
        except InputError as error:
            raise InputError(f"{chat.source}: {error}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"{chat.source}: the chat template fails on these messages: {error}") from None

    def _untagged(self, message: Message) -> Message:
        """A tool's result that was stored with its tags loses them, where the template would add a second pair."""
        if message["role"] == "tool" and self._tags_results and (tagged := _RESULT.fullmatch(message["content"])):
            return message | {"content": tagged[1].strip("\n")}
        return message

    def _trial(self, messages: Messages, variables: Mapping[str, Any], **options: Any) -> str:
        return self.render(Chat(messages, _TRIAL, None, variables), **options)

    def _writes(self, messages: Messages, parts: bool, json_text: bool) -> bool:
        with suppress(InputError):
            return messages[-1]["content"] in self._apply(Chat(messages, _TRIAL), parts, json_text)
        return False

    @cached_property
    def _variables(self) -> frozenset[str]:
        """The names that the template reads, apart from fields such as `message.thinking`."""
        texts = own.values() if isinstance(own := self._tokenizer.chat_template, dict) else [own]
        with suppress(jinja2.TemplateError):  # Rendering it says what is wrong.
            tokens = [token for text in texts for token in jinja2.Environment().lex(text)]
            return frozenset(name for (*_, mark), (_, kind, name) in pairwise(tokens) if kind == "name" and mark != ".")
        return self._words

    @cached_property
    def _reasons(self) -> bool:
        return any("think" in word.lower() or "reasoning" in word.lower() for word in self._words)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts, as for SmolVLM's template, which writes nothing for plain text."""
        return not self._writes([_QUESTION], False, False) and self._writes([_QUESTION], True, False)

    @cached_property
    def _takes_json_text(self) -> bool:
        """Whether a call's arguments must be JSON text, as for DeepSeek's: an object fails, or is written as Python."""
        function = {"name": "f", "arguments": {_MARK: 1}}
        call = _ANSWER | {"tool_calls": [{"id": "call00001", "type": "function", "function": function}]}
        written = {}
        for json_text in (False, True):
            with suppress(InputError):
                written[json_text] = self._apply(Chat([_QUESTION, call], _TRIAL), self._takes_parts, json_text)
        python = str(function["arguments"])
        return python in written.get(False, python) and json.dumps(function["arguments"]) in written.get(True, "")

    @cached_property
    def _starts(self) -> tuple[str, ...]:
        bos, openings, _ = self._frame
        return (bos, *openings) if bos else openings

    @cached_property
    def _frame(self) -> tuple[str, tuple[str, ...], str]:
        """The BOS, the words with which a prompt starts after it, and the text from the user's turn to the answer."""
        bos, openings, handover = "", [], ""
        with suppress(InputError):  # The last trial fails where the template takes no system message.
            head, _, tail = self._trial([_QUESTION], {}, add_generation_prompt=True).partition(_QUESTION["content"])
            bos = token if (token := self._tokenizer.bos_token) and head.startswith(token) else ""
            openings += head.removeprefix(bos).split()[:1]
            later = self._trial([_QUESTION, _ANSWER, _QUESTION], {}).partition(_QUESTION["content"])[2]
            shared = os.path.commonprefix([tail, later.partition(_MARK)[0]])  # noqa: RUF071
            # What follows may depend on whether the model is to reason.
            handover = re.sub(r"</?think>.*|<$", "", squeezed(shared))
            system = self._trial([{"role": "system", "content": _MARK}, _QUESTION], {}).partition(_MARK)[0]
            openings += system.removeprefix(bos).split()[:1]
        return bos, tuple(openings), handover


def tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name", ""))


@lru_cache(4)
def _template(tokenizer: Any, text: str) -> Template:
    return Template(tokenizer, text)


def _parts(message: Message) -> tuple[str, ...]:
    """The names of what a message says, each of which must reach the model."""
    parts: list[str] = []
    for name, value in message.items():
        if name == "tool_calls":
            parts += (f"tool_calls[{number}]" for number in range(len(value)))
        elif name == "images":
            parts += ["content"] * len(value)  # So that their number is a part of the shape. Rendering counts them.
        elif name in ("content", "reasoning_content"):
            parts += [name] * bool(value.strip())
        elif name not in ("role", "name") and value and value != message["content"]:
            is_sentence = isinstance(value, str) and len(_WORD.findall(value[:200])) > 2
            parts += [name] * bool(is_sentence or _SAID.fullmatch(name))
    return tuple(parts)


def _mark(index: int, part: str) -> str:
    return f"{_MARK}{index}{re.sub(r'[^a-z0-9]', '', part)}X"


def _marked(message: Message, index: int) -> Message:
    marked = message | {part: _filled(message[part], _mark(index, part)) for part in _parts(message) if part in message}
    if "images" in message:
        marked["content"] += MARK * len(message["images"])
    return _with_arguments(marked, lambda number, _: {"value": _mark(index, f"tool_calls[{number}]")})


def _renamed(tool: dict[str, Any], name: str) -> dict[str, Any]:
    function = tool.get("function")
    return tool | ({"function": function | {"name": name}} if isinstance(function, dict) else {"name": name})


def _filled(value: Any, mark: str) -> Any:
    """The value with `mark` in each of its texts."""
    if isinstance(value, dict):
        return {key: item if key == "type" else _filled(item, mark) for key, item in value.items()}
    return [_filled(item, mark) for item in value] if isinstance(value, list) else mark


def _as_taken(message: Message, parts: bool, json_text: bool) -> Message:
    if "reasoning_content" in message:
        message = message | dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
    if json_text:
        message = _with_arguments(message, lambda _, arguments: json.dumps(arguments, ensure_ascii=False))
    return (
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if parts and "images" not in message
        else message
    )


def _with_arguments(message: Message, change: Callable[[int, Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(number, call["function"]["arguments"])}}
        for number, call in enumerate(message.get("tool_calls", ()))
    ]
    return message | {"tool_calls": calls} if calls else message
