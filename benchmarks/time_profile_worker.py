"""Runs inside vLLM's worker for `time_profile`, since a profiler sees only its own process's kernels."""

import time
from typing import Any

from benchmarks.kernel_times import KernelTimer
from forge.generation.vllm.loader import wait_for_gpu
from forge.generation.vllm.worker import WorkerExtension


class _WallTimer:
    def __init__(self) -> None:
        wait_for_gpu()
        self._began = time.perf_counter()

    def stop(self, repeats: int = 1) -> float:
        """The milliseconds of one of the `repeats` since the start."""
        wait_for_gpu()
        return 1000 * (time.perf_counter() - self._began) / repeats


class ProfilingWorker(WorkerExtension):
    """Its timers measure each kernel if they are `by_kernel`, and otherwise the wall time."""

    def start_timer(self, by_kernel: bool) -> None:
        self._timer = KernelTimer() if by_kernel else _WallTimer()

    def stop_timer(self, repeats: int) -> Any:
        return self._timer.stop(repeats)

    def watch_decoding(self, by_kernel: bool, samples: int, skipped: int, steps: int) -> None:
        """Of the steps that have all `samples`, let `skipped` pass, and time the next `steps`."""
        execute, seen = self.execute_model, 0
        self._watched = None

        def execute_model(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal seen
            if len(scheduled.num_scheduled_tokens) == samples:
                if seen == skipped:
                    self.start_timer(by_kernel)
                elif seen == skipped + steps:
                    self._watched, self.execute_model = self.stop_timer(steps), execute
                seen += 1
            return execute(scheduled, *args, **kwargs)

        self.execute_model = execute_model

    def watched_decoding(self) -> Any:
        """The time of one step, or None if too few steps had all the samples."""
        return self._watched
