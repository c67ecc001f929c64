"""Decides each role's hosts, GPUs and threads, and settles the config's `auto` values from them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forge.config.schema import ActorConfig, Config, TrainingConfig
from forge.controller.hosts import GpuPool, Host, Seat
from forge.controller.provisioner import seats_in_use
from forge.errors import InputError
from forge.generation.spec import EngineSpec
from forge.generation.vllm_args import check_engine_args
from forge.observability import notice
from forge.planning.transport import choose_channel
from forge.weights.channel import ChannelSpec

MAX_REWARD_WORKERS = 8
MAX_THREADS_BESIDE_A_GPU = 8

Meshes = Mapping[str, Sequence[Host]]


@dataclass(frozen=True)
class Resources:
    seats: tuple[tuple[Seat, ...], ...]
    """For each replica, one on each of its hosts."""
    threads: int

    @property
    def all_seats(self) -> list[Seat]:
        return [seat for replica in self.seats for seat in replica]

    @property
    def on_gpus(self) -> bool:
        return bool(self.seats[0][0].gpu_ids)


@dataclass(frozen=True)
class Seating:
    """Where the roles of any algorithm run."""

    roles: dict[str, Resources]
    dtype: str
    reasons: dict[str, str]
    """What was chosen for each key that may be `auto`, and why."""


@dataclass(frozen=True)
class Placement(Seating):
    """With what a policy needs."""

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


def place(asked: TrainingConfig, own_host: Host, meshes: Meshes | None = None) -> Seating:
    """A `Placement` if the run has a policy. A role whose mesh is not in `meshes` runs on the controller's own host."""
    seating = _seat_roles(asked, own_host, meshes)
    if not (config := asked.online):
        return seating
    roles = seating.roles
    engine, why_engine = _engine(config, _policy_ranks(config), roles)
    channel, why_channel = choose_channel(config, roles["trainer"].all_seats, roles["policy"].all_seats)
    reasons = seating.reasons | {"policy.engine": why_engine, "weight_sync.transport": why_channel}
    return Placement(roles, seating.dtype, reasons, engine, channel)


