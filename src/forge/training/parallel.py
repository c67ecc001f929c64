"""Shards a model over the ranks, and puts its tensors together again: FSDP2, and expert parallelism for experts."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils.checkpoint import checkpoint

from forge.config.model import ModelSpec
from forge.config.schema import TrainerConfig
from forge.errors import InputError
from forge.models import lora
from forge.models.causal_lm import CausalLM
from forge.models.compiling import compile_model
from forge.models.device import ComputeCopies
from forge.models.gradients import always_use_all_of, require_gradients, use_idle_experts
from forge.models.loading import (
    blocks_of,
    empty_model,
    give_weights,
    load_hf_config,
    remote_class,
    rescaled,
    shared_parameters,
)
from forge.models.packing import filler
from forge.models.shared_base import model_on_shared_base
from forge.models.towers import freeze_untrained_towers
from forge.moe import layers
from forge.moe.layers import expert_layer
from forge.training.world import Mesh, World
from forge.weights.buckets import Shard, place

# More than any pass of `CausalLM.calibrate` holds.
_CALIBRATION_TOKENS = 64


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def held_once(tensors: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    """The tensors that this rank answers for, so that each element counts on exactly one. Replicas take turns."""

    def is_own(turn: int, tensor: Tensor) -> bool:
        if not isinstance(tensor, DTensor):
            return world.rank == 0
        mesh = tensor.device_mesh
        return mesh.ndim == 1 or turn % mesh.size(0) == mesh.get_local_rank(0)

    return {name: tensor for turn, (name, tensor) in enumerate(tensors.items()) if is_own(turn, tensor)}


def gathered(model: nn.Module, world: World, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The model's weights or gradients, whole and on the CPU of rank 0, one at a time. Other ranks get none.

    `DTensor.full_tensor` knows nothing of split experts, and in torch 2.11 it crashes on GPUs over gloo.
    """
    own = held_once(tensors, world)
    for name, tensor in tensors.items():
        shard = shard_of(model, name, tensor)
        if world.size == 1:
            yield name, shard.tensor.cpu()
        elif blocks := world.gather_on_first(name in own and (shard.start, shard.tensor.to("cpu", copy=True))):
            yield name, place(torch.empty(shard.full_shape, dtype=shard.dtype), filter(None, blocks))


def keep_own(shard: Shard, source: Tensor) -> None:
    """Fill a shard from the whole tensor, or from a DTensor that has at least its rows."""
    if shard.tensor.shape == source.shape:
        shard.tensor.copy_(local(source))
    elif shard.tensor.numel():
        shard.tensor.copy_(local(source).narrow(0, shard.start[0] - _start(source)[0], len(shard.tensor)))


def _start(tensor: Tensor) -> tuple[int, ...]:
    if isinstance(tensor, DTensor) and tensor.device_mesh.size() > 1:
        return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
    return (0,) * tensor.ndim


def shard_of(model: nn.Module, name: str, tensor: Tensor) -> Shard:
    start, shape = _start(tensor), tuple(tensor.shape)
    if layer := expert_layer(model.get_submodule(name.rpartition(".")[0])):
        start, shape = (layer.own.start + start[0], *start[1:]), (layer.num_experts, *shape[1:])
    return Shard(name, local(tensor).detach(), tuple(start), shape, tensor.dtype)


