"""The user's code for `forge try`."""

import asyncio
import json
import signal
import sqlite3
from urllib.request import Request, urlopen

import psutil

from forge.environments import Step


def alone(response):
    """It does what only the main thread, outside an event loop, may do."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    asyncio.run(asyncio.sleep(0))
    return not psutil.Process().children()


def stops(prompt):
    secret = 6 * 7
    breakpoint()
    return secret


async def raises_for_w8(prompt):
    return {"w7": 1}[prompt]


def agent(base_url, api_key, model, messages):
    body = json.dumps({"model": model, "messages": messages}).encode()
    with urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})) as reply:
        choices = json.load(reply)["choices"]
    breakpoint()
    return len(choices) / 4


class Game:
    def __init__(self):
        self._connection = sqlite3.connect(":memory:")

    def step(self, reply):
        return Step("w33", self._connection.execute("select 2").fetchone()[0])

    def close(self):
        print("closed the game")
