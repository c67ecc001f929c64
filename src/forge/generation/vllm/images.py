"""Prompts with images for vLLM, which computes on exactly the sample's ids and on the trainer's pixels.

Given ids and pictures, vLLM would expand the image tokens again and resize in its own way. So it only lays out each
image's inputs for its model, and the request is handed over as one that has been processed.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.platforms import current_platform

from forge.config.model import ModelSpec
from forge.data.processor import Processor, processor_of
from forge.data.tokenizer import load_run_tokenizer
from forge.errors import InputError
from forge.images import Image, PlacedImage, images_of


class ImageInputs:
    def __init__(self, spec: ModelSpec, renderer: Any) -> None:
        self._spec, self._renderer, self._settings = spec, renderer, spec.image_processor_kwargs
        self._thread = ThreadPoolExecutor(1, "forge-images")

    @cached_property
    def _processor(self) -> Processor:
        return processor_of(load_run_tokenizer(self._spec))

    async def of(self, image: Image) -> Any:
        """One image's inputs."""
        if current_platform.is_cpu() and self._renderer.model_config.is_mm_prefix_lm:
            raise InputError(
                "in this model an image's tokens see each other in both directions, which vLLM's attention on a CPU "
                "leaves out; set policy.engine=torch"
            )
        picture, own = await asyncio.get_running_loop().run_in_executor(self._thread, self._pixels, image)
        prompt = {"prompt_token_ids": [self._processor.placeholder_id], "multi_modal_data": {"image": [picture]}}
        (rendered,) = await self._renderer.render_cmpl_async([prompt | {"mm_processor_kwargs": self._settings}])
        (inputs,) = rendered["mm_kwargs"]["image"]
        if "pixel_values" not in inputs:
            raise InputError("vLLM takes this model's images in a way of its own; set policy.engine=torch")
        for name in inputs.keys() & own.keys():
            theirs = inputs[name].data
            inputs[name].data = own[name].reshape(own[name].shape[-theirs.ndim :]).to(theirs.dtype)
        if "num_patches" in inputs:  # vLLM 0.26 counts none for an image of Idefics3's that is a single tile.
            inputs["num_patches"].data = torch.tensor(len(inputs["pixel_values"].data))
        return inputs

    def _pixels(self, image: Image) -> tuple[Any, Any]:
        return (picture := image.open()), self._processor([picture])


def vllm_prompt(prompt_ids: tuple[int, ...], inputs: list[Any], salt: str) -> Any:
    """`inputs` are those of its images. Only prompts with the same `salt` share a prefix or an encoded image."""
    if not (images := images_of(prompt_ids)):
        return {"prompt_token_ids": list(prompt_ids), "cache_salt": salt}
    names = {"image": [f"{salt}-{one.image.digest}" for one in images]}
    places = {"image": [*map(_placeholder, images)]}
    return mm_input(list(prompt_ids), MultiModalKwargsItems({"image": inputs}), names, places, cache_salt=salt)


def _placeholder(image: PlacedImage) -> PlaceholderRange:
    is_filled = np.isin(np.arange(image.start, image.stop), image.places)
    return PlaceholderRange(image.start, len(is_filled), None if is_filled.all() else torch.from_numpy(is_filled))
