"""Packs the layers that mix tokens outside plain attention, with no code for any one model.

A layer that looks at earlier tokens must keep something of them while decoding, so it takes transformers' cache.
Each such layer is tried once on two packed sequences, of which the first is NaN, with Forge's attention, convolution
and recurrence in place of transformers'. If the second stays finite, the layer mixes tokens through those alone, and
runs *in place* on the packed tokens. Any other runs *alone*: as it is, on each sample's own sequence.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache
from transformers.activations import ACT2FN

from forge.models.attention import Layer, MaskRequest
from forge.models.device import to_device
from forge.models.gradients import using_all_of
from forge.models.loading import blocks_of
from forge.models.packing import MicroBatch, Span
from forge.models.recurrence import Recurrence, TokenTree

PROBE = MicroBatch().add([1], [[2, 3]]).add([4], [[5, 6]])
"""Two sequences of two inputs: the first pass with a `Mixing`, in which the layers are tried."""

_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "layer_past")
# Other kinds may differ from these only in long sequences, where a trial would miss it.
_KNOWN_ATTENTION = ("full_attention", "sliding_attention", "linear_attention")
_QUERIES_AT_ONCE = 256


class Mixing(Protocol):
    """How one pass mixes its tokens outside attention."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A causal convolution of each channel of [batch, channels, tokens] with its row of `weight`."""

    def scan(self, inputs: Recurrence) -> Tensor:
        """[batch, tokens, heads, value]"""

    def each_sequence(self, call: "MixerCall") -> Tensor:
        """[batch, tokens, hidden]: the output of a layer that runs alone."""


class PackedMixing(TokenTree):
    def each_sequence(self, call: "MixerCall", wanted: range | None = None) -> Tensor:
        """Of the `wanted` tokens. A prefix is repeated for each sample, so nothing is kept for the backward pass."""
        wanted, outputs = wanted or range(self._spans[-1].tokens.stop), []
        for span in self._spans:
            if own := range(max(span.tokens.start, wanted.start), min(span.tokens.stop, wanted.stop)):
                places = to_device(
                    Span(range(span.tokens.start, own.stop), span.prefix).places, torch.long, self._device
                )
                output = checkpoint(call.on_tokens, places, use_reentrant=False, preserve_rng_state=False)
                outputs.append(output[:, -len(own) :].clone())
        return torch.cat(outputs, 1)


@dataclass(frozen=True)
class MixerCall:
    """A layer that runs alone, with its arguments for all tokens of a pass."""

    mixer: "_Mixer"
    arguments: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        return next(iter(self.arguments.values()))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "MixerCall":
        """With `function` applied to each argument of [batch, tokens, ...]."""

        def each(value: Any) -> Any:
            if not isinstance(value, Tensor | int | float | str | None):
                raise NotImplementedError(f"its layers share a {type(value).__name__}")
            return function(value) if isinstance(value, Tensor) and value.shape[:2] == self.hidden.shape[:2] else value

        given = self.arguments.items()
        return replace(self, arguments={k: v if k == "attention_mask" else _map(each, v) for k, v in given})

    def on_tokens(self, places: Tensor) -> Tensor:
        def run(own: Tensor, *state: Any) -> Tensor:
            return self.mapped(lambda tensor: tensor.index_select(1, own)).run(*state)

        if not self.mixer.compresses or len(places) <= _QUERIES_AT_ONCE:
            return run(places)
        # Its indexer would score every token against every entry at once. Its cache, unlike most, keeps gradients.
        cache, starts = DynamicCache(config=self.mixer.config), range(0, len(places), _QUERIES_AT_ONCE)
        return torch.cat([run(places[start : start + _QUERIES_AT_ONCE], cache, start) for start in starts], 1)

    def run(self, cache: Any = None, start: int = 0) -> Tensor:
        """Each row is a sequence, or what follows its `start` tokens in `cache`."""
        mixer, (rows, length), device = self.mixer, self.hidden.shape[:2], self.hidden.device

        def mask(given: Any) -> Any:
            if isinstance(given, MaskRequest):
                keys = (length, 0) if cache is None else cache.get_mask_sizes(length, mixer.index)
                return given.build(mixer.implementation, range(start, start + length), *keys).expand(rows, -1, -1, -1)
            if given is not None and given.dtype == torch.long:  # DeepSeek-V4 counts its tokens (transformers 5.27).
                return torch.arange(start + length + 1, device=device).expand(rows, -1)
            return None  # Nothing is padded.

        arguments = {k: _map(mask, v) if k == "attention_mask" else v for k, v in self.arguments.items()}
        with attending(mixer.config, mixer.implementation), _replacing({"eager_attention_forward": _in_blocks}):
            output = mixer.forward(**arguments | {mixer.cache_name: cache})
        mixer.further_outputs = len(output) - 1 if isinstance(output, tuple) else None
        if isinstance(output, tuple) and any(one is not None for one in output[2:]):  # The second is for people.
            raise NotImplementedError("its layers pass more than their output on to later ones")
        return output[0] if isinstance(output, tuple) else output


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map(function, one) for key, one in value.items()}
    return tuple(_map(function, one) for one in value) if type(value) is tuple else function(value)


