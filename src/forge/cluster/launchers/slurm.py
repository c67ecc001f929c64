"""Hosts from SLURM: a job for each mesh, or a step for each inside the allocation that the run was started in.

Each is started by a guard: a shell in a session of its own, which waits on a pipe from the controller and then cancels
what it started. So nothing is left even if the controller is killed, or goes while `sbatch` is still at work.
"""

import asyncio
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from forge import clock
from forge.cluster.launchers import Deadline, MeshRequest, ended_early, slurm_commands, wait_for_workers
from forge.cluster.launchers.slurm_commands import (
    JobStatus,
    environment_without,
    gpus_by_node,
    job_deadline,
    job_settings,
    job_status,
    node_names,
    own_job,
    require,
    step_options,
)
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError, RunError

# Workers whose run has gone clear its processes away and exit. They get this long before SLURM's signals.
_GRACE_S = 3
_CANCEL_S = 30

# A failed `sbatch` may have submitted all the same, as when its answer timed out. Then only the name finds the job.
_JOB_GUARD = f"""
trap '' HUP INT TERM
name=$1; shift
if job=$(sbatch --parsable "$@" </dev/null); then
    echo "${{job%%;*}}"
    read -r _ || sleep {_GRACE_S}
    set -- "${{job%%;*}}"
else
    echo refused
    set -- --user="$(id -u)" --name="$name"
fi
for pause in 1 5 30 120 0; do scancel --quiet "$@" && exit; sleep $pause; done
exit 1
"""

# The signal goes to the guard's own process group, where `srun` ends its step and leaves the allocation.
_STEP_GUARD = f"""
exec 3<&0 </dev/null
(read -r _ <&3 || sleep {_GRACE_S}; kill -TERM 0) &
exec "$@" 3<&-
"""

# `srun` would take the allocation's totals, or its share for one task, as its own request.
_NOT_FOR_STEPS = r"SLURM_GPUS(_PER_NODE)?$|(SLURM|SRUN)_(CPUS|GPUS|TRES)_PER_TASK"

# Steps from this number up are SLURM's own, such as the shell of `salloc`, and hold no resources.
_SPECIAL_STEPS = 0xFFFFFFF0


class _Guard:
    def __init__(self, script: str, arguments: list[str], out: Path, err: Path, env: Mapping[str, str]) -> None:
        # Not asyncio's subprocess, which is killed when its task is cancelled or its loop closes.
        with out.open("a") as stdout, err.open("a") as stderr:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", script, "forge-slurm-guard", *arguments],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                env=env,
                start_new_session=True,
            )

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    async def cancel(self) -> bool:
        """Whether it has finished in time. If not, it goes on by itself."""
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(b"\n")
        return await _comes_true(self.has_exited, _CANCEL_S)


