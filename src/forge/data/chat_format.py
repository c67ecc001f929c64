"""A model's chat format: where its turns end, and how it marks reasoning.

The format is read off the model's own chat template, by rendering trial conversations with placeholders for content.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from forge.data.processor import Expansion, apply_template
from forge.environments import Reply
from forge.errors import InputError

_QUESTION, _ANSWER, _THOUGHT, _NEXT, _TOOL = "FORGE7ASK", "FORGE7ANSWER", "FORGE7THOUGHT", "FORGE7NEXT", "FORGE7TOOL"
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_REASONED = _ANSWERED | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_CALL = {"id": "call00001", "type": "function", "function": {"name": _TOOL, "arguments": {"value": _ANSWER}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": _TOOL, "tool_call_id": _CALL["id"], "content": _NEXT}

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class TurnEnd:
    """How a chat template ends the assistant's turn."""

    closing: str = ""
    """What the model says after its answer, up to and with the end. Empty if the template writes no end."""
    token_ids: tuple[int, ...] = ()
    """The tokens at which a turn is over, the one for an answer first.

    Where the template writes no end, as GLM's, they are those that open the next message.
    """
    text: str | None = None
    """The tag that ends a turn, where the tokenizer has no token for it."""


@dataclass(frozen=True)
class Delimiters:
    """What stands around reasoning."""

    opening: str
    closing: str
    answer_header: str = ""
    """What starts the answer, in a format that writes it as a message of its own."""


@dataclass(frozen=True)
class Parts:
    """The text of a turn, taken apart at its reasoning."""

    whole: str
    thoughts: list[str]
    answer: str
    """What follows the last reasoning, if that is closed."""
    spoken: str
    """Where tool calls may be: the answer, and in a format with several messages a turn, those before it too."""
    unspoken: str
    """The rest, with its delimiters."""


