"""Turns a checkpoint into a Hugging Face folder, in one process."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from forge.config.model import ModelSpec, weights_checksum
from forge.config.schema import LoraConfig
from forge.training import checkpoint, export, lora
from forge.training.checkpoint_format import Checkpoint, Damaged
from forge.training.loading import by_block, load_model, weights_of
from forge.weights.buckets import Shard

_CHECKERS = 8


def export_checkpoint(source: Checkpoint, spec: ModelSpec, config: LoraConfig, template: str | None, to: Path) -> None:
    """Raises Damaged."""
    with ThreadPoolExecutor(_CHECKERS) as pool:
        found = pool.map(lambda n: checkpoint.check(source.path, source.tensor_files, n, _CHECKERS), range(_CHECKERS))
        for damage in filter(None, found):
            raise Damaged(damage)
    model = export.skeleton(spec)
    if config.rank:
        lora.add_adapters(model, config, torch.float32)
        adapters = dict(_read(source.path, lora.adapters_of(model)))
        if config.export == "adapter" and not spec.is_merged:
            export.save_adapter(adapters, spec, config, source.state.config["model"], template, to)
            return
        source.state.require_weights(weights_checksum(spec.folder), spec.folder)
        starting = weights_of(load_model(spec, torch.float32).requires_grad_(False)).items()
        weights = export.with_adapters(starting, adapters, spec, config)
    else:
        weights = _read(source.path, weights_of(model))
    export.save_model(weights, spec, template, to)


def _read(folder: Path, like: Mapping[str, Tensor]) -> export.Weights:
    reader = checkpoint.Reader(folder)
    reader.require({checkpoint.MODEL + name: tuple(tensor.shape) for name, tensor in like.items()}, checkpoint.MODEL)
    for block in by_block(like.items()):
        whole = {name: torch.empty_like(tensor, device="cpu") for name, tensor in block.items()}
        reader.fill([Shard(checkpoint.MODEL + n, t, (0,) * t.ndim, tuple(t.shape), t.dtype) for n, t in whole.items()])
        yield from whole.items()
