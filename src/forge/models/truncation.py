"""Top-k and top-p. They are part of the policy, so the sampler, the trainer and the reference all apply them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from forge.config.schema import SamplingConfig, TrainingConfig

# Most rows reach `top_p` within their first few tokens, and sorting a whole vocabulary is slow.
_FIRST_CANDIDATES, _GROWTH = 256, 16
_SORTED_AT_ONCE = 1 << 24
# Finite, since the entropy multiplies it by its probability of 0.
_EXCLUDED = -1e30


@dataclass(frozen=True)
class Truncation:
    """Keeps the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of their probability."""

    top_k: int = 0
    top_p: float = 1.0

    def apply(self, logits: Tensor, targets: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """[rows, vocabulary] logits without the other tokens. The distribution is the softmax of `scale * logits`.

        A target may have dropped out since it was sampled. Its row then keeps every token that is as likely.
        """
        if not self.top_k and self.top_p == 1:
            return logits
        least = self._least_kept(logits.detach(), scale)
        if targets is not None:
            least = least.minimum(logits.detach().gather(1, targets[:, None]))
        return logits.masked_fill(logits < least, _EXCLUDED)

    def apply_in_place(self, logits: Tensor, targets: Tensor, scale: float, rows: int) -> None:
        """As `apply`, so many `rows` at a time. Autograd need not know: a softmax gives such tokens no gradient."""
        if self != UNTRUNCATED:
            for chunk, own in zip(logits.detach().split(rows), targets.split(rows), strict=True):
                chunk.copy_(self.apply(chunk, own, scale))

    @torch.compiler.disable  # How far it searches depends on the values.
    def _least_kept(self, logits: Tensor, scale: float) -> Tensor:
        """[rows, 1]. Tokens that tie with it are kept too."""
        if self.top_k:
            logits = logits.topk(min(self.top_k, logits.shape[1])).values
        if self.top_p == 1:
            return logits[:, -1:]
        return self._nucleus(logits, (logits.float() * scale).logsumexp(1, keepdim=True), scale, _FIRST_CANDIDATES)

    def _nucleus(self, logits: Tensor, total: Tensor, scale: float, candidates: int) -> Tensor:
        values = logits.topk(min(candidates, logits.shape[1])).values
        short = ((values.float() * scale - total).exp().cumsum(1) < self.top_p).sum(1, keepdim=True)
        least = values.gather(1, short.clamp(max=values.shape[1] - 1))
        if candidates < logits.shape[1] and len(rows := (short == candidates).nonzero()[:, 0]):
            candidates = min(candidates * _GROWTH, logits.shape[1])
            for part in rows.split(max(1, _SORTED_AT_ONCE // candidates)):
                least[part] = self._nucleus(logits[part], total[part], scale, candidates)
        return least


UNTRUNCATED = Truncation()


def distribution_of(config: TrainingConfig) -> tuple[float, Truncation]:
    """The temperature and the truncation of a run's log-probs, which are its sampler's if it has one."""
    sampling = config.online.policy.sampling_params if config.online else SamplingConfig()
    return sampling.temperature, Truncation(sampling.top_k, sampling.top_p)
