"""A process that is given a snapshot runs the code that was read, whatever has become of the files."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from forge.errors import InputError
from forge.run.inputs import take_snapshot
from tests import tiny

VALUE = "VALUE = 'first'"
BY_LOCATION = """
import importlib.util, pathlib
def f():
    spec = importlib.util.spec_from_file_location("any", pathlib.Path(__file__).parent / "helper.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.VALUE
"""
BY_SEARCH_PATH = """
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
def f():
    import helper
    return helper.VALUE
"""
PROJECTS = {
    "a file": ("code/reward.py:f", {"code/reward.py": f"{VALUE}\ndef f(): return VALUE"}),
    "an import inside a function": (
        "code/reward.py:f",
        {
            "code/reward.py": "def f():\n from between import VALUE\n return VALUE",
            "code/between.py": "from helper import *",
            "code/helper.py": VALUE,
        },
    ),
    "a package": (
        "mine.rewards.exact:f",
        {
            "mine/__init__.py": "",
            "mine/rewards/__init__.py": "",
            "mine/rewards/exact.py": "def f():\n from .. import helper\n return helper.VALUE",
            "mine/helper.py": VALUE,
        },
    ),
    "a package with no __init__": (
        "mine.exact:f",
        {"mine/exact.py": "def f():\n import mine.helper\n return mine.helper.VALUE", "mine/helper.py": VALUE},
    ),
    "a computed name": (
        "code/reward.py:f",
        {
            "code/reward.py": "import importlib\ndef f(n=1): return importlib.import_module(f'graders.g{n}').VALUE",
            "code/graders/__init__.py": "",
            "code/graders/g1.py": VALUE,
        },
    ),
    "a loader of its own": ("code/reward.py:f", {"code/reward.py": BY_LOCATION, "code/helper.py": VALUE}),
    "a changed search path": ("code/reward.py:f", {"code/reward.py": BY_SEARCH_PATH, "lib/helper.py": VALUE}),
}
CALL = """
import pickle, sys
from forge.config import snapshot, user_code
print(snapshot.within(pickle.load(sys.stdin.buffer), lambda: user_code.load_callable(sys.argv[1], "the reward")()))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files, encoding="utf-8"):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode(encoding))


def snapshot_of(name):
    return take_snapshot(tiny.config(f"rewards=[{name}]"), ())


def call(name, snapshot):
    done = subprocess.run([sys.executable, "-P", "-c", CALL, name], input=pickle.dumps(snapshot), capture_output=True)
    return (done.stdout + done.stderr).decode().strip()


@pytest.mark.parametrize(("name", "files"), PROJECTS.values(), ids=PROJECTS)
def test_a_new_process_runs_the_first_version_after_an_edit_or_a_deletion(name, files):
    write(files)
    first = snapshot_of(name)
    assert first.files.keys() == {str(Path(file).absolute()) for file in files}
    write({file: text.replace("first", "second") for file, text in files.items()})
    assert (call(name, first), call(name, snapshot_of(name))) == ("first", "second")
    for folder in Path().iterdir():
        shutil.rmtree(folder)
    assert call(name, first) == "first"


@pytest.mark.parametrize(("name", "files"), PROJECTS.values(), ids=PROJECTS)
def test_a_new_process_runs_the_first_version_in_a_renamed_project(name, files, tmp_path, monkeypatch):
    (tmp_path / "above/project").mkdir(parents=True)
    monkeypatch.chdir("above/project")
    write(files)
    first = snapshot_of(name)
    (tmp_path / "above").rename(tmp_path / "renamed")
    write({file: text.replace("first", "second") for file, text in files.items()})
    assert call(name, first) == "first"
    for folder in Path().iterdir():
        shutil.rmtree(folder)
    assert call(name, first) == "first"


