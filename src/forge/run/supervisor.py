"""The life of a run around its algorithm.

    hosts ─▶ roles ─▶ restore a checkpoint ─▶ algorithm ─▶ checkpoint ─▶ model
                               ▲                  │ │
                               └ the trainer fails┘ └ a stop, or a fault with no cure ─▶ checkpoint

Each other role's `Crew` restarts it without the algorithm noticing.
"""

import asyncio
import shutil
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol

from monarch.actor import ActorError

from forge.config.algorithms import AnyConfig
from forge.controller import Provisioner
from forge.controller.replica import Replica, ReplicaFailure, is_verdict
from forge.controller.restarts import Restarts
from forge.errors import MicroBatchTooLarge, RunError
from forge.observability import metrics
from forge.observability.console import Console
from forge.observability.sinks import Sink
from forge.planning.placement import mesh_sizes
from forge.rl.types import Batch, Group
from forge.run.checkpoints import Checkpoints
from forge.run.folder import RunFolder
from forge.run.journal import StepJournal
from forge.run.preflight import Plan, on_hosts, shared_paths
from forge.run.roles import TrainingRoles
from forge.run.scaling import Requests
from forge.run.time_limit import TimeLimit
from forge.run.watchdog import Stalled, Watchdog

Algorithm = Callable[[Any], Awaitable[None]]
"""It is given a `Run`, or for SFT an `SftRun`."""

_LOOK_EVERY_S = 0.1


class Stopped(Exception):
    """The run was asked to stop, and has."""


class Batches(Protocol):
    """What goes to the trainer, from the controller's side."""

    closed: bool
    """No more batches go out, as the run is stopping."""

    @property
    def taken(self) -> int:
        """The last step whose batch has gone to the trainer."""

    def batch(self, step: int) -> Batch:
        """One that is taken, and not yet written down."""

    def after(self, step: int) -> list[Group]:
        """The work on later steps, which a checkpoint keeps."""

    async def reset(self, step: int, groups: Iterable[Group]) -> None: ...


