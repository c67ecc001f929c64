import asyncio
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, fields, is_dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints
from uuid import UUID

import numpy as np
import pytest
from monarch.actor import ActorError

from forge.cli import main
from forge.config.loading import to_yaml
from forge.config.paths import following
from forge.controller.replica import ReplicaFailure
from forge.data.rows import Row
from forge.errors import InputError
from forge.images import Image, PlacedImage
from forge.observability import metrics
from forge.observability.sinks import JsonLinesSink
from forge.rl.types import Batch, Group, Sample
from forge.run.checkpoint_groups import dump_group, load_group
from forge.run.checkpoints import Checkpoints
from forge.run.inputs import InputDigests
from forge.training import checkpoint_format as disk
from tests import tiny
from tests.run.saving import listing, trainer_actor

GROUPS = [
    group.with_values("mine", [np.arange(one.targets * 2).reshape(-1, 2) / 3 for one in group.samples])
    for group in tiny.groups()
]
BROKEN = (tiny.group(3, [2, 2]).with_each("advantage", [float("nan"), 1.0]),)
CELLS = {
    "image": {"bytes": b"\0\xff", "path": None},
    "times": [datetime(2020, 1, 2, 3, tzinfo=UTC), date(2020, 1, 2), time(3, 4), timedelta(1, 2, 3)],
    "map": [("a", Decimal("1.10")), (2, UUID(int=5))],
    "keys": {1: "one", "__forge_type__": ["bytes", "not a tag"]},
}


def test_a_group_survives_json_with_its_routing_held_once():
    shared, group = np.arange(256, dtype=np.uint8).reshape(4, 32, 2), tiny.group(4, [2, 3])
    samples = [
        (replace(one, routing=(shared, np.full((one.targets - 1, 32, 2), 300, np.uint16))),) for one in group.samples
    ]
    group = group.with_each("samples", samples).with_each("reward", [None, -float("inf")])
    group = group.with_each("response", ["a\n\u2028\ud800é", ""])
    row = Row([{"role": "user", "content": "é"}], {"any": [1, None]}, CELLS, "file:3")
    metrics.record_metric("a", 0.1, metrics.Reduce.STD)
    metrics.notice("said")
    group = replace(group, prompt=replace(group.prompt, row=row, metrics=metrics.drain()))

    line = dump_group(group)
    loaded = load_group(line.encode())
    assert loaded == group and repr(loaded.prompt.row) == repr(row)
    assert loaded.prompt.metrics == group.prompt.metrics and loaded.prompt.metrics.results() == {"a": 0}
    assert loaded.samples[0].routing[0] is loaded.samples[1].routing[0] and "\n" not in line


