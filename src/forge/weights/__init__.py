"""Moves versions of the weights from the trainer's ranks to the policy's replicas.

    trainer ranks                       a store                  each policy host         each worker
    publish ──▶ snapshot ── send ──▶ whole buckets or deltas ── fetch ──▶ buckets ── Reader ──▶ tensors

Within a host there is no store, and workers read the snapshot itself. The controller passes on only the
`Manifest`, which needs no torch.
"""

from forge.weights.channel import Channel, ChannelSpec


def open_channel(spec: ChannelSpec) -> Channel:
    """Open this process's end of a channel, which imports torch."""
    from forge.weights.remote import RemoteChannel
    from forge.weights.shared_memory import SharedMemoryChannel

    return SharedMemoryChannel(spec.on_gpu) if spec.transport == "shared_memory" else RemoteChannel()
