"""Starts the roles of a run side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forge.actors.dataset import DatasetActor
from forge.actors.policy import PolicyActor
from forge.actors.reference import ReferenceActor
from forge.actors.replay_buffer import ReplayBufferActor
from forge.actors.reward import RewardActor
from forge.actors.sft_dataset import SftDatasetActor
from forge.actors.trainer import TrainerActor
from forge.config.schema import Config, ServiceConfig
from forge.config.sft import SftConfig
from forge.controller import ForgeActor
from forge.controller.handle import ActorHandle
from forge.controller.replica import Replica
from forge.controller.restarts import Restarts
from forge.controller.service import Service
from forge.run.preflight import Plan

Constructors = Mapping[str, tuple[type[ForgeActor], tuple[Any, ...]]]
"""For each role, its class and the arguments after the config."""
Preparations = Mapping[str, Callable[[Replica], Awaitable[None]]]
"""What gives each new replica of a role its state."""


@dataclass(frozen=True)
class TrainingRoles:
    """Those of every algorithm."""

    dataset: ActorHandle
    trainer: ActorHandle

    async def shutdown(self) -> None:
        await asyncio.gather(*(role.shutdown() for role in vars(self).values() if role))


@dataclass(frozen=True)
class Roles(TrainingRoles):
    policy: Service
    reward_actor: Service
    replay_buffer: ActorHandle
    ref_model: Service | None = None


async def start_roles(
    plan: Plan[Config], restarts: Restarts, prepare: Preparations, on_ready: Callable[[str], None]
) -> Roles:
    placement = plan.placement
    constructors: Constructors = {
        "policy": (PolicyActor, (plan.model, placement.engine, placement.channel)),
        "trainer": (TrainerActor, (plan.model, placement.channel, plan.trainer_bytes)),
        "ref_model": (ReferenceActor, (plan.model,)),
        "dataset": (DatasetActor, (plan.model,)),
        "reward_actor": (RewardActor, (placement.roles["reward_actor"].threads, plan.model.tokenizer_folder)),
        "replay_buffer": (ReplayBufferActor, ()),
    }
    return Roles(**await _start(plan, constructors, restarts, prepare, on_ready))


async def start_sft_roles(plan: Plan[SftConfig], restarts: Restarts, on_ready: Callable[[str], None]) -> TrainingRoles:
    constructors: Constructors = {"trainer": (TrainerActor, (plan.model,)), "dataset": (SftDatasetActor, (plan.model,))}
    return TrainingRoles(**await _start(plan, constructors, restarts, {}, on_ready))


async def _start(
    plan: Plan, constructors: Constructors, restarts: Restarts, prepare: Preparations, on_ready: Callable[[str], None]
) -> dict[str, Any]:
    config = plan.config

    async def start(role: str) -> Any:
        (actor_class, arguments), settings = constructors[role], config.roles()[role]
        resources = plan.seating.roles[role]
        options = actor_class.options(
            role=role,
            # The policy is one actor; vLLM starts a worker for each of its ranks.
            procs=1 if role == "policy" else settings.procs,
            seats=resources.seats,
            restarts=restarts,
            prepare=prepare.get(role),
            repeatable=role != "trainer",
            # The reward actor spends its share on worker processes.
            threads=1 if role == "reward_actor" else resources.threads,
        )
        begin = options.as_service if isinstance(settings, ServiceConfig) else options.as_actor
        handle = await begin(config, *arguments)
        on_ready(role)
        return handle

    async with asyncio.TaskGroup() as tasks:
        started = {role: tasks.create_task(start(role)) for role in constructors if role in config.roles()}
    return {role: task.result() for role, task in started.items()}
