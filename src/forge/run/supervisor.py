"""The life of a run around its algorithm.

    hosts ─▶ roles ─▶ restore a checkpoint ─▶ algorithm ─▶ checkpoint ─▶ model
                               ▲                  │ │
                               └ the trainer fails┘ └ a stop, or a fault with no cure ─▶ checkpoint

Each other role's `ReplicaSet` restarts it without the algorithm noticing.
"""

import asyncio
import gc
import shutil
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from monarch.actor import ActorError

from forge.clock import Stopwatch
from forge.config.model import weights_checksum
from forge.config.schema import TrainingConfig
from forge.controller import Provisioner
from forge.controller.replica import Replica, ReplicaFailure, is_fatal
from forge.controller.restarts import Restarts
from forge.errors import MicroBatchTooLarge, RunError
from forge.observability import metrics
from forge.observability.console import Console
from forge.observability.sinks import Sink
from forge.planning.placement import mesh_sizes
from forge.rl.types import Batch, Group
from forge.run.batches import Batches, ReplayBuffer
from forge.run.checkpoints import Checkpoints
from forge.run.folder import RunFolder
from forge.run.inputs import require_same_weights
from forge.run.logger import RunLogger
from forge.run.parity import check_parity
from forge.run.preflight import Plan, on_hosts, shared_paths
from forge.run.roles import start_roles
from forge.run.run import Run
from forge.run.scaling import Requests, Scaler
from forge.run.time_limit import TimeLimit
from forge.run.weight_sync import WeightSync

T = TypeVar("T")

_LOOK_EVERY_S = 0.1
# The share of `stall_timeout_s` after which the watchdog first speaks.
_WARNING_AT = 0.25


class Stopped(Exception):
    """The run was asked to stop, and has."""


class Stalled(RunError):
    pass


class Watchdog:
    """Says who is waiting for whom when no step has finished for long, and in the end fails the run."""

    def __init__(
        self, config: TrainingConfig, logger: RunLogger, waiting_for: Callable[[], str], warn: Callable[[str], None]
    ) -> None:
        self._config = config
        self._logger = logger
        self._waiting_for = waiting_for
        self._warn = warn
        self._progressed, self._stopwatch, self._has_warned = logger.progressed, Stopwatch(), False

    def check(self) -> None:
        """Call it several times a second, as a longer gap is taken for a pause of the run."""
        if self._progressed != self._logger.progressed:
            self._progressed, self._stopwatch, self._has_warned = self._logger.progressed, Stopwatch(), False
        if (waited := self._stopwatch.elapsed()) > (limit := self._config.stall_timeout_s):
            raise Stalled(f"no step has finished for stall_timeout_s={limit:g} {self._describe()}")
        if waited > _WARNING_AT * limit and not self._has_warned:
            self._has_warned = True
            self._warn(f"no step has finished for {waited:.0f} s {self._describe()}")

    def _describe(self) -> str:
        return f"since step {max(self._logger.step, 0)}; still waiting for {self._waiting_for()}"


