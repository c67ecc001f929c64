"""The parts of a multimodal model that lie beside its language model: encoders of images or sound, and projectors."""

from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from forge.config.model import ModelSpec

_LANGUAGE_MODELS = ("language_model", "text_model")


def language_model_in(module: nn.Module) -> nn.Module | None:
    """The child that is the language model, if this module joins one to towers."""
    return next((child for name, child in module.named_children() if name in _LANGUAGE_MODELS), None)


def towers_of(model: Any) -> dict[str, nn.Module]:
    """The towers and their projectors, by their names in `model.base_model`."""
    language_model = language_model_in(model.base_model)
    children = model.base_model.named_children() if language_model else ()
    return {name: child for name, child in children if child is not language_model}


def drop_unused_towers(model: Any, spec: ModelSpec) -> None:
    """A projector stays, since some models pass their special tokens through it."""
    for name, tower in towers_of(model).items():
        if isinstance(tower, PreTrainedModel) and (spec.vision == "unused" or "audio" in name):
            setattr(model.base_model, name, None)
            if model.config.model_type == "qwen2_audio":  # It asks for its tower's device in every pass (5.17, 5.27).
                del model.base_model._modules[name]
                setattr(model.base_model, name, SimpleNamespace(device=None))


def freeze_untrained_towers(model: Any, spec: ModelSpec) -> None:
    for name, tower in towers_of(model).items():
        if spec.vision != "trained" or "audio" in name:
            tower.requires_grad_(False)
