"""Router replay: records which experts a model's tokens go to, and makes its own routers choose given ones.

A router scores all experts, takes the `topk`, and turns the winners' scores into weights. Only that `topk` is
answered differently, so the weights are still the router's formula, and its parameters get their gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from forge.errors import InputError
from forge.moe.layers import expert_layer, holds_experts

Routed = Callable[[], np.ndarray]
"""Call it after each forward pass, for the [tokens, layers, top_k] experts of that pass."""

# What transformers calls the router, beside a module of experts.
ROUTER_NAMES = ("gate", "router")


def experts_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A model's modules of experts by name, in the order of a `Routing`'s layers."""
    found = {name: module for name, module in model.named_modules() if holds_experts(module)}
    if not found:
        raise InputError(
            f"trainer.router_replay=true, but {type(model).__name__} has no experts on transformers' experts interface"
        )
    return found


def chosen_experts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """[tokens, top_k], from the arguments of an experts module."""
    experts = args[1] if len(args) > 1 else kwargs["top_k_index"]
    return experts.flatten(0, -2)


@contextmanager
def recording(modules: Sequence[nn.Module]) -> Iterator[Routed | None]:
    """Gives None when there are no `modules`."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((module, chosen_experts(args, kwargs)))

    def take() -> np.ndarray:
        by_module = dict(calls)
        if not len(calls) == len(by_module) == len(modules):
            raise InputError("trainer.router_replay=true needs a model that runs each layer of experts once a pass")
        calls.clear()
        return torch.stack([by_module[module] for module in modules], 1).int().cpu().numpy()

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield take if modules else None


class _Choosing(TorchFunctionMode):
    """Answers a `topk` over all experts with `experts`. One over groups of experts is left alone."""

    def __init__(self, experts: Tensor, num_experts: int) -> None:
        super().__init__()
        self._experts = experts
        self._num_experts = num_experts
        self._unmasked: dict[Tensor, Tensor] = {}
        self.own_choice: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            return self._topk(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in (torch.masked_fill, Tensor.masked_fill):
            self._unmasked[result] = args[0]
        return result

    def _topk(self, input: Tensor, k: int, *args: Any, **kwargs: Any) -> Any:
        tokens, top_k = self._experts.shape
        if (input.shape[-1], input.numel(), k) != (self._num_experts, tokens * self._num_experts, top_k):
            return torch.topk(input, k, *args, **kwargs)
        own = torch.topk(input.detach(), k, *args, **kwargs).indices
        self.own_choice, experts = own.flatten(0, -2), self._experts.view(own.shape)
        # DeepSeek-V2 zeroes the scores outside its best groups, and a replayed expert may be in another group.
        return torch.return_types.topk((self._unmasked.get(input, input).gather(-1, experts), experts))


class _Layer:
    """One router and its experts. Its state outlasts a forward pass, since a checkpointed block runs again."""

    def __init__(self, model: nn.Module, name: str, module: Any) -> None:
        self._refusal = f"trainer.router_replay=true, but {type(model).__name__} cannot be replayed: {name}"
        siblings = dict(model.get_submodule(name.rpartition(".")[0]).named_children())
        router = next((siblings[key] for key in ROUTER_NAMES if key in siblings), None)
        if router is None:
            raise InputError(f"{self._refusal} has no {' or '.join(ROUTER_NAMES)} beside it")
        layer = expert_layer(module)
        self._num_experts = layer.num_experts if layer else len(module.down_proj)
        self.wanted: Tensor | None = None
        self.own_choice: Tensor | None = None
        self.received: Tensor | None = None
        router.forward = partial(self._route, router.forward)
        module.register_forward_pre_hook(self._receive, with_kwargs=True)

    def _route(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.wanted is None:
            return forward(*args, **kwargs)
        with _Choosing(self.wanted, self._num_experts) as choosing:
            result = forward(*args, **kwargs)
        self.own_choice = choosing.own_choice
        # A router that is given token ids may look its experts up, as DeepSeek-V4's first layers do.
        hashes = any(isinstance(arg, Tensor) and not arg.is_floating_point() for arg in (*args, *kwargs.values()))
        if self.own_choice is None and not hashes:
            top_k = self.wanted.shape[1]
            raise InputError(f"{self._refusal} are not chosen by a topk of {top_k} among {self._num_experts} scores")
        return result

    def _receive(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.received = None if self.wanted is None else chosen_experts(args, kwargs)

    def finish(self) -> Tensor:
        """[2]: how many of the pass's tokens reached other experts than the wanted, and how many it overruled."""
        if self.wanted is None or self.received is None or self.received.shape != self.wanted.shape:
            raise InputError(f"{self._refusal} did not get one choice of experts for each token")
        own = self.received if self.own_choice is None else self.own_choice
        wanted, *others = torch.stack([self.wanted, self.received, own]).sort().values
        return torch.stack([(other != wanted).any(-1).sum() for other in others])


class RouterReplay:
    """Hooks into `model`, which routes by itself outside `following`."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        modules = experts_modules(model)
        self._names = list(modules)
        self._layers = [_Layer(model, name, module) for name, module in modules.items()]
        self._device = device
        # Kept on the device, so that a micro-batch never waits for it.
        self._counts = torch.zeros(len(modules), 2, dtype=torch.long, device=device)
        self._choices = 0

    @contextmanager
    def following(self, routing: Sequence[np.ndarray], rows: list[int] | None = None) -> Iterator[None]:
        """One forward pass and its backward pass, whose tokens are those of `routing` in order, or these `rows`."""
        chosen = np.concatenate(routing)
        experts = torch.from_numpy(chosen if rows is None else chosen[rows]).to(self._device)
        if experts.shape[1] != len(self._layers):
            raise ValueError(f"the sampler routed {experts.shape[1]} layers, and the model has {len(self._layers)}")
        for layer, wanted in zip(self._layers, experts.transpose(0, 1).contiguous().long(), strict=True):
            layer.wanted = wanted
        try:
            yield
            self._counts += torch.stack([layer.finish() for layer in self._layers])
            self._choices += len(experts) * len(self._layers)
        finally:
            for layer in self._layers:
                layer.wanted = layer.own_choice = layer.received = None

    def take_tally(self) -> tuple[int, int, list[str]]:
        """The choices overruled, all choices, and the modules that got the wrong tokens, since the last call."""
        strayed, overruled = self._counts.T.tolist()
        choices, self._choices = self._choices, 0
        self._counts.zero_()
        return sum(overruled), choices, [name for name, count in zip(self._names, strayed, strict=True) if count]