class Job:
    def __init__(self, request: MeshRequest) -> None:
        require("sbatch", "squeue", "scancel")
        self._request = request
        self._answer, self._errors = request.folder / "sbatch.out", request.folder / "sbatch.err"
        (script := request.folder / "job.sh").write_text(slurm_commands.batch_script(request))
        # Given again as arguments, since SBATCH_PARTITION and the like win over a script's lines.
        arguments = [slurm_commands.job_name(request), *slurm_commands.batch_options(request), str(script)]
        self._guard = _Guard(_JOB_GUARD, arguments, self._answer, self._errors, environment_without("SCANCEL_"))
        self._expected: float | None = None

    @property
    def _id(self) -> str | None:
        answer = self._answer.read_text()
        return answer.split()[-1] if answer.endswith("\n") and answer.split()[-1].isdigit() else None

    async def workers(self) -> list[str]:
        await _comes_true(lambda: self._answer.read_text().endswith("\n") or self._guard.has_exited())
        if not self._id:
            raise InputError(f"SLURM refused the job of the mesh {self._request.name}:\n{_read(self._errors)}")
        return await wait_for_workers(self._request, self._look)

    async def deadline(self) -> Deadline | None:
        return await asyncio.to_thread(job_deadline, self._id) if self._id else None

    async def cancel(self) -> None:
        try:
            if self._id and self._request.announced():
                await self._ends_within(_GRACE_S)
        finally:
            cancelled = await self._guard.cancel() and self._guard.process.returncode == 0
        if not cancelled:
            name = slurm_commands.job_name(self._request)
            self._request.say(f"warning: SLURM has not confirmed the end of {name}; run `scancel --name={name}`")
        elif self._id:
            await self._ends_within(_GRACE_S)

    async def _status(self) -> JobStatus:
        assert self._id
        return await asyncio.to_thread(job_status, self._id)

    async def _ends_within(self, seconds: float) -> None:
        with suppress(TimeoutError, RunError):
            async with clock.timeout(seconds):
                while not (await self._status()).ended:
                    await asyncio.sleep(0.3)

    async def _look(self) -> str:
        job = f"SLURM job {self._id}"
        try:
            status = await self._status()
        except RunError as error:  # A busy or restarting SLURM keeps its queue, and our place in it.
            return f"still waiting for {job}, though {error}"
        if status.ended:
            raise ended_early(self._request, job, status.state, _read(slurm_commands.output_file(self._request)))
        if status.state == "RUNNING":
            _check_workers(self._request, job)
            return f"{job} runs on {status.nodes}; waiting for its workers"
        if status.state != "PENDING":
            return f"{job} is {status.state.lower()}"
        # The estimate drifts with every pass of the scheduler, which is no news.
        if not (status.start and self._expected and abs(status.start - self._expected) < 300):
            self._expected = status.start
        reason = "" if status.reason == "None" else f" ({status.reason})"
        start = time.strftime("; expected to start at %a %H:%M", time.localtime(self._expected))
        return f"{job} is waiting{reason}{start if self._expected else ''}"


class JobStep:
    def __init__(self, request: MeshRequest, options: list[str]) -> None:
        require("srun")
        self._request, self._output = request, slurm_commands.output_file(request)
        command = slurm_commands.step_command(request, options)
        self._guard = _Guard(_STEP_GUARD, command, self._output, self._output, environment_without(_NOT_FOR_STEPS))

    async def workers(self) -> list[str]:
        return await wait_for_workers(self._request, self._look)

    def has_ended(self) -> bool:
        return self._guard.has_exited()

    async def cancel(self) -> None:
        try:
            if self._request.announced():
                await _comes_true(self._guard.has_exited, _GRACE_S)
        finally:
            await self._guard.cancel()

    async def _look(self) -> str:
        if self.has_ended():
            state = f"exit status {self._guard.process.returncode}"
            raise ended_early(self._request, "the SLURM step", state, _read(self._output))
        _check_workers(self._request, "the SLURM step")
        return "waiting for its workers, in a step of this allocation"


def _check_workers(request: MeshRequest, job: str) -> None:
    """A job outlives one of its workers, so only `srun`'s output tells that the mesh will never be whole."""
    output = _read(slurm_commands.output_file(request))
    if found := re.search(r"^srun: error: (\S+): tasks? [\d,-]+: (.+)$", output, re.M):
        raise ended_early(request, f"a worker of {job}", f"{found[1]}: {found[2]}", output)


def _read(path: Path) -> str:
    return path.read_text(errors="replace").strip() if path.exists() else ""


async def _comes_true(condition: Callable[[], bool], within_s: float = float("inf")) -> bool:
    waited = clock.Stopwatch()
    while not (holds := condition()) and waited.elapsed() < within_s:
        await asyncio.sleep(0.05)
    return holds


