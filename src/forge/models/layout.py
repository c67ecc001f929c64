"""Maps a model's tensors to the names and shapes that they have in its publisher's files.

transformers renames and fuses tensors as it loads them, and its own way back is a guess for a model that it has not
loaded (5.17, 5.27): it drops changes of prefix, and splits experts that were stored whole. So the files' names are sent
through its rules for loading, and the result is read backwards.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class Layout:
    def __init__(self, model: Any, stored_names: Iterable[str], shapes: Mapping[str, Any] | None = None) -> None:
        """`model` may be on the meta device. With no `stored_names` the layout is the one that transformers saves.

        Qwen3-VL's experts are published transposed, and transformers loads them either way and saves them as it holds
        them. They stay transposed unless the stored `shapes` say otherwise.
        """
        self.targets: dict[str, str] = {}
        """For each stored tensor that the model loads, the model's tensor. Tied ones go by their first name."""
        self.held: set[str] = set()
        """The model's tensors that the files hold. Of those that are stored as one, `targets` has only the first."""
        self._renamed: dict[str, list[str]] = defaultdict(list)
        """For each of the model's tensors that is stored as it is, its stored names."""
        self._transposed: set[str] = set()
        self._model, self._parts = copy(model), {}
        own, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
        first_names = {id(tensor): name for name, tensor in reversed(own.items())}
        rules = get_model_conversion_mapping(model)
        renamings, converters = (
            [r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        patterns, rule_of = set(), {one: rule for rule in converters for one in rule.source_patterns}
        for stored in sorted(stored_names, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, prefix, own)
            if name not in own and stored in own:
                name, pattern = stored, None
            if name not in own:
                continue
            self.targets[stored] = name = first_names[id(own[name])]
            self.held.add(name)
            if pattern and any(getattr(step, "check_dims", False) for step in rule_of[pattern].operations):
                pattern = None
                if (shapes or {}).get(stored) != own[name].shape:
                    self._transposed.add(stored)
            if pattern is None:
                self._renamed[name].append(stored)
            else:
                patterns.add(pattern)
                parts = rule_of[pattern].target_patterns
                self.held |= {name.replace(parts[0], part) for part in parts}
                self._parts[self._unprefixed(rename_source_key(stored, renamings, [])[0])] = stored
        if self.targets:
            used = [rule for rule in converters if rule.was_used() and patterns.intersection(rule.source_patterns)]
            self._model._weight_conversions = used

    def as_stored(self, block: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert whole tensors. Those that are stored as one must come together, as `by_block` gives them."""
        fused = {name: tensor for name, tensor in block.items() if name not in self._renamed}
        parts = revert_weight_conversion(self._model, fused) if fused else {}
        tensors = {self._parts.get(self._unprefixed(name), name): part for name, part in parts.items()}
        tensors |= {stored: tensor for name, tensor in block.items() for stored in self._renamed.get(name, ())}
        return {name: tensor.mT if name in self._transposed else tensor for name, tensor in tensors.items()}

    def _unprefixed(self, name: str) -> str:
        return name.removeprefix(f"{self._model.base_model_prefix}.")
