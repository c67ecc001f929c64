"""Starts the roles of a run side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from forge.actors.dataset import DatasetActor
from forge.actors.environment import EnvironmentActor
from forge.actors.policy import PolicyActor
from forge.actors.reference import ReferenceActor
from forge.actors.replay_buffer import ReplayBufferActor
from forge.actors.reward import RewardActor
from forge.actors.reward_model import RewardModelActor
from forge.actors.trainer import TrainerActor
from forge.config.schema import ServiceConfig
from forge.controller import ForgeActor
from forge.controller.replica import Replica
from forge.controller.restarts import Restarts
from forge.errors import InputError
from forge.run.preflight import Plan


def constructor(role: str, plan: Plan) -> tuple[type[ForgeActor], tuple[Any, ...]]:
    """A role's class, and its arguments after the config."""
    algorithm, model, frozen = plan.algorithm, plan.model, plan.config.frozen_models()
    if role in algorithm.actors:
        return algorithm.actors[role], ()
    match role:
        case "trainer":
            channel = plan.placement.channel if plan.config.online else None
            return TrainerActor, (model, algorithm.objective, channel, plan.trainer_bytes)
        case "dataset":
            return DatasetActor, (model, algorithm.dataset)
        case "policy":
            return PolicyActor, (model, plan.placement.engine, plan.placement.channel)
        case "reward_actor":
            return RewardActor, (plan.assignment.roles[role].threads, model.tokenizer_folder)
        case "reward_model":
            return RewardModelActor, (plan.reward_models, model.dtype, plan.in_lockstep)
        case "environment":
            return EnvironmentActor, (model, plan.assignment.roles[role].threads)
        case "replay_buffer":
            return ReplayBufferActor, ()
        case _ if role in frozen:
            return ReferenceActor, (plan.frozen_model(role), frozen[role])
    raise InputError(f"the schema has the role {role}, which is in neither frozen_models nor the algorithm's actors")


async def start_roles(
    plan: Plan,
    restarts: Restarts,
    prepare: Mapping[str, Callable[[Replica], Awaitable[None]]],
    on_ready: Callable[[str, Any], None],
) -> None:
    """`prepare` gives each new replica of a role its state. `on_ready` is given each role's handle."""
    config = plan.config

    async def start(role: str) -> None:
        (actor_class, arguments), settings = constructor(role, plan), config.roles()[role]
        resources = plan.assignment.roles[role]
        options = actor_class.options(
            role=role,
            # The policy is one actor; vLLM starts a worker for each of its ranks.
            procs=1 if role == "policy" else settings.procs,
            allocations=resources.allocations,
            restarts=restarts,
            prepare=prepare.get(role),
            repeatable=role != "trainer",
            # These spend their share on worker processes.
            threads=1 if role in ("reward_actor", "environment") else resources.threads,
        )
        begin = options.as_service if isinstance(settings, ServiceConfig) else options.as_actor
        on_ready(role, await begin(config, *arguments))

    async with asyncio.TaskGroup() as tasks:
        for role in dict.fromkeys([*config.model_roles(), *config.roles()]):  # Those take longest.
            tasks.create_task(start(role))
