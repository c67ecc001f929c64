"""SLURM's commands: the scripts and options that a config turns into, questions about a job, and requeueing it.

The scripts and options need no SLURM and touch no file, so a plan can show them.
"""

import os
import re
import shlex
import shutil
import subprocess
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from forge.cluster.launchers import Deadline, MeshRequest
from forge.config.loading import build
from forge.config.schema import SlurmConfig, SlurmJobConfig
from forge.errors import InputError, RunError

# Forge sets these, or could not follow a job that had them.
_RESERVED = re.compile(
    r"--(job-name|nodes|ntasks|ntasks-per-node|output|error|array|clusters?|wrap|wait|test-only|quiet)(=.*)?"
)

_ANSWER_S = 60
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT", "FORGOTTEN"),
}


def job_settings(config: SlurmConfig, mesh: str | None = None) -> SlurmJobConfig:
    """The common settings, with the mesh's own over them."""
    prefix = "provisioner.slurm."
    settings = SlurmJobConfig(**{field.name: getattr(config, field.name) for field in fields(SlurmJobConfig)})
    if mesh in config.meshes:
        prefix += f"meshes.{mesh}."
        if not isinstance(own := config.meshes[mesh], dict):
            raise InputError(f"{prefix[:-1]} must hold keys and values, not {own!r}")
        settings = build(SlurmJobConfig, [("the config", vars(settings)), ("the config", own)], prefix)
    if problem := _problem(settings):
        raise InputError(prefix + problem)
    return settings


def _problem(settings: SlurmJobConfig) -> str | None:
    for key, value in vars(settings).items():
        for text in value if isinstance(value, list) else [value]:
            if text is not None and not (str(text) and str(text).isprintable()):
                return f"{key} must be one line of text, not {text!r}"
    if settings.time and settings.time.isdigit():
        # SLURM would take the 14400 seconds that YAML makes of 4:00:00 for minutes.
        return f'time={settings.time} must be like "4:00:00", with the quotes, as YAML makes a number of it otherwise'
    if settings.cpus_per_node is not None and settings.cpus_per_node < 1:
        return f"cpus_per_node={settings.cpus_per_node} must be above 0"
    if settings.gpus_per_node and not re.fullmatch(r"([\w.-]+:)?\d+", settings.gpus_per_node):
        return f"gpus_per_node={settings.gpus_per_node} must be a count, or a type and a count, such as h100:8"
    if settings.container_mounts and not settings.container_image:
        return "container_mounts needs container_image"
    for flag in settings.flags:
        if not re.fullmatch(r"--[a-z][\w-]*(=.*)?", str(flag)):
            return f"flags has {flag!r}; write each as --name or --name=value"
        if _RESERVED.fullmatch(flag):
            return f"flags has {flag}, which would keep Forge from running one worker a node and following it"
    return None


def job_name(request: MeshRequest) -> str:
    """No other run's job has it, so a job whose number never came back can still be cancelled."""
    return f"forge-{request.name}-{zlib.crc32(bytes(request.folder)):08x}"


def output_file(request: MeshRequest) -> Path:
    return request.folder / "slurm.log"


def batch_script(request: MeshRequest) -> str:
    """The mesh's job, whole."""
    directives = [f"#SBATCH {_for_directive(option)}" for option in batch_options(request)]
    return "\n".join(["#!/bin/sh", *directives, f"exec {shlex.join(step_command(request, []))}", ""])


def batch_options(request: MeshRequest) -> list[str]:
    settings = job_settings(request.config.slurm, request.name)
    whole = settings.cpus_per_node is None
    all_memory = whole and not any(flag.startswith("--mem-per-") for flag in settings.flags)
    output = str(output_file(request).absolute())
    if "\n" in output or "\\" in output:
        raise InputError(f"SLURM cannot write to {output!r}; choose a folder with no backslash or line break")
    chosen = {
        "job-name": job_name(request),
        "nodes": request.hosts,
        "ntasks-per-node": 1,
        "output": output.replace("%", "%%"),
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "time": settings.time,
        "cpus-per-task": settings.cpus_per_node,
        "gpus-per-node": None if settings.gpus_per_node == "0" else settings.gpus_per_node,
        "mem": settings.memory or (0 if all_memory else None),
    }
    # A job that came back after a failure would find its run gone.
    return [*_options(chosen), *(["--exclusive"] if whole else []), "--no-requeue", "--no-kill", *settings.flags]


