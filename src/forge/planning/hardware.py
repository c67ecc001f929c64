"""The hosts that a plan assumes, before there are any."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from forge.cluster.hosts import Gpu, Host
from forge.cluster.launchers.slurm_commands import job_settings
from forge.config.schema import ProvisionerConfig, TrainingConfig
from forge.errors import InputError, suggest

USUAL_GPUS_PER_HOST = 8
_USUAL_CORES = 16
# What CUDA offers of each GPU, in GiB. Where two share a name, the larger comes first.
GPUS = {
    "h100-94gb": 93.0,
    "h100-80gb": 79.1,
    "h200-141gb": 139.7,
    "b200-180gb": 178.3,
    "a100-80gb": 79.1,
    "a100-40gb": 39.4,
    "l40s-48gb": 44.4,
    "a10-24gb": 22.0,
    "l4-24gb": 22.0,
}
_USUAL = {"h100": "h100-80gb"}


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu | None
    """The GPU of each host. None is this machine as it is."""
    gpus_per_host: int | None = None
    """Default: what the config asks its launcher for, or else what its roles suggest."""
    like: Host | None = None
    """A real host, whose memory, cores and packages they have. Otherwise they lack nothing but memory to offload to."""

    def hosts(self, config: TrainingConfig, sizes: Mapping[str, int]) -> tuple[Host, dict[str, list[Host]]]:
        """The controller's host, and those of each mesh in `sizes`."""
        here = Host.here()
        if not self.gpu:
            return here, {}
        like = self.like or Host(here.name, _USUAL_CORES, rdma=True)
        if config.provisioner.launcher == "local":
            return replace(like, gpus=self._gpus(self.count(config))), {}
        gpus = {name: self._gpus(self.count(config, name)) for name in sizes}
        return here, {
            name: [replace(like, name=f"{name}{index}", gpus=gpus[name]) for index in range(size)]
            for name, size in sizes.items()
        }

    def count(self, config: TrainingConfig, mesh: str | None = None) -> int:
        if self.gpus_per_host:
            return self.gpus_per_host
        if (asked := _asked_gpus(config.provisioner, mesh)) is not None:
            return int(asked.rpartition(":")[2])
        roles = [
            settings for role, settings in config.roles().items() if role in config.model_roles() and settings.with_gpus
        ]
        most = max([USUAL_GPUS_PER_HOST, *(settings.procs for settings in roles)])
        if config.provisioner.launcher != "local":
            return most
        ranks = [settings.procs * getattr(settings, "num_replicas", 1) for settings in roles]
        if (online := config.online) and type(size := online.policy.engine_args.get("tensor_parallel_size")) is int:
            ranks += [(size - online.services.policy.procs) * online.services.policy.num_replicas]
        # A config with one process for each role is taken to be for one GPU.
        return 1 if max(ranks, default=1) == 1 else min(sum(ranks), most)

    def _gpus(self, count: int) -> tuple[Gpu, ...]:
        return tuple(replace(self.gpu, id=str(index)) for index in range(count)) if self.gpu else ()


def find_gpu(name: str) -> Gpu:
    """A GPU by a name of `GPUS`, with or without its size; or any other GPU as its GiB, such as `48gib`."""
    name = name.lower()
    full = _USUAL.get(name) or next((known for known in GPUS if name in (known, known.partition("-")[0])), None)
    if full:
        return Gpu("0", full, int(GPUS[full] * (1 << 30)))
    if name.endswith("gib") and (size := name[:-3]).replace(".", "", 1).isdecimal() and float(size) > 0:
        return Gpu("0", name, int(float(size) * (1 << 30)))
    raise InputError(f"--gpu={name} is not known; {suggest(name, GPUS)} (any other GPU is its memory, as in 48gib)")


def asked_gpu(config: TrainingConfig, largest: bool = False) -> Gpu | None:
    """The GPU that the trainer's mesh asks SLURM for. Its name may stand for several: the usual, or the `largest`."""
    asked = _asked_gpus(config.provisioner, config.actors.trainer.mesh_name or "trainer") or ""
    kind = asked.rpartition(":")[0].lower()
    matching = [name for name in GPUS if name.partition("-")[0] == kind]
    return find_gpu(matching[0] if largest else kind) if matching else None


def _asked_gpus(config: ProvisionerConfig, mesh: str | None) -> str | None:
    if config.launcher == "mast" and config.mast.gpus is not None:
        return str(config.mast.gpus)
    return job_settings(config.slurm, mesh).gpus_per_node if config.launcher == "slurm" else None
