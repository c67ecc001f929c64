"""The syntaxes in which models write tool calls, and a reader for each.

transformers' `parse_response` does the parsing. It bundles response templates for few models, and chooses them by model
type, so each `Syntax` here makes one. It gets one call at a time, since it gives up a whole turn for one bad call.
"""

import ast
import json
import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any

from forge.data.records import decoded
from forge.data.templating import tool_name
from forge.environments import ToolCall

Schemas = list[dict[str, Any]]


@dataclass(frozen=True)
class Piece:
    """A stretch of an answer: plain text, or the text of some calls. A malformed call has None for its arguments."""

    text: str
    calls: tuple[ToolCall, ...] = ()


CallReader = Callable[[str, Schemas], list[Piece]]

_MALFORMED = ToolCall("", None)
_NAME = r"(?P<name>[\w.-]+)"
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_ONLY_WRAPPING = re.compile(r'(?:[\s\[\]{},:]|```(?:json)?|"(?:type|function|function_call|tool_calls?)")*')
_STRING_OR_CALLEE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.-])([\w.-]+)(?=\()""", re.DOTALL)


@dataclass(frozen=True)
class Syntax:
    """A call is `start`, `head`, its arguments and `end`. All of these are regular expressions."""

    start: str
    """What shows that the model means to call a tool."""
    head: str
    end: str
    framing: str = "(?!)"
    """What else the format writes around calls."""
    argument: str = ""
    """One argument, with the groups `key` and `value`, where the arguments are not JSON."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further keys of the response template's field."""

    def __call__(self, text: str, tools: Schemas) -> list[Piece]:
        pieces, done = [], 0
        for match in re.finditer(rf"(?:{self.start})(?P<body>.*?)(?:(?P<end>{self.end})|\Z)", text, re.DOTALL):
            head = re.match(self.head, match["body"])
            calls = [ToolCall(head.groupdict().get("name", "") if head else "", None)]
            if head and match["end"] is not None:
                with suppress(Exception):  # What a model writes can make a parser raise anything.
                    calls = self._parse(head, tools) or calls
            pieces += [Piece(re.sub(self.framing, "", text[done : match.start()])), Piece(match[0], tuple(calls))]
            done = match.end()
        return [*pieces, Piece(re.sub(self.framing, "", text[done:]))]

    def _parse(self, head: re.Match[str], tools: Schemas) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        call = {"function": {"name": "{name}", "arguments": "{content}"}}
        spec = {"open_pattern": self.head, "content": "json", "transform": call} | self.options
        if self.argument:
            # The library would skip an argument that is not closed.
            if re.sub(self.argument, "", head.string[head.end() :], flags=re.DOTALL).strip():
                return []
            spec |= {"content": "xml-inline", "content_args": {"tag_pattern": self.argument}}
        template = {"start_anchor": "\0", "fields": {"call": spec}}
        # Such arguments are all text, and the tool's schema says which are to be something else.
        types = _types(head["name"], tools) if self.argument else {}
        typed = {"name": head["name"], "parameters": {"properties": {key: {"type": types[key]} for key in types}}}
        found = parse_response(head.string, template, prefix="", tools=[typed])["call"]["function"]
        for key, kinds in types.items():  # Qwen3-Coder's first template writes these in Python's notation.
            if {"object", "array"} & {*kinds} and isinstance(
                value := decoded(found["arguments"].get(key)), dict | list
            ):
                found["arguments"][key] = value
        return [ToolCall(found["name"], found["arguments"], head.groupdict("").get("id", ""))]


class _PythonSyntax(Syntax):
    """Calls as Python writes them, which `ast` reads: transformers 5.17 cannot."""

    def _parse(self, head: re.Match[str], tools: Schemas) -> list[ToolCall]:
        # A tool's name may have a hyphen, so it is quoted. Some templates leave the line breaks in a string.
        source = _STRING_OR_CALLEE.sub(lambda m: repr(m[1]) if m[1] else m[0].replace("\n", r"\n"), head.string.strip())
        with warnings.catch_warnings(action="ignore"):
            lines = [getattr(line, "value", line) for line in _JsonConstants().visit(ast.parse(source)).body]
        calls = []
        for node in (node for line in lines for node in (line.elts if isinstance(line, ast.List) else [line])):
            if not isinstance(node, ast.Call) or node.args or not all(one.arg for one in node.keywords):
                return []
            arguments = {one.arg: ast.literal_eval(one.value) for one in node.keywords}
            calls.append(ToolCall(str(ast.literal_eval(node.func)), arguments))
        return calls


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _tagged(opening: str, closing: str, padding: str = "") -> str:
    """The pattern of an argument, whose value does not reach into the next one."""
    return f"{opening}{padding}(?P<value>(?:(?!{opening.replace('?P<key>', '')}).)*?){padding}{closing}"


_SPACE = r"(?:\w+:|｜DSML｜ ?)?"
_NEXT_MESSAGE = r"<\|(?:end|eom)\|><\|start\|>assistant"
PYTHON_LIST = _PythonSyntax(r"<\|tool_call_start\|>", "", r"<\|tool_call_end\|>")  # LFM
SYNTAXES = (
    Syntax(  # Qwen3.5, Qwen3-Coder, Nemotron
        r"<(?:\w+:)?tool_call>|(?=<function=)",
        rf"\s*<function={_NAME}>",
        r"</function>(?:\s*</(?:\w+:)?tool_call>)?|</(?:\w+:)?tool_call>",
        argument=_tagged(r"<parameter=(?P<key>[^<>\n]+)>", "</parameter>", r"\n?"),
    ),
    Syntax(  # GLM, Laguna
        "<tool_call>",
        rf"\s*{_NAME}",
        "</tool_call>",
        argument=_tagged(r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>", "</arg_value>"),
    ),
    Syntax(  # DeepSeek-V4, Muse
        rf"<{_SPACE}invoke\b",
        rf' name="{_NAME}">',
        rf"</{_SPACE}invoke>",
        rf"</?{_SPACE}(?:function_|tool_)?calls?>|{_NEXT_MESSAGE}| ?to=[\w.-]+<\|message\|>",
        _tagged(rf'<{_SPACE}parameter name="(?P<key>[^"]+)"[^<>]*>', rf"</{_SPACE}parameter>"),
    ),
    Syntax(  # DeepSeek-V3 and V3.1
        "<｜tool▁call▁begin｜>",
        rf"(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\n```json)",
        "(?:```)?<｜tool▁call▁end｜>",
        "<｜tool▁calls▁(?:begin|end)｜>",
    ),
    Syntax(  # gpt-oss, whose recipient may come before the channel or after it
        r"(?:<\|channel\|>\w+)? ?to=functions\.",
        rf"{_NAME}[^{{]*?<\|message\|>",
        r"<\|call\|>|(?=<\|end\|>)|\Z",
        rf"{_NEXT_MESSAGE}|<\|channel\|>\w+<\|message\|>",
    ),
    Syntax(  # Gemma 4
        r"<\|tool_call>",
        f"call:{_NAME}",
        r"<tool_call\|>",
        options={"content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
    ),
    Syntax(r"\[TOOL_CALLS\]", rf"{_NAME}(?:\[CALL_ID\](?P<id>\w+))?\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z"),  # Mistral
    Syntax(  # Kimi
        r"<\|tool_call_begin\|>",
        rf"\s*(?P<id>functions\.{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
        r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    Syntax(  # Inkling
        r"(?<![\w.-])(?=[\w.-]*<\|content_invoke_tool_json\|>)",
        rf"{_NAME}<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>|\Z",
        r"<\|(?:end_message|message_model|content_text)\|>",
        options={"transform": {"function": {"name": "{content.name}", "arguments": "{content.args}"}}},
    ),
    PYTHON_LIST,
    _PythonSyntax("<function_calls>", "", "</function_calls>"),  # Olmo 3
)


@dataclass(frozen=True)
class JsonCalls:
    """Reads JSON objects with a name and arguments, after a tag or with none: Qwen2.5, Qwen3, Llama 3 and others."""

    openings: tuple[str, ...] = ("<tool_call>",)
    closings: tuple[str, ...] = ("</tool_call>",)

    def __call__(self, text: str, tools: Schemas) -> list[Piece]:
        names = [*map(tool_name, tools)]
        outside, *tagged = re.split(f"(?={'|'.join(map(re.escape, self.openings))})", text)
        pieces = _untagged(outside, names)
        for part in tagged:
            end = min((part.index(one) + len(one) for one in self.closings if one in part), default=len(part))
            calls = [_call(found) for found, _, _ in _objects(part[:end]) if _is_call(found)]
            pieces += [Piece(part[:end], tuple(calls or [_MALFORMED])), *_untagged(part[end:], names)]
        return pieces


def parser_reader(parser: Callable[[str, Schemas], Any]) -> CallReader:
    """A reader from a user's parser, which returns the text without its calls, and the calls."""

    def read(text: str, tools: Schemas) -> list[Piece]:
        try:
            content, calls = parser(text, tools)
            found = tuple(ToolCall(str(call["name"]), call["arguments"]) for call in calls)
            return [Piece("" + (content or "")), Piece("", found)]
        except Exception as error:  # What a model writes can make a parser raise anything.
            why = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
            return [Piece(text, (ToolCall("", None, error=why),))]

    return read


def response_template_reader(tokenizer: Any) -> CallReader:
    """A reader from the response template that came with the tokenizer."""

    def parse(text: str, tools: Schemas) -> tuple[str, list[dict[str, Any]]]:
        message = tokenizer.parse_response(text, prefix="", tools=tools)
        return message.get("content"), [call["function"] for call in message.get("tool_calls", ())]

    return parser_reader(parse)


def _types(name: str, tools: Schemas) -> dict[str, list[str]]:
    """The JSON types to try for each parameter of a tool. One that may be text stays text, unless it is null."""
    named = (tool.get("function", tool) for tool in tools if tool_name(tool) == name)
    root = next(named, dict[str, Any]()).get("parameters") or {}

    def kinds(schema: Any) -> list[str]:
        if not isinstance(schema, dict):
            return []
        if "$ref" in schema:  # As pydantic gives a model or an enum. transformers 5.27 does not follow it.
            return kinds(reduce(operator.getitem, schema["$ref"].split("/")[1:], root))
        own = schema.get("type", [])
        choices = (one for key in ("anyOf", "oneOf", "allOf") for one in schema.get(key, ()))
        return [
            *([own] if isinstance(own, str) else own),
            *chain(*map(kinds, choices)),
            *["null"] * bool(schema.get("nullable")),
        ]

    found = {key: kinds(schema) for key, schema in (root.get("properties") or {}).items()}
    return {key: ["null"] * ("null" in own) if "string" in own else own for key, own in found.items()}


def _untagged(text: str, tools: Collection[str]) -> list[Piece]:
    """JSON may be the answer itself, so it must be just a call of a tool on offer, and not quoted in a sentence."""
    pieces, done = [], 0
    for found, start, stop in _objects(text):
        if _is_call(found) and found["name"] in tools and found.keys() <= _CALL_KEYS:
            before, after = text[:start].rpartition("\n")[2], text[stop:].partition("\n")[0]
            if not (re.search(r"\w[ :`]*$", before[-80:]) and re.match(r"[ ,.`]*\w", after)):
                pieces += [Piece(text[done:start]), Piece(text[start:stop], (_call(found),))]
                done = stop
    pieces.append(Piece(text[done:]))
    return [one for one in pieces if one.calls or not (done and _ONLY_WRAPPING.fullmatch(one.text))]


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
    return ToolCall(found["name"], arguments, str(found.get("id", "")))
