"""Chooses the channel that carries the weights."""

from collections.abc import Sequence

from forge.config import env
from forge.config.schema import Config
from forge.controller.hosts import Host, Seat
from forge.errors import InputError
from forge.weights.channel import TORCHSTORE_INSTALL, ChannelSpec


def choose_channel(config: Config, trainer: Sequence[Seat], policy: Sequence[Seat]) -> tuple[ChannelSpec, str]:
    """The channel and why, given the trainer's seats and each policy replica's."""
    seats, settings = (*trainer, *policy), config.weight_sync
    hosts = list({seat.host.name: seat.host for seat in seats}.values())
    transport, why = _settle(hosts) if settings.transport == "auto" else (settings.transport, "as configured")
    if transport == "dcp":
        return ChannelSpec("dcp", delta=settings.delta), f"DCP files in output_dir, {why}"
    if transport == "torchstore":
        return _torchstore(hosts, settings.delta, why)

    if len(hosts) > 1:
        raise InputError(
            f"weight_sync.transport=shared_memory needs the trainer and the policy on one host, but they are on "
            f"{_names(hosts)}; use auto, torchstore or dcp"
        )
    unused = "; nothing is sent, so weight_sync.delta has no effect" if settings.delta else ""
    devices = {seat.gpu_ids for seat in seats}
    if len(devices) == 1 and len(devices.pop()) == 1:
        why = "as the trainer and the policy share a GPU"
        return ChannelSpec("shared_memory", on_gpu=True), f"CUDA IPC, {why}{unused}"
    return ChannelSpec("shared_memory"), f"shared memory, {why}{unused}"


def _settle(hosts: Sequence[Host]) -> tuple[str, str]:
    if rdma := env.RDMA.value():
        return "torchstore", f"as {env.RDMA.name}=1"
    if len(hosts) == 1:
        return "shared_memory", "as the trainer and the policy are on one host"
    if rdma is False:
        return "dcp", f"as {env.RDMA.name}=0"
    if lacking := _without_torchstore(hosts):
        return "dcp", f"as there is no TorchStore on {lacking}, which would be faster: {TORCHSTORE_INSTALL}"
    return "torchstore", "as the trainer and the policy are on several hosts"


def _torchstore(hosts: Sequence[Host], delta: bool, why: str) -> tuple[ChannelSpec, str]:
    if lacking := _without_torchstore(hosts):
        raise InputError(f"the weights go through TorchStore, {why}, but it is not on {lacking}: {TORCHSTORE_INSTALL}")
    demanded, no_nic = env.RDMA.value(), _names([host for host in hosts if not host.rdma])
    rdma, one_volume = not no_nic if demanded is None else demanded, env.HOSTMESH_V1.value() is False
    reason = f"TorchStore over {'RDMABuffer' if rdma else 'RPC'}, {why}"
    if demanded is False:
        reason += f"; {env.RDMA.name}=0 rules out RDMA"
    elif no_nic:
        reason += f"; there is no RDMA NIC on {no_nic}" + (", so Monarch's RDMABuffer goes over TCP" if rdma else "")
    if one_volume:
        reason += f"; one volume beside the controller, as {env.HOSTMESH_V1.name}=0"
    return ChannelSpec("torchstore", delta=delta, rdma=rdma, one_volume=one_volume), reason


def _without_torchstore(hosts: Sequence[Host]) -> str:
    """The controller needs it too, as it starts the store."""
    everyone = [*hosts, Host.here()]
    return _names([host for host in everyone if not {"torchstore", "pygtrie"} <= host.packages])


def _names(hosts: Sequence[Host]) -> str:
    names = list(dict.fromkeys(host.name for host in hosts))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
