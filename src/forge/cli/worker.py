"""`forge worker`: offers this host to a controller."""

import asyncio
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from forge.config.schema import ProvisionerConfig


def register(subcommands: Any) -> None:
    parser = subcommands.add_parser("worker", help="offer this host to runs, one at a time")
    add = parser.add_argument
    add("--listen", default="0.0.0.0", metavar="HOST[:PORT]", help="default: every interface, on port 26600")
    add("--authority", default=ProvisionerConfig.authority, metavar="FILE", help="the TLS secret; default: %(default)s")
    add("--transport", default="tls", choices=("tls", "tcp"), help="tcp lets anyone who can connect run code here")
    add("--announce", type=Path, metavar="FOLDER", help="write the address to a file there, for a launcher")
    add("--once", type=float, metavar="SECONDS", help="exit after one run, or if none comes in that time")
    parser.set_defaults(run=work)


def work(options: Namespace) -> int:
    # Imported here, since they load Monarch, which other subcommands do without.
    from forge.cluster.lease import split_address
    from forge.cluster.tls import Authority
    from forge.cluster.worker import Worker

    say = partial(print, flush=True)
    address, authority = split_address(options.listen), None
    if options.transport == "tls":
        authority = Authority(options.authority)
    else:
        say("warning: over plain TCP, anyone who can reach this host can run code on it as you")
    asyncio.run(Worker(authority, say).serve(*address, options.announce, options.once))
    return 0