def step_options(settings: SlurmJobConfig, nodes: list[str], allocated_gpus: int, whole: bool) -> list[str]:
    """A step's options in the user's allocation: all that it has on these nodes, or a part that no other step gets."""
    # Without a count, a step asks for the allocation's total, which fails, or for one task's share, which is too few.
    gpus = settings.gpus_per_node or allocated_gpus or None
    chosen = {
        "nodelist": ",".join(nodes),
        "immediate": 10,  # What other steps hold now, they hold for the whole run.
        **({"gres": "none"} if gpus == "0" else {"gpus-per-node": gpus}),
        **({} if whole else {"cpus-per-task": settings.cpus_per_node, "mem": settings.memory}),
    }
    return [*_options(chosen), "--overlap" if whole else "--exact"]


def step_command(request: MeshRequest, options: list[str]) -> list[str]:
    """Runs one worker on each node."""
    settings = job_settings(request.config.slurm, request.name)
    chosen = {
        "job-name": job_name(request),
        "nodes": request.hosts,
        "ntasks": request.hosts,
        "ntasks-per-node": 1,
        "cpu-bind": "none",  # Forge binds each rank itself.
        "mpi": "none",
        "export": "ALL",
        # The run decides what the loss of a worker or a node means, so the others stay.
        "kill-on-bad-exit": 0,
        "wait": 0,
        "container-image": settings.container_image,
        "container-mounts": ",".join(settings.container_mounts) or None,
    }
    return ["srun", *_options(chosen), "--no-kill", *options, *request.worker_command()]


def _options(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _for_directive(option: str) -> str:
    """`sbatch` reads these lines itself, and unlike a shell takes a backslash as an escape within any quotes."""
    return option if shlex.quote(option) == option else '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'


@dataclass(frozen=True)
class JobStatus:
    state: str
    reason: str = "None"
    start: float | None = None
    """When the job starts, as `time.time()`. For a job that waits, it is SLURM's estimate."""
    end: float | None = None
    """When its time limit falls, if it has one."""
    nodes: str = ""
    """The job's nodes in SLURM's short form, such as node[1-4]."""

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def require(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise InputError(f"provisioner.launcher=slurm needs `{program}`, which is not on PATH; use a login node")


def environment_without(pattern: str) -> dict[str, str]:
    """SLURM's commands take options from variables, and a user's SQUEUE_PARTITION, say, would hide a job."""
    return {name: value for name, value in os.environ.items() if not re.match(pattern, name)}


def own_job() -> str | None:
    """The allocation that this process is in. The plain number of an array's last job would name the whole array."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = os.environ.get("SLURM_JOB_ID")
    return f"{array}_{task}" if job and array and task else job


def job_deadline(job: str) -> Deadline | None:
    if (status := job_status(job)).state == "RUNNING" and status.start and status.end:
        return Deadline(f"SLURM job {job}", status.start, status.end)
    return None


def own_deadline() -> Deadline | None:
    if not (job := own_job()):
        return None
    # A container may lack SLURM's commands. Since 23.02 these hold the limit as it was at the start.
    start, end = (_time(os.environ.get(f"SLURM_JOB_{which}_TIME", "")) for which in ("START", "END"))
    if start and end and not shutil.which("squeue"):
        return Deadline(f"SLURM job {job}", start, end)
    return job_deadline(job)


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)


def job_status(job: str) -> JobStatus:
    try:
        line = _ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "-o", "%T|%S|%e|%l|%N|%r")
    except RunError as error:
        if "Invalid job id" not in str(error):
            raise
        line = ""
    if not line:  # SLURM drops a job some minutes after its end.
        return JobStatus("FORGOTTEN")
    state, start, end, limit, nodes, reason = line.splitlines()[0].split("|", 5)
    return JobStatus(state, reason, _time(start), None if limit == "UNLIMITED" else _time(end), nodes)


def node_names(nodes: str) -> list[str]:
    return _ask("scontrol", "show", "hostnames", nodes).split()


def gpus_by_node(job: str) -> dict[str, int]:
    found = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", _ask("scontrol", "--details", "show", "job", job), re.M)
    counts = {nodes: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", gres))) for nodes, gres in found}
    return {node: count for nodes, count in counts.items() for node in node_names(nodes)}


def _time(text: str) -> float | None:
    return float(text) if text.isdigit() else None


def _ask(*command: str) -> str:
    environment = environment_without("SQUEUE_") | {"SLURM_TIME_FORMAT": "%s"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_ANSWER_S)
    except subprocess.TimeoutExpired:
        raise RunError(f"{command[0]} did not answer for {_ANSWER_S} s") from None
    except OSError as error:
        raise RunError(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout.strip()
