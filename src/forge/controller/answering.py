"""An actor's end of a `Line`: it runs the endpoints that a message names, and sends their answers back."""

import io
import pickle
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle
from monarch._src.actor.pickle import torch_dump
from monarch.actor import Actor, ActorError, Port

Call = tuple[int, str, bytes]
"""A ticket, an endpoint's name, and its packed arguments."""
Answer = tuple[int, bool, bytes]
"""A ticket, whether the call raised, and its packed result or error."""

LINGER_S = 0.01
"""The least time between two messages to or from a busy actor."""

# A thread of its own, so that no answer waits for a later call that blocks the actor.
_sender = ThreadPoolExecutor(1, "forge-answers")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # cloudpickle's own table is a `ChainMap`, which runs Python code for every object.
        self.dispatch_table: dict[type, Any] = {}
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):
            self.dispatch_table |= table
        super().__init__(file)


def pack(value: Any) -> bytes:
    """As Monarch pickles, so that tensors arrive on the CPU. Each value goes alone, and so fails alone."""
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
            if len(self._answers) == 1:
                _sender.submit(self._send).add_done_callback(Future.result)  # Which logs an error.

    def _send(self) -> None:
        self._idle.wait(self._sent_at + LINGER_S - time.monotonic())
        self._sent_at = time.monotonic()
        with self._lock:
            answers, self._answers = self._answers, []
        self._port.send(answers)


class _Reply:
    """Stands in for the response port of one call."""

    def __init__(self, outbox: _Outbox, ticket: int) -> None:
        self._outbox, self._ticket = outbox, ticket

    def send(self, result: Any) -> None:
        self._outbox.put((self._ticket, False, pack(result)))

    def exception(self, error: Exception) -> None:
        self._outbox.put((self._ticket, True, pack(error)))


class Answering(Actor):
    """Monarch hands an actor one message at a time, so endpoints take turns or overlap just as they do under it."""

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
        """Only a line's first message brings its port."""
        if port is not None and "_forge_outbox" not in vars(self):
            self._forge_outbox = _Outbox(port)
        self._forge_outbox.expect(len(calls))
        return [_Reply(self._forge_outbox, ticket) for ticket, *_ in calls]

    def _forge_bind(self, reply: _Reply, call: Call) -> tuple[Any, bool]:
        """A concurrent endpoint is one that takes the response port, starts a task and returns."""
        endpoint, (args, kwargs) = getattr(type(self), call[1]), pickle.loads(call[2])
        port = (reply,) if endpoint._explicit_response_port else ()
        return partial(endpoint._method, self, *port, *args, **kwargs), bool(port)
