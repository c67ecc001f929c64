"""Fills the compile caches of `grpo_step`'s rows side by side, so that the rows do not fill them one after another.

Trainers compile block by block, so a model of one layer does for them. vLLM's cache is for one folder and one length.
"""

import asyncio
import multiprocessing
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from benchmarks import time_profile
from benchmarks.watching import stop
from benchmarks.workloads import Workload
from forge.run.preflight import Plan

_CACHE_BYTES, _VOCABULARY = 1 << 30, 8192
_LIMIT_S = 240


def _forge_policy(plan: Plan) -> None:
    engine = replace(plan.placement.engine, cache_bytes=_CACHE_BYTES).start(plan.model, plan.config.policy)
    asyncio.run(engine.close())


def _forge_passes(role: str, work: Workload, plan: Plan) -> None:
    next(time_profile.ROLES[role](work, plan))


def _trl(work: Workload, folder: Path, settings: dict) -> None:
    from benchmarks import trl_sweep

    if isinstance(result := trl_sweep.seconds(work, folder, settings), str):
        raise SystemExit(result)


def fill_caches(workloads: dict[Path, Workload], overrides: list[str], trl_settings: dict) -> None:
    """The `workloads` have their inputs in those folders. A job that fails here only leaves its row to compile."""
    jobs = {}
    for folder, work in workloads.items():
        small = replace(work.with_sizes(num_hidden_layers=1, vocab_size=_VOCABULARY), prompts=2)
        small.write_inputs(small_folder := folder / "one-layer", 4)
        if "trl" in work.rows:
            jobs[f"TRL on {folder.name}"] = _trl, small, small_folder, trl_settings
        # With LoRA the policy may need the trainer's weights in order to start.
        if {"age0", "age1"} & {*work.rows} and not work.lora_rank:
            plan, model = time_profile.plan_of(work, folder, overrides), str(small_folder / "model")
            if plan.placement.engine.compiled:
                jobs[f"Forge's policy on {folder.name}"] = _forge_policy, plan
            cut_down = replace(plan, model=replace(plan.model, folder=model, tokenizer_folder=model))
            for role in {"ref_model", "trainer"} & plan.config.roles().keys():
                # Their code serves any number of tokens, and so every workload.
                jobs.setdefault(f"Forge's {role}", (_forge_passes, role, small, cut_down))
    torch.cuda.empty_cache()
    context, began = multiprocessing.get_context("spawn"), time.perf_counter()
    processes = [context.Process(target=job, args=others, name=name) for name, (job, *others) in jobs.items()]
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, began + _LIMIT_S - time.perf_counter()))
        outcome = "done" if process.exitcode == 0 else "failed"
        print(f"warming up {process.name}: {outcome} within {time.perf_counter() - began:.0f} s", file=sys.stderr)
        if process.is_alive():
            stop(psutil.Process(process.pid))
