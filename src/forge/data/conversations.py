"""Finds the conversation in each record of a data set for SFT, and the turns of it that are to be learnt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forge.config.schema import DatasetConfig
from forge.data.columns import after_prompt, as_messages, check_whole, is_empty, read_cell, read_input
from forge.data.image_cells import images_in
from forge.data.messages import REASONING_FIELDS, Message, Messages, is_unfinished, says_something
from forge.data.records import (
    ALPACA_PROMPT,
    WHOLE_CHATS,
    Key,
    Record,
    about,
    find_key,
    flag,
    look_up,
    plain,
    with_plain_names,
)
from forge.data.sources import read_records
from forge.errors import InputError

# Chat data sets often repeat the first message as `prompt`, and a worked solution has more to teach than its answer.
_PROMPT_KEYS = ("messages", "prompt", "question", "problem", "conversations", "conversation", "instruction")
_COMPLETION_KEYS = ("completion", "response", "solution", "answer", "target")
_ALPACA_COMPLETION_KEYS = ("completion", "response", "solution", "output", "answer", "target")

# The fields in which trainers say whether a turn is learnt. torchtune's `masked` says the opposite.
_ANY_ROLES_MARKS = ("train", "training", "trainable")
_MARKS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "masked", *_ANY_ROLES_MARKS)
_LIKE_A_MARK = re.compile(r"(^|_)(loss|train|mask|weight|learn)")
_ROW_MARKS = ("weight", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
_SWITCHES = ("on", "off", "true", "false", "none", "low", "medium", "high")


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    answers: tuple[int, ...]
    """The messages that carry loss, by index. There may be none."""
    started: dict[int, Message]
    """The start of an answer that the prompt gave, by the answer's index. Only the rest carries loss."""
    unmarked: tuple[int, ...]
    """The messages that would carry loss if they were the assistant's, by index."""
    source: str
    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any]


def read_conversations(config: DatasetConfig) -> Iterator[Conversation]:
    """The first record decides which columns are read."""
    keys = None
    for source, record in read_records(config):
        keys = keys or _keys(record, config, source)
        columns = with_plain_names(record)
        conversation = _conversation(columns, *keys, config.system_prompt, source)
        if not config.prompt_key:
            asked = conversation.messages[: max(conversation.answers, default=None)]
            check_whole(columns, asked, *keys, source)
        yield conversation
    if keys is None:
        raise InputError(f"{config.path} holds no rows")


def _keys(first: Record, config: DatasetConfig, source: str) -> tuple[Key, Key | None]:
    """The prompt's column, and the completion's unless the first holds whole conversations."""
    columns = f"the columns {', '.join(first):.500}"
    # ShareGPT files too may repeat the first message as `prompt` or `question`, and then have no column of answers.
    usual = _PROMPT_KEYS if with_plain_names(first).keys() & _COMPLETION_KEYS else (*WHOLE_CHATS, *_PROMPT_KEYS)
    if not (prompt := find_key(first, config, "prompt_key", source, usual)):
        raise InputError(f"{source}: set dataset.prompt_key to one of {columns}")
    messages = as_messages(read_cell(with_plain_names(first), prompt, source), None)
    if not config.target_key and prompt != ("prompt",) and messages and messages[-1]["role"] == "assistant":
        return prompt, None
    answers = _ALPACA_COMPLETION_KEYS if prompt == ALPACA_PROMPT else _COMPLETION_KEYS
    completion = find_key(first, config, "target_key", source, answers)
    if not completion and len(messages) < 2 and prompt[-1] not in WHOLE_CHATS:
        raise InputError(f"{source}: the row has no answer to learn; set dataset.target_key to one of {columns}")
    return prompt, completion


def _conversation(
    columns: Record, prompt: Key, completion: Key | None, system_prompt: str | None, source: str
) -> Conversation:
    if not completion and look_up(columns, prompt) in ([], "[]"):  # ShareGPT's files have some. They are counted.
        return Conversation([], (), {}, (), source, None, {})
    given = read_input(columns, prompt, completion, source)
    messages = as_messages(given.prompt, given.system or system_prompt)
    # A greeting that opens a conversation answers nothing. The answers in Alpaca's `history` are learnt.
    first = len(messages) if completion and prompt != ALPACA_PROMPT else 1
    started = {}
    if completion:
        turns = _completion(columns, completion, given.prompt, source)
        if messages[-1]["role"] == "assistant":
            if not (turns and _continues(messages[-1], turns[0], prompt)):
                raise about(
                    prompt,
                    source,
                    f"ends with the assistant's turn, and {'.'.join(completion)} would be another; if it continues "
                    'that turn, give the turn "prefix": true',
                )
            start, first = messages.pop(), min(first, len(messages))
            started = {len(messages): start} if says_something(start) else {}
            said = {key: start[key] for key in start.keys() & {"reasoning_content"}}
            turns[0] = said | turns[0] | {"content": start["content"] + turns[0]["content"]}
        messages += turns
    if messages[-1]["role"] == "assistant":
        messages[-1] = _with_reasoning(messages[-1], columns, prompt, completion)
    learnt = [_is_learnt(message, source) for message in messages]
    unmarked = tuple(filter(learnt.__getitem__, range(first, len(messages))))
    unmarked = unmarked if _is_desirable(columns, completion, source) else ()
    answers = tuple(i for i in unmarked if messages[i]["role"] == "assistant" and says_something(messages[i]))
    return Conversation(messages, answers, started, unmarked, source, given.tools, given.chat_template_kwargs)