_THINK = Delimiters("<think>", "</think>")
# Many templates never write reasoning, though their models do, so trials cannot find these.
_KNOWN = (
    Delimiters("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    Delimiters("<|channel>thought", "<channel|>"),
    Delimiters("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>"),
    Delimiters("[THINK]", "[/THINK]"),
    Delimiters("<seed:think>", "</seed:think>"),
    Delimiters("<thought>", "</thought>"),
    Delimiters("◁think▷", "◁/think▷"),
)


class ChatFormat:
    """Reads the turns that a model samples, and writes what comes between them."""

    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any] | None = None,
        *,
        stop_ids: Collection[int] = (),
        visible: Collection[str] = (),
        parser: str | None = None,
    ) -> None:
        """`stop_ids` are the model's own. A reply has no special tokens but `<think>`'s and those in `visible`.

        `parser` is the config's `tool_parser`.
        """
        self.tokenizer, self.variables, self.parser = tokenizer, variables or {}, parser
        self._trials = trials = _Trials(tokenizer, variables)
        self.special, self.markers = frozenset(trials.special), trials.markers
        self._end = trials.turn_end()
        self.stop_ids = frozenset((*stop_ids, *self._end.token_ids))
        self.stop_strings = (self._end.text,) if self._end.text else ()
        self._generation_prompt = trials.render(add_generation_prompt=True)
        ends = (*tokenizer.convert_ids_to_tokens(list(self._end.token_ids)), *self.stop_strings)
        self._any_end = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._styles = trials.reasoning_styles()
        patterns = [self._pattern(text) for style in self._styles for text in (style.opening, style.closing)]
        self._delimiter = re.compile("|".join(f"({pattern})" for pattern in patterns))

        def special(texts: Collection[str]) -> set[str]:
            return {marker for text in texts for marker in trials.markers(text)} & trials.special

        self._shown = special([*astuple(_THINK), *visible])
        # These are decoded to find the parts of a reply, and taken out afterwards.
        self._structural = special([text for one in self._styles for text in astuple(one)]) - self._shown
        hidden = [*trials.special - self._structural - self._shown]
        self._hidden = dict(zip(tokenizer.convert_tokens_to_ids(hidden), hidden, strict=True))

    def special_in(self, text: str) -> frozenset[str]:
        return frozenset(token for token in self.special if token in text)

    def open_reasoning(self, prompt_ids: Sequence[int]) -> Delimiters | None:
        """The delimiters of the reasoning that a prompt leaves open, by its template or by a started turn."""
        return self.opened_by(self.tokenizer.decode(list(prompt_ids)))

    def opened_by(self, prompt: str) -> Delimiters | None:
        """As `open_reasoning`, from the prompt's text."""
        for style in self._styles:
            _, opening, rest = prompt.rpartition(style.opening)
            if not opening or style.closing in rest:
                continue
            # A message that only names the tag is followed by its own end, and by the start of the assistant's turn.
            # With no template that start is empty, so the tag must end the prompt.
            start = self._generation_prompt.partition(style.opening)[0].strip()
            followers = {
                start,
                *self._trials.markers(start),
                *self._trials.special.intersection(self._trials.markers(rest)),
            }
            if not rest.strip() or not any(text in rest for text in followers):
                return style
        return None

    def read(self, token_ids: Sequence[int], opened: Delimiters | None = None) -> Reply:
        """The parts of a sampled turn. `opened` is its prompt's `open_reasoning`."""
        parts = self.parts(self.decode(token_ids), opened)
        reasoning = "\n".join(self.cleaned(thought).strip() for thought in parts.thoughts).strip()
        return Reply(self.cleaned(parts.whole), self.cleaned(parts.answer), reasoning)

    def decode(self, token_ids: Sequence[int], kept: Collection[str] = ()) -> str:
        """A sampled turn's text, with those special tokens that mark its reasoning or are `kept`."""
        # The stop token is trained, but it is no part of the answer.
        if token_ids and token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        text = self.tokenizer.decode([one for one in token_ids if one not in self._hidden or self._hidden[one] in kept])
        return text.partition(self._end.text)[0] if self._end.text else text

    def parts(self, text: str, opened: Delimiters | None = None) -> Parts:
        whole, thoughts, done, closed = "", [], 0, False
        spoken = unspoken = ""
        for match in self._delimiter.finditer(text):
            index, closes = divmod((match.lastindex or 1) - 1, 2)
            if opened and (self._styles[index] != opened or not closes):
                continue
            before, done = text[done : match.start()], match.end()
            if self._styles[index].answer_header and closes and not opened:
                spoken += before + match[0]
            else:
                unspoken += before + match[0]
            thoughts += [before] * (opened is not None)
            opened, closed = None if closes else self._styles[index], True
            # Delimiters that would vanish with the special tokens are written as the usual tags.
            vanishes = self.cleaned(match[0]) != match[0]
            whole += before + (astuple(_THINK)[closes] if vanishes else match[0])
        rest = text[done:]
        if opened:
            return Parts(whole + rest, [*thoughts, rest], "", spoken, unspoken + rest)
        for header in filter(None, (style.answer_header for style in self._styles)):
            if found := re.match(rf"\s*{self._pattern(header)}", rest):
                rest = rest[found.end() :]
            elif closed and header.startswith(rest.strip()):  # Truncated within the header.
                rest = ""
        answer = rest.lstrip("\r\n") if closed else rest
        unspoken += rest.removesuffix(answer)
        for marker in reversed(self._trials.markers(self._end.closing)):
            answer = answer.removesuffix(marker)
        return Parts(whole + rest, thoughts, answer, spoken + answer, unspoken)

    def _pattern(self, delimiter: str) -> str:
        """A header may have more before its last marker, as gpt-oss's has a recipient or a content type."""
        head, last, tail = delimiter.rpartition((self._trials.markers(delimiter) or [delimiter])[-1])
        more = r"\b.{0,80}?" if head[-1:].isalnum() and not tail else ""
        return re.escape(head) + more + re.escape(last + tail)

    def cleaned(self, text: str, kept: Collection[str] = ()) -> str:
        """The text without the special tokens that `decode` left in it."""
        for marker in {*self._structural, *kept} - self._shown:
            text = text.replace(marker, "")
        return text

    def first_turn(self, text: str) -> str:
        """The start of a template's text, up to where sampling would stop."""
        return self._any_end.split(text, maxsplit=1)[0]

    def after_turn(
        self, turn_ids: Sequence[int], text: str, says_the_same: Callable[[str], bool]
    ) -> tuple[int, ...] | None:
        """The ids of what follows a sampled turn in a template's `text`, or None if that starts with another turn.

        `says_the_same` judges a turn that is not the sampled one to the letter.
        """
        sampled = self.tokenizer.decode(list(turn_ids))
        stop = self.tokenizer.decode(list(turn_ids[-1:])) if turn_ids and turn_ids[-1] in self.stop_ids else ""
        is_named = stop in self.special and stop in str(self.tokenizer.chat_template)
        is_own = bool(is_named or self._any_end.fullmatch(stop))
        if is_own and text.startswith(sampled):
            return self._encode_after(stop + text[len(sampled) :], len(stop))
        if not (end := self._any_end.search(text)):  # A template may end turns with plain text.
            said = sampled.removesuffix(stop)
            is_shown = not is_own and not self._end.token_ids and text.startswith(said)
            return self._encode_after(text[len(said) :], 0) if is_shown else None
        # Some end only the last turn with the token that the model samples, as gpt-oss's and Olmo's do.
        if (is_own and end[0] != stop) or not says_the_same(text[: end.start()]):
            return None
        closes = self._end.closing and text.endswith(self._end.closing, 0, end.end())
        rest = text[end.end() - len(self._end.closing) if closes else end.start() :]
        return self._encode_after(rest, self._already_said(turn_ids, rest))

    def between_turns(
        self, turn_ids: Sequence[int], messages: Sequence[dict[str, Any]], **options: Any
    ) -> tuple[int, ...]:
        """The ids from just after a sampled turn, through `messages`, to where the model speaks again.

        Earlier turns are never rendered again: their sampled ids stay as they are, though a template may rewrite them.
        """
        # Templates may trim or quote a message, so it is a placeholder in the last one that is looked for.
        last = {key: value for key, value in messages[-1].items() if key != "images"} | {"content": _NEXT}
        marked = self._trials.write([_ANSWERED, *messages[:-1], last], **options)
        if _ANSWER not in marked or _NEXT not in marked:
            raise InputError(f"the chat template drops earlier turns, or messages of the role {messages[-1]['role']}")
        text = self._trials.write([_ANSWERED, *messages], add_generation_prompt=True, **options).partition(_ANSWER)[2]
        expansion = Expansion.of(self.tokenizer, text, [*messages], "the messages")
        return expansion.with_images(self._encode_after(expansion.text, self._already_said(turn_ids, text)))

    def _encode_after(self, text: str, said: int) -> tuple[int, ...]:
        """The ids of `text[said:]`. A tokenizer may put a space before a text, so they are encoded after others."""
        ids, known = (self._encode(_ANSWER + part) for part in (text, text[:said]))
        return tuple(ids[len(known) :] if ids[: len(known)] == known else self._encode(text[said:]))

    def _already_said(self, turn_ids: Sequence[int], text: str) -> int:
        """The length of the start of `text`, which closes a turn, that the model has sampled itself."""
        ends = self._trials.markers(self._end.closing)
        spans = self._trials.spans(text)
        closing = spans[: len(ends)][-1][1] if ends and spans else 0
        if turn_ids and turn_ids[-1] in self.stop_ids:
            stop = self.tokenizer.decode([turn_ids[-1]])
            if stop and (stop in text[:closing] or text.lstrip().startswith(stop)):
                return text.index(stop) + len(stop)
            # The format may have several ends, as gpt-oss's and Llama's have. Any other stop token is none of them.
            named = stop not in text and stop in str(self.tokenizer.chat_template)
            return closing if named or turn_ids[-1] in self._end.token_ids else 0
        # A stop string may be, or reach into, what the template writes next.
        tail = self.tokenizer.decode(list(turn_ids[-64:]))
        cuts = (cut for cut in range(len(tail), 0, -1) if cut <= len(text) and tail.endswith(text[:cut]))
        said = next((cut for cut in cuts if not any(start < cut < stop for start, stop in spans)), 0)
        return max(said, closing) if self._end.text and self._end.text in tail else said

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def find_turn_end(tokenizer: Any, variables: dict[str, Any] | None = None) -> TurnEnd:
    """How the tokenizer's chat template, given these variables, ends the assistant's turn. It never raises."""
    return _Trials(tokenizer, variables).turn_end()


