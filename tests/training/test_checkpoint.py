import json
import shutil
import tarfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from apps.sft.main import NegativeLogLikelihood
from forge.cli import main
from forge.config.input_files import ModelFiles
from forge.config.model import weights_checksum
from forge.errors import InputError
from forge.generation.engine import stop_token_ids
from forge.rl.types import Batch, Slot
from forge.run.checkpoint_groups import load_group
from forge.training import checkpoint
from forge.training import checkpoint_format as disk
from forge.training.world import World
from tests import plain, tiny
from tests.data.chats import sft_config
from tests.ranks import on_ranks
from tests.trainers import Trainer

ALONE = World(0, 1, torch.device("cpu"))
# Name: ranks, ep, and the dtype of the computation.
LAYOUTS = {"one": (1, 1, "float32"), "two": (2, 1, "bfloat16"), "ep": (2, 2, "float32"), "ep_fsdp": (4, 2, "float32")}


def trainer_of(world, folder, ep=1, dtype="float32"):
    config = tiny.config("trainer.optimizer.lr=0.01", f"trainer.parallelism.ep={ep}")
    return Trainer(config, tiny.spec(folder, dtype, max_tokens=32), world)


def held(trainer):
    return {shard.name: replace(shard, tensor=shard.tensor.to("cpu", copy=True)) for shard in trainer.state()}


def save_and_load(world, folder, root, layouts, sources):
    """Each layout saves while it trains on, and a second trainer must then follow it. That one also loads `sources`."""
    writer, results = checkpoint.Writer(world), {}
    for name in layouts:
        first, second = (trainer_of(world, folder, *LAYOUTS[name][1:]) for _ in range(2))
        first.train_step(Batch(1, tiny.groups()))
        results["saved", name], save = held(first), checkpoint.Save(first.state(), copy=True)
        first.train_step(Batch(2, tiny.groups()[:2]))
        (root / name).mkdir(exist_ok=True)
        writer.write(save, root / name)
        checkpoint.load(root / name, second.state())
        second.train_step(Batch(2, tiny.groups()[:2]))
        assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(first.state(), second.state(), strict=True))
        for source in sources:
            for shard in second.state():
                shard.tensor.fill_(-7)
            checkpoint.load(root / source, second.state())
            results[source, name] = held(second)
    return results


def read_with_torch_alone(path):
    index = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(stored.size, dtype=stored.properties.dtype) for name, stored in index.items()}
    dcp.load(tensors, checkpoint_id=path, no_dist=True)
    return tensors


def assert_blocks_of(whole, shards):
    assert shards.keys() == whole.keys()
    for name, shard in shards.items():
        block = tuple(slice(first, first + size) for first, size in zip(shard.start, shard.tensor.shape, strict=True))
        assert torch.equal(whole[name][block], shard.tensor), name


@pytest.mark.actors
def test_training_goes_on_bit_for_bit_and_other_layouts_load_the_same_state(model_folder, tmp_path):
    # With two experts, some of four ranks hold none. The router's bias is a saved buffer.
    folder = model_folder("deepseek_v3", n_routed_experts=2, n_group=1, num_experts_per_tok=1)
    stages = [(["one"], []), (["ep_fsdp"], ["one"]), (["ep", "two"], ["one", "ep", "ep_fsdp"])]
    by_rank = [save_and_load(ALONE, folder, tmp_path, *stages[0])]
    for stage in stages[1:]:
        by_rank += on_ranks(LAYOUTS[stage[0][0]][0], save_and_load, folder, tmp_path, *stage)
    alone = trainer_of(ALONE, folder)
    for source in LAYOUTS:
        checkpoint.load(tmp_path / source, alone.state())
        by_rank.append({(source, "one"): held(alone)})

    whole = {name: read_with_torch_alone(tmp_path / name) for name in LAYOUTS}
    for (source, name), shards in (item for results in by_rank for item in results.items()):
        assert_blocks_of(whole[name if source == "saved" else source], shards)
    model = plain.load(folder)
    for tensors in whole.values():
        assert all(tensors[f"model.{name}"].shape == value.shape for name, value in model.state_dict().items())
    # The blocks are where they belong only if every layout has also learnt the same.
    moments = {name: {k: v for k, v in whole[name].items() if k.endswith(".exp_avg")} for name in LAYOUTS}
    for name in ("ep", "ep_fsdp"):
        plain.assert_same_tensors(moments[name], moments["one"], tolerance=1e-3)

    with pytest.raises(InputError, match=r"does not fit the model: \S+ is \[64, 64\] there, and missing in the model"):
        checkpoint.load(tmp_path / "ep", trainer_of(ALONE, model_folder()).state())


