"""Copies to the device that let the host run ahead of it."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for every kernel that has been queued."""
    on_host = torch.from_numpy(np.array(values)).to(dtype)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
