"""Scaling with light actors in the policy's place. tests/cluster scales a whole run."""

import asyncio
import json
import os
import socket
import stat
import subprocess
from contextlib import aclosing

import pytest

from forge import Provisioner
from forge.cli import main
from forge.cluster.hosts import HostAllocation
from forge.controller.provisioner import allocations_in_use
from forge.controller.restarts import Restarts
from forge.errors import InputError, RunError
from forge.observability import metrics
from forge.planning import placement
from forge.run import control_channel
from forge.run.scaling import Scaler
from tests import tiny
from tests.controller.actors import Judge
from tests.planning.test_placement import host, place
from tests.processes import alive


def more(placed, wanted, hosts=None, per_host=None):
    own = placed.roles["policy"].all_allocations
    in_use = [allocation for role in placed.roles.values() for allocation in role.all_allocations]
    allocations = placement.more_policy_allocations(placed, hosts or [own[0].host], own, in_use, per_host, wanted)
    return [f"{allocation.host.name}:{''.join(allocation.gpu_ids)}" for allocation in allocations]


def test_new_replicas_take_the_least_used_gpus_and_never_crowd_a_vllm_that_owns_its_own():
    assert more(place(5, "policy.engine=torch"), 4) == ["here:3", "here:4", "here:0", "here:1"]
    assert more(place(5), 4) == ["here:3", "here:4"]
    assert more(place(7, "services.policy.procs=2"), 2) == ["here:45"]
    assert more(place(1), 2) == ["here:0", "here:0"]
    assert more(place(0), 2) == ["here:", "here:"]


def test_new_replicas_spread_over_hosts_up_to_the_limit_and_an_unfit_host_is_refused():
    config = tiny.config("services.policy={hosts: 1, num_replicas: 3, replicas_per_host: 2}")
    hosts = [host("a", 4), host("b", 4)]
    placed = placement.place(config, host("here", 1), {"policy": hosts})
    assert more(placed, 9, [*hosts, host("c", 4), host("bare", 0)], per_host=2) == ["c:0", "b:1", "c:1"]
    placement.check_new_host(placed, host("c", 4))
    with pytest.raises(InputError, match="c lacks vllm"):
        placement.check_new_host(placed, host("c", 4, missing=["vllm"]))
    with pytest.raises(InputError, match="c has 0 GPUs, and a replica needs 1"):
        placement.check_new_host(placed, host("c", 0))


def test_a_gpu_role_beside_the_controller_is_warned_of_a_mesh_on_the_same_machine():
    def notices(mesh_host):
        metrics.drain()
        placement.place(tiny.config("services.policy.hosts=1"), host("node1", 2), {"policy": [host(mesh_host, 2)]})
        return metrics.drain().notices

    (text,) = notices("node1:4000")
    assert text.startswith("trainer, beside the controller, may take the same GPUs of node1 as policy")
    assert not notices("node10:4000")


def test_the_command_says_when_the_target_is_bad_or_the_run_is_not_live(tmp_path, capsys):
    def refused(status, message, target="policy=2"):
        assert main(["scale", str(tmp_path), target]) == status
        assert message in capsys.readouterr().err

    for target in ("policy=0", "policy=-1", "policy=two", "policy=1.5", "trainer=2", "3"):
        refused(2, f"{target} must be policy=N", target)
    refused(2, "is not a run's output_dir")
    (tmp_path / "status.json").write_text('{"state": "finished"}')
    refused(1, "is not live: it has finished")

    # As `kill -9` leaves it.
    (tmp_path / "status.json").write_text('{"state": "running"}')
    (folder := tmp_path / control_channel.FOLDER).mkdir()
    (dead := subprocess.Popen(["true"])).wait()
    (folder / "pulse").write_text(json.dumps({"host": socket.gethostname(), "pid": dead.pid}))
    refused(1, "is not live: its controller does not answer")
    assert os.listdir(folder) == ["pulse"]


@pytest.mark.skipif(os.getuid() != 0, reason="needs to give files to another user")
def test_both_ends_refuse_anyone_but_the_owner(tmp_path):
    async def check():
        async def handle(request):
            return "done"

        box, folder = control_channel.ControlChannel(tmp_path), tmp_path / control_channel.FOLDER
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        (folder / "1.request").write_text("{}"), (folder / "2.request").write_text("{}")
        os.chown(folder / "1.request", 4321, -1)
        serving = asyncio.create_task(box.serve(handle))
        while not (folder / "2.reply").exists():
            await asyncio.sleep(0.02)
        serving.cancel()
        return [json.loads((folder / f"{number}.reply").read_text()) for number in (1, 2)]

    theirs, own = asyncio.run(asyncio.wait_for(check(), 30))
    assert theirs["error"] == "the request is not from the run's owner" and own == {"result": "done"}
    (tmp_path / "status.json").touch()
    os.chown(tmp_path / control_channel.FOLDER, 4321, -1)
    with pytest.raises(InputError, match="only the owner"):
        control_channel.ask(tmp_path, {"policy": 2}, print)


@pytest.mark.actors
def test_replicas_join_and_drain_with_no_call_made_twice_and_one_that_cannot_start_ends_nothing(tmp_path):
    faults, told = [], []
    (tmp_path / "status.json").write_text("{}")

    def scale(number):
        return asyncio.ensure_future(asyncio.to_thread(control_channel.ask, tmp_path, {"policy": number}, told.append))

    async def prepare(replica):
        if replica.index == 2:
            await replica.call("fail")

    async def check():
        config = tiny.config("policy.engine=torch")
        async with Provisioner(tmp_path) as provisioner:
            provisioner.own_host = provisioner.cluster.own_host = host("here", 4)
            async with aclosing(Scaler(config, tmp_path, provisioner.cluster, print)) as scaler:
                early = scale(3)
                options = Judge.options(with_gpus=True, restarts=Restarts(tell=faults.append), prepare=prepare)
                judge, _ = await asyncio.gather(options.as_service(), Judge.options(with_gpus=True).as_actor())
                while not told:
                    await asyncio.sleep(0.05)
                assert told == ["the run is still starting"]
                scaler.connect(placement.place(config, provisioner.own_host), judge)
                with pytest.raises(RunError, match=r"(?s)replica 2 failed.*this request only.*policy has 2 replicas$"):
                    await early
                first, second = await judge.pid.fanout()
                assert [gpu for *_, gpu in await judge.describe.fanout()] == ["0", "2"]  # The user's actor has 1.

                calls = asyncio.gather(*(judge.pid.route(2.5) for _ in range(2)))
                assert await scale(1) == "policy has 1 replica"
                assert calls.done() and sorted(calls.result()) == sorted([first, second])
                assert await judge.pid.fanout() == [first] and not alive(second)
                assert judge.replica_set.allocations == {0: [HostAllocation(provisioner.own_host, ("0",))]}
                assert sorted(allocation.gpu_ids for allocation in allocations_in_use()) == [("0",), ("1",)]
                with pytest.raises(InputError, match="policy=0 must be"):
                    await scale(0)
                assert not faults and not await provisioner.find_failure()
            with pytest.raises(RunError, match="is not live"):
                await scale(2)

    asyncio.run(asyncio.wait_for(check(), 200))
