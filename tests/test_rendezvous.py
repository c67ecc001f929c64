import os
import socket
import subprocess
import sys

from forge.rendezvous import offering_store
from tests.processes import listening_beyond_loopback

RANK = """
import os, sys, datetime, torch, torch.distributed as dist
from forge.rendezvous import use_offered_store
from tests.processes import listening_beyond_loopback

use_offered_store()
url, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", url, datetime.timedelta(seconds=120), world_size=2, rank=rank)
dist.all_reduce(total := torch.tensor(rank + 1))
print(total.item(), listening_beyond_loopback([os.getpid()]))
dist.destroy_process_group()
"""


def test_ranks_meet_on_loopback_though_another_program_took_the_port_they_were_given(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as taken, offering_store() as _store:
        command = [sys.executable, "-c", RANK, f"tcp://127.0.0.1:{taken.getsockname()[1]}"]
        ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
        assert [rank.communicate()[0].splitlines()[-1:] for rank in ranks] == [["3 []"]] * 2
        assert not listening_beyond_loopback([os.getpid()])
