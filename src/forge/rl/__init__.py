"""What algorithms are written in: samples and episodes, objectives, and data sets. Only `losses` needs torch."""

from forge.rl.objective import ModelOutput, Objective, PolicyObjective
from forge.rl.types import Batch, Completion, Episode, Group, Prompt, Rollout, Sample, Sampler, Slot, Totals

__all__ = [
    "Batch",
    "Completion",
    "Episode",
    "Group",
    "ModelOutput",
    "Objective",
    "PolicyObjective",
    "Prompt",
    "Rollout",
    "Sample",
    "Sampler",
    "Slot",
    "Totals",
]
