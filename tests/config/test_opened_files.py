"""A run reads one version of each file that the user's code opens as it is imported."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from forge.config import snapshot
from forge.config.user_code import load_callable
from forge.errors import InputError
from forge.run.inputs import InputDigests, take_snapshot
from forge.workers import WorkerLost, WorkerPool
from tests import tiny

REWARD = """
import os, pathlib
BONUS = int(open("rubric.txt").read()) if os.path.exists("rubric.txt") else 0
CACHE = pathlib.Path(__file__).with_name("cache.txt").read_text()
def f(action):
    if action == "append":
        with open("cache.txt", "a") as cache:
            cache.write("more")
    if action == "replace":
        pathlib.Path("cache.new").write_text("new")
        os.replace("cache.new", "cache.txt")
    return BONUS if action == "score" else os._exit(0)
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project/run/logs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", [*sys.path])


def begin(files):
    """The snapshot of a run of `reward.py`, as a role holds it."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    load_callable("reward.py:f", "the reward")
    taken = take_snapshot(tiny.config("rewards=[reward.py:f]", "output_dir=run"), ())
    return taken.with_logs(Path("run/logs").absolute())


def scores_after_a_restart(monkeypatch, taken, action, meanwhile=lambda: None):
    async def run():
        pool = WorkerPool(partial(load_callable, "reward.py:f", "the reward"), 1, 60, "timeout")
        try:
            await pool.start()
            meanwhile()
            with pytest.raises(WorkerLost):
                await pool.call("__call__", action)
            return await pool.call("__call__", "score")
        finally:
            await pool.close()

    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "_current", taken)
        return asyncio.run(run())


def changes_on_resume(taken):
    earlier, now = (InputDigests.of(one, {}, ()) for one in (taken, begin({})))
    return now.changes_since(earlier.without_written(Path("run")))


@pytest.mark.parametrize(
    ("change", "said"),
    [(lambda path: path.write_text("1000"), "has changed"), (Path.unlink, "is no longer used")],
    ids=["edited", "deleted"],
)
def test_a_changed_rubric_stops_a_restarted_worker_and_a_resume(monkeypatch, change, said):
    taken = begin({"reward.py": REWARD, "rubric.txt": "7", "cache.txt": ""})
    with pytest.raises(InputError, match=r"rubric\.txt has changed during the run"):
        scores_after_a_restart(monkeypatch, taken, "exit", partial(change, Path("rubric.txt")))
    assert changes_on_resume(taken) == [f"rubric.txt {said}"]


@pytest.mark.parametrize("action", ["append", "replace"])
def test_a_cache_that_the_code_writes_while_it_scores_is_no_input(monkeypatch, action):
    taken = begin({"reward.py": REWARD, "rubric.txt": "7", "cache.txt": ""})
    assert scores_after_a_restart(monkeypatch, taken, action) == 7
    assert Path("cache.txt").read_text() and not changes_on_resume(taken)


def test_only_the_users_own_inputs_count():
    reward = (
        "import configparser, sys, yaml, rubric_helper\n"
        "sys.path.append('site-packages')\n"
        "import some_library\n"
        "configparser.ConfigParser().read('settings.ini')\n"
        "some_library.load('tables/answers.csv')\n"
        "open('imports.log', 'a').close()\n"
        "for name in ('imports.log', '.env', 'run/status.json', '../scratch', '/proc/uptime', '/etc/passwd'):\n"
        "    open(name).close()\n"
        "open('site-packages/words.txt').close()\n"
        "def f(): return 1"
    )
    own = ["helper.txt", "settings.ini", "tables/answers.csv"]
    others = [".env", "run/status.json", "../scratch", "site-packages/words.txt", "pyproject.toml"]
    code = {
        "reward.py": reward,
        "rubric_helper.py": "open('helper.txt').close()",
        "site-packages/some_library.py": "def load(name): open(name).close()\nload('pyproject.toml')",
    }
    assert [*begin(code | dict.fromkeys(own + others, "")).opened.digests] == [*map(os.path.abspath, own)]
