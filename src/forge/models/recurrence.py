"""The short convolution and the recurrence of gated delta nets and Mamba-2, over a tree of packed tokens.

Each head of both keeps a state S of [key, value], and at each token

    S = exp(log_decay) S + keyᵀ update        output = query S

Mamba-2's update is its value. A delta net's is beta (value - key S), taken from the decayed state, with keys and
queries of unit length. The tree is cut into runs of tokens, and each run starts from the state in which the run before
it ends, so a shared prefix is computed once.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from forge.models.device import to_device
from forge.models.packing import Span

_CHUNK = 64
# fla tunes its kernels for the first pass that it sees, which should be a real one.
_LEAST_FOR_FLA = 256


class Recurrence(NamedTuple):
    """A layer's inputs, in [batch, heads, tokens, dim]. Query and key may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None = None
    """Only a delta net has it."""

    def exact(self) -> "Recurrence":
        """In float32, with a query and a key for each head, and those of a delta net scaled."""
        query, key = self.query.float(), self.key.float()
        if self.beta is not None:
            query, key = (one * torch.rsqrt(one.square().sum(-1, keepdim=True) + 1e-6) for one in (query, key))
            query = query * query.shape[-1] ** -0.5
        if (sharing := self.value.shape[1] // key.shape[1]) > 1:
            query, key = (one.repeat_interleave(sharing, dim=1) for one in (query, key))
        beta = None if self.beta is None else self.beta.float()
        return Recurrence(query, key, self.value.float(), self.log_decay.float(), beta)


def advance(inputs: Recurrence, state: Tensor) -> Tensor:
    """The output of one token in each row, as [rows, 1, heads, value]. It updates `state` in place."""
    query, key, value, log_decay, beta = inputs.exact()
    state.mul_(log_decay.exp())
    state.addcmul_(key.mT, value if beta is None else beta * (value - key @ state))
    return (query @ state).transpose(1, 2).to(inputs.value.dtype)


class _Runs:
    """The tree as runs of at most `size` tokens, in levels: each run follows one of the level before."""

    def __init__(self, previous: np.ndarray, size: int, device: torch.device) -> None:
        branches = np.flatnonzero(previous != np.arange(len(previous)) - 1)
        cuts = sorted({0, *branches.tolist(), *(previous[branches] + 1).tolist(), len(previous)})
        levels: defaultdict[int, list[range]] = defaultdict(list)
        self.ending_at = {-1: (-1, 0)}
        """The level of the run that each token ends, and its place there. A sequence starts after -1."""
        for first, stop in pairwise(cuts):
            for start in range(first, stop, size):
                level, run = self.ending_at[previous[start]][0] + 1, range(start, min(start + size, stop))
                self.ending_at[run[-1]] = level, len(levels[level])
                levels[level].append(run)
        self.levels, self._device = list(levels.values()), device
        parents = [[self.ending_at[previous[run.start]][1] for run in level] for level in self.levels]
        on_device = to_device(np.concatenate(parents), torch.long, device).split([*map(len, parents)])
        self._parents = [
            None if own == [*range(len(before))] else places
            for own, places, before in zip(parents, on_device, [[0], *parents], strict=False)
        ]

    def starts(self, level: int, finals: Tensor) -> Tensor:
        """The states that a level's runs start from, given those in which the level before ends."""
        return finals if (places := self._parents[level]) is None else finals.index_select(0, places)

    def states_after(self, tokens: Sequence[int], finals: list[Tensor]) -> list[Tensor]:
        return [finals[level][place] for level, place in map(self.ending_at.__getitem__, tokens)]

    def order(self, width: int = 0) -> tuple[Tensor, Tensor]:
        """The tokens run by run, each run filled up to `width` with one past the last; and each token's place there."""
        tokens = sum(len(run) for level in self.levels for run in level)
        order = np.array([i for level in self.levels for run in level for i in (*run, *[tokens] * (width - len(run)))])
        places = np.argsort(order, kind="stable")[:tokens]
        return to_device(order, torch.long, self._device), to_device(places, torch.long, self._device)


class TokenTree:
    """The convolution and the recurrence of one pass, whose batch is one row of packed `spans`."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self._heads: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def _previous(self) -> np.ndarray:
        """The token before each in its sequence, or -1."""
        previous = np.arange(self._spans[-1].tokens.stop) - 1
        for span in self._spans:
            previous[span.tokens.start] = span.prefix[-1] if len(span.prefix) else -1
        return previous

    def windows(self, tokens: Sequence[int], width: int) -> Tensor:
        """[tokens, width]: the last tokens of the sequences that end at `tokens`, with -1 before the first."""
        columns = [np.asarray(tokens)]
        for _ in range(width - 1):
            columns.insert(0, np.where(columns[0] < 0, -1, self._previous[columns[0]]))
        return to_device(np.stack(columns, 1), torch.long, self._device)

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Over the tokens as they lie, and then again for the first few of each span, which follow other tokens."""
        channels, width = weight.shape
        if width not in self._heads:
            heads = [token for span in self._spans for token in span.tokens[: max(width - 1, 1)]]
            self._heads[width] = to_device(heads, torch.long, self._device), self.windows(heads, width)
        places, windows = self._heads[width]
        outputs = F.conv1d(F.pad(inputs, (width - 1, 0)), weight[:, None], bias, groups=channels)
        return outputs.index_copy_(2, places, convolve_windows(inputs_at(inputs, windows), weight, bias).T[None])

    def scan(self, inputs: Recurrence) -> Tensor:
        """[1, tokens, heads, value]"""
        if _fla_serves(inputs):
            return self._scan_by_fla(inputs)
        # What it would keep for the backward pass is several times its inputs.
        return checkpoint(self.scan_to, inputs, (), use_reentrant=False, preserve_rng_state=False)[0]

    @cached_property
    def _chunks(self) -> tuple[_Runs, Tensor, Tensor]:
        size = _CHUNK if len(self._previous) > _CHUNK * len(self._spans) else _CHUNK // 4
        order, places = (runs := _Runs(self._previous, size, self._device)).order(size)
        return runs, order.view(-1, size), places

    def scan_to(self, inputs: Recurrence, ends: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The output, and the state after each of `ends`, which end spans.

        All chunks are computed at once but for what depends on their first state. Padding is zeros, and keeps a state.
        """
        runs, order, places = self._chunks

        def chunked(rows: Tensor | None) -> Tensor | None:
            if rows is None:
                return None
            padded = F.pad(rows[0].transpose(0, 1), (0, 0, 0, 0, 0, 1))
            return padded.index_select(0, order.flatten()).unflatten(0, order.shape).transpose(1, 2).contiguous()

        query, key, value, log_decay, beta = Recurrence(*map(chunked, inputs)).exact()  # type: ignore[arg-type]
        # The decay from token j to i is a sum of its own, as a difference of running sums would lose digits.
        between = log_decay.expand(-1, -1, -1, order.shape[1]).tril(-1).cumsum(2).exp().tril()
        left, identity = log_decay.cumsum(2).exp(), torch.eye(order.shape[1], device=self._device)
        reads = None
        if beta is not None:  # Each update depends on the chunk's earlier ones, and together they are a linear system.
            system = key @ key.mT * between * beta
            solution = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
            value, reads = solution @ value, (solution * left.mT) @ key
        sizes = [*map(len, runs.levels)]
        values, writes, kept = (one.split(sizes) for one in (value, key.mT * between[:, :, -1:], left[:, :, -1:]))
        reading = None if reads is None else reads.split(sizes)
        state, starts, updates, finals = key.new_zeros(1, key.shape[1], key.shape[3], value.shape[3]), [], [], []
        for level in range(len(sizes)):
            starts.append(state := runs.starts(level, state))
            updates.append(values[level] - reading[level] @ state if reading else values[level])
            finals.append(state := torch.addcmul(writes[level] @ updates[-1], state, kept[level]))
        output = torch.addcmul((query @ key.mT * between) @ torch.cat(updates), query @ torch.cat(starts), left)
        output = output.to(inputs.value.dtype).transpose(1, 2).flatten(0, 1).index_select(0, places)
        return output[None], runs.states_after(ends, finals)

    @cached_property
    def _whole_runs(self) -> tuple[_Runs, Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        runs = _Runs(self._previous, len(self._previous), self._device)
        bounds = [[0, *accumulate(map(len, level))] for level in runs.levels]
        return runs, *runs.order(), [(to_device(one, torch.long, self._device), torch.tensor(one)) for one in bounds]

    def _scan_by_fla(self, inputs: Recurrence) -> Tensor:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        runs, order, places, bounds = self._whole_runs
        sizes, sharing = [sum(map(len, level)) for level in runs.levels], inputs.value.shape[1] // inputs.key.shape[1]
        by_level = (one.transpose(1, 2).index_select(1, order).split(sizes, 1) for one in inputs if one is not None)
        state, outputs = None, []
        for level, (query, key, value, *gates) in enumerate(zip(*by_level, strict=True)):
            query, key = (one.repeat_interleave(sharing, dim=2) if sharing > 1 else one for one in (query, key))
            given = query, key, value.to(key.dtype), *(gate[..., 0] for gate in gates)
            options = {
                "initial_state": None if state is None else runs.starts(level, state),
                "output_final_state": True,
                "cu_seqlens": bounds[level][0],
                "cu_seqlens_cpu": bounds[level][1],
            }
            if inputs.beta is None:
                output, state = chunk_simple_gla(*given, scale=1.0, **options)
            else:
                output, state = chunk_gated_delta_rule(*given, use_qk_l2norm_in_kernel=True, **options)
            outputs.append(output)
        return torch.cat(outputs, 1).index_select(1, places).to(inputs.value.dtype)


def inputs_at(inputs: Tensor, windows: Tensor) -> Tensor:
    """[tokens, width, channels] of [1, channels, tokens]. An embedding adds a shared token's gradients in float32."""
    return F.embedding(windows.clamp(min=0), inputs[0].T).masked_fill(windows[..., None] < 0, 0)


def convolve_windows(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[tokens, channels] of [tokens, width, channels]."""
    outputs = (windows.float() * weight.T).sum(1)
    return (outputs if bias is None else outputs + bias).to(windows.dtype)


def _fla_serves(inputs: Recurrence) -> bool:
    """In float32 it would round to TF32."""
    key = inputs.key
    return key.is_cuda and key.dtype == torch.bfloat16 and key.shape[2] >= _LEAST_FOR_FLA and has_fla()


@cache
def has_fla() -> bool:
    """On an H100, Triton 3.4 to 3.7.0 compiles its backward pass wrongly."""
    return find_spec("fla") is not None and Version(version("triton")) >= Version("3.7.1")