def example(kind):
    """A value of a type, with every field filled. A type that is new to it fails the test."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return example([option for option in arguments if option is not type(None)][-1])
    if origin is Literal:
        return arguments[-1]
    if origin is dict:
        return {example(arguments[0]): example(arguments[1])}
    if origin in (tuple, list, frozenset):
        return origin(example(argument) for argument in arguments if argument is not ...)
    if kind is Sample:
        images = (PlacedImage(example(Image), ((0, 1), (2, 3))),)
        return replace(GROUPS[0].samples[0], routing=(np.ones((15, 2, 2), np.uint8),), images=images)
    if is_dataclass(kind):
        return kind(**{name: example(own) for name, own in get_type_hints(kind).items()})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [*kind][-1]
    return {bool: True, int: 7, float: 0.1, str: "é", bytes: b"\xff", Any: CELLS}[kind]


def test_every_field_of_a_group_comes_back_or_the_group_is_refused():
    group = example(Group)
    loaded = load_group(dump_group(group))
    assert loaded == group and asdict(loaded.prompt) == asdict(group.prompt)
    assert [one.name for one in fields(Sample)] == ["token_ids", "loss_mask", "values", "routing", "images"]
    odd = replace(group.prompt.row, columns={"odd": object()})
    with pytest.raises(TypeError, match="the type object cannot be stored"):
        dump_group(replace(group, prompt=replace(group.prompt, row=odd)))


def test_a_group_of_format_1_is_read_as_samples():
    """The line is as release 0.1 wrote it, of an episode with two turns and router replay."""
    group = load_group((Path(__file__).with_name("samples") / "group_format_1.json").read_bytes())
    (episode,), (sample,) = group.episodes, group.samples
    assert sample.token_ids.tolist() == [1, 5, 10, 11, 20, 21, 12] and sample.loss_mask.tolist() == [
        0,
        0,
        1,
        1,
        0,
        0,
        1,
    ]
    values = {name: own.tolist() for name, own in sample.values.items()}
    assert values == {"logprobs": [-0.5, -1, -2], "policy_versions": [2, 2, 3], "ref_logprobs": [-0.25, -3, -4]}
    assert np.concatenate(sample.routing).flatten().tolist() == [*range(12)]
    assert (episode.reward, episode.advantage, episode.response, group.prompt.slot.step) == (1.5, -0.75, "hi", 4)


def test_a_field_that_a_group_lacks_takes_its_default():
    stored = json.loads(dump_group(GROUPS[0]))
    del stored["group"]["prompt"]["held_out"], stored["group"]["episodes"][0]["truncated"]
    assert load_group(json.dumps(stored)) == GROUPS[0]


@pytest.mark.parametrize(("every", "keep", "due"), [(3, 2, [3, 6]), (0, 2, []), (3, 0, [])])
def test_checkpoints_are_due_as_configured(tmp_path, every, keep, due):
    config = tiny.config(f"checkpoint.every={every}", f"checkpoint.keep={keep}")
    assert list(filter(Checkpoints(config, tmp_path, None, print).due, range(8))) == due


@pytest.mark.parametrize(("key", "due"), [("every=0", [15, 16]), ("every_minutes=0", []), ("keep=0", [])])
def test_by_default_a_checkpoint_is_due_after_a_quarter_of_an_hour(tmp_path, key, due):
    def is_due(minutes):
        checkpoints = Checkpoints(tiny.config(f"checkpoint.{key}"), tmp_path, None, print)
        checkpoints._saved_at -= 60 * minutes
        return checkpoints.due(7)

    assert list(filter(is_due, (0, 14, 15, 16))) == due


class Bench:
    def __init__(self, config, folder, trainer):
        self.config, self.folder, self.trainer, self.warnings = config, folder, trainer, []
        self.run = folder / "run"
        self.root = self.run / "checkpoints"
        self.run.mkdir()
        self.checkpoints = Checkpoints(config, self.run, trainer, self.warnings.append)

    async def train(self, step, groups=GROUPS):
        await self.trainer.train_step.call(Batch(step, groups))

    async def versions(self):
        return set((await self.trainer.version.call()).values())

    async def weights(self):
        await self.trainer.export.call(self.folder / "now")
        return (self.folder / "now/model.safetensors").read_bytes()

    async def begin_and_hold(self, step):
        """Returns once all is written, with the event that says that the step's row is."""
        written, row = asyncio.Event(), asyncio.Event()

        async def logged():
            written.set()
            await row.wait()

        await self.checkpoints.begin(step, GROUPS, logged)
        await written.wait()
        return row

    def warning(self):
        (text,) = self.warnings
        self.warnings.clear()
        return text


