import json
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path

import pytest

from forge.errors import InputError
from forge.observability import metrics
from forge.rl.types import Batch
from forge.run import folder as folder_module
from forge.run import resume
from forge.run.folder import RunFolder
from forge.training import checkpoint_format as disk
from tests import tiny


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text('{"prompt": "a"}\n')


def config(*overrides):
    return tiny.config("output_dir=run", "dataset.path=data.jsonl", "steps=4", *overrides)


def claim(*overrides):
    folder = RunFolder(config(*overrides))
    folder.release()
    return folder


def model(text):
    (partial := Path("run/.model.partial")).mkdir()
    (partial / "weights").write_text(text)
    return partial.absolute()


def earlier_run(*overrides, step=2, saved=True, stored=None):
    folder = claim(*overrides)
    for done in range(1, step + 1):
        folder.write_rollouts(Batch(done, tiny.groups()))
    if saved:
        (path := Path(f"run/checkpoints/step_{step}")).mkdir(parents=True)
        (path / disk.INDEX).touch()
        state = disk.State(step, step, 0, stored or asdict(config(*overrides)), {})
        disk.seal(path, state, [], {disk.INDEX: disk.Checksum.of(path / disk.INDEX)})
    if step == 4:
        folder.publish_model(model("old"))
    folder.write_status("finished" if step == 4 else "stopped", step, [])
    return folder


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}


def refused(message, *overrides):
    before = contents()
    with pytest.raises(InputError, match=message):
        claim(*overrides)
    assert contents() == before


@pytest.mark.parametrize("saved", [True, False])
def test_only_keys_that_may_change_do(saved):
    same = ("dataset.system_prompt=no", "trainer.optimizer.lr=1e-7")
    earlier_run(*same, saved=saved)
    refused("seed was 0 and is now 1; loss.beta was 0.0 and is now 0.1[.]", *same, "seed=1", "loss.beta=0.1")
    free = ("steps=9", "actors.trainer.procs=2", "trainer.parallelism.ep=2", "eval.every=1", "checkpoint.keep=5")
    assert not claim(*same, *free).finished and "keep: 5" in Path("run/config.yaml").read_text()
    assert not metrics.drain().notices


def test_the_docs_list_the_keys_that_may_change_and_all_exist():
    docs = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    for key in resume.MAY_CHANGE:
        *sections, name = key.split(".")
        assert f"`{key}`" in docs and name in reduce(dict.get, sections, asdict(config()))


def test_a_key_from_a_later_release_had_its_default():
    stored = asdict(config())
    del stored["loss"], stored["trainer"]["optimizer"]["eps"]
    earlier_run(stored=stored | {"retired": 1})
    claim()
    refused("loss.clip_low was 0.2", "loss.clip_low=0.1")


def test_editing_the_folders_own_config_hides_no_change():
    earlier_run()
    Path("run/config.yaml").write_text("seed: 1")
    refused("seed was 0", "seed=1")


def test_a_run_that_trained_nothing_gives_way_to_any_config():
    earlier_run(step=0, saved=False).write_evaluation(0, tiny.groups())
    assert not claim("seed=1", "model=other").finished


def test_paths_may_be_spelled_anew_and_data_may_move_but_a_change_is_told():
    Path("rewards.py").touch()
    earlier_run("rewards=[rewards.py:f]")
    respelled = f"rewards=[{Path.cwd()}/rewards.py:f]"
    Path("data.jsonl").rename("moved.jsonl")
    claim(respelled, "dataset.path=moved.jsonl")
    assert not metrics.drain().notices
    Path("data.jsonl").write_text('{"prompt": "b"}\n')
    refused("dataset.path was", respelled, "dataset.path=task:last_word")
    claim(respelled)
    assert "data.jsonl has changed" in metrics.drain().notices[0]


def test_a_finished_run_is_left_alone_or_extended():
    earlier_run(step=4)
    before = contents()
    assert claim("eval.every=3").finished and contents() == before
    refused("steps=3, but .* has already reached step 4", "steps=3")
    refused("seed was 0", "seed=1")
    assert not claim("steps=5").finished and Path("run/model/weights").read_text() == "old"


def test_a_model_with_no_checkpoint_is_never_overwritten():
    earlier_run(step=4, saved=False)
    assert claim().finished
    refused("already holds model, and no whole checkpoint", "steps=5")


def test_fewer_steps_than_a_checkpoint_has_and_a_newer_format_are_refused():
    earlier_run()
    refused("has already reached step 2", "steps=1")
    assert not claim("steps=2").finished
    Path("run/checkpoints/step_2/manifest.json").write_text('{"format_version": 2}')
    refused("upgrade Forge")


@pytest.mark.parametrize("status", ["", "[]", '{"state": "ok"}', "\xff"])
def test_another_programs_folder_is_refused(status):
    Path("run").mkdir()
    Path("run/status.json").write_text(status, encoding="latin-1")
    refused("already holds status.json, but no run")


def test_a_checkpoint_alone_is_enough_to_go_on():
    earlier_run()
    Path("copy").mkdir()
    Path("run/checkpoints").rename("copy/checkpoints")
    assert json.loads((claim("output_dir=copy").path / "status.json").read_text())["state"] == "starting"


def test_episodes_read_back_with_any_text_and_every_digit():
    group = tiny.groups()[0]
    odd = replace(group.episodes[0], token_ids=(5, 6), logprobs=(-1 / 3, -1e-45), policy_versions=(0, 1))
    odd = replace(odd, response='"}\n\u2028\ud800é')
    claim().write_rollouts(Batch(1, (replace(group, episodes=(odd, odd)),)))
    first, second = map(json.loads, Path("run/rollouts/step_000001.jsonl").read_text().splitlines())
    assert first == second and first["response"] == odd.response and first["prompt_ids"] == [*group.prompt.token_ids]
    assert (first["token_ids"], first["logprobs"], first["policy_versions"]) == ([5, 6], [-1 / 3, -1e-45], [0, 1])


def test_later_episodes_and_partial_files_are_dropped():
    folder = earlier_run(step=3)
    for step in (0, 2, 1_000_000):
        folder.write_evaluation(step, tiny.groups())
    model("half")
    Path("run/eval/.step_000004.jsonl.partial").touch()
    claim().roll_back(1)
    assert [*map(str, sorted(Path("run").glob("*/*step_*.*")))] == [
        "run/eval/step_000000.jsonl",
        "run/rollouts/step_000001.jsonl",
    ]
    assert not [*Path("run").glob(".*")]


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_new_model_takes_the_old_ones_place(monkeypatch, can_swap):
    folder = earlier_run(step=4)
    if not can_swap:
        monkeypatch.setattr(folder_module, "_exchange", lambda *_: False)
    folder.publish_model(model("new"))
    assert Path("run/model/weights").read_text() == "new" and not [*Path("run").glob(".*")]
    Path("run/model").rename("run/.model.old")  # As a death between two renames leaves it.
    assert claim().finished and Path("run/model/weights").read_text() == "new"
