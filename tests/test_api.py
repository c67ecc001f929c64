import asyncio
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import datasets
import numpy as np
import psutil
import pytest

import forge
from forge.config.in_memory import fingerprint
from forge.errors import InputError, RunError
from tests import tiny
from tests.processes import alive, wait_until

SECRET = "hunter2-${x}"

# As a script or a notebook has it: nothing here can be imported, but for `scoring`.
EXPERIMENT = """
import functools
from os import environ
from pathlib import Path

import forge
from forge.environments import Step

WORDS = {f"w{n}" for n in range(7, 64, 2)}

@functools.cache
def secret_length():
    return len(environ["API_KEY"])

def paying(amount):
    def pay(response):
        return amount * len(WORDS & set(response.split()))
    return pay

class Twice:
    turns = 0

    def step(self, reply):
        self.turns += 1
        return Step("w9" if self.turns < 2 else None, reward=1)

def reinforce(tokens, config):
    import scoring
    return -tokens.logprobs * tokens.advantages * scoring.SCALE

rows = [{"prompt": f"w{n} ${{steps}}", "note": "${oc.env:HOME}"} for n in range(7, 12)]
keys = {
    "model": Path("model"),
    "dataset": rows,
    "eval": rows[:2],
    "rewards": [
        lambda note: note == "${oc.env:HOME}",
        lambda: secret_length(),
        paying(1),
        {"fn": paying(2), "weight": 0.5},
        "environment",
    ],
    "environment": {"fn": Twice},
    "loss": {"type": reinforce},
    "provisioner": {"env": {"API_KEY": environ["KEY_TO_PASS"]}},
    "prompts_per_step": 2,
    "max_res_tokens": 16,
    "steps": 1000,
    "trainer.optimizer.lr": 1e-3,
}
"""

