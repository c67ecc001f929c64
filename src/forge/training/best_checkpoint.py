"""Which of a run's checkpoints is the best. It needs no torch.

A checkpoint counts only once its step has its row in the metrics, and a roll-back drops later rows. So the rows are
the one record of the scores, and nothing else has to survive a resume.
"""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from forge.observability.run_files import METRICS, number, parse_step


def best_step(run: Path, metric: str, steps: Collection[int]) -> int | None:
    """Of `steps`, the one with the highest finite value, or of a loss the lowest. The earliest wins a tie."""
    sign, key, scores = -1 if re.search(r"[/_]loss$", metric) else 1, json.dumps(metric).encode(), {}
    with suppress(FileNotFoundError), (run / METRICS).open("rb") as lines:
        for row in map(parse_step, (line for line in lines if key in line)):  # Parsing every row would take long.
            if row and row["step"] in steps and not math.isnan(score := number(row.get(metric))):
                scores[row["step"]] = sign * score
    return max(sorted(scores), key=scores.__getitem__, default=None)
