"""Gives an engine the weights in a model's files, by the road that a trainer's weights take."""

import asyncio

import torch

from forge.config.model import ModelSpec
from forge.generation.engine import Engine
from forge.models.loading import load_model, weights_of
from forge.weights.buckets import Shard
from forge.weights.shared_memory import SharedMemoryChannel


async def load_stored_weights(engine: Engine, spec: ModelSpec) -> None:
    """They are version 0."""
    weights = weights_of(await asyncio.to_thread(load_model, spec, getattr(torch, spec.dtype)))
    shards = [Shard(name, one, (0,) * one.ndim, tuple(one.shape), one.dtype) for name, one in weights.items()]
    channel = SharedMemoryChannel(on_gpu=False)  # It owns the memory that the engine reads.
    manifest = await channel.publish(0, 0, shards)
    del weights, shards
    await engine.load_weights(manifest)
