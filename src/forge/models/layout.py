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
    def __init__(self, model: Any, stored_names: Iterable[str]) -> None:
        """`model` may be on the meta device. With no `stored_names` the layout is the one that transformers saves."""
        self.targets: dict[str, str] = {}
        """For each stored tensor that the model loads, the model's tensor. Tied ones go by their first name."""
        self.renamed: dict[str, list[str]] = defaultdict(list)
        """For each of the model's tensors that is stored as it is, its stored names."""
        self._model, self._parts = copy(model), {}
        own, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
        first_names = {id(tensor): name for name, tensor in reversed(own.items())}
        rules = get_model_conversion_mapping(model)
        renamings, converters = (
            [r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        patterns = set()
        for stored in sorted(stored_names, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, prefix, own)
            if name not in own and stored in own:
                name, pattern = stored, None
            if name not in own:
                continue
            self.targets[stored] = name = first_names[id(own[name])]
            if pattern is None:
                self.renamed[name].append(stored)
            else:
                patterns.add(pattern)
                self._parts[self._unprefixed(rename_source_key(stored, renamings, [])[0])] = stored
        if self.targets:
            used = [rule for rule in converters if rule.was_used() and patterns.intersection(rule.source_patterns)]
            self._model._weight_conversions = used

    def as_stored(self, block: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert whole tensors. Those that are stored as one must come together, as `by_block` gives them."""
        fused = {name: tensor for name, tensor in block.items() if name not in self.renamed}
        parts = revert_weight_conversion(self._model, fused) if fused else {}
        tensors = {self._parts.get(self._unprefixed(name), name): part for name, part in parts.items()}
        return tensors | {stored: tensor for name, tensor in block.items() for stored in self.renamed.get(name, ())}

    def _unprefixed(self, name: str) -> str:
        return name.removeprefix(f"{self._model.base_model_prefix}.")