class Supervisor(ABC, Generic[AnyConfig]):
    """Each algorithm has a subclass, for its own roles."""

    _roles: TrainingRoles

    def __init__(self, plan: Plan[AnyConfig], folder: RunFolder, console: Console, sinks: Sequence[Sink]) -> None:
        self.plan: Plan[AnyConfig] = plan
        self._folder, self._console, self._sinks = folder, console, sinks
        config = plan.config
        self._provisioner = Provisioner(folder.logs, config.provisioner, partial(console.say, style="dim"))
        self._restarts = Restarts(config.recovery, self.journal.note_fault, lambda: self.journal.step)
        self.time_limit = TimeLimit(config.provisioner.slurm, folder.path)
        self._afterwards = ExitStack()  # Unwound once every process has stopped.
        self._activity = "starting"
        self._trainer_errors: set[tuple[int, type]] = set()

    @property
    @abstractmethod
    def journal(self) -> StepJournal[AnyConfig]: ...

    @property
    @abstractmethod
    def _batches(self) -> Batches: ...

    @abstractmethod
    async def _start_roles(self, on_ready: Callable[[str], None]) -> TrainingRoles: ...

    @abstractmethod
    async def _open(self, step: int, groups: Sequence[Group]) -> Any:
        """What the algorithm is given, once the trainer holds the checkpoint of `step`, which kept `groups`."""

    def stop(self) -> None:
        """Let a step that has reached the trainer finish, and save a checkpoint. `execute` then raises `Stopped`."""
        self._batches.closed = True

    async def execute(self, algorithm: Algorithm) -> None:
        """Run `algorithm` to its end, or to a fault that restarts do not cure, and stop every process."""
        with self._afterwards:
            async with self._provisioner, aclosing(self._open_to_scaling()) as scaler:
                self._provisioner.keep(self._stop_in_time())
                await self._watch(self._get_hosts(), None)  # A wait in a scheduler's queue is no stall.
                watchdog = Watchdog(self.plan.config, self.journal, self._waiting_for, self._console.warn)
                await self._watch(self._start(), watchdog)
                try:
                    await self._watch(self._train(algorithm), watchdog)
                except Exception as error:
                    await self._salvage(may_wait=not isinstance(error, Stalled))
                    raise
                finally:
                    await self._checkpoints.abandon()
                await scaler.aclose()
                await self._roles.shutdown()
                self.journal.summarise()

    def _open_to_scaling(self) -> Requests:
        return Requests(self._folder.path)

    def _waiting_for(self) -> str:
        return self._provisioner.waiting_for()

    async def _stop_in_time(self) -> None:
        reason = await self.time_limit.watch(self._provisioner.cluster.deadline, self._console.warn)
        self._console.say(f"stopping with a checkpoint, as {reason}", "yellow")
        self.stop()

    async def _watch(self, work: Awaitable[None], watchdog: Watchdog | None) -> None:
        """Await `work`, unless the provisioner gives up on a replica, the watchdog fires or the run may stop."""
        task, failure = asyncio.ensure_future(work), asyncio.ensure_future(self._provisioner.failure())
        try:
            while not task.done() and not failure.done():
                if self._batches.closed and self._may_stop():
                    raise Stopped
                if watchdog:
                    watchdog.check()
                if self._folder.is_lost:
                    raise RunError("the run's folder is gone")
                await asyncio.wait([task, failure], timeout=_LOOK_EVERY_S, return_when=asyncio.FIRST_COMPLETED)
            if not task.done() or task.exception():
                raise await self._provisioner.find_failure() or first_cause(task.exception())
        finally:
            await _cancel(task, failure)

    def _may_stop(self) -> bool:
        if self._activity == "training":
            return self.journal.step >= self._batches.taken
        return self._activity != "saving"

    def _doing(self, activity: str) -> None:
        self._activity = activity
        self._console.doing(activity)

    async def _get_hosts(self) -> None:
        cluster = self._provisioner.cluster
        meshes = await cluster.acquire(mesh_sizes(self.plan.config), shared_paths(self.plan))
        for name, hosts in () if cluster.is_local else meshes.items():
            self._console.say(f"mesh {name}: {', '.join(host.name for host in hosts)}", "dim")
        self.plan = on_hosts(self.plan, cluster.own_host, meshes)
        self._provisioner.reserve(seat for role in self.plan.seating.roles.values() for seat in role.all_seats)
        self.journal.progressed = time.monotonic()

    async def _start(self) -> None:
        def on_ready(role: str) -> None:
            self._console.say(f"{role} ready after {self._console.elapsed():.0f} s", "dim")
            self.journal.write_status()

        for key, reason in (self.plan.reasons | self.plan.seating.reasons).items():
            self._console.say(f"{key}: {reason}", "dim")
        self.journal.show(metrics.drain())
        self._roles = await self._start_roles(on_ready)
        self._checkpoints = self._checkpoints_in(self._folder.path)

    def _checkpoints_in(self, folder: Path) -> Checkpoints:
        return Checkpoints(self.plan.asked, folder, self._roles.trainer, self._console.warn, self._folder.digests)

    async def _train(self, algorithm: Algorithm) -> None:
        """Make attempts until the trainer lives through one."""
        while True:
            trainer = await self._roles.trainer.crew.wait_for_one()
            attempt, death = asyncio.ensure_future(self._attempt(algorithm)), asyncio.ensure_future(trainer.failed())
            try:
                await asyncio.wait([attempt, death], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await _cancel(attempt, death)
            if not attempt.cancelled():
                if not (error := attempt.exception()):
                    return
                await self._blame(trainer, first_cause(error))
            self._doing("rolling back")
            await self._abandon_attempt()

    async def _abandon_attempt(self) -> None:
        await self._checkpoints.abandon()
        await self._batches.reset(0, ())
        await self._provisioner.settle()

    async def _blame(self, trainer: Replica, error: BaseException) -> None:
        """Raise the error, unless a new trainer may cure it. One that comes twice in the same step is no accident."""
        await trainer.probe()
        if not trainer.healthy:
            return
        if not isinstance(error, ActorError) or getattr(error, "role", None) != trainer.role or is_verdict(error):
            raise error
        if isinstance(error.exception, MicroBatchTooLarge):
            self._roles.trainer.crew.microbatch_limit = error.exception.tokens
            trainer.fail(str(error.exception))
            return
        if (occasion := (self._batches.taken, type(error.exception))) in self._trainer_errors:
            self._doing("failing")
            raise error
        self._trainer_errors.add(occasion)
        trainer.fail(str(error))

    async def _attempt(self, algorithm: Algorithm) -> None:
        if tokens := self._roles.trainer.crew.microbatch_limit:
            await self._roles.trainer.limit_microbatches.call(tokens)
        step, groups = await self._checkpoints.restore()
        if step or self._activity != "starting":
            self._console.say(f"going on from {f'the checkpoint of step {step}' if step else 'the start'}")
        run = await self._open(step, groups)
        self._doing("training")
        await algorithm(run)

        self._doing("saving")
        await self._checkpoints.save(self.journal.step, self._batches.after(self.journal.step))
        await self._export()

    async def _export(self) -> None:
        """Write `model/`. The trainer is told the folder by name, so a rename at that moment costs another try."""
        while True:
            named = (partial := self._folder.models.new_partial()).resolve()
            try:
                await self._roles.trainer.export.call(named)
                return self._folder.models.publish(partial)
            except ActorError:
                if partial.resolve() == named:
                    raise
            finally:
                shutil.rmtree(partial.parent, ignore_errors=True)

    async def _salvage(self, may_wait: bool) -> None:
        """Save what the trainer has learnt, if it is sound. With `may_wait`, after a step that is in progress."""
        trainers = self._roles.trainer.crew.serving
        if self._activity not in ("training", "saving") or not trainers:
            return
        if trainers[0].pending.total() and not may_wait:
            return
        self._doing("saving")
        self._folder.free_reserve()
        try:
            versions = set(await trainers[0].call("version"))
            if len(versions) > 1 or not (version := versions.pop()):
                return
            with suppress(OSError):  # A checkpoint is worth more than its last rows.
                for step in range(self.journal.step + 1, version + 1):
                    await self.journal.write(self._batches.batch(step))
            if not self._folder.is_lost and await self._checkpoints.save(version, self._batches.after(version)):
                self._console.say(f"Step {version} is saved; {self._how_to_go_on(self._folder.path)}", "bold")
            elif self.plan.config.checkpoint.keep:
                await self._save_elsewhere(version)
        except (ReplicaFailure, ActorError, OSError) as error:
            self._console.warn(f"no checkpoint was saved: {error}")

    async def _save_elsewhere(self, step: int) -> None:
        """For a run whose folder is full or gone: in a new one beside it, or else among the temporary files."""
        name = self._folder.first_name
        for parent in (name.parent, Path(tempfile.gettempdir())):
            with suppress(OSError):
                (spare := parent / f"{name.name}.rescued-{uuid.uuid4().hex[:8]}").mkdir()
                if await self._checkpoints_in(spare).save(step, self._batches.after(step)):
                    self._console.say(f"Step {step} is saved in {spare}; {self._how_to_go_on(spare)}", "bold")
                    return
                shutil.rmtree(spare)

    def _how_to_go_on(self, folder: Path) -> str:
        moved = folder.resolve() != self._folder.first_name.resolve()
        return f"the same command{f' with output_dir={folder.resolve()}' * moved} goes on from it"


def first_cause(error: Any) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _cancel(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
