"""Reads torchforge's GRPO files. `ledger` recognises one and keeps account of its keys, and `rules` translates it."""

from collections.abc import Mapping, Sequence
from typing import Any

from forge.config.torchforge import rules
from forge.config.torchforge.ledger import Ledger, Tree, is_torchforge

__all__ = ["is_torchforge", "translate"]


def translate(layers: Sequence[tuple[str, Tree]], forge_keys: Mapping[str, Any]) -> tuple[Tree, str]:
    """Forge's config and a report for the user, from a torchforge file and the layers that come after it.

    All are merged first, so that an override reaches the keys that refer to it, as it does in torchforge.
    """
    ledger = Ledger(layers, forge_keys)
    for rule in (*rules.LEARNING_RULES, *rules.ROLE_RULES):
        rule(ledger)
    ledger.close()
    return ledger.tree, ledger.report()
