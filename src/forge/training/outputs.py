"""The weights that leave the trainer, for the policy and for the run's model/. All ranks call these together."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forge.config.model import ModelSpec
from forge.config.schema import LoraConfig, TrainingConfig
from forge.models import export, lora
from forge.models.loading import weights_of
from forge.models.towers import towers_of
from forge.training.parallel import gathered, held_once, local, shard_of
from forge.training.world import World
from forge.weights.buckets import Shard, place


@torch.no_grad()
def own_shards(model: nn.Module, world: World, spec: ModelSpec, config: LoraConfig) -> list[Shard]:
    """This rank's part of a version, with parameters to be sent in the dtype that the roles compute in."""
    adapters, dtype = lora.adapters_of(model) if config.rank else {}, getattr(torch, spec.dtype)
    # Experts' adapters are sharded as the experts are, but a linear layer's rows need all of its A.
    linear = _whole(model, world, {n: t for n, t in adapters.items() if t.ndim == 2 and not spec.synced_adapter})
    shards = []
    for name, tensor in held_once(adapters if spec.synced_adapter else _base_weights(model), world).items():
        shard = shard_of(model, name, tensor)
        name, rows = lora.plain_name(name), shard.tensor
        a, b = lora.factor_names(name)
        if a in linear:
            rows = lora.merged(model, shard.name, rows, shard.start[0], linear[a], linear[b], config).to(dtype)
        elif a in adapters:
            rows = lora.merged(model, name, rows, 0, local(adapters[a]), local(adapters[b]), config).to(dtype)
        shards.append(
            replace(shard, name=name, tensor=rows, dtype=dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
        )
    return shards


def save(
    model: nn.Module, world: World, spec: ModelSpec, config: TrainingConfig, checksum: str | None, folder: Path
) -> None:
    """Rank 0 writes the whole model or the adapter. `checksum` is that of the weights that the run began with."""
    settings = config.trainer.lora
    adapters = dict(gathered(model, world, lora.adapters_of(model)))
    if settings.rank and settings.export == "adapter" and not spec.is_merged:
        if world.rank == 0:
            export.save_adapter(adapters, spec, settings, config.model, config.chat_template, folder)
        return
    held = without_frozen_towers(model, _base_weights(model))
    weights = ((lora.plain_name(name), tensor) for name, tensor in gathered(model, world, held))
    try:
        if world.rank == 0:
            dtype = export.chosen_dtype(config.export_dtype, spec.dtype, settings)
            whole = export.ModelExport(spec, [*map(lora.plain_name, held)], checksum, dtype)
            base = whole.left_to_the_files(weights) if adapters else weights
            whole.write(export.with_adapters(base, adapters, spec, settings), config.chat_template, folder)
    finally:
        deque(weights, maxlen=0)  # No rank is left waiting in a gather, even if the disk is full.


def without_frozen_towers(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Checkpoints and exports leave those to the starting model's files."""
    towers = [tower for tower in towers_of(model).values() if not any(p.requires_grad for p in tower.parameters())]
    frozen = tuple(f"{name}." for name, module in model.named_modules() if module in towers)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(frozen)}


def _base_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights_of(model).items() if not lora.is_adapter(name)}


def _whole(model: nn.Module, world: World, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Small tensors, on every rank and in one exchange."""
    if world.size == 1 or not tensors:
        return {name: local(tensor) for name, tensor in tensors.items()}
    own = (shard_of(model, name, tensor) for name, tensor in held_once(tensors, world).items())
    blocks = defaultdict(list)
    for parts in world.gather({shard.name: (shard.start, shard.tensor.to("cpu", copy=True)) for shard in own}):
        for name, block in parts.items():
            blocks[name].append(block)
    return {name: place(torch.empty(tensor.shape), blocks[name]) for name, tensor in tensors.items()}
