"""What each engine keeps for its running sequences, layer by layer: keys and values, and recurrent states."""

import math
from collections import Counter
from dataclasses import dataclass

from forge.models.layer_sizes import AttentionSizes, RecurrenceSizes
from forge.planning.shape import Shape

PREFILL_TOKENS = 8192
# vLLM keeps one block empty.
_SPARE_TOKENS = 256
# A running sequence has its state and the one that is cached for its prefix. A prefill may hold a third.
_RUNNING_STATES, _MOST_STATES = 2, 3


def embedded_token_bytes(shape: Shape, width: int) -> int:
    """The embedded engine keeps every token in every layer of attention, but for compressed attention."""
    numbers = sum(count * (_compressed(layer) or _expanded(layer, 1)) for layer, count in shape.attention.items())
    return math.ceil(numbers * width)


def embedded_row_bytes(shape: Shape, width: int) -> int:
    """What a running sequence holds whatever its length."""
    states = sum(count * _state_bytes(layer, layer.kernel, width) for layer, count in shape.recurrence.items())
    # Compressed attention keeps its window, and two projections of the tokens that it has not compressed yet.
    return states + width * sum(
        count * ((layer.window or 0) * layer.key_width + layer.compression * _uncompressed(layer))
        for layer, count in shape.attention.items()
        if layer.compression
    )


@dataclass(frozen=True)
class _Layers:
    """Layers of attention that vLLM pages alike."""

    groups: int
    block_tokens: int
    window: int | None = None

    def blocks(self, tokens: float, at_once: int) -> int:
        """A window's blocks are freed only after a pass, which takes tokens `at_once`."""
        held = min(tokens, self.window + at_once + self.block_tokens) if self.window else tokens
        return self.groups * math.ceil(held / self.block_tokens)


@dataclass(frozen=True)
class VllmCache:
    """One rank's pool of equal blocks, as vLLM 0.26 to 0.36 lay it out. A block serves one group of layers."""

    block_bytes: int
    attention: tuple[_Layers, ...]
    state_groups: int = 0
    state_tokens: float = math.inf
    """vLLM 0.26 keeps one more state of Mamba-2 for every so many tokens."""

    @staticmethod
    def of(shape: Shape, ranks: int, width: int, cache_width: int, on_gpu: bool) -> "VllmCache":
        """`width` is the bytes of a number in the compute dtype, and `cache_width` in a cached key."""
        if shape.compresses:
            return _compressed_cache(shape, width)
        kinds: Counter[tuple[int, int | None]] = Counter()
        for layer, count in shape.attention.items():
            if not layer.borrows:
                kinds[(layer.latent or _expanded(layer, ranks)) * cache_width, layer.window] += count
        state = max((_state_bytes(layer, layer.kernel - 1, width) // ranks for layer in shape.recurrence), default=0)
        chunk = (shape.settings.get("chunk_size") or shape.settings.get("mamba_chunk_size")) if state else None
        # Every layer's part of a block is as large: a whole state, or as many tokens as take its place.
        unit = math.lcm(16 if on_gpu else 128, chunk or 1) * max((each for each, _ in kinds), default=0) or state or 1
        page = unit * max(1, math.ceil(state / unit))
        counts = list(filter(None, [*kinds.values(), states := sum(shape.recurrence.values())])) or [1]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        attention = tuple(_Layers(math.ceil(n / group), page // each, window) for (each, window), n in kinds.items())
        state_tokens = min((layers.block_tokens for layers in attention), default=chunk) if chunk else math.inf
        return VllmCache(group * page, attention, math.ceil(states / group), state_tokens)

    @property
    def token_bytes(self) -> int:
        """What one more token of a long sequence takes."""
        growing = [layers for layers in self.attention if not layers.window] or self.attention
        return sum(self.block_bytes * layers.groups // layers.block_tokens for layers in growing)

    def longest(self, tokens: float) -> float:
        """The bytes without which vLLM does not start, if a sequence may have `tokens`. Two passes are in flight."""
        blocks = sum(
            one.blocks(tokens + max(_SPARE_TOKENS, one.block_tokens), 2 * PREFILL_TOKENS) for one in self.attention
        )
        states = max(_MOST_STATES + (not self.attention), math.ceil(tokens / self.state_tokens) + 1)
        return (blocks + self.state_groups * states) * self.block_bytes

    def running(self, prompt: int, response: int, sharers: int) -> float:
        """The bytes of one of `sharers` sequences with the same prompt. They share only its whole blocks."""
        blocks = self.state_groups * max(_RUNNING_STATES, math.ceil((prompt + response) / self.state_tokens))
        shared = 0.0
        for layers in self.attention:
            whole = 0 if layers.window else prompt // layers.block_tokens
            shared += layers.groups * whole * (1 - 1 / sharers)
            blocks += layers.blocks(prompt + response + layers.block_tokens, 1)
        return (blocks - shared) * self.block_bytes


def _compressed_cache(shape: Shape, width: int) -> VllmCache:
    """A block has all layers' compressed keys of 256 tokens, or far fewer tokens of windows or uncompressed rests."""
    window = max(layer.window or 0 for layer in shape.attention)
    compressed = Counter(layer.compression for layer in shape.attention.elements() if layer.compression)
    windows = _Layers(math.ceil(shape.layers / max(compressed.values())), 64, window)
    rests = (_Layers(1, min(rate, 8), max(rate, 8)) for rate in compressed)
    block = math.ceil(256 * width * sum(map(_compressed, shape.attention.elements())))
    return VllmCache(block, (_Layers(1, 256), windows, *rests))


def _expanded(layer: AttentionSizes, ranks: int) -> int:
    """How many numbers of a token's keys and values a rank has. Ranks that outnumber the key heads repeat them."""
    return max(1, layer.key_heads // ranks) * (layer.key_width + layer.value_width)


def _compressed(layer: AttentionSizes) -> float:
    return (layer.key_width + layer.index_width) / layer.compression if layer.compression else 0


def _uncompressed(layer: AttentionSizes) -> int:
    """The groups of a layer with an indexer overlap, so it has twice the channels for twice the tokens."""
    return 2 * (layer.key_width + layer.index_width) * (4 if layer.index_heads else 1)


def _state_bytes(layer: RecurrenceSizes, inputs: int, width: int) -> int:
    """The state in float32, and the convolution's last `inputs`."""
    return 4 * layer.state + layer.channels * inputs * width
