"""Shows where a step's time goes: the kernels of the policy, the reference and the trainer, each alone on the device.

    python -m benchmarks.time_profile [--workload NAME] [--only ROLE] [--layers N] [--top N] [key=value ...]

The roles are Forge's own, with the settings that the plan finds for the workload. Each has a process, as in a run. They
start side by side, and are then measured in turn. The policy needs vLLM. Overrides go to Forge's config.
"""

import argparse
import asyncio
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from apps.grpo.main import ALGORITHM
from benchmarks import limits
from benchmarks.kernel_times import KINDS, Column, KernelTimer, kind_of
from benchmarks.workloads import GROUP_SIZE, WORKLOADS, Workload
from forge.cluster.hosts import Host
from forge.config.loading import load_config
from forge.data.rows import Row
from forge.errors import InputError
from forge.generation.engine import Request, all_of
from forge.generation.stored_weights import load_stored_weights
from forge.rl.types import Batch, Completion, Episode, Group, Prompt, Slot
from forge.run.preflight import Plan, on_hosts, preflight
from forge.training.reference import Reference
from forge.training.trainer import Trainer
from forge.training.world import World

_TAIL_SAMPLES, _TAIL_TOKENS = 4, 2048
_DECODE_STEPS = 64
# A batch's first samples decode while its last prompts are prefilled, and must not end before the profile does.
_SPARE_TOKENS = 32

Role = Iterator[list[Column]]
"""It yields no columns once it is warm, and then its measurements."""


