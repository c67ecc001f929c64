"""Says why a group has no signal, and stops a run whose steps have had none for long."""

from collections import Counter

from forge.config.schema import Config, LossConfig
from forge.errors import RunError
from forge.rl.advantages import advantages
from forge.rl.averaging import is_masked
from forge.rl.types import Batch, Group


def lack_of_signal(group: Group, loss: LossConfig) -> str | None:
    rewards = [episode.reward for episode in group.episodes]
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return "fewer than two episodes have a reward"
    if len(set(known)) == 1:
        return f"every reward is {known[0]:g}"
    pairs = zip(group.episodes, advantages(rewards), strict=True)
    if not any(advantage and not is_masked(episode, loss) for episode, advantage in pairs):
        return "every episode with an advantage is truncated, and loss.mask_truncated=true"
    return None


def truncation_advice(batch: Batch, config: Config) -> str | None:
    """For a step that taught nothing, when the length limit is the likely cause. It is always the same text."""
    episodes = [episode for group in batch.groups for episode in group.episodes]
    teaches = any(episode.advantage and not is_masked(episode, config.loss) for episode in episodes)
    if teaches or config.policy.sampling_params.ignore_eos or 2 * sum(e.truncated for e in episodes) <= len(episodes):
        return None
    turns = f" or environment.max_turns={config.environment.max_turns}" if config.environment.in_use else ""
    return (
        f"most of its responses were truncated at max_res_tokens={config.max_res_tokens}{turns}; "
        "leave room for a whole answer, in a run with another output_dir"
    )


class IdleSteps:
    """The KL term does not count as a signal: alone, it only leads back to the starting model."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._count = 0

    def check(self, batch: Batch, grad_norm: float | None) -> None:
        """`grad_norm` is None where metrics are off."""
        config, dynamic = self._config, self._config.dynamic_sampling
        lacks = Counter(lack_of_signal(group, config.loss) for group in batch.groups)
        # These losses may have a gradient without an advantage.
        learns_anyway = not dynamic.enabled and (config.loss.entropy_bonus or config.loss.is_users) and grad_norm != 0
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
