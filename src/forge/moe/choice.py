"""Builds the dispatcher that a config names. `auto` takes `fused` only once it has matched `torch` on these ranks."""

import torch
from torch import Tensor

from forge.errors import InputError
from forge.moe import kernels
from forge.moe.dispatcher import Dispatcher, Layout, TorchDispatcher
from forge.moe.exchange import agree_on_name, share
from forge.observability import notice

_TRIAL_TOKENS = 67


def build_dispatcher(name: str, layout: Layout, fp8: bool = False, low_latency: bool = False) -> Dispatcher:
    """All ranks of the layout call it together."""
    match name:
        case "auto":
            return fused_if_it_matches(layout) if layout.device.type == "cuda" else TorchDispatcher(layout)
        case "torch":
            return TorchDispatcher(layout)
        case "fused":
            if reason := kernels.why_unavailable(layout.device):
                raise InputError(f"trainer.backend.dispatcher=fused cannot be used: {reason}; set it to torch")
            from forge.moe.fused import FusedDispatcher

            return FusedDispatcher(layout, fp8, low_latency)
        case "deepep":
            from forge.moe.deepep import DeepEpDispatcher

            return DeepEpDispatcher(layout, low_latency)
        case "hybridep":
            from forge.moe.hybridep import HybridEpDispatcher

            return HybridEpDispatcher(layout, low_latency=low_latency)
    raise ValueError(f"there is no dispatcher {name}")


def fused_if_it_matches(layout: Layout) -> Dispatcher:
    """`fused` if its outputs and gradients equal those of `torch` on every rank, and else `torch`, with a notice."""
    plain = TorchDispatcher(layout)
    expected, problem = _trial(plain, layout), None
    name = agree_on_name(layout.group) if layout.group else ""
    try:
        fused = build_dispatcher("fused", layout)
        if not all(map(torch.equal, _trial(fused, layout), expected)):
            problem = "its results differ from those of torch"
    except Exception as error:  # No compiler, no peer access, an unknown GPU: each raises its own kind.
        problem = f"{type(error).__name__}: {error}"
    # A peer may first have to wait out its own deadline.
    ranks, patience = range(layout.ranks), 2 * layout.timeout_s
    problems = share(layout.group, name, problem, ranks, patience) if layout.group else [problem]
    if not any(problems):
        return fused
    causes = "; ".join(dict.fromkeys(filter(None, problems)))
    notice(f"trainer.backend.dispatcher=auto uses torch, which is slower, as fused failed at start-up ({causes})")
    return plain


@torch.enable_grad()
def _trial(dispatcher: Dispatcher, layout: Layout) -> list[Tensor]:
    """A round trip and its gradients. The inputs are small integers, so that no sum over experts is rounded."""
    generator = torch.Generator().manual_seed(layout.rank)
    count = _TRIAL_TOKENS + layout.rank

    def draw(low: int, high: int, width: int) -> Tensor:
        return torch.randint(low, high + 1, (count, width), generator=generator).to(layout.device, layout.dtype)

    experts = torch.rand(count, layout.num_experts, generator=generator).topk(layout.top_k).indices.to(layout.device)
    tokens, weights = draw(-2, 2, layout.hidden).requires_grad_(), draw(1, 2, layout.top_k).requires_grad_()
    work = dispatcher.dispatch(tokens, experts, weights)
    # Neighbouring experts differ in sign, so a row that reaches the wrong one shows.
    own = torch.arange(layout.own.start, layout.own.stop, device=layout.device)
    signs = (1 - own % 2 * 2).repeat_interleave(work.counts).to(layout.dtype)
    output = dispatcher.combine((work.rows + work.weights[:, None]) * signs[:, None], work.route)
    gradients = torch.autograd.grad(output, (tokens, weights), draw(-2, 2, layout.hidden))
    dispatcher.check()
    return [work.counts, output.detach(), *gradients]
