"""One suite for every channel, between real processes: two trainer ranks, and three replicas on two hosts."""

import asyncio
import math
from dataclasses import replace

import psutil
import pytest
from monarch.actor import ActorError

from forge import Provisioner
from forge.cluster.hosts import HostAllocation, usable_gpus
from forge.errors import RunError
from forge.run.weight_sync import WeightSync
from forge.weights.channel import ChannelSpec
from tests.weights.ends import SHAPES, Receiver, Sender

pytestmark = pytest.mark.actors

VERSION_BYTES = 4 * sum(map(math.prod, SHAPES.values()))
CHANNELS = {
    "shared_memory": ChannelSpec("shared_memory"),
    "cuda_ipc": ChannelSpec("shared_memory", on_gpu=True),
    "dcp": ChannelSpec("dcp"),
    "rpc": ChannelSpec("torchstore"),
    "rdma": ChannelSpec("torchstore", rdma=True),
    "rpc_one_volume": ChannelSpec("torchstore", one_volume=True),
    "rdma_one_volume": ChannelSpec("torchstore", rdma=True, one_volume=True),
}


class Bench:
    def __init__(self, runner):
        self.run = runner.run
        self.provisioner = self.run(Provisioner().__aenter__())
        self.hosts = [replace(self.provisioner.own_host, name=name, rdma=False) for name in "aab"]
        allocations = [[HostAllocation(host, tuple(gpu.id for gpu in host.gpus[:1]))] for host in self.hosts]

        async def start():
            return await asyncio.gather(
                Sender.options(procs=2, with_gpus=bool(usable_gpus())).as_actor(),
                Receiver.options(allocations=allocations).as_service(),
            )

        self.trainer, self.policy = self.run(start())
        self.replicas = sorted(self.policy.replica_set.serving, key=lambda replica: replica.index)

    def open(self, spec, folder):
        self.warnings, own = [], [self.provisioner.own_host]
        self.sync = WeightSync(self.provisioner, spec, folder, own, 2, self.hosts, self.warnings.append)
        self.sync.connect(self.trainer)
        self.run(self.sync.reset())
        self.run(self.trainer.restart.call(spec))
        for index, replica in enumerate(self.replicas):
            self.restart(index)
            self.run(self.sync.catch_up(replica))

    def restart(self, index):
        self.run(self.replicas[index].call("restart", self.sync.channel))

    def rejoin(self, index):
        """As the replica that replaces a dead one does."""
        self.sync._replicas.remove(self.replicas[index])
        self.run(self.sync.catch_up(self.replicas[index]))

    def send(self, version, seed, faults=()):
        """Returns the bytes that were sent, and those that were fetched."""
        self.run(self.trainer.train.call(version, seed, faults))
        self.run(self.sync.update(self.run(self.sync.push())))
        assert self.serving(seed) == [True] * 3
        return self.moved()

    def moved(self):
        results = self.run(self.provisioner.collect_metrics()).results()
        return results.get("weight_sync/bytes", 0), results.get("weight_sync/fetched_bytes", 0)

    def serving(self, seed):
        return self.run(self.policy.serves.fanout(seed))

    def memory(self):
        pids = [info.pid for replica in self.provisioner.replicas if replica.healthy for info in replica.processes]
        files = sum(path.stat().st_size for path in self.sync.channel.folder.rglob("*"))
        free = min(self.run(self.trainer.free_gpu_memory.call()).values())
        return sum(psutil.Process(pid).memory_info().rss for pid in pids) + files - free


@pytest.fixture(scope="module")
def processes():
    with asyncio.Runner() as runner:
        bench = Bench(runner)
        yield bench
        runner.run(bench.provisioner.stop())


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda_ipc")) for name in CHANNELS]
)
def opened(request, processes, tmp_path_factory):
    if request.param == "cuda_ipc" and len(usable_gpus()) != 1:
        pytest.skip("needs exactly one GPU")
    processes.open(CHANNELS[request.param], tmp_path_factory.mktemp("weights"))
    yield processes
    processes.run(processes.sync._volumes.shutdown())


