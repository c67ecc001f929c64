"""The dense attention mask of a micro-batch, against which the kernels are checked."""

import torch


def visible_in(batch, window, blocks=None):
    related = torch.zeros(len(batch), len(batch), dtype=torch.bool)
    for span in batch.spans:
        related[span.tokens.start : span.tokens.stop, span.places] = True
    distance = torch.tensor(batch.positions)[:, None] - torch.tensor(batch.positions)
    seen = distance >= 0
    if blocks is not None:
        blocks = blocks.cpu()
        seen |= (blocks[:, None] == blocks) & (blocks >= 0)
    return related & seen & (distance < (window or len(batch)))
