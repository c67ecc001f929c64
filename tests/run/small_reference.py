"""GRPO with a reference whose first rank runs out of memory in a pass of more than 14 of its own tokens."""

import torch

from apps.grpo.main import grpo
from forge.actors.reference import ReferenceActor
from forge.run import launch, roles


class SmallReference(ReferenceActor):
    def setup(self):
        super().setup()

        def limited(_, inputs):
            if torch.distributed.get_rank() == 0 and inputs[0].shape[1] > 14:
                raise torch.OutOfMemoryError("CUDA out of memory, as planted")

        self._reference._lm.model.model.norm.register_forward_pre_hook(limited)


if __name__ == "__main__":
    roles.ReferenceActor = SmallReference
    launch(grpo)
