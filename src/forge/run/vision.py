"""Decides what a run does with the model's vision tower, from its data and its code."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import PIL.Image

from forge.config.model import ModelSpec, has_vision_tower
from forge.config.schema import DatasetConfig, TrainingConfig
from forge.data.image_cells import is_image
from forge.data.prepared import is_prepared
from forge.data.processor import processor_of
from forge.data.prompts import in_a_worker
from forge.data.rows import HEAD_ROWS
from forge.data.sources import read_records
from forge.data.tokenizer import load_run_tokenizer
from forge.errors import InputError
from forge.images import Image
from forge.observability import notice
from forge.rl.datasets import Dataset

_SEARCHED_ROWS = 100


def settle_vision(
    config: TrainingConfig, dataset: type[Dataset], spec: ModelSpec
) -> tuple[ModelSpec, dict[str, str] | None]:
    """The spec with its `vision`, and if the training data has images, a digest of each source's image files."""
    if not has_vision_tower(spec.folder):
        if config.image_processor_kwargs:
            raise InputError(f"image_processor_kwargs are set, but model={config.model} takes only text")
        return spec, None

    def images(source: DatasetConfig) -> Iterator[Image]:
        return (one for row in islice(dataset.images(source), HEAD_ROWS if source.streaming else None) for one in row)

    has_code = (online := config.online) and bool(online.agent or online.rollout or online.environment.in_use)
    digests, in_training = {}, False
    for source in config.training_sources() if config.reads_dataset else ():
        digest, has_images = hashlib.sha256(), False
        for image in images(source):
            in_training = has_images = True
            if image.path:  # The others are a part of the data's own files.
                digest.update(image.digest.encode())
                digests[f"an image file of {source.path}"] = digest.hexdigest()
        if not (has_images or has_code):
            _warn_of_unshown(source)
    in_data = in_training or any(any(images(config.eval_source(name))) for name in config.eval.names)
    if not (in_data or has_code):
        if config.image_processor_kwargs:
            notice("image_processor_kwargs have no effect, as the data has no image")
        return spec, None
    is_trained = in_training and config.trains and not config.trainer.lora.rank
    seeing = replace(
        spec, vision="trained" if is_trained else "frozen", image_processor_kwargs=config.image_processor_kwargs
    )
    try:
        in_a_worker(partial(_Trial, seeing), config, "process")
    except InputError as error:
        if in_data or config.image_processor_kwargs:
            raise
        notice(f"the run takes only text, as {error}")
        return spec, None
    return seeing, digests if in_training else None


def _warn_of_unshown(source: DatasetConfig) -> None:
    """A model that is asked about pictures which it never sees would train without a sign of it."""
    if source.is_reasoning_gym or is_prepared(source.path):
        return
    for _, record in islice(read_records(source), _SEARCHED_ROWS):
        for name in (name for name, cell in record.items() if is_image(cell)):
            notice(
                f"the model is shown no image of {source.path}, though its column {name} seems to hold some; "
                "if they are for the model, rename it to image"
            )
            return


class _Trial:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def process(self) -> None:
        processor_of(load_run_tokenizer(self._spec))([PIL.Image.new("RGB", (224, 224))], "np")
