import json
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.grpo.main import ALGORITHM
from forge.config.loading import load_config, to_yaml
from forge.data.mixture import turn_at
from forge.errors import InputError
from forge.rewards.functions import configured_rewards, rewards_by_source
from forge.rl.datasets import Prompts
from forge.rl.types import Slot
from forge.run.algorithm import load_any
from forge.run.preflight import preflight, shared_paths
from tests import tiny
from tests.data.files import saved

TWO = "dataset.sources=[{name: a, path: a.jsonl, weight: 3}, {name: b, path: b.jsonl, rewards: [thinking]}]"


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(Path("a.jsonl"), [{"prompt": f"w{n}", "target": "a"} for n in range(10, 16)])
    saved(Path("b.jsonl"), [{"prompt": f"w{n}"} for n in range(20, 26)])
    Path("my.yaml").write_text("{model: tiny, max_req_tokens: 99, max_res_tokens: 8}")


def config(*overrides):
    return load_config("my.yaml", overrides)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4))
def test_every_stretch_is_within_three_turns_of_the_weights_and_each_source_counts_its_own(weights):
    turns = [turn_at(position, weights) for position in range(120)]
    for source, weight in enumerate(weights):
        own = [number for index, number in turns if index == source]
        assert own == list(range(len(own)))
        excess = [0, *accumulate((index == source) - weight / sum(weights) for index, _ in turns)]
        assert max(excess) - min(excess) < (1 + 1e-9 if len(weights) == 2 else 3)


def test_whole_weights_are_exact_in_each_period_however_late_and_small_sources_do_not_bunch():
    assert Counter(turn_at(10**15 + n, [3.0, 1.0, 2.0])[0] for n in range(6)) == {0: 3, 1: 1, 2: 2}
    assert [turn_at(n, [50.0] + [1.0] * 50)[0] == 0 for n in range(100)] == [True, False] * 50


@pytest.mark.parametrize("streaming", [False, True])
def test_each_source_walks_its_own_epochs_and_a_slot_gets_the_same_in_any_order(model_folder, streaming):
    settings = config(TWO, "rewards=[exact_match]", f"dataset.streaming={streaming}", "dynamic_sampling.max_tries=2")
    first, restarted = (Prompts(settings, tiny.spec(model_folder())) for _ in range(2))
    assert first.load() == restarted.load() == 12
    slots = [Slot(step, index) for step in range(1, 7) for index in range(4)]
    prompts = [first.prompt(slot) for slot in slots]
    assert [restarted.prompt(slot) for slot in reversed(slots)] == prompts[::-1]
    a, b = ([int(one.row.prompt[2:]) for one in prompts if one.source == name] for name in "ab")
    epochs = [a[:6], a[6:12], a[12:], b]
    assert all(sorted(epoch) == list(range(6)) for epoch in epochs) and len(set(map(tuple, epochs))) == 4
    tries = [first.prompt(slot, attempt) for slot in slots[:4] for attempt in (0, 1)]
    assert [one.source for one in tries[1::2]] == [one.source for one in prompts[:4]]
    assert len({one.row.prompt for one in tries}) == 8


def test_a_source_inherits_the_keys_that_it_lacks_and_a_held_out_set_those_of_its_source(model_folder):
    sources = [
        {"name": "a", "path": "a.jsonl"},
        {"name": "b", "path": "b.jsonl", "system_prompt": "w41", "rewards": ["thinking"]},
        {"name": "c", "path": "c.jsonl", "system_prompt": None},
    ]
    sets = "eval.sets={same: {path: b.jsonl}, named: {path: a.jsonl, source: b}, own: {path: a.jsonl, rewards: [math]}}"
    saved(Path("c.jsonl"), [{"prompt": "w30", "target": "c"}])
    settings = config(f"dataset.sources={json.dumps(sources)}", "dataset.system_prompt=w40", "rewards=[math]", sets)
    (data := Prompts(settings, tiny.spec(model_folder()))).load()
    prompts = [*(data.prompt(Slot(1, i)) for i in range(3)), *(data.held_out(1, n)[0] for n in settings.eval.names)]
    rewards = rewards_by_source(settings)
    assert {one.source: (one.row.system, rewards[one.source][0].name) for one in prompts} == {
        "a": ("w40", "math"),
        "b": ("w41", "thinking"),
        "c": (None, "math"),
        "eval/same": ("w41", "thinking"),
        "eval/named": ("w41", "thinking"),
        "eval/own": ("w40", "math"),
    }
    assert all([n for n in one.token_ids if n >= 40] == [int(w[1:]) for w in [one.row.system] if w] for one in prompts)


