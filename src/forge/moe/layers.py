"""Finds a model's experts, leaves each rank its share of them, and runs those on the rows that are dispatched to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers.core_model_loading import Transpose
from transformers.integrations.moe import ExpertsInterface

from forge.config.schema import BackendConfig
from forge.errors import InputError
from forge.moe import kernels
from forge.moe.choice import build_dispatcher
from forge.moe.dispatcher import Dispatched, Dispatcher, Layout, count_tokens

# Multiplies each expert's run of [rows, in] by its matrix of [experts, in, out], given the rows of each.
Matmul = Callable[[Tensor, Tensor, Tensor], Tensor]

_IMPLEMENTATION = "forge"
# A deadline that is meant as "never" would overflow the clocks of the device and of the store.
_LONGEST_TIMEOUT_S = 1e6


def looped_matmul(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    *runs, padding = rows.split([*sizes, len(rows) - sum(sizes)])
    # Experts with no rows take part too: every rank must produce a gradient for FSDP2 to reduce.
    products = [run @ matrix for run, matrix in zip(runs, matrices.unbind(), strict=True)]
    return torch.cat([*products, rows.new_zeros(len(padding), matrices.shape[2])])


def grouped_matmul(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    if not len(rows):
        return rows @ matrices[0]
    return torch.nn.functional.grouped_mm(rows, matrices, offs=counts.cumsum(0, dtype=torch.int32))


MATMULS: dict[str, Matmul] = {"torch": looped_matmul, "torch_mm": grouped_matmul}


class Experts:
    """Runs transformers' experts modules with the backend `torch` or `torch_mm`, which never waits for the device."""

    def __init__(self, module: Any, backend: str, device: torch.device) -> None:
        self._matmul = MATMULS[backend]
        self._fuses = backend == "torch_mm" and not kernels.why_unavailable(device) and _is_plain_swiglu(module)

    def __call__(self, module: Any, work: Dispatched) -> tuple[Tensor, Tensor | None]:
        """[rows, hidden]: each row through its expert; and the routing weights, unless they are in it already."""
        projected = self._project(module, "gate_up_proj" if module.has_gate else "up_proj", work.rows, work.counts)
        if self._fuses:
            from forge.moe.kernels.swiglu import WeightedSwiglu

            return self._project(module, "down_proj", WeightedSwiglu.apply(projected, work.weights), work.counts), None
        inner = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
        if module.has_bias:
            return self._project(module, "down_proj", inner, work.counts), work.weights
        # Without a bias the weight can go in before the last product, where rows are usually narrower.
        return self._project(module, "down_proj", (inner * work.weights[:, None]).to(inner.dtype), work.counts), None

    def _project(self, module: Any, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        matrices = getattr(module, name)
        inputs, rows = rows, self._matmul(rows, matrices if module.is_transposed else matrices.mT, counts)
        if scale := getattr(module, "lora_scale", 0):
            narrow = self._matmul(inputs, getattr(module, f"{name}_lora_A").mT, counts)
            rows = rows + self._matmul(narrow * scale, getattr(module, f"{name}_lora_B").mT, counts)
        if not module.has_bias:
            return rows
        # Padding gets an extra bias of its own, which keeps its gradient out of the experts'.
        biases = torch.nn.functional.pad(getattr(module, f"{name}_bias"), (0, 0, 0, 1))
        owners = torch.searchsorted(counts.cumsum(0), torch.arange(len(rows), device=rows.device), right=True)
        return rows + torch.nn.functional.embedding(owners, biases)


def _is_plain_swiglu(module: Any) -> bool:
    """Models write their gates in many ways, so this tries it, on values large enough to meet any clamp."""
    if module.has_bias or not module.has_gate:
        return False
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    sample = torch.randn(3, 2 * inner, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [1e2], [1e6]])
    gate, up = sample.chunk(2, dim=1)
    return torch.allclose(module._apply_gate(sample), torch.nn.functional.silu(gate) * up)


class Dispatchers:
    """A model's dispatchers. Layers of one shape share one, which is built when the first of them runs."""

    def __init__(self, config: BackendConfig, group: dist.ProcessGroup | None, max_tokens: int) -> None:
        self.group = group
        self._config = config
        self._max_tokens = max_tokens
        self._built: dict[Layout, Dispatcher] = {}

    def get(self, num_experts: int, tokens: Tensor, experts: Tensor) -> Dispatcher:
        config, shape = self._config, (num_experts, experts.shape[1], tokens.shape[1])
        timeout_s = min(config.dispatch_timeout_s, _LONGEST_TIMEOUT_S)
        layout = Layout(*shape, tokens.dtype, tokens.device, self.group, self._max_tokens, timeout_s)
        if layout not in self._built:
            self._built[layout] = build_dispatcher(config.dispatcher, layout, config.fp8_dispatch, config.low_latency)
        return self._built[layout]

    def check(self) -> None:
        for dispatcher in self._built.values():
            dispatcher.check()


