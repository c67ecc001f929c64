"""What verl 0.9.1 needs in order to run at its best beside TRL, without flash-attn. Its workers import this first."""

import sys
from importlib import import_module
from typing import Any

# Where TRL can be found, verl imports a class that TRL 1.20 lacks.
sys.modules["trl"] = None

_head = import_module("verl.utils.kernel.linear_cross_entropy")
_flat = _head.linear_cross_entropy


def _by_sequence(hidden: Any, weight: Any, labels: Any, *others: Any) -> tuple[Any, ...]:
    """verl's Triton kernel for log-probs gives one row, which its trainer takes only if it has removed the padding."""
    return tuple(values.view(labels.shape) for values in _flat(hidden, weight, labels, *others))


_head.linear_cross_entropy = _by_sequence


def quick_replay_buffer(**settings: Any) -> Any:
    """verl's own replay buffer. By default it looks for a step's samples only every 2 s, and no key changes that."""
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    return ReplayBuffer(**settings, poll_interval=0.05)
