"""Reads preference data: a prompt, and a chosen and a rejected answer to it.

On TRL's layouts the token ids and the loss mask are TRL's. Text gets no chat template, and ends with the EOS token.
Messages get the template, and all that it writes after the generation prompt carries loss.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from forge.config.schema import DatasetConfig
from forge.data.columns import TEMPLATE_INPUTS, as_messages, check_whole, read_cell, read_input
from forge.data.image_cells import images_in
from forge.data.lengths import HOPELESS_BYTES_A_TOKEN
from forge.data.masking import Example
from forge.data.messages import Messages, says_something
from forge.data.processor import Expansion
from forge.data.records import (
    ABSENT,
    PROMPT_KEYS,
    Key,
    Record,
    about,
    decoded,
    find_key,
    look_up,
    plain,
    with_plain_names,
)
from forge.data.sources import read_records
from forge.data.templating import Chat, check_plain, template_of, unlisted
from forge.errors import InputError
from forge.images import Image, images_of
from forge.observability import notice

_ANSWER_KEYS = ("chosen", "rejected")
_IMPLICIT = ("chosen",)
"""The prompt's key where the prompt is the start that the two answers share."""

_EMPTY = "have an empty answer"
_IDENTICAL = "have identical answers"
_OTHER_PROMPTS = "hold two conversations that differ before the assistant's turn"
_UNTEMPLATED = "are text, and are learnt without the chat template, as in TRL (store messages to have it)"
_OTHER_CONTEXT = (
    "have an answer that the chat template does not write straight after the generation prompt, so its context is "
    "not that of inference (set chat_template_kwargs, such as enable_thinking, to suit the answers)"
)


@dataclass(frozen=True)
class _Pair:
    prompt: Chat
    answers: list[Messages]
    """The chosen turns, then the rejected ones."""
    is_text: bool
    """Whether the prompt and both answers were stored as text, and not as messages."""
    is_standard: bool
    """Whether the row has only TRL's columns. There an answer goes on from the prompt; elsewhere it is a turn."""
    is_implicit: bool


def check_pairs(source: DatasetConfig, rows: int | None) -> None:
    """Refuse what is wrong with the first `rows` rows, as far as it shows without a tokenizer."""
    for _ in islice(_read(source), rows):
        pass


def images_of_pairs(source: DatasetConfig) -> Iterator[list[Image]]:
    return (images_in(pair.prompt.messages) if isinstance(pair, _Pair) else [] for _, pair in _read(source))


def read_pairs(
    source: DatasetConfig, tokenizer: Any, max_tokens: int, variables: Mapping[str, Any], limit: int | None = None
) -> Iterator[list[Example]]:
    """Yield `[chosen, rejected]` for the first `limit` rows that can be used. None is truncated."""
    skipped: dict[str, list[str]] = defaultdict(list)
    doubtful: dict[str, list[str]] = defaultdict(list)
    read = kept = 0
    for place, pair in _read(source):
        read += 1
        if isinstance(pair, str):
            skipped[pair].append(place)
            continue
        texts, is_templated = _render(pair, tokenizer, variables)
        is_hopeless = max(map(len, texts)) > HOPELESS_BYTES_A_TOKEN * max_tokens
        expansions = [Expansion.of(tokenizer, text, pair.prompt.messages, place) for text in texts]
        examples = [] if is_hopeless else _tokenise(expansions, tokenizer, is_templated)
        if is_hopeless or max(map(len, examples)) > max_tokens:
            skipped[f"are longer than max_sequence_tokens={max_tokens}"].append(place)
        elif np.array_equal(examples[0].token_ids, examples[1].token_ids):
            skipped[_IDENTICAL].append(place)
        else:
            if not all(text.startswith(texts[0]) for text in texts):
                doubtful[_OTHER_CONTEXT].append(place)
            elif tokenizer.chat_template and not (is_templated or template_of(tokenizer).may_be_applied(texts[0])):
                doubtful[_UNTEMPLATED].append(place)
            yield examples
            if (kept := kept + 1) == limit:
                break
    if not kept:
        raise InputError(f"{source.path} has no pair to learn from: {_describe(skipped, read)}")
    if skipped:
        notice(f"skipped in {source.path}: {_describe(skipped, read)}")
    if doubtful:
        notice(f"in {source.path}, {_describe(doubtful, read)}")


def _describe(places: dict[str, list[str]], read: int) -> str:
    return ", and ".join(f"{len(own)} of {read} rows {what}; the first is {own[0]}" for what, own in places.items())


def _read(config: DatasetConfig) -> Iterator[tuple[str, _Pair | str]]:
    """Each row's place, with its pair or the reason why it has none. The prompt's column is the first one found."""
    if config.target_key:
        raise InputError("dataset.target_key does not apply to preference data, whose answers are chosen and rejected")
    key, source = None, None
    for source, record in read_records(config):
        columns = with_plain_names(record)
        answers = [_answer(columns, name, source) for name in _ANSWER_KEYS]
        key = key or find_key(record, config, "prompt_key", source, (*PROMPT_KEYS, "input"))
        yield source, _pair(columns, key or _IMPLICIT, answers, config, source)
    if source is None:
        raise InputError(f"{config.path} holds no rows")


def _answer(columns: Record, name: str, source: str) -> str | Messages:
    if (cell := look_up(columns, (name,))) is ABSENT:
        raise InputError(f"{source}: preference data needs the column {name}; the row has {', '.join(columns):.500}")
    if cell is None or type(cell) in (int, float):
        return "" if plain(cell) is None else str(cell)
    if "conversations" in columns and isinstance(turn := decoded(cell), dict) and turn.keys() >= {"from", "value"}:
        cell = turn  # A table has ShareGPT's one message as text.
    return read_cell({name: cell}, (name,), source, "assistant")


