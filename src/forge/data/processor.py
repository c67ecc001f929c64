"""A model's processor: the tokens that stand for an image, and its pixels as the vision tower takes them.

In a template's text each image is a tag with its digest, so texts that show other images differ, and an image token
that a user or the model has only spelled stays an ordinary token.
"""

import copy
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import PIL.Image

from forge.config import snapshot
from forge.config.input_files import PROCESSOR_FILES
from forge.config.model import ModelSpec, has_vision_tower, read_json
from forge.data.image_cells import as_parts, images_in, require_no_placeholder
from forge.data.messages import Messages
from forge.errors import InputError, suggest
from forge.images import Image, PlacedImage, with_images

_TAG, _SPELLED = "FORGE7IMAGE", "FORGE7SPELLED"


class Processor:
    """Nothing is loaded until there is an image, so a model whose processor is broken still takes text."""

    def __init__(self, tokenizer: Any, spec: ModelSpec, keeps_template: bool = False) -> None:
        """With `keeps_template` the tokenizer's chat template is the user's, and the processor's own is not used."""
        self._tokenizer, self.spec, self._keeps_template = tokenizer, spec, keeps_template
        self._expansion = lru_cache(4096)(self._expansion_at)

    def __deepcopy__(self, memo: Any) -> "Processor":
        """Copies of its tokenizer share it."""
        return self

    @cached_property
    def _folder(self) -> Path:
        folders = [Path(snapshot.model_folder(one)) for one in (self.spec.folder, self.spec.tokenizer_folder)]
        return next((one for one in folders if any((one / name).is_file() for name in PROCESSOR_FILES)), folders[0])

    @cached_property
    def template(self) -> str | None:
        """The chat template that only a processor reads, as models from before transformers 5 have it."""
        file = self._folder / "chat_template.json"
        try:
            return (
                None if self._keeps_template or not file.is_file() else json.loads(file.read_bytes())["chat_template"]
            )
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{file} holds no chat template: {error!r}") from None

    @cached_property
    def own(self) -> Any:
        """transformers' processor."""
        if not has_vision_tower(self.spec.folder):
            raise InputError(
                f"the model in {self.spec.folder} takes only text, and cannot be shown an image; use a "
                "vision-language model, or rename the column if it is not for the model"
            )
        if self.spec.vision == "unused":
            raise InputError("the run was started without the vision tower, as it found no image that it could use")
        try:
            processor = _load(str(self._folder), self._tokenizer, self._class_name())
        except Exception as error:  # Each processor has errors of its own.
            raise InputError(f"the image processor in {self._folder} cannot be loaded: {error!r}") from None
        known = processor.image_processor.valid_kwargs.__annotations__
        for name in self.spec.image_processor_kwargs.keys() - known.keys():
            raise InputError(f"unknown key image_processor_kwargs.{name}; {suggest(name, known)}")
        return processor

    def _class_name(self) -> str:
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        named = (file.get("processor_class") for file in self._files().values())
        config = read_json(Path(snapshot.model_folder(self.spec.folder), "config.json"))
        return next(filter(None, named), None) or PROCESSOR_MAPPING_NAMES[config["model_type"]]

    def _files(self) -> dict[str, dict[str, Any]]:
        return {name: read_json(self._folder / name) for name in PROCESSOR_FILES if (self._folder / name).is_file()}

    def settings(self) -> dict[str, Any]:
        """All that the run and the model's files say of how an image is processed."""
        return self._files() | self.spec.image_processor_kwargs

    @property
    def token_id(self) -> int:
        """The id at each place that the vision tower fills."""
        return self.own.image_token_ids[0]

    @property
    def placeholder_id(self) -> int:
        """The id that the chat template writes for an image."""
        return self._tokenizer.convert_tokens_to_ids(self.own.image_token)

    def __call__(self, pictures: Sequence[PIL.Image.Image], tensors: str = "pt") -> Any:
        """The model's inputs for one sequence of only these pictures, with a token of text around each."""
        own, text = self.own, self._tokenizer.eos_token
        return self._process(text + (own.image_token + text) * len(pictures), pictures, tensors)

    def _process(self, text: str, pictures: Sequence[PIL.Image.Image], tensors: str) -> Any:
        own, options = self.own, {"add_special_tokens": False, "return_tensors": tensors}
        settings = dict(self.spec.image_processor_kwargs)
        try:
            return own(text=[text], images=[[*pictures]], images_kwargs=settings, **options)
        except Exception as error:
            sizes = ", ".join(f"{one.width} × {one.height}" for one in pictures)
            raise InputError(f"the model's processor fails on an image of {sizes} pixels: {error}") from None

    def _expansion_at(self, size: tuple[int, int]) -> tuple[str, int]:
        """The text that stands for any image of this size, and how many of its tokens the tower fills."""
        ids = self._process(self.own.image_token, [PIL.Image.new("RGB", size)], "np")["input_ids"][0].tolist()
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids.count(self.token_id)

    def tokens_of(self, image: Image) -> int:
        """How many tokens the vision tower fills."""
        return self._expansion(image.checked_size())[1]

    def render(self, messages: Messages, **options: Any) -> str:
        """The chat template's text for messages with images."""
        token, images = self.own.image_token, images_in(messages)
        parts = [
            as_parts(one, [{"type": "image"}] * len(one["images"])) if "images" in one else one for one in messages
        ]
        parts, options = _replaced([parts, options], token)
        text = self._tokenizer.apply_chat_template(parts, chat_template=self.template, tokenize=False, **options)
        if text.count(token) != len(images):
            raise ValueError(f"it writes {text.count(token)} of their {len(images)} images")
        for image in images:
            text = text.replace(token, _TAG + image.digest, 1)
        return text.replace(_SPELLED, token)

    def pieces(self, text: str, images: Sequence[Image]) -> list[str | Image]:
        """Text and images in turn, from text to text."""
        tags = {_TAG + image.digest: image for image in images}
        return [tags.get(piece, piece) for piece in re.split(f"({'|'.join(tags)})", text)]

    def expanded(self, pieces: Sequence[str | Image]) -> str:
        return "".join(one if isinstance(one, str) else self._expansion(one.checked_size())[0] for one in pieces)

    def placed(self, token_ids: Sequence[int], pieces: Sequence[str | Image]) -> list[PlacedImage]:
        """Counted from the end, as the ids may start with a turn in the tokens that were sampled for it."""
        places, found = np.flatnonzero(np.array(token_ids) == self.token_id), []
        token, stop = self._tokenizer.convert_ids_to_tokens(self.token_id), len(places)
        for piece in reversed(pieces[1:]):
            count = piece.count(token) if isinstance(piece, str) else self.tokens_of(piece)
            if isinstance(piece, Image):
                if not 0 < count <= stop:
                    raise InputError(f"the tokenizer does not give the token {token} for an image")
                found.append(PlacedImage.at(piece, places[stop - count : stop]))
            stop -= count
        return found[::-1]


