"""Decides each role's hosts, GPUs and threads, and from them the engine, the dtype and the weights' channel."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forge.cluster.hosts import GpuPool, Host, HostAllocation
from forge.config import env
from forge.config.schema import ActorConfig, Config, TrainingConfig
from forge.controller.provisioner import allocations_in_use
from forge.errors import InputError
from forge.generation.spec import EngineSpec
from forge.generation.vllm import FP8_ONLY, check_engine_args
from forge.observability import notice
from forge.planning.sharing import choose_sharing
from forge.weights.channel import TORCHSTORE_INSTALL, ChannelSpec

MAX_REWARD_WORKERS = 8
MAX_THREADS_BESIDE_A_GPU = 8

Meshes = Mapping[str, Sequence[Host]]


def choose_channel(
    config: Config, trainer: Sequence[HostAllocation], policy: Sequence[HostAllocation]
) -> tuple[ChannelSpec, str]:
    """The channel and why, given the trainer's allocations and each policy replica's."""
    allocations, settings = (*trainer, *policy), config.weight_sync
    hosts = list({allocation.host.name: allocation.host for allocation in allocations}.values())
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
    devices = {allocation.gpu_ids for allocation in allocations}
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


@dataclass(frozen=True)
class Resources:
    allocations: tuple[tuple[HostAllocation, ...], ...]
    """Each replica's allocations, one on each of its hosts."""
    threads: int

    @property
    def all_allocations(self) -> list[HostAllocation]:
        return [allocation for replica in self.allocations for allocation in replica]

    @property
    def on_gpus(self) -> bool:
        return bool(self.allocations[0][0].gpu_ids)


@dataclass(frozen=True)
class Assignment:
    """Where the roles of any algorithm run."""

    roles: dict[str, Resources]
    dtype: str
    reasons: dict[str, str]
    """What was chosen for each key that may be `auto`, and why."""


@dataclass(frozen=True)
class Placement(Assignment):
    """An assignment with what a policy needs: its engine and the weights' channel."""

    engine: EngineSpec
    channel: ChannelSpec


def mesh_sizes(config: TrainingConfig) -> dict[str, int]:
    """The hosts that the launcher must provide for each mesh: as many as the largest of its roles takes."""
    sizes: dict[str, int] = {}
    for role, settings in config.roles().items():
        if settings.hosts:
            replicas, together = _replicas(settings)
            name = settings.mesh_name or role
            sizes[name] = max(sizes.get(name, 0), settings.hosts * math.ceil(replicas / together))
    return sizes


def place(
    asked: TrainingConfig, own_host: Host, meshes: Meshes | None = None, model: Mapping[str, Any] | None = None
) -> Assignment:
    """A `Placement` if the run has a policy. A role whose mesh is not in `meshes` runs on the controller's own host.

    `model` is the model's config.json, once it has been read.
    """
    assignment = _allocation_roles(asked, own_host, meshes)
    if not (config := asked.online):
        return assignment
    roles = assignment.roles
    engine, why_engine = _engine(config, _policy_ranks(config), roles, (model or {}).get("model_type"))
    channel, reasons = ChannelSpec("shared_memory"), assignment.reasons | {"policy.engine": why_engine}
    if config.policy.quantization:
        _check_quantization(config, assignment, engine, why_engine)
        engine = replace(engine, quantization=config.policy.quantization)
    if config.trains:
        ends = [roles[role].all_allocations for role in ("trainer", "policy")]
        channel, reasons["weight_sync.transport"] = choose_channel(config, *ends)
        if config.trainer.lora.rank and model:
            shares_base, reasons["trainer.lora.share_base"] = choose_sharing(config, model, engine, *ends)
            engine = replace(engine, shares_base=shares_base)
    return Placement(roles, assignment.dtype, reasons, engine, channel)


