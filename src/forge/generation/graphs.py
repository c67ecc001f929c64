"""Replays decoding steps from CUDA graphs: a step's kernels take far less time than Python needs to launch them."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from forge.observability import notice

Step = Callable[[Tensor, int], Tensor]
"""From a column of integers for each row, and a length that no row exceeds, to [rows, hidden]."""

_LEAST_TOKENS = 128


class StepGraphs:
    """For a cache with rows of up to `tokens`, whose memory must stay in place. A few sizes serve all steps."""

    def __init__(self, step: Step, tokens: int) -> None:
        self._step, self._tokens = step, tokens
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._captured: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.refused = False
        """The model waits for the device within a step, which a graph cannot do."""

    def __call__(self, inputs: Tensor, longest: int) -> Tensor:
        """As `step`. The result is valid until the next call."""
        count = inputs.shape[1]
        size = rounded_up(count), min(rounded_up(max(longest, _LEAST_TOKENS)), self._tokens)
        inputs = torch.nn.functional.pad(inputs, (0, size[0] - count))
        if size not in self._captured:
            hidden = self._step(inputs, size[1])  # It also loads the kernels, which a capture cannot.
            self._capture(size, inputs)
            return hidden[:count]
        graph, held, hidden = self._captured[size]
        held.copy_(inputs)
        graph.replay()
        return hidden[:count]

    def _capture(self, size: tuple[int, int], inputs: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                hidden = self._step(inputs, size[1])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            notice(f"the embedded engine decodes this model slowly, without CUDA graphs: {str(error).splitlines()[0]}")
            self.refused = True
        else:
            self._captured[size] = graph, inputs, hidden

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """torch raises before it would wait for the device, and so the capture can still end cleanly."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A capture cannot take what is cached for other pools, nor free it.
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            torch.cuda.set_sync_debug_mode("error")
            gc.disable()  # Freeing another graph would spoil this one.
            try:
                yield
            finally:
                gc.enable()
                torch.cuda.set_sync_debug_mode("default")
                graph.capture_end()


def rounded_up(count: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = 1 << max(count.bit_length() - 2, 0)
    return -(-count // unit) * unit
