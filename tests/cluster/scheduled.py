"""A program that gets hosts from a scheduler, and what a test needs to drive it.

It holds its hosts until an empty line of input comes, which also cancels its wait for them. Other lines are orders.
It prints JSON.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from forge import ForgeActor, Provisioner, endpoint
from forge.config.loading import build
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError, RunError


class Controller:
    def __init__(self, process):
        self.process, self.said = process, []

    def read(self, kind, containing=""):
        """The next `said`, `ready`, `done` or `error`."""
        for line in self.process.stdout:
            ((found, value),) = json.loads(line).items()
            self.said += [value] if found == "said" else []
            if found == kind and containing in str(value):
                return value
            assert found == "said", value
        raise AssertionError(f"the controller exited after {self.said}")

    def order(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self

    def stop(self):
        said, _ = self.process.communicate("\n", timeout=90)
        assert self.process.returncode == 0 and "warning" not in said


@contextmanager
def controller(enter, folder, sizes, actors=False, **config):
    folder.mkdir(exist_ok=True)
    config = {"authority": str(folder / "authority.pem"), **config}
    command = [*enter, sys.executable, "-m", __name__, folder, json.dumps([config, sizes, actors])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Controller(process)
        finally:
            process.kill()


class Witness(ForgeActor):
    @endpoint
    def surroundings(self):
        return {"host": socket.gethostname(), "pid": os.getpid()}


def show(**fact):
    print(json.dumps(fact), flush=True)


async def obey(cluster, order, mesh):
    if order == "grow":
        await cluster.add_hosts(mesh, 1, lambda text: show(said=text))
    elif order == "give_up":
        with suppress(TimeoutError):
            await asyncio.wait_for(cluster.add_hosts(mesh, 1, lambda text: show(said=text)), 1.5)
    elif order == "shrink":
        cluster.give_back_added(keep=())
    return [host.name.split(":")[0] for host in cluster.live_hosts(mesh)]


async def hold(folder, config, sizes, actors, orders):
    handler = signal.getsignal(signal.SIGTERM)
    async with Provisioner(folder, config, lambda text: show(said=text)) as provisioner:
        meshes = await provisioner.cluster.acquire(sizes)
        facts = {"hosts": {name: [host.name.split(":")[0] for host in hosts] for name, hosts in meshes.items()}}
        for name, size in sizes.items() if actors else ():
            witness = await Witness.options(hosts=size, mesh_name=name).as_actor()
            facts[name] = list((await witness.surroundings.call()).values())
        if config.launcher == "slurm":
            deadline = await provisioner.cluster.deadline()
            facts["deadline"] = deadline and deadline.end
        show(ready=facts | {"signals_kept": signal.getsignal(signal.SIGTERM) == handler})
        while True:
            try:
                show(done=await obey(provisioner.cluster, *await orders.get()))
            except InputError as error:
                show(error=str(error))


async def main(folder, settings, sizes, actors):
    config, orders = build(ProvisionerConfig, [("test", settings)]), asyncio.Queue()
    task, loop = asyncio.ensure_future(hold(folder, config, sizes, actors, orders)), asyncio.get_running_loop()

    def read():
        if words := sys.stdin.readline().split():
            orders.put_nowait(words)
        else:
            loop.remove_reader(0)
            task.cancel()

    loop.add_reader(0, read)
    try:
        await task
    except (InputError, RunError) as error:
        show(error=f"{type(error).__name__}: {error}")
    except asyncio.CancelledError:
        pass


if __name__ == "__main__":
    # Other processes cannot import an actor from `__main__`.

    asyncio.run(main(Path(sys.argv[1]), *json.loads(sys.argv[2])))
