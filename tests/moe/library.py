"""What tests of the adapters need to run the real `deep_ep` package."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist


def skip_without_the_library(name, ranks):
    if name in ("deepep", "hybridep") and not find_spec("deep_ep"):
        pytest.skip("needs deep_ep")
    if name == "deepep" and ranks == 1:
        pytest.skip("DeepEP has no kernels for one rank")


def let_ranks_share_a_gpu():
    """DeepEP asks for NVLink between each pair of ranks, and a GPU has none to itself. Its kernels need only IPC."""
    if dist.get_world_size() > torch.cuda.device_count():
        import_module("deep_ep.buffer").check_nvlink_connections = lambda *_: None
