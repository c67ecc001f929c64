import hashlib
import json
import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from forge.config import input_files
from forge.config.keys import keys_with
from forge.config.loading import load_config
from forge.config.schema import Config
from forge.config.stored import stored as stored_config
from forge.errors import InputError
from forge.observability import metrics
from forge.run import model_folder
from forge.run.folder import RunFolder
from forge.training import checkpoint_format as disk
from tests import tiny


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text('{"prompt": "a"}\n')


def config(*overrides):
    settings = {"model": "tiny", "rewards": ["last_word"], "max_req_tokens": 256, "max_res_tokens": 16, "steps": 4}
    Path("tiny.yaml").write_text(json.dumps(settings))
    return load_config("tiny.yaml", ["output_dir=run", "dataset.path=data.jsonl", *overrides])


@contextmanager
def claimed(*overrides, **inputs):
    folder = RunFolder(config(*overrides), **inputs)
    try:
        yield folder
    finally:
        folder.release()


def claim(*overrides, **inputs):
    with claimed(*overrides, **inputs) as folder:
        return folder


def model(folder, text, **files):
    partial = folder.models.new_partial()
    for name, content in {"model.safetensors": text, **files}.items():
        (partial / name).write_text(content)
    return partial


def earlier_run(*overrides, step=2, saved=True, stored=None, **inputs):
    with claimed(*overrides, **inputs) as folder:
        for done in range(1, step + 1):
            folder.write_episodes("rollouts", done, tiny.groups())
        if saved:
            (path := folder.path / f"checkpoints/step_{step}").mkdir(parents=True)
            (path / disk.INDEX).touch()
            state = disk.State(step, step, 0, stored or stored_config(config(*overrides)), {}, asdict(folder.digests))
            disk.seal(path, state, [], {disk.INDEX: disk.Checksum.of(path / disk.INDEX)})
        if step == 4:
            folder.models.publish(model(folder, "old"))
        folder.write_status("finished" if step == 4 else "stopped", step, [])


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}


def refused(message, *overrides, **inputs):
    before = contents()
    with pytest.raises(InputError, match=message) as refusal:
        claim(*overrides, **inputs)
    assert contents() == before
    return str(refusal.value)


def accepting(refusal):
    return re.search(r"accept_changes=\S+$", refusal)[0]


@pytest.mark.parametrize("saved", [True, False])
def test_only_keys_that_may_change_do(saved):
    same = ("dataset.system_prompt=no", "trainer.optimizer.lr=1e-7")
    earlier_run(*same, saved=saved)
    refused("seed was 0 and is now 1; loss.beta was 0.0 and is now 0.1[.]", *same, "seed=1", "loss.beta=0.1")
    free = ("steps=9", "actors.trainer.procs=2", "trainer.parallelism.ep=2", "eval.every=1", "checkpoint.keep=5")
    assert not claim(*same, *free).finished and "keep: 5" in Path("run/config.yaml").read_text()
    assert not metrics.drain().notices


def test_the_learning_rate_may_change_and_that_is_said():
    earlier_run()
    claim("trainer.optimizer.lr=1e-5", "trainer.optimizer.warmup_steps=2")
    assert metrics.drain().notices == ["the run goes on with trainer.optimizer.lr=1e-05, in place of 1e-06"]
    refused("trainer.optimizer.weight_decay was 0.0", "trainer.optimizer.weight_decay=0.1")


def test_the_docs_list_the_keys_that_may_change_and_all_exist():
    docs = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    for key in (free := keys_with(Config, "may_change")):
        *sections, name = key.split(".")
        assert (f"`{key}`" in docs or ".".join(sections) in free) and name in reduce(
            dict.get, sections, asdict(config())
        )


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
    with claimed() as folder:
        folder.write_episodes("eval", 0, tiny.groups())
    assert not claim("seed=1", "model=other").finished


