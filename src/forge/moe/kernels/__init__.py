"""Forge's Triton kernels. Importing this package loads no Triton; importing its modules does."""

import os
from importlib.util import find_spec

import torch


def interpreted() -> bool:
    """Triton's interpreter runs the kernels on a CPU, slowly, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_unavailable(device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed"
    if device.type != "cuda" and not interpreted():
        return "it runs on GPUs, and this role has none"
    return None


# Triton's own two take microseconds on the host, which a dispatch has too few of.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
