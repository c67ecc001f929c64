"""The loss of each sampled token. `PolicyObjective` says how much each counts in its step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from forge.config.schema import LossConfig
from forge.config.user_code import load_callable
from forge.errors import InputError
from forge.observability.metrics import Records, metric_scope


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of whole episodes, one after another. Each tensor is [tokens], and float32 unless it says."""

    logprobs: Tensor
    """The trainer's. They and `entropy` carry the gradient."""
    entropy: Tensor
    old_logprobs: Tensor
    """The sampler's, so a stale token is weighted, and clipped, by how far the policy has moved."""
    advantages: Tensor
    ref_logprobs: Tensor | None
    lengths: tuple[int, ...]
    """The number of tokens in each episode."""
    on_policy: Tensor | None = None
    """Boolean: whether the weights that are being trained sampled the token. None if that is not known."""

    def episodes(self) -> list["Tokens"]:
        parts = {name: value.split(self.lengths) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return [
            replace(self, lengths=(length,), **{name: split[index] for name, split in parts.items()})
            for index, length in enumerate(self.lengths)
        ]


# Gives the loss of each token, and whether it was clipped.
Surrogate = Callable[[Tokens, LossConfig], tuple[Tensor, Tensor]]


def clipped(tokens: Tokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """PPO's objective. GRPO, DAPO and Dr. GRPO share it, and differ in their settings."""
    return _pessimistic((tokens.logprobs - tokens.old_logprobs).exp(), tokens.advantages, config)


def gspo(tokens: Tokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Every token has its episode's ratio: the geometric mean of the tokens' own."""
    old = tokens.old_logprobs
    if tokens.on_policy is not None:
        # Their ratio is 1 but for rounding, which in bfloat16 is wider than the whole range and would clip them.
        old = torch.where(tokens.on_policy, tokens.logprobs.detach(), old)
    drifts = (tokens.logprobs - old).split(tokens.lengths)
    means = torch.cat([drift.mean().expand_as(drift) for drift in drifts])
    # A mean's gradient is the same at every token. Where their advantages differ, this is the paper's GSPO-token.
    alike = torch.cat([(own == own[0]).all().expand_as(own) for own in tokens.advantages.split(tokens.lengths)])
    means = torch.where(alike, means, means.detach() + (tokens.logprobs - tokens.logprobs.detach()))
    return _pessimistic(means.exp(), tokens.advantages, config)


def cispo(tokens: Tokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The clipped ratio is only a weight, so a clipped token keeps a gradient."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    weight = _bounded(ratio, config)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


def _pessimistic(ratio: Tensor, advantages: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    bounded = _bounded(ratio.detach(), config)
    binds = (bounded - ratio.detach()) * advantages < 0
    return -torch.where(binds, bounded, ratio) * advantages, binds


def _bounded(ratio: Tensor, config: LossConfig) -> Tensor:
    assert config.clip_low is not None and config.clip_high is not None
    return ratio.clamp(1 - config.clip_low, 1 + config.clip_high)


SURROGATES: dict[str, Surrogate] = {"grpo": clipped, "dapo": clipped, "dr_grpo": clipped, "gspo": gspo, "cispo": cispo}


class Loss:
    """A surrogate objective, with the importance weights and the KL term that any of them may have."""

    def __init__(self, config: LossConfig, device: torch.device) -> None:
        self._config = config.resolved()
        if not config.is_custom:
            self._surrogate = SURROGATES[config.type]
            return
        self._function = load_callable(config.type, "the loss")
        self._surrogate = self._users
        self._try_out(device)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of each token, and statistics of each token by metric name."""
        config, drift = self._config, tokens.logprobs.detach() - tokens.old_logprobs
        statistics = {
            "entropy": tokens.entropy.detach(),
            "gen_kl_error": _k3(drift.double()),
            "token_mult_prob_error": drift.abs().exp(),
        }
        if (limit := config.max_importance_weight) is None:
            loss, statistics["clip_fraction"] = self._surrogate(tokens, config)
        else:
            # The weight takes over all of the gap to the sampler, which leaves the objective a ratio of 1.
            on_policy = replace(tokens, old_logprobs=tokens.logprobs.detach())
            loss, statistics["clip_fraction"] = self._surrogate(on_policy, config)
            loss = loss * drift.exp().clamp(max=limit)
            statistics["truncated_weight_fraction"] = drift.exp() > limit
        if (threshold := config.off_policy_mask_threshold) is not None:
            kl = torch.cat([-part.mean().expand_as(part) for part in drift.split(tokens.lengths)])
            masked = statistics["off_policy_masked_fraction"] = (tokens.advantages < 0) & (kl > threshold)
            loss = loss.masked_fill(masked, 0)
        if tokens.ref_logprobs is not None:
            kl = _k3(tokens.ref_logprobs - tokens.logprobs)
            loss = loss + config.beta * kl
            statistics["kl"] = kl.detach()
        return loss, statistics

    def _users(self, tokens: Tokens, config: LossConfig) -> tuple[Tensor, Tensor]:
        """It sees one episode a call, so nothing that it computes can depend on the layout."""
        losses, binds = [], []
        for episode in tokens.episodes():
            result, shape = self._function(episode, config), episode.logprobs.shape
            pair = isinstance(result, tuple) and len(result) == 2
            loss, bound = result if pair else (result, torch.zeros_like(episode.logprobs))
            for part in (loss, bound):
                if not isinstance(part, Tensor) or part.shape != shape:
                    got = f"the shape {list(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
                    raise InputError(
                        f"the loss {config.type} must return a tensor with a value for each token, "
                        f"here of the shape {list(shape)}, and returned {got}"
                    )
            if not loss.requires_grad:
                raise InputError(f"the loss {config.type} has no gradient; it must depend on tokens.logprobs")
            losses.append(loss)
            binds.append(bound.detach())
        return torch.cat(losses), torch.cat(binds)

    def _try_out(self, device: torch.device) -> None:
        """On a made-up episode, so that a mistake shows before anything is sampled."""
        old = torch.tensor([-1.0, -2.0, -0.5], device=device)
        logprobs, entropy = (values.requires_grad_() for values in (old + 0.1, -old))
        reference = old - 0.1 if self._config.beta else None
        tokens = Tokens(logprobs, entropy, old, torch.ones_like(old), reference, (3,), old > -1)
        try:
            with metric_scope(Records()):
                self(tokens)[0].sum().backward()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the loss {self._config.type} fails on a trial episode: {type(error).__name__}: {error}"
            ) from error


def _k3(log_ratio: Tensor) -> Tensor:
    """An estimate of the KL from one sample that is never negative."""
    return log_ratio.expm1() - log_ratio
