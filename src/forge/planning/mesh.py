"""How a role's ranks share the model and the tokens, and which layouts are impossible."""

import math
from dataclasses import dataclass
from itertools import product

from forge.config.schema import ParallelismConfig, TrainingConfig
from forge.errors import InputError
from forge.models.layer_sizes import Settings, count_experts
from forge.planning.shape import Count

_DEGREES = ("ep", "cp", "dp_replicate")


@dataclass(frozen=True)
class ParallelDims:
    ranks: int
    ep: int = 1
    cp: int = 1
    dp_replicate: int = 1
    experts: int = 0
    """The number of experts in a layer."""

    @staticmethod
    def of(config: ParallelismConfig, ranks: int, experts: int = 0) -> "ParallelDims":
        """The reference may have other ranks than the trainer, and takes of each degree what they allow."""
        copies = math.gcd(config.dp_replicate, ranks)
        return ParallelDims(ranks, math.gcd(config.ep, ranks // copies), math.gcd(config.cp, ranks), copies, experts)

    @property
    def dp_shard(self) -> int:
        """The ranks over which one copy of the dense weights is sharded, those of `cp` among them."""
        return self.ranks // self.dp_replicate

    @property
    def ep_shard(self) -> int:
        """The ranks over which each part of the experts is sharded further."""
        return self.dp_shard // self.ep

    def stored(self, count: Count) -> float:
        """How many of these parameters the fullest rank keeps."""
        return (count.dense + count.experts * self._padding) / self.dp_shard

    def gathered(self, count: Count) -> float:
        """How many of them it computes with."""
        return count.dense + count.experts * self._padding / self.ep

    @property
    def _padding(self) -> float:
        """FSDP2 shards experts whole, and pads all shards to the first: four go 2, 2 and 0 to three ranks."""
        return math.ceil(self.experts / self.dp_shard) * self.dp_shard / self.experts if self.experts else 1


def check_layout(config: TrainingConfig, settings: Settings) -> None:
    """Refuse what the ranks or the model, given as its config.json, do not allow, and name what is near and works."""
    if problem := _mesh_problem(asked := _asked(config), settings, config.model):
        raise InputError(f"trainer.parallelism.{problem}; try {_nearby(asked, problem.partition('=')[0], settings)}")
    if problem := layout_problem(config, settings):
        raise InputError(problem)


def layout_problem(config: TrainingConfig, settings: Settings) -> str | None:
    if problem := _mesh_problem(_asked(config), settings, config.model):
        return f"trainer.parallelism.{problem}"
    if config.trainer.router_replay and not _has_experts(settings):
        return f"trainer.router_replay=true, but {config.model} has no experts"
    if config.trainer.lora.rank and config.trainer.lora.experts and not _has_experts(settings):
        return f"trainer.lora.experts=true, but {config.model} has no experts"
    if (online := config.online) and (heads := _heads(settings)):
        ranks = online.policy.engine_args.get("tensor_parallel_size", online.services.policy.procs)
        keys = settings.get("num_key_value_heads") or heads
        recurrent = settings.get("linear_num_key_heads") or settings.get("mamba_num_heads") or heads
        working = [n for n in _divisors(math.gcd(heads, recurrent)) if keys % n == 0 or n % keys == 0]
        if type(ranks) is int and ranks > 1 and ranks not in working:
            nearest = sorted(sorted(working, key=lambda n: abs(math.log(n / ranks)))[:2])
            rules = {
                f"divide the {heads} attention heads": heads % ranks,
                f"divide the {recurrent} recurrent heads": recurrent % ranks,
            }
            rule = next(filter(rules.get, rules), f"divide, or be a multiple of, the {keys} key heads")
            return (
                f"the policy's {ranks} ranks must {rule} of {config.model}; "
                f"try services.policy.procs={' or '.join(map(str, nearest))}"
            )
    return None


def _asked(config: TrainingConfig) -> ParallelDims:
    return ParallelDims(config.actors.trainer.ranks, *(getattr(config.trainer.parallelism, key) for key in _DEGREES))


def _mesh_problem(mesh: ParallelDims, settings: Settings, model: str = "the model") -> str | None:
    ranks, experts, heads = f"the {mesh.ranks} trainer ranks", count_experts(settings), _heads(settings)
    if mesh.ranks % mesh.dp_replicate:
        return f"dp_replicate={mesh.dp_replicate} must divide {ranks}"
    if mesh.ep > 1 and not _has_experts(settings):
        return f"ep={mesh.ep}, but {model} has no experts"
    if mesh.dp_shard % mesh.ep or experts % mesh.ep:
        ranks = ranks if mesh.dp_replicate == 1 else f"the {mesh.dp_shard} trainer ranks of each copy"
        return f"ep={mesh.ep} must divide the {f'{experts} ' if experts else ''}experts of {model} and {ranks}"
    if mesh.ranks % mesh.cp:
        return f"cp={mesh.cp} must divide {ranks}"
    if heads and mesh.cp > heads:
        return f"cp={mesh.cp} must be at most the {heads} attention heads of {model}"
    if mesh.cp > (recurrent := settings.get("linear_num_value_heads") or settings.get("mamba_num_heads") or math.inf):
        return f"cp={mesh.cp} must be at most the {recurrent} recurrent heads of {model}"
    return None


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _nearby(asked: ParallelDims, key: str, settings: Settings) -> str:
    """The nearest values of `key` that work; or if other degrees are wrong too, the nearest whole layout."""

    def changed(mesh: ParallelDims) -> list[str]:
        return [degree for degree in _DEGREES if getattr(mesh, degree) != getattr(asked, degree)]

    def distance(mesh: ParallelDims) -> tuple[int, float]:
        return len(changed(mesh)), sum(abs(math.log(getattr(mesh, d) / getattr(asked, d))) for d in _DEGREES)

    meshes = (ParallelDims(asked.ranks, *degrees) for degrees in product(_divisors(asked.ranks), repeat=3))
    working = sorted((mesh for mesh in meshes if not _mesh_problem(mesh, settings)), key=distance)
    if values := [getattr(mesh, key) for mesh in working if changed(mesh) == [key]]:
        return " or ".join(map(str, sorted(values[:2])))
    return " ".join(f"trainer.parallelism.{degree}={getattr(working[0], degree)}" for degree in changed(working[0]))


def _has_experts(settings: Settings) -> bool:
    return any("expert" in key and value for key, value in settings.items())


def _heads(settings: Settings) -> int | None:
    return settings.get("num_attention_heads") or settings.get("n_head")