def _seat_roles(config: TrainingConfig, own_host: Host, meshes: Meshes | None = None) -> Seating:
    with_models = config.model_roles()
    ranks = {role: settings.procs for role, settings in config.roles().items()}
    ranks |= {"policy": _policy_ranks(config.online)} if config.online else {}
    pool = GpuPool(seats_in_use())
    roles = {}
    for role in dict.fromkeys([*with_models, *ranks]):
        settings = config.roles()[role]
        hosts = _hosts_of_replicas(settings, (meshes or {}).get(settings.mesh_name or role, [own_host]))
        sharers = Counter(host for replica in hosts for host in replica)
        on_gpu = settings.with_gpus
        if on_gpu == "auto":
            on_gpu = role in with_models and any(host.gpus for host in sharers)
        seats = tuple(tuple(pool.take(h, ranks[role], role) if on_gpu else Seat(h) for h in own) for own in hosts)
        cores = min(host.cores // (ranks[role] * replicas) for host, replicas in sharers.items())
        roles[role] = Resources(seats, settings.threads or _threads(role, cores, on_gpu, role in with_models))

    dtype, why_dtype = _dtype(config, roles)
    _check_dispatcher(config, roles)
    _warn_of_collisions(own_host, roles)
    return Seating(roles, dtype, {"trainer.dtype": why_dtype})


def more_policy_seats(
    placement: Placement,
    hosts: Sequence[Host],
    policy: Sequence[Seat],
    in_use: Sequence[Seat],
    per_host: int | None,
    wanted: int,
) -> list[Seat]:
    """Seats for new replicas, on the least used hosts and GPUs; fewer than `wanted` if there is no more room.

    `policy` has the seats of the present replicas, and `in_use` those of every actor.
    """
    engine, on_gpus = placement.engine, placement.roles["policy"].on_gpus
    replicas, pool = Counter(seat.host for seat in policy), GpuPool(in_use)
    # Such an engine takes nearly all of a GPU's memory, and a new one is started as the others were.
    owns_gpus = on_gpus and engine.name == "vllm" and not engine.gpu_sharers

    def load(host: Host) -> int:
        """Of the busiest GPU that a replica would get."""
        return max(sorted(pool.users(host).values())[: engine.tensor_parallel], default=0) if on_gpus else 0

    def has_room(host: Host) -> bool:
        enough = not on_gpus or len(host.gpus) >= engine.tensor_parallel
        return enough and replicas[host] < (per_host or math.inf) and not (owns_gpus and load(host))

    seats: list[Seat] = []
    while len(seats) < wanted and (roomy := list(filter(has_room, hosts))):
        host = min(roomy, key=lambda host: (load(host), replicas[host]))
        seats.append(pool.take(host, engine.tensor_parallel, "policy") if on_gpus else Seat(host))
        replicas[host] += 1
    return seats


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
    if role == "reward_actor":
        return max(1, min(share, MAX_REWARD_WORKERS))
    if not has_model:
        return 1
    return max(1, min(share, MAX_THREADS_BESIDE_A_GPU) if on_gpu else share)


def _dtype(config: TrainingConfig, roles: dict[str, Resources]) -> tuple[str, str]:
    if config.trainer.dtype != "auto":
        return config.trainer.dtype, f"{config.trainer.dtype}, as configured"
    if roles["trainer"].on_gpus:
        return "bfloat16", "bfloat16, as the trainer has a GPU"
    return "float32", "float32, as the trainer has no GPU"


def _engine(config: Config, ranks: int, roles: dict[str, Resources]) -> tuple[EngineSpec, str]:
    name, why, policy = config.policy.engine, "as configured", roles["policy"]
    installed = all("vllm" in seat.host.packages for seat in policy.all_seats)
    own_gpus = min((seat.gpu_ids for seat in policy.all_seats), key=len)
    compiled = config.trainer.resolved().compile
    if name == "auto":
        name = "vllm" if installed and own_gpus else "torch"
        why = "as the policy has no GPU" if not own_gpus else f"as vLLM is {'' if installed else 'not '}installed"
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
    replicas_on = Counter((seat.host, gpu) for seat in policy.all_seats for gpu in seat.gpu_ids)
    pool = GpuPool([*seats_in_use(), *(seat for role in roles.values() for seat in role.all_seats)])
    sharers = max(replicas_on.values()) if any(pool.users(host)[gpu] > 1 for host, gpu in replicas_on) else 0
    return EngineSpec(name, ranks, sharers, config.trainer.router_replay, compiled), f"vllm, {why}"


def _check_dispatcher(config: TrainingConfig, roles: dict[str, Resources]) -> None:
    name = config.trainer.backend.dispatcher
    package = {"fused": "triton", "deepep": "deep_ep", "hybridep": "deep_ep"}.get(name)
    for seat in (seat for role in ("trainer", *config.frozen_models()) for seat in roles[role].all_seats):
        if package and package not in seat.host.packages:
            raise InputError(
                f"trainer.backend.dispatcher={name} needs the package {package}, which {seat.host.name} lacks; "
                "install it as docs/scaling.md says, or set the dispatcher to auto"
            )


def _warn_of_collisions(own_host: Host, roles: dict[str, Resources]) -> None:
    """A worker on the controller's machine is a host of its own, `name:port`, whose GPUs may be the very same."""
    on_gpus = [(role, seat.host) for role in roles for seat in roles[role].all_seats if seat.gpu_ids]
    beside = dict.fromkeys(role for role, host in on_gpus if host == own_host)
    leased = dict.fromkeys(role for role, host in on_gpus if host.name.startswith(f"{own_host.name}:"))
    if beside and leased:
        notice(
            f"{' and '.join(beside)}, beside the controller, may take the same GPUs of {own_host.name} as "
            f"{' and '.join(leased)}, whose mesh has that host; give every role on a GPU hosts or a mesh_name"
        )