@contextmanager
def attending(config: Any, implementation: str) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = before


class Mixers:
    """Takes over the layers of a language model that take a cache. While `mixing` is None they run as they are."""

    def __init__(self, language_model: Any) -> None:
        self.mixing: Mixing | None = None
        model_attends = language_model._supports_attention_backend
        self._layers = [
            _Mixer(self, child, index, language_model.config, names[0])
            for index, block in enumerate(blocks_of(language_model))
            for child in block.children()
            if (names := [name for name in _CACHE_NAMES if name in inspect.signature(child.forward).parameters])
        ]
        covered = {part for layer in self._layers for part in layer.module.modules()}
        self.finds_all = covered >= set(_convolutions(language_model)) and bool(covered or model_attends)
        """Whether nothing suggests that the model carries state elsewhere."""

    @property
    def any_alone(self) -> bool:
        return any(layer.is_alone for layer in self._layers)

    def keep(self, packs: bool) -> None:
        """Give back the layers that need nothing here: plain attention, or all of a model that does not pack."""
        for layer in [layer for layer in self._layers if not (packs and (layer.is_alone or layer.is_recurrent))]:
            del layer.module.forward
            self._layers.remove(layer)

    def in_this_pass(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that the backward pass calls again, perhaps after other passes."""
        mixing = self.mixing

        def call(*args: Any, **kwargs: Any) -> Any:
            self.mixing = mixing
            return function(*args, **kwargs)

        return call


def _convolutions(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, nn.Conv1d)]


class _Mixer:
    def __init__(self, owner: Mixers, module: nn.Module, index: int, config: Any, cache_name: str) -> None:
        self._owner, self.module, self.index, self.config, self.cache_name = owner, module, index, config, cache_name
        self.forward, self.implementation = module.forward, config._attn_implementation
        self._names = list(inspect.signature(module.forward).parameters)
        self.further_outputs: int | None = None
        kinds = getattr(config, "layer_types", None) or ()
        kind = kinds[index] if index < len(kinds) else ""
        unknown = kind.endswith("_attention") and kind not in _KNOWN_ATTENTION
        # Llama 4 scales a query by its place in the pass.
        self.is_alone: bool | None = True if unknown or getattr(config, "attn_temperature_tuning", False) else None
        self.compresses = "compressed" in kind
        self.is_recurrent = bool(_convolutions(module))
        if self.is_recurrent:
            _intercept(sys.modules[type(module).__module__])
        module.forward = self.call

    @torch.compiler.disable  # Its spans differ in every pass.
    def call(self, *args: Any, **kwargs: Any) -> Any:
        if (mixing := self._owner.mixing) is None:
            # Not the kernels of other packages, which may be installed where they cannot run.
            with _replacing(dict.fromkeys(_IN_PLACE, _in_torch)):
                return self.forward(*args, **kwargs)
        given = dict(zip(self._names, args, strict=False)) | kwargs
        arguments = {self._names[0]: given.pop(self._names[0])} | given
        if self.is_alone is None:
            self.is_alone = self._leaks(mixing, arguments)
        if not self.is_alone:
            return self._in_place(mixing, arguments)
        _intercept(sys.modules[type(self.module).__module__])
        arguments.pop("forge_attention", None)
        # A short sequence may leave weights unused.
        output = using_all_of(self.module, mixing.each_sequence(MixerCall(self, arguments)))
        return output if self.further_outputs is None else (output, *[None] * self.further_outputs)

    def _in_place(self, mixing: Mixing, arguments: Mapping[str, Any]) -> Any:
        with _replacing({name: partial(function, mixing) for name, function in _IN_PLACE.items()}):
            return self.forward(**arguments)

    def _leaks(self, mixing: Mixing, arguments: dict[str, Any]) -> bool:
        """NaN survives any decay, so this finds a leak that comparing log-probs would miss."""

        def own_token(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            return (query.sum(-1) + key.sum((1, 3)) + value.sum((1, 3))).mT[..., None].repeat(1, 1, 1, value.shape[-1])

        hidden, first = arguments[self._names[0]].clone(), len(PROBE.spans[0].tokens)
        hidden[:, :first] = torch.nan
        changed = {self._names[0]: hidden} | ({"forge_attention": own_token} if "forge_attention" in arguments else {})
        try:
            output = self._in_place(mixing, arguments | changed)
        except (NotImplementedError, TypeError, AttributeError):
            return True
        return not (output[0] if isinstance(output, tuple) else output)[:, first:].isfinite().all()


_replacements: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("replacements")


@contextmanager
def _replacing(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Within it, each of `functions` is called in place of transformers' of its name, and is given that one first."""
    token = _replacements.set(functions)
    try:
        yield
    finally:
        _replacements.reset(token)


def _intercept(source: Any) -> None:
    """transformers has no interface for these functions. Other models of the process go on calling its own."""

    def replaceable(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            own = _replacements.get({}).get(name)
            return own(original, *args, **kwargs) if own else original(*args, **kwargs)

        return function

    for name in (
        () if hasattr(source, "forge_intercepts") else vars(source).keys() & {*_IN_PLACE, "eager_attention_forward"}
    ):
        setattr(source, name, replaceable(name, getattr(source, name)))
    source.forge_intercepts = True


def _in_torch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return inspect.unwrap(original)(*args, **kwargs)


def _in_blocks(
    original: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Eager attention for a few queries at a time, so that the scores of all heads and tokens never exist at once."""
    attend = partial(checkpoint, lambda *given: original(module, *given, **kwargs)[0], use_reentrant=False)
    blocks = zip(query.split(_QUERIES_AT_ONCE, 2), attention_mask.split(_QUERIES_AT_ONCE, 2), strict=True)
    return torch.cat([attend(queries, key, value, visible) for queries, visible in blocks], 1), None


def _convolution(
    mixing: Mixing,
    _: Any,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **__: Any,
) -> Tensor:
    if dilation != 1:
        raise NotImplementedError("its convolution is dilated")
    outputs = mixing.convolve(hidden_states.to(weight.dtype), weight, bias)
    return (ACT2FN[activation](outputs) if activation else outputs).to(hidden_states.dtype)


def _delta_rule(
    mixing: Mixing, _: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise NotImplementedError("its keys are not normalised")
    return mixing.scan(_by_head(query, key, value, g[..., None], beta[..., None])), None


def _state_space(
    mixing: Mixing, _: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    if options.get("z") is not None or not options.get("dt_softplus"):
        raise NotImplementedError("its scan is not Mamba-2's")
    dt = F.softplus(dt.float() + options["dt_bias"]).clamp(*options.get("dt_limit", (0, None)))[..., None]
    return mixing.scan(_by_head(C, B, x * dt, A[:, None] * dt)) + options["D"].float()[:, None] * x


def _by_head(*inputs: Tensor) -> Recurrence:
    return Recurrence(*(one.transpose(1, 2) for one in inputs))


# The names are those of transformers 5.17 and 5.27. If one changes, the layers that call it run alone.
_IN_PLACE: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _state_space,
}
