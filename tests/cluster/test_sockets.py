"""The folders of Monarch's sockets do not pile up."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CONTROLLER = """
import os, sys
from forge.cluster.monarch_setup import own_host_mesh
own_host_mesh()
print(os.environ["XDG_RUNTIME_DIR"], flush=True)
sys.stdin.read()
"""


@pytest.mark.actors
def test_a_controller_removes_its_own_folder_and_a_killed_ones_but_no_live_ones():
    def start():
        before, pipes = set(os.listdir(parent)), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"XDG_RUNTIME_DIR": parent}
        process = subprocess.Popen([sys.executable, "-c", CONTROLLER], env=environment, **pipes)
        assert process.stdout.readline().strip() == parent
        (name,) = set(os.listdir(parent)) - before
        assert [*Path(parent, name).glob(".tmp*")]
        return process, name

    with tempfile.TemporaryDirectory(dir="/tmp") as parent:  # A socket's path must be short.
        (live, kept), (killed, _) = start(), start()
        killed.kill()
        killed.communicate()
        start()[0].communicate()
        assert os.listdir(parent) == [kept]
        live.communicate()
        assert not os.listdir(parent)
