"""What a model's safetensors files hold, from their headers: which tensors are quantized, and where their scales are.

It needs no torch, so a scheme that cannot be dequantized is refused before any process starts.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from forge.errors import InputError

_FLOAT_TYPES, _FP8_TYPES = ("F64", "F32", "F16", "BF16"), ("F8_E4M3", "F8_E5M2")
_METHODS = ("fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "modelopt", "compressed-tensors")
_FP4_BLOCK, _USUAL_BLOCK = 32, 128
# They say how an inference engine is to round activations and its KV cache, and are no part of any weight.
_ACTIVATION_SCALE = re.compile(r"([._](input|activation)|\.(q|k|v|kv|prob))_scale(_ub)?$")
_ADVICE = "only FP8 and MXFP4 with their scales can be dequantized for training, so use its full-precision weights"


@dataclass(frozen=True)
class Entry:
    """One tensor of a safetensors file."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Quantized:
    """A weight that is stored as codes, which are multiplied by one scale for each block."""

    codes: Entry
    scales: Entry
    shape: tuple[int, ...]
    """The number of values along each axis. A byte of FP4 holds two."""
    block: tuple[int, ...]
    transposed: bool = False
    """Whether the model has the last two axes the other way round."""

    @property
    def is_fp4(self) -> bool:
        return self.codes.dtype not in _FP8_TYPES


def unsupported_quantization(settings: Mapping[str, Any]) -> str | None:
    """The scheme that a config.json declares, if it cannot be dequantized."""
    if not (declared := settings.get("quantization_config")):
        return None
    if (method := declared.get("quant_method", "modelopt" if "quant_algo" in declared else None)) not in _METHODS:
        return str(method or "an unnamed method")
    if re.search("FP4|INT|W4", algorithm := str(declared.get("quant_algo"))):
        return algorithm
    if declared.get("transform_config"):
        return f"{method} and rotated weights"
    kinds = {f"{weights.get('type')}{weights.get('num_bits')}" for weights in _weight_schemes(declared)}
    return f"{method} {min(others)}" if (others := kinds - {"float8"}) else None


def refuse_unsupported_quantization(name: str, settings: dict[str, Any]) -> None:
    if scheme := unsupported_quantization(settings):
        raise InputError(f"{name} is quantized with {scheme}; {_ADVICE}")


def _weight_schemes(declared: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (declared.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def list_weights(folder: str, settings: dict[str, Any]) -> dict[str, Entry | Quantized]:
    """The tensors by the names that they would have unquantized. `settings` is the folder's config.json."""
    refuse_unsupported_quantization(folder, settings)
    entries, declared = _entries(Path(folder)), settings.get("quantization_config") or {}
    found = {name: _with_scales(entry, entries, declared) for name, entry in entries.items()}
    scales = {one.scales.name for one in found.values() if isinstance(one, Quantized)}
    if scales or declared:
        scales |= set(filter(_ACTIVATION_SCALE.search, entries))
    weights: dict[str, Entry | Quantized] = {}
    for name, one in found.items():
        if isinstance(one, Quantized):
            weights[name.removesuffix("_blocks")] = one
        elif name not in scales:
            if one.dtype not in _FLOAT_TYPES:
                refuse_codes(one.path, name, one.dtype, one.dtype.startswith("F"))
            weights[name] = one
    return weights


def refuse_codes(path: Path, name: str, dtype: str, is_float: bool) -> None:
    """Refuse weights of integers or of floats below 16 bits. Masks, positions and routing tables may be integers."""
    if is_float or name.endswith(("weight", "weight_packed", "_blocks")):
        raise InputError(f"{path} holds {name} as {dtype}, so the model is quantized; {_ADVICE}")


def _entries(folder: Path) -> dict[str, Entry]:
    entries, index, whole = {}, folder / "model.safetensors.index.json", folder / "model.safetensors"
    try:
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else set()
        for path in [whole] if whole.is_file() else [folder / file for file in sorted(files)]:
            with safe_open(path, "numpy") as tensors:
                for name in tensors.offset_keys():
                    header = tensors.get_slice(name)
                    entries[name] = Entry(path, name, header.get_dtype(), tuple(header.get_shape()))
    except (SafetensorError, OSError, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"the weights in {folder} cannot be read: {error}") from None
    return entries


def _with_scales(codes: Entry, entries: dict[str, Entry], declared: dict[str, Any]) -> Entry | Quantized:
    if codes.dtype not in (*_FP8_TYPES, "U8", "I8") or len(codes.shape) < 2:
        return codes
    name, layer = codes.name, codes.name.removesuffix(".weight")
    if name.endswith("_blocks") and codes.dtype == "U8":  # gpt-oss: [experts, outputs, blocks, 16 bytes].
        scales = entries.get(f"{name.removesuffix('_blocks')}_scales")
        if not scales or codes.shape != (*scales.shape, _FP4_BLOCK // 2):
            return codes
        return replace(_fp4(codes, scales), transposed=True)
    names = (f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{layer}.scale", f"{layer}.qscale_weight")
    if not (scales := next(filter(None, map(entries.get, names)), None)):
        return codes
    if codes.dtype in _FP8_TYPES:
        return Quantized(codes, scales, codes.shape, _block(codes, scales, declared))
    # DeepSeek-V4 packs FP4 into int8. Only the config tells that from 8-bit integers with a scale for every 16.
    is_fp4 = declared.get("quant_method") == "fp8" and scales.dtype not in _FP8_TYPES
    fits = scales.shape == (*codes.shape[:-1], 2 * codes.shape[-1] / _FP4_BLOCK)
    return _fp4(codes, scales) if is_fp4 and fits else codes


def _fp4(codes: Entry, scales: Entry) -> Quantized:
    *outer, blocks = scales.shape
    return Quantized(codes, scales, (*outer, blocks * _FP4_BLOCK), (*[1] * len(outer), _FP4_BLOCK))


def _block(codes: Entry, scales: Entry, declared: dict[str, Any]) -> tuple[int, ...]:
    """The size of an FP8 block along each axis. The last block may be smaller, so the shapes alone do not tell it."""
    stated = [declared.get("weight_block_size"), *(one.get("block_structure") for one in _weight_schemes(declared))]
    usual = next((one for one in stated if isinstance(one, list)), [_USUAL_BLOCK] * 2)
    rank = len(codes.shape)
    counts, block = (*scales.shape, *[1] * rank)[:rank], []
    for size, count, declared_size in zip(codes.shape, counts, [*[1] * rank, *usual][-rank:], strict=True):
        sizes = [size, 1]
        if len(scales.shape) == rank:
            sizes += [declared_size, *([size // count] if size % count == 0 else [])]
        block += [one for one in sizes if math.ceil(size / one) == count][:1]
    if len(block) < rank or math.prod(counts) != math.prod(scales.shape):
        raise InputError(
            f"{scales.path} holds {scales.name} in the shape {[*scales.shape]}, which does not fit a weight of "
            f"{[*codes.shape]} in blocks of {usual}"
        )
    return tuple(block)
