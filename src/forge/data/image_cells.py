"""Reads images as data sets and clients store them, and gives each a place in a message.

A message with images has them in its field `images`, and the mark `<image>` in its text for each.
"""

import base64
import os
import re
import unicodedata
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from forge.config.paths import IN_MEMORY, expanded
from forge.data.records import decoded
from forge.errors import InputError
from forge.images import Image, contents_of, data_url
from forge.observability import notice

MARK = "<image>"
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_COLUMNS = ("images", "image", "image_url")

_HOLDERS = ("bytes", "image", "image_url", "url", "base64", "data", "source", "path")
_NOTES = ("type", "detail", "media_type", "cache_control", "index")
# How each format's first bytes start in base64.
_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/\s]{30}")
_NAMES_AN_IMAGE = re.compile(r"(?i)\Adata:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)\Z")
_URL = re.compile(r"(?i)data:|https?://|file://")

_told: set[tuple[str, str]] = set()


def tell_once(source: str, text: str) -> None:
    """Warn of a file's first such row."""
    if (key := (source.rpartition(":")[0], text)) not in _told:
        _told.add(key)
        notice(f"{source}: {text}. Later rows may be alike")


def listed(cell: Any) -> list[Any]:
    """The entries of a cell that may hold one or several. A table has a list as text."""
    cell = decoded(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
    if isinstance(cell, dict) and cell and all(isinstance(value, list) for value in cell.values()):
        return [dict(zip(cell, own, strict=False)) for own in zip(*cell.values(), strict=False)]
    return [one for one in (cell if isinstance(cell, list | tuple) else [cell]) if unwrapped(one) is not None]


def unwrapped(stored: Any) -> Any:
    """What a part of a message or a struct holds. None for a placeholder, whose image is in a column."""
    if not isinstance(stored, dict):
        return stored.strip() or None if isinstance(stored, str) else stored
    given = {key: value for key, value in stored.items() if value is not None and value != ""}
    if unread := [key for key in given if key not in (*_HOLDERS, *_NOTES)]:
        raise InputError(f"has an image with the field {unread[0]}, which Forge cannot honour")
    return next((unwrapped(given[key]) for key in _HOLDERS if key in given), None)


def read_image(stored: Any, source: str | None) -> Image:
    """`source` is the place of the row in its data. Without one no file is read, as the model may have named it."""
    try:
        if isinstance(value := unwrapped(stored), Image):
            return value
        if not isinstance(value, str):
            if (data := value if isinstance(value, bytes) else contents_of(value)) is None:
                raise InputError(f"it must be a path or a file's bytes, not {stored!r:.80}")
            return Image.of(data)
        if value.startswith("data:") or _BASE64.match(value):
            return Image.of(_from_base64(value))
        if re.match(r"(?!file:)\w+://", value):
            raise InputError("it is a URL, and Forge fetches none; download it, and give its bytes or a data: URL")
        if not (path := source and _path(value, source)):
            raise InputError("it is a path, which only a data file on this machine may name; give a data: URL")
        return Image.of(path)
    except InputError as error:
        raise InputError(f"has an image that cannot be used: {error}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==")
    except ValueError as error:
        raise InputError(f"its base64 is damaged: {error}") from None


def _path(name: str, source: str) -> str | None:
    """A relative path starts at the data's folder. A data set of the hub has none."""
    place = source.rpartition(":")[0]
    data = next((path for path in map(expanded, (place, place.rpartition("[")[0] or place)) if path.exists()), None)
    if data is None:
        return None
    folder = data if data.is_dir() else data.parent
    folders = [Path(), folder] if folder.parent.name == IN_MEMORY else [folder]  # `forge.train` was given the row.
    names = [name[7:], unquote(name[7:])] if name.startswith("file://") else [name]
    # Windows writes backslashes, and macOS an accent as a character of its own.
    names += [unicodedata.normalize(form, names[-1].replace("\\", "/")) for form in ("NFC", "NFD")]
    paths = [str((one / os.path.expanduser(name)).absolute()) for name in dict.fromkeys(names) for one in folders]
    return next(filter(os.path.exists, paths), paths[0])


def with_files_read(messages: list[dict[str, Any]], source: str | None) -> list[dict[str, Any]]:
    """The messages with an `Image` for each of their images. Placeholders stay None."""
    return [
        one | {"images": [None if stored is None else read_image(stored, source) for stored in one["images"]]}
        if "images" in one
        else one
        for one in messages
    ]


def column_images(cell: Any, name: str, messages: list[dict[str, Any]], source: str) -> list[Image]:
    """The images in a column. It may have the name of one and hold something else, such as a container's name."""
    if any(MARK in one["content"] for one in messages) or _holds_images(cell, source):
        try:
            return [read_image(one, source) for one in listed(cell)]
        except InputError as error:
            raise InputError(f"{error} (rename the column if it is not for the model)") from None
    tell_once(source, f"the column {name} holds no image, so it does not reach the model")
    return []


def is_image(cell: Any) -> bool:
    """Whether a cell of any column is plainly an image or a list of them, without a look at any file."""
    cell = decoded(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
    if isinstance(cell, str):
        return bool(_NAMES_AN_IMAGE.search(cell) or _BASE64.match(cell))
    if isinstance(cell, dict):
        return any(is_image(cell.get(key)) for key in _HOLDERS)
    if isinstance(cell, list | tuple):
        return any(map(is_image, cell))
    return isinstance(cell, bytes) and contents_of(cell) is not None


def _holds_images(cell: Any, source: str) -> bool:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = decoded(cell)
    if isinstance(cell, str):
        if is_image(cell := cell.strip()) or _URL.match(cell):
            return True
        # A name in a folder that is there is a missing file, whatever its ending.
        folder = os.path.dirname(cell).strip("/") and _path(os.path.dirname(cell), source)
        return os.path.isfile(_path(cell, source) or "") or os.path.isdir(folder or "")
    if isinstance(cell, dict):
        return "bytes" in cell or any(_holds_images(cell.get(key), source) for key in _HOLDERS)
    if isinstance(cell, list | tuple):
        return any(_holds_images(one, source) for one in cell) or any(isinstance(one, list) for one in cell)
    return isinstance(cell, bytes | Image)


def with_column(messages: list[dict[str, Any]], images: list[Image]) -> list[dict[str, Any]]:
    """A column's images take the places of the placeholders, or of the marks, or else start the user's first turn."""
    if own := images_in(messages):
        if None not in own and set(images) <= set(own):  # The column only repeats them.
            return messages
    elif any(marks := [(one["role"] != "assistant") * one["content"].count(MARK) for one in messages]):
        messages = [one | {"images": [None] * n} if n else one for one, n in zip(messages, marks, strict=True)]
    elif first := next((one for one in messages if one["role"] == "user"), None):
        marked = first | {"content": MARK * len(images) + first["content"], "images": [None] * len(images)}
        messages = [marked if one is first else one for one in messages]
    if (places := images_in(messages).count(None)) != len(images):
        raise InputError(f"has {len(images)} images, and the prompt has places for {places}")
    rest = iter(images)
    return [
        one | {"images": [image or next(rest) for image in one["images"]]} if "images" in one else one
        for one in messages
    ]


def images_in(messages: str | list[dict[str, Any]] | None) -> list[Any]:
    return [image for one in messages for image in one.get("images", ())] if isinstance(messages, list) else []


def without_marks(text: str) -> str:
    """For text beside images: a mark that it only spells gets a space."""
    return text.replace(MARK, "<image >")


def joined(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """The first message, with the paragraphs and the images of all."""
    images = images_in(messages)
    texts = (without_marks(one["content"]) if images and "images" not in one else one["content"] for one in messages)
    return messages[0] | {"content": "\n\n".join(filter(None, texts))} | ({"images": images} if images else {})


def require_no_placeholder(messages: str | list[dict[str, Any]]) -> None:
    if None in images_in(messages):
        raise InputError("has a placeholder for an image, and no image to fill it")


def as_parts(message: dict[str, Any], image_parts: list[dict[str, Any]]) -> dict[str, Any]:
    """A message with images, with a list of parts as its content."""
    first, *texts = [[{"type": "text", "text": text}] * bool(text) for text in message["content"].split(MARK)]
    parts = [*first, *(part for image, text in zip(image_parts, texts, strict=True) for part in (image, *text))]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def for_clients(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages as an OpenAI client sends them."""

    def part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": data_url(image.read())}}

    return [as_parts(one, [*map(part, one["images"])]) if "images" in one else one for one in messages]
