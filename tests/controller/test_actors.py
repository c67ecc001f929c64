import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from monarch.actor import ActorError

from forge import Provisioner
from forge.cluster.hosts import Gpu, Host, HostAllocation, cores_near
from forge.controller.provisioner import allocations_in_use
from forge.controller.replica import ReplicaFailure
from forge.controller.restarts import Restarts
from forge.errors import InputError
from forge.planning.placement import place
from tests import tiny
from tests.controller.actors import Judge, Picky, Store, Untidy
from tests.processes import alive, listening_beyond_loopback, wait_until

pytestmark = pytest.mark.actors


def provisioned(body, **options):
    async def main():
        async with Provisioner(**options) as provisioner:
            try:
                await asyncio.wait_for(body(provisioner), 120)
            finally:
                pids.extend(process.pid for process in provisioner.processes)

    pids = []
    asyncio.run(main())
    assert pids and not any(map(alive, pids))


def test_a_service_routes_fans_out_and_keeps_sessions(tmp_path):
    async def body(_):
        judge = await Judge.options(num_replicas=3, threads=5).as_service("strict", farewell=tmp_path / "bye")
        pids = await judge.pid.fanout()
        assert len({*pids, os.getpid()}) == 4
        assert await judge.describe.route() == ("strict is set up", "5", "-1")
        assert Counter(await asyncio.gather(*(judge.pid.route(0.2) for _ in range(6)))) == dict.fromkeys(pids, 2)

        async with judge.session():
            (sticky,) = {await judge.pid.route() for _ in range(4)}
            slow = asyncio.ensure_future(judge.pid.route(2))
        await asyncio.sleep(0.1)
        assert {await judge.pid.route() for _ in range(4)} == set(pids) - {sticky}
        assert await slow == sticky

        with pytest.raises(ActorError, match="this request only"):
            await judge.fail.route()
        assert await judge.pid.fanout() == pids
        with pytest.raises(AttributeError, match="Judge has no endpoint scroe"):
            judge.scroe  # noqa: B018
        await judge.shutdown()
        assert (tmp_path / "bye").exists() and not any(map(alive, pids))

    provisioned(body, log_dir=tmp_path)
    assert "library noise" in "".join(path.read_text() for path in tmp_path.glob("Judge-*-0.log"))


@pytest.mark.skipif([*map(int, os.uname().release.split(".")[:2])] < [6, 15], reason="needs Linux 6.15")
def test_a_kill_is_named_also_if_it_came_while_monarch_was_checking_the_process():
    async def body(provisioner):
        pid = await (await Judge.options().as_service()).pid.route()
        os.kill(pid, signal.SIGSTOP)
        await asyncio.sleep(1.5)
        os.kill(pid, signal.SIGKILL)
        assert "sig=9" in str(await provisioner.failure())

    provisioned(body)


def test_a_dead_replica_is_named_gets_no_more_calls_and_takes_its_children_along():
    async def body(provisioner):
        judge = await Judge.options(num_replicas=2).as_service()
        (first, second), children = await judge.pid.fanout(), await judge.start_child.fanout()
        child, semaphore = children[1]
        assert semaphore.exists()
        os.kill(second, signal.SIGKILL)
        assert str(await provisioner.failure()).startswith("Judge replica 1 failed")
        assert [await judge.pid.route() for _ in range(3)] == [first] * 3
        wait_until(lambda: not alive(child) and not semaphore.exists(), 10)
        os.kill(first, signal.SIGKILL)
        with pytest.raises(ReplicaFailure, match="sig=9"):
            await judge.pid.route()
        with pytest.raises(ReplicaFailure, match="no healthy replica"):
            await judge.pid.route()

    provisioned(body)


def test_ranks_meet_on_loopback_and_one_ranks_error_comes_at_once():
    async def body(provisioner):
        store = await Store.options(procs=2).as_actor()
        assert list((await store.record.call()).values()) == [0, 1]
        assert (await provisioner.collect_metrics()).results() == {"count": 4, "mean": 0.75}
        assert list((await store.all_reduce.call()).values()) == [3, 3]
        assert not listening_beyond_loopback([process.pid for process in provisioner.processes])
        with pytest.raises(ValueError, match="use call"):
            await store.record.call_one()
        with pytest.raises(ActorError, match="rank 1 gave up"):
            await store.one_raises_one_waits.call()

    provisioned(body)


def test_a_rank_that_dies_as_it_starts_is_reported_before_the_others_are_cleared_away():
    async def body(provisioner):
        def tell(event):
            told.append((event.kind, first.stopped))

        told = []
        starting = asyncio.ensure_future(Store.options(procs=2, restarts=Restarts(tell=tell)).as_actor())
        while not provisioner.processes:
            await asyncio.sleep(0.01)
        first, pids = provisioner.replicas[0], [process.pid for process in provisioner.processes]
        os.kill(pids[0], signal.SIGKILL)
        store = await starting
        assert told == [("failed", False), ("restarted", True)] and not any(map(alive, pids))
        assert list((await store.all_reduce.call()).values()) == [3, 3]

    provisioned(body)