class _Trials:
    """Renders trial conversations, and reads the format off their markers: added tokens, and text shaped as a tag."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any] | None) -> None:
        self._tokenizer, self._variables = tokenizer, variables or {}
        tokens = tokenizer.added_tokens_decoder.values()
        self._added = {token.content for token in tokens if token.content.strip()}
        self.special = {token.content for token in tokens if token.special} | {*tokenizer.all_special_tokens}
        # Thousands of added tokens in one pattern would be slow, and nearly all are tags.
        others = sorted((token for token in self._added if not re.fullmatch(_TAG, token)), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, others), _TAG]))

    def markers(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def spans(self, text: str) -> list[tuple[int, int]]:
        return [match.span() for match in self._marker.finditer(text)]

    def write(self, messages: Sequence[dict[str, Any]], **options: Any) -> str:
        """The whole text of a user's question and then `messages`."""
        return self._apply([_ASKED, *messages], self._takes_parts, **options)

    def render(self, *messages: dict[str, Any], **options: Any) -> str:
        """What follows the question, or nothing if the template cannot write these messages."""
        for system in ([], [{"role": "system", "content": "."}]):
            with suppress(InputError):
                if _QUESTION in (text := self._apply([*system, _ASKED, *messages], self._takes_parts, **options)):
                    return text.rpartition(_QUESTION)[2]
        return ""

    def _apply(self, messages: list[dict[str, Any]], as_parts: bool, **options: Any) -> str:
        if as_parts:
            messages = [
                one if "images" in one else one | {"content": [{"type": "text", "text": one["content"]}]}
                for one in messages
            ]
        try:
            return apply_template(self._tokenizer, messages, **self._variables | options)
        except Exception as error:  # A template is a program, and can raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(f"the chat template fails on turns of {roles}: {error}") from None

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of vision models may read content only as a list of parts."""
        for as_parts in (False, True):
            with suppress(InputError):
                if _ANSWER in self._apply([_ASKED, _ANSWERED], as_parts):
                    return as_parts
        return False

    def turn_end(self) -> TurnEnd:
        prompt = self.render(add_generation_prompt=True)
        last, earlier = self._after(_ANSWERED, {"role": "user", "content": _NEXT})
        last_call, earlier_call = self._after(_CALLED, _RESULT)
        if last == prompt and self.markers(last):  # The template opens the next turn unasked.
            last = last[: self.spans(last)[0][1]]
        if not self.markers(last):
            openers = [*self.markers(earlier)[:1], *self.markers(earlier_call.removeprefix(last_call))[:1]]
            return TurnEnd(last.rstrip(), self._ids([one for one in openers if one in self.special]))

        # Only what ends every answer counts: Phi's template adds an eos token after the last.
        pairs = zip(self.markers(last), self.markers(earlier), strict=False)
        shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        markers = shared or self.markers(last)
        markers = [one for one in markers if self._ids([one])] or markers
        end = self._tokenizer.eos_token if self._tokenizer.eos_token in markers else markers[-1]
        closing = last[: last.index(end) + len(end)]
        if not self._ids([end]):
            return TurnEnd(closing, text=end)

        others = [] if end in last_call else self.markers(last_call)[-1:]
        # Earlier turns may end with another token. Where an answer has a header, as gpt-oss's, that token ends each
        # message within a turn too.
        if not shared and not self.markers(self._answer_header()):
            others += self.markers(earlier)[:1]
        return TurnEnd(closing, self._ids([end, *(one for one in others if one in self.special)]))

    def reasoning_styles(self) -> list[Delimiters]:
        """The template's own, known ones that it or the vocabulary names, and `<think>`, which any model may use."""
        names = self._added | {*self.markers(template := str(self._tokenizer.chat_template))}
        styles = [one for one in _KNOWN if one.opening in template or names & {*self.markers(one.opening)[:1]}]
        styles.append(_THINK)
        head, _, rest = self.render(_REASONED).partition(_THOUGHT)
        between, answered, _ = rest.partition(_ANSWER)
        prompt, header = self.render(add_generation_prompt=True), self._answer_header()
        opening = head.removeprefix(prompt).strip() if head.startswith(prompt) else ""
        if not opening and self.markers(head):  # The generation prompt has opened it, or an empty one.
            opening = head[self.spans(head)[-1][0] :].strip()
        if header == between.strip() or not between.strip().endswith(header):
            header = ""
        closing = between.strip().removesuffix(header).strip()
        plain = self.render(_ANSWERED).partition(_ANSWER)[0]
        is_new = not any(one.opening in opening for one in styles)
        if answered and opening and closing and is_new and (opening not in plain or closing in plain):
            styles.insert(0, Delimiters(opening, closing, header))
        return styles

    def _after(self, turn: dict[str, Any], follower: dict[str, Any]) -> tuple[str, str]:
        """What follows the turn's content when it is the last, and when `follower` comes next."""
        earlier = self.render(turn, follower).partition(_ANSWER)[2].partition(_NEXT)[0]
        return self.render(turn).partition(_ANSWER)[2], earlier

    def _answer_header(self) -> str:
        """What the template writes between the generation prompt and an answer."""
        prompt, head = self.render(add_generation_prompt=True), self.render(_ANSWERED).partition(_ANSWER)[0]
        return head.removeprefix(prompt).strip() if head.startswith(prompt) else ""

    def _ids(self, markers: list[str]) -> tuple[int, ...]:
        """The ids of those markers that are one token."""
        ids = dict(zip(markers, self._tokenizer.convert_tokens_to_ids(markers), strict=True))
        name = self._tokenizer.convert_ids_to_tokens
        return tuple(index for marker, index in ids.items() if index is not None and name(index) == marker)
