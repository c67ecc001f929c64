"""The ranks of a role, and their process groups."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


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
