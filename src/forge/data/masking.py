"""Turns conversations into token ids, with a mask of those that the assistant says.

An answer is what the template adds to the prompt that the model would be given for that turn:

    render(messages[:i], add_generation_prompt=True)  <user>Hi<end>\\n<assistant>
    render(messages[:i + 1])                          <user>Hi<end>\\n<assistant>Hello<end>\\n
                                                                                ^^^^^^^^^^

Turns share a sequence for as long as each one's prompt goes on from the turn before. Where a template rewrites
earlier turns, as Qwen3's drops their reasoning, a new sequence starts. So every answer is learnt once, in the context
that it has at inference.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from forge.data.conversations import Conversation
from forge.data.lengths import HOPELESS_BYTES_A_TOKEN
from forge.data.messages import Message
from forge.data.processor import Expansion
from forge.data.templating import Chat, check_plain, template_of, unlisted
from forge.data.tokenizer import needs_special_tokens
from forge.errors import InputError
from forge.images import PlacedImage, images_of

_NOT_TEXT = {"tool_calls", "reasoning_content"}


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence. Its first token carries no loss, and its last does."""

    token_ids: np.ndarray
    loss_mask: np.ndarray
    images: tuple[PlacedImage, ...] = ()

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class _Text:
    written: str
    """As the template writes it."""
    expansion: Expansion
    answers: tuple[tuple[int, int], ...]
    """Where each starts and stops."""

    @property
    def text(self) -> str:
        return self.expansion.text


def _shared(first: list[int], second: list[int]) -> int:
    """The length of the prefix that two lists share."""
    size = min(len(first), len(second))
    return next((index for index in range(size) if first[index] != second[index]), size)


