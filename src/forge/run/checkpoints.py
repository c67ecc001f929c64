"""Saves and restores a run. The trainer's ranks write and check the tensors, and the controller all the rest."""

import asyncio
import functools
import shutil
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from monarch.actor import ActorError

from forge import clock
from forge.config.paths import with_folder_names
from forge.config.schema import TrainingConfig
from forge.config.stored import stored
from forge.controller.handles import ActorHandle
from forge.controller.replica import ReplicaFailure
from forge.data.tokenizer import read_chat_template
from forge.errors import InputError, RunError
from forge.observability import Reduce, Tracer, notice, record_metric
from forge.rl.types import Group
from forge.run.checkpoint_groups import dump_group, load_group
from forge.run.evaluation import scores_checkpoint
from forge.run.inputs import InputDigests
from forge.training import checkpoint_format as disk
from forge.training.best_checkpoint import best_step

# Left free for metrics, episodes and logs: this, and a tenth of the checkpoint's size.
_SPARE_BYTES = 4 << 20
# How long ranks get to stop writing. What a slower one leaves is cleared at the next save or restore.
_STOP_S = 5
# After an error they get longer, as Monarch can take 10 s to report the death that caused it.
_STOP_AFTER_ERROR_S = 60


class Checkpoints:
    """A failed save is a warning. Only the trainer's death is raised, as `ReplicaFailure`."""

    def __init__(
        self,
        config: TrainingConfig,
        run_folder: Path,
        trainer: ActorHandle,
        warn: Callable[[str], None],
        digests: InputDigests | None = None,
    ) -> None:
        """`run_folder` may be a path that follows a rename, so the ranks are given its name of the moment."""
        self.newest: int | None = None
        """The step of the newest whole checkpoint that this run has loaded or written."""
        self._config = config
        self._root = run_folder / disk.FOLDER
        self._trainer = trainer
        self._warn = lambda text: warn(with_folder_names(text))
        self._digests = digests or InputDigests()
        self._writing: asyncio.Task[None] | None = None
        self._saved_at = time.monotonic()

    def due(self, step: int) -> bool:
        """The trainer may move on before a step is evaluated, so each one that may prove the best is due too."""
        return self._is_scheduled(step) or bool(step and scores_checkpoint(step, self._config))

    def _is_scheduled(self, step: int) -> bool:
        """By the step, or by the clock. That runs from the end of the last save, so a slow disk stalls no step."""
        settings = self._config.checkpoint
        is_writing = self._writing and not self._writing.done()
        by_clock = not is_writing and 0 < 60 * settings.every_minutes <= time.monotonic() - self._saved_at
        return bool(settings.keep and step and (by_clock or (settings.every and step % settings.every == 0)))

    async def begin(self, step: int, groups: Sequence[Group], logged: Callable[[], Awaitable[None]]) -> None:
        """Between two steps, copy the trainer's state aside. It is written in the background.

        The checkpoint counts only once `logged()` returns, so that no resumed run lacks the row of its step.
        """
        if not await self._wanted(step):
            return
        only_if_best = scores_checkpoint(step, self._config) and not self._is_scheduled(step)
        work = functools.partial(self._if_best, self._saved_at) if only_if_best else self._in_background
        async with self._attempt(step):
            with Tracer("checkpoint_perf/copy"):
                state = await self._prepare(step, groups)
                await self._trainer.stage_checkpoint.call(step)
            self._writing = asyncio.create_task(work(state, tuple(groups), logged))

    async def save(self, step: int, groups: Sequence[Group]) -> bool:
        """With the trainer idle, save straight from its memory. Returns whether `step` now has a checkpoint."""
        name = None
        # A rename just before the ranks open the folder fails a save, and there may be no later one.
        while await self._wanted(step) and name != (name := self._root.resolve()):
            async with self._attempt(step):
                partial = await self._write(await self._prepare(step, groups), groups, staged=False)
                await self._commit(partial, step)
        return self.newest == step

    async def abandon(self) -> None:
        """Cancel a background save, and remove what it left. The trainer may be dead."""
        if self._writing and not self._writing.cancelling():
            # Not at once: a task that is cancelled before it starts does not clean up.
            asyncio.get_running_loop().call_soon(self._writing.cancel)
        await self._settle()

    async def restore(self) -> tuple[int, list[Group]]:
        """Load the newest whole checkpoint into a fresh trainer. Returns its step, and the groups not yet trained."""
        await self.abandon()
        while True:  # The ranks read by name, so what they have read across a rename counts for nothing.
            name = self._root.resolve()
            try:
                restored = await self._restore(name)
            except (ActorError, disk.Damaged):
                if self._root.resolve() == name:
                    raise
            else:
                if self._root.resolve() == name:
                    return restored

    async def _restore(self, name: Path) -> tuple[int, list[Group]]:
        self.newest = None
        await _in_thread(disk.clear_partial, self._root)
        damaged = False
        for step, path in disk.steps_in(self._root).items():
            try:
                checkpoint = await _in_thread(disk.open_checkpoint, path)
                groups = await _in_thread(_read_groups, path)
                by_rank = await self._ask("check_checkpoint", name / path.name, checkpoint.tensor_files)
                for damage in filter(None, by_rank):
                    raise disk.Damaged(damage)
            except disk.Damaged as damage:
                if self._root.resolve() != name:
                    raise
                damaged, aside = True, disk.set_aside(path)
                self._warn(f"the checkpoint of step {step} is damaged, and is set aside as {aside}: {damage}")
                continue
            state = checkpoint.state
            await self._ask("load_checkpoint", name / path.name, state.version, state.skipped_in_a_row)
            self.newest, self._saved_at = step, time.monotonic()
            earlier = InputDigests.parse(state.digests).without_written(self._root.parent)
            # Groups of other code or data are sampled again, so that no step mixes two versions.
            return step, [] if self._digests.changes_since(earlier) else groups
        if damaged and (self._root.parent / "model").exists():
            raise InputError(
                f"output_dir={self._root.parent.resolve()} has no whole checkpoint, and starting over would replace "
                "its model; choose another output_dir"
            )
        self._saved_at = time.monotonic()
        return 0, []

    async def _ask(self, endpoint: str, *arguments: Any) -> list[Any]:
        return list((await getattr(self._trainer, endpoint).call(*arguments)).values())

    async def _settle(self) -> None:
        if self._writing:
            await asyncio.wait([self._writing])

    async def _wanted(self, step: int) -> bool:
        await self._settle()
        return bool(self._config.checkpoint.keep) and self.newest != step

    async def _prepare(self, step: int, groups: Sequence[Group]) -> disk.State:
        sizes, skipped, inputs, dtypes = zip(*await self._ask("describe_checkpoint", step), strict=True)
        self._root.mkdir(exist_ok=True)
        await _in_thread(disk.clear_partial, self._root)
        needed = int(1.1 * (sum(sizes) + _json_bytes(groups))) + _SPARE_BYTES
        await _in_thread(self._make_room, needed)
        if (free := shutil.disk_usage(self._root).free) < needed:
            raise RunError(
                f"it needs {needed / 1e6:,.0f} MB, and the disk of {self._root} has {free / 1e6:,.0f} MB free"
            )
        template = self._config.chat_template and read_chat_template(self._config.chat_template)
        config, digests = stored(self._config), asdict(self._digests)
        return disk.State(step, step, skipped[0], config, inputs[0], digests, template, dtypes[0])

    def _make_room(self, needed: int) -> None:
        """Remove early the checkpoints that this save would remove, if that lets it fit. The newest always stays."""
        keep, free = max(self._config.checkpoint.keep - 1, 1), shutil.disk_usage(self._root).free
        if free >= needed:
            return
        old = [path for path in disk.surplus(self._root, keep, self._best()).values() if not path.is_symlink()]
        if needed <= free + sum(file.stat().st_size for path in old for file in path.glob("*.distcp")):
            self._prune(keep)

    def _best(self, *unsaved: int) -> int | None:
        metric = self._config.checkpoint.best
        return best_step(self._root.parent, metric, {*disk.steps_in(self._root), *unsaved}) if metric else None

    def _prune(self, keep: int) -> None:
        disk.prune(self._root, keep, self._best())

    async def _if_best(
        self, saved_at: float, state: disk.State, groups: Sequence[Group], logged: Callable[[], Awaitable[None]]
    ) -> None:
        """Hold the copy until its step is evaluated, and write it only if it beats the checkpoints on the disk."""
        is_best = False
        with suppress(ReplicaFailure):
            async with self._attempt(state.step):
                await logged()
                if not (is_best := await _in_thread(self._best, state.step) == state.step):
                    await self._trainer.drop_checkpoint.call()
        self._saved_at = saved_at  # Or frequent evaluations would put off the save by the clock for ever.
        if is_best:
            await self._in_background(state, groups, logged)

    async def _in_background(
        self, state: disk.State, groups: Sequence[Group], logged: Callable[[], Awaitable[None]]
    ) -> None:
        with suppress(ReplicaFailure):
            async with self._attempt(state.step):
                partial = await self._write(state, groups, staged=True)
                await logged()
                await self._commit(partial, state.step)

    async def _write(self, state: disk.State, groups: Sequence[Group], staged: bool) -> Path:
        partial = disk.partial_path(self._root, state.step)
        partial.mkdir()
        named = partial.resolve()
        with Tracer("checkpoint_perf/write"):
            writing = ("write_checkpoint", named) if staged else ("save_checkpoint", named, state.step)
            by_rank = await self._ask(*writing)
            files = {name: checksum for own in by_rank for name, checksum in own.items()}
            await _in_thread(disk.seal, partial, state, _lines(groups), files)
        record_metric("checkpoint/bytes", sum(checksum.bytes for checksum in files.values()), Reduce.MAX)
        return partial

    async def _commit(self, partial: Path, step: int) -> None:
        def commit() -> None:
            with suppress(FileNotFoundError):  # After a power cut, too, the rows must reach the checkpoint's step.
                disk.sync(self._root.parent / "metrics.jsonl")
            disk.commit(partial, step)
            self.newest = step

        await _in_thread(commit)
        record_metric("checkpoint/count_saved", 1, Reduce.SUM)
        try:
            await _in_thread(self._prune, self._config.checkpoint.keep)
        except OSError as error:
            self._warn(f"an old checkpoint cannot be removed: {error}")

    @asynccontextmanager
    async def _attempt(self, step: int) -> AsyncIterator[None]:
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            death = await self._clean_up(_STOP_AFTER_ERROR_S if isinstance(error, Exception) else _STOP_S)
            if isinstance(error, ReplicaFailure | asyncio.CancelledError):
                raise
            if death:  # A rank's death can show first as an error in its peers' collective.
                raise death from None
            traceback.print_exc()
            record_metric("faults/count_failed_checkpoints", 1, Reduce.SUM)
            cause = error.exception if isinstance(error, ActorError) else error
            text = cause if isinstance(cause, RunError | OSError | disk.Damaged) else repr(cause)
            kept = "there is no other" if self.newest is None else f"that of step {self.newest} is kept"
            self._warn(f"the checkpoint of step {step} was not saved, and {kept}: {text}")
        finally:
            self._saved_at = time.monotonic()

    async def _clean_up(self, timeout_s: float) -> ReplicaFailure | None:
        try:
            async with clock.timeout(timeout_s):
                await self._trainer.drop_checkpoint.call()
        except Exception as error:  # Whatever state the trainer is in, the files must go.
            return error if isinstance(error, ReplicaFailure) else None
        finally:
            with suppress(OSError):
                await _in_thread(disk.clear_partial, self._root)
        return None


async def _in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """If this is cancelled it still waits for the thread, so that no file changes behind a clean-up."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        return await asyncio.shield(work)
    finally:
        await asyncio.wait([work])


def _lines(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        try:
            yield dump_group(group)
        except TypeError as error:
            notice(f"checkpoints leave out some groups, which a resumed run samples again: {error}")


def _read_groups(path: Path) -> list[Group]:
    with (path / disk.GROUPS).open("rb") as lines:
        try:
            return [*filter(_has_its_images, map(load_group, lines))]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise disk.Damaged(f"{disk.GROUPS} is not valid: {error!r}") from None


def _has_its_images(group: Group) -> bool:
    """A group whose image files have moved or changed is sampled again, from the data as it is now."""
    try:
        for image in {placed.image for sample in group.samples for placed in sample.images}:
            image.read()
    except InputError:
        return False
    return True


def _json_bytes(groups: Sequence[Group]) -> int:
    """Roughly: a token has an id, a mask, its values and its text, and base64 adds a third."""
    samples = [sample for group in groups for sample in group.samples]
    arrays = {id(part): part.nbytes for sample in samples for part in (*sample.routing, *sample.values.values())}
    return 32 * sum(map(len, samples)) + sum(arrays.values()) * 4 // 3