class ExpertLayer:
    """How one of the model's experts modules runs, and which of its experts this rank holds."""

    def __init__(self, num_experts: int, dispatchers: Dispatchers, experts: Experts) -> None:
        self.num_experts = num_experts
        self.dispatchers = dispatchers
        rank, ranks = (group.rank(), group.size()) if (group := dispatchers.group) else (0, 1)
        self.own = range(rank * num_experts // ranks, (rank + 1) * num_experts // ranks)
        self._experts = experts
        self._load: Tensor | int = 0

    def __call__(self, module: nn.Module, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._load = self._load + count_tokens(experts, self.num_experts)
        dispatcher = self.dispatchers.get(self.num_experts, tokens, experts)
        work = dispatcher.dispatch(tokens, experts, weights)
        rows, weights_left = self._experts(module, work)
        return dispatcher.combine(rows, work.route, weights_left)

    def take_load(self) -> Tensor:
        """[experts]: how many of this rank's tokens chose each, in training passes since the last call."""
        load, self._load = self._load, 0
        return torch.as_tensor(load).cpu().expand(self.num_experts)


def expert_layer(module: nn.Module) -> ExpertLayer | None:
    return getattr(module, "forge_layer", None)


def holds_experts(module: nn.Module | None) -> bool:
    # transformers marks the modules on its experts interface only by the attributes that it gives them.
    return all(hasattr(module, name) for name in ("is_transposed", "has_gate", "down_proj"))


def suits_grouped_gemm(model: Any) -> bool:
    weights = (weight for part in model.modules() if holds_experts(part) for weight in part.parameters(recurse=False))
    return not any(size % 8 for weight in weights if weight.ndim == 3 for size in weight.shape[1:])


def _require_even_split(module: Any, ranks: int) -> None:
    if len(module.down_proj) % ranks:
        raise InputError(f"trainer.parallelism.ep={ranks} must divide the model's {len(module.down_proj)} experts")


@contextmanager
def loading_own_experts(group: dist.ProcessGroup | None) -> Iterator[None]:
    """In this block `from_pretrained` reads only this rank's experts, as it does for parameters that are DTensors."""

    def mark(parent: nn.Module, name: str, module: Any) -> None:
        if group and holds_experts(module) and module.down_proj.is_meta:
            mesh = DeviceMesh.from_group(group, "cpu")
            for key, whole in list(module.named_parameters(recurse=False)):
                own = DTensor.from_local(whole.detach().chunk(group.size())[0], mesh, [Shard(0)])
                setattr(module, key, nn.Parameter(own))

    def transpose_own(step: Any, *args: Any, convert: Any = Transpose.convert, **kwargs: Any) -> Any:
        """transformers 5.27 compares Qwen3-VL's own experts with the shape of all, and so would always transpose."""
        if step.check_dims and isinstance(whole := kwargs["model"].get_parameter(kwargs["full_layer_name"]), DTensor):
            kwargs["model"] = SimpleNamespace(get_parameter=lambda _: whole.to_local())
        return convert(step, *args, **kwargs)

    with (
        nn.modules.module.register_module_module_registration_hook(mark),
        patch.object(Transpose, "convert", transpose_own),
    ):
        yield


def install(model: Any, dispatchers: Dispatchers, backend: str, device: torch.device) -> None:
    """Split the experts over the dispatchers' ranks, and compute them with the backend `torch` or `torch_mm`."""
    group = dispatchers.group
    modules = [module for module in model.modules() if holds_experts(module)]
    if any(getattr(module, "has_post_expert_norm", False) for module in modules):
        if hasattr(modules[0], "lora_scale"):
            raise InputError(f"trainer.lora.experts=true, but Forge does not run {type(model).__name__}'s experts")
        modules = []  # transformers' own code runs these, on one rank.
    if not modules:
        if group:
            raise InputError(
                f"trainer.parallelism.ep={group.size()}, but {type(model).__name__} has no experts to split"
            )
        return
    for module in modules:
        _require_even_split(module, group.size() if group else 1)
        if backend == "torch_mm" and not suits_grouped_gemm(module):
            raise InputError("the experts' sizes or LoRA rank are no multiples of 8; set trainer.backend.experts=torch")
        layer = module.forge_layer = ExpertLayer(len(module.down_proj), dispatchers, Experts(module, backend, device))
        for key, held in list(module.named_parameters(recurse=False)) if group else ():
            own = held[layer.own.start : layer.own.stop].clone()
            setattr(module, key, nn.Parameter(own.detach(), held.requires_grad))
    model.set_experts_implementation(_IMPLEMENTATION)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return module.forge_layer(module, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(_IMPLEMENTATION, _forward)
