"""Reads a record's prompt with the other columns that are for the model. GRPO and SFT read them alike."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from forge.data.image_cells import (
    IMAGE_COLUMNS,
    MARK,
    column_images,
    images_in,
    require_no_placeholder,
    tell_once,
    with_column,
    with_files_read,
)
from forge.data.messages import Messages, is_chat, says_something, text_or_messages
from forge.data.records import (
    ABSENT,
    ALPACA_PROMPT,
    WHOLE_CHATS,
    Key,
    Record,
    about,
    decoded,
    flag,
    lacks,
    look_up,
    plain,
)
from forge.errors import InputError

PARTS_OF_A_PROMPT = ("instruction", "input", "context", "documents", "history", "chat_history", *WHOLE_CHATS)

_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_MEDIA = ("video", "videos", "audio", "audios")
_INPUTS = ("input", "context")
_VARIABLES = ("chat_template_kwargs", "enable_thinking")
_READ = frozenset({*_SYSTEM, *_MEDIA, *_INPUTS, *_VARIABLES, "history", "tools", "functions"})
TEMPLATE_INPUTS = frozenset({*_SYSTEM, *_VARIABLES, "tools"})
"""The columns that only a chat template can honour."""
_RENAME = "rename the column if it is not for the model"


@dataclass(slots=True)  # One is made for every row, and a frozen one takes several times as long.
class TemplateInput:
    prompt: str | Messages
    system: str | None = None
    """The row's system prompt, unless the messages start with it."""
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


def read_input(columns: Record, prompt_key: Key, target_key: Key | None, source: str) -> TemplateInput:
    """`columns` has the plain names. A column that is the prompt or the target is nothing else."""
    prompt = read_cell(columns, prompt_key, source)
    found: dict[str, Any] = {}
    # In this order `input` joins the instruction before `history` precedes both.
    for name in sorted(_READ.intersection(columns), reverse=True):
        if (name,) in (prompt_key, target_key) or is_empty(cell := columns[name], as_text=name in _INPUTS):
            continue
        try:
            if name in _MEDIA:
                raise InputError(f"holds video or sound, and Forge takes only text and images; {_RENAME}")
            if name in _SYSTEM:
                found["system"] = _system(cell, prompt, found.get("system"))
            elif name in _INPUTS and prompt_key == ALPACA_PROMPT:
                prompt = _with_input(prompt, cell)
            elif name == "history":
                prompt = _with_history(prompt, cell, alpaca=prompt_key == ALPACA_PROMPT)
                prompt = with_files_read(prompt, source) if isinstance(prompt, list) else prompt
            elif name == "tools" or (name == "functions" and "tools" not in found and _has_schemas(cell)):
                found["tools"] = _tools(cell, bare=name == "functions" or prompt_key == ("conversations",))
            elif name in _VARIABLES:
                own = _variables(cell) if name == "chat_template_kwargs" else {name: _switch(cell)}
                found["chat_template_kwargs"] = found.get("chat_template_kwargs", {}) | own
        except InputError as error:
            raise about((name,), source, error) from None
    if not isinstance(prompt, str) or not columns.keys().isdisjoint(IMAGE_COLUMNS):
        prompt = _with_images(prompt, columns, (prompt_key, target_key), source)
    if not (prompt.strip() if isinstance(prompt, str) else any(map(says_something, prompt))):
        raise about(prompt_key, source, "is empty")
    return TemplateInput(prompt, **found)


def _with_images(prompt: str | Messages, columns: Record, keys: tuple[Key, Key | None], source: str) -> str | Messages:
    """The prompt with the images of the row's column. Text that gets some becomes the user's message."""
    key = keys[0]
    try:
        for name in IMAGE_COLUMNS:
            if name not in columns or (name,) in keys or is_empty(cell := columns[name]):
                continue
            key, messages = (name,), as_messages(prompt, None)
            # Beside the images themselves, `image_url` says where they came from.
            if not (name == "image_url" and images_in(prompt) and None not in images_in(prompt)) and (
                images := column_images(cell, name, messages, source)
            ):
                prompt = with_column(messages, images)
        key = keys[0]
        require_no_placeholder(prompt)
        is_blind = not (images_in(prompt) or columns.keys().isdisjoint(IMAGE_COLUMNS))
        if is_blind and any(MARK in one["content"] for one in as_messages(prompt, None) if one["role"] == "user"):
            tell_once(source, f"the prompt has {MARK} and the row has no image, so the mark stays text")
    except InputError as error:
        raise about(key, source, error) from None
    return prompt


def check_whole(
    columns: Record,
    messages: Messages,
    prompt: Key,
    target: Key | None,
    source: str,
    unread: Iterable[str] = PARTS_OF_A_PROMPT,
) -> None:
    """Refuse a column that looks like a part of the prompt, that `messages` lack, and that nothing else reads."""
    for name in unread:
        if (name,) in (prompt, target) or is_empty(cell := columns.get(name)):
            continue
        if (prompt[-1] in WHOLE_CHATS and name != "documents") or (prompt == ALPACA_PROMPT and name in _INPUTS):
            continue
        said = "\n".join(_texts(messages))
        part = decoded(cell)
        if isinstance(part, list) and is_chat(part):
            with suppress(InputError):  # Malformed messages are compared as they are stored.
                part = text_or_messages(part)
        if name in WHOLE_CHATS:
            part = _turns_before(messages, part)
        # Beside its text, a document or a turn has short notes, such as an id, that are not for the model.
        if str(cell).strip() not in said and max(_texts(part), key=len, default="") not in said:
            raise InputError(
                f"{source}: {'the start of ' * (name in WHOLE_CHATS)}{name} would not reach the model, as the prompt "
                f"is {prompt[0]}; put it in that column, or set dataset.prompt_key={prompt[0]} to leave it out"
            )