def test_paths_may_be_spelled_anew_and_data_may_move_but_not_change():
    Path("rewards.py").touch()
    earlier_run("rewards=[rewards.py:f]")
    respelled = f"rewards=[{Path.cwd()}/rewards.py:f]"
    Path("data.jsonl").rename("moved.jsonl")
    claim(respelled, "dataset.path=moved.jsonl")
    assert not metrics.drain().notices
    Path("data.jsonl").write_text('{"prompt": "b"}\n')
    refused("dataset.path was", respelled, "dataset.path=task:last_word")
    refused("in the data, data.jsonl has changed", respelled)


@pytest.mark.parametrize(("step", "saved"), [(2, True), (4, True), (4, False)])
def test_a_change_of_code_or_data_needs_the_value_that_fits_it(step, saved):
    Path("reward.py").write_text("def f():\n    import helper\n")
    for name in ("helper.py", "unused.py", "loss.py", "tool.py", "game.py", "chat.jinja", "eval.jsonl"):
        Path(name).write_text("x = 1")
    keys = ("rewards=[reward.py:f]", "loss.type=loss:f", "environment={tools: [tool.py:f], fn: 'game:Game'}")
    keys += ("chat_template=chat.jinja", "eval.path=eval.jsonl")
    earlier_run(*keys, step=step, saved=saved)
    for name in ("unused.py", "eval.jsonl"):
        Path(name).write_text("x = 2")
    assert claim(*keys).finished == (step == 4)

    last = "accept_changes=null"
    for name in ("reward.py", "helper.py", "loss.py", "tool.py", "game.py", "chat.jinja", "data.jsonl"):
        before = Path(name).read_text()
        Path(name).write_text(before + "\n")
        last = accepting(refused(f"data: (in the data, )?{name} has changed[.] ", *keys, last))
        assert claim(*keys, last).finished == (step == 4)
        Path(name).write_text(before + "\n\n")
        refused(f"{name} has changed", *keys, last)
        Path(name).write_text(before)
    assert claim(*keys, last).finished == (step == 4)


def test_a_program_of_ones_own_is_code_and_may_hold_the_value_that_accepts_its_change():
    (program := Path("train.py").absolute()).write_text("x = 1")
    earlier_run(programs=[program])
    program.write_text("arguments = ['accept_changes=change-000000000000']")
    accepted = accepting(refused("train.py has changed", programs=[program]))
    program.write_text(f"arguments = ['{accepted}']")
    assert not claim(accepted, programs=[program]).finished


def test_an_upgrade_of_forges_own_program_is_no_change(monkeypatch):
    monkeypatch.setattr("apps.__path__", [str(Path("apps").absolute())])
    (program := Path("apps/grpo/main.py").absolute()).parent.mkdir(parents=True)
    program.write_text("x = 1")
    earlier_run(programs=[program])
    program.write_text("x = 2")
    assert not claim(programs=[program]).finished


def test_the_reference_may_not_move_unseen():
    (weights := Path("start/model.safetensors")).parent.mkdir()
    weights.write_bytes(b"first")
    earlier_run(frozen=["start"])
    digests = claim(frozen=["start"]).digests
    digests.require_same_reference()
    weights.write_bytes(b"other")
    with pytest.raises(InputError, match="the weights in start have changed during the run"):
        digests.require_same_reference()
    claim(accepting(refused("reference model's weights in start have changed", frozen=["start"])), frozen=["start"])


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_a_reward_model_may_not_change_unseen(name):
    (file := Path("critic", name)).parent.mkdir()
    file.write_text("first")
    critic = {"reward_models": ["critic"]}
    earlier_run("rewards=[{model: critic}]", **critic)
    (digests := claim("rewards=[{model: ./critic/}]", **critic).digests).require_same_reward_models()
    file.write_text("another")
    with pytest.raises(InputError, match="the reward model in critic has changed during the run"):
        digests.require_same_reward_models()
    refusal = refused("the reward model critic has changed", "rewards=[{model: critic}]", **critic)
    claim("rewards=[{model: critic}]", accepting(refusal), **critic)


def test_how_a_judge_is_reached_may_change_and_what_it_is_asked_may_not():
    earlier_run("rewards=[{fn: judge, options: {url: a, rubric: kind}}]")
    claim("rewards=[{fn: judge, options: {url: b, rubric: kind, max_concurrency: 4}}]")
    refused("rewards was", "rewards=[{fn: judge, options: {url: a, rubric: brief}}]")


