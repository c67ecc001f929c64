"""Real workers and a real controller, each in a network namespace of its own."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import forge
from apps.grpo.main import ALGORITHM
from forge.cli import main
from forge.cluster import lease
from forge.cluster.hosts import Host
from forge.cluster.launchers import MeshRequest, load_launcher
from forge.cluster.lease import Wire
from forge.cluster.tls import Authority
from forge.config.keys import validate
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError
from forge.run.preflight import preflight
from tests import tiny
from tests.cluster.network import Network, namespaces_work
from tests.processes import alive, pause, wait_until
from tests.run.command import Command, tiny_config

# Prints whether a server goes on listening to a client that has no certificate.
STRANGER = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
host, port = sys.argv[1].split(":")
with context.wrap_socket(socket.create_connection((host, port), timeout=5)) as connection:
    try:
        print("answered" if connection.recv(1) else "refused")
    except TimeoutError:
        print("admitted")
    except OSError:
        print("refused")
"""


@pytest.fixture
def network(tmp_path):
    if not namespaces_work():
        pytest.skip("needs network namespaces")
    with Network(tmp_path) as network:
        yield network


@contextmanager
def controller(network, job, settings):
    command = [sys.executable, "-m", "tests.cluster.controller", job, network.folder, json.dumps(settings)]
    with subprocess.Popen([*network.login.enter, *command], stdout=subprocess.PIPE) as process:
        try:
            yield process, lambda: json.loads(process.stdout.readline())
        finally:
            process.kill()


def gone(facts):
    return not any(map(alive, [*facts["children"], *(pid for _, pid in facts["pids"])]))


@pytest.mark.actors
def test_ranks_span_hosts_behind_tls_and_go_with_their_controller_or_its_link(network):
    first, second = network.machine("first"), network.machine("second")
    network.worker(first), network.worker(second, "--listen=0.0.0.0:4000")
    settings = {"workers": {"pair": [first.address, f"{second.address}:4000"]}, "authority": str(network.authority)}

    with controller(network, "hold", settings | {"env": {"NCCL_PXN_DISABLE": "1"}}) as (process, read):
        facts = read()
        expected = [["first", "0", "0"], ["first", "1", "1"], ["second", "2", "0"], ["second", "3", "1"]]
        assert [[host, rank, local] for host, _, rank, local, _, _ in facts["seen"]] == expected
        assert all(flag == "1" and f"-{host}/" in cache for host, *_, flag, cache in facts["seen"])
        assert facts["total"] == [10] * 4
        assert [host for host, _ in facts["pids"][4:]] in (["first", "second"], ["second", "first"])
        for address in (f"{second.address}:4000", facts["urls"][0].removeprefix("tls://")):
            answer = subprocess.check_output([*network.login.enter, sys.executable, "-c", STRANGER, address], text=True)
            assert answer == "refused\n"
        process.kill()
        wait_until(lambda: gone(facts), 30)

    # The same workers serve the next run. Its host vanishes, with no word to anyone.
    with controller(network, "hold", settings) as (process, read):
        facts = read()
        network.login.run("ip link set dev second down")
        wait_until(lambda: not any(alive(pid) for host, pid in facts["pids"] if host == "second"), 30)
        assert " failed: " in read()["failure"]
        wait_until(lambda: gone(facts), 30)


@pytest.mark.actors
def test_hosts_outlast_a_pause_of_everything_and_a_process_that_alone_freezes_there_is_noticed(network):
    machines = network.machine("first"), network.machine("second")
    workers = [network.worker(machine) for machine in machines]
    settings = {"workers": {"pair": [machine.address for machine in machines]}, "authority": str(network.authority)}
    with controller(network, "hold", settings) as (process, read):
        facts = read()
        heads = [psutil.Process(one.pid) for one in (process, *workers)]
        pause([one.pid for head in heads for one in (head, *head.children(recursive=True))], 65)
        os.kill(facts["pids"][-1][1], signal.SIGSTOP)
        assert re.fullmatch(r"Judge.* failed: its process has been frozen for 15 s", read()["failure"])
        wait_until(lambda: gone(facts), 30)


