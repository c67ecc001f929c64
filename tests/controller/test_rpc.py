"""Calls that share messages and one port behave as Monarch's own do, and leave no memory behind."""

import asyncio
import ctypes
import gc
import threading
import time

import pytest
from monarch.actor import ActorError

from forge import ForgeActor, concurrent_endpoint, endpoint, shutdown
from tests.controller.test_actors import provisioned

pytestmark = pytest.mark.actors


def allocated():
    """The bytes that malloc has handed out, which is where Monarch's native code takes its own."""

    class Figures(ctypes.Structure):
        _fields_ = [("all", ctypes.c_size_t * 10)]

    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Figures
    figures = mallinfo().all
    return figures[4] + figures[7]


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


class Clerk(ForgeActor):
    def __init__(self):
        self.events, self.gate = [], asyncio.Event()

    @endpoint
    async def in_turn(self, name):
        self.events.append(f"{name} begins")
        await asyncio.sleep(0.01)
        self.events.append(f"{name} ends")
        return self.events

    @concurrent_endpoint
    async def wait_at_gate(self, name, opens=False):
        if opens:
            self.gate.set()
        await self.gate.wait()
        return name

    @endpoint
    async def echo(self, value):
        return {"lock": threading.Lock(), "unreadable": Unreadable()}.get(value, value)

    @endpoint
    async def block_until_exists(self, path):
        while not path.exists():
            time.sleep(0.01)

    @endpoint
    async def ask(self, actor):
        return await actor.echo.call_one("through a mesh")

    @endpoint(explicit_response_port=True)
    async def hand_on(self, port, actor):
        actor.finish.broadcast(port)

    @endpoint
    async def finish(self, port):
        port.send("from another")


def test_calls_made_together_take_turns_overlap_and_fail_each_by_itself(tmp_path):
    async def body(_):
        clerk, other = await asyncio.gather(Clerk.options().as_actor(), Clerk.options().as_actor())
        first, second = await asyncio.gather(clerk.in_turn.call_one("a"), clerk.in_turn.call_one("b"))
        assert (first, second) == (["a begins", "a ends"], ["a begins", "a ends", "b begins", "b ends"])
        waits = [clerk.wait_at_gate.call_one(n, opens=n == 199) for n in range(200)]
        assert await asyncio.gather(*waits) == list(range(200))

        values = [1, threading.Lock(), Unreadable(), "lock", "unreadable", 2]
        results = await asyncio.gather(*map(clerk.echo.call_one, values), return_exceptions=True)
        assert [*map(type, results)] == [int, TypeError, ActorError, ActorError, ValueError, int]
        with pytest.raises(TypeError, match="missing a required argument"):
            await clerk.echo.call_one()

        # An answer does not wait for a later call of its message.
        early = asyncio.ensure_future(clerk.echo.call_one(3))
        late = asyncio.ensure_future(clerk.block_until_exists.call_one(tmp_path / "go"))
        assert await early == 3
        (tmp_path / "go").touch()
        await late

        mesh = other.replica_set.choose().actors.each[0]
        assert await clerk.ask.call_one(mesh) == "through a mesh"
        assert await clerk.hand_on.call_one(mesh) == "from another"

    provisioned(body)


def test_calls_leave_no_memory_behind_and_go_on_in_another_event_loop():
    async def start():
        clerk = await Clerk.options().as_actor()
        asyncio.ensure_future(clerk.wait_at_gate.call_one("abandoned"))  # noqa: RUF006
        await clerk.echo.call_one(0)
        return clerk

    async def growth(clerk, calls):
        before = allocated()
        for number in range(calls):
            assert await asyncio.wait_for(clerk.echo.call_one(number), 60) == number
        return (allocated() - before) / calls

    try:
        clerk = asyncio.run(start())
        # Monarch's own calls keep 1,300 bytes each. The least of a few rounds leaves out its buffers that come and go.
        assert min(asyncio.run(growth(clerk, 300)) for _ in range(4)) < 650
    finally:
        asyncio.run(shutdown())