@pytest.mark.parametrize(
    "form", ["rewards=[%s]", "dataset={path: '', sources: [{name: a, path: data.jsonl, rewards: [%s]}]}"]
)
def test_a_judges_url_may_change_in_the_environment_too(form, monkeypatch):
    judge = form % "{fn: judge, options: {url: '${oc.env:URL}', rubric: '${oc.env:RUBRIC}'}}"
    monkeypatch.setenv("URL", "a"), monkeypatch.setenv("RUBRIC", "kind")
    earlier_run(judge)
    monkeypatch.setenv("URL", "b")
    claim(judge)
    monkeypatch.setenv("RUBRIC", "brief")
    refused("rubric has another value from the environment", judge)


def test_the_models_config_tokenizer_and_template_may_not_change_unseen():
    Path("start").mkdir()
    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    for name in names:
        Path("start", name).write_text("first")
    start = {"model": tiny.spec(str(Path("start").absolute()))}
    earlier_run(**start)
    Path("start/README.md").write_text("notes")
    for name in names:
        Path("start", name).write_text("other")
        claim(accepting(refused(f"data: start/{name} has changed[.] ", **start)), **start)
        Path("start", name).write_text("first")
    assert not claim(**start).finished
    Path("start/added_tokens.json").touch()
    refused("start/added_tokens.json is new", **start)


def test_a_checkpoint_with_no_record_of_the_models_files_resumes():
    Path("config.json").touch()
    earlier_run()
    assert not claim(model=tiny.spec(str(Path.cwd()))).finished


def test_a_project_may_move_as_a_whole(tmp_path, monkeypatch):
    Path("reward.py").write_text("import helper")
    Path("helper.py").touch()
    earlier_run("rewards=[reward.py:f]")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved")))
    assert not claim("rewards=[reward.py:f]").finished
    Path("helper.py").write_text("x = 1")
    refused("data: helper.py has changed[.] ", "rewards=[reward.py:f]")


def test_of_a_folder_of_data_only_the_training_split_counts():
    Path("set").mkdir()
    for name in ("train-0.jsonl", "train-1.jsonl", "test.jsonl"):
        Path("set", name).write_text(f'{{"prompt": "{name}"}}\n')
    earlier_run("dataset.path=set")
    Path("set/test.jsonl").write_text('{"prompt": "b"}\n')
    claim("dataset.path=set")
    Path("set/train-1.jsonl").write_text('{"prompt": "b"}\n')
    Path("set/train-0.jsonl").rename("set/train-2.jsonl")
    refusal = refused("set/train-1.jsonl has changed", "dataset.path=set")
    assert "set/train-2.jsonl is new" in refusal and "set/train-0.jsonl is no longer used" in refusal


@pytest.mark.parametrize("form", ["one split", "several splits", "parquet"])
def test_a_change_of_what_datasets_saved_is_refused(form):
    def save(prompt):
        rows = datasets.Dataset.from_dict({"prompt": [prompt]})
        if form == "parquet":
            rows.to_parquet("set/train.parquet")
        else:
            (rows if form == "one split" else datasets.DatasetDict(train=rows, test=rows)).save_to_disk("set")

    datasets = pytest.importorskip("datasets")
    save("a")
    earlier_run("dataset.path=set")
    save("a")
    claim("dataset.path=set")
    save("b")
    refused(r"in the data, set/\S+ has changed[.] ", "dataset.path=set")


def test_a_stream_too_large_to_read_is_known_by_its_size_and_time(monkeypatch):
    monkeypatch.setattr(input_files, "MAX_HASHED_STREAM_BYTES", 4)
    earlier_run("dataset.streaming=true")
    claim("dataset.streaming=true")
    os.utime("data.jsonl", (1, 1))
    refused("data.jsonl has changed", "dataset.streaming=true")


