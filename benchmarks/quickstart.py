"""Measures the quick start's time and memory on the CPU. Run it twice if the model is not yet downloaded.

python -m benchmarks.quickstart [key=value ...]
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.watching import watch

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "apps.grpo.main", "--config=quickstart", f"output_dir={folder}", *sys.argv[1:]]
        began = time.perf_counter()
        watched = watch(command, on_gpu=False, log=Path(folder, "metrics.jsonl"), first_line=2)
        print(
            f"{time.perf_counter() - began:.0f} s in {watched.peak_bytes / 1e9:.1f} GB. The first step ends at "
            f"{watched.step_ends[0]:.0f} s, and from then on the cores are {watched.busy:.0%} busy."
        )
