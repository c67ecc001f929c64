"""The store where the ranks of a process group meet. It is bound before they start, so nothing can take its port."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import parse_qs, urlparse

from torch.distributed import PrefixStore, TCPStore

_LOOPBACK = "127.0.0.1"
_PORT = "FORGE_RENDEZVOUS_PORT"


def serve_store(address: str) -> TCPStore:
    """On a free port of this address alone. torch's own would listen on every interface."""
    listener = socket.create_server((address, 0))
    return TCPStore(address, listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())


@contextmanager
def offering_store() -> Iterator[TCPStore]:
    """Offer a store to the processes that start meanwhile. Keep it for as long as they run."""
    store = serve_store(_LOOPBACK)
    os.environ[_PORT] = str(store.port)
    try:
        yield store
    finally:
        del os.environ[_PORT]


def use_offered_store() -> None:
    """Have `tcp://127.0.0.1:PORT` lead to the store that was offered, in which PORT only names the group.

    vLLM 0.26 finds a port free some ten seconds before its worker would listen there, and on every interface.
    """
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    original = handlers["tcp"]

    def handler(url: str, **options: Any) -> Iterator[Any]:
        parts = urlparse(url)
        if parts.hostname == _LOOPBACK and _PORT in os.environ:
            store, query = TCPStore(_LOOPBACK, int(os.environ[_PORT]), **options), parse_qs(parts.query)
            yield PrefixStore(str(parts.port), store), int(query["rank"][0]), int(query["world_size"][0])
        else:
            yield from original(url, **options)

    handlers["tcp"] = handler