def test_a_worker_in_a_project_that_is_renamed_twice_keeps_the_code_and_finds_the_files_beside_it(monkeypatch):
    reward = (
        "import os, pathlib, mine\n"
        "NOTE = pathlib.Path(__file__).with_name('note.txt').read_text()\n"
        "def f():\n"
        "    os.rename('../second', '../third')\n"
        "    import helper, mine.inner\n"
        "    return NOTE, helper.VALUE, mine.inner.VALUE"
    )
    Path("first").mkdir()
    monkeypatch.chdir("first")
    write({"reward.py": reward, "note.txt": "note", "helper.py": VALUE, "mine/__init__.py": "", "mine/inner.py": VALUE})
    first = snapshot_of("reward.py:f")
    Path("../first").rename("../second")
    write({"helper.py": "VALUE = 2", "mine/inner.py": "VALUE = 2"})
    as_a_worker = [sys.executable, "-c", CALL, "reward.py:f"]  # It searches its working folder first.
    assert subprocess.check_output(as_a_worker, input=pickle.dumps(first)) == b"('note', 'first', 'first')\n"


def test_the_data_is_followed_into_a_renamed_project(monkeypatch):
    write({"project/data.jsonl": '{"prompt": "a"}'})
    monkeypatch.chdir("project")
    (data,) = take_snapshot(tiny.config("dataset.path=data.jsonl"), ()).data
    Path("../project").rename("../renamed")
    data.require_same("data.jsonl", [str(Path("data.jsonl").absolute())])
    write({"data.jsonl": '{"prompt": "other"}'})
    with pytest.raises(InputError, match=r"renamed/data\.jsonl has changed"):
        data.require_unchanged("data.jsonl")


def test_a_link_that_is_pointed_elsewhere_changes_nothing():
    write({"v1/reward.py": "def f(): return 1", "v2/reward.py": "def f(): return 2"})
    Path("latest").symlink_to("v1")
    first = snapshot_of("latest/reward.py:f")
    Path("latest").unlink()
    Path("latest").symlink_to("v2")
    assert call("latest/reward.py:f", first) == "1"


@pytest.mark.parametrize(("encoding", "head"), [("utf-8-sig", "\r\n"), ("latin-1", "# coding: latin-1\n")])
def test_a_traceback_shows_the_line_that_ran(encoding, head):
    write({"reward.py": f"{head}def f(): return 1 / 0  # é\r\n"}, encoding)
    first = snapshot_of("reward.py:f")
    write({"reward.py": "\ndef f(): return 1"})
    program = CALL.replace("print(", "import traceback; sys.excepthook = traceback.print_exception; print(")
    done = subprocess.run(
        [sys.executable, "-c", program, "reward.py:f"], input=pickle.dumps(first), capture_output=True
    )
    assert "return 1 / 0  # é" in done.stderr.decode()


def test_libraries_and_files_that_nothing_imports_are_left_out():
    write({"reward.py": "import json, yaml, forge.errors, missing\nfrom os import path", "plot.py": ""})
    assert [*snapshot_of("reward.py:f").files] == [str(Path("reward.py").absolute())]


def test_the_running_program_is_no_part_of_a_reward_that_imports_multiprocessing():
    listing = (
        "from pathlib import Path\n"
        "import sys\n"
        "from forge.config import user_code\n"
        "for name in [name for name in sys.modules if name.startswith(('multiprocessing', '__mp_main__'))]:\n"
        "    del sys.modules[name]\n"
        "user_code.load_callable('reward.py:f', 'the reward')\n"
        "print(*user_code.read_user_modules([Path('reward.py').resolve()], []))"
    )
    write({"reward.py": "import multiprocessing\ndef f(): return 1", "program.py": listing})
    assert subprocess.check_output([sys.executable, "program.py"], text=True).split() == [f"{Path.cwd()}/reward.py"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_rewards_child_process_runs_the_first_version(method):
    reward = (
        "import concurrent.futures, multiprocessing, helper\n"
        "def f():\n"
        f"    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:\n"
        "        return pool.submit(helper.value).result()"
    )
    write({"code/reward.py": reward, "code/helper.py": "def value(): return 'first'"})
    first = snapshot_of("code/reward.py:f")
    write({"code/helper.py": "def value(): return 'second'"})
    assert call("code/reward.py:f", first) == "first"
