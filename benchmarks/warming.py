"""Fills the compile caches of `grpo_step`'s rows side by side, so that the rows do not fill them one after another.

Trainers compile block by block, so a model of one layer does for them. vLLM's cache is for one folder and one length.
"""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import time_profile
from benchmarks.workloads import Workload
from forge.run.preflight import Plan

_CACHE_BYTES = 1 << 30


def _forge_policy(plan: Plan) -> None:
    engine = replace(plan.placement.engine, cache_bytes=_CACHE_BYTES).start(plan.model, plan.config.policy)
    asyncio.run(engine.close())


def _forge_passes(role: str, work: Workload, plan: Plan) -> None:
    next(time_profile.ROLES[role](work, plan))


def _trl(work: Workload, folder: Path, settings: dict) -> None:
    from benchmarks import trl_sweep

    if isinstance(result := trl_sweep.seconds(work, folder, settings), str):
        raise RuntimeError(result)


def fill_caches(workloads: dict[Path, Workload], overrides: list[str], trl_settings: dict) -> None:
    """The `workloads` have one model, and their inputs in those folders. A failure only costs time."""
    jobs, weights = {}, None
    for folder, work in workloads.items():
        small, small_folder = replace(work.with_sizes(num_hidden_layers=1), prompts=2), folder / "one-layer"
        small.write_inputs(small_folder, 4, weights)
        weights = small_folder
        if "trl" in work.rows:
            jobs[f"TRL on {folder.name}"] = _trl, small, small_folder, trl_settings
        if {"age0", "age1"} & {*work.rows}:
            plan = time_profile.plan_of(work, folder, overrides)
            if plan.placement.engine.compiled:
                jobs[f"Forge's policy on {folder.name}"] = _forge_policy, plan
            # Their code serves any number of tokens, and so every workload.
            cut_down = replace(plan, model=replace(plan.model, folder=str(small_folder / "model")))
            for role in {"ref_model", "trainer"} & plan.config.roles().keys():
                jobs.setdefault(f"Forge's {role}, LoRA rank {work.lora_rank}", (_forge_passes, role, small, cut_down))
    torch.cuda.empty_cache()
    with ProcessPoolExecutor(len(jobs) or 1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, future in {name: pool.submit(*job) for name, job in jobs.items()}.items():
            print(f"warming up {name}: {future.exception() or 'done'}", file=sys.stderr)
