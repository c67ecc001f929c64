"""The path of a call to an actor: `Ranks` has an `RpcClient` for each rank, whose actor is an `RpcServer`.

Monarch 0.7 never frees a call's response port: each `call_one` costs the caller 1.3 KB and the actor 0.7 KB for good.
A `broadcast` has no such port, so calls go in those, each with a ticket, and a rank's answers all come back on one
port. Calls that are made together share a message, which also spreads Monarch's millisecond of CPU time over them.
"""

import asyncio
import inspect
import io
import pickle
import sys
import threading
import time
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import count
from typing import Any

import cloudpickle
from monarch._src.actor.pickle import torch_dump
from monarch.actor import Actor, ActorError, Channel, Port, as_endpoint

Call = tuple[int, str, bytes]
"""A ticket, an endpoint's name, and its packed arguments."""
Answer = tuple[int, bool, bytes]
"""A ticket, whether the call raised, and its packed result or error."""

LINGER_S = 0.01
"""The least time between two messages to or from a busy actor."""

# A thread of its own, so that no answer waits for a later call that blocks the actor.
_sender = ThreadPoolExecutor(1, "forge-answers")

# An actor starts on the first calls of a burst while the rest travel, and its other tasks get a turn in between.
_CALLS_A_MESSAGE = 64


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # cloudpickle's own table is a `ChainMap`, which runs Python code for every object.
        self.dispatch_table: dict[type, Any] = {}
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):
            self.dispatch_table |= table
        super().__init__(file)


def pack(value: Any) -> bytes:
    """Pickle a value as Monarch does, so that tensors arrive on the CPU. Each goes alone, and so fails alone."""
    file = io.BytesIO()
    if "torch" in sys.modules:
        torch_dump(value, file)
    else:
        _Pickler(file).dump(value)
    return file.getvalue()


class _Outbox:
    """Answers that are ready together travel together."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._answers: list[Answer] = []
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._open, self._sent_at = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Outbox, (self._port,)  # An endpoint with an explicit response port may hand it on.

    def expect(self, calls: int) -> None:
        with self._lock:
            self._open += calls
            self._idle.clear()

    def put(self, answer: Answer) -> None:
        with self._lock:
            self._open -= 1
            if self._open <= 0:
                self._idle.set()
            self._answers.append(answer)
            is_first = len(self._answers) == 1
        if is_first and (self._idle.is_set() or time.monotonic() > self._sent_at + LINGER_S):
            self._send()
        elif is_first:
            _sender.submit(self._send, LINGER_S).add_done_callback(Future.result)  # Which logs an error.

    def _send(self, linger_s: float = 0) -> None:
        if linger_s:
            self._idle.wait(self._sent_at + linger_s - time.monotonic())
        with self._lock:
            answers, self._answers, self._sent_at = self._answers, [], time.monotonic()
        self._port.send(answers)


class _Reply:
    """Stands in for the response port of one call."""

    def __init__(self, outbox: _Outbox, ticket: int) -> None:
        self._outbox, self._ticket = outbox, ticket

    def send(self, result: Any) -> None:
        self._outbox.put((self._ticket, False, pack(result)))

    def exception(self, error: Exception) -> None:
        self._outbox.put((self._ticket, True, pack(error)))


class RpcServer(Actor):
    """Runs the endpoints that an `RpcClient`'s message names, and sends their answers back.

    Monarch hands an actor one message at a time, so endpoints take turns or overlap just as they do under it.
    """

    async def _forge_answer(self, port: Port | None, calls: list[Call]) -> None:
        for reply, call in zip(self._forge_replies(port, calls), calls, strict=True):
            try:
                run, answers_itself = self._forge_bind(reply, call)
                result = await run()
                if not answers_itself:
                    reply.send(result)
            except Exception as error:
                reply.exception(ActorError(error))

    def _forge_answer_sync(self, port: Port | None, calls: list[Call]) -> None:
        for reply, call in zip(self._forge_replies(port, calls), calls, strict=True):
            try:
                run, answers_itself = self._forge_bind(reply, call)
                result = run()
                if not answers_itself:
                    reply.send(result)
            except Exception as error:
                reply.exception(ActorError(error))

    def _forge_replies(self, port: Port | None, calls: list[Call]) -> list[_Reply]:
        """Only a client's first message brings its port."""
        if port is not None and "_forge_outbox" not in vars(self):
            self._forge_outbox = _Outbox(port)
        self._forge_outbox.expect(len(calls))
        return [_Reply(self._forge_outbox, ticket) for ticket, *_ in calls]

    def _forge_bind(self, reply: _Reply, call: Call) -> tuple[Any, bool]:
        """A concurrent endpoint is one that takes the response port, starts a task and returns."""
        endpoint, (args, kwargs) = getattr(type(self), call[1]), pickle.loads(call[2])
        port = (reply,) if endpoint._explicit_response_port else ()
        return partial(endpoint._method, self, *port, *args, **kwargs), bool(port)