def _pair(columns: Record, key: Key, answers: list[Any], config: DatasetConfig, source: str) -> _Pair | str:
    if not all(answer.strip() if isinstance(answer, str) else answer for answer in answers):
        return _EMPTY
    if key != _IMPLICIT and any(isinstance(one, list) and one[0]["role"] != "assistant" for one in answers):
        _check_repeated(columns, key, answers, source)
        key = _IMPLICIT
    if key == _IMPLICIT:
        prompt = _implicit_prompt(answers[0], answers[1], source)
        columns, answers = columns | {key[0]: prompt}, [answer[len(prompt) :] for answer in answers]
    turns = [[{"role": "assistant", "content": one}] if isinstance(one, str) else one for one in answers]
    if any(own[0]["role"] != "assistant" for own in turns):
        return _OTHER_PROMPTS
    if key == _IMPLICIT and not columns[key[0]]:
        raise InputError(
            f"{source}: chosen and rejected start with no shared prompt; set dataset.prompt_key to its column"
        )
    given = read_input(columns, key, None, source)
    messages = as_messages(given.prompt, given.system or config.system_prompt)
    if not config.prompt_key:
        check_whole(columns, messages, key, None, source)
    if key != _IMPLICIT and messages[-1]["role"] == "assistant":
        raise about(key, source, "ends with the assistant's turn; move that turn into chosen and rejected")
    if not all(any(one["role"] == "assistant" and says_something(one) for one in own) for own in turns):
        return _EMPTY
    if images_in(turns[0] + turns[1]):
        raise InputError(f"{source}: an answer has an image, and all of an answer carries loss; move it to the prompt")
    chat = Chat(messages, source, unlisted(given.tools, messages), given.chat_template_kwargs)
    # A row whose `system` is empty is still a chat, as the rows around it are.
    is_standard = key == _IMPLICIT or (key == ("prompt",) and not columns.keys() & TEMPLATE_INPUTS)
    is_text = all(isinstance(part, str) for part in (given.prompt, *answers))
    return _Pair(chat, turns, is_text, is_standard, key == _IMPLICIT)


def _check_repeated(columns: Record, key: Key, answers: list[Any], source: str) -> None:
    """Beside whole conversations a column of prompts is not read, so they must hold all that it says."""
    asked = as_messages(read_cell(columns, key, source), None)
    said = "\n".join(message["content"] for message in as_messages(answers[0], None))
    if any(message["content"].strip() not in said for message in asked):
        raise about(
            key,
            source,
            "would not reach the model, as an answer is a whole conversation and chosen does not repeat it; start "
            "each answer with the assistant's turn, or set dataset.prompt_key=chosen to leave the column out",
        )


def _implicit_prompt(chosen: str | Messages, rejected: str | Messages, source: str) -> str | Messages:
    """The shared start, which leaves each answer something, and a word that differs the space before it."""
    if type(chosen) is not type(rejected):
        raise InputError(
            f"{source}: one of chosen and rejected is text, and the other a conversation; store both alike"
        )
    length = _shared_length(chosen[:-1], rejected[:-1])
    shared = chosen[:length]
    return shared.removesuffix(" ") if isinstance(shared, str) and chosen[length] != rejected[length] else shared


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _render(pair: _Pair, tokenizer: Any, variables: Mapping[str, Any]) -> tuple[list[str], bool]:
    """The prompt alone and with each answer, and whether they have been through the chat template."""
    chat = replace(pair.prompt, variables={**variables, **pair.prompt.variables})
    is_bare = len(chat.messages) == 1 and not (chat.tools or chat.variables)
    if not tokenizer.chat_template:
        check_plain(chat if pair.is_text else replace(chat, messages=chat.messages + pair.answers[0]))
    elif not (pair.is_text and pair.is_standard and is_bare):
        if pair.is_text and pair.is_implicit:
            raise InputError(
                f"{chat.source}: text with an implicit prompt gets no chat template, so it has no place for a system "
                "prompt, tools or chat_template_kwargs; store chosen and rejected as messages"
            )
        template = template_of(tokenizer)
        chats = [replace(chat, messages=template.without_ends(chat.messages + own)) for own in pair.answers]
        answered = [template.answered(one) for one in chats]
        return [template.render(chats[0].up_to(len(chat.messages)), add_generation_prompt=True), *answered], True
    if not (end := tokenizer.eos_token):
        raise InputError(f"{chat.source}: the tokenizer has no eos_token to end a text answer; store messages")
    prompt = chat.messages[0]["content"]
    return [prompt, *(prompt + own[0]["content"].removesuffix(end) + end for own in pair.answers)], False


def _tokenise(expansions: list[Expansion], tokenizer: Any, is_templated: bool) -> list[Example]:
    """Loss starts at the same place in both: where either parts from the prompt, whose last token may merge."""
    texts = [one.text for one in expansions]
    has_bos = is_templated or (tokenizer.bos_token and texts[0].startswith(tokenizer.bos_token))
    prompt, *sequences = tokenizer(texts, add_special_tokens=not has_bos, verbose=False)["input_ids"]
    start = max(1, min(_shared_length(prompt, ids[:-1]) for ids in sequences))
    return [
        Example(np.array(ids, np.int32), np.arange(len(ids)) >= start, images_of(own.with_images(ids)))
        for ids, own in zip(sequences, expansions[1:], strict=True)
    ]