@pytest.mark.actors
def test_plain_tcp_is_there_by_name_and_each_unfit_host_is_named(network):
    plain, secure, other, apart = map(network.machine, ("plain", "secure", "other", "apart"))
    workers = [network.worker(plain, "--transport=tcp", f"--listen=0.0.0.0:{port}") for port in (4000, 4001)]
    network.worker(secure)
    shutil.copytree(Path(forge.__file__).parent, network.folder / "source" / "forge")
    (network.folder / "source" / "forge" / "newer.py").write_text("STEPS = 1\n")
    network.worker(other, env=os.environ | {"PYTHONPATH": str(network.folder / "source")})
    (data := network.folder / "data").mkdir()
    (data / "rewards.py").write_text("new"), (data / "rows.jsonl").write_text("{}")
    apart.run(f"mount -t tmpfs tmpfs {data}; printf old > {data}/rewards.py")
    network.worker(apart)

    def at(address, **settings):
        return {"workers": {"one": address}, "authority": str(network.authority), **settings}

    cases = {
        "cannot be reached (Connection refused)": at(f"{secure.address}:9"),
        "cannot be reached (No route to host)": at("10.77.0.99:26600"),
        "has another TLS authority": at(f"{secure.address}:26600", authority=str(network.folder / "another.pem")),
        "hung up; it may demand TLS": at(f"{secure.address}:26600", transport="tcp"),
        "does not speak TLS": at(f"{plain.address}:4000"),
        "has Forge 0.": at(f"{other.address}:26600"),
        f"has another {data}/rewards.py": at(f"{apart.address}:26600", shared=[f"{data}/rewards.py"]),
        f"cannot read {data}/rows.jsonl": at(f"{apart.address}:26600", shared=[f"{data}/rows.jsonl"]),
        "is in use by a run on 10.77.0.1": at(f"{plain.address}:4001", transport="tcp"),
    }
    pair = {"workers": {"pair": [f"{plain.address}:4000", f"{plain.address}:4001"]}, "transport": "tcp"}
    with controller(network, "hold", pair) as (_, read):
        facts = read()
        assert all(url.startswith("tcp://") for url in facts["urls"])
        with controller(network, "attempt", cases) as (_, read_refusals):
            for cause, message in read_refusals().items():
                assert message.startswith(f"the host {cases[cause]['workers']['one']} of the mesh one {cause}")
        workers[1].kill()
        assert " failed: " in read()["failure"]
        wait_until(lambda: gone(facts), 30)


@pytest.mark.actors
def test_grpo_trains_across_hosts_through_rdma_buffers_and_then_scales_and_loses_them(network, model_folder):
    machines = [network.machine(name) for name in ("train0", "train1", "sample0", "sample1", "spare")]
    workers = {machine.name: network.worker(machine) for machine in machines}
    addresses = [machine.address for machine in machines]
    cluster = {"launcher": "attach", "workers": {"trainer": addresses[:2], "policy": addresses[2:]}}
    overrides = [f"provisioner={json.dumps(cluster)}", f"provisioner.authority={network.authority}", "loss.beta=0"]
    overrides += ["actors.trainer.hosts=2", "services.policy={hosts: 1, num_replicas: 2}", "max_policy_age=0"]
    overrides += ["steps=100000", "eval.every=0", "checkpoint.every=0"]
    flags = {"TORCHSTORE_RDMA_ENABLED": "1", "MONARCH_HOSTMESH_V1": "1"}
    config = tiny_config(network.folder, model_folder())

    def hosts(role):
        return sorted(process["host"] for process in run.status()["processes"] if process["role"] == role)

    def go_on():
        run.wait_for_step(run.status()["step"] + 2)

    with Command(config, network.folder / "run", *overrides, env=flags, enter=network.login.enter) as run:
        run.wait_for_step(5)
        processes = run.status()["processes"]
        assert hosts("trainer") == hosts("storage_volume") == ["train0", "train1"]
        assert hosts("policy") == ["sample0", "sample1"]

        # Side by side, as each start takes long: a killed replica comes back on its host, and a spare host joins.
        os.kill(run.pid("policy", replica=1), signal.SIGKILL)
        assert main(["scale", str(run.folder), "policy=3"]) == 0
        wait_until(lambda: run.faults("restarted"), 300)
        go_on()
        assert hosts("policy") == ["sample0", "sample1", "spare"]
        processes += run.status()["processes"]
        assert main(["scale", str(run.folder), "policy=4"]) == 2

        added = run.pid("policy", replica=2)
        assert main(["scale", str(run.folder), "policy=2"]) == 0
        assert hosts("policy") == ["sample0", "sample1"] and not alive(added)
        wait_until(lambda: "the run has gone" in (network.folder / "worker4.log").read_text())

        workers["sample0"].kill()
        (dropped,) = wait_until(lambda: run.faults("dropped"), 60)
        assert dropped["text"].startswith("the host sample0 is lost") and hosts("policy") == ["sample1"]
        go_on()
        workers["sample1"].kill()
        run.finish(1, timeout_s=120)

    status = run.status()
    assert run.err.startswith("error: the host sample1 is lost") and status["error"] == run.err.strip()
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == [f"step_{status['step']}"]
    assert "RDMABuffer" in run.out and "workers.policy lists only 3" in run.out
    wait_until(lambda: not any(alive(process["pid"]) for process in processes))
    # The policy computes what the trainer does at every step, so each version arrived whole, at new replicas too.
    rows = run.metrics()[1:]
    assert [row["step"] for row in rows] == list(range(1, status["step"] + 1))
    assert all(row["rl_trainer/gen_kl_error"] < 1e-6 for row in rows)
    assert all(row["rl_trainer/grad_norm"] > 1e-6 for row in rows[:5])
    groups = Counter((episode["step"], episode["group"]) for episode in run.episodes())
    assert groups == {(row["step"], group): 4 for row in rows for group in range(3)}
    assert all(set(episode["policy_versions"]) == {episode["step"] - 1} for episode in run.episodes())


