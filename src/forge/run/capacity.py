"""Whether the roles fit where they are placed: for `forge plan`, before a run, and after it ran out of memory."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from forge.config.keys import validate
from forge.config.model import ModelSpec
from forge.config.schema import SameConfig, TrainingConfig
from forge.errors import InputError
from forge.observability import notice
from forge.planning.advice import GPUS_PER_HOST, Changes, advise, changed
from forge.planning.estimate import Device, Estimate, remedies
from forge.planning.hardware import Hardware, asked_gpu
from forge.planning.mesh import layout_problem
from forge.planning.placement import Assignment, mesh_sizes, place
from forge.planning.shape import Shape, listed_shape, read_shape
from forge.planning.tuning import Tuning, tuner_for

_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|memory for the cache blocks|available KV cache memory")
# After running out, a change is offered only if it plans this much less of the GPU than the run that failed.
_SAVING = 0.2


def assign_on(config: TrainingConfig, hardware: Hardware, shape: Shape | None = None) -> Assignment:
    return place(config, *hardware.hosts(config, mesh_sizes(config)), shape.settings if shape else None)


def find_remedies(
    config: SameConfig,
    shape: Shape,
    hardware: Hardware,
    measure: Callable[[Estimate], float] = lambda planned: planned.excess,
) -> list[Changes]:
    """Changes under which the config is valid and `measure` is 0."""
    gpus = hardware.count(config, config.actors.trainer.mesh_name or "trainer")
    if config.provisioner.launcher == "local":  # More ranks must not bring more GPUs unsaid.
        hardware = replace(hardware, gpus_per_host=gpus)

    def excess(changes: Changes) -> float:
        tried = changed(config, changes)
        if layout_problem(tried, shape.settings):
            return math.inf
        try:
            validate(tried)
            assignment = assign_on(
                tried, replace(hardware, gpus_per_host=changes.get(GPUS_PER_HOST, hardware.gpus_per_host)), shape
            )
            return measure(tuner_for(tried, shape, assignment).tightest())
        except InputError:
            return math.inf

    return advise(config, gpus, excess)


def fit(config: SameConfig, model: ModelSpec, assignment: Assignment) -> Tuning[SameConfig] | None:
    """The fastest settings that fit, or a refusal. There are none for a family that the plan does not know, on CPUs."""
    hardware = _hardware_of(assignment)
    if not (shape := read_shape(model) if hardware.gpu else listed_shape(model)):
        return None
    tuner = tuner_for(config, shape, assignment, model.max_tokens)
    least, tightest = tuner.least(), tuner.tightest()
    if tightest.excess:
        advice = remedies(_for_a_run(find_remedies(config, shape, hardware)))
        # The estimate is checked against GPUs, for the families that the plan knows.
        if least.surely_fails or (least.excess and hardware.gpu and shape.listed):
            longest = f"sequences have up to {config.batch_shape().longest:,} tokens"
            raise InputError("\n".join([f"the run cannot fit, where {longest}:", *least.problems(), advice]))
        outcome = "the run may run out of memory" if least.excess else "micro-batches will be split"
        notice("\n".join([f"{outcome} if sequences are as long as the config allows:", *tightest.problems(), advice]))
    return tuner.tune()


def check_asked_gpus(config: SameConfig, model: ModelSpec) -> None:
    """Before the wait in a queue, refuse a run that cannot fit the kind of GPU that it asks for, if it names one."""
    if (gpu := asked_gpu(config, largest=True)) and listed_shape(model):
        fit(config, model, assign_on(config, Hardware(gpu)))


def explain_out_of_memory(error: str, config: SameConfig, model: ModelSpec, assignment: Assignment) -> str:
    """Lines to put after the text of an error. There are none unless a GPU's memory ran out."""
    hardware = _hardware_of(assignment)
    if not (_OUT_OF_MEMORY.search(error) and hardware.gpu and hardware.gpu.memory):
        return ""
    try:
        shape = read_shape(model)
    except (InputError, OSError):  # The run's own error matters more.
        return ""
    tuner = tuner_for(config, shape, assignment)
    tightest = tuner.tightest()

    def fullness(plan: Estimate, device: Device) -> float:
        """An engine that fills its GPU by design counts without its cache."""
        roles = [plan.roles[role] for role in device.tenants]
        cache = sum(role.memory.parts["KV cache"] for role in roles if role.self_sizing)
        return (plan.need(device) - cache) / device.capacity if device.capacity and device.is_gpu else 0

    room = (1 - _SAVING) * min(1, max(fullness(tightest, device) for device in tightest.devices))

    def excess(plan: Estimate) -> float:
        return plan.excess + sum(max(0, fullness(plan, device) - room) * device.capacity for device in plan.devices)

    planned = tuner.tune().estimate
    lines = [f"By the plan, {planned.account(device)}" for device in planned.devices]
    advice = remedies(
        _for_a_run(find_remedies(config, shape, hardware, excess)),
        f"makes it fit, with {_SAVING:.0%} less on the fullest GPU",
    )
    return "\n".join(["", *lines, advice])


def _for_a_run(advice: list[Changes]) -> list[Changes]:
    """No key of a config gives a host more GPUs."""
    return [changes for changes in advice if GPUS_PER_HOST not in changes]


def _hardware_of(assignment: Assignment) -> Hardware:
    """Hosts like the one whose GPUs in use have the least room. Those of a host that is only assumed have no memory."""
    used = [
        (gpu, allocation.host)
        for role in assignment.roles.values()
        for allocation in role.all_allocations
        for gpu in allocation.gpus
    ]
    if not used:
        return Hardware(None)
    gpu, host = min(used, key=lambda pair: pair[0].available)
    return Hardware(gpu, len(host.gpus), host)
