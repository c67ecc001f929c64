"""On-policy distillation: sample from the model, and lower its reverse KL to a teacher at each token."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apps.grpo.main import train
from forge import Tracer
from forge.config import POSITIVE, REQUIRED, Config, FrozenModel, ServiceConfig, ServicesConfig, key
from forge.observability.metrics import metric_scope
from forge.rl import ModelOutput, PolicyObjective, Prompt, Slot
from forge.rl.advantages import with_advantages
from forge.run import Algorithm, Run, launch


@dataclass
class DistillServices(ServicesConfig):
    teacher: ServiceConfig = key(ServiceConfig)


@dataclass
class DistillConfig(Config):
    teacher: str = key(REQUIRED, path=True)
    """A Hugging Face name or a folder, of a model with the same tokenizer."""
    kl_weight: float = key(1.0, POSITIVE)
    """The weight of the KL to the teacher, beside the rewards' advantages."""
    rewards: list[Any] = key(list, code=True)
    services: DistillServices = key(DistillServices, may_change=True)

    def frozen_models(self) -> dict[str, FrozenModel]:
        return super().frozen_models() | {"teacher": FrozenModel("teacher_logprobs", self.teacher)}


class ReverseKl(PolicyObjective):
    """At a sampled token, log p - log q estimates the KL from the model p to the teacher q.

    The policy gradient with its negative as the advantage is the gradient of that token's KL.
    """

    unit = "sample"

    def advantages(self, output: ModelOutput) -> Any:
        kl = output.logprobs.detach() - output.values("teacher_logprobs")
        output.record("distill/kl", kl)
        return super().advantages(output) - self.config.kl_weight * kl


async def roll_out(run: Run, slot: Slot) -> None:
    with metric_scope(slot.step), Tracer("main_perf/continuous_rollouts") as tracer:
        prompt: Prompt | None = await run.prompt(slot)
        while prompt:
            tracer.step("data_loading")
            group = await run.generate(prompt)
            tracer.step("policy_generation")
            group = await run.score(group)
            tracer.step("reward_evaluation")
            prompt = await run.replacement(group)
        group = await run.with_reference(await run.with_logprobs("teacher", group))
        tracer.step("reference_model_calculate_logprobs")
    await run.buffer.add(with_advantages(group, run.config.loss))


async def distill(run: Run) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(train(run, tasks))
        async for slot in run.admitted_slots():
            tasks.create_task(roll_out(run, slot))


ALGORITHM = Algorithm(distill, DistillConfig, ReverseKl, columns={"teacher kl": "distill/kl"})

if __name__ == "__main__":
    launch(ALGORITHM, recipes=Path(__file__).parent)
