"""A program that uses Forge's library on other hosts. It takes a provisioner's config as JSON, and prints JSON."""

import asyncio
import json
import sys
from pathlib import Path

from forge import Provisioner
from forge.cluster.cluster import Cluster
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError, RunError
from tests.controller.actors import Judge, Store


def show(**facts):
    print(json.dumps(facts), flush=True)


async def hold(folder, config):
    """Start ranks on two hosts, say what they see, and wait for a failure."""
    async with Provisioner(folder, config) as provisioner:
        store = await Store.options(hosts=2, procs=2, mesh_name="pair").as_actor()
        judge = await Judge.options(hosts=1, num_replicas=2, mesh_name="pair").as_service()
        seen = await store.surroundings.call("RANK", "LOCAL_RANK", "NCCL_PXN_DISABLE", "TRITON_CACHE_DIR")
        total = list((await store.all_reduce.call()).values()) if config.env else None
        pids = [(process.host, process.pid) for process in provisioner.processes]
        children = [pid for pid, _ in await judge.start_child.fanout()]
        urls = [host.url for host in (await provisioner.cluster.acquire({"pair": 2}))["pair"]]
        show(seen=list(seen.values()), total=total, pids=pids, children=children, urls=urls)
        show(failure=str(await provisioner.failure()))


async def attempt(folder, settings):
    """Why a host cannot be had."""
    shared = [Path(path) for path in settings.pop("shared", ())]
    cluster = Cluster(ProvisionerConfig("attach", **settings), folder, print, print)
    try:
        await cluster.acquire({"one": 1}, shared)
    except (InputError, RunError) as error:
        return str(error)
    finally:
        await cluster.release()


async def attempt_all(folder, cases):
    show(**dict(zip(cases, await asyncio.gather(*(attempt(folder, case) for case in cases.values())), strict=True)))


if __name__ == "__main__":
    job, folder, settings = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    asyncio.run(
        hold(folder, ProvisionerConfig("attach", **settings)) if job == "hold" else attempt_all(folder, settings)
    )
