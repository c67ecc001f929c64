"""Calls to one rank's actor, whose answers all come back on one port.

Monarch 0.7 never frees a call's response port: each `call_one` costs the caller 1.3 KB and the actor 0.7 KB for good.
A `broadcast` has no such port, so calls go in those, each with a ticket. Calls that are made together share a message,
which also spreads Monarch's millisecond of CPU time over them.
"""

import asyncio
import pickle
from itertools import count
from typing import Any

from monarch.actor import Channel, as_endpoint

from forge.controller.answering import LINGER_S, Answer, Call

# An actor starts on the first calls of a burst while the rest travel, and its other tasks get a turn in between.
_CALLS_A_MESSAGE = 64


class Line:
    """It knows nothing of deaths, which leave calls unanswered. Its `Replica` ends those."""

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
