"""The ranks of a role: their process groups, their collectives, and how they divide the model and the tokens.

    rank          0 1 2 3 | 4 5 6 7     dp_replicate 2: each half holds the model, sharded by FSDP2
    experts       a b a b | a b a b     ep 2: neighbours split them, and FSDP2 shards each part over ep_shard 2
    micro-batch   p p q q | r r s s     cp 2: neighbours split its tokens

Neighbours exchange tokens in every layer, so they are the ranks most likely to share a host. Counting collectives and
leaving some out takes private names of torch, which this module holds.
"""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import FakeWork
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from forge.config.schema import ParallelismConfig
from forge.errors import InputError


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @staticmethod
    def join() -> "World":
        """Join the process group that the environment describes, as the provisioner or torchrun sets it.

        Ranks take the visible GPUs in turn. When they outnumber them they use gloo, as NCCL refuses to share.
        """
        device, backend, size = torch.device("cpu"), "gloo", int(os.environ.get("WORLD_SIZE", "1"))
        if gpus := torch.cuda.device_count():
            if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
                # Micro-batches differ in size, and fixed segments would waste gigabytes between their tensors.
                torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
            torch.cuda.set_device(device)
            if size > 1 and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpus:
                backend = "cpu:gloo,cuda:nccl"
        if not dist.is_initialized():
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend, **(alone if size == 1 else {}))
        return World(dist.get_rank(), dist.get_world_size(), device)

    def gather(self, item: Any) -> list[Any]:
        """Every rank's `item`, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def gather_on_first(self, item: Any) -> list[Any]:
        """Every rank's `item` on rank 0, and nothing on the others."""
        items = [item] * self.size
        if self.size > 1:
            dist.gather_object(item, None if self.rank else items, dst=0)
        return [] if self.rank else items


class Mesh:
    """Making one, and each of its methods, is collective."""

    def __init__(self, world: World, config: ParallelismConfig, exactly: bool) -> None:
        """Unless `exactly`, each degree is cut to what the ranks allow, as the reference may have other ranks."""
        self._world = world
        self._replicas = math.gcd(config.dp_replicate, world.size)
        ep, cp = math.gcd(config.ep, world.size // self._replicas), math.gcd(config.cp, world.size)
        if exactly and ParallelismConfig(ep=ep, cp=cp, dp_replicate=self._replicas) != config:
            raise InputError(f"trainer.parallelism's cp, and ep x dp_replicate, must divide the {world.size} ranks")
        self._ep = ep
        self.splitting_experts = _own_group(torch.arange(world.size).view(-1, ep)) if ep > 1 else None
        self.splitting_tokens = _own_group(torch.arange(world.size).view(-1, cp)) if cp > 1 else None

    def for_dense_weights(self) -> DeviceMesh:
        return self._for_fsdp(1)

    def for_split_experts(self) -> DeviceMesh:
        return self._for_fsdp(self._ep)

    def _for_fsdp(self, parts: int) -> DeviceMesh:
        """The device mesh of the ranks that hold the same one of a tensor's `parts` as this one."""
        device = self._world.device.type
        grid = torch.arange(self._world.size).view(self._replicas, -1, parts)  # [replica, shard, part]
        sharding = _own_group(grid.mT.flatten(0, 1))
        if self._replicas == 1:
            return DeviceMesh.from_group(sharding, device)
        groups, own = [_own_group(grid.flatten(1).T), sharding], grid[..., self._world.rank % parts]
        return DeviceMesh.from_group(groups, device, own, mesh_dim_names=("replicate", "shard"))


def _own_group(ranks: Tensor) -> Any:
    """Makes a process group of each row."""
    return dist.group.WORLD if len(ranks) == 1 else dist.new_subgroups_by_enumeration(ranks.tolist())[0]


class Collectives:
    """The collectives with which FSDP2 gathers a model's weights and reduces their gradients."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        meshes = {weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)}
        self._backends: list[Any] = [group._get_backend(device) for mesh in meshes for group in mesh.get_all_groups()]

    def count(self) -> int:
        """A number that rises by one with each."""
        return sum(backend._get_sequence_number_for_group() for backend in self._backends)

    def skipping(self, count: int) -> TorchDispatchMode:
        """In this block the first `count` collectives send nothing, and give zeros."""
        return _Skipping(count)


class _Skipping(TorchDispatchMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._left = count

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if function.namespace != "c10d" or not self._left:
            return function(*args, **kwargs or {})
        self._left -= 1
        outputs = args[0]
        return (outputs if isinstance(outputs, list) else outputs.zero_()), FakeWork().boxed()
