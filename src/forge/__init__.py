"""Forge: reinforcement-learning post-training for language models, on Monarch actors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forge.observability import Reduce, Tracer, record_metric

if TYPE_CHECKING:
    from forge.api import train
    from forge.controller import ForgeActor, Provisioner, concurrent_endpoint, endpoint, shutdown

__all__ = [
    "ForgeActor",
    "Provisioner",
    "Reduce",
    "Tracer",
    "concurrent_endpoint",
    "endpoint",
    "record_metric",
    "shutdown",
    "train",
]


def __getattr__(name: str) -> Any:
    # Monarch loads on first use, so that reward workers and vLLM's workers go without it.
    if name in __all__:
        return getattr(import_module("forge.api" if name == "train" else "forge.controller"), name)
    raise AttributeError(f"module 'forge' has no attribute {name!r}")
