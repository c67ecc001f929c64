"""What the processes of `grpo_step`'s peers share. It imports nothing of Forge's, as verl has other dependencies."""

import ctypes
import fcntl
import json
import socket
import struct
import sys
from pathlib import Path
from typing import Any

GROUP_SIZE, LEARNING_RATE = 8, 1e-6
CHAT_TEMPLATE = "{{ messages[0]['content'] }}"
"""For peers that take only conversations. It adds no token to a prompt."""
LOCAL_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, this keeps Ray 2.61 on 127.0.0.1. It would swap that for the address of its route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""The environment of every peer."""
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


def wait_for_turn() -> tuple[Path, int, dict[str, Any]]:
    """Say that the imports are done, and sleep until the inputs' folder, the steps and further settings arrive."""
    Path(sys.argv[1]).touch()
    if not (line := sys.stdin.readline()):
        sys.exit()
    folder, steps, settings = json.loads(line)
    return Path(folder), steps, settings


def leave_the_network() -> None:
    """Where Linux allows it, give this thread, and all that it starts from now on, a network with only loopback.

    The stores of torch.distributed, which verl and vLLM open, listen on every interface whatever their address.
    """
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        print("warning: without root, torch.distributed listens on every interface in this row", file=sys.stderr)
        return
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def read_prompts(folder: Path) -> list[str]:
    return [json.loads(line)["prompt"] for line in (folder / "prompts.jsonl").read_text().splitlines()]


def add_row(log: Path, row: dict[str, Any]) -> None:
    with log.open("a") as file:
        print(json.dumps(row), file=file)