class Supervisor:
    def __init__(self, plan: Plan, folder: RunFolder, console: Console, sinks: Sequence[Sink]) -> None:
        self.plan = plan
        self._folder, self._console = folder, console
        config = plan.config
        self._provisioner = Provisioner(folder.logs, config.provisioner, partial(console.say, style="dim"))
        self.logger = RunLogger(config, folder, console, sinks, self._provisioner)
        self._roles: dict[str, Any] = {}
        self._batches = ReplayBuffer(self._roles, config.online) if config.online else Batches(self._roles)
        self._weights: WeightSync | None = None
        self._restarts = Restarts(config.recovery, self.logger.note_fault, lambda: self.logger.step)
        self.time_limit = TimeLimit(config.provisioner.slurm, folder.path)
        self._afterwards = ExitStack()  # Unwound once every process has stopped.
        self._activity = "starting"
        self._trainer_errors: set[tuple[int, type]] = set()

    def stop(self) -> None:
        """Let a step that has reached the trainer finish, and save a checkpoint. `execute` then raises `Stopped`."""
        self._batches.closed = True

    async def execute(self) -> None:
        """Run the algorithm to its end, or to a fault that restarts do not cure, and stop every process."""
        with self._afterwards:
            async with self._provisioner, aclosing(self._open_to_scaling()) as scaler:
                self._provisioner.keep(self._stop_in_time())
                await self._watch(self._get_hosts(), None)  # A wait in a scheduler's queue is no stall.
                watchdog = Watchdog(self.plan.config, self.logger, self._waiting_for, self._console.warn)
                await self._watch(self._start(scaler), watchdog)
                try:
                    await self._watch(self._train(), watchdog)
                except Exception as error:
                    await self._save_on_failure(may_wait=not isinstance(error, Stalled))
                    raise
                finally:
                    await self._checkpoints.abandon()
                await scaler.aclose()
                await asyncio.gather(*(role.shutdown() for role in self._roles.values()))
                self.logger.summarise()

    def _open_to_scaling(self) -> Requests:
        def tell(text: str) -> None:
            self._console.say(text)
            self.logger.write_status()

        config, folder = self.plan.config.online, self._folder.path
        return Scaler(config, folder, self._provisioner.cluster, tell) if config else Requests(folder)

    def _waiting_for(self) -> str:
        is_idle = 0 <= self.logger.step == self._batches.taken < self.plan.config.steps
        return self._provisioner.waiting_for() + self._batches.lacking() * is_idle

    async def _stop_in_time(self) -> None:
        reason = await self.time_limit.watch(self._provisioner.cluster.deadline, self._console.warn)
        self._console.say(f"stopping with a checkpoint, as {reason}", "yellow")
        self.stop()

    async def _watch(self, work: Awaitable[None], watchdog: Watchdog | None) -> None:
        """Await `work`, unless the provisioner gives up on a replica, the watchdog fires or the run may stop."""

        def look() -> None:
            if self._batches.closed and self._may_stop():
                raise Stopped
            if watchdog:
                watchdog.check()
            if self._folder.is_lost:
                raise RunError("the run's folder is gone")

        await watch(work, self._provisioner, look)

    def _may_stop(self) -> bool:
        if self._activity == "training":
            return self.logger.step >= self._batches.taken
        return self._activity != "saving"

    def _doing(self, activity: str) -> None:
        self._activity = activity
        self._console.doing(activity)

    async def _get_hosts(self) -> None:
        self.plan = await get_hosts(self.plan, self._provisioner, self._console)
        self._folder.write_placement(self.plan.config, self.plan.assignment)
        self.logger.progressed = time.monotonic()

    async def _start(self, scaler: Requests) -> None:
        def on_ready(role: str, handle: Any) -> None:
            self._roles[role] = handle
            self._console.say(f"{role} ready after {self._console.elapsed():.0f} s", "dim")
            self.logger.write_status()

        for key, reason in (self.plan.reasons | self.plan.assignment.reasons).items():
            self._console.say(f"{key}: {reason}", "dim")
        self.logger.show(metrics.drain())
        prepare: dict[str, Any] = dict.fromkeys(self.plan.config.frozen_models(), self._prepare_frozen)
        prepare["reward_model"] = self._prepare_reward_model
        async with asyncio.TaskGroup() as tasks:
            if isinstance(self._batches, ReplayBuffer):
                self._weights = self._weight_sync()
                self._afterwards.callback(self._weights.remove_files)
                adapted = weights_checksum(self.plan.model.folder) if self.plan.model.synced_adapter else None
                prepare["policy"] = partial(self._prepare_policy, self._weights, adapted)
                prepare["replay_buffer"] = self._batches.note_restart
            tasks.create_task(start_roles(self.plan, self._restarts, prepare, on_ready))
            if self._weights:
                tasks.create_task(self._weights.start())
        if self._weights and isinstance(scaler, Scaler):
            self._weights.connect(self._roles["trainer"])
            scaler.connect(self.plan.placement, self._roles["policy"])
        self._checkpoints = self._checkpoints_in(self._folder.path)
        # Groups in flight are many objects and hardly ever garbage, so the collector need not look so often.
        gc.freeze()
        gc.set_threshold(20_000)

    def _weight_sync(self) -> WeightSync:
        placement = self.plan.placement
        trainer, policy = (
            [allocation.host for allocation in placement.roles[role].all_allocations] for role in ("trainer", "policy")
        )
        folder, procs = self._folder.path / ".weight_sync", self.plan.config.actors.trainer.procs
        settings = (placement.channel, folder, trainer, procs, policy, self._console.warn, self._restarts)
        return WeightSync(self._provisioner, *settings)

    async def _prepare_policy(self, weights: WeightSync, adapted: str | None, replica: Replica) -> None:
        if adapted:  # It has read the weights under the adapter from their files.
            require_same_weights(self.plan.model.folder, adapted)
        await weights.catch_up(replica)

    async def _prepare_frozen(self, replica: Replica) -> None:
        self._folder.digests.require_same_reference()
        if (role := self._roles.get(replica.role)) and (tokens := role.replica_set.microbatch_limit):
            await replica.call("limit_microbatches", tokens)

    async def _prepare_reward_model(self, replica: Replica) -> None:
        self._folder.digests.require_same_reward_models()

    def _checkpoints_in(self, folder: Path) -> Checkpoints:
        return Checkpoints(self.plan.asked, folder, self._roles["trainer"], self._console.warn, self._folder.digests)

    async def _train(self) -> None:
        """Make attempts until the trainer lives through one."""
        while True:
            trainer = await self._roles["trainer"].replica_set.wait_for_one()
            attempt, death = asyncio.ensure_future(self._attempt()), asyncio.ensure_future(trainer.failed())
            try:
                await asyncio.wait([attempt, death], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await _cancel(attempt, death)
            if not attempt.cancelled():
                if not (error := attempt.exception()):
                    return
                await self._classify_failure(trainer, first_cause(error))
            self._doing("rolling back")
            await self._abandon_attempt()

    async def _abandon_attempt(self) -> None:
        await self._checkpoints.abandon()
        await self._batches.reset(0, ())
        await self._provisioner.settle()
        if self._weights:
            await self._weights.reset()

    async def _classify_failure(self, trainer: Replica, error: BaseException) -> None:
        """Raise the error, unless a new trainer may cure it. One that comes twice in the same step is no accident."""
        await trainer.probe()
        if not trainer.healthy:
            return
        if not isinstance(error, ActorError) or getattr(error, "role", None) != trainer.role or is_fatal(error):
            raise error
        if isinstance(error.exception, MicroBatchTooLarge):
            self._roles["trainer"].replica_set.microbatch_limit = error.exception.tokens
            trainer.fail(str(error.exception))
            return
        if (occasion := (self._batches.taken, type(error.exception))) in self._trainer_errors:
            self._doing("failing")
            raise error
        self._trainer_errors.add(occasion)
        trainer.fail(str(error))

    async def _attempt(self) -> None:
        if tokens := self._roles["trainer"].replica_set.microbatch_limit:
            await self._roles["trainer"].limit_microbatches.call(tokens)
        step, groups = await self._checkpoints.restore()
        if step or self._activity != "starting":
            self._console.say(f"going on from {f'the checkpoint of step {step}' if step else 'the start'}")
        run = await self._open(step, groups)
        self._doing("training")
        await self.plan.algorithm.loop(run)

        self._doing("saving")
        await self._checkpoints.save(self.logger.step, await self._batches.after(self.logger.step))
        await self._export()
        self.logger.show(await self._provisioner.collect_metrics())  # Such as that the export is incomplete.

    async def _open(self, step: int, groups: Sequence[Group]) -> Run:
        """What the algorithm is given, once the trainer holds the checkpoint of `step`, which kept `groups`."""
        plan = self.plan
        if not step:
            self._folder.digests.require_same_reference()
        # A step in lockstep is sampled whole.
        await self._batches.reset(step, () if plan.in_lockstep else groups)
        await self.logger.roll_back(step)
        run = Run(plan, self._roles, self._batches, self._weights, self._checkpoints, self.logger)
        if self._weights:
            await run.update_weights(await run.push_weights())  # As all later ones, so a broken path shows at once.
            if step < plan.config.steps:
                self._console.say(await check_parity(plan, self._roles, step), "dim")
        if not step:
            await run.finish_step(Batch(0, ()))
        self._batches.advance(step)
        return run

    async def _export(self) -> None:
        """Write `model/`. The trainer is told the folder by name, so a rename at that moment costs another try."""
        while True:
            named = (partial := self._folder.models.new_partial()).resolve()
            try:
                await self._roles["trainer"].export.call(named)
                return self._folder.models.publish(partial)
            except ActorError:
                if partial.resolve() == named:
                    raise
            finally:
                shutil.rmtree(partial.parent, ignore_errors=True)

    async def _save_on_failure(self, may_wait: bool) -> None:
        """Save what the trainer has learnt, if it is sound. With `may_wait`, after a step that is in progress."""
        trainers = self._roles["trainer"].replica_set.serving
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
                for step in range(self.logger.step + 1, version + 1):
                    await self.logger.write(self.logger.unwritten[step])
            groups = await self._batches.after(version) if may_wait else []
            if not self._folder.is_lost and await self._checkpoints.save(version, groups):
                self._console.say(f"Step {version} is saved; {self._how_to_go_on(self._folder.path)}", "bold")
            elif self.plan.config.checkpoint.keep:
                await self._save_elsewhere(version, groups)
        except (ReplicaFailure, ActorError, OSError) as error:
            self._console.warn(f"no checkpoint was saved: {error}")

    async def _save_elsewhere(self, step: int, groups: Sequence[Group]) -> None:
        """For a run whose folder is full or gone: in a new one beside it, or else among the temporary files."""
        name = self._folder.first_name
        for parent in (name.parent, Path(tempfile.gettempdir())):
            with suppress(OSError):
                (spare := parent / f"{name.name}.rescued-{uuid.uuid4().hex[:8]}").mkdir()
                if await self._checkpoints_in(spare).save(step, groups):
                    self._console.say(f"Step {step} is saved in {spare}; {self._how_to_go_on(spare)}", "bold")
                    return
                shutil.rmtree(spare)

    def _how_to_go_on(self, folder: Path) -> str:
        moved = folder.resolve() != self._folder.first_name.resolve()
        return f"the same command{f' with output_dir={folder.resolve()}' * moved} goes on from it"


async def get_hosts(plan: Plan, provisioner: Provisioner, console: Console) -> Plan:
    """Wait for the launcher's hosts, and return the plan on them."""
    cluster = provisioner.cluster
    meshes = await cluster.acquire(mesh_sizes(plan.config), shared_paths(plan))
    for name, hosts in () if cluster.is_local else meshes.items():
        console.say(f"mesh {name}: {', '.join(host.name for host in hosts)}", "dim")
    plan = on_hosts(plan, cluster.own_host, meshes)
    provisioner.reserve(allocation for role in plan.assignment.roles.values() for allocation in role.all_allocations)
    return plan


async def watch(work: Awaitable[T], provisioner: Provisioner, look: Callable[[], None] = lambda: None) -> T:
    """Await `work`, unless the provisioner gives up on a replica or `look`, which is called often, raises."""
    task, failure = asyncio.ensure_future(work), asyncio.ensure_future(provisioner.failure())
    try:
        while not task.done() and not failure.done():
            look()
            await asyncio.wait([task, failure], timeout=_LOOK_EVERY_S, return_when=asyncio.FIRST_COMPLETED)
        if not task.done() or task.exception():
            raise await provisioner.find_failure() or first_cause(task.exception())
        return task.result()
    finally:
        await _cancel(task, failure)


def first_cause(error: Any) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _cancel(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