def test_a_worker_that_is_connected_but_frozen_counts_as_lost(monkeypatch):
    monkeypatch.setattr(lease, "_SILENCE_S", 0.1)

    async def check():
        with socket.create_server(("127.0.0.1", 0)) as frozen:
            held, lost = lease.Lease(Wire(*await asyncio.open_connection(*frozen.getsockname())), Host("h", 1)), []
            held.on_loss = lambda: lost.append(True)
            assert held.is_held
            await held.end([])
            assert lost and not held.is_held

    asyncio.run(asyncio.wait_for(check(), 30))


@pytest.mark.actors
def test_a_host_whose_monarch_never_answers_is_named():
    program = """
import asyncio, socket
from forge.config.schema import ProvisionerConfig
from forge.cluster import cluster, monarch_setup
from forge.cluster.hosts import Host

cluster._ATTACH_S = 1
monarch_setup.keep_exit_status()
with socket.create_server(("127.0.0.1", 0)) as silent:
    host = Host("far", 1, url=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    asyncio.run(cluster.Cluster(ProvisionerConfig(), None, print, print).host_mesh([host]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert "RunError: the workers of far answer, but Monarch at tcp://127.0.0.1:" in done.stderr


def test_a_mesh_grows_to_the_spare_worker_that_was_tried_longest_ago(tmp_path):
    config = ProvisionerConfig("attach", {"policy": ["a:1", "b:1", "c:1"]})
    launcher = load_launcher(config)

    def start(held):
        return asyncio.run(launcher.start(MeshRequest("policy", 1, tmp_path, config, print, held)))

    assert start(None) == ["a:1"]
    assert [start(("a:1",)) for _ in range(3)] == [["b:1"], ["c:1"], ["b:1"]]
    assert start(("b:1", "c:1")) == ["a:1"]


def test_the_authority_is_made_once_and_only_its_owner_may_read_it(tmp_path):
    path = tmp_path / "new" / "authority.pem"
    assert Authority(str(path)).certificate == Authority(str(path)).certificate
    assert [stat.S_IMODE(part.stat().st_mode) for part in (path, path.parent)] == [0o600, 0o700]
    path.chmod(0o640)
    with pytest.raises(InputError, match="chmod 600"):
        Authority(str(path))
    path.write_text("my notes")
    with pytest.raises(InputError, match="not a TLS authority"):
        Authority(str(path))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["provisioner.launcher=slrum"], "slrum is not known; did you mean slurm"),
        ([], "no role asks for hosts"),
        (
            ["services.policy={hosts: 1, num_replicas: 2}"],
            "policy needs 2 hosts, and provisioner.workers.policy lists 1",
        ),
        (["services.policy.hosts=1", "provisioner.workers.policy=[a, 'a:26600']"], "lists a host twice"),
        (["services.policy.hosts=1", "provisioner.workers.policy=['tcp://a:1']"], "is not an address"),
        (["services.policy.hosts=2"], "hosts=2 must be null or 1"),
        (["provisioner.env.RANK=3"], "provisioner.env.RANK"),
    ],
)
def test_a_wrong_cluster_is_refused_before_any_host_is_asked(overrides, message):
    with pytest.raises(InputError, match=message):
        validate(config := tiny.config("provisioner.launcher=attach", "provisioner.workers.policy=[a]", *overrides))
        preflight(config, ALGORITHM)


def test_a_package_adds_a_launcher_by_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "cloudy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cloudy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[forge.launchers]\ncloudy = cloudy:Launcher\n")
    (tmp_path / "cloudy.py").write_text(
        "class Launcher:\n"
        "    def __init__(self, config): self.region = config.options['region']\n"
        "    def check(self, sizes): raise LookupError(f'{self.region} has no room for {sizes}')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LookupError, match=r"north has no room for \{'trainer': 3\}"):
        preflight(
            tiny.config("provisioner={launcher: cloudy, options: {region: north}}", "actors.trainer.hosts=3"), ALGORITHM
        )
