"""A model's chat format: where its turns end, and how it marks reasoning and tool calls.

The format is read off the model's own chat template, by rendering trial conversations with placeholders for content.
`tokenizer.parse_response` cannot do this: it needs a response template, which few tokenizers have.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from forge.environments import Reply, ToolCall
from forge.errors import InputError

_QUESTION, _ANSWER, _THOUGHT, _NEXT, _TOOL = "FORGE7ASK", "FORGE7ANSWER", "FORGE7THOUGHT", "FORGE7NEXT", "FORGE7TOOL"
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_REASONED = _ANSWERED | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_CALL = {"id": "call00001", "type": "function", "function": {"name": _TOOL, "arguments": {"value": _ANSWER}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": _TOOL, "tool_call_id": _CALL["id"], "content": _NEXT}

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_CALL_TAG = "<tool_call>"
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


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
        """`stop_ids` are the model's own. A reply has no special tokens but `<think>`'s and those in `visible`."""
        self._tokenizer = self.tokenizer = tokenizer
        self.variables = variables or {}
        self._trials = trials = _Trials(tokenizer, variables)
        self._end = trials.turn_end()
        self.stop_ids = frozenset((*stop_ids, *self._end.token_ids))
        self.stop_strings = (self._end.text,) if self._end.text else ()
        self._generation_prompt = trials.render(add_generation_prompt=True)
        self._call_tags = {_CALL_TAG, *trials.call_tags()}
        self._styles = trials.reasoning_styles()
        patterns = [self._pattern(text) for style in self._styles for text in (style.opening, style.closing)]
        self._delimiter = re.compile("|".join(f"({pattern})" for pattern in patterns))

        def special(texts: Collection[str]) -> set[str]:
            return {marker for text in texts for marker in trials.markers(text)} & trials.special

        shown = special([*astuple(_THINK), *visible])
        # These are decoded to find the parts of a reply, and taken out afterwards.
        self._structural = special([*self._call_tags, *(text for one in self._styles for text in astuple(one))]) - shown
        self._hidden_ids = frozenset(tokenizer.convert_tokens_to_ids([*trials.special - self._structural - shown]))

    def open_reasoning(self, prompt_ids: Sequence[int]) -> Delimiters | None:
        """The delimiters of the reasoning that a prompt leaves open, by its template or by a started turn."""
        prompt = self._tokenizer.decode(list(prompt_ids))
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

    def read(self, token_ids: Sequence[int], opened: Delimiters | None = None, tools: Collection[str] = ()) -> Reply:
        """The parts of a sampled turn. `opened` is its prompt's `open_reasoning`, and `tools` are those on offer."""
        # The stop token is trained, but it is no part of the answer.
        if token_ids and token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        text = self._tokenizer.decode([token for token in token_ids if token not in self._hidden_ids])
        if self._end.text:
            text = text.partition(self._end.text)[0]
        whole, thoughts, answer = self._split(text, opened)
        for marker in reversed(self._trials.markers(self._end.closing)):
            answer = answer.removesuffix(marker)
        return Reply(
            self._cleaned(whole),
            self._cleaned(answer),
            "\n".join(self._cleaned(thought).strip() for thought in thoughts).strip(),
            tuple(self.find_calls(answer, tools)) if tools else (),
        )

    def _split(self, text: str, opened: Delimiters | None) -> tuple[str, list[str], str]:
        """The whole text, each stretch of reasoning, and the answer: what follows the last, if that is closed."""
        whole, thoughts, done, closed = "", [], 0, False
        for match in self._delimiter.finditer(text):
            index, closes = divmod((match.lastindex or 1) - 1, 2)
            if opened and (self._styles[index] != opened or not closes):
                continue
            before, done = text[done : match.start()], match.end()
            thoughts += [before] * (opened is not None)
            opened, closed = None if closes else self._styles[index], True
            # Delimiters that would vanish with the special tokens are written as the usual tags.
            vanishes = self._cleaned(match[0]) != match[0]
            whole += before + (astuple(_THINK)[closes] if vanishes else match[0])
        rest = text[done:]
        if opened:
            return whole + rest, [*thoughts, rest], ""
        for header in filter(None, (style.answer_header for style in self._styles)):
            if found := re.match(rf"\s*{self._pattern(header)}", rest):
                rest = rest[found.end() :]
            elif closed and header.startswith(rest.strip()):  # Truncated within the header.
                rest = ""
        return whole + rest, thoughts, rest.lstrip("\r\n") if closed else rest

    def _pattern(self, delimiter: str) -> str:
        """A header may have more before its last marker, as gpt-oss's has a recipient or a content type."""
        head, last, tail = delimiter.rpartition((self._trials.markers(delimiter) or [delimiter])[-1])
        more = r"\b.{0,80}?" if head[-1:].isalnum() and not tail else ""
        return re.escape(head) + more + re.escape(last + tail)

    def _cleaned(self, text: str) -> str:
        for marker in self._structural:
            text = text.replace(marker, "")
        return text

    def find_calls(self, answer: str, tools: Collection[str]) -> list[ToolCall]:
        """The tool calls in an answer. A call's tag with nothing readable in it is a call without a name."""
        outside, *tagged = re.split("|".join(map(re.escape, self._call_tags)), answer)
        calls = [*_untagged_calls(outside, tools)]
        for text in tagged:
            inside, _, outside = text.partition("</tool_call>")
            calls += [_call(found) for found, _, _ in _objects(inside) if _is_call(found)] or [ToolCall("", None)]
            calls += _untagged_calls(outside, tools)
        return calls

    def offers(self, schemas: list[dict[str, Any]]) -> bool:
        """Whether the template writes tools into the prompt."""
        return schemas[0]["function"]["name"] in self._trials.write([], tools=schemas)

    def reads_own_calls(self, schemas: list[dict[str, Any]]) -> bool:
        """Whether `find_calls` reads a call as the template writes it, if it writes one."""
        call = ToolCall(schemas[0]["function"]["name"], {"value": _ANSWER})
        text = self._trials.write([_CALLED | {"tool_calls": [_CALL | {"function": asdict(call)}]}], tools=schemas)
        return _ANSWER not in text or call in self.find_calls(text.partition(_QUESTION)[2], [call.name])

    def between_turns(
        self, turn_ids: Sequence[int], messages: Sequence[dict[str, Any]], **options: Any
    ) -> tuple[int, ...]:
        """The ids from just after a sampled turn, through `messages`, to where the model speaks again.

        Earlier turns are never rendered again: their sampled ids stay as they are, though a template may rewrite them.
        """
        # Templates may trim or quote a message, so it is a placeholder in the last one that is looked for.
        marked = self._trials.write([_ANSWERED, *messages[:-1], messages[-1] | {"content": _NEXT}], **options)
        if _ANSWER not in marked or _NEXT not in marked:
            raise InputError(f"the chat template drops earlier turns, or messages of the role {messages[-1]['role']}")
        text = self._trials.write([_ANSWERED, *messages], add_generation_prompt=True, **options).partition(_ANSWER)[2]
        said = self._already_said(turn_ids, text)
        # A tokenizer may put a space before a text, so the rest is encoded after what precedes it.
        ids, known = (self._encode(_ANSWER + part) for part in (text, text[:said]))
        return tuple(ids[len(known) :] if ids[: len(known)] == known else self._encode(text[said:]))

    def _already_said(self, turn_ids: Sequence[int], text: str) -> int:
        """The length of the start of `text`, which closes a turn, that the model has sampled itself."""
        ends = self._trials.markers(self._end.closing)
        spans = self._trials.spans(text)
        closing = spans[: len(ends)][-1][1] if ends and spans else 0
        if turn_ids and turn_ids[-1] in self.stop_ids:
            stop = self._tokenizer.decode([turn_ids[-1]])
            if stop and (stop in text[:closing] or text.lstrip().startswith(stop)):
                return text.index(stop) + len(stop)
            # The format may have several ends, as gpt-oss's and Llama's have. Any other stop token is none of them.
            named = stop not in text and stop in str(self._tokenizer.chat_template)
            return closing if named or turn_ids[-1] in self._end.token_ids else 0
        # A stop string may be, or reach into, what the template writes next.
        tail = self._tokenizer.decode(list(turn_ids[-64:]))
        cuts = (cut for cut in range(len(tail), 0, -1) if cut <= len(text) and tail.endswith(text[:cut]))
        said = next((cut for cut in cuts if not any(start < cut < stop for start, stop in spans)), 0)
        return max(said, closing) if self._end.text and self._end.text in tail else said

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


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
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._variables | options)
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

    def call_tags(self) -> list[str]:
        """The marker with which the template starts tool calls, if it has one."""
        before, called, _ = self.render(_CALLED).partition(_TOOL)
        usual = {*self.markers(self.render(_ANSWERED) + self.render(_REASONED)), *astuple(_THINK)}
        return [one for one in self.markers(before) if called and one not in usual][:1]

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