class RpcClient:
    """Calls one rank's actor. It knows nothing of deaths, which leave calls unanswered: its `Replica` ends those."""

    def __init__(self, actor: Any, is_sync: bool) -> None:
        self._endpoint = as_endpoint(actor._forge_answer_sync if is_sync else actor._forge_answer)
        self._port: Any
        self._port, self._receiver = Channel.open()
        self._tickets, self._sent_at = count(), 0.0
        self._unsent: list[Call] = []
        self._unanswered: dict[int, asyncio.Future[Any]] = {}
        self._message: Any = None
        """Monarch's future of the next answers. It cannot be cancelled, so it is kept until they have come."""
        self._arrival: asyncio.Future[list[Answer]] | None = None

    def call(self, name: str, arguments: bytes) -> asyncio.Future[Any]:
        loop, ticket = asyncio.get_running_loop(), next(self._tickets)
        self._unanswered[ticket] = answer = loop.create_future()
        self._unsent.append((ticket, name, arguments))
        if len(self._unsent) == _CALLS_A_MESSAGE:
            self._send()
        elif len(self._unsent) == 1:
            # As in Nagle's algorithm, a call waits for company only while the actor has other work.
            loop.call_later(self._sent_at + LINGER_S - loop.time() if len(self._unanswered) > 1 else 0, self._send)
        return answer

    def _send(self) -> None:
        calls, self._unsent = self._unsent, []
        if not calls:
            return
        self._sent_at = asyncio.get_running_loop().time()
        try:
            self._endpoint.broadcast(self._port, calls)
        except Exception as error:
            for ticket, *_ in calls:
                _end(self._unanswered.pop(ticket), error, raised=True)
        else:
            self._port = None
            self._listen()

    def _listen(self) -> None:
        # A program may go on in another event loop.
        if self._unanswered and not (self._arrival and self._arrival.get_loop() is asyncio.get_running_loop()):
            self._message = self._message or self._receiver.recv()
            self._arrival = arrival = self._message.as_asyncio()
            arrival.add_done_callback(self._receive)

    def _receive(self, arrival: asyncio.Future[list[Answer]]) -> None:
        self._message = self._arrival = None
        if error := arrival.exception():
            while self._unanswered:
                _end(self._unanswered.popitem()[1], error, raised=True)
            return
        for ticket, raised, packed in arrival.result():
            if answer := self._unanswered.pop(ticket, None):
                try:
                    _end(answer, pickle.loads(packed), raised)
                except Exception as unreadable:
                    _end(answer, unreadable, raised=True)
        self._listen()


def _end(answer: asyncio.Future[Any], outcome: Any, raised: bool) -> None:
    if not answer.done() and not answer.get_loop().is_closed():
        (answer.set_exception if raised else answer.set_result)(outcome)


class Ranks:
    """One actor on each rank of a process mesh. Each method yields a call a rank, and makes none until iterated."""

    def __init__(self, actor_mesh: Any, actor_class: type[RpcServer]) -> None:
        self.each = by_rank(actor_mesh)
        members = {name: getattr(actor_class, name, None) for name in dir(actor_class)}
        self._endpoints: dict[str, Any] = {name: one for name, one in members.items() if hasattr(one, "_method")}
        self._signatures = {name: inspect.signature(one._method) for name, one in self._endpoints.items()}

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Iterator[Awaitable[Any]]:
        """Make a call that recurs. Its arguments are checked and pickled once, however many ranks there are."""
        if name not in self._endpoints:
            yield from self.call_directly(name, *args, **kwargs)
            return
        self._signatures[name].bind(*[None] * (1 + self._endpoints[name]._explicit_response_port), *args, **kwargs)
        arguments = pack((args, kwargs))
        for client in self._clients:
            yield client.call(name, arguments)

    def scatter(self, name: str, values: Sequence[Any]) -> Iterator[Awaitable[Any]]:
        """Call an endpoint of one argument, on each rank with a value of its own."""
        for client, arguments in list(zip(self._clients, (pack(((value,), {})) for value in values), strict=True)):
            yield client.call(name, arguments)

    def call_directly(self, name: str, /, *args: Any, **kwargs: Any) -> Iterator[Awaitable[Any]]:
        """Monarch's own call, which leaks, but raises the cause if the actor has died or could not start."""
        for actor in self.each:
            method = getattr(actor, name)
            # `setup` and `teardown` are plain methods, so that they suit actors with either kind of endpoint.
            yield (method if name in self._endpoints else as_endpoint(method)).call_one(*args, **kwargs)

    @cached_property
    def _clients(self) -> list[RpcClient]:
        is_sync = not all(inspect.iscoroutinefunction(one._method) for one in self._endpoints.values())
        return [RpcClient(actor, is_sync) for actor in self.each]


def by_rank(actor_mesh: Any) -> list[Any]:
    flat = actor_mesh.flatten("rank")
    return [flat.slice(rank=rank) for rank in range(flat.size())]
