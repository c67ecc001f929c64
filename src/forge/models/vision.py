"""Shows a packed pass its images, with no model code.

The model's own forward runs once on the images alone, up to its language model. What it would hand to that says all
that an image changes: the embeddings of its tokens, their positions, and whether they see each other. The packed pass
then runs on ids alone, and its language model is handed those rows. So an image is encoded once however many samples
have it, a rank can take any part of it, and an image token at any other place is read as it is in plain text.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from forge.config.model import ModelSpec
from forge.data.processor import processor_of
from forge.data.tokenizer import load_run_tokenizer
from forge.errors import InputError
from forge.images import Image
from forge.models.attention import Attention, Layer, MaskRequest
from forge.models.device import to_device
from forge.models.packing import MicroBatch
from forge.models.towers import language_model_in, towers_of

# The other tensors that a language model may be handed are made from the ids, so the packed pass has its own.
_FOLLOWED = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}
_FROM_IDS = {"per_layer_inputs", "cache_position"}
_KEPT_TOKENS = 16_384


@dataclass(frozen=True)
class _Encoded:
    rows: Tensor
    """[tokens, 1 + layers, hidden]: each token's embedding, and what Qwen3-VL adds to it in its first layers."""
    offsets: np.ndarray | None
    """With M-RoPE, [axes, tokens]: how far each position is from that of a text token in its place."""
    shift: int
    """The same for all that follows the image."""


class _Reached(Exception):
    """The model has called its language model."""


