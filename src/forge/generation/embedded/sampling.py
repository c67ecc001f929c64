"""Draws tokens for the embedded engine, each sample from its own seed."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forge.generation.engine import Request, StopStrings
from forge.models.truncation import UNTRUNCATED, Truncation
from forge.rl.types import Completion, compact_experts


class Generation:
    """A completion while it is being generated."""

    def __init__(self, request: Request, index: int, stop_strings: StopStrings | None = None) -> None:
        self.request = request
        self.stopped = False
        self.shift = 0
        """How far its positions are from its tokens' places. Under M-RoPE an image takes fewer than it has tokens."""
        self._stop_strings = stop_strings
        self.random = random.Random(request.seed + index)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.prompt_routing: np.ndarray | None = None
        self.experts: list[np.ndarray] = []
        """[layers, top_k] for each of its tokens that has been an input."""

    @property
    def context(self) -> tuple[int, ...]:
        """What its next token follows."""
        return self.request.prompt_ids + tuple(self.token_ids)

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.token_ids) == self.request.max_tokens

    def append(self, token: int, logprob: float, version: int) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.stopped = token in self.request.stop_ids or bool(self._stop_strings and self._stop_strings(self.token_ids))

    def completion(self) -> Completion:
        done = Completion.of(self.request.prompt_ids, self.token_ids, self.logprobs, self.versions, not self.stopped)
        if not self.request.with_routing or self.prompt_routing is None:
            return done
        experts = np.array(self.experts, np.int32).reshape(-1, *self.prompt_routing.shape[1:])
        return done.with_routing(self.prompt_routing, compact_experts(experts))


def note_prompt_experts(group: Sequence[Generation], experts: np.ndarray) -> None:
    """`experts` is [prompt tokens, layers, top_k]."""
    routing = compact_experts(experts)
    for sample in group:
        sample.prompt_routing = routing


def note_experts(samples: Sequence[Generation], experts: np.ndarray) -> None:
    """`experts` is [samples, layers, top_k], for their last tokens."""
    for sample, own in zip(samples, experts, strict=True):
        if not sample.finished:
            sample.experts.append(own)


def extend(samples: Sequence[Generation], logits: Tensor, version: int) -> None:
    """Add a token to each sample, from its row of the float32 [samples, vocabulary] `logits`."""

    def column(values: list[float], dtype: torch.dtype = torch.float32) -> Tensor:
        # A blocking copy would keep the host from queueing the rest while the model still runs.
        return torch.tensor(values, dtype=dtype)[:, None].to(logits.device, non_blocking=True)

    requests = [sample.request for sample in samples]
    if any(request.temperature not in (0, 1) for request in requests):
        logits = logits / column([request.temperature or 1 for request in requests])
    truncations = [Truncation(request.top_k, request.top_p) for request in requests]
    for truncation in set(truncations) - {UNTRUNCATED}:
        rows = column([one == truncation for one in truncations], torch.bool)
        logits = torch.where(rows, truncation.apply(logits), logits)
    logprobs = logits.log_softmax(-1)

    # One uniform number a token, through the inverse CDF. A float32 sum would lose the rare tokens.
    cdf = logprobs.exp().cumsum(-1, dtype=torch.float64)
    uniform = column([sample.random.random() for sample in samples], torch.float64)
    tokens = torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
    if any(greedy := [request.temperature == 0 for request in requests]):
        tokens = torch.where(column([*greedy], torch.bool), logits.argmax(-1, keepdim=True), tokens)

    chosen = logprobs.gather(1, tokens)[:, 0].tolist()
    if not all(map(math.isfinite, chosen)):
        raise FloatingPointError(f"version {version} of the weights gives logits that are not finite")
    for sample, token, logprob in zip(samples, tokens[:, 0].tolist(), chosen, strict=True):
        sample.append(token, logprob, version)
