"""Replaces a group that has no signal by another try in the same slot."""

from forge.config.schema import Config
from forge.observability import Reduce, notice, record_metric
from forge.observability.metrics import Records
from forge.rl.idleness import lack_of_signal
from forge.rl.types import Group, Slot


def position_of(slot: Slot, attempt: int, config: Config, rows: int) -> int:
    """Where a try's prompt is in the run's order of `rows` prompts an epoch. There is no cursor to save.

    First tries take an epoch from its start, as they do without dynamic sampling. Each slot's further tries have
    places of their own from its end, so no prompt comes twice until the two meet.
    """
    first = (slot.step - 1) * config.prompts_per_step + slot.index
    if not attempt:
        return first
    epoch, offset = divmod(first, rows)
    return epoch * rows + -(offset * (config.dynamic_sampling.max_tries - 1) + attempt) % rows


class DynamicSampling:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.dynamic_sampling
        self._metrics: dict[Slot, Records] = {}  # Of the tries so far, for slots that are not settled.
        self._has_warned = False

    def discards(self, group: Group) -> bool:
        """Judge a scored group, once. One that is kept is given the metrics of all of its slot's tries."""
        if not self._settings.enabled:
            return False
        prompt, lack = group.prompt, lack_of_signal(group, self._config.loss)
        discarded = bool(lack) and prompt.attempt + 1 < self._settings.max_tries
        gives_up = bool(lack) and not discarded
        with prompt.metric_scope():
            record_metric("dynamic_sampling/count_discarded_groups", discarded, Reduce.SUM)
            record_metric("dynamic_sampling/count_given_up", gives_up, Reduce.SUM)
        records = self._metrics.setdefault(prompt.slot, Records())
        for key, values in prompt.metrics.metrics.items():
            # Whether there is a later try depends on the rewards, so only first tries are a fair sample.
            if not prompt.attempt or values.reduce not in (Reduce.MEAN, Reduce.STD):
                records.add(key, values)
        if not discarded:
            prompt.metrics.metrics = self._metrics.pop(prompt.slot).metrics
        if gives_up and not self._has_warned:
            self._has_warned = True
            notice(
                f"dynamic sampling gave up on group {prompt.slot.index} of step {prompt.slot.step} after "
                f"dynamic_sampling.max_tries={self._settings.max_tries} prompts, and keeps the last, in which {lack}; "
                "dynamic_sampling/count_given_up counts such groups"
            )
        return discarded
