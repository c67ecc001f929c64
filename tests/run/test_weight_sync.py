"""The choice of a channel, the RDMA probe, and whole runs over each channel."""

import asyncio
import os
import socket
from dataclasses import replace

import pytest

from forge import Provisioner
from forge.actors.rdma_probe import probe_rdma
from forge.cluster.hosts import OPTIONAL_PACKAGES, Host, HostAllocation, rdma_nics
from forge.errors import InputError, RunError
from forge.planning.placement import choose_channel
from forge.run.weight_sync import WeightSync
from forge.weights.channel import ChannelSpec
from tests import tiny
from tests.processes import listening_beyond_loopback
from tests.run.command import Command

RDMA, HOSTMESH = "TORCHSTORE_RDMA_ENABLED", "MONARCH_HOSTMESH_V1"
HOSTS = {
    "nic": Host("nic", 8, rdma=True),
    "nic2": Host("nic2", 8, rdma=True),
    "plain": Host("plain", 8),
    "bare": Host("bare", 8, packages=OPTIONAL_PACKAGES - {"torchstore"}),
}


@pytest.fixture(autouse=True)
def no_flags(monkeypatch):
    monkeypatch.delenv(RDMA, raising=False)
    monkeypatch.delenv(HOSTMESH, raising=False)


def choose(policy, *overrides):
    return choose_channel(tiny.config(*overrides), [HostAllocation(HOSTS["nic"])], [HostAllocation(HOSTS[policy])])


@pytest.mark.parametrize(
    ("flag", "transport", "policy", "expected", "said"),
    [
        ("", "auto", "nic", ("shared_memory", False), "on one host"),
        ("", "auto", "nic2", ("torchstore", True), "over RDMABuffer"),
        ("", "auto", "plain", ("torchstore", False), "no RDMA NIC on plain"),
        ("", "auto", "bare", ("dcp", False), "no TorchStore on bare"),
        ("1", "auto", "nic", ("torchstore", True), f"{RDMA}=1"),
        ("1", "auto", "plain", ("torchstore", True), "RDMABuffer goes over TCP"),
        ("1", "dcp", "nic2", ("dcp", False), "as configured"),
        ("0", "auto", "nic", ("shared_memory", False), "on one host"),
        ("0", "auto", "nic2", ("dcp", False), f"{RDMA}=0"),
        ("0", "torchstore", "nic2", ("torchstore", False), "rules out RDMA"),
    ],
)
def test_the_channel_follows_the_hosts_and_the_flag_and_says_why(monkeypatch, flag, transport, policy, expected, said):
    monkeypatch.setenv(RDMA, flag)
    spec, why = choose(policy, f"weight_sync.transport={transport}")
    assert (spec.transport, spec.rdma) == expected and said in why and not spec.one_volume


def test_the_older_host_mesh_has_one_volume_and_unused_deltas_are_mentioned(monkeypatch):
    monkeypatch.setenv(HOSTMESH, "0")
    spec, why = choose("nic2", "weight_sync.delta=true")
    assert spec.one_volume and spec.delta and f"{HOSTMESH}=0" in why
    assert "delta has no effect" in choose("nic", "weight_sync.delta=true")[1]


def test_a_channel_that_cannot_work_is_refused(monkeypatch):
    with pytest.raises(InputError, match="on one host, but they are on nic, plain"):
        choose("plain", "weight_sync.transport=shared_memory")
    monkeypatch.setenv(RDMA, "1")
    with pytest.raises(InputError, match="not on bare: pip install"):
        choose("bare")


@pytest.mark.actors
@pytest.mark.skipif(bool(rdma_nics()), reason="needs a host without a NIC")
def test_a_host_that_claims_rdma_and_fails_the_probe_falls_back_unless_it_was_demanded(monkeypatch, tmp_path):
    async def main():
        async with Provisioner() as provisioner:
            own, warnings = provisioner.own_host, []
            assert await probe_rdma(provisioner, [own], [own]) is None  # Over Monarch's TCP.
            hosts, spec = [replace(own, rdma=True)], ChannelSpec("torchstore", rdma=True)
            unset, demanded = (WeightSync(provisioner, spec, tmp_path, hosts, 1, hosts, warnings.append) for _ in "12")
            await unset._probe()
            (warning,) = warnings
            assert not unset.channel.rdma and f"over RPC, as {own.name} fails the RDMA probe" in warning
            monkeypatch.setenv(RDMA, "1")
            with pytest.raises(RunError, match=f"{RDMA}=1, but {own.name} fails the RDMA probe: it lists a NIC"):
                await demanded._probe()

    asyncio.run(main())


