"""An image as it travels between the roles, and where its tokens are in a sequence. It needs no torch."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import PIL.Image
from PIL.Image import Transpose

from forge.errors import InputError

MAX_PIXELS, MAX_BYTES = 64_000_000, 64_000_000
# Pillow knows more, some of which it reads by starting other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_ORIENTATION = 0x0112
_SIDEWAYS = {5: Transpose.TRANSPOSE, 6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90}
_TURNS = {2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM} | _SIDEWAYS
_THUMBNAIL_SIZE = (192, 192)

# The first is of pictures that `MAX_PIXELS` refuses, and the others are of odd EXIF fields. None names its file.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


@dataclass(frozen=True)
class Image:
    """The contents of an image file, or the path at which they are. Images with the same contents are equal."""

    digest: str
    width: int = field(compare=False)
    height: int = field(compare=False)
    path: str | None = field(default=None, compare=False)
    data: bytes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, source: bytes | str) -> "Image":
        """From a file's contents, or from its path. Only the header is decoded."""
        path, data = (source, _read(source)) if isinstance(source, str) else (None, source)
        with _opened(data, path) as picture:
            return cls(_digest(data), *picture.size, path, None if path else data)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, tuple(vars(self).values())

    def read(self) -> bytes:
        """The file's contents."""
        if self.data is not None:
            return self.data
        if _digest(data := _read(str(self.path))) != self.digest:
            raise InputError(f"the image {self.path} has changed since the data was read; put it back as it was")
        return data

    def open(self) -> PIL.Image.Image:
        """The picture as the model sees it: upright, in 8-bit RGB, and on white where it is transparent."""
        with _opened(self.read(), self.path) as picture:
            return _in_rgb(_upright(picture))

    def checked_size(self) -> tuple[int, int]:
        """The size of `open`'s picture. It raises if the file is damaged."""
        if not (known := _sizes(self.digest)):
            with _opened(self.read(), self.path) as picture:
                picture.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
                known += (self.width, self.height)[:: -1 if _orientation(picture) in _SIDEWAYS else 1]
        return known[0], known[1]

    def thumbnail(self) -> bytes:
        """A small JPEG."""
        with _opened(self.read(), self.path) as picture:
            picture.draft(None, _THUMBNAIL_SIZE)
            (small := _in_rgb(_upright(picture))).thumbnail(_THUMBNAIL_SIZE)
        small.save(file := io.BytesIO(), "JPEG", comment=b"")
        return file.getvalue()

    def described(self) -> dict[str, Any]:
        """What a run's files say of it."""
        return {name: value for name, value in vars(self).items() if value and name != "data"}


_held: WeakValueDictionary[tuple[str, str | None], Image] = WeakValueDictionary()


def _received(digest: str, width: int, height: int, path: str | None, data: bytes | None) -> Image:
    """A process holds an image once, in however many messages it comes."""
    return _held.setdefault((digest, path), Image(digest, width, height, path, data))


@lru_cache(1 << 16)
def _sizes(digest: str) -> list[int]:
    """The place for an image's checked size. A cache on the image itself would keep its contents."""
    return []


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        raise InputError(f"the image {path!r:.300} is {'not a file' if os.path.exists(path) else 'missing'}")
    try:
        with open(path, "rb") as file:
            _require_few_bytes(os.fstat(file.fileno()).st_size, f"the image {path}")
            return file.read()
    except OSError as error:
        raise InputError(f"the image {path} cannot be read: {error.strerror}") from None


def _require_few_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} has {size:,} bytes, and the limit is {MAX_BYTES // 10**6} MB; scale it down")


@contextmanager
def _opened(data: bytes, path: str | None) -> Iterator[PIL.Image.Image]:
    name = f"the image {path}" if path else "the image"
    _require_few_bytes(len(data), name)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield picture
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(f"{name} is damaged: {error}") from None


def _orientation(picture: PIL.Image.Image) -> Any:
    """It decodes the picture, which turns a TIFF upright. EXIF data that cannot be read turns nothing."""
    picture.load()
    try:
        return picture.getexif().get(_ORIENTATION)
    except Exception:
        return None


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow 13's `exif_transpose` writes the EXIF data again, and fails on any field of an unusual type."""
    turn = _TURNS.get(_orientation(picture))
    return picture if turn is None else picture.transpose(turn)


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith(("I", "F")):  # `convert` would make all that is above 255 white.
        values = np.nan_to_num(np.asarray(picture, np.float32))
        top = 65535 if "16" in picture.mode or values.max() > 255 else 255 if values.max() > 1 else 1
        picture = PIL.Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def contents_of(value: Any) -> bytes | None:
    """An image file's contents, if the value is an `Image`, a PIL image or such contents."""
    if isinstance(value, PIL.Image.Image):
        _in_rgb(_upright(value)).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(value, bytes) and value.startswith(_MAGIC):
        return value
    return value.read() if isinstance(value, Image) else None


def for_lacking(column: str) -> list[Image] | None:
    """What the user's code gets for a column that it needs, and that a row lacks."""
    return [] if column == "images" else None


def data_url(data: bytes) -> str:
    """An image file's contents as OpenAI's clients send them."""
    with _opened(data, None) as picture:
        return f"data:{PIL.Image.MIME[str(picture.format)]};base64,{base64.b64encode(data).decode()}"


@dataclass(frozen=True)
class PlacedImage:
    """An image in a sequence."""

    image: Image
    runs: tuple[tuple[int, int], ...]
    """Where each run of its tokens starts and stops. Between the runs of a tiled image there is text."""

    @classmethod
    def at(cls, image: Image, places: np.ndarray) -> "PlacedImage":
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        return cls(image, tuple((int(run[0]), int(run[-1]) + 1) for run in runs))

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]

    @property
    def places(self) -> np.ndarray:
        return np.concatenate([np.arange(*run) for run in self.runs])

    def moved(self, by: int) -> "PlacedImage":
        return replace(self, runs=tuple((start + by, stop + by) for start, stop in self.runs))


class IdsWithImages(tuple[int, ...]):
    """A prompt's token ids, which do not say what its images show. Adding tuples to it keeps the images."""

    images: tuple[PlacedImage, ...]

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return with_images((*self, *other), [*self.images, *(one.moved(len(self)) for one in images_of(other))])

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return with_images((*other, *self), [one.moved(len(other)) for one in self.images])


def with_images(token_ids: Iterable[int], images: Sequence[PlacedImage]) -> tuple[int, ...]:
    if not images:
        return tuple(token_ids)
    (ids := IdsWithImages(token_ids)).images = tuple(images)
    return ids


def images_of(token_ids: Sequence[int]) -> tuple[PlacedImage, ...]:
    return token_ids.images if isinstance(token_ids, IdsWithImages) else ()


def identities(token_ids: Sequence[int] | np.ndarray, images: Sequence[PlacedImage]) -> np.ndarray:
    """A number for each token, to compare prefixes by: its id, or for an image's token one that is that image's own."""
    numbers = np.array(token_ids, np.int64)
    for one in images:
        numbers[one.places] = ~int(one.image.digest[:15], 16)
    return numbers
