"""The trainer as most tests want it, and what they read from it."""

from forge.observability import metrics
from forge.rl.objective import PolicyObjective
from forge.training import trainer
from forge.training.parallel import gathered


class Trainer(trainer.Trainer):
    """It takes an objective's class, as an `Algorithm` does, and has the same default."""

    def __init__(self, config, spec, world, objective=PolicyObjective):
        super().__init__(config, spec, world, objective(config))


def gradients_of(trainer, world):
    model = trainer.lm.model
    return dict(gathered(model, world, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}))


def merged(parts):
    """The results of several ranks' metrics."""
    records = metrics.Records()
    for part in parts:
        records.merge(part)
    return records.results()
