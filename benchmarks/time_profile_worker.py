"""Runs inside vLLM's worker for `time_profile`, since a profiler sees only its own process's kernels."""

import time
from typing import Any

from benchmarks.kernel_times import KernelTimer
from forge.generation.vllm.loader import wait_for_gpu
from forge.generation.vllm.worker import WorkerExtension


class ProfilingWorker(WorkerExtension):
    def start_kernel_timer(self) -> None:
        self._kernel_timer = KernelTimer()

    def stop_kernel_timer(self) -> dict[str, tuple[float, float]]:
        return self._kernel_timer.stop()

    def watch_decoding(self, samples: int, skipped: int, steps: int) -> None:
        """Of the steps that have all `samples`, let `skipped` pass, time the next `steps`, and profile as many more."""
        execute, seen, began, wall_ms = self.execute_model, 0, 0.0, 0.0
        self._watched = None

        def execute_model(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal seen, began, wall_ms
            if len(scheduled.num_scheduled_tokens) == samples:
                if seen == skipped:
                    wait_for_gpu()
                    began = time.perf_counter()
                elif seen == skipped + steps:
                    wait_for_gpu()
                    wall_ms = 1000 * (time.perf_counter() - began) / steps
                    self.start_kernel_timer()
                elif seen == skipped + 2 * steps:
                    self._watched = wall_ms, self._kernel_timer.stop(steps)
                    self.execute_model = execute
                seen += 1
            return execute(scheduled, *args, **kwargs)

        self.execute_model = execute_model

    def watched_decoding(self) -> tuple[float, dict[str, tuple[float, float]]] | None:
        """A step's wall time and kernels, or None if too few steps had all the samples."""
        return self._watched