def _load(folder: str, tokenizer: Any, class_name: str) -> Any:
    """The processor without its parts for video and sound, which need torchvision, and with Pillow's resizing.

    That gives every role the same pixels, whatever its host has installed.
    """
    from transformers.models.auto.processing_auto import processor_class_from_name

    kind = processor_class_from_name(class_name)
    stored = kind.get_processor_dict(folder)[0]
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": copy.deepcopy(tokenizer)}  # Some add tokens to it.
    parts["image_processor"] = _image_processor(folder)
    code = kind.__init__.__code__
    settings = {name: stored[name] for name in code.co_varnames[: code.co_argcount] if name in stored}
    # transformers 5.17 and 5.27 refuse a part that is None, and SmolVLM's demands num2words, which only video uses.
    with (
        patch.object(kind, "check_argument_for_proper_class"),
        patch.object(sys.modules[kind.__module__], "num2words", str, create=True),
    ):
        return kind(**settings | parts)


def _image_processor(folder: str) -> Any:
    """From its own module: transformers 5.17 takes Pillow's classes for Idefics3 and SmolVLM to need torchvision."""
    from transformers.image_processing_base import ImageProcessingMixin
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES, AutoImageProcessor

    stored = ImageProcessingMixin.get_image_processor_dict(folder)[0]
    name = re.sub("(Fast|Pil)?$", "Pil", stored.get("image_processor_type", ""), count=1)
    for model_type, classes in IMAGE_PROCESSOR_MAPPING_NAMES.items():
        if classes.get("pil") == name:
            with suppress(ModuleNotFoundError, AttributeError):  # The class is another model's.
                module = model_type_to_module_name(model_type)
                source = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
                return getattr(source, name).from_dict(stored)
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def _replaced(value: Any, token: str) -> Any:
    """The value with the token out of each of its texts."""
    if isinstance(value, Mapping):
        return {_replaced(key, token): _replaced(item, token) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, token) for item in value]
    return value.replace(token, _SPELLED) if isinstance(value, str) else value


def with_processor(tokenizer: Any, spec: ModelSpec, chat_template: str | None) -> Any:
    """The tokenizer, which from now on takes images. `chat_template` is the config's."""
    processor = Processor(tokenizer, spec, bool(chat_template))
    tokenizer.chat_template = tokenizer.chat_template or processor.template
    tokenizer.forge_processor = processor
    return tokenizer


def processor_of(tokenizer: Any) -> Processor:
    if not (processor := vars(tokenizer).get("forge_processor")):
        raise InputError("the tokenizer was loaded without its model's processor, so it takes no image")
    return processor


def takes_images(tokenizer: Any) -> bool:
    return "forge_processor" in vars(tokenizer) and processor_of(tokenizer).spec.vision != "unused"


def apply_template(tokenizer: Any, messages: Messages, **options: Any) -> str:
    if not images_in(messages):
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    require_no_placeholder(messages)
    return processor_of(tokenizer).render(messages, **options)


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Have a refusal name its row."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


@dataclass(frozen=True)
class Expansion:
    """A template's text as it is tokenised."""

    text: str
    _pieces: Sequence[str | Image] = ()
    _processor: Processor | None = None

    @classmethod
    def of(cls, tokenizer: Any, text: str, messages: Messages, source: str) -> "Expansion":
        if not (images := images_in(messages)):
            return cls(text)
        with naming(source):
            pieces = (processor := processor_of(tokenizer)).pieces(text, images)
            return cls(processor.expanded(pieces), pieces, processor)

    def with_images(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        """Ids that end as the text does, with its images."""
        return with_images(token_ids, self._processor.placed(token_ids, self._pieces) if self._processor else ())
