"""Finds special tokens that pre-training never told apart, which a frozen head cannot learn to write."""

from collections.abc import Sequence
from typing import Any

import torch

from forge.config.model import ModelSpec
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError
from forge.models.loading import weights_of
from forge.rl.types import Group
from forge.training.parallel import gathered
from forge.training.world import World

# A token is untrained if another's row of the head is this near to its own, as a share of the median distance.
_TWIN = 0.1
_ROWS_AT_ONCE = 8192


@torch.no_grad()
def require_learnable_tokens(model: Any, world: World, spec: ModelSpec, groups: Sequence[Group]) -> None:
    """Refuse LoRA if the targets in any rank's `groups` hold such a token. All ranks call it together."""
    own = {token for group in groups for sample in group.samples for token in sample.target_ids.tolist()}
    targets, head = set().union(*world.gather(own)), model.get_output_embeddings().weight
    untrained: list[str] = []
    for _, rows in gathered(model, world, {name: t for name, t in weights_of(model).items() if t is head}):
        added = load_tokenizer(spec.tokenizer_folder, None, spec.trust_remote_code).added_tokens_decoder
        untrained = [added[token].content for token in sorted(targets & added.keys()) if _has_twin(rows, token)]
    if untrained := world.gather(untrained)[0]:
        raise InputError(
            f"the data's answers hold {' and '.join(untrained)}, which the model's head cannot tell from other unused "
            "tokens, and LoRA leaves the head frozen, so the model would never learn to write them. Set "
            "trainer.lora.rank=0, start from an instruction-tuned model, or set chat_template to one that ends turns "
            "with the model's own end-of-text token"
        )


def _has_twin(rows: torch.Tensor, token: int) -> bool:
    distances = torch.cat([(part.float() - rows[token]).norm(dim=1) for part in rows.split(_ROWS_AT_ONCE)])
    return bool((distances <= _TWIN * distances.median()).sum() > 1)
