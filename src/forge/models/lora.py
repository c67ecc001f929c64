"""Low-rank adapters on a frozen model: a weight W acts as W + scale * B @ A, and only A and B are trained.

Linear layers get peft's. Routed experts get theirs beside their own weights, as [experts, rank, in] and
[experts, out, rank], so that expert parallelism splits them too; `forge.moe.layers` applies those.
"""

import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from forge.config.model import lora_alpha
from forge.config.schema import LoraConfig
from forge.errors import InputError, suggest
from forge.models.loading import blocks_of, shared_parameters, weights_of
from forge.moe.layers import holds_experts
from forge.moe.replay import ROUTER_NAMES

# An indexer only picks keys, so it gets no gradient. Mamba reads the weight of `dt_proj`, and never calls the layer.
_INERT = {"indexer", "dt_proj"}
# peft 0.22 refuses an adapter on the `out_proj` of these, as their fused kernels would pass it over.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def peft_config(model: nn.Module, config: LoraConfig) -> Any:
    """peft's config for the linear layers of a model that has no adapters yet."""
    import peft

    layers = adaptable_layers(model)
    for wanted in config.target_modules:
        if not any(f".{name}".endswith(f".{wanted}") for name in layers):
            known = {name.rpartition(".")[2] for name in layers}
            raise InputError(f"trainer.lora.target_modules: no block has a linear {wanted}; {suggest(wanted, known)}")
    endings = tuple(f".{wanted}" for wanted in config.target_modules) or ""
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=lora_alpha(config),
        target_modules=[name for name in layers if f".{name}".endswith(endings)],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )


def adaptable_layers(model: Any) -> dict[str, nn.Module]:
    """The linear layers within the language model's blocks on which an adapter learns, and acts as it does merged.

    A subclass may do anything with its weight, as DeepSeek-V4's grouped layers do. Layers that share a
    weight, as Zamba's do, would each get an adapter of their own.
    """
    beside_experts = (module for module in model.modules() if any(map(holds_experts, module.children())))
    routers = (getattr(module, name) for module in beside_experts for name in ROUTER_NAMES if hasattr(module, name))
    eligible = {part for block in blocks_of(model) for part in block.modules() if type(part) in (nn.Linear, Conv1D)}
    eligible -= {part for router in routers for part in router.modules()}
    shared = shared_parameters(model)
    eligible = {part for part in eligible if part.weight not in shared}
    left_out = _INERT | ({"out_proj"} if model.config.model_type in _MAMBAS else set())
    named = model.named_modules()
    return {name: module for name, module in named if module in eligible and left_out.isdisjoint(name.split("."))}


def add_adapters(model: Any, config: LoraConfig, dtype: torch.dtype) -> None:
    """Freeze the model, and give it adapters with no values yet."""
    import peft

    model.requires_grad_(False)
    try:
        peft.inject_adapter_in_model(peft_config(model, config), model)
    except ValueError as error:
        raise InputError(f"peft refuses these layers; set trainer.lora.target_modules: {error}") from None
    experts = [module for module in model.modules() if holds_experts(module)] if config.experts else []
    if config.experts and not experts:
        raise InputError(f"trainer.lora.experts=true, but {type(model).__name__} has no experts")
    for module in experts:
        module.lora_scale = lora_alpha(config) / config.rank
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
            weight = getattr(module, name)
            count, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
            setattr(module, f"{name}_lora_A", nn.Parameter(weight.new_empty(count, config.rank, inputs)))
            setattr(module, f"{name}_lora_B", nn.Parameter(weight.new_empty(count, outputs, config.rank)))
    for adapter in adapters_of(model).values():
        adapter.data = adapter.data.to(dtype)
    model.eval()


def is_adapter(name: str) -> bool:
    return bool(re.search(r"[._]lora_[AB]\b", name))


def adapters_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights_of(model).items() if is_adapter(name)}


def plain_name(name: str) -> str:
    """A weight's name in the model without adapters."""
    return name.replace(".base_layer.", ".")


def factor_names(name: str) -> tuple[str, str]:
    """What the A and the B of the weight with this plain name are called, if it has them."""
    if (layer := name.removesuffix(".weight")) != name:
        return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"
    return f"{name}_lora_A", f"{name}_lora_B"


def starting_value(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A factor's first value, as in peft: B is zero, so the model is unchanged, and A is as a new linear layer."""
    if "lora_B" in name:
        return torch.zeros(()).expand(shape)
    generator = torch.Generator().manual_seed(random.Random(f"{seed}/{name}").getrandbits(63))
    return torch.empty(shape).uniform_(-(shape[-1] ** -0.5), shape[-1] ** -0.5, generator=generator)


def merged(model: nn.Module, name: str, rows: Tensor, first: int, a: Tensor, b: Tensor, config: LoraConfig) -> Tensor:
    """`rows` of the weight `name` in float32, with their part of the adapter, which starts at its row `first`."""
    module = model.get_submodule(name.rpartition(".")[0])
    left, right = (a.mT, b.mT) if isinstance(module, Conv1D) or getattr(module, "is_transposed", False) else (b, a)
    own = slice(first, first + len(rows))
    left, right = (part.to(rows.device, torch.float32) for part in (left[own], right[own] if a.ndim == 3 else right))
    return (left @ right).mul_(lora_alpha(config) / config.rank).add_(rows)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    # peft's own switch also freezes the adapters, and would miss FSDP2's other copy of them as it thaws them.
    switches = {"_disable_adapters": True, "lora_scale": 0.0}
    before = [(part, key, vars(part)[key]) for part in model.modules() for key in switches if key in vars(part)]
    for part, key, _ in before:
        setattr(part, key, switches[key])
    try:
        yield
    finally:
        for part, key, value in before:
            setattr(part, key, value)
