"""The frozen weights under a LoRA adapter, in one block of memory that the trainer and the engine both compute with.

They are laid out as vLLM fuses them, so q, k and v are neighbours, as are gate and up. A weight of transformers' model
is then some rows of one of vLLM's, and neither needs a copy.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forge.config.model import ModelSpec
from forge.models.loading import empty_model, give_weights, load_hf_config
from forge.weights.manifest import WeightsError
from forge.weights.shared_block import shared_block

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_ALIGNMENT = 256
# vLLM pads the embeddings and the head to a multiple of this many rows.
_VOCABULARY_UNIT = 64


class SharedBase:
    """Maps the weights that `spec.shared_base` names, after loading them if no process on this device holds them."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        assert spec.shared_base
        self._spec, self._dtype = spec, getattr(torch, spec.dtype)
        model = empty_model(spec, torch.device("meta"))
        own_names = {parameter: name for name, parameter in model.named_parameters()}
        self._tied = {name: own_names[one] for name, one in model.named_parameters(remove_duplicate=False)}
        self._parts = _fused_parts(model)
        tables = {own_names[layer.weight] for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}
        end = 0
        for name, parts in self._parts.items():
            rows = _rounded_up(sum(shape[0] for shape in parts.values()), _VOCABULARY_UNIT if name in tables else 1)
            self._places[name] = end, (shape := (rows, *next(iter(parts.values()))[1:]))
            end += _rounded_up(math.prod(shape) * self._dtype.itemsize, _ALIGNMENT)
        self._memory = shared_block(spec.shared_base, end, device, self._fill)

    def fused(self) -> dict[str, Tensor]:
        """The parameters as vLLM has them, with tied ones once."""
        return _apart(self._fused_in(self._memory))

    def plain(self) -> dict[str, Tensor]:
        """The parameters as transformers has them, with tied ones once."""
        return _apart(self._plain_in(self._memory))

    def _fused_in(self, memory: Tensor) -> dict[str, Tensor]:
        return {
            name: memory[start:][: math.prod(shape) * self._dtype.itemsize].view(self._dtype).view(shape)
            for name, (start, shape) in self._places.items()
        }

    def _plain_in(self, memory: Tensor) -> dict[str, Tensor]:
        weights = {}
        for name, rest in self._fused_in(memory).items():
            for part, shape in self._parts[name].items():
                weights[part], rest = rest[: shape[0]], rest[shape[0] :]
        return weights

    @torch.no_grad()
    def _fill(self, memory: Tensor) -> None:
        weights = self._plain_in(memory)
        unset = set(weights)

        def receive(name: str, tensor: Tensor) -> None:
            if name in self._tied:
                weights[self._tied[name]].copy_(tensor)
                unset.discard(self._tied[name])

        give_weights(self._spec, load_hf_config(self._spec), self._dtype, receive)
        if unset:
            raise WeightsError(f"the starting weights lack {min(unset)}")


def model_on_shared_base(spec: ModelSpec, device: torch.device) -> Any:
    """transformers' model with the starting weights, frozen."""
    weights = SharedBase(spec, device).plain()
    model = empty_model(spec, torch.device("cpu")).requires_grad_(False)  # Memory that is never touched costs nothing.
    use_weights(model, weights)
    return model.to(device)


def use_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Make each of the model's parameters the very tensor of its name."""
    parameters = dict(model.named_parameters())
    own, given = ({name: (one.shape, one.dtype) for name, one in named.items()} for named in (parameters, weights))
    if differing := sorted(name for name in own.keys() | given if own.get(name) != given.get(name)):
        raise WeightsError(
            f"{type(model).__name__} does not hold {differing[0]} as the shared base does; "
            "set trainer.lora.share_base=false"
        )
    for name, parameter in parameters.items():
        parameter.data = weights[name]


def _fused_parts(model: nn.Module) -> dict[str, dict[str, torch.Size]]:
    """For each of vLLM's parameters, the shapes of those that it is made of, from its first rows to its last."""
    places = {part: (fused, index) for fused, parts in _FUSED.items() for index, part in enumerate(parts)}
    found = defaultdict(list)
    for name, parameter in model.named_parameters():
        *path, layer, kind = name.split(".")
        fused, index = places.get(layer, (layer, 0))
        found[".".join([*path, fused, kind])].append((index, name, parameter.shape))
    return {fused: {name: shape for _, name, shape in sorted(parts)} for fused, parts in found.items()}


def _apart(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same memory, each in a storage of its own. Libraries take tensors of one storage to be tied."""
    return {name: torch.from_dlpack(view) for name, view in views.items()}


def _rounded_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit
