"""Reads the tensors of a model's files under their stored names, and dequantizes FP8 and MXFP4 as they are read."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from forge.config.model import read_model_config
from forge.config.weight_files import Entry, Quantized, list_weights, refuse_codes
from forge.errors import InputError

_E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


@dataclass(frozen=True)
class Dequantized:
    """A quantized weight that is read when it is indexed, as a slice of a safetensors file is."""

    layout: Quantized
    codes: Tensor
    scales: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, rows, columns = self.layout.shape
        return (*outer, columns, rows) if self.layout.transposed else self.layout.shape

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        """`index` is `...` or slices. Of stacked experts, it reads only those that are asked for, one at a time."""
        index = index if isinstance(index, tuple) else (index,)
        counts = [math.ceil(size / block) for size, block in zip(self.layout.shape, self.layout.block, strict=True)]
        scales = self.scales.view(counts)
        if len(self.shape) == 2:
            return self._values(self.codes, scales, self.layout.block)[index].to(self.dtype)
        experts = range(self.shape[0])[slice(None) if index[0] is ... else index[0]]
        stacked = torch.empty(len(experts), *self.shape[1:], dtype=self.dtype)
        for own, expert in zip(stacked, experts, strict=True):
            own.copy_(self._values(self.codes[expert], scales[expert // self.layout.block[0]], self.layout.block[1:]))
        return stacked[index if index[0] is ... else (slice(None), *index[1:])]

    def _values(self, codes: Tensor, scales: Tensor, block: tuple[int, ...]) -> Tensor:
        if self.layout.is_fp4:  # The low half of a byte comes first.
            values = torch.embedding(_fp4_pairs(), codes.view(torch.uint8).int()).flatten(1)
        else:
            values = codes.float()
        # A scale that is stored as a plain byte is an exponent (E8M0).
        scales = (scales if scales.is_floating_point() else scales.view(torch.float8_e8m0fnu)).float()
        for axis, size in enumerate(block):
            if scales.shape[axis] > 1:
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
        values.mul_(scales)
        return values.mT if self.layout.transposed else values


@cache
def _fp4_pairs() -> Tensor:
    """The two values of each byte."""
    return torch.tensor([[low, high] for high in _E2M1 for low in _E2M1], dtype=torch.float32, device="cpu")


def stored_tensors(folder: str, dtype: torch.dtype = torch.float32, as_slices: bool = False) -> dict[str, Any]:
    """Every weight in `folder`, by the name that it would have in an unquantized checkpoint. `tensor[...]` reads one.

    The files are only mapped into memory. Quantized weights come in `dtype`, with their scales applied and not listed.
    The others are tensors, or `as_slices` the slices of safetensors, which transformers reads one at a time.
    """
    if not (weights := list_weights(folder, read_model_config(folder))):
        return {**_pickled(Path(folder))}
    opened = cache(lambda path: safe_open(path, "pt"))

    def mapped(entry: Entry) -> Tensor:
        return opened(entry.path).get_tensor(entry.name)

    def weight(one: Entry | Quantized) -> Any:
        if isinstance(one, Quantized):
            return Dequantized(one, mapped(one.codes), mapped(one.scales), dtype)
        return opened(one.path).get_slice(one.name) if as_slices else mapped(one)

    return {name: weight(one) for name, one in weights.items()}


def _pickled(folder: Path) -> dict[str, Tensor]:
    """Only torch can tell the types in these files."""
    tensors = {}
    for path in sorted(folder.glob("pytorch_model*.bin")):
        try:
            held = load_state_dict(str(path))
        except Exception as error:  # A damaged pickle can give any error.
            raise InputError(f"the weights in {path} cannot be read: {error}") from None
        for name, tensor in held.items():
            if isinstance(tensor, Tensor):
                if tensor.dtype.itemsize == 1 or not tensor.is_floating_point():
                    refuse_codes(path, name, str(tensor.dtype), tensor.is_floating_point())
                tensors[name] = tensor
    if not tensors:
        raise InputError(f"the weights in {folder} cannot be read: it has no model.safetensors, nor an index of shards")
    return tensors