def test_bad_input_at_a_restart_is_the_failure_and_is_not_tried_again(tmp_path):
    async def body(provisioner):
        told = []
        await Picky.options(restarts=Restarts(tell=told.append)).as_actor(tmp_path / "changed")
        (tmp_path / "changed").touch()
        os.kill(provisioner.processes[0].pid, signal.SIGKILL)
        failure = await provisioner.failure()
        assert [event.kind for event in told] == ["failed"] and isinstance(failure.exception, InputError)

    provisioned(body)


def test_whoever_first_meets_a_failed_spawn_finds_a_failed_replica():
    async def main():
        async with Provisioner() as provisioner:
            await provisioner.spawn(
                "judge", allocations=[HostAllocation(replace(provisioner.own_host, python="/no/python"))]
            )
            await provisioner.collect_metrics()
            while not (failure := await provisioner.find_failure()):
                pass
            return failure

    assert str(asyncio.run(main())).startswith("judge failed: ")


def test_a_constructors_own_error_is_what_the_caller_sees():
    async def body(_):
        with pytest.raises(ReplicaFailure, match=r"(?s)Judge.*FileNotFoundError: no rubric") as caught:
            await Judge.options(num_replicas=2).as_service("broken")
        assert "monarch" not in str(caught.value)

    provisioned(body)


def test_an_error_in_teardown_is_raised_but_never_in_place_of_a_failed_start(tmp_path):
    async def body(_):
        with pytest.raises(ActorError, match=r"(?s)failed in setup.*no engine"):
            await Untidy.options(num_replicas=2).as_service(tmp_path / "two")
        only = await Untidy.options().as_actor(tmp_path / "one")
        with pytest.raises(ActorError, match=r"(?s)failed in teardown.*nothing to close"):
            await only.shutdown()

    provisioned(body)


def test_a_script_needs_no_provisioner_and_leaves_nothing_behind():
    script = """
import asyncio, os, sys
from forge import ForgeActor, endpoint

class Judge(ForgeActor):
    @endpoint
    async def score(self, x):
        return os.getpid(), 2 * x

async def main():
    judge = await Judge.options(procs=1, num_replicas=2, with_gpus=False).as_service()
    print(*await judge.score.route(21), "torch" in sys.modules)

asyncio.run(main())
"""
    pid, *rest = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert rest == ["42", "False"]
    wait_until(lambda: not alive(int(pid)))


def test_each_rank_is_bound_to_the_cores_near_its_gpu(tmp_path):
    (tmp_path / "local_cpulist").write_text("0-2,8,10-11\n")
    assert cores_near(tmp_path) == (0, 1, 2, 8, 10, 11) and cores_near(tmp_path / "hidden") == ()
    cores = sorted(os.sched_getaffinity(0))

    async def body(provisioner):
        gpus = (Gpu("0", "", 0, (cores[-1], 9999)), Gpu("1", "", 0, (cores[0],)), Gpu("2", "", 0))
        allocation = HostAllocation(replace(provisioner.own_host, gpus=gpus), ("0", "1", "2"))
        store = await Store.options(procs=3, allocations=[[allocation]]).as_actor()
        assert [bound for _, bound in (await store.surroundings.call()).values()] == [cores[-1:], cores[:1], cores]

    provisioned(body)


def test_one_pool_has_the_gpus_of_every_replica_whoever_placed_it():
    here = replace(Host.here(), gpus=tuple(Gpu(str(index), "", 80 << 30) for index in range(4)), packages=frozenset())

    async def start(**options):
        return await Judge.options(**{"with_gpus": True} | options).as_service()

    async def gpus(*services):
        return [gpu for service in services for *_, gpu in await service.describe.fanout()]

    async def body(outer):
        outer.own_host = here
        early = await start()
        async with Provisioner() as provisioner:  # As a run has its own.
            provisioner.own_host = here
            roles = place(tiny.config(), here).roles
            provisioner.reserve(allocation for role in roles.values() for allocation in role.all_allocations)
            restarts = Restarts(tell=lambda event: failed.set())
            own, trainer, policy = await asyncio.gather(
                start(),
                start(allocations=roles["trainer"].allocations, restarts=restarts),
                start(allocations=roles["policy"].allocations),
            )
            assert await gpus(early, trainer, policy, own) == ["0", "1", "2", "3"]

            await asyncio.gather(policy.shutdown(), own.shutdown())
            os.kill(await trainer.pid.route(), signal.SIGKILL)
            await failed.wait()
            assert await gpus(*await asyncio.gather(start(), start()), trainer) == ["2", "3", "1"]
        with pytest.raises(ReplicaFailure):
            await Judge.options(with_gpus=True).as_service("broken")
        assert allocations_in_use() == [HostAllocation(here, ("0",))]

    failed = asyncio.Event()
    provisioned(body)