def _completion(columns: Record, key: Key, prompt: str | Messages, source: str) -> Messages:
    """Text is one turn of the assistant."""
    if (cell := look_up(columns, key)) is None or type(cell) in (int, float):
        return [{"role": "assistant", "content": "" if plain(cell) is None else str(cell)}]
    if isinstance(content := read_cell(columns, key, source, "assistant"), str):
        return [{"role": "assistant", "content": content}]
    if None in images_in(content):
        raise about(key, source, "has a placeholder for an image, and only the prompt's are filled")
    if (turns := after_prompt(content, prompt)) is None:
        raise about(
            key,
            source,
            "holds messages that start with neither the assistant's turn nor the prompt; if their JSON is the text to "
            "learn, make it the content of one message of the assistant",
        )
    return turns


def _with_reasoning(answer: Message, columns: Record, prompt: Key, completion: Key | None) -> Message:
    """The last answer, with the reasoning that has a column of its own."""
    if "reasoning_content" in answer or "</think>" in answer["content"] or not says_something(answer):
        return answer
    for name in REASONING_FIELDS:
        # Beside a whole chat, `reasoning` is a note about it. Elsewhere it may only say whether the answer reasons.
        if (name,) in (prompt, completion) or (name == "reasoning" and not completion):
            continue
        text = cell.strip() if isinstance(cell := columns.get(name), str) else ""
        if text.lower() not in _SWITCHES and text not in answer["content"]:
            return answer | {"reasoning_content": plain(cell)}
    return answer


def _continues(start: Message, rest: Message, prompt: Key) -> bool:
    """Whether a completion goes on from the turn that ends its prompt. Two words that would run together do not."""
    before, after = start["content"], rest["content"]
    if rest["role"] != "assistant" or "tool_calls" in start or not after.strip():
        return False
    if "reasoning_content" in rest and says_something(start):
        return False
    repeats = before.strip() and (after.strip() in before or after.startswith(before))
    has_seam = not (before[-1:].isalnum() or before.endswith(".")) or not after[0].isalnum()
    return is_unfinished(start) or (prompt[-1] not in WHOLE_CHATS and has_seam and not repeats)


def _is_desirable(columns: Record, completion: Key | None, source: str) -> bool:
    """Whether the row as a whole is to be learnt. Data for KTO has rows that show what not to say."""
    for name in _ROW_MARKS:
        # A `weight` above 0 may be anything's.
        if not is_empty(cell := columns.get(name)) and (flag(cell) == 0 if name == "weight" else flag(cell) != 1):
            raise InputError(
                f"{source}: the column {name} has {cell!r:.80}, which Forge cannot honour; give each turn that is not "
                "to be learnt weight 0, and take the column out"
            )
    # Beside a whole chat a number is likely to be a class, and beside an `answer` any label is.
    label = flag(columns.get("label"))
    if (completion is None and label is False) or (completion in (("completion",), ("response",)) and label == 0):
        raise InputError(
            f"{source}: label is {str(label).lower()}, which in preference data marks an answer that is not to be "
            "learnt; rename the column to kto_tag if it means that, and to anything else if not"
        )
    return flag(columns.get("kto_tag", True)) != 0


def _is_learnt(message: Message, source: str) -> bool:
    learnt = True
    for name in filter(_LIKE_A_MARK.search, message):
        if name not in _MARKS or (value := flag(message[name])) not in (0, 1):
            raise InputError(
                f"{source}: a message has the {name} {message[name]!r:.80}, and a turn is learnt whole or not at all; "
                "give it weight 1, or 0 for no loss, instead"
            )
        if value and name in _ANY_ROLES_MARKS and message["role"] != "assistant":
            raise InputError(
                f"{source}: a message of the role {message['role']} has {name} set, and only the assistant's turns "
                "can be learnt; take the field out"
            )
        learnt &= bool(value) != (name == "masked")
    return learnt
