"""A run's folder: everything that the controller writes but the metrics."""

import fcntl
import json
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from forge.config.loading import to_yaml
from forge.config.model import ModelSpec
from forge.config.paths import expanded, following
from forge.config.schema import TrainingConfig
from forge.controller.restarts import FaultEvent
from forge.controller.sidecar import ProcessInfo
from forge.errors import InputError
from forge.images import Image
from forge.observability.report.groups import MAX_EPISODES
from forge.observability.run_files import PLACEMENT, THUMBNAILS
from forge.planning.placement import Assignment, Placement
from forge.rl.types import Group, Sample
from forge.run import resume
from forge.run.inputs import InputDigests, take_snapshot
from forge.run.model_folder import ModelFolder

FORMAT_VERSION = 1
_EPISODES = ("rollouts", "eval")
_EPISODE_FIELDS = ("response", "reward", "rewards", "advantage", "truncated")
_NO_SAMPLE = dict.fromkeys(("prompt_ids", "token_ids", "logprobs", "policy_versions", "loss_mask"), ())
_RESERVE_BYTES = 1 << 20


class RunFolder:
    def __init__(
        self,
        config: TrainingConfig,
        programs: Sequence[Path] = (),
        frozen: Sequence[str] = (),
        model: ModelSpec | None = None,
        reward_models: Sequence[str] = (),
        images: Mapping[str, str] | None = None,
    ) -> None:
        """Claim `output_dir`, for a new run or to go on with the one there. A refusal changes nothing.

        `programs` are the algorithm's files, and `frozen` has the folders of the frozen models' weights.
        """
        self.snapshot = take_snapshot(config, programs, model, images)
        environment = resume.fixed_environment(config, self.snapshot)
        self.digests = InputDigests.of(self.snapshot, environment, frozen, reward_models)
        self.first_name = expanded(str(config.output_dir)).absolute()
        self._reserve = ExitStack()
        try:
            self.first_name.mkdir(parents=True, exist_ok=True)
            with ExitStack() as claim:
                self.path = claim.enter_context(following(self.first_name))
                """It follows the folder through a rename. For people and other hosts, `resolve()` it."""
                self.models = ModelFolder(self.path)
                self.logs = self.path / "logs"
                claim.callback(os.close, lock := os.open(self.path, os.O_RDONLY))
                claim.callback(self.free_reserve)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.models.recover()
                self.finished = resume.check(self.first_name, config, self.digests)
                """The run here is complete for this config's `steps`, and its files are left as they are."""
                if not self.finished:
                    self._begin(config)
                self._claim = claim.pop_all()
        except BlockingIOError:
            raise InputError(f"output_dir={config.output_dir} is in use by another run") from None
        except OSError as error:
            raise InputError(f"output_dir={config.output_dir} cannot be written: {error.strerror}") from None

    def _begin(self, config: TrainingConfig) -> None:
        self.models.clean_up()
        for kind in _EPISODES:
            for stale in (self.path / kind).glob(".step_*.partial"):
                stale.unlink()
        self.logs.mkdir(exist_ok=True)
        # It has no name, so it goes with this process. A file system that compresses would give zeros no room.
        reserve = self._reserve.enter_context(tempfile.TemporaryFile(buffering=0, dir=self.logs))  # noqa: SIM115
        reserve.write(os.urandom(_RESERVE_BYTES))
        self.write_status("starting", 0, [])
        _replace(self.path / "config.yaml", to_yaml(config).removesuffix("\n"))
        _replace(self.path / resume.DIGESTS, json.dumps(asdict(self.digests), indent=1))

    def free_reserve(self) -> None:
        """Give up the room that was held back, so that on a full disk the last rows and the status can be written."""
        with suppress(OSError):
            self._reserve.close()

    def release(self) -> None:
        """Let another run claim the folder, as the end of this process does."""
        self._claim.close()

    @property
    def is_lost(self) -> bool:
        """Whether no name leads to the folder any more, as after a move to another file system."""
        for _ in range(2):  # A rename can fall within one look.
            with suppress(OSError):
                if self.path.resolve().samefile(self.path):
                    return False
        return True

    def roll_back(self, step: int) -> None:
        """Drop the rollouts and evaluations of later steps."""
        for kind in _EPISODES:
            for path in (self.path / kind).glob("step_*.jsonl"):
                if (number := re.fullmatch(r"step_(\d{6}|[1-9]\d{6,})", path.stem)) and int(number[1]) > step:
                    path.unlink()

    def write_status(self, state: str, step: int, processes: Sequence[ProcessInfo], error: str | None = None) -> None:
        status = {
            "format_version": FORMAT_VERSION,
            "state": state,
            "step": step,
            "error": error,
            "processes": [asdict(process) for process in processes],
        }
        _replace(self.path / "status.json", json.dumps(status, indent=1))

    def write_placement(self, config: TrainingConfig, assignment: Assignment) -> None:
        """Store the roles' devices, and the settled `auto` values that the report's advice depends on."""
        hosts = {one.host.name: one.host for role in assignment.roles.values() for one in role.all_allocations}
        chosen: dict[str, Any] = {"trainer.dtype": assignment.dtype}
        if config.online and isinstance(assignment, Placement):
            chosen["policy.engine"] = assignment.engine.name
            chosen["policy.pause_for_training"] = config.online.policy.pause_for_training
            chosen["weight_sync.transport"] = assignment.channel.transport
        placement = {
            "hosts": {
                name: {"cores": host.cores, "gpus": [gpu.id for gpu in host.gpus]} for name, host in hosts.items()
            },
            "roles": {
                name: [{"host": one.host.name, "gpus": one.gpu_ids} for one in role.all_allocations]
                for name, role in assignment.roles.items()
            },
            "chosen": chosen,
        }
        _replace(self.path / PLACEMENT, json.dumps(placement))

    def write_fault(self, step: int, event: FaultEvent) -> None:
        with (self.path / "faults.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"time": time.time(), "step": step, **asdict(event)}) + "\n")

    def write_episodes(self, kind: str, step: int, groups: Iterable[Group]) -> None:
        """`kind` is `rollouts` or `eval`."""
        (self.path / kind).mkdir(exist_ok=True)
        self._write_thumbnails(groups := list(groups))
        _replace(self.path / kind / f"step_{step:06}.jsonl", (line for one in groups for line in episode_lines(one)))

    def _write_thumbnails(self, groups: Sequence[Group]) -> None:
        """For the episodes that the report may show."""
        for _, own in groupby(groups, lambda group: group.prompt.eval_set):
            episodes = islice((episode for group in own for episode in group.episodes), MAX_EPISODES)
            for image in {placed.image for one in episodes for sample in one.samples for placed in sample.images}:
                if not (path := self.path / THUMBNAILS / f"{image.digest}.jpg").exists():
                    path.parent.mkdir(exist_ok=True)
                    with suppress(InputError):  # Its file has gone since, which the roles that need it will say.
                        _replace(path, [image.thumbnail()])


def episode_lines(group: Group) -> Iterator[bytes]:
    slot, row = group.prompt.slot, group.prompt.row
    place: dict[str, Any] = {"step": slot.step}
    if group.prompt.held_out:
        place["set"] = group.prompt.eval_set or None
    elif group.prompt.source:
        place["source"] = group.prompt.source
    shared = json.dumps(
        place | {"group": slot.index, "prompt": row.prompt, "target": row.target}, default=_described
    ).encode()
    for index, episode in enumerate(group.episodes):
        own = {"episode": index} | {name: getattr(episode, name) for name in _EPISODE_FIELDS}
        own |= {name: value for name in ("reward_failed", "messages") if (value := getattr(episode, name))}
        texts = json.dumps(own, default=_described).encode()
        for numbers in [_numbers(sample, bool(episode.messages)) for sample in episode.samples] or [_NO_SAMPLE]:
            # orjson writes numbers ten times as fast, but refuses some text that a data set may hold.
            yield b"%b, %b, %b\n" % (
                shared[:-1],
                texts[1:-1],
                orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:],
            )


def _described(value: Any) -> Any:
    """What stands in JSON for an image in a message. A rollout's own messages may hold one in any form."""
    return value.described() if isinstance(value, Image) else f"<{type(value).__name__}>"


def _numbers(sample: Sample, with_mask: bool) -> dict[str, Any]:
    """A token that was not sampled has null for a value."""
    start, ids = sample.prompt_length, np.ascontiguousarray(sample.token_ids)
    numbers: dict[str, Any] = {"prompt_ids": ids[:start], "token_ids": ids[start:]}
    mask = sample.loss_mask[start:]
    if sample.images:
        numbers["images"] = [one.image.described() | {"runs": one.runs} for one in sample.images]
    values = {name: sample.values[name] for name in ("logprobs", "policy_versions") if name in sample.values}
    if mask.all() and not with_mask:
        return numbers | {name: np.ascontiguousarray(own) for name, own in values.items()}
    for name, own in values.items():
        (spread := np.full(len(mask), None))[mask] = own.tolist()
        numbers[name] = spread.tolist()
    return numbers | {"loss_mask": mask.astype(np.uint8)}


def _replace(path: Path, content: str | Iterable[bytes]) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb", buffering=1 << 20) as file:
            file.writelines([f"{content}\n".encode()] if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
