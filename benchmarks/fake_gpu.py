"""Counts the bytes of live tensors while the real trainer runs a full-size layout with no GPU and no numbers.

Tensors are torch's fake ones, and the process is rank 0 of a fake process group. What depends on values is replaced:
calibration is skipped, every expert gets as many tokens, and the fused dispatcher and SwiGLU are stood in for by
functions that save the same tensors. Attention and logits take the paths that they take on a GPU.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forge.models import attention, causal_lm
from forge.moe import layers
from forge.moe.dispatcher import Dispatched, Layout
from forge.training import parallel
from forge.training.world import Collectives, Mesh, World


class LiveBytes(TorchDispatchMode):
    """Follows every storage that an operator returns, until it is freed. It works on real tensors too."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operators on the local tensors.
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1.0 if args[0].is_floating_point() else 1  # It has no value, and no size depends on one.
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.device.type != "meta" and not _only_for_its_shape():
                self.follow(tensor.untyped_storage())
        return result

    def follow(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


def _only_for_its_shape() -> bool:
    """DTensor learns the shape of a result by running the operator on fake tensors of the whole size."""
    return bool(_propagating)


_propagating: list[None] = []


@contextmanager
def counting() -> Iterator[LiveBytes]:
    live, resize = LiveBytes(), torch.UntypedStorage.resize_
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def resized(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        live.follow(storage)

    def propagated(*arguments: Any) -> Any:
        _propagating.append(None)
        try:
            return propagate(*arguments)
        finally:
            _propagating.pop()

    with (
        patch.object(torch.UntypedStorage, "resize_", resized),  # FSDP2 frees gathered weights this way.
        patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", propagated),
        live,
    ):
        yield live


class _Allocating(torch.autograd.Function):
    """A kernel that makes one tensor of `shape`, and may keep its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, weights: Tensor, shape: tuple[int, ...], keeps: bool) -> Tensor:
        ctx.shapes = tensor.shape, weights.shape, weights.dtype
        ctx.save_for_backward(*([tensor, weights] if keeps else []))
        return tensor.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, (shape, of_weights, dtype) = ctx.saved_tensors, ctx.shapes
        return gradient.new_empty(shape), gradient.new_empty(of_weights, dtype=dtype), None, None


class _EvenDispatcher:
    def __init__(self, name: str, layout: Layout, *_: Any) -> None:
        self._own = len(layout.own)

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        rows = _Allocating.apply(tokens, tokens.new_empty(0), (experts.numel(), tokens.shape[1]), False)
        return Dispatched(rows, weights.flatten(), experts.new_empty(self._own), tokens.shape)

    def combine(self, rows: Tensor, route: Any, weights: Tensor | None = None) -> Tensor:
        return _Allocating.apply(rows, rows.new_empty(0), route, False)

    def check(self) -> None:
        pass


def _swiglu(projected: Tensor, weights: Tensor) -> Tensor:
    return _Allocating.apply(projected, weights, (len(projected), projected.shape[1] // 2), True)


def _calibrated(lm: causal_lm.CausalLM, *_: Any) -> None:
    lm.set_packing(True)


@contextmanager
def fake_world(ranks: int) -> Iterator[World]:
    from forge.moe.kernels.swiglu import WeightedSwiglu

    def really(function: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            with unset_fake_temporarily():
                return function(*arguments, **options)

        return call

    stand_ins = [
        (causal_lm.CausalLM, "calibrate", _calibrated),
        (causal_lm, "CHUNK_LOGITS", {"cpu": causal_lm.CHUNK_LOGITS["cuda"]}),
        (attention.Flash, "serves", lambda *_: True),
        (layers, "build_dispatcher", _EvenDispatcher),
        (layers.kernels, "why_unavailable", lambda _: None),
        (layers, "_is_plain_swiglu", lambda _: True),
        (WeightedSwiglu, "apply", _swiglu),
        (World, "gather", lambda world, item: [item] * world.size),
        (Collectives, "count", lambda _: 0),
        (parallel, "_fill", lambda *_: None),
        # A module swaps its fake parameters to move them, and would refuse as the fake mode has weak references.
        (weakref, "getweakrefs", lambda _: []),
        *((Mesh, name, really(getattr(Mesh, name))) for name in ("__init__", "_for_fsdp")),
    ]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        for owner, name, stand_in in stand_ins:
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield World(0, ranks, torch.device("cpu"))