def _allocation_roles(config: TrainingConfig, own_host: Host, meshes: Meshes | None = None) -> Assignment:
    with_models = config.model_roles()
    ranks = {role: settings.procs for role, settings in config.roles().items()}
    ranks |= {"policy": _policy_ranks(config.online)} if config.online else {}
    pool = GpuPool(allocations_in_use())
    roles = {}
    for role in dict.fromkeys([*with_models, *ranks]):
        settings = config.roles()[role]
        hosts = _hosts_of_replicas(settings, (meshes or {}).get(settings.mesh_name or role, [own_host]))
        sharers = Counter(host for replica in hosts for host in replica)
        on_gpu = settings.with_gpus
        if on_gpu == "auto":
            on_gpu = role in with_models and any(host.gpus for host in sharers)
        allocations = tuple(
            tuple(pool.take(h, ranks[role], role) if on_gpu else HostAllocation(h) for h in own) for own in hosts
        )
        cores = min(host.cores // (ranks[role] * replicas) for host, replicas in sharers.items())
        roles[role] = Resources(allocations, settings.threads or _threads(role, cores, on_gpu, role in with_models))

    dtype, why_dtype = _dtype(config, roles)
    if config.trains:
        _check_dispatcher(config, roles)
    _warn_of_collisions(own_host, roles)
    return Assignment(roles, dtype, {"trainer.dtype": why_dtype})


def more_policy_allocations(
    placement: Placement,
    hosts: Sequence[Host],
    policy: Sequence[HostAllocation],
    in_use: Sequence[HostAllocation],
    per_host: int | None,
    wanted: int,
) -> list[HostAllocation]:
    """Allocations for new replicas, on the least used hosts and GPUs; fewer than `wanted` if there is no more room.

    `policy` has the allocations of the present replicas, and `in_use` those of every actor.
    """
    engine, on_gpus = placement.engine, placement.roles["policy"].on_gpus
    replicas, pool = Counter(allocation.host for allocation in policy), GpuPool(in_use)
    # Such an engine takes nearly all of a GPU's memory, and a new one is started as the others were.
    owns_gpus = on_gpus and engine.name == "vllm" and not engine.gpu_sharers

    def load(host: Host) -> int:
        """The load of the busiest GPU that a replica would get."""
        return max(sorted(pool.users(host).values())[: engine.tensor_parallel], default=0) if on_gpus else 0

    def has_room(host: Host) -> bool:
        enough = not on_gpus or len(host.gpus) >= engine.tensor_parallel
        return enough and replicas[host] < (per_host or math.inf) and not (owns_gpus and load(host))

    allocations: list[HostAllocation] = []
    while len(allocations) < wanted and (roomy := list(filter(has_room, hosts))):
        host = min(roomy, key=lambda host: (load(host), replicas[host]))
        allocations.append(pool.take(host, engine.tensor_parallel, "policy") if on_gpus else HostAllocation(host))
        replicas[host] += 1
    return allocations


def check_new_host(placement: Placement, host: Host) -> None:
    """The engine and the channel were chosen for the first hosts, so one that joins the policy must suit them."""
    needed = {"vllm"} if placement.engine.name == "vllm" else set()
    needed |= {"torchstore", "pygtrie"} if placement.channel.transport == "torchstore" else set()
    if lacking := sorted(needed - host.packages):
        raise InputError(f"the new host {host.name} lacks {' and '.join(lacking)}, which this run uses")
    if placement.roles["policy"].on_gpus and len(host.gpus) < (ranks := placement.engine.tensor_parallel):
        raise InputError(f"the new host {host.name} has {len(host.gpus)} GPUs, and a replica needs {ranks}")


def _replicas(settings: ActorConfig) -> tuple[int, int]:
    return getattr(settings, "num_replicas", 1), getattr(settings, "replicas_per_host", 1)


def _hosts_of_replicas(settings: ActorConfig, mesh: Sequence[Host]) -> list[list[Host]]:
    """A role that asked for no hosts of its own goes round those of its mesh."""
    (replicas, together), each = _replicas(settings), settings.hosts or 1
    return [[mesh[(index // together * each + i) % len(mesh)] for i in range(each)] for index in range(replicas)]


def _policy_ranks(config: Config) -> int:
    procs = config.services.policy.procs
    size = config.policy.engine_args.get("tensor_parallel_size", procs)
    if type(size) is not int or size < 1 or procs not in (1, size):
        raise InputError(f"policy.engine_args.tensor_parallel_size={size} must equal services.policy.procs={procs}")
    return size


def _threads(role: str, share: int, on_gpu: bool, has_model: bool) -> int:
    """Each role may use every core, so none idles while the others wait for it."""
    if role in ("reward_actor", "environment"):
        return max(1, min(share, MAX_REWARD_WORKERS))
    if not has_model:
        return 1
    return max(1, min(share, MAX_THREADS_BESIDE_A_GPU) if on_gpu else share)


def _dtype(config: TrainingConfig, roles: dict[str, Resources]) -> tuple[str, str]:
    if config.trainer.dtype != "auto":
        return config.trainer.dtype, f"{config.trainer.dtype}, as configured"
    if roles[role := "trainer" if config.trains else "policy"].on_gpus:
        return "bfloat16", f"bfloat16, as the {role} has a GPU"
    return "float32", f"float32, as the {role} has no GPU"


def _engine(config: Config, ranks: int, roles: dict[str, Resources], model_type: str | None) -> tuple[EngineSpec, str]:
    name, why, policy = config.policy.engine, "as configured", roles["policy"]
    installed = all("vllm" in allocation.host.packages for allocation in policy.all_allocations)
    own_gpus = min((allocation.gpu_ids for allocation in policy.all_allocations), key=len)
    compiled = config.trainer.resolved().compile
    if name == "auto":
        name = "vllm" if installed and own_gpus else "torch"
        why = "as the policy has no GPU" if not own_gpus else f"as vLLM is {'' if installed else 'not '}installed"
        if name == "vllm" and ranks == 1 and model_type in FP8_ONLY:
            name, why = "torch", f"as {FP8_ONLY[model_type]}"
            notice(f"the policy runs on the slower torch engine, {why}; policy.engine=vllm tries vLLM all the same")
    if name == "torch":
        if ranks > 1:
            raise InputError(
                f"services.policy.procs={ranks} needs vLLM, and the engine is torch, {why}; "
                "use services.policy.num_replicas"
            )
        spec = EngineSpec(name, router_replay=config.trainer.router_replay, compiled=compiled)
        return spec, f"torch, {why}"

    if not installed:
        raise InputError('policy.engine=vllm, but vLLM is not installed; in the checkout run pip install ".[vllm]"')
    if 0 < len(own_gpus) < ranks:
        raise InputError(f"services.policy.procs={ranks} needs a GPU for each rank, and there are {len(own_gpus)}")
    check_engine_args(config.policy.engine_args)
    replicas_on = Counter((allocation.host, gpu) for allocation in policy.all_allocations for gpu in allocation.gpu_ids)
    pool = GpuPool(
        [*allocations_in_use(), *(allocation for role in roles.values() for allocation in role.all_allocations)]
    )
    sharers = max(replicas_on.values()) if any(pool.users(host)[gpu] > 1 for host, gpu in replicas_on) else 0
    return EngineSpec(name, ranks, sharers, config.trainer.router_replay, compiled), f"vllm, {why}"


def _check_quantization(config: Config, assignment: Assignment, engine: EngineSpec, why_engine: str) -> None:
    """The engine checks the GPU's generation as it starts."""
    own = sorted(config.policy.engine_args.keys() & {"quantization", "quantization_config", "moe_backend"})
    problems = {
        "needs a GPU, and the policy has none": not assignment.roles["policy"].on_gpus,
        f"needs vLLM, and the engine is {why_engine}": engine.name != "vllm",
        f"needs trainer.dtype=bfloat16, and that is {assignment.dtype}": assignment.dtype != "bfloat16",
        f"takes the place of policy.engine_args.{' and '.join(own)}": own,
    }
    for problem in filter(problems.get, problems):
        raise InputError(f"policy.quantization={config.policy.quantization} {problem}")


def _check_dispatcher(config: TrainingConfig, roles: dict[str, Resources]) -> None:
    name = config.trainer.backend.dispatcher
    package = {"fused": "triton", "deepep": "deep_ep", "hybridep": "deep_ep"}.get(name)
    for allocation in (
        allocation for role in ("trainer", *config.frozen_models()) for allocation in roles[role].all_allocations
    ):
        if package and package not in allocation.host.packages:
            raise InputError(
                f"trainer.backend.dispatcher={name} needs the package {package}, which {allocation.host.name} lacks; "
                "install it as docs/scaling.md says, or set the dispatcher to auto"
            )


def _warn_of_collisions(own_host: Host, roles: dict[str, Resources]) -> None:
    """A worker on the controller's machine is a host of its own, `name:port`, whose GPUs may be the very same."""
    on_gpus = [
        (role, allocation.host) for role in roles for allocation in roles[role].all_allocations if allocation.gpu_ids
    ]
    beside = dict.fromkeys(role for role, host in on_gpus if host == own_host)
    leased = dict.fromkeys(role for role, host in on_gpus if host.name.startswith(f"{own_host.name}:"))
    if beside and leased:
        notice(
            f"{' and '.join(beside)}, beside the controller, may take the same GPUs of {own_host.name} as "
            f"{' and '.join(leased)}, whose mesh has that host; give every role on a GPU hosts or a mesh_name"
        )