def load_sharded(spec: ModelSpec, config: TrainerConfig, world: World, trained: bool, seed: int = 0) -> CausalLM:
    """This rank's part of the starting model, calibrated. What is `trained` has float32 master weights.

    The model is built and sharded on the meta device, so a rank holds no more than its part and one whole tensor.
    """
    config, dtype = config.resolved(), getattr(torch, spec.dtype)
    mesh = Mesh(world, config.parallelism, exactly=trained)
    stored = "float32" if trained and not config.lora.rank else spec.dtype
    if is_shared := trained and spec.shared_base:
        model = model_on_shared_base(spec, world.device)
    else:
        model = empty_model(replace(spec, dtype=stored), torch.device("meta")).requires_grad_(trained)
    freeze_untrained_towers(model, spec)
    for parameter in model.parameters():
        if not parameter.requires_grad:  # It needs no master weights.
            parameter.data = parameter.data.to(dtype)
    if trained and config.lora.rank:
        lora.add_adapters(model, config.lora, torch.float32)
    splitting = mesh.splitting_tokens.size() if mesh.splitting_tokens else 1
    longest_pass = max(config.max_tokens_per_microbatch, -(-spec.max_tokens // splitting), _CALIBRATION_TOKENS)
    dispatchers = layers.Dispatchers(config.backend, mesh.splitting_experts, longest_pass)
    layers.install(model, dispatchers, _experts_backend(config, model, world, dtype), world.device)
    use_idle_experts(model)
    lm = CausalLM(model, world.device, spec)

    offloaded = trained and config.offload.state
    if world.size > 1 or offloaded:
        _shard(lm, config, world, mesh, dtype, offloaded)
        register_fsdp_forward_method(lm, "calibrate")
    if not is_shared:
        _allocate(lm, torch.device("cpu") if offloaded else world.device)
        # Random experts are drawn whole, so that they do not depend on the split.
        with layers.loading_own_experts(mesh.splitting_experts if spec.random_seed is None else None):
            _fill(model, spec, getattr(torch, stored), world.device)
    _start_adapters(model, seed)
    rescaled(model)  # Now, as a first pass in bfloat16 would rescale only its copies of the weights.
    if trained and dtype != torch.float32 and not isinstance(lm, FSDPModule):
        lm.compute_copies = ComputeCopies(model, dtype)
    lm.calibrate(spec.max_tokens)
    if trained and remote_class(spec.weights_folder):
        require_gradients(model, lambda: lm(filler())[0])
    finish_passes(lm)
    if len(set(world.gather(lm.packs))) > 1:
        raise RuntimeError("the ranks disagree on whether the model can be packed")
    if mesh.splitting_tokens and not lm.packs:
        raise InputError(f"trainer.parallelism.cp must be 1, as {type(model).__name__} cannot be packed")
    lm.context_group = mesh.splitting_tokens
    if config.compile:
        compile_model(lm)
    for index, block in enumerate(blocks_of(lm)) if trained else ():
        # transformers' own switch works only in training mode, which would turn dropout on.
        block.forward = partial(_checkpointed, lm, index, block.forward, config.offload.activations)
        if not lm.packs:  # RWKV leaves its decay unused in a sequence of one token, such as a filler.
            always_use_all_of(block)
    return lm


def _allocate(lm: CausalLM, device: torch.device) -> None:
    # Otherwise a plain parameter that leaves the meta device is replaced in each of its modules, which unties it.
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        lm.to_empty(device=device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)


@torch.no_grad()
def _fill(model: Any, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
    """Give a model that has memory, sharded or not, its starting weights. Its buffers go to `device`."""
    named = model.named_parameters(remove_duplicate=False)
    shards = {lora.plain_name(name): shard_of(model, name, parameter) for name, parameter in named}
    buffers = dict(model.named_buffers(remove_duplicate=False))

    def receive(name: str, tensor: Tensor) -> None:
        if name in shards:
            keep_own(shards[name], tensor)
        elif name in buffers:
            module, _, key = name.rpartition(".")
            setattr(model.get_submodule(module), key, tensor.to(device))

    give_weights(spec, load_hf_config(spec), dtype, receive)


@torch.no_grad()
def _start_adapters(model: nn.Module, seed: int) -> None:
    for name, adapter in lora.adapters_of(model).items():
        shard = shard_of(model, name, adapter)
        keep_own(shard, lora.starting_value(name, shard.full_shape, seed))


def _experts_backend(config: TrainerConfig, model: Any, world: World, dtype: torch.dtype) -> str:
    if config.backend.experts != "auto":
        return config.backend.experts
    grouped = world.device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (9, 0)
    return "torch_mm" if grouped and layers.suits_grouped_gemm(model) else "torch"


def _shard(lm: CausalLM, config: TrainerConfig, world: World, mesh: Mesh, dtype: torch.dtype, offloaded: bool) -> None:
    """Shard block by block, to compute in `dtype` and reduce gradients in float32."""
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mp_policy": precision}
    if offloaded:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")

    def shard(modules: list[nn.Module], over: Any, reshard: bool) -> None:
        for module in modules:
            fully_shard(module, mesh=over, reshard_after_forward=reshard, **options)

    if mesh.splitting_experts:
        experts = list(filter(layers.expert_layer, lm.modules()))
        shard(experts, mesh.for_split_experts(), config.reshard_experts_after_forward)
    dense = mesh.for_dense_weights()
    # A weight can be in one group only, so blocks that share some, as Zamba's do, are left to the whole model's.
    shared = shared_parameters(lm)
    shard([one for one in blocks_of(lm) if shared.isdisjoint(one.parameters())], dense, config.reshard_after_forward)
    shard([lm], dense, reshard=False)


def _check_exchanges(lm: CausalLM) -> None:
    """Raise if an exchange of tokens has failed on the device."""
    for dispatchers in {layer.dispatchers for layer in map(layers.expert_layer, lm.modules()) if layer}:
        dispatchers.check()


def finish_passes(lm: CausalLM) -> None:
    """Put the stored parameters back in place of the gathered or cast ones, before the passes' results are used."""
    _check_exchanges(lm)
    if lm.compute_copies:
        lm.compute_copies.release()
    for module in lm.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def finish_gradients(lm: CausalLM) -> None:
    """Make split experts' gradients means over all ranks, as the others are. Call it once, after the last pass.

    They hold the tokens of every rank, but FSDP2 averages them only over the ranks with the same experts. Its own
    `set_gradient_divide_factor` divides twice where that is one rank (torch 2.13).
    """
    for module in lm.modules():
        if (layer := layers.expert_layer(module)) and len(layer.own) < layer.num_experts:
            for parameter in filter(lambda parameter: parameter.requires_grad, module.parameters()):
                assert parameter.grad is not None
                local(parameter.grad).mul_(len(layer.own) / layer.num_experts)


def _checkpointed(lm: CausalLM, index: int, forward: Any, offloaded: bool, *args: Any, **kwargs: Any) -> Any:
    """The first blocks are recomputed, as the later ones' activations are freed by the time that they are."""
    if index >= lm.recomputed_blocks:
        return forward(*args, **kwargs)
    again = lm.mixers.in_this_pass(partial(forward, **kwargs))
    with torch.autograd.graph.save_on_cpu(pin_memory=args[0].is_cuda) if offloaded else nullcontext():
        return checkpoint(again, *args, use_reentrant=False, preserve_rng_state=False)