def test_a_value_from_the_environment_may_not_change_and_is_never_shown(monkeypatch):
    keys = ("dataset.system_prompt=${oc.env:SECRET}", "checkpoint.keep=${oc.env:KEEP}")
    monkeypatch.setenv("SECRET", "first-value"), monkeypatch.setenv("KEEP", "2")
    earlier_run(*keys)
    monkeypatch.setenv("KEEP", "3")
    claim(*keys)
    monkeypatch.setenv("SECRET", "second-value")
    changed = refused("dataset.system_prompt has another value from the environment", *keys)
    assert "-value" not in changed + refused("dataset.system_prompt has changed", "dataset.system_prompt=plain")
    claim(*keys, accepting(changed))
    assert not [path for path, content in contents().items() if content and b"-value" in content]


def test_a_run_of_the_first_release_knows_only_its_data():
    Path("reward.py").touch()
    earlier_run("rewards=[reward.py:f]", saved=False)
    Path("run/inputs.json").unlink()
    Path("run/data.sha256").write_text(hashlib.sha256(data := Path("data.jsonl").read_bytes()).hexdigest() + "\n")
    Path("reward.py").write_text("x = 1")
    Path("data.jsonl").write_bytes(data * 2)
    refused("data: in the data, data.jsonl has changed[.] ", "rewards=[reward.py:f]")
    Path("data.jsonl").write_bytes(data)
    claim("rewards=[reward.py:f]")
    Path("reward.py").write_text("x = 2")
    refused("reward.py has changed", "rewards=[reward.py:f]")


def test_a_finished_run_is_left_alone_or_extended():
    earlier_run(step=4)
    before = contents()
    assert claim("eval.every=3").finished and contents() == before
    refused("steps=3, but .* has already reached step 4", "steps=3")
    refused("seed was 0", "seed=1")
    assert not claim("steps=5").finished and Path("run/model/model.safetensors").read_text() == "old"


def test_a_model_with_no_checkpoint_is_never_overwritten():
    earlier_run(step=4, saved=False)
    assert claim().finished
    refused("already holds model, and no whole checkpoint", "steps=5")


def test_fewer_steps_than_a_checkpoint_has_and_a_newer_format_are_refused():
    earlier_run()
    refused("has already reached step 2", "steps=1")
    assert not claim("steps=2").finished
    Path("run/checkpoints/step_2/manifest.json").write_text('{"format_version": 3}')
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
    claim("output_dir=copy")
    assert json.loads(Path("copy/status.json").read_text())["state"] == "starting"


def test_episodes_read_back_with_any_text_and_every_digit():
    group = tiny.groups()[0]
    odd = tiny.episode(group.prompt.token_ids, (5, 6), (-1 / 3, -1e-45), (0, 1), response='"}\n\u2028\ud800é')
    with claimed() as folder:
        folder.write_episodes("rollouts", 1, [replace(group, episodes=(odd, odd))])
    first, second = map(json.loads, Path("run/rollouts/step_000001.jsonl").read_text().splitlines())
    assert (
        first | {"episode": 1} == second
        and first["response"] == odd.response
        and first["prompt_ids"] == [*group.prompt.token_ids]
    )
    assert (first["token_ids"], first["policy_versions"]) == ([5, 6], [0, 1])
    assert np.array_equal(np.float32(first["logprobs"]), np.float32([-1 / 3, -1e-45]))