def test_a_reward_is_checked_against_the_columns_of_its_own_sources_alone():
    Prompts.check(config(TWO, "rewards=[exact_match]"))
    with pytest.raises(InputError, match="for b, the reward exact_match needs a target"):
        Prompts.check(config(TWO.replace("thinking", "exact_match"), "rewards=[exact_match]"))


def test_epochs_lengths_and_shared_paths_cover_every_source(model_folder):
    saved(Path("b.jsonl"), [{"prompt": "w9 " * 250}, {"prompt": "w9"}])
    keys = (f"model={model_folder()}", "rewards=[exact_match]", "epochs=2", "max_req_tokens=auto")
    plan = preflight(config(TWO, *keys), ALGORITHM)
    assert (plan.config.steps, plan.config.max_req_tokens) == (2 * (6 + 2) / 4, 320)
    assert {Path("a.jsonl").absolute(), Path("b.jsonl").absolute()} <= set(shared_paths(plan))


def test_paths_are_found_beside_the_file_text_stays_as_typed_and_no_secret_is_stored(tmp_path, monkeypatch):
    Path("mine.py").write_text("def f(response): return 1")
    Path("mix.yaml").write_text("""
        defaults: my.yaml
        dataset:
          sources:
            - {name: 010, path: a.jsonl, weight: "2", rewards: ["mine.py:f"], system_prompt: "${oc.env:SECRET}"}
        eval: {path: b.jsonl, rewards: [{fn: "mine.py:f", weight: 2}]}
    """)
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.chdir("/")
    loaded = load_config(f"{tmp_path}/mix.yaml")
    (one,) = loaded.training_sources()
    assert (one.name, one.path, one.weight, one.system_prompt) == ("010", f"{tmp_path}/a.jsonl", 2, "hunter2")
    assert loaded.user_code() == [f"{tmp_path}/mine.py:f"]
    (tmp_path / "stored.yaml").write_text(text := to_yaml(loaded))
    assert "hunter2" not in text and load_config(f"{tmp_path}/stored.yaml") == loaded
    assert load_config(f"{tmp_path}/mix.yaml", ["dataset.path=x", "rewards=[math]"]).dataset.sources == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset={path: x, sources: [{name: a, path: y}]}"], "takes the place of dataset.path"),
        (["dataset.sources=[a.jsonl]"], r"sources\[0\] must hold keys and values"),
        (["dataset.sources=[{path: x}]"], r"must set dataset.sources\[0\].name"),
        (["dataset.sources=[{name: a}]"], r"must set dataset.sources\[0\].path"),
        (["dataset.sources=[{name: a, path: x, wieght: 2}]"], "did you mean weight"),
        (["dataset.sources=[{name: a, path: x, weight: 0}]"], "weight=0.0 must be above 0"),
        (["dataset.sources=[{name: a, path: x}, {name: a, path: y}]"], r"\[1\].name='a' is taken"),
        (["dataset.sources=[{name: a, path: x, rewards: math}]"], "must be a list"),
        ([TWO], "must set rewards, or rewards for the source a"),
        ([TWO, "rewards=[{fn: math, name: thinking}]"], "two rewards are named thinking"),
        ([TWO, "rewards=[math]", "eval={path: x, source: c}"], "eval.source=c is none of dataset.sources"),
        ([TWO, "rewards=[math]", "eval={path: x, rewards: math}"], "eval.rewards must be a list"),
        (["dataset.sources=[{name: a, path: x, rewards: [math]}]", "eval.path=y"], "or name eval.source"),
        (["dataset.sources=[{name: a, path: x, streaming: true}]", "rewards=[math]", "epochs=1"], "epochs needs"),
    ],
)
def test_a_wrong_mixture_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        configured_rewards(config(*overrides))


@pytest.mark.parametrize("app", ["sft", "dpo"])
def test_algorithms_that_do_not_sample_refuse_a_mixture(app):
    with pytest.raises(InputError, match=r"dataset\.sources is for a run that samples"):
        load_any("/dev/null", ["model=tiny", TWO], app)