def through_a_checkpoint(world, folder, root):
    first, second = (trainer_of(world, folder, dtype="bfloat16") for _ in range(2))
    first.train_step(Batch(1, tiny.groups()))
    checkpoint.Writer(world).write(checkpoint.Save(first.state(), copy=False), root)
    checkpoint.load(root, second.state())
    loaded = held(second)
    second.train_step(Batch(2, tiny.groups()))
    return held(first), loaded, held(second)


@pytest.mark.actors
@pytest.mark.gpu
def test_the_state_of_ranks_on_a_gpu_is_saved_and_loaded(model_folder, tmp_path):
    for saved, loaded, later in on_ranks(2, through_a_checkpoint, model_folder(), tmp_path, gpu=True):
        assert all(torch.equal(shard.tensor, loaded[name].tensor) for name, shard in saved.items())
        assert {shard.tensor.item() for name, shard in later.items() if name.endswith(".step")} == {2}


@pytest.mark.parametrize("before", ["bfloat16", "float32", None])
def test_a_run_in_bfloat16_that_resumes_in_float32_gets_a_warning(model_folder, caplog, before):
    trainer_of(ALONE, model_folder()).resume_from(disk.State(1, 1, 0, {}, {}, dtype=before))
    assert ("set trainer.dtype=bfloat16" in caplog.text) == (before == "bfloat16")


def test_a_step_seeds_torch_whatever_came_before(model_folder):
    trainer = trainer_of(ALONE, model_folder())

    def drawn_after(step):
        trainer.train_step(Batch(step, tiny.groups()[2:3]))
        return torch.rand(()).item()

    assert drawn_after(2) == drawn_after(2) != drawn_after(3)


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """`run/`, with the checkpoint that two ranks wrote after a step on `tiny.groups()`, and its model in `start/`."""
    with tarfile.open(Path(__file__).with_name("samples") / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Path("run/checkpoints/step_1")


def plainly_trained(steps):
    model = plain.load("start")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1.0, weight_decay=0)
    for _ in range(steps):
        plain.dapo_backward(model, tiny.groups(), temperature=1.0, beta=0.3)
        optimizer.step()
    return model


def assert_same_change(model, expected):
    start = plain.load("start").state_dict()
    changes = ({name: value - start[name] for name, value in m.state_dict().items()} for m in (model, expected))
    plain.assert_same_tensors(*changes, tolerance=0.01)


def test_the_stored_sample_of_format_1_trains_on_as_plain_adamw_does(sample):
    stored = disk.open_checkpoint(sample)
    assert (stored.state.step, stored.state.version, stored.state.skipped_in_a_row) == (1, 1, 0)
    assert checkpoint.check(sample, stored.tensor_files, 0, 1) is None
    group = load_group((sample / disk.GROUPS).read_bytes())
    expected, routing = tiny.group(2, [2], slot=Slot(2, 0)), (np.array([[[1, 3]]]),)
    assert group == expected.with_each("samples", [(replace(expected.samples[0], routing=routing),)])
    assert group.samples[0].routing[0].dtype == np.uint8
    assert group.prompt.metrics.results() == {"policy/generate/count_requests": 1}

    settings = (f"trainer.optimizer.{setting}" for setting in ("lr=0.01", "eps=1.0", "max_grad_norm=null"))
    trainer = Trainer(tiny.config("loss.beta=0.3", *settings), tiny.spec("start"), ALONE)
    checkpoint.load(sample, trainer.state())
    trainer.train_step(Batch(2, tiny.groups()))
    assert_same_change(trainer.lm.model, plainly_trained(2))


def test_export_writes_the_newest_whole_checkpoint_and_overwrites_nothing(sample, capsys):
    def refused(message, *arguments):
        assert main(["export", *arguments]) == 2 and message in capsys.readouterr().err

    shutil.copytree(sample, "run/checkpoints/step_7")
    assert main(["export", "run"]) == 0 and "step 7 is damaged" in capsys.readouterr().err
    exported = plain.load("run/exports/step_1")
    assert_same_change(exported, plainly_trained(1))
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert Path("run/exports/step_1/chat_template.jinja").read_text() == tiny.TEMPLATE

    refused("already exists", "run")
    refused("already exists", "run", "--output=start/config.json")
    refused("cannot be written", "run", "--output=start/config.json/below")
    refused("step 7 is damaged", "run", "--step=7")
    refused("no checkpoint of step 3; choose from 7, 1", "run", "--step=3")
    refused("has no checkpoint", "start")
    refused("is not a folder", "nowhere")
    Path("empty").mkdir()
    assert main(["export", "run", "--step=1", "--output=empty"]) == 0 and Path("empty/config.json").exists()
    (sample / "__1_0.distcp").write_bytes((sample / "__1_0.distcp").read_bytes()[::-1])
    refused("has no whole checkpoint", "run", "--output=other")
    assert not [*Path().glob("*other*")] and sample.exists()


