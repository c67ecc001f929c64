"""GRPO: sample a group of responses to each prompt, and move the policy towards the better ones."""

import asyncio
from pathlib import Path

from forge import Tracer
from forge.observability.metrics import metric_scope
from forge.rl.advantages import with_advantages, with_batch_scale
from forge.rl.types import Batch, Prompt, Slot
from forge.run import Algorithm, Run, launch
from forge.run.weight_sync import Snapshot


async def roll_out(run: Run, slot: Slot) -> None:
    """Fill one slot of a step's batch."""
    with metric_scope(slot.step), Tracer("main_perf/continuous_rollouts") as tracer:
        prompt: Prompt | None = await run.prompt(slot)
        while prompt:
            tracer.step("data_loading")
            group = await run.generate(prompt)
            tracer.step("policy_generation")
            group = await run.score(group)
            tracer.step("reward_evaluation")
            prompt = await run.replacement(group)  # With dynamic sampling, if the group has no signal.
        group = await run.with_reference(group)
        tracer.step("reference_model_calculate_logprobs")
    await run.buffer.add(with_advantages(group, run.config.loss))


async def train(run: Run, tasks: asyncio.TaskGroup) -> None:
    async def serve(snapshot: Snapshot, batch: Batch, tracer: Tracer) -> None:
        await run.update_weights(snapshot)
        tracer.step("update_weights")
        tracer.stop()
        await run.finish_step(batch)

    for step in run.steps():
        with metric_scope(step):
            tracer = Tracer("main_perf/continuous_training").start()
            batch = with_batch_scale(await run.take(step), run.config.loss)
            tracer.step("waiting_for_buffer")
            await run.train_step(batch)
            tracer.step("train_step")
            snapshot = await run.push_weights()
            tracer.step("push_weights")
            serving = tasks.create_task(serve(snapshot, batch, tracer))
        # The next step trains while these weights travel, unless it has to be sampled with them.
        if run.config.max_policy_age == 0:
            await serving


async def grpo(run: Run) -> None:
    """Rollouts run ahead of training, as far as `max_policy_age` admits them."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(train(run, tasks))
        async for slot in run.admitted_slots():
            tasks.create_task(roll_out(run, slot))


ALGORITHM = Algorithm(grpo)

if __name__ == "__main__":
    launch(ALGORITHM, recipes=Path(__file__).parent)
