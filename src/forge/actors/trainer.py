import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

from forge.config.model import ModelSpec
from forge.config.paths import expanded
from forge.config.schema import TrainingConfig
from forge.controller import ForgeActor, concurrent_endpoint
from forge.errors import RunError
from forge.observability import Tracer
from forge.observability.metrics import Records, metric_scope
from forge.rl.objective import Objective, PolicyObjective
from forge.rl.types import Batch, Group, RankBatch
from forge.training.checkpoint_format import Checksum, open_checkpoint
from forge.weights import open_channel
from forge.weights.channel import ChannelSpec
from forge.weights.manifest import Manifest


class TrainerActor(ForgeActor):
    """Trains the model in a thread, so that the last snapshot of its weights is sent meanwhile."""

    def __init__(
        self,
        config: TrainingConfig,
        spec: ModelSpec,
        objective: Callable[[Any], Objective] = PolicyObjective,
        channel: ChannelSpec | None = None,
        max_bytes: int | None = None,
    ) -> None:
        """Without a `channel` it has no policy to send weights to. `max_bytes` bounds what torch takes of a GPU."""
        self._max_bytes = max_bytes
        self._config = config
        self._spec = spec
        self._objective = objective
        self._channel_spec = channel
        self._version = 0
        self._sound = True
        self._save: Any = None
        self._weights_in_use = asyncio.Lock()

    def setup(self) -> None:
        import torch

        from forge.training.checkpoint import Writer
        from forge.training.trainer import Trainer
        from forge.training.world import World

        self._world = World.join()
        if self._max_bytes:  # So its own micro-batch is split, where another role's allocation would have failed.
            total = torch.cuda.get_device_properties(self._world.device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, self._max_bytes / total))
        self._trainer = Trainer(self._config, self._spec, self._world, self._objective(self._config))
        if self._channel_spec:
            self._channel = open_channel(self._channel_spec)
            self._channel.reserve(self._world.rank, self._trainer.shards())
        # Each thread has a current GPU of its own.
        use_gpu = partial(torch.cuda.set_device, self._world.device) if self._world.device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "forge-trainer", use_gpu)
        self._writer = Writer(self._world)
        self._writing_thread = ThreadPoolExecutor(1, "forge-checkpoint", use_gpu)

    @concurrent_endpoint
    async def accumulate(self, work: RankBatch) -> None:
        """Compute this rank's share of some groups ahead of their batch. The weights stay as they are."""
        async with self._weights_in_use:
            await self._work_on(work.step, self._trainer.accumulate, work)

    @concurrent_endpoint
    async def train_step(self, work: Batch | Sequence[RankBatch]) -> None:
        """Takes the whole batch, or this rank's part of each of its updates."""
        step = work.step if isinstance(work, Batch) else work[0].step
        async with self._weights_in_use:
            await self._work_on(step, self._trainer.train_step, work)
            self._version = step

    @concurrent_endpoint
    async def limit_microbatches(self, tokens: int) -> None:
        self._trainer.passes.limit(tokens)

    @concurrent_endpoint
    async def evaluate(self, batch: Batch) -> Records:
        async with self._weights_in_use:
            return await self._in_thread(self._trainer.evaluate, batch)

    @concurrent_endpoint
    async def measure_parity(self, groups: Sequence[Group]) -> list[tuple[float, float]]:
        """For each group, the gap between the sampler's log-probs and the trainer's, and that of rounding."""
        from forge.training.parity import measure

        async with self._weights_in_use:
            return await self._in_thread(measure, self._trainer, groups)

    @concurrent_endpoint
    async def version(self) -> int | None:
        """Waits for a step in progress. None once a step has raised, since the state is then unknown."""
        async with self._weights_in_use:
            return self._version if self._sound else None

    @concurrent_endpoint
    async def push_weights(self, publication: int) -> int:
        """Snapshot this rank's part of the weights, and return their version."""
        async with self._weights_in_use:
            with metric_scope(self._version), Tracer("rl_trainer_perf/push_weights"):
                shards = await self._in_thread(self._trainer.shards)
                await self._channel.publish(self._version, self._world.rank, shards, publication)
            return self._version

    @concurrent_endpoint
    async def send_weights(self, via: ChannelSpec, publication: int, base: int | None) -> Manifest:
        return await self._channel.send(via, publication, base)

    @concurrent_endpoint
    async def give_up_on(self, via: ChannelSpec) -> None:
        self._channel.give_up_on(via)

    @concurrent_endpoint
    async def release_weights(self, keep: int) -> None:
        await self._channel.release(keep)

    @concurrent_endpoint
    async def export(self, folder: Path) -> None:
        async with self._weights_in_use:
            await self._in_thread(self._trainer.export, folder)

    @concurrent_endpoint
    async def describe_checkpoint(self, version: int) -> tuple[int, int, dict[str, str | None], str]:
        """This rank's bytes, and `State.skipped_in_a_row`, `State.inputs` and `State.dtype`."""
        async with self._weights_in_use:
            size = sum(shard.tensor.nbytes for shard in await self._state(version))
            template = self._config.chat_template and str(expanded(self._config.chat_template).absolute())
            inputs = {"model": self._spec.folder, "tokenizer": self._spec.tokenizer_folder, "chat_template": template}
            inputs["weights"] = self._trainer.starting_checksum
            return size, self._trainer.skipped_in_a_row, inputs, self._spec.dtype

    @concurrent_endpoint
    async def stage_checkpoint(self, version: int) -> None:
        """Copy the state to the host's memory, for `write_checkpoint`."""
        from forge.training.checkpoint import Save

        async with self._weights_in_use:
            self._save = await self._in_thread(partial(Save, copy=True), await self._state(version))

    @concurrent_endpoint
    async def write_checkpoint(self, folder: Path) -> dict[str, Checksum]:
        return await self._write(folder)

    @concurrent_endpoint
    async def save_checkpoint(self, folder: Path, version: int) -> dict[str, Checksum]:
        """Write the state with no copy. A step has to wait."""
        from forge.training.checkpoint import Save

        async with self._weights_in_use:
            self._save = Save(await self._state(version), copy=False)
            return await self._write(folder)

    @concurrent_endpoint
    async def drop_checkpoint(self) -> None:
        """Stop writing, and free the copy."""
        if save := self._save:
            save.abandoned.set()
            await asyncio.wrap_future(self._writing_thread.submit(save.shards.clear))

    @concurrent_endpoint
    async def check_checkpoint(self, folder: Path, files: dict[str, Checksum]) -> str | None:
        from forge.training.checkpoint import check

        return await asyncio.to_thread(check, folder, files, self._world.rank, self._world.size)

    @concurrent_endpoint
    async def load_checkpoint(self, folder: Path, version: int, skipped_in_a_row: int) -> None:
        from forge.training.checkpoint import load

        if self._world.rank == 0:
            self._trainer.resume_from((await asyncio.to_thread(open_checkpoint, folder)).state)
        async with self._weights_in_use:
            self._sound = False
            await self._in_thread(lambda: load(folder, self._trainer.state()))
            self._version, self._trainer.skipped_in_a_row, self._sound = version, skipped_in_a_row, True

    async def _work_on(self, step: int, function: Callable[[Any], None], work: Any) -> None:
        if step != self._version + 1:
            raise ValueError(f"the trainer holds version {self._version}, and cannot train step {step}")
        sound, self._sound = self._sound, False
        with metric_scope(step):
            await self._in_thread(function, work)
        self._sound = sound

    async def _state(self, version: int) -> list[Any]:
        if not self._sound:
            raise RunError("the trainer's state is unknown, as a step has failed")
        if version != self._version:
            raise RunError(f"the trainer holds version {self._version}, not {version}")
        return await self._in_thread(self._trainer.state)

    async def _write(self, folder: Path) -> dict[str, Checksum]:
        return await asyncio.wrap_future(self._writing_thread.submit(self._writer.write, self._save, folder))

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(copy_context().run, function, *arguments))