# It shows the config that an app would get.
SHOW = """
import dataclasses, json, sys
from forge.config.loading import load_config

config = load_config(sys.argv[1].removeprefix("--config="), sys.argv[2:])
print(json.dumps(dataclasses.asdict(config)))
raise LookupError("no more")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def cell(source):
    exec(compile(source, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def saved_step(folder):
    assert json.loads((folder / "status.json").read_text())["state"] == "stopped"
    return max(int(path.name.removeprefix("step_")) for path in folder.glob("checkpoints/step_*"))


class CtrlCAtAStep(io.StringIO):
    pressed = False

    def write(self, text):
        if not self.pressed and re.search(r"^step +\d+/", text, re.MULTILINE):
            self.pressed = True
            raise KeyboardInterrupt  # Not the signal, which a job in the background ignores.
        return super().write(text)


@pytest.mark.actors
def test_a_run_outlives_its_caller_only_to_save_and_the_same_call_resumes_it(
    project, model_folder, monkeypatch, capsys
):
    (project / "model").symlink_to(model_folder())
    (code := project / "code").mkdir()
    (code / "scoring.py").write_text("SCALE = 1\n")
    (code / "script.py").write_text(f"# Other line numbers.\n{EXPERIMENT}\nforge.train('grpo', **keys)")
    monkeypatch.setenv("KEY_TO_PASS", SECRET)
    monkeypatch.syspath_prepend(code)
    folder = project / "runs" / "grpo"

    environment = os.environ | {"PYTHONHASHSEED": "1"}
    with subprocess.Popen([sys.executable, code / "script.py"], stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert any(re.match(rb"step +1/", line) for line in script.stdout)
            processes = psutil.Process(script.pid).children(recursive=True)
            assert not [process for process in processes if "hunter2" in " ".join(process.cmdline())]
        finally:
            script.kill()
    wait_until(lambda: not any(alive(process.pid) for process in processes), 120)
    first = saved_step(folder)

    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, dict(os.environ), sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino

    keys, before = cell(EXPERIMENT)["keys"], state()
    with redirect_stdout(CtrlCAtAStep()), pytest.raises(KeyboardInterrupt):
        forge.train("grpo", **keys)
    assert saved_step(folder) > first
    steps = saved_step(folder) + 1

    async def notebook():
        return forge.train("grpo", **keys | {"steps": steps})

    result = asyncio.run(notebook())
    assert state() == before
    assert re.findall(r"^step +(\d+)/", capsys.readouterr().out, re.MULTILINE) == [str(steps)]
    assert result.model == folder / "model" and (result.model / "model.safetensors").is_file()
    assert [row["step"] for row in result.metrics] == list(range(steps + 1))
    last = {key.removeprefix("reward/evaluate_response/avg_"): value for key, value in result.metrics[-1].items()}
    assert (last["lambda_1_reward"], last["lambda_2_reward"]) == (1, len(SECRET))
    assert last["pay_2_reward"] == 2 * last["pay_reward"] > 0
    assert "eval/avg_reward" in last and not last.get("environment/count_errors")
    assert not [path for path, data in contents(folder).items() if data and b"hunter2" in data]

    def again(source=EXPERIMENT, **changes):
        return forge.train("grpo", **cell(source)["keys"] | {"steps": steps} | changes)

    held = contents(folder)
    with ThreadPoolExecutor() as threads:
        assert threads.submit(again, dataset=datasets.Dataset.from_list(keys["dataset"])).result() == result

    (code / "scoring.py").write_text("SCALE = 2\n")
    edited = EXPERIMENT.replace("paying(2)", "paying(3)").replace("range(7, 12)", "range(7, 13)")
    with pytest.raises(InputError, match="trained with other code or data") as refusal:
        again(edited)
    assert {*re.findall(r"([\w.]+) has changed", str(refusal.value))} == {
        "scoring.py",
        "pickled_rewards.py",
        "dataset.jsonl",
    }
    assert again(edited, accept_changes=str(refusal.value).rpartition("=")[2]) == result
    assert contents(folder) == held


def test_keywords_reach_a_program_as_given_on_top_of_the_file(project, capsys):
    (project / "show.py").write_text(SHOW)
    (project / "base.yaml").write_text("output_dir: out/${seed}\nsteps: 3\ngroup_size: 7\nrewards: [math]")
    text = 'no: #1 ${steps} \\${a} "é🙂"\n\t\x85\u2028'
    variables = {"a.b": ["1e5", "010", "null", text, 1e-7, None], "longer_than_a_pipe": "x" * 200_000}
    with pytest.raises(RunError, match=r"(?s)exited with status 1.*LookupError: no more"):
        forge.train(
            project / "show.py",
            config=project / "base.yaml",
            model=Path("a b"),
            seed=5,
            steps=np.int64(4),
            dataset={"path": [{"prompt": "a"}], "system_prompt": text},
            chat_template_kwargs=variables,
            trainer={"optimizer": {"betas": (0.5, 0.6)}},
            **{"trainer.optimizer.lr": 1e-7},
        )
    config = json.loads(capsys.readouterr().out)
    assert [config[key] for key in ("model", "output_dir", "steps", "group_size")] == ["a b", "out/5", 4, 7]
    assert config["dataset"]["path"].startswith(f"{project}/out/5/")
    assert (config["dataset"]["system_prompt"], config["chat_template_kwargs"]) == (text, variables)
    assert [config["trainer"]["optimizer"][key] for key in ("lr", "betas")] == [1e-7, [0.5, 0.6]]


def holding(value):
    return lambda response: bool(value)


@pytest.mark.parametrize(
    ("app", "keys", "message"),
    [
        ("grop", {}, "unknown app grop; did you mean grpo"),
        ("grpo", {"config": "quikstart"}, "did you mean quickstart"),
        ("grpo", {"stepz": 1}, "unknown key stepz; did you mean steps"),
        ("grpo", {"loss": {"beta": 0}, "loss.beta": 1}, "loss.beta is given twice"),
        ("grpo", {"dataset": ["a"]}, r"dataset\[0\] must be a dict"),
        ("grpo", {"eval": [{"prompt": "a"}, {"prompt": {1}}]}, r"eval\[1\]: JSON cannot hold .* set"),
        ("grpo", {"dataset": iter([])}, "dataset must be a list of dicts or a datasets.Dataset"),
        ("grpo", {"dataset": datasets.DatasetDict(train=datasets.Dataset.from_list([{"a": 1}]))}, "give one split"),
        ("grpo", {"tokenizer": tiny.tokenizer()}, "tokenizer is a loaded .* give its name"),
        ("grpo", {"rewards": [holding(threading.Lock())]}, "lambda_1 cannot be sent .*lock"),
        ("grpo", {"rewards": [{"fn": "math", "options": {"parse": int}}]}, "bind it with functools.partial"),
    ],
)
def test_bad_input_raises_its_cause_and_leaves_nothing(project, capsys, app, keys, message):
    with pytest.raises(InputError, match=message):
        forge.train(app, **{"dataset": [{"prompt": "a"}], "rewards": [holding(1)]} | keys)
    assert not os.listdir(project) and capsys.readouterr() == ("", "")


def test_a_script_that_its_own_run_imports_does_not_start_runs_without_end(project):
    call = "forge.train('grpo', model='m', dataset=[{'prompt': 'a'}], rewards=['script.py:reward'])"
    (project / "script.py").write_text(f"import forge\ndef reward(response): ...\n{call}")
    with pytest.raises(InputError, match="called by code that a run imports"):
        cell((project / "script.py").read_text())


def test_the_fingerprint_follows_code_and_captured_values_alone():
    source = """
import dataclasses, enum, torch
Kind = enum.Enum("Kind", ["A", "B"])
weights = torch.tensor([1.0, 2.0], dtype=torch.bfloat16)

@dataclasses.dataclass
class Rule:
    kind: Kind
    words: set

    def pays(self, text, bonus=3):
        return bonus * (text in self.words) + 4

rule = Rule(Kind.A, {0, 8})
reward = lambda response: rule.pays(response) * weights.sum()
"""
    edits = [("2.0", "2.5"), ("Kind.A", "Kind.B"), ("8}", "9}"), ("=3", "=5"), ("+ 4", "- 4"), ("sum", "max")]
    first, moved = cell(source), cell("\n\n" + source.replace("{0, 8})", "{8, 0})  # A comment."))
    assert [*first["rule"].words] != [*moved["rule"].words]
    assert fingerprint(first["reward"]) == fingerprint(first["reward"]) == fingerprint(moved["reward"])
    others = [cell(source.replace(*edit)) for edit in edits]
    assert len({fingerprint(one["reward"]) for one in (first, *others)}) == len(edits) + 1


def test_the_caller_imports_neither_monarch_nor_torch():
    check = "import forge, sys; light = {*sys.modules}; forge.train; print('forge.api' in light, *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert words[0] == "False" and not {"monarch", "torch", "datasets"} & {*words}
