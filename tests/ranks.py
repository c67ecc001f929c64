"""Runs a function on several real ranks."""

import gc
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from forge.training.world import World


def _main(rank, size, folder, gpu, function, arguments):
    gc.freeze()  # Each full collection would walk, and so copy, all that the server has imported.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if not gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    result = function(World.join(), *arguments)
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, function, *arguments, gpu=False):
    """The results of `function(world, *arguments)`, in rank order."""
    # The server imports these once for all tests, which saves each rank several seconds.
    multiprocessing.set_forkserver_preload(["forge.training.trainer", "tests.tiny", "tests.plain", "pytest"])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _main, (size, folder, gpu, function, arguments), nprocs=size, start_method="forkserver"
        )
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