def on_policy(config, folder, transport, delta, flags):
    # In bfloat16 and at this rate some weights change in each step, and most do not.
    settings = ("max_policy_age=0", "loss.beta=0", "trainer.dtype=bfloat16", "trainer.optimizer.lr=1e-4")
    settings += ("export_dtype=float32",)
    channel = (f"weight_sync.transport={transport}", f"weight_sync.delta={delta}")
    return Command(config, folder, *settings, *channel, env={"CUDA_VISIBLE_DEVICES": ""} | flags).finish()


@pytest.fixture(scope="module")
def over_shared_memory(config, tmp_path_factory):
    return on_policy(config, tmp_path_factory.mktemp("run"), "shared_memory", False, {})


@pytest.mark.actors
@pytest.mark.parametrize(
    ("transport", "delta", "flags"),
    [
        ("auto", True, {RDMA: "1", HOSTMESH: "1"}),
        *(
            pytest.param(*case, marks=pytest.mark.large)
            for case in [
                ("auto", False, {RDMA: "1", HOSTMESH: "0"}),
                ("dcp", False, {}),
                ("dcp", True, {}),
                ("torchstore", True, {RDMA: "0"}),
                ("torchstore", False, {RDMA: "0", HOSTMESH: "0"}),
                ("shared_memory", True, {}),
            ]
        ),
    ],
)
def test_every_channel_gives_the_same_run_bit_for_bit(config, tmp_path, over_shared_memory, transport, delta, flags):
    first, second = over_shared_memory, on_policy(config, tmp_path, transport, delta, flags)
    assert first.episodes() == second.episodes() and first.episodes("eval") == second.episodes("eval")
    assert len({(run.folder / "model/model.safetensors").read_bytes() for run in (first, second)}) == 1
    whole, *later = (row["weight_sync/bytes"] for row in second.metrics())
    if delta and transport != "shared_memory":
        assert 0.05 * whole < min(later) < 0.7 * whole
    else:
        assert set(later) == {whole}
    assert ("over RDMABuffer" in second.out) == (transport == "auto") and not (tmp_path / ".weight_sync").exists()


# Each version is held back until the next step has trained, so a run without the overlap would stall.
HELD_BACK = """
import asyncio
from apps.grpo import main
from forge.run.weight_sync import WeightSync

pushes, push, update = 0, WeightSync.push, WeightSync.update

async def counted(self):
    global pushes
    pushes += 1
    return await push(self)

async def late(self, snapshot):
    while 0 < snapshot.version < 6 and pushes < snapshot.version + 2:
        await asyncio.sleep(0.01)
    await update(self, snapshot)

WeightSync.push, WeightSync.update = counted, late
main.launch(main.grpo)
"""


@pytest.mark.actors
def test_the_next_step_trains_while_weights_travel_and_every_row_and_evaluation_is_its_own_steps(config, tmp_path):
    overrides = ("steps=6", "eval.every=1", "loss.beta=0", "services.policy.num_replicas=2", "stall_timeout_s=200")
    with Command(config, tmp_path, *overrides, program=("-c", HELD_BACK), env={RDMA: "1"}) as run:
        run.wait_for_step(1)
        # A listener on loopback, so that the check has something to see.
        with socket.create_server(("127.0.0.1", 0)):
            assert not listening_beyond_loopback([os.getpid(), *run.pids()])
        run.finish()
    evaluated = run.episodes("eval")
    assert {(e["step"], version) for e in evaluated for version in e["policy_versions"]} == {(n, n) for n in range(7)}
    rows = run.metrics()
    assert [row["step"] for row in rows] == [*range(7)]
    for row in rows[1:]:
        assert (row["rl_trainer/count_training_steps"], row["policy/update_weights/count_weight_updates"]) == (1, 2)
        assert row["weight_sync/fetched_bytes"] == row["weight_sync/bytes"] == rows[0]["weight_sync/bytes"]
        assert "eval/avg_reward" in row
        for timer in ("main_perf/continuous_training", "rl_trainer_perf/step", "rl_trainer_perf/push_weights"):
            assert row[f"{timer}/total_duration_avg_s"] == row[f"{timer}/total_duration_max_s"]
