"""All that `forge plan` says of a config, as plain data."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forge.cluster.hosts import Host, usable_gpus
from forge.cluster.launchers import MeshRequest, load_launcher
from forge.cluster.launchers.slurm_commands import batch_script
from forge.config.keys import AUTO
from forge.config.model import ModelSpec, find_model, find_tokenizer, has_vision_tower
from forge.config.paths import expanded
from forge.config.schema import SameConfig, TrainingConfig
from forge.config.weight_files import unsupported_quantization
from forge.data.sources import read_records
from forge.errors import InputError
from forge.planning.estimate import Estimate, remedies
from forge.planning.hardware import Hardware, asked_gpu, find_gpu
from forge.planning.memory import checkpoint_bytes
from forge.planning.mesh import check_layout
from forge.planning.placement import Assignment, mesh_sizes
from forge.planning.shape import Shape, read_shape
from forge.planning.tuning import tuner_for
from forge.rewards.reward_model import find_reward_models
from forge.rl.datasets import Conversations, Preferences, Prompts
from forge.run import resume
from forge.run.capacity import assign_on, find_remedies
from forge.run.lengths import SettledLengths, settle_lengths
from forge.run.vision import settle_vision

_DEFAULT_GPU = "h100-80gb"


def plan_report(
    config: SameConfig, gpu: str | None = None, gpus_per_host: int | None = None, link_rate: float | None = None
) -> tuple[dict[str, Any], str | None]:
    """The plan, with sizes in bytes; and if a role does not fit, what is wrong and what to change."""
    os.environ.update(config.provisioner.env)  # As a run does: they may choose the channel.
    hardware = _hardware(config, gpu, gpus_per_host)
    if load_launcher(config.provisioner) and not mesh_sizes(config):
        raise InputError(
            f"provisioner.launcher={config.provisioner.launcher}, but no role asks for hosts; set actors.trainer.hosts"
        )
    folder = find_model(config.model, with_weights=False)
    shape = read_shape(_with_vision(config, ModelSpec(folder, folder, trust_remote_code=config.trust_remote_code)))
    config = (lengths := _settle_lengths(config, shape)).config
    check_layout(config, shape.settings)
    shape.check_targets(config.trainer.lora)
    find_reward_models(config, with_weights=False)
    tuning = tuner_for(config, shape, assign_on(config, hardware, shape), lengths.max_tokens).tune()
    assignment, planned = tuning.assignment, tuning.estimate
    advice = find_remedies(config, shape, hardware) if planned.excess else []
    sync = planned.sync and (
        replace(planned.sync, rate=link_rate * 1e9, link="as given") if link_rate else planned.sync
    )
    found = {
        "model": config.model,
        "parameters": shape.parameters.total,
        "expert_parameters": shape.parameters.experts,
        "active_parameters": shape.active,
        "trained_parameters": shape.trained(config.trainer.lora).total,
        "gpu": hardware.gpu and {"name": hardware.gpu.name, "bytes": hardware.gpu.memory},
        "chosen": lengths.reasons | assignment.reasons,
        "roles": {name: _role(name, config, assignment, planned) for name in assignment.roles},
        "devices": [asdict(device) | {"needed": round(planned.need(device))} for device in planned.devices],
        "checkpoint_bytes": checkpoint_bytes(tuning.config, shape),
        "sync": sync and asdict(sync) | {"seconds": sync.seconds},
        "slurm_scripts": _slurm_scripts(config),
        "notes": _notes(config, shape, assignment, hardware),
        "fits": not planned.excess,
        "problems": planned.problems(),
        "remedies": advice,
    }
    return found, "\n".join([*planned.problems(), remedies(advice)]) if planned.excess else None


def _with_vision(config: TrainingConfig, spec: ModelSpec) -> ModelSpec:
    """As a run decides, if the data and the tokenizer are there."""
    with suppress(InputError):
        tokenizer = find_tokenizer(config.tokenizer or config.model) if has_vision_tower(spec.folder) else spec.folder
        dataset = Prompts if config.online else Preferences if config.frozen_models() else Conversations
        return settle_vision(config, dataset, replace(spec, tokenizer_folder=tokenizer))[0]
    return spec


def _settle_lengths(config: SameConfig, shape: Shape) -> SettledLengths[SameConfig]:
    """As a run does, if the data is needed for that, and it and the tokenizer are there."""
    config, reasons = resume.with_started_values(config)
    spec = None
    if config.online and AUTO in (config.online.max_req_tokens, config.online.max_res_tokens):
        with suppress(InputError):
            for source in config.data_sources():
                next(read_records(source), None)
            spec = replace(shape.model, tokenizer_folder=find_tokenizer(config.tokenizer or config.model))
    lengths = settle_lengths(config, shape.settings, spec)
    return replace(lengths, reasons=reasons | lengths.reasons)


def _hardware(config: TrainingConfig, name: str | None, count: int | None) -> Hardware:
    if name:
        return Hardware(find_gpu(name), count)
    if config.provisioner.launcher != "local":
        return Hardware(asked_gpu(config) or find_gpu(_DEFAULT_GPU), count)
    if here := usable_gpus():
        return Hardware(here[0], count or len(here), Host.here())
    return Hardware(find_gpu(_DEFAULT_GPU), count) if count else Hardware(None)


def _role(name: str, config: TrainingConfig, assignment: Assignment, planned: Estimate) -> dict[str, Any]:
    allocations = assignment.roles[name].allocations
    found: dict[str, Any] = {
        "replicas": [
            [{"host": allocation.host.name, "gpus": list(allocation.gpu_ids)} for allocation in own]
            for own in allocations
        ],
        "ranks": config.roles()[name].ranks,
    }
    if not (role := planned.roles.get(name)):
        return found
    mesh, memory = role.mesh, role.memory
    degrees = {key: getattr(mesh, key) for key in ("dp_replicate", "dp_shard", "cp", "ep", "ep_shard")}
    return found | {
        "ranks": mesh.ranks,
        "mesh": {"tp": mesh.ranks} if name == "policy" else degrees,
        "memory": {part: round(size) for part, size in memory.parts.items()},
        "peak": round(memory.peak),
        "overhead": round(role.overhead),
        "offloaded": {part: round(size) for part, size in memory.offloaded.items()},
        "cached_sequences": memory.cached_sequences,
    }


def _slurm_scripts(config: TrainingConfig) -> dict[str, str]:
    """As a run submits them, but for the random end of each folder's name, and the job's name that comes from it."""
    folder = expanded(config.output_dir or ".").absolute()
    return {
        mesh: batch_script(MeshRequest(mesh, hosts, Path(folder, f"{mesh}-hosts-XXXXXXXX"), config.provisioner, print))
        for mesh, hosts in mesh_sizes(config).items()
        if config.provisioner.launcher == "slurm"
    }


def _notes(config: TrainingConfig, shape: Shape, assignment: Assignment, hardware: Hardware) -> list[str]:
    left_behind = [role for role in config.model_roles()[1:] if not assignment.roles[role].on_gpus]
    applying = {
        f"A run counts its rows to turn epochs into steps; this plan is for steps={config.steps}.": config.epochs,
        "This is a plan for this machine, which has no GPU; give --gpu to plan for one.": not hardware.gpu,
        f"{config.model} is quantized, and a run refuses it; this is the plan for its full-precision weights.": (
            unsupported_quantization(shape.settings)
        ),
        "The estimate for this architecture has not been checked on a GPU.": not shape.listed,
        "The vision tower's activations, which depend on the images, are not counted.": shape.model.vision != "unused",
        f"{' and '.join(left_behind)} would run on a CPU; give it hosts, or another role's mesh_name.": (
            left_behind and assignment.roles["trainer"].on_gpus
        ),
    }
    return [note for note, applies in applying.items() if applies]