def _untagged_calls(text: str, tools: Collection[str]) -> Iterator[ToolCall]:
    """JSON may be the answer itself, so it must be just a call of a tool on offer, and not quoted in a sentence."""
    for found, start, stop in _objects(text):
        if _is_call(found) and found["name"] in tools and found.keys() <= _CALL_KEYS:
            before, after = text[:start].rpartition("\n")[2], text[stop:].partition("\n")[0]
            if not (re.search(r"\w[ :`]*$", before[-80:]) and re.match(r"[ ,.`]*\w", after)):
                yield _call(found)


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each outermost JSON object, with where it starts and stops. Calls are taken out of OpenAI's wrappers."""
    stop = 0
    for match in re.finditer(r'\{\s*"', text):
        if match.start() >= stop:
            with suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, match.start())
                if _is_call(found) or not found.keys() & {"function", "function_call", "tool_call", "tool_calls"}:
                    stop = end
                    yield found, match.start(), end


def _is_call(found: dict[str, Any]) -> bool:
    return isinstance(found.get("name"), str) and ("arguments" in found or "parameters" in found)


def _call(found: dict[str, Any]) -> ToolCall:
    arguments = found["arguments" if "arguments" in found else "parameters"]
    with suppress(ValueError, TypeError, RecursionError):  # Models that learnt from OpenAI's API write it as a string.
        arguments = json.loads(arguments)
    return ToolCall(found["name"], arguments)
