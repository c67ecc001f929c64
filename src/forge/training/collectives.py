"""Counts a rank's collectives, and leaves some out. It holds the private names of torch that this takes."""

from typing import Any

import torch
from torch import nn
from torch._C._distributed_c10d import FakeWork
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Collectives:
    """Those with which FSDP2 gathers a model's weights and reduces their gradients."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        meshes = {weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)}
        self._backends: list[Any] = [group._get_backend(device) for mesh in meshes for group in mesh.get_all_groups()]

    def count(self) -> int:
        """A number that rises by one with each."""
        return sum(backend._get_sequence_number_for_group() for backend in self._backends)

    def skipping(self, count: int) -> TorchDispatchMode:
        """In this block the first `count` send nothing, and give zeros."""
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