class Vision:
    def __init__(self, model: Any, spec: ModelSpec, device: torch.device) -> None:
        self._model, self._device = model, device
        self._processor = processor_of(load_run_tokenizer(spec))
        self._language_model: Any = language_model_in(model.base_model)
        self._towers = nn.ModuleList(towers_of(model).values())
        self._bidirectional: set[bool] = set()
        """The layers in which an image's tokens see each other, by whether they have a window."""
        self._shifts: dict[Image, int] = {}
        self.kept: dict[Image, _Encoded] | None = None
        """An engine's latest images, which it must forget when its weights change."""
        # A tower has many times the tokens that it gives, which no micro-batch's budget counts.
        for block in (one for one in self._towers.modules() if isinstance(one, GradientCheckpointingLayer)):
            block.forward = partial(_recomputed, block.forward)

    @contextmanager
    def showing(self, microbatch: MicroBatch, rows: list[int] | slice, arguments: dict[str, Any]) -> Iterator[None]:
        """For one pass on these `rows` of the micro-batch. It changes the `arguments` of that pass."""
        encoded = self._encoded([one.image for one in microbatch.images])
        self._shifts = {placed.image: own.shift for placed, own in zip(microbatch.images, encoded, strict=True)}
        sources, blocks = np.full((2, len(microbatch)), -1)
        for placed, own in zip(microbatch.images, encoded, strict=True):
            if len(places := placed.places) != len(own.rows):
                raise InputError(
                    f"{self._name} gives an image {len(own.rows)} tokens, and the sample has {len(places)} for it; "
                    "all models of a run need the same image processor"
                )
            sources[places] = sources.max() + 1 + np.arange(len(places))
            for start, stop in placed.runs:
                blocks[start:stop] = start
        if encoded and encoded[0].offsets is not None:
            arguments["position_ids"] = self._tensor(_positions(microbatch, encoded)[:, None, rows])
        if encoded and self._bidirectional:
            arguments["forge_attention"] = partial(self._attend, arguments["forge_attention"], self._tensor(blocks))
        filled = np.flatnonzero((sources := sources[rows]) >= 0)
        features = torch.cat([one.rows for one in encoded])[self._tensor(sources[filled])] if encoded else None
        fill = partial(self._fill, self._tensor(filled), features)
        with self._language_model.register_forward_pre_hook(fill, with_kwargs=True):
            yield

    def shift_after(self, images: Sequence[Image]) -> int:
        """How far the positions after these images of the last pass are from their tokens' places."""
        return sum(self._shifts[image] for image in images)

    def _attend(
        self, attend: Attention, blocks: Tensor, query: Tensor, key: Tensor, value: Tensor, layer: Layer
    ) -> Tensor:
        return attend(
            query, key, value, replace(layer, blocks=blocks) if bool(layer.window) in self._bidirectional else layer
        )

    def _fill(self, places: Tensor, features: Tensor | None, _: nn.Module, args: Any, handed: dict[str, Any]) -> Any:
        embeddings = handed["inputs_embeds"]
        if features is not None:
            embeddings = embeddings.index_copy(1, places, features[None, :, 0].to(embeddings.dtype))
            if features.shape[1] > 1:
                handed["visual_pos_masks"] = torch.zeros_like(embeddings[..., 0], dtype=torch.bool).index_fill(
                    1, places, True
                )
                handed["deepstack_visual_embeds"] = list(features[:, 1:].unbind(1))
        if trained := self._trained():
            # Every rank must have a gradient for the same weights, whether or not it has an image.
            embeddings = embeddings + sum(weight.flatten()[0] for weight in trained) * 0
        return args, handed | {"inputs_embeds": embeddings}

    def _trained(self) -> list[nn.Parameter]:
        return [one for one in self._towers.parameters() if one.requires_grad] if torch.is_grad_enabled() else []

    def _encoded(self, images: list[Image]) -> list[_Encoded]:
        known = {} if self.kept is None else self.kept
        if new := [image for image in dict.fromkeys(images) if image not in known]:
            with torch.set_grad_enabled(bool(self._trained())):
                known |= dict(zip(new, self._encode(new), strict=True))
        found = [known[image] for image in images]
        while new and sum(len(one.rows) for one in known.values()) > _KEPT_TOKENS:
            del known[next(iter(known))]
        return found

    def _encode(self, images: list[Image]) -> Iterator[_Encoded]:
        inputs = self._processor([image.open() for image in images])
        ids = inputs["input_ids"][0].numpy()
        places = np.flatnonzero(ids == self._processor.token_id)
        handed = self._handed(inputs.to(self._device), int(places[0]))
        own = [handed["inputs_embeds"][0, self._tensor(places)], *(handed.get("deepstack_visual_embeds") or ())]
        counts = [self._processor.tokens_of(image) for image in images]
        positions = handed.get("position_ids")
        offsets = (
            positions[:, 0].cpu().numpy() - np.arange(len(ids))
            if positions is not None and positions.ndim == 3
            else None
        )
        for rows, at in zip(torch.stack(own, 1).split(counts), np.split(places, np.cumsum(counts)[:-1]), strict=True):
            before, after = (0, 0) if offsets is None else offsets[-1, [at[0] - 1, at[-1] + 1]].tolist()
            yield _Encoded(rows, None if offsets is None else offsets[:, at] - before, after - before)

    def _handed(self, inputs: Any, first: int) -> dict[str, Any]:
        """What the model hands to its language model. `first` is the place of the first image's first token."""
        handed: dict[str, Any] = {}

        def stop(_: nn.Module, args: Any, given: dict[str, Any]) -> None:
            handed.update(given)
            raise _Reached

        with self._language_model.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
            self._model(**inputs, use_cache=False)
        by_kind = own if isinstance(own := handed.get("attention_mask"), dict) else {"full": own, "sliding": own}
        masks = {kind: mask for kind, mask in by_kind.items() if isinstance(mask, MaskRequest)}
        unknown = {name for name, value in handed.items() if isinstance(value, Tensor)} - _FOLLOWED - _FROM_IDS
        if unknown or any(mask.allows(0, 1) for mask in masks.values()):
            raise InputError(
                f"{self._name} takes images through {min(unknown, default='a mask')}, which Forge cannot follow"
            )
        self._bidirectional |= {"sliding" in kind for kind, mask in masks.items() if mask.allows(first, first + 1)}
        return handed

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, torch.long, self._device)

    @property
    def _name(self) -> str:
        return type(self._model).__name__


def _positions(microbatch: MicroBatch, encoded: Sequence[_Encoded]) -> np.ndarray:
    """[axes, tokens]: the positions of M-RoPE, in which an image takes fewer than it has tokens."""
    positions = np.tile(microbatch.positions, (len(np.asarray(encoded[0].offsets)), 1))
    shifts, so_far = np.zeros((2, len(microbatch)), int)
    for placed, own in zip(microbatch.images, encoded, strict=True):
        positions[:, placed.places] += own.offsets
        shifts[placed.stop - 1] = own.shift
    for span in microbatch.spans:
        own_tokens = slice(span.tokens.start, span.tokens.stop)
        so_far[own_tokens] = shifts[own_tokens].cumsum() + (so_far[span.prefix[-1]] if len(span.prefix) else 0)
    return positions + so_far - shifts


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