@pytest.fixture
def bench(opened):
    opened.warnings.clear()
    opened.remote = opened.sync.channel.transport != "shared_memory"
    opened.sync.channel = replace(opened.sync.channel, delta=opened.remote)
    opened.send(0, 0)
    return opened


def test_fifty_versions_arrive_whole_once_on_each_host_and_memory_is_level(bench):
    used = []
    for version in range(1, 56):
        delta = bench.remote and version % 2 == 1
        bench.sync.channel = replace(bench.sync.channel, delta=delta)
        sent, fetched = bench.send(version, version)
        # With deltas `fast` still goes whole, and it is 17% of the bytes.
        assert (0.17 if delta else 1) < sent / VERSION_BYTES < (0.23 if delta else 1.01)
        assert fetched == 2 * sent * bench.remote
        used.append(bench.memory())
    # Allocators move by a few versions' worth; keeping old ones would add forty.
    assert min(used[-5:]) - max(used[5:10]) < 10 * VERSION_BYTES
    assert not bench.warnings
    if bench.sync.channel.rdma:
        assert bench.run(bench.replicas[0].call("used_rdma")) == [True]


def test_a_version_that_comes_again_with_other_contents_replaces_the_first(bench):
    for version, seed in [(1, 1), (2, 2), (2, 7), (1, 8), (2, 9)]:
        bench.send(version, seed)


def test_a_restarted_replica_gets_the_served_version_and_then_deltas_again(bench):
    small, _ = bench.send(1, 1)
    # Replica 1 finds the version on its host. Replica 2 fetches for its own, and has lost the base.
    for index, whole in [(1, False), (2, bench.remote)]:
        bench.restart(index)
        assert not bench.serving(1)[index]
        bench.rejoin(index)
        assert bench.serving(1) == [True] * 3 and round(bench.moved()[1] / VERSION_BYTES, 1) == whole
    assert bench.send(2, 2)[0] == small
    bench.restart(2)
    assert bench.send(3, 3)[0] >= VERSION_BYTES and not bench.warnings


def test_a_second_snapshot_waits_until_the_first_is_served_which_frees_the_one_before(bench):
    async def main():
        before, first = bench.sync._served, await bench.sync.push()
        second = asyncio.ensure_future(bench.sync.push())
        assert not (await asyncio.wait([second], timeout=0.1))[0]
        await bench.sync.update(first)
        with pytest.raises(ActorError, match="no longer holds publication"):
            await bench.trainer.send_weights.call(bench.sync.channel, before.publication, None)
        await bench.sync.update(await second)

    bench.run(main())


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(("fault", "message"), [("flip", "fails its checksum"), ("lose", "missing")])
def test_a_damaged_or_missing_bucket_is_sent_again_once_and_never_served(bench, delta, fault, message):
    if not bench.remote:
        pytest.skip("nothing leaves the trainer's memory")
    bench.sync.channel = replace(bench.sync.channel, delta=delta)
    bench.send(1, 1, [fault])
    assert len(bench.warnings) == 2 and all(message in text for text in bench.warnings)
    with pytest.raises(RunError, match=f"in two tries: .*{message}"):
        bench.send(2, 2, [fault] * 3)
    assert bench.serving(1) == [True] * 3
    bench.send(3, 3)


def test_a_new_store_is_given_the_served_version_again(bench):
    channel = bench.sync.channel
    if channel.one_volume or (channel.transport == "torchstore" and not channel.rdma):
        pytest.skip("one store of each kind is enough")
    if volumes := bench.sync._volumes.allocations.get(0):
        bench.run(bench.sync._volumes.shutdown())
        bench.run(bench.sync._volumes.add(0, volumes))
    else:
        bench.run(bench.sync._open_store(None))
    bench.restart(2)
    bench.rejoin(2)
    assert bench.serving(0) == [True] * 3
    bench.send(1, 1)