def after_prompt(completion: Messages, prompt: str | Messages) -> Messages | None:
    """A completion's turns, less a repeat of the prompt. None if they do not start with the assistant's."""
    asked = as_messages(prompt, None)
    turns = completion[len(asked) :] if completion[: len(asked)] == asked else completion
    return turns if not turns or turns[0]["role"] == "assistant" else None


def read_cell(columns: Record, key: Key, source: str, speaker: str = "user") -> str | Messages:
    if (cell := look_up(columns, key)) is ABSENT:
        raise lacks(key, source)
    try:
        read = text_or_messages(cell, speaker)
        return with_files_read(read, source) if images_in(read) and isinstance(read, list) else read
    except InputError as error:
        raise about(key, source, error) from None


def as_messages(prompt: str | Messages, system: str | None) -> Messages:
    """A new list, in which text is the user's turn. `system` goes before messages that have no system message."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def is_empty(cell: Any, as_text: bool = False) -> bool:
    """Whether a cell holds nothing: null, NaN, or an empty text, list or object. A table has them all as text."""
    if isinstance(cell, str):
        return not cell.strip() or (not as_text and cell.strip() in ("[]", "{}", "null"))
    return cell is None or (isinstance(cell, float) and cell != cell) or (isinstance(cell, list | dict) and not cell)


def _texts(value: Any) -> Iterator[str]:
    """Every text within a value, apart from the names of speakers."""
    if isinstance(value, dict):
        value = [inner for key, inner in value.items() if key not in ("role", "from", "images")]
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)
    elif value is not None:
        yield str(value).strip()


def _turns_before(messages: Messages, chat: Any) -> Messages:
    """What a column of whole chats has before the question that `messages` ask."""
    question = next((message["content"].strip() for message in reversed(messages) if message["role"] == "user"), "")
    for index, turn in enumerate(chat if isinstance(chat, list) else ()):
        if isinstance(turn, dict) and turn.get("role") == "user" and question in str(turn.get("content")):
            return chat[:index]
    return []


def _system(cell: Any, prompt: str | Messages, other: str | None) -> str | None:
    if not isinstance(cell, str):
        raise InputError(f"must be the text of a system prompt, not {cell!r:.80}; {_RENAME}")
    own = prompt[0]["content"] if isinstance(prompt, list) and prompt and prompt[0]["role"] == "system" else None
    if any(text is not None and text.strip() != cell.strip() for text in (own, other)):
        raise InputError("differs from another system prompt in the same row; keep one of them")
    return plain(cell) if own is None else None


def _with_input(instruction: str | Messages, cell: Any) -> str:
    if not isinstance(instruction, str):
        raise InputError(f"cannot follow an instruction that is not text; {_RENAME}")
    text = value if isinstance(value := plain(cell), str) else json.dumps(value, ensure_ascii=False)
    return f"{instruction}\n{text}" if instruction else text


def _with_history(prompt: str | Messages, cell: Any, alpaca: bool) -> str | Messages:
    """Outside Alpaca's layout, a `history` of any other shape is left to `check_whole`."""
    pairs = decoded(cell)
    if isinstance(prompt, str) and isinstance(pairs, list) and is_chat(pairs):
        earlier, asked = as_messages(text_or_messages(pairs), None), as_messages(prompt, None)
        if any(message["role"] == "user" and message["content"] == prompt for message in earlier[-2:]):
            raise InputError(f"ends with the prompt itself, so it may hold the answer; {_RENAME}")
        return earlier + asked
    if isinstance(prompt, str) and isinstance(pairs, list) and all(map(_is_exchange, pairs)):
        texts = [*(text for pair in plain(pairs) for text in pair), prompt]
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    if alpaca:
        raise InputError(f"must be a list of [instruction, output] pairs, not {cell!r:.80}; {_RENAME}")
    return prompt


def _is_exchange(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(text, str) for text in pair)


def _has_schemas(cell: Any) -> bool:
    """OpenAI's older name for tools is a likely one for other things."""
    return isinstance(listed := decoded(cell), list) and all(isinstance(f, dict) and "parameters" in f for f in listed)


def _tools(cell: Any, bare: bool) -> list[dict[str, Any]] | None:
    """`bare` is for the layouts that leave out the wrapper around each function, which templates expect."""
    listed = decoded(cell)
    tools = []
    for tool in map(decoded, listed) if isinstance(listed, list) else [None]:
        if not isinstance(tool, dict):
            raise InputError(f"must be a list of JSON schemas, not {cell!r:.80}; {_RENAME}")
        if bare and "function" not in tool:
            tool = {"type": "function", "function": tool}
        if isinstance(function := decoded(tool.get("function")), dict):
            tool = tool | {"function": {key: decoded(v) if key == "parameters" else v for key, v in function.items()}}
        tools.append(plain(tool))
    return tools or None


def _switch(cell: Any) -> bool:
    if (value := flag(cell)) not in (0, 1):
        raise InputError(f"must be true or false, not {cell!r:.80}")
    return bool(value)


def _variables(cell: Any) -> dict[str, Any]:
    if not isinstance(variables := decoded(cell), Mapping):
        raise InputError(f"must be an object of template variables, not {cell!r:.80}")
    return {name: value for name, value in plain(variables).items() if value is not None}
