"""What the embedded engine keeps of each sequence for the layers that mix tokens outside attention.

A convolution's last inputs and a recurrence's state have a place for each row of the `KVCache`, and all rows advance
at once. A layer that runs alone keeps transformers' own cache, one for the samples that started together.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from forge.generation.embedded.kv_cache import Entry, KVCache
from forge.models.device import to_device
from forge.models.mixers import MixerCall
from forge.models.packing import Span
from forge.models.recurrence import Recurrence, TokenTree, advance, convolve_windows, inputs_at


@dataclass(eq=False)
class _Together:
    """Samples of one prompt, which are equally long. The place of one that has ended stays, and computes junk."""

    rows: int
    cache: Any = field(default=None, repr=False)


class States:
    """Hands out the `Mixing` for a forward pass. Layers are told apart by the order of their calls."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self.tensors: list[Tensor] = []
        """[rows, ...] for each convolution and each recurrence. They move only when the cache's table does."""
        self.together: dict[int, tuple[_Together, int]] = {}
        """For each row in use, its samples, and its place among them."""

    def prefill(self, spans: Sequence[Span], prompts: Sequence[Span], entries: Sequence[Entry]) -> "_Prefill":
        """Each of `entries` takes the states at the end of its prompt."""
        rows = len(self._cache.table)
        for index, held in enumerate(self.tensors):
            if len(held) < rows:
                self.tensors[index] = F.pad(held, (0, 0) * (held.ndim - 1) + (0, rows - len(held)))
        starts: dict[Span, _Together] = {}
        for prompt, pairs in groupby(zip(prompts, entries, strict=True), lambda pair: pair[0]):
            own = [entry.row for _, entry in pairs]
            starts[prompt] = _Together(len(own))
            self.together |= {row: (starts[prompt], place) for place, row in enumerate(own)}
        places = to_device([entry.row for entry in entries], torch.long, self._cache.table.device)
        return _Prefill(self.tensors, spans, [prompt.tokens[-1] for prompt in prompts], places, rows, starts)

    def release(self, entry: Entry) -> None:
        del self.together[entry.row]


class _Prefill(TokenTree):
    def __init__(
        self,
        tensors: list[Tensor],
        spans: Sequence[Span],
        ends: list[int],
        rows: Tensor,
        capacity: int,
        starts: dict[Span, _Together],
    ) -> None:
        super().__init__(spans, rows.device)
        self._tensors, self._ends, self._rows, self._capacity, self._starts = tensors, ends, rows, capacity, starts
        self._calls = count()

    def _keep(self, states: Tensor) -> None:
        if (index := next(self._calls)) == len(self._tensors):
            self._tensors.append(states.new_zeros(self._capacity, *states.shape[1:]))
        self._tensors[index][self._rows] = states

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._keep(inputs_at(inputs, self.windows(self._ends, weight.shape[1])))
        return super().convolve(inputs, weight, bias)

    def scan(self, inputs: Recurrence) -> Tensor:
        output, states = self.scan_to(inputs, self._ends)
        self._keep(torch.stack(states))
        return output

    def each_sequence(self, call: MixerCall) -> Tensor:
        output = torch.empty_like(call.hidden)
        for prompt, together in self._starts.items():
            if together.cache is None:
                together.cache = DynamicCache(config=call.mixer.config)
            places = to_device(prompt.places, torch.long, self._device)
            output[0, places] = call.mapped(_taking(0, places.expand(together.rows, -1))).run(together.cache)[0]
        return output


class DecodeMixing:
    """One new token in each of `rows`, at `positions`."""

    def __init__(self, states: States, rows: Tensor, positions: Tensor) -> None:
        self._tensors, self._together, self._rows, self._positions = (
            iter(states.tensors),
            states.together,
            rows,
            positions,
        )

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        held = next(self._tensors)
        held[self._rows] = windows = torch.cat([held[self._rows, 1:], inputs.mT], 1)
        return convolve_windows(windows, weight, bias)[..., None]

    def scan(self, inputs: Recurrence) -> Tensor:
        held = next(self._tensors)
        output = advance(inputs, state := held[self._rows])
        held[self._rows] = state
        return output

    def each_sequence(self, call: MixerCall) -> Tensor:
        running: defaultdict[_Together, dict[int, int]] = defaultdict(dict)
        for index, (together, place) in enumerate(map(self._together.__getitem__, self._rows.tolist())):
            running[together][place] = index
        output, positions = torch.empty_like(call.hidden), self._positions.tolist()
        for together, indices in running.items():
            first = min(indices.values())
            taken = [indices.get(place, first) for place in range(together.rows)]
            outputs = call.mapped(_taking(taken)).run(together.cache, positions[first])
            output[list(indices.values())] = outputs[list(indices)].to(output.dtype)
        return output


def _taking(*index: Any) -> Any:
    return lambda tensor: tensor[index]