class SlurmLauncher:
    def __init__(self, config: ProvisionerConfig) -> None:
        self._config = config.slurm
        for mesh in (None, *self._config.meshes):
            job_settings(self._config, mesh)
        self._allocation_id = own_job()
        step = os.environ.get("SLURM_STEP_ID", "")
        self._under_srun = step.isdigit() and int(step) < _SPECIAL_STEPS
        self._placed: dict[str, list[str]] = {}
        self._started: list[Job | JobStep] = []
        self._added: dict[JobStep, tuple[str, list[str]]] = {}
        """The mesh and the nodes of each step by which one has grown."""

    def check(self, sizes: Mapping[str, int]) -> None:
        if not self._allocation_id:
            return
        placed = dict(self._placed)
        # Meshes that need whole nodes choose first.
        for mesh in sorted((name for name in sizes if name not in placed), key=self._can_share):
            placed[mesh] = self._choose_nodes(mesh, sizes[mesh], placed, sizes)
        self._placed = placed

    async def start(self, request: MeshRequest) -> list[str]:
        self._started.append(started := self._step(request) if self._allocation_id else Job(request))
        try:
            return await started.workers()
        except BaseException:
            if request.held is not None:  # The run goes on, so this cannot wait for `stop`.
                await started.cancel()
                self._started.remove(started)
            raise

    async def stop(self) -> None:
        started, self._started, self._placed, self._added = self._started, [], {}, {}
        await asyncio.gather(*(one.cancel() for one in started))

    async def deadline(self) -> Deadline | None:
        """The earliest time limit of the jobs that it has submitted, as SLURM gives it now."""
        found = [await job.deadline() for job in list(self._started) if isinstance(job, Job)]
        return min(filter(None, found), key=lambda deadline: deadline.end, default=None)

    def _step(self, request: MeshRequest) -> JobStep:
        assert self._allocation_id
        mesh = request.name
        self.check({mesh: request.hosts})
        nodes = self._placed[mesh]
        if request.held is not None:
            placed = {name: list(own) for name, own in self._placed.items()}
            for name, added in (where for step, where in self._added.items() if not step.has_ended()):
                placed[name] += added
            nodes = self._choose_nodes(mesh, request.hosts, placed, {mesh: len(placed[mesh]) + request.hosts})
        allocated = gpus_by_node(self._allocation_id)
        gpus = min(allocated.get(node, 0) for node in nodes)
        step = JobStep(request, step_options(job_settings(self._config, mesh), nodes, gpus, not self._can_share(mesh)))
        if request.held is not None:
            self._added[step] = mesh, nodes
        return step

    def _choose_nodes(
        self, mesh: str, size: int, placed: Mapping[str, list[str]], sizes: Mapping[str, int]
    ) -> list[str]:
        """The least used of those that the mesh may have, and has not yet."""
        nodes = node_names(self._allocation.nodes)
        users = {node: [other for other in placed if node in placed[other]] for node in nodes}
        usable = [node for node in nodes if not users[node] or all(map(self._can_share, [mesh, *users[node]]))]
        if len(usable := [node for node in usable if mesh not in users[node]]) < size:
            raise self._too_few(len(nodes), {name: len(taken) for name, taken in placed.items()} | dict(sizes))
        return sorted(usable, key=lambda node: len(users[node]))[:size]

    @cached_property
    def _allocation(self) -> JobStatus:
        assert self._allocation_id
        require("squeue", "scontrol")
        if (status := job_status(self._allocation_id)).state != "RUNNING":
            raise InputError(f"SLURM_JOB_ID={self._allocation_id} is no running allocation; unset it to submit jobs")
        return status

    def _can_share(self, mesh: str) -> bool:
        """Only SLURM can keep two meshes off each other's GPUs, and it has none to give while a step holds them."""
        return job_settings(self._config, mesh).cpus_per_node is not None and not self._under_srun

    def _too_few(self, nodes: int, sizes: Mapping[str, int]) -> InputError:
        advice = "allocate more"
        if max(sizes.values()) <= nodes:
            advice += ", give the roles one mesh_name, or share nodes by setting provisioner.slurm.cpus_per_node"
            advice += " and starting the run without srun" if self._under_srun else ""
        needs = ", ".join(f"{mesh} needs {size}" for mesh, size in sizes.items())
        return InputError(f"the SLURM allocation {self._allocation_id} has too few nodes, {nodes}: {needs}; {advice}")
