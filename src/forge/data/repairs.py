"""Undoes what storing chats in a table has done to them.

Arrow gives all the objects in one place of a column the same keys, so each tool gains the other tools' arguments, as
nulls. A file that is written from such a table has them too. Other columns stay whole, for the rewards that name them.

`to_csv`, of `datasets` or pandas, prints chats into a table's cells in Python's or NumPy's notation.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from forge.data.image_cells import IMAGE_COLUMNS
from forge.data.messages import is_chat
from forge.data.records import Record, RecordStream, decoded, is_too_deep, plain_name

_TOOLS = ("tools", "functions")
TEMPLATE_COLUMNS = (*_TOOLS, "chat_template_kwargs")
"""The columns, apart from messages, whose objects reach the chat template."""

_ARGUMENTS = ("arguments", "parameters")
# The keywords of a JSON schema that hold a value, which may be null, and not a schema.
_VALUES = ("default", "const", "enum", "examples", "example")
_COMPARED_ROWS = 200
_NESTED = (dict, list)

_Path = tuple[str, ...]

_NESTED_COLUMNS = (*TEMPLATE_COLUMNS, *IMAGE_COLUMNS, "history", "reward_model")
_STARTS_AS_PRINTED = re.compile(r"\[?\{'|\['\{|\[array\(")
# NumPy puts no comma between the items of the outermost array.
_ITEM_END = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[})])(\s+(?=[{'"]|array\())?""")


def may_be_padded(names: Iterable[str]) -> bool:
    """Whether `without_padding` has anything to do in a table whose lists and structs have these names."""
    return any(name in _ARGUMENTS or plain_name(name) in TEMPLATE_COLUMNS for name in names)


def without_padding(record: Record) -> Record:
    """An Arrow table's row without its padding. An argument that its tool requires was given, so its null stays."""
    required = dict(_required(record))

    def cleaned(value: Any) -> Any:
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        if not isinstance(value, dict):
            return value
        if not (key := _arguments_key(value)):
            return {name: cleaned(item) for name, item in value.items()}
        return value | {key: _without_nulls(value[key], required.get(value["name"], ()))}

    return {
        name: _without_nulls(cell) if plain_name(name) in TEMPLATE_COLUMNS else cleaned(cell)
        for name, cell in record.items()
    }


def without_copied_padding(records: RecordStream) -> RecordStream:
    """A text file's records without padding. Nulls are the writer's own unless the rows show an Arrow table's."""
    for source, record in records:
        if _has_null(record) and any(_is_suspect(path, found) for path, found in _objects(record)):
            rows = [(source, record), *islice(records, _COMPARED_ROWS)]
            is_padded = _were_a_table([record for _, record in rows])
            for source, record in chain(rows, records):
                yield source, without_padding(record) if is_padded else record
            return
        yield source, record


def _has_null(value: dict[str, Any] | list[Any]) -> bool:
    """A quick test, which most rows fail."""
    for item in value.values() if isinstance(value, dict) else value:
        if item is None or (isinstance(item, _NESTED) and _has_null(item)):
            return True
    return False


def _without_nulls(value: Any, kept: Any = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _arguments_key(value: dict[str, Any]) -> str | None:
    """Where an object has its arguments, if it is a tool call."""
    if not isinstance(value.get("name"), str):
        return None
    return next((key for key in _ARGUMENTS if isinstance(value.get(key), dict)), None)


def _required(record: Record) -> Iterator[tuple[str, list[str]]]:
    """Each tool's name and the arguments that it requires. Any level of a schema may still be JSON text."""
    for name, cell in record.items():
        tools = decoded(cell) if plain_name(name) in _TOOLS else None
        for tool in map(decoded, tools if isinstance(tools, list) else ()):
            function = decoded(tool.get("function") or tool) if isinstance(tool, dict) else None
            schema = decoded(function.get("parameters")) if isinstance(function, dict) else None
            if function and isinstance(schema, dict) and isinstance(schema.get("required"), list):
                yield str(function.get("name")), schema["required"]


def _objects(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, dict[str, Any]]]:
    """Every object within a record, with the keys that lead to it."""
    if isinstance(value, list):
        for item in value:
            if isinstance(item, _NESTED):
                yield from _objects(item, path)
        return
    if path:
        yield path, value
    for key, item in value.items():
        if isinstance(item, _NESTED):
            yield from _objects(item, (*path, key))


def _is_suspect(path: _Path, found: dict[str, Any]) -> bool:
    """Whether an object has a null that would reach the model."""
    return None in found.values() and (
        plain_name(path[0]) in TEMPLATE_COLUMNS or any(key in path for key in _ARGUMENTS)
    )


def _were_a_table(records: list[Record]) -> bool:
    """Whether the objects in each place all have the same keys, even where no writer would have given them those."""
    objects = [pair for record in records for pair in _objects(record)]
    columns = {path[0] for path, found in objects if _is_suspect(path, found)}
    objects = [(path, found) for path, found in objects if path[0] in columns]
    keys: dict[_Path, Any] = {}
    if any(keys.setdefault(path, found.keys()) != found.keys() for path, found in objects):
        return False
    called = {found["name"] for path, found in objects if plain_name(path[0]) not in _TOOLS and _arguments_key(found)}
    return len(called) > 1 or any(_has_a_needless_null(path, found) for path, found in objects)


def _has_a_needless_null(path: _Path, found: dict[str, Any]) -> bool:
    if plain_name(path[0]) not in TEMPLATE_COLUMNS:
        return found.get("role") == "user" and ("tool_calls" in found or "function_call" in found)
    return not any(key in _VALUES for key in path) and any(
        item is None and (key not in _VALUES or key == "enum") for key, item in found.items()
    )


def with_chats(record: Record) -> Record:
    """The row of a table, with values for the printed cells that are part of a chat. Any other stays text."""
    for name, cell in record.items():
        if _STARTS_AS_PRINTED.match(cell) or (cell.startswith(("['", '["')) and plain_name(name) in IMAGE_COLUMNS):
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                source = _ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), cell)
                value = _value(ast.parse(source, mode="eval").body)
                if (plain_name(name) in _NESTED_COLUMNS or _has_messages(value)) and not is_too_deep(value):
                    record[name] = value
    return record


def _value(node: Any, key: Any = None) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "array" and node.args:
        return _value(node.args[0])
    if isinstance(node, ast.List):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        keys = [str(_value(key)) for key in node.keys]
        return {key: _value(item, key) for key, item in zip(keys, node.values, strict=True)}
    if (value := ast.literal_eval(node)) is ...:
        raise ValueError("NumPy left out the middle of a long array")
    # Where tools differ in their properties, `datasets` keeps those as JSON text.
    return decoded(value) if key == "properties" and isinstance(value, str) and value.startswith("{") else value


def _has_messages(value: Any) -> bool:
    if isinstance(value, list):
        return is_chat([decoded(item) for item in value])
    # `datasets` stores a Sequence of messages as one object of lists.
    lists = {key for key, item in value.items() if isinstance(item, list)} if isinstance(value, dict) else set()
    return lists >= {"role", "content"} or lists >= {"from", "value"}
