"""MAST's scheduler is not public, so the same path runs on TorchX's local one."""

import os
import re
import sys

import psutil
import pytest

from forge.cluster.launchers import load_launcher
from forge.config.loading import build
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError
from tests.cluster.network import Network, namespaces_work
from tests.cluster.scheduled import controller
from tests.processes import alive, wait_until

pytest.importorskip("torchx")


def configured(**mast):
    return build(ProvisionerConfig, [("test", {"launcher": "mast", "mast": mast})])


@pytest.fixture
def login(tmp_path):
    if not namespaces_work():
        pytest.skip("needs network namespaces")
    with Network(tmp_path) as network:
        (hosts := tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{network.login.address} login\n")
        network.login.run(f"mount --bind {hosts} /etc/hosts")
        yield [*network.login.enter, "env", f"TMPDIR={tmp_path}"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "provisioner.mast.scheduler=mast_conda is not among TorchX's schedulers here"),
        ({"scheduler": "local_cwd", "scheduler_args": {"logdir": "a"}}, "logdir is not known; did you mean log_dir?"),
        ({"scheduler": "local_cwd", "scheduler_args": {"log_dir": 3}}, "log_dir, must be of type: str"),
        ({"scheduler": "local_cwd", "named_resource": "gpu.smal"}, "Did you mean `gpu.small`?"),
        ({"scheduler": "local_cwd", "named_resource": "gpu.small", "gpus": 2}, "set it or them"),
    ],
)
def test_a_bad_setting_or_an_absent_scheduler_is_named_before_anything_starts(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_launcher(configured(**settings))


def test_without_torchx_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchx", None)
    with pytest.raises(InputError, match=re.escape("forge-rl[mast]")):
        load_launcher(configured())


@pytest.mark.actors
def test_each_mesh_is_an_app_whose_workers_serve_actors_and_end_with_the_run(login, tmp_path):
    mast = {"scheduler": "local_cwd", "scheduler_args": {"log_dir": str(tmp_path / "logs")}, "cpus": 1}
    with controller(login, tmp_path / "$app_id", {"pair": 2, "single": 1}, True, launcher="mast", mast=mast) as run:
        facts = run.read("ready")
        assert facts["signals_kept"]
        logs = sorted(tmp_path.glob("logs/*/forge-*/*/*/stdout.log"))
        assert [log.parts[-3:-1] for log in logs] == [("pair", "0"), ("pair", "1"), ("single", "0")]
        assert all("serving a run" in log.read_text() for log in logs)
        processes = psutil.Process(run.process.pid).children(recursive=True)
        assert len({seen["pid"] for seen in facts["pair"] + facts["single"]} & {one.pid for one in processes}) == 3
        run.stop()
    wait_until(lambda: not any(alive(one.pid) for one in processes))


@pytest.mark.actors
def test_an_app_is_cancelled_while_it_starts_and_explained_if_it_fails(login, tmp_path):
    settings = {"launcher": "mast", "mast": {"scheduler": "local_cwd"}}
    with controller(login, tmp_path, {"policy": 1}, **settings) as run:
        run.read("said", "mesh policy: local_cwd://torchx/forge-policy")
        (worker,) = psutil.Process(run.process.pid).children()
        run.stop()
    assert not alive(worker.pid)

    # A worker refuses a cache that others can write to.
    (cache := tmp_path / f"forge-cache-{os.getuid()}-login").mkdir(exist_ok=True)
    cache.chmod(0o777)
    with controller(login, tmp_path, {"policy": 1}, **settings) as run:
        error = run.read("error")
    assert re.match(r"RunError: local_cwd://\S+ of the mesh policy ended \(FAILED\)", error)
    assert "others can write to it" in error
