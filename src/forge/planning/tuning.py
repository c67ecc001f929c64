"""Settles every `auto` of speed, memory or rounding: the fastest values that fit the devices.

Memory goes, in this order, to what the longest sequence needs, a quarter of the rest to the policy's KV cache, then to
a micro-batch that keeps the device busy, the rest of the cache, fewer collectives, and a larger micro-batch. A
shared base may fill most of a GPU, and beside it the cache first gets room for one group.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Generic

from forge.config.keys import AUTO
from forge.config.schema import Config, SameConfig
from forge.errors import InputError
from forge.generation.spec import SMALL_BATCH_SIZE, USUAL_BATCH_SIZE
from forge.planning.advice import Changes, changed
from forge.planning.estimate import Estimate, Footprint, size
from forge.planning.placement import Assignment, Placement
from forge.planning.serving import CacheNeeds, sequences_in_flight
from forge.planning.shape import Shape
from forge.planning.workload import run_seconds, step_tokens

TOKENS, RECOMPUTED = "trainer.max_tokens_per_microbatch", "trainer.activation_checkpointing"
_MOMENTS = "trainer.optimizer.moments_dtype"
_OFFLOAD_STATE, _OFFLOAD_INPUTS = "trainer.offload.state", "trainer.offload.activations"


@dataclass(frozen=True)
class _Sizes:
    """The sizes of a micro-batch on one kind of device, in tokens."""

    efficient: int
    """Below it, recomputing blocks costs less than more and smaller passes do."""
    busy: int
    """Above it, memory does more good elsewhere."""
    most: int


_ON_A_GPU, _ON_A_CPU = _Sizes(4096, 8192, 32768), _Sizes(1024, 2048, 8192)
_UNIT, _FEWEST_TOKENS = 512, 1024
_LARGEST_BATCH = 1024
# A larger cache would gain little from the few GiB that the savings free.
_CACHED_TOKENS_WORTH_SAVING_FOR = 32768
# Compiling takes about a minute, and saves about a quarter of each step.
_WORTH_COMPILING_S = 240
# The rest of a host's memory is for each role's Python, checkpoints on their way to the disk, and other programs.
_HOST_SHARE = 0.7
# The rest of a GPU is for errors in the estimates of the policy and the reference, which cannot split their work.
_GPU_SHARE = 0.98
# A worker of vLLM's own takes about 10 s to start, and a core.
_WORTH_A_WORKER_S, _CORES_FOR_A_WORKER = 60, 8
# An estimate. With fewer parameters a decode step waits for Python, and the trainer can use that time.
_PARAMETERS_TO_FILL_A_GPU = 1.5e9

# What is given up when no micro-batch is small enough, from the least loss.
_SAVINGS: tuple[Changes, ...] = (
    {},
    {_MOMENTS: "bfloat16"},
    {_MOMENTS: "bfloat16", _OFFLOAD_INPUTS: True},
    {_OFFLOAD_STATE: True},
    {_OFFLOAD_STATE: True, _OFFLOAD_INPUTS: True},
)
_NO_SAVING: Changes = {_MOMENTS: "float32", _OFFLOAD_STATE: False, _OFFLOAD_INPUTS: False}
_FEWER_COLLECTIVES = {
    "trainer.defer_fsdp_grad_sync": (True, "whole gradients"),
    "trainer.reshard_after_forward": (False, "the gathered weights"),
    "trainer.reshard_experts_after_forward": (False, "the gathered experts"),
}


@dataclass(frozen=True)
class Tuning(Generic[SameConfig]):
    config: SameConfig
    assignment: Assignment
    """The roles' resources, with the engine's settings and the reasons for every choice."""
    estimate: Estimate
    trainer_bytes: int | None
    """The most that torch may take for a rank of the trainer, where other roles need the rest of its GPU."""


class Tuner(Generic[SameConfig]):
    def __init__(self, config: SameConfig, shape: Shape, assignment: Assignment, max_tokens: int = 0) -> None:
        """The config's lengths are settled. `max_tokens` is the policy's limit, if evaluation has raised it."""
        self._given: SameConfig = config
        self._config: SameConfig = config
        self._shape, self._assignment = shape, assignment
        self._footprint = Footprint(config, shape, assignment, max_tokens or config.batch_shape().longest)
        self._on_gpu = assignment.roles["trainer"].on_gpus
        self._shares_base = isinstance(assignment, Placement) and assignment.engine.shares_base
        self._sizes = _ON_A_GPU if self._on_gpu else _ON_A_CPU
        self._seconds = run_seconds(config, shape)
        self._reasons: dict[str, str] = {}
        self._cache = CacheNeeds(1, 0, 0)
        self._choose_compiling()
        self._choose_scoring()
        if config.online:
            self._choose_batches(config.online)
            self._choose_pausing(config.online)
        self._choose_savings()

    def least(self) -> Estimate:
        """The estimate with the smallest micro-batches that a run falls back to. If it does not fit, nothing does."""
        return self._estimate({TOKENS: min(self._budgets()[-1], _FEWEST_TOKENS), RECOMPUTED: True})

    def tightest(self) -> Estimate:
        """The estimate with the least memory that the user's own values allow."""
        return self._estimate(self._ladder()[-1])

    def tune(self) -> Tuning[SameConfig]:
        ladder, cache = self._ladder(), self._cache
        pool = cache.least + self._spare(self.tightest(), "policy")
        reserved = cache.within(max(pool / 4, min(pool, self._cache_for_a_group())))
        self._config = changed(self._config, self._fastest([r for r in ladder if r[TOKENS] <= self._busy()], reserved))
        cache_bytes = cache.within(reserved + self._spare(self._estimate({}, reserved), "policy"))
        self._choose_collectives(cache_bytes)
        self._choose_microbatch(self._fastest(ladder, cache_bytes))
        estimate = self._estimate({}, cache_bytes)
        assignment = (
            self._with_engine(int(cache_bytes)) if isinstance(self._assignment, Placement) else self._assignment
        )
        assignment = replace(assignment, reasons=assignment.reasons | self._reasons)
        return Tuning(self._config, assignment, estimate, self._trainer_bytes(estimate))

    def _is_auto(self, key: str) -> bool:
        return attrgetter(key)(self._given) == AUTO

    def _choose(self, key: str, value: Any, why: str) -> None:
        """A value that the user has given wins."""
        if not self._is_auto(key):
            value, why = attrgetter(key)(self._given), "as configured"
        self._config = changed(self._config, {key: value})
        self._reasons[key] = f"{str(value).lower()}, {why}"

    def _estimate(self, changes: Changes, cache_bytes: float | None = None) -> Estimate:
        cache_bytes = self._cache.least if cache_bytes is None else cache_bytes
        return self._footprint.estimate(changed(self._config, changes), cache_bytes)

    def _spare(self, estimate: Estimate, role: str) -> float:
        """The spare bytes for each of the role's ranks, on its fullest device."""
        return min(
            (
                (device.capacity * (_GPU_SHARE if device.is_gpu else _HOST_SHARE) - estimate.need(device))
                / device.tenants[role]
                for device in estimate.devices
                if role in device.tenants and device.capacity
            ),
            default=math.inf,
        )

    def _cache_for_a_group(self) -> float:
        """With less, a step reads all the weights for each token of only one or two sequences."""
        wanted = min(self._cache.group, _CACHED_TOKENS_WORTH_SAVING_FOR * self._cache.token_bytes)
        return self._cache.within(wanted) if self._shares_base and self._on_gpu else 0

    def _cache_shortfall(self) -> float:
        """The bytes of that which even the smallest micro-batches do not leave."""
        wanted = self._cache_for_a_group()
        return wanted and max(0, wanted - self._cache.least - self._spare(self.least(), "policy"))

    def _fits(self, changes: Changes, cache_bytes: float) -> bool:
        estimate = self._estimate(changes, cache_bytes)
        return all(self._spare(estimate, role) >= -1 for role in ("trainer", *self._given.frozen_models()))

    def _fastest(self, rungs: list[Changes], cache_bytes: float) -> Changes:
        return next((rung for rung in rungs if self._fits(rung, cache_bytes)), self._ladder()[-1])

    def _choose_compiling(self) -> None:
        hosts = [
            allocation.host
            for role in self._assignment.roles.values()
            for allocation in role.all_allocations
            if allocation.gpu_ids
        ]
        length = f"the run is estimated at {self._seconds / 60:.1f} minutes"
        obstacles = {
            "as the trainer has no GPU": not self._on_gpu,
            "as a host lacks Triton or a C compiler": not all(host.compiles for host in hosts),
            "as Forge has not tested it on this architecture": not self._shape.listed,
            f"as {length}, too short to repay it": self._seconds < _WORTH_COMPILING_S,
        }
        obstacle = next(filter(obstacles.get, obstacles), None)
        self._choose("trainer.compile", not obstacle, obstacle or f"as {length}, which repays it")

    def _choose_batches(self, config: Config) -> None:
        roles, in_flight = self._assignment.roles, sequences_in_flight(config)
        most = _LARGEST_BATCH if roles["policy"].on_gpus else USUAL_BATCH_SIZE
        rows = min(max(USUAL_BATCH_SIZE, math.ceil(in_flight / 16) * 16), most)
        self._choose("policy.max_batch_size", rows, f"as a replica has up to {in_flight:,} episodes in flight")
        assert self._config.online
        self._cache = self._footprint.cache_needs(self._config.online)
        if self._cache_shortfall():
            rows = max(SMALL_BATCH_SIZE, config.group_size)
            self._choose("policy.max_batch_size", rows, "to leave memory for the KV cache")
            self._cache = self._footprint.cache_needs(self._config.online)

    def _choose_scoring(self) -> None:
        frozen = [self._assignment.roles[role] for role in self._given.frozen_models()]
        if on_gpus := [len(role.allocations) for role in frozen if role.on_gpus]:
            groups = math.ceil(self._given.batch_shape().groups / max(on_gpus))
            self._choose("reference.groups_per_call", groups, "as a GPU waits for Python in a pass of one group")
        elif frozen:
            self._choose("reference.groups_per_call", 1, "as a CPU gains nothing from more, and repeats bit for bit")

    def _choose_pausing(self, config: Config) -> None:
        """Processes take turns on a GPU, so decode steps beside the trainer delay the prompts that would fill them."""
        assert isinstance(self._assignment, Placement)
        policy, trainer = (
            {
                (allocation.host.name, gpu)
                for allocation in self._assignment.roles[role].all_allocations
                for gpu in allocation.gpu_ids
            }
            for role in ("policy", "trainer")
        )
        is_large = self._shape.parameters.total >= _PARAMETERS_TO_FILL_A_GPU
        fills_it = self._assignment.engine.name == "vllm" and is_large and self._policy_cores() >= _CORES_FOR_A_WORKER
        obstacles = {
            "as the policy does not run on the trainer's GPUs alone": not policy or not policy <= trainer,
            "as nothing is sampled during training at age 0": config.max_policy_age == 0,
            "as the environment's turns overlap training": "environment" in config.roles(),
            "as this engine, model or host leaves the GPU idle at times": not fills_it,
        }
        obstacle = next(filter(obstacles.get, obstacles), None)
        why = obstacle or "as the policy and the trainer take turns on one GPU, and each can keep it busy"
        self._choose("policy.pause_for_training", not obstacle, why)

    def _policy_cores(self) -> int:
        return min(allocation.host.cores for allocation in self._assignment.roles["policy"].all_allocations)

    def _choose_savings(self) -> None:
        """The first with which the run and its KV cache fit; or else the one that comes nearest."""
        before, tried = self._config, []
        for saving in _SAVINGS:
            if self._shares_base and _OFFLOAD_STATE in saving:
                continue
            settings = {key: value for key, value in (_NO_SAVING | saving).items() if self._is_auto(key)}
            self._config = changed(before, settings)
            least = self.least()
            if not saving or self._host_holds(least, settings):
                tried.append((lacking := least.excess + self._cache_shortfall(), settings, least.excess))
                if not lacking:
                    break
        lacking, chosen, _ = min(tried, key=lambda one: one[0])
        why = "as nothing else fits" if tried[0][2] else "to leave memory for the KV cache"
        why_not = "as it would not help, or the host is not known to have the memory"
        why_not = why_not if lacking else "as there is no need to save memory"
        for key, usual in _NO_SAVING.items():
            value = chosen.get(key, usual)
            self._choose(key, value, why_not if value == usual else why)

    def _host_holds(self, estimate: Estimate, settings: Changes) -> bool:
        if not (settings.get(_OFFLOAD_STATE) or settings.get(_OFFLOAD_INPUTS)):
            return True
        if settings.get(_OFFLOAD_INPUTS) and self._given.trainer.activation_checkpointing is False:
            return False
        offloaded = sum(estimate.roles["trainer"].memory.offloaded.values()) * self._given.actors.trainer.procs
        return all(
            0 < offloaded < _HOST_SHARE * allocation.host.memory
            for allocation in self._assignment.roles["trainer"].all_allocations
        )

    def _budgets(self) -> list[int]:
        """Micro-batch sizes, largest first.

        Groups are cut only at this size, so it stays within a rank's share of a step.
        """
        if not self._is_auto(TOKENS):
            return [self._given.trainer.max_tokens_per_microbatch]
        most = self._sizes.most
        if not self._given.batch_shape().packed:
            most = min(most, math.ceil(step_tokens(self._given) / self._given.actors.trainer.ranks / _UNIT) * _UNIT)
        return [*range(max(_FEWEST_TOKENS, most), _FEWEST_TOKENS - 1, -_UNIT)]

    def _busy(self) -> int:
        """Rounded up to whole groups, which are not cut to fill a micro-batch."""
        busy, group = self._sizes.busy, self._given.batch_shape().group_tokens
        whole = math.ceil(math.ceil(busy / group) * group / _UNIT) * _UNIT if group < busy else busy
        return max(whole, self._budgets()[-1])

    def _ladder(self) -> list[Changes]:
        """The micro-batches to try, from the fastest to the smallest in memory."""
        return [{TOKENS: tokens, RECOMPUTED: blocks} for tokens, blocks in self._rungs(self._budgets())]

    def _rungs(self, budgets: list[int]) -> Iterator[tuple[int, bool | int]]:
        def each(sizes: Iterable[int], *choices: bool | int) -> Iterator[tuple[int, bool | int]]:
            return ((tokens, blocks) for tokens in sizes for blocks in choices)

        if not self._is_auto(RECOMPUTED) or self._config.trainer.offload.activations:
            yield from each(budgets, self._config.trainer.resolved().activation_checkpointing)
            return
        efficient = max(min(self._sizes.efficient, budgets[0]), budgets[-1])
        # With 0, only a sequence that is longer than the micro-batch recomputes.
        yield from each((tokens for tokens in budgets if tokens >= efficient), False, 0)
        yield from each([efficient], *range(1, self._shape.layers))
        yield from each((tokens for tokens in budgets if tokens <= efficient), True)

    def _choose_microbatch(self, rung: Changes) -> None:
        tokens, blocks, layers = rung[TOKENS], rung[RECOMPUTED], self._shape.layers
        if tokens < self._budgets()[0]:
            why = "the most that fit" if blocks is False or blocks == 0 else "with which the rest fits"
        else:
            why = "as more would be no faster" if tokens == self._sizes.most else "which hold a rank's whole step"
        self._choose(TOKENS, tokens, why)
        longest = math.ceil(self._given.batch_shape().longest / self._given.trainer.parallelism.cp)
        most = changed(self._config, rung).trainer.recomputed_blocks(layers, longest)
        if self._given.trainer.offload.activations is True:
            why = "as trainer.offload.activations needs it"
        elif isinstance(blocks, bool):
            why = "as the activations do not fit otherwise" if blocks else "as all activations fit"
        else:
            why = f"of {layers} blocks, the fewest that fit" + f"; {most} for the longest sequence" * (most > blocks)
        self._choose(RECOMPUTED, blocks, why)

    def _choose_collectives(self, cache_bytes: float) -> None:
        trainer, ranks = self._given.trainer, self._given.actors.trainer.ranks
        for key, (faster, held) in _FEWER_COLLECTIVES.items():
            if "experts" in key and not 1 < trainer.parallelism.ep < ranks:
                self._config = changed(self._config, {key: not faster} if self._is_auto(key) else {})
            elif ranks == 1 or self._config.trainer.offload.state:
                self._choose(key, not faster, "as the trainer has one rank" if ranks == 1 else "to save memory")
            elif self._fits({key: faster}, cache_bytes):
                self._choose(key, faster, f"which saves collectives, as {held} fit")
            else:
                self._choose(key, not faster, f"as {held} do not fit")

    def _with_engine(self, cache_bytes: int) -> Placement:
        assert isinstance(self._assignment, Placement) and self._config.online
        engine, cache, policy = self._assignment.engine, self._cache, self._assignment.roles["policy"]
        tokens = int(cache_bytes // cache.token_bytes)
        why = cache.fixed_by or ("as no more can be in flight" if cache_bytes >= cache.wanted else "the most that fit")
        self._reasons["policy's KV cache"] = f"{size(cache_bytes)} for {tokens:,} tokens, {why}"
        compiled = self._config.trainer.compile
        is_plain = not (self._shape.parameters.experts or self._config.trainer.lora.rank or engine.tensor_parallel > 1)
        if compiled and self._is_auto("trainer.compile") and engine.name == "vllm" and not is_plain:
            compiled = False
            self._reasons["trainer.compile"] += "; not vLLM, as that is untested with experts, LoRA or several ranks"
        engine = replace(engine, compiled=compiled, cache_bytes=cache_bytes, cache_tokens=tokens)
        if engine.name == "vllm" and policy.on_gpus and engine.tensor_parallel == 1:
            cores = self._policy_cores()
            executor = self._config.online.policy.engine_args.get("distributed_executor_backend")
            choices = {
                f"{executor}, as configured": executor,
                f"uni, as the host has only {cores} cores": cores < _CORES_FOR_A_WORKER,
                "uni, as the run is too short to repay the start of a worker": self._seconds < _WORTH_A_WORKER_S,
            }
            other = next(filter(choices.get, choices), None)
            self._reasons["vLLM's executor"] = other or "mp, which schedules a token while a worker launches the last"
            engine = replace(engine, separate_worker=not other)
        return replace(self._assignment, engine=engine)

    def _trainer_bytes(self, estimate: Estimate) -> int | None:
        shared = any(d.is_gpu and "trainer" in d.tenants and len(d.tenants) > 1 for d in estimate.devices)
        if not shared or math.isinf(spare := self._spare(estimate, "trainer")) or self.least().excess:
            return None
        trainer = estimate.roles["trainer"]
        own = trainer.memory.peak - trainer.memory.parts.get("dispatch buffers", 0)
        if self._shares_base:
            # The base is not torch's. Beside it one sequence may be all that fits, which cannot be split either.
            margin = (1 - _GPU_SHARE) * min(device.capacity for device in estimate.devices if device.is_gpu)
            own += margin / 2 - trainer.memory.parts["frozen weights"]
        return int(own + trainer.unused + spare)


def tuner_for(config: SameConfig, shape: Shape, assignment: Assignment, max_tokens: int = 0) -> Tuner[SameConfig]:
    """A shared base cannot be offloaded, so `auto` gives it up where the run fits only with `trainer.offload.state`."""
    tuner = Tuner(config, shape, assignment, max_tokens)
    if not (isinstance(assignment, Placement) and assignment.engine.shares_base):
        return tuner
    if config.trainer.lora.share_base != AUTO or not tuner.least().excess:
        return tuner
    reasons = assignment.reasons | {"trainer.lora.share_base": "false, as only offloading the trainer's state fits"}
    apart = replace(assignment, engine=replace(assignment.engine, shares_base=False), reasons=reasons)
    with suppress(InputError):  # The config may ask for something that needs the shared base.
        if not (other := Tuner(config, shape, apart, max_tokens)).least().excess:
            return other
    return tuner
