"""Reads chat messages, as logs and other trainers store them, into the form that transformers' templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from forge.data.image_cells import (
    IMAGE_PARTS,
    MARK,
    listed,
    require_no_placeholder,
    unwrapped,
    with_files_read,
    without_marks,
)
from forge.data.records import decoded, plain
from forge.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names under which data sets store reasoning, and templates read it. Messages are read into the first."""
ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "function", "ipython", "environment"})

_ROLE_ALIASES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant")
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("observation", "function", "function_response", "tool_response")
_SPOKEN = {"content", "value", "tool_calls"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_ANY_PART = re.compile("text|image|audio|video|file")
_STARTS_AS_OBJECTS = re.compile(r"""\s*"?(\[\s*["']?)?\{""")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role["']\s*:|content["']\s*:|from\W+(human|system)\b)""")
_OPENS_A_BLOCK = re.compile(r"<(think|thinking|reasoning|answer)>\s*$")


def text_or_messages(cell: Any, speaker: str = "user") -> str | Messages:
    """`speaker` is the role whose words the cell would be as text."""
    if isinstance(cell, str):
        if not (items := _STARTS_AS_OBJECTS.match(cell) and _serialised_messages(cell, speaker)):
            return plain(cell)
        cell = items
    elif _role(cell) is not None:
        # `datasets` stores a Sequence of messages as one object of lists.
        lists = all(isinstance(value, list) for value in cell.values()) and len(set(map(len, cell.values()))) == 1
        cell = [dict(zip(cell, own, strict=True)) for own in zip(*cell.values(), strict=True)] if lists else [cell]
    if not isinstance(cell, list):
        raise InputError(f"must be text or a list of chat messages, not {cell!r:.80}")
    return _with_calls([_message(decoded(item)) for item in cell])


def with_own_images(messages: Messages) -> Messages:
    """The messages of the user's code, with their images and their parts read. Plain ones stay as they are."""
    try:
        read = [
            one if isinstance(one.get("content"), str) and "images" not in one else _message(one) for one in messages
        ]
        require_no_placeholder(read)
        return with_files_read(read, None)
    except InputError as error:
        raise InputError(f"a list of messages {error}") from None


def is_chat(items: list[Any]) -> bool:
    """Whether a list holds messages, and not other data with a `role` or a `from`."""
    roles = [str(_role(item)).strip().lower() for item in items]
    is_known = any(role in ROLES or role in _ROLE_ALIASES for role in roles)
    return is_known and any(_role(item) and item.keys() & _SPOKEN for item in items)


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def is_unfinished(message: Message) -> bool:
    """Whether an assistant's turn shows that it is only started: by an API's mark for a prefill, or by an open tag."""
    marked = message.get("prefix") is True or message.get("partial") is True
    return marked or bool(_OPENS_A_BLOCK.search(message["content"][-40:]))


def squeezed(text: str) -> str:
    """The text without white space, which templates put in order."""
    return "".join(text.split())


def _serialised_messages(text: str, speaker: str) -> list[Any] | None:
    """The messages in a JSON text. Other JSON is text to learn or ask about, even with a `role` of another kind."""
    value = decoded(decoded(text))  # A log may have serialised it twice.
    if isinstance(value, str) and _STARTS_AS_MESSAGES.match(text):
        with suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(text.lstrip())
            return None  # The list is whole, and a question about it follows.
        raise InputError("starts like a list of chat messages, but is not valid JSON")
    if isinstance(value, list):
        return items if is_chat(items := [decoded(item) for item in value]) else None
    return [value] if is_chat([value]) and value.get("role") == speaker else None


def _role(value: Any) -> Any:
    return value.get("role", value.get("from")) if isinstance(value, dict) else None


def _message(stored: Any) -> Message:
    if _is_bare(stored):  # Nearly all are, and the rest of this would double the time to load them.
        return {"role": stored["role"], "content": plain(stored["content"])}
    message, images = {}, list[Any]()
    if isinstance(stored, dict):
        stored, images = _without_images(stored)
        # Logs write null for each field that a message does without.
        message = {key.strip().lower(): value for key, value in plain(stored).items() if value is not None}
    if sharegpt := "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
        if "content" in message:
            message.pop("text", None)  # ShareGPT's own files keep the turn's uncleaned text there.
    role = message["role"].strip().lower() if isinstance(message.get("role"), str) else ""
    role = "tool" if sharegpt and role in _RESULT_ROLES else _ROLE_ALIASES.get(role, role)
    content, reasoning = message.get("content"), [message.pop(name, "") for name in REASONING_FIELDS]
    calls = [*_calls(message.pop("tool_calls", [])), *_calls(message.pop("function_call", []))]
    if role in _CALL_ROLES:
        calls, content = _calls(content), ""
    elif content is None and role in ("assistant", "tool"):
        content = ""
    elif role in ("tool", *_RESULT_ROLES) and not isinstance(content, str) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content, thoughts = _joined(content)
        reasoning.append(thoughts)
    elif type(content) in (int, float):
        content = str(content)
    if not role or not isinstance(content, str):
        raise InputError("has a malformed message: each message needs a role, and text as its content")
    message |= {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})
    if reasoning := [text for text in reasoning if text]:
        if not isinstance(reasoning[0], str) or any(text != reasoning[0] for text in reasoning):
            raise InputError(f"has a message whose reasoning is not one text, in one of {', '.join(REASONING_FIELDS)}")
        message["reasoning_content"] = reasoning[0]
        message.pop("reasoning_details", None)  # OpenRouter repeats the reasoning there.
    if images and role == "assistant":
        raise InputError("has an image in a turn of the assistant, which can only write text")
    if images and not (marks := content.count(MARK)):
        message["content"] = MARK * len(images) + content
    elif images and marks != len(images):
        raise InputError(f"has a message with {len(images)} images, whose text has {marks} places for them ({MARK})")
    return message | {"images": images} if images else message


def _without_images(stored: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The message with a mark for each part that is an image, and its images as they are stored."""
    fields = {str(key).strip().lower(): key for key in stored}
    name = fields.get("content", fields.get("value", ""))
    parts = [decoded(part) for part in content] if isinstance(content := stored.get(name), list) else []
    images = [unwrapped(part) for part in parts if _is_image(part)]
    if images:
        stored = stored | {name: [*map(_as_text, parts)]}
    own = [fields[key] for key in ("images", "image") if key in fields]
    beside = [image for key in own for image in listed(stored[key])]
    # Beside placeholders they fill them.
    images = beside if beside and images == [None] * len(beside) else images + beside
    return {key: value for key, value in stored.items() if key not in own}, images


def _as_text(part: Any) -> Any:
    """A part of a message whose parts say where its images are."""
    if _is_image(part):
        return {"type": "text", "text": MARK}
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part | {"text": without_marks(part["text"])}
    return without_marks(part) if isinstance(part, str) else part


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and (part["type"] in IMAGE_PARTS if part.get("type") else bool(part.get("image")))


def _is_bare(stored: Any) -> bool:
    usual = type(stored) is dict and len(stored) == 2 and stored.get("role") in ("system", "user", "assistant")
    return usual and type(stored.get("content")) is str


def _has_parts(result: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not data."""
    items = result if isinstance(result, list) else ()
    return any(isinstance(item, dict) and _ANY_PART.search(str(item.get("type"))) for item in items)


def _joined(parts: list[dict[str, Any]]) -> tuple[str, str]:
    """The text and the reasoning in a list of content parts."""
    content = reasoning = ""
    for stored in parts:
        part = {key: value for key, value in stored.items() if value is not None}
        kind = part.pop("type", "text")
        text = next((part.pop(key) for key in ("text", "value", *REASONING_FIELDS) if key in part), None)
        if kind not in (*_TEXT_PARTS, *REASONING_FIELDS) or not isinstance(text, str):
            raise InputError(f"has a message with a part that is neither text nor an image: {stored!r:.60}")
        if unread := [key for key in part if key not in ("annotations", "cache_control", "logprobs", "signature")]:
            raise InputError(f"has a part of a message with the field {unread[0]}, which Forge cannot honour")
        content, reasoning = (content + text, reasoning) if kind in _TEXT_PARTS else (content, reasoning + text)
    return content, reasoning


def _calls(stored: Any) -> list[dict[str, Any]]:
    """Tool calls in OpenAI's shape, but with their arguments decoded."""
    listed = decoded(stored)
    calls = []
    for call in map(decoded, listed if isinstance(listed, list) else [] if listed in ("", None) else [listed]):
        if isinstance(call, dict) and not call.get("function"):
            call = {"id": call.get("id"), "function": {key: call.get(key) for key in call.keys() - {"id", "type"}}}
        if not (isinstance(call, dict) and isinstance(function := decoded(call["function"]), dict)):
            raise InputError(f"has a tool call that is not a JSON object: {call!r:.80}")
        arguments = decoded(decoded(function.get("arguments") or function.get("parameters") or {}))
        if not (isinstance(function.get("name"), str) and isinstance(arguments, dict)):
            raise InputError(f"has a tool call without a name, or whose arguments are no JSON object: {function!r:.80}")
        given = {key: value for key, value in call.items() if value is not None}
        calls.append({"type": "function"} | given | {"function": {"name": function["name"], "arguments": arguments}})
    return plain(calls)


def _with_calls(stored: Messages) -> Messages:
    """ShareGPT and ms-swift give calls a role of their own. They belong to the assistant's turn, and `tool` answers."""
    messages: Messages = []
    called = False
    for message in stored:
        if message["role"] in _CALL_ROLES:
            message["role"] = "assistant"
            if messages and messages[-1]["role"] == "assistant":
                turn = messages.pop()
                if any(
                    isinstance(value, int | float) and turn.get(key, value) != value for key, value in message.items()
                ):
                    raise InputError("has a tool call that is marked otherwise than the rest of the assistant's turn")
                calls = [*turn.get("tool_calls", ()), *message.get("tool_calls", ())]
                message = message | turn | ({"tool_calls": calls} if calls else {})
        elif called and message["role"] in _RESULT_ROLES:
            message["role"] = "tool"
        called |= "tool_calls" in message
        messages.append(message)
    return messages