def test_later_episodes_and_partial_files_are_dropped():
    earlier_run(step=3)
    with claimed() as folder:
        for step in (0, 2, 1_000_000):
            folder.write_episodes("eval", step, tiny.groups())
        model(folder, "half")
    Path("run/eval/.step_000004.jsonl.partial").touch()
    Path("run/eval/step_7.jsonl").touch()  # The user's own.
    with claimed() as folder:
        folder.roll_back(1)
    assert [*map(str, sorted(Path("run").glob("*/*step_*.*")))] == [
        "run/eval/step_000000.jsonl",
        "run/eval/step_7.jsonl",
        "run/rollouts/step_000001.jsonl",
    ]
    assert not [*Path("run").glob(".*")]


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_new_model_takes_the_old_ones_place_and_keeps_the_users_files(monkeypatch, can_swap):
    def files():
        return {str(path)[10:]: path.read_text() for path in Path("run/model").rglob("*") if path.is_file()}

    earlier_run(step=4)
    if not can_swap:
        monkeypatch.setattr(model_folder, "_exchange", lambda *_: False)
    Path("run/model/onnx").mkdir()
    own = {"README.md": "card", "model.fp16.safetensors": "half", "onnx/model.onnx": "graph", ".gitattributes": "lfs"}
    old = {"model-00001-of-00002.safetensors": "old", "tokenizer.json": "same", "adapter_config.json": "stale"}
    for name, text in (own | old | {"generation_config.json": "edited"}).items():
        Path("run/model", name).write_text(text)
    new = {"tokenizer.json": "same", "generation_config.json": "plain"}
    with claimed("steps=5") as folder:
        folder.models.publish(model(folder, "new", **new))
        folder.write_status("finished", 4, [])
    aside = {"generation_config.json.previous": "edited", "adapter_config.json.previous": "stale"}
    assert files() == (whole := own | new | aside | {"model.safetensors": "new"}) and not [*Path("run").glob(".*")]

    Path("run/model").rename("run/.model.old")  # As a death between two renames leaves it.
    assert claim().finished and files() == whole
    Path("run/.model.old").mkdir()  # As a death just after them does.
    Path("run/model/README.md").rename("run/.model.old/README.md")
    claim("steps=5")
    assert files() == whole and not [*Path("run").glob(".*")]


def test_weights_that_the_user_has_merged_beside_an_adapter_are_kept():
    with claimed() as folder:
        for text in ("old", "new"):
            ((partial := folder.models.new_partial()) / "adapter_model.safetensors").write_text(text)
            folder.models.publish(partial)
            if text == "old":
                Path("run/model/model.safetensors").write_text("merged")
    files = {path.name: path.read_text() for path in Path("run/model").iterdir()}
    assert files == {"adapter_model.safetensors": "new", "model.safetensors.previous": "merged"}


def test_an_old_checkpoint_goes_without_the_users_files_in_it():
    earlier_run()
    shutil.copytree("run/checkpoints/step_2", "run/checkpoints/step_3")
    Path("run/checkpoints/step_2/notes.txt").write_text("mine")
    disk.prune(Path("run/checkpoints"), 1)
    assert sorted(os.listdir("run/checkpoints")) == ["step_2.kept", "step_3"]
    assert os.listdir("run/checkpoints/step_2.kept") == ["notes.txt"]


def test_a_renamed_folder_is_followed_and_its_old_name_left_alone():
    with claimed() as folder:
        Path("run").rename("renamed")
        earlier_run(step=4)
        before = contents()
        folder.write_episodes("rollouts", 9, tiny.groups())
        folder.models.publish(model(folder, "first"))
        folder.write_status("finished", 9, [])
        folder.roll_back(0)
        assert contents() == before and Path("renamed/model/model.safetensors").read_text() == "first"
        assert not folder.is_lost
        shutil.rmtree("renamed")
        assert folder.is_lost


def test_a_mixture_resumes_if_its_files_have_only_moved():
    def mixture(*sources):
        named = [{"name": f"s{index}", "path": path} | own for index, (path, own) in enumerate(sources)]
        return f"dataset.sources={json.dumps(named)}"

    Path("b.jsonl").write_text('{"prompt": "b"}\n')
    a, b, task = ("data.jsonl", {}), ("b.jsonl", {}), ("task:last_word", {})
    earlier_run(mixture(a, a, b, task))
    refused(r"sources\.1\.path was \"data.jsonl\"", mixture(a, b, b, task))
    refused(r"sources\.3\.path was", mixture(a, a, b, ("task:multiplication", {})))
    refused(r"sources\.2\.weight was 1.0 and is now 2.0", mixture(a, a, ("b.jsonl", {"weight": 2}), task))
    refused(r"dataset\.sources was", mixture(a, a, b))
    Path("b.jsonl").rename("moved.jsonl")
    moved = mixture(a, a, ("moved.jsonl", {"weight": 1, "shuffle": True}), task)
    claim(moved)
    Path("moved.jsonl").rename("b.jsonl").write_text('{"prompt": "c"}\n')
    refused(r"in the data, b\.jsonl has changed", mixture(a, a, b, task))
