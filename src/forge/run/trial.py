"""Samples and scores a run's first prompts with its own roles, which are plain objects in this one process."""

import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from forge.config.schema import (
    ActorConfig,
    ActorsConfig,
    Config,
    DynamicSamplingConfig,
    EvalConfig,
    ProvisionerConfig,
    ServiceConfig,
    TrainingConfig,
)
from forge.errors import InputError
from forge.rl.types import Group, Slot
from forge.run.algorithm import Algorithm
from forge.run.evaluator import without_trainer
from forge.run.preflight import Plan, preflight
from forge.run.roles import constructor
from forge.run.run import Run
from forge.workers import in_process


class Local:
    """Calls an actor's endpoints as its handle, its service or its replica does."""

    def __init__(self, actor: Any) -> None:
        self._actor, self.replica_set = actor, self

    def sticky(self) -> "Local":
        return self

    async def attempt(self, name: str, work: Callable[["Local"], Any]) -> Any:
        return await work(self)

    async def call(self, name: str, *arguments: Any) -> list[Any]:
        return [await getattr(self, name).route(*arguments)]

    def __getattr__(self, name: str) -> Any:
        method = partial(inspect.unwrap(getattr(type(self._actor), name)._method), self._actor)
        return SimpleNamespace(route=method, call_one=method)


def try_prompts(config: TrainingConfig, algorithm: Algorithm, prompts: int, show: Callable[[Group], None]) -> None:
    """Make one group at a time, so that a debugger stops in the one that is shown next."""
    if not config.online:
        raise InputError("forge try samples and scores, and this config's run does neither; see forge data show")
    in_process.is_on = True
    # Imported before a role that only tokenises hides torch from it.
    import_module("transformers.utils.logging").disable_progress_bar()
    plan = preflight(_for_one_process(config.online), algorithm)
    if not plan.assignment.roles["policy"].on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    async def program() -> None:
        async with _started(plan) as run:
            for place in range(prompts):
                step, index = divmod(place, plan.config.prompts_per_step)
                prompt = await run.dataset.prompt.call_one(Slot(step + 1, index))
                show(await run.score(await run.generate(prompt)))

    in_process.run(program)


def _for_one_process(config: Config) -> Config:
    services = {role: ServiceConfig(with_gpus=one.with_gpus) for role, one in vars(config.services).items()}
    config = without_trainer(config)
    return replace(
        config,
        eval=EvalConfig(),
        dynamic_sampling=DynamicSamplingConfig(),
        max_policy_age=1,  # At 0 a step's groups would wait for each other.
        policy=replace(config.policy, engine="torch"),
        trainer=replace(config.trainer, compile=False),
        provisioner=ProvisionerConfig(),
        actors=ActorsConfig(trainer=ActorConfig(procs=0)),
        services=replace(config.services, **services),
    )


@asynccontextmanager
async def _started(plan: Plan) -> AsyncIterator[Run]:
    async def call(method: Callable[[], Any]) -> None:
        if inspect.isawaitable(result := method()):
            await result

    async with AsyncExitStack() as stack:
        roles = {}
        for role in ("dataset", "reward_actor", "environment", "reward_model", "policy"):  # The quick ones first.
            if role in plan.config.roles():
                kind, arguments = constructor(role, plan)
                actor = kind(plan.config, *arguments)
                await call(actor.setup)
                stack.push_async_callback(call, actor.teardown)
                roles[role] = Local(actor)
        await roles["policy"].call("load_model")
        unused: Any = None  # Batches, weights, checkpoints and the logger serve training alone.
        yield Run(plan, roles, unused, unused, unused, unused)