async def a_background_save_holds_its_own_step_and_waits_for_its_row(bench):
    checkpoints, row = bench.checkpoints, asyncio.Event()
    assert await checkpoints.restore() == (0, []) and checkpoints.newest is None
    await bench.train(1)
    first = await bench.weights()
    checkpoints._saved_at -= 900
    assert checkpoints.due(1)
    await checkpoints.begin(1, GROUPS, row.wait)
    assert not checkpoints.due(2)
    await bench.train(2)
    second = await bench.weights()
    assert checkpoints.newest is None and not disk.steps_in(bench.root)
    row.set()
    assert await checkpoints.save(2, GROUPS[:1]) and listing(bench.run) == ["step_1", "step_2"]

    assert not checkpoints.due(3) and main(["export", str(bench.run), "--step=1"]) == 0
    assert (bench.run / "exports/step_1/model.safetensors").read_bytes() == first != second
    await bench.train(3)
    third = await bench.weights()
    assert await checkpoints.restore() == (2, GROUPS[:1]) and await bench.versions() == {2}
    await bench.train(3)
    assert await bench.weights() == third
    assert await checkpoints.save(3, GROUPS) and await checkpoints.save(3, [])
    assert listing(bench.run) == ["step_2", "step_3"] and not bench.warnings
    assert metrics.drain().results()["checkpoint/count_saved"] == 3


async def a_failure_at_any_stage_keeps_the_old_checkpoints(bench):
    checkpoints = bench.checkpoints

    def refuse(*_):
        raise OSError("no such luck")

    def block(name):
        # The ranks are asked after the folder is made, and one of them then finds a folder where its file belongs.
        async def ask(endpoint, *arguments):
            if endpoint in ("write_checkpoint", "save_checkpoint"):
                (arguments[0] / name).mkdir()
            return await Checkpoints._ask(checkpoints, endpoint, *arguments)

        return ask

    await bench.train(4)
    stages = [(disk, name, refuse, "no such luck") for name in ("partial_path", "_write", "sync", "commit")]
    stages += [(checkpoints, "_ask", block("__1_0.distcp"), "rank 1: [Errno 21] Is a directory")]
    stages += [(checkpoints, "_ask", block(".metadata.tmp"), "rank 0: [Errno 21] Is a directory")]
    for owner, name, replacement, cause in stages:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, replacement)
            await checkpoints.begin(4, GROUPS, lambda: asyncio.sleep(0))
            assert not await checkpoints.save(4, GROUPS)
        assert len(bench.warnings) == 2 and all(f"step 3 is kept: {cause}" in text for text in bench.warnings)
        assert metrics.drain().results()["faults/count_failed_checkpoints"] == 2
        assert listing(bench.run) == ["step_2", "step_3"] and checkpoints.newest == 3
        bench.warnings.clear()
    assert not await checkpoints.save(9, []) and "holds version 4, not 9" in bench.warning()

    for turns in (0, 1, 5, 50):
        await checkpoints.begin(4, GROUPS, asyncio.Event().wait)
        await asyncio.sleep(turns / 1000)
        await checkpoints.abandon()
        assert listing(bench.run) == ["step_2", "step_3"]
    await bench.begin_and_hold(4)
    await checkpoints.abandon()
    assert listing(bench.run) == ["step_2", "step_3"] and not bench.warnings

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "prune", refuse)
        assert await checkpoints.save(4, GROUPS) and "cannot be removed" in bench.warning()
    disk.prune(bench.root, 2)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def forged(path, data):
    """Replace a file, and its checksum with it."""
    path.write_bytes(data)
    manifest = json.loads((path.parent / disk.MANIFEST).read_bytes())
    manifest["files"][path.name] = asdict(disk.Checksum.of(path))
    (path.parent / disk.MANIFEST).write_text(json.dumps(manifest))


