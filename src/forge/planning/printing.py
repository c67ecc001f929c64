"""A plan as text for a terminal."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from forge.planning.estimate import size

_Data = Mapping[str, Any]


def as_text(plan: _Data) -> str:
    """`plan` is what `forge plan --json` prints."""
    sections = {
        "Model": dict(_model(plan)),
        "Placement": {name: _allocations(role) for name, role in plan["roles"].items()},
        "Chosen": plan["chosen"],
        "Mesh": {name: _mesh(role) for name, role in plan["roles"].items() if "mesh" in role},
        **{f"Memory of a {name} rank": dict(_memory(role)) for name, role in plan["roles"].items() if "memory" in role},
        "Devices, one of each kind": {device["name"]: _device(device) for device in plan["devices"]},
        "Checkpoints and syncs": dict(_traffic(plan)),
    }
    width = max(len(name) for rows in sections.values() for name in rows) + 2
    lines = []
    for title, rows in sections.items():
        lines += [title, *(f"  {name:<{width}}{value}" for name, value in rows.items())]
    for mesh, script in plan["slurm_scripts"].items():
        lines += [f"SLURM script of the mesh {mesh}", *(f"  {line}" for line in script.splitlines())]
    return "\n".join([*lines, *plan["notes"], *["Every role fits, by this estimate."] * plan["fits"]])


def _model(plan: _Data) -> Iterator[tuple[str, str]]:
    yield "name", plan["model"]
    yield "algorithm", plan["algorithm"]
    experts = f", {plan['expert_parameters']:,} of them in routed experts" if plan["expert_parameters"] else ""
    yield "parameters", f"{plan['parameters']:,}{experts}"
    if experts:
        yield "active", f"{plan['active_parameters']:,} for each token, without the embeddings"
    yield "trained", f"{plan['trained_parameters']:,}"
    if gpu := plan["gpu"]:
        allocations = [
            allocation for role in plan["roles"].values() for replica in role["replicas"] for allocation in replica
        ]
        used = {(allocation["host"], index) for allocation in allocations for index in allocation["gpus"]}
        hosts = len({host for host, _ in used})
        yield "GPUs used", f"{len(used)} {gpu['name']} of {size(gpu['bytes'])}, on {_counted(hosts, 'host')}"


def _allocations(role: _Data) -> str:
    texts = []
    for gpus, alike in groupby(
        (allocation for replica in role["replicas"] for allocation in replica), lambda allocation: allocation["gpus"]
    ):
        first, *others = dict.fromkeys(allocation["host"] for allocation in alike)
        hosts = f"{first} to {others[-1]}" if others else first
        texts.append(f"{hosts}: " + (f"GPU{'s' * (len(gpus) > 1)} {','.join(gpus)}" if gpus else "CPU"))
    return f"{_counted(len(role['replicas']), 'replica')} of {_counted(role['ranks'], 'rank')} on {'; '.join(texts)}"


def _mesh(role: _Data) -> str:
    return ", ".join(f"{name} {degree}" for name, degree in role["mesh"].items())


def _memory(role: _Data) -> Iterator[tuple[str, str]]:
    for part, nbytes in role["memory"].items():
        count = role["cached_sequences"] if part == "KV cache" else None
        yield part, f"{size(nbytes):>10}" + (f"  holds {count:,} of the longest sequences" if count is not None else "")
    yield "peak", f"{size(role['peak']):>10}"
    if role["overhead"]:
        yield "overhead", f"{size(role['overhead']):>10}  assumed for CUDA, NCCL and the allocator"
    for part, nbytes in role["offloaded"].items():
        yield f"{part} on the host", f"{size(nbytes):>10}"


def _device(device: _Data) -> str:
    held = [name if ranks == 1 else f"{ranks} ranks of {name}" for name, ranks in device["tenants"].items()]
    held += [f"{size(device['snapshots'])} of snapshots"] if device["snapshots"] else []
    of = f" of {size(device['capacity'])}" if device["capacity"] else ""
    return f"{size(device['needed'])}{of} for {', '.join(held)}"


def _traffic(plan: _Data) -> Iterator[tuple[str, str]]:
    yield "checkpoint", size(plan["checkpoint_bytes"])
    if sync := plan["sync"]:
        yield "sync", f"{size(sync['bytes'])}, {sync['holds']}, to each of the policy's hosts"
        yield "time of a sync", f"{sync['seconds']:.3g} s at an assumed {sync['rate'] / 1e9:g} GB/s ({sync['link']})"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
