"""Groups with no signal, as when all rewards tie: dynamic sampling replaces them, and too many stop a run."""

from collections import Counter

from forge.config.schema import Config, LossConfig
from forge.errors import RunError
from forge.observability import Reduce, notice, record_metric
from forge.observability.metrics import Records
from forge.rl.advantages import advantages
from forge.rl.types import Batch, Episode, Group, Slot


def _is_masked(episode: Episode, loss: LossConfig) -> bool:
    return loss.mask_truncated and episode.truncated


def lack_of_signal(group: Group, loss: LossConfig) -> str | None:
    rewards = [episode.reward for episode in group.episodes]
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return "fewer than two episodes have a reward"
    if len(set(known)) == 1:
        return f"every reward is {known[0]:g}"
    pairs = zip(group.episodes, advantages(rewards), strict=True)
    if not any(advantage and not _is_masked(episode, loss) for episode, advantage in pairs):
        return "every episode with an advantage is truncated, and loss.mask_truncated=true"
    return None


def position_of(first: int, attempt: int, config: Config, rows: int) -> int:
    """Where a try's prompt is in its source's order of `rows` prompts an epoch, given where the `first` try's is.

    First tries take an epoch from its start, as they do without dynamic sampling. Each slot's further tries have
    places of their own from its end, so no prompt comes twice until the two meet. There is no cursor to save.
    """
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


def truncation_advice(batch: Batch, config: Config) -> str | None:
    """For a step that taught nothing, when the length limit is the likely cause. It is always the same text."""
    episodes = [episode for group in batch.groups for episode in group.episodes]
    teaches = any(episode.has_advantage and not _is_masked(episode, config.loss) for episode in episodes)
    if teaches or config.policy.sampling_params.ignore_eos or 2 * sum(e.truncated for e in episodes) <= len(episodes):
        return None
    turns = f" or environment.max_turns={config.environment.max_turns}" if config.environment.in_use else ""
    turns = ", or at the agent's own limit" if config.agent else turns
    return (
        f"most of its responses were truncated at max_res_tokens={config.max_res_tokens}{turns}; "
        "leave room for a whole answer, in a run with another output_dir"
    )


class IdleSteps:
    """The KL term does not count as a signal: alone, it only leads back to the starting model."""

    def __init__(self, config: Config, needs_advantages: bool = True) -> None:
        """`needs_advantages` is the objective's."""
        self._config = config
        self._has_other_signal = not needs_advantages or ":" in config.loss.advantage
        self._count = 0

    def check(self, batch: Batch, grad_norm: float | None) -> None:
        """`grad_norm` is None where metrics are off."""
        config, dynamic = self._config, self._config.dynamic_sampling
        lacks = Counter(lack_of_signal(group, config.loss) for group in batch.groups)
        learns_anyway = not dynamic.enabled and self._has_other_signal and grad_norm != 0
        self._count = 0 if not lacks or None in lacks or learns_anyway else self._count + 1
        limit = dynamic.max_idle_steps if dynamic.enabled else config.max_idle_steps
        if not limit or self._count < limit or batch.step == config.steps:
            return
        finding = (
            f"dynamic sampling has found no group with a signal for dynamic_sampling.max_idle_steps={limit} steps, "
            f"with {dynamic.max_tries} prompts for each slot"
            if dynamic.enabled
            else f"the rewards have given no gradient for max_idle_steps={limit} steps"
        )
        reasons = "; ".join(f"in {count} {lack}" for lack, count in lacks.most_common(3))
        cause = truncation_advice(batch, config) or (
            "the task may be too hard or too easy for the model, or the reward may not tell its answers apart"
        )
        raise RunError(f"{finding}. Of the {len(batch.groups)} groups of step {batch.step}, {reasons}: {cause}")