async def a_damaged_checkpoint_is_set_aside_for_the_one_before(bench):
    newest, marker = bench.root / "step_4", bench.folder / "ran"
    whole = shutil.copytree(newest, bench.folder / "whole")

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    def with_a_gap(path):
        index = pickle.loads(path.read_bytes())
        index.state_dict_metadata["model.model.norm.weight"].chunks.pop()
        forged(path, pickle.dumps(index))

    names = [path.name for path in whole.iterdir()]
    assert len(names) == 6
    cases = [(name, harm, "") for name in names for harm in (flip, os.unlink, lambda path: os.truncate(path, 9))]
    cases += [
        (disk.INDEX, lambda path: forged(path, pickle.dumps(Code())), "it names posix.mkdir"),
        (disk.INDEX, with_a_gap, "lacks a part of model.model.norm.weight"),
        (disk.GROUPS, lambda path: forged(path, b"{}"), "groups.jsonl is not valid"),
        (disk.STATE, lambda path: forged(path, b"[]"), "state.json is not valid"),
        (disk.STATE, lambda path: forged(path, (bench.root / "step_3" / path.name).read_bytes()), "holds step 3"),
    ]
    for name, harm, cause in cases:
        harm(newest / name)
        (bench.root / ".step_5.0.partial").mkdir()
        assert await bench.checkpoints.restore() == (3, GROUPS) and await bench.versions() == {3}
        assert "step 4 is damaged" in (text := bench.warning()) and cause in text
        shutil.copytree(whole, newest)
    assert not marker.exists() and len(listing(bench.run)) == 2 + len(cases)
    for aside in bench.root.glob("step_4.damaged*"):
        shutil.rmtree(aside)

    (newest / disk.MANIFEST).write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="has format 3, and this Forge reads up to 2"):
        await bench.checkpoints.restore()
    shutil.copy(whole / disk.MANIFEST, newest)

    other = bench.folder / "other"
    flip(shutil.copytree(whole, other / "checkpoints/step_4") / "__1_0.distcp")
    (other / "model").mkdir()
    with pytest.raises(InputError, match="starting over would replace its model"):
        await Checkpoints(bench.config, other, bench.trainer, print).restore()
    assert await bench.versions() == {3}
    assert await bench.checkpoints.restore() == (4, GROUPS)


async def groups_of_other_code_are_not_restored(bench):
    def with_code(digest):
        return Checkpoints(bench.config, folder, bench.trainer, print, InputDigests({"/reward.py": digest}))

    (folder := bench.folder / "edited").mkdir()
    assert await with_code("old").save(4, GROUPS)
    assert await with_code("old").restore() == (4, GROUPS) and await with_code("new").restore() == (4, [])


async def a_restore_outlasts_a_rename_that_puts_another_checkpoint_in_its_place(bench):
    async def ask(endpoint, *arguments):
        if endpoint == moment and not (moved := folder.with_name(f"{moment}-moved")).exists():
            shutil.copytree(folder.rename(moved), folder)
            for tensors in folder.glob("checkpoints/*/*.distcp"):
                tensors.write_bytes(bytes(tensors.stat().st_size))
        return await Checkpoints._ask(checkpoints, endpoint, *arguments)

    weights = await bench.weights()
    for moment in ("check_checkpoint", "load_checkpoint"):
        shutil.copytree(bench.root / "step_4", (folder := bench.folder / moment) / "checkpoints/step_4")
        with following(folder) as path:
            checkpoints = Checkpoints(bench.config, path, bench.trainer, pytest.fail)
            checkpoints._ask = ask
            assert await checkpoints.restore() == (4, GROUPS) and await bench.weights() == weights


async def the_best_outlives_pruning_and_restores_and_no_other_is_written_for_its_score(bench):
    (run := bench.folder / "best").mkdir()
    keys = ("eval={path: data, every: 1}", "checkpoint={best: eval/avg_reward, keep: 1, every: 4}")
    config, rows, weights = tiny.config(f"model={bench.config.model}", *keys), JsonLinesSink(run), {}

    async def step(number, score):
        weights[number], row = await bench.weights(), asyncio.Event()
        assert checkpoints.due(number)
        await checkpoints.begin(number, [], row.wait)
        await bench.train(number + 1)  # The trainer has moved on by the time that a step is evaluated.
        rows.write(number, {"eval/avg_reward": score})
        row.set()
        await checkpoints._settle()
        return listing(run)

    checkpoints = Checkpoints(config, run, bench.trainer, pytest.fail)
    await bench.trainer.load_checkpoint.call(bench.root / "step_4", 1, 0)
    assert await step(1, 0.1) == ["step_1"] and await step(2, 0.5) == ["step_2"]
    saved_at = checkpoints._saved_at
    assert await step(3, 0.5) == ["step_2"] and checkpoints._saved_at == saved_at
    assert await step(4, 0.2) == ["step_2", "step_4"]

    rows.write(5, {"eval/avg_reward": 0.9})  # The run dies before this step's checkpoint is whole.
    assert main(["export", str(run), "--best"]) == 2
    (run / "config.yaml").write_text(to_yaml(config))
    assert main(["export", str(run), "--best"]) == 0
    assert (run / "exports/step_2/model.safetensors").read_bytes() == weights[2]
    checkpoints = Checkpoints(config, run, bench.trainer, pytest.fail)
    assert await checkpoints.restore() == (4, [])
    rows.roll_back(4)
    await bench.train(5)
    assert await step(5, float("nan")) == ["step_2", "step_4"]
    checkpoints._saved_at -= 900
    assert await step(6, 0.4) == ["step_2", "step_6"] and await step(7, 0.6) == ["step_7"]
    rows.close()
    assert await bench.checkpoints.restore() == (4, GROUPS)