class Masker:
    def __init__(self, tokenizer: Any, max_tokens: int, variables: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._variables = variables or {}
        self._template = template_of(tokenizer)
        end = self._template.turn_end
        if tokenizer.chat_template and not (end.closing or end.token_ids):
            raise InputError(
                "the chat template does not write the assistant's turn with a token at its end, so the model could "
                "not learn to stop; set chat_template to a Jinja file that does"
            )
        self._end_tokens: list[str] = tokenizer.convert_ids_to_tokens(list(end.token_ids))

    def encode(self, conversations: Sequence[Conversation]) -> list[list[Example] | None]:
        """The sequences of each, or None if one of them is too long."""
        rendered = [(self._chat if self._tokenizer.chat_template else self._plain)(one) for one in conversations]
        limit = HOPELESS_BYTES_A_TOKEN * self._max_tokens
        hopeless = [any(len(part.text) > limit for part in own) for own in rendered]
        parts = [part for own, skip in zip(rendered, hopeless, strict=True) if not skip for part in own]
        examples = iter(self._tokenised(parts) if parts else ())
        found = [None if skip else [next(examples) for _ in own] for own, skip in zip(rendered, hopeless, strict=True)]
        return [None if any(len(example) > self._max_tokens for example in own or ()) else own for own in found]

    def _tokenised(self, parts: list[_Text]) -> list[Example]:
        special = [needs_special_tokens(self._tokenizer, part.text) for part in parts]
        if len(set(special)) > 1:
            return [example for part in parts for example in self._tokenised([part])]
        mark = self._by_offsets if self._tokenizer.is_fast else self._by_prefixes
        examples = []
        for part, (ids, mask) in zip(parts, mark(parts, special[0]), strict=True):
            mask[0] = False  # Nothing predicts it.
            length = np.flatnonzero(mask)[-1] + 1
            images = images_of(part.expansion.with_images(ids))
            examples.append(Example(np.array(ids[:length], np.int32), mask[:length], images))
        return examples

    def _by_offsets(self, parts: list[_Text], special: bool) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each text's ids, and which of them overlap an answer."""
        texts = [part.text for part in parts]
        encoded = self._tokenizer(texts, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        for part, ids, offsets in zip(parts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            starts, stops = np.array(offsets).T
            yield ids, np.any([(stops > start) & (starts < stop) for start, stop in part.answers], axis=0)

    def _by_prefixes(self, parts: list[_Text], special: bool) -> Iterator[tuple[list[int], np.ndarray]]:
        """A slow tokenizer has no offsets. The tokens before a place are those that the text up to there has too."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        for part in parts:
            plain = encode(part.text)
            ids = encode(part.text, add_special_tokens=True) if special else plain
            first = next(index for index in range(len(ids)) if ids[index : index + len(plain)] == plain)
            mask = np.zeros(len(ids), bool)
            for answer in part.answers:
                start, stop = (_shared(plain, encode(part.text[:place])) for place in answer)
                mask[first + start : first + stop] = True
            yield ids, mask

    def _chat(self, conversation: Conversation) -> list[_Text]:
        chat = self._as_chat(conversation)
        for index in conversation.unmarked:
            self._template.check_role(chat, index)
        parts: list[_Text] = []
        for index in conversation.answers:
            prompt, text = self._turn(chat.up_to(index + 1), conversation.started.get(index))
            earlier = parts.pop().answers if parts and prompt.startswith(parts[-1].written) else ()
            start, whole = (Expansion.of(self._tokenizer, one, chat.messages, chat.source) for one in (prompt, text))
            parts.append(_Text(text, whole, (*earlier, (len(start.text), len(whole.text)))))
        return parts

    def _turn(self, chat: Chat, started: Message | None) -> tuple[str, str]:
        """The prompt for the last message, and the text up to the end of that message's turn."""
        template, answer, count = self._template, chat.messages[-1], len(chat.messages)
        if answer.get("tool_responses"):  # Gemma's template writes them within the turn.
            raise InputError(
                f"{chat.source}: message {count} has tool_responses, which would be learnt as the assistant's words; "
                "give each a message of the role tool"
            )
        prompt = template.prompt(replace(chat, messages=[*chat.messages[:-1], *filter(None, [started])]))
        if template.already_applied(chat.up_to(count - 1)) is None:
            text = template.answered(chat)
        elif started or answer.keys() & _NOT_TEXT:
            raise InputError(f"{chat.source}: the prompt has been through a chat template, so its answer must be text")
        else:
            return prompt, prompt + answer["content"] + self._ending(answer)
        if not text.startswith(prompt):
            raise InputError(
                f"{chat.source}: the chat template does not write message {count} straight after the generation "
                f"prompt, which ends in {prompt[-40:]!r}, so the answer's tokens cannot be told apart; set "
                "chat_template_kwargs (such as enable_thinking) to suit the answers, or chat_template to a Jinja file "
                "that does"
            )
        if not (closing := template.turn_end.closing):
            return prompt, text + self._ending(answer)
        # What follows the end of the turn, such as a line break, is not the model's to say.
        ends = (closing, *self._end_tokens) if "tool_calls" in answer else (closing,)
        stops = [at + len(end) for end in ends if (at := text.rfind(end, len(prompt))) >= 0]
        if not stops:
            raise InputError(
                f"{chat.source}: the chat template writes no end to the turn of message {count}, so the model could "
                "not learn to stop; set chat_template to a Jinja file that does"
            )
        return prompt, text[: max(stops)]

    def _ending(self, answer: Message) -> str:
        """Where a template writes no end, as GLM's, the model ends its turn by opening the next message."""
        return self._template.turn_end.closing or self._end_tokens[-1 if "tool_calls" in answer else 0]

    def _plain(self, conversation: Conversation) -> list[_Text]:
        """The prompt as it is, as GRPO gives it, then the completion and the end of the text."""
        if not conversation.answers:
            return []
        if not self._tokenizer.eos_token:
            raise InputError("the tokenizer has no chat template and no eos_token to end an answer; set chat_template")
        chat = self._as_chat(conversation)
        answer = chat.messages[-1]
        is_text = conversation.answers == (1,) and not (conversation.started or answer.keys() & _NOT_TEXT)
        check_plain(chat.up_to(-1) if is_text else chat)
        prompt = chat.messages[0]["content"]
        text = prompt + answer["content"] + self._tokenizer.eos_token
        return [_Text(text, Expansion(text), ((len(prompt), len(text)),))]

    def _as_chat(self, conversation: Conversation) -> Chat:
        messages = self._template.without_ends(conversation.messages)
        variables = {**self._variables, **conversation.chat_template_kwargs}
        return Chat(messages, conversation.source, unlisted(conversation.tools, messages), variables)
