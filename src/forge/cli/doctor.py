"""`forge doctor`: what is installed, what hardware there is, and what `auto` would choose."""

import os
import platform
from argparse import Namespace
from importlib import metadata
from typing import Any

import psutil

from forge.config import env
from forge.config.schema import Config
from forge.weights.channel import TORCHSTORE_INSTALL

# Each package with what to run when it is missing.
_PACKAGES = {
    "forge-rl": "pip install .",
    "torch": "pip install .",
    "transformers": "pip install .",
    "torchmonarch": "pip install .",
    "torchstore": TORCHSTORE_INSTALL,
    "vllm": 'pip install ".[vllm]"',
    "triton": "it comes with torch's CUDA builds",
    "deep_ep": "optional; see docs/scaling.md",
    "tensorboard": "pip install tensorboard",
    "wandb": "pip install wandb",
}


def register(subcommands: Any) -> None:
    subcommands.add_parser("doctor", help="show versions, devices and what `auto` chooses").set_defaults(run=doctor)


def doctor(_: Namespace) -> int:
    # Imported here, since they load Monarch, which other subcommands do without.
    from forge.cluster.hosts import Host, rdma_nics, torch_has_cuda, usable_cores, visible_gpus
    from forge.planning.placement import place

    devices = {"CPU": f"{usable_cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"}
    unusable = "" if torch_has_cuda() else " (unusable: this torch is built without CUDA)"
    gpus = {f"GPU {gpu.id}": f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB{unusable}" for gpu in visible_gpus()}
    sections = {
        "Versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        "Devices": devices | (gpus or {"GPU": "none"}) | {"RDMA": ", ".join(rdma_nics()) or "no NIC"},
        "What auto chooses": place(Config(), Host.here()).reasons,
        "Environment": {flag.name: f"{os.environ.get(flag.name, 'unset')} (1: {flag.effect})" for flag in env.FLAGS},
    }
    for title, rows in sections.items():
        print(title)
        for name, value in rows.items():
            print(f"  {name:<24}{value}")
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"not installed: {_PACKAGES[package]}"