async def a_streak_of_skipped_steps_outlives_a_restore(bench):
    await bench.train(5, BROKEN)
    assert await bench.checkpoints.save(5, [])
    await bench.train(6)
    assert await bench.checkpoints.restore() == (5, [])
    with pytest.raises(ActorError, match="max_skipped_steps=2 steps in a row"):
        await bench.train(6, BROKEN)
    assert await bench.versions() == {None}
    assert not await bench.checkpoints.save(6, []) and "state is unknown" in bench.warning()


async def the_death_of_a_rank_ends_a_background_save_quietly(bench, pid):
    await bench.checkpoints.begin(4, GROUPS, lambda: asyncio.sleep(0))
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ReplicaFailure):
        await bench.versions()
    await bench.checkpoints._settle()
    for call in (bench.checkpoints.save(4, []), bench.checkpoints.begin(4, [], None), bench.checkpoints.restore()):
        with pytest.raises(ReplicaFailure):
            await call
    assert listing(bench.run) == ["step_4", "step_5"] and not bench.warnings


@pytest.mark.actors
def test_two_ranks_save_and_restore_through_failures_and_damage(model_folder, tmp_path):
    config = tiny.config(f"model={model_folder()}", "trainer.optimizer.lr=0.01", "recovery.max_skipped_steps=2")

    async def body():
        async with trainer_actor(config, 2) as (trainer, provisioner):
            bench = Bench(config, tmp_path, trainer)
            await a_background_save_holds_its_own_step_and_waits_for_its_row(bench)
            await a_failure_at_any_stage_keeps_the_old_checkpoints(bench)
            await a_damaged_checkpoint_is_set_aside_for_the_one_before(bench)
            await groups_of_other_code_are_not_restored(bench)
            await a_restore_outlasts_a_rename_that_puts_another_checkpoint_in_its_place(bench)
            await the_best_outlives_pruning_and_restores_and_no_other_is_written_for_its_score(bench)
            await a_streak_of_skipped_steps_outlives_a_restore(bench)
            await trainer.load_checkpoint.call(bench.root / "step_4", 4, 0)
            await the_death_of_a_rank_ends_a_background_save_quietly(bench, provisioner.processes[-1].pid)

    asyncio.run(body())


@pytest.mark.actors
def test_a_full_disk_loses_nothing(model_folder, tmp_path):
    (run := tmp_path / "disk").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"', run]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    program = [sys.executable, "-m", "tests.run.saving", model_folder(), run, tmp_path / "seen"]
    subprocess.run([*mounted, *program], check=True, timeout=300)
    seen = json.loads((tmp_path / "seen").read_text())
    foreseen, midway = seen.pop("warnings")
    assert "has 2 MB free" in foreseen and "No space left on device" in midway
    assert seen == {
        "foreseen": [False, ["step_0"], 2 << 20],
        "midway": [0, ["step_0"], 100 << 10],
        "restored": 0,
        "with room": [True, ["step_1"]],
        "with room for two": [True, ["step_2", "step_3"]],
    }