def policy(work: Workload, plan: Plan) -> Role:
    extended = {"worker_extension_cls": "benchmarks.time_profile_worker.ProfilingWorker"}
    config = replace(plan.config.policy, engine_args=plan.config.policy.engine_args | extended)
    extra = _DECODE_STEPS + _SPARE_TOKENS
    spec = replace(plan.model, max_tokens=max(plan.model.max_tokens, _TAIL_TOKENS) + extra)
    engine, generator = plan.placement.engine.start(spec, config), random.Random(0)

    async def in_worker(method: str, *arguments: int) -> Any:
        return (await engine._llm.collective_rpc(method, args=arguments))[0]

    async def sample(prompts: int, length: int, samples: int, tokens: int) -> None:
        ids = (tuple(generator.choices(range(work.sizes["vocab_size"]), k=length)) for _ in range(prompts))
        await all_of(engine.generate(Request(one, samples, tokens, generator.getrandbits(32))) for one in ids)

    async def prefill(by_kernel: bool) -> Any:
        await in_worker("start_timer", by_kernel)
        await sample(work.prompts, work.prompt_tokens, GROUP_SIZE, 1)
        return await in_worker("stop_timer", 1)

    async def decode(by_kernel: bool, prompts: int, length: int, samples: int, drawn: int) -> Any:
        """The steps around the one at which each sample has `drawn` tokens."""
        skipped = max(drawn - _DECODE_STEPS // 2, 2)
        await in_worker("watch_decoding", by_kernel, prompts * samples, skipped, _DECODE_STEPS)
        await sample(prompts, length, samples, skipped + extra)
        if not (watched := await in_worker("watched_decoding")):
            raise SystemExit(f"error: the engine did not decode {prompts} × {samples} samples together")
        return watched

    async def measure(by_kernel: bool, drawn: int) -> dict[str, Any]:
        tail = f"A decode step: {_TAIL_SAMPLES} samples of {_TAIL_TOKENS:,}"
        full = f"A decode step: {work.prompts} × {GROUP_SIZE} of {work.prompt_tokens:,} + {drawn}"
        return {
            tail: await decode(by_kernel, _TAIL_SAMPLES, _TAIL_TOKENS - _DECODE_STEPS // 2, 1, 0),
            full: await decode(by_kernel, work.prompts, work.prompt_tokens, GROUP_SIZE, drawn),
            f"Prefill: {work.prompts} × {work.prompt_tokens:,}": await prefill(by_kernel),
        }

    with asyncio.Runner() as runner:
        try:
            runner.run(load_stored_weights(engine, spec))
            runner.run(measure(False, 0))
            yield []
            # Wall times come first, so that nothing which the profiler leaves behind can slow them.
            walls, kernels = (runner.run(measure(one, work.mean_response_tokens // 2)) for one in (False, True))
        finally:
            runner.run(engine.close())
    yield [Column(title, walls[title], kernels[title]) for title in walls]


def reference(work: Workload, plan: Plan) -> Role:
    model = Reference(plan.config, plan.frozen_model("ref_model"), World.join())
    groups, size = made_up_groups(work), plan.config.reference.groups_per_call
    calls = [groups[start : start + size] for start in range(0, len(groups), size)]
    yield from _passes(f"The reference: {_tokens(groups)}", lambda: [model.score(call) for call in calls])


def trainer(work: Workload, plan: Plan) -> Role:
    model = Trainer(plan.config, plan.model, World.join(), plan.algorithm.objective(plan.config))
    groups = made_up_groups(work)
    for frozen in plan.config.frozen_models().values():
        groups = [one.with_values(frozen.value, [own.values["logprobs"] for own in one.samples]) for one in groups]
    yield from _passes(f"Training: {_tokens(groups)}", lambda: model.train_step(Batch(1, tuple(groups))))


def _passes(title: str, run: Callable[[], object]) -> Role:
    run()
    yield []
    began = time.perf_counter()
    run()
    wall_ms = 1000 * (time.perf_counter() - began)
    timer = KernelTimer()
    run()
    yield [Column(title, wall_ms, timer.stop())]


def made_up_groups(work: Workload) -> list[Group]:
    """A step's groups, with the workload's lengths and the log-probs of a model that knows nothing."""
    generator, ids = random.Random(0), range(work.sizes["vocab_size"])

    def group(index: int) -> Group:
        prompt, episodes = generator.choices(ids, k=work.prompt_tokens), []
        for number in range(GROUP_SIZE):
            length = work.response_length(generator)
            drawn = Completion.of(prompt, generator.choices(ids, k=length), [-12.0] * length, [0] * length)
            episodes.append(Episode((drawn.sample,), advantage=(-1.0) ** number))
        return Group(Prompt(Slot(1, index), Row("", None, {}, "benchmark"), tuple(prompt)), tuple(episodes))

    return [group(index) for index in range(work.prompts)]


def _tokens(groups: list[Group]) -> str:
    """Each group's prompt counts once."""
    return f"{sum(len(one.prompt.token_ids) + sum(own.targets for own in one.samples) for one in groups):,} tokens"


ROLES = {"policy": policy, "ref_model": reference, "trainer": trainer}
_role: Role


def _start(name: str, work: Workload, plan: Plan) -> None:
    global _role
    next(_role := ROLES[name](work, plan))


def _measure() -> list[Column]:
    return next(_role)


def measure_in_turn(processes: list[ProcessPoolExecutor]) -> list[Column]:
    return [column for process in processes for column in process.submit(_measure).result()]


def plan_of(work: Workload, folder: Path, overrides: list[str]) -> Plan:
    """The settings that a run on the inputs in `folder` would get now."""
    config = load_config(str(work.write_forge_config(folder)), [f"output_dir={folder / 'run'}", *overrides])
    return on_hosts(preflight(config, ALGORITHM), Host.here(), {})


def _check_roles(roles: Collection[str], plan: Plan) -> None:
    if not roles:
        raise InputError("only a run with a beta and without LoRA has a ref_model")
    if "policy" in roles and plan.placement.engine.name != "vllm":
        raise InputError("the policy's profile needs vLLM; install it, or choose other roles with --only")
    if "policy" in roles and plan.model.synced_adapter:
        raise InputError("the policy's profile has no adapter to serve; use --only, or trainer.lora.sync=merged")


def profile(work: Workload, roles: list[str], overrides: list[str]) -> list[Column]:
    with tempfile.TemporaryDirectory() as where, ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        processes = {role: stack.enter_context(ProcessPoolExecutor(1, context)) for role in roles}
        for process in processes.values():
            process.submit(int)  # So that it imports while the model is written.
        work.write_inputs(folder := Path(where), 1)
        torch.cuda.empty_cache()
        plan = plan_of(work, folder, overrides)
        processes = {role: process for role, process in processes.items() if role in plan.config.roles()}
        _check_roles(processes, plan)
        for key, reason in plan.assignment.reasons.items():
            print(f"{key}: {reason}", file=sys.stderr)
        for started in [process.submit(_start, role, work, plan) for role, process in processes.items()]:
            started.result()
        return measure_in_turn(list(processes.values()))


def table(columns: list[Column]) -> str:
    kinds = [column.by_kind() for column in columns]
    rows = {kind: [own[kind] for own in kinds] for kind in KINDS}
    rows |= {"**All kernels**": [own.total() for own in kinds], "**Wall time**": [one.wall_ms for one in columns]}
    lines = [["Milliseconds", *(column.title for column in columns)], ["---"] * (1 + len(columns))]
    lines += [[name, *(f"{ms:,.{2 * (ms < 20)}f}" if ms else "" for ms in row)] for name, row in rows.items()]
    lines += [["Launches", *(f"{sum(count for _, count in one.kernels.values()):,.0f}" for one in columns)]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", action="append", choices=ROLES)
    parser.add_argument("--layers", type=int, help="cut the model down to as many")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="list each column's N slowest kernels")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given = parser.parse_args()
    work = WORKLOADS[given.workload]
    work = work.with_sizes(num_hidden_layers=given.layers) if given.layers else work
    try:
        columns = profile(work, given.only or list(ROLES), given.overrides)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    print(f"\n{given.workload} with {work.sizes['num_hidden_layers']} layers, on {limits.device_name()}\n")
    print(table(columns))
    for column in columns if given.top else ():
        print(f"\n{column.title}")
        for name, (ms, count) in sorted(column.kernels.items(), key=lambda item: -item[1][0])[: given.top]:
            print(f"{ms:10.3f} ms {count:7.0f} ×  {kind_of(name):28}{name[:160]}")


if __name__ == "__main__":
    main()