def test_export_takes_a_chat_template_that_has_changed_only_if_told_to(sample, capsys):
    stored, start = disk.open_checkpoint(sample), str(Path("start").resolve())
    digests = {"model": ModelFiles.of(start, start, with_template=True).digests}
    for name in (disk.MANIFEST, disk.STATE, disk.GROUPS):
        (sample / name).unlink()
    disk.seal(sample, replace(stored.state, digests=digests), [], stored.tensor_files)
    assert main(["export", "run", "--output=same"]) == 0
    Path("start/chat_template.jinja").write_text("other")
    assert main(["export", "run"]) == 2 and "start/chat_template.jinja has changed" in capsys.readouterr().err
    assert main(["export", "run", "--accept-changes"]) == 0
    assert Path("run/exports/step_1/chat_template.jinja").read_text() == "other"


def test_export_goes_on_to_a_newer_checkpoint_when_a_live_run_removes_its_own(sample, monkeypatch):
    stored, newer, check = disk.open_checkpoint(sample), sample.rename("newer"), checkpoint.check
    older = shutil.copytree(newer, sample.with_name("step_0"))
    disk.seal(older, replace(stored.state, step=0), [], stored.tensor_files)

    def pruning(folder, files, rank, ranks):
        if folder == older and rank == 0:
            newer.rename(sample)
            disk.prune(sample.parent, 1)
        return check(folder, files, rank, ranks)

    monkeypatch.setattr(checkpoint, "check", pruning)
    assert main(["export", "run"]) == 0 and [path.name for path in Path("run/exports").iterdir()] == ["step_1"]


@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v3", "gpt2"])
def test_an_exported_checkpoint_equals_the_trainers_own_export(model_folder, tmp_path, architecture):
    folder = model_folder(architecture)
    trainer = trainer_of(ALONE, folder)
    trainer.train_step(Batch(1, tiny.groups()))
    trainer.export(tmp_path / "own")
    save_in(tmp_path, trainer, folder, {"rewards": []})
    assert main(["export", str(tmp_path)]) == 0
    own, exported = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("own", "exports/step_1")
    )
    assert exported == own


def save_in(run, trainer, folder, settings, weights=None):
    (path := run / "checkpoints/step_1").mkdir(parents=True)
    files = checkpoint.Writer(ALONE).write(checkpoint.Save(trainer.state(), copy=False), path)
    inputs = {"model": folder, "tokenizer": folder, "chat_template": None}
    disk.seal(path, disk.State(1, 1, 0, inputs | settings, inputs | {"weights": weights}), [], files)


def test_an_adapter_is_merged_only_into_the_weights_that_it_was_trained_on(model_folder, tmp_path, capsys):
    folder = str(shutil.copytree(model_folder(), tmp_path / "start"))
    config = tiny.config("trainer.lora={rank: 4, export: merged}", "trainer.optimizer.lr=0.01")
    trainer = Trainer(config, tiny.spec(folder), ALONE)
    trainer.train_step(Batch(1, tiny.groups()))
    trainer.export(tmp_path / "own")
    save_in(tmp_path, trainer, folder, asdict(config), weights_checksum(folder))
    assert main(["export", str(tmp_path), "--merge", f"--output={tmp_path / 'merged'}"]) == 0
    merged = tmp_path / "merged/model.safetensors"
    assert merged.read_bytes() == (tmp_path / "own/model.safetensors").read_bytes()

    shutil.copy(merged, folder)
    assert main(["export", str(tmp_path), "--merge"]) == 2 and "trained on other weights" in capsys.readouterr().err


@pytest.mark.parametrize("sft", [True, False])
def test_an_exported_base_model_stops_at_the_token_that_ends_its_turn(model_folder, tmp_path, sft):
    folder = str(shutil.copytree(model_folder(), tmp_path / "base"))
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    (tokenizer := tiny.tokenizer()).add_tokens(["<end>"])
    tokenizer.save_pretrained(folder)
    config, *objective = (sft_config("chats.jsonl"), NegativeLogLikelihood) if sft else (tiny.config(),)
    trainer = Trainer(config, tiny.spec(folder), ALONE, *objective)
    trainer.export(tmp_path / "own")
    save_in(tmp_path, trainer, folder, asdict(config))
    assert main(["export", str(tmp_path)]) == 0
    for name in ("own", "exports/step_1"):
        assert stop_token_ids(str(tmp_path / name), tiny.EOS) == {tiny.EOS, tiny.END}
