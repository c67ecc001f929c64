"""Tensors in `torch.distributed.checkpoint` folders: a reader that runs nothing that they name, and a store on it.

torch's own reader unpickles a folder's metadata, and any value that is no tensor, with plain pickle. So whoever
can write to a shared folder could run code in the process that loads it.

The store is a folder that all hosts share, in which each key is a checkpoint of one flat tensor.
"""

import asyncio
import pickle
import shutil
import warnings
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

from forge.config.paths import following
from forge.errors import RunError
from forge.weights.manifest import SegmentRef, WeightsError
from forge.weights.segments import attach

# Without `BytesStorageMetadata`, which announces a pickled value.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},  # Its home in Python 3.13.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, and only tensors are allowed")
        return super().find_class(module, name)


class TensorReader(FileSystemReader):
    """A `storage_reader` for `load`. Raises OSError or UnpicklingError at once for missing or bad metadata."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / ".metadata"
        with path.open("rb") as file:
            try:
                self._metadata = _Unpickler(file).load()
                if not isinstance(self._metadata, Metadata):
                    raise pickle.UnpicklingError("it is no checkpoint's metadata")
                for stored in self._metadata.storage_data.values():
                    if Path(stored.relative_path).name != stored.relative_path:
                        raise pickle.UnpicklingError(f"it points outside its folder, to {stored.relative_path}")
            except Exception as error:  # Damage to a pickle can raise nearly anything.
                raise pickle.UnpicklingError(f"{path} is refused: {error}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


# Each process saves and loads alone on purpose, so that none waits for another.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class DcpStore:
    def __init__(self, folder: Path) -> None:
        """The `folder` must exist."""
        self._folder = folder

    async def put(self, key: str, rank: int, source: SegmentRef, nbytes: int) -> None:
        await asyncio.to_thread(_save, self._folder / key, attach(source)[:nbytes])

    async def get(self, key: str, rank: int, target: SegmentRef, nbytes: int) -> None:
        await asyncio.to_thread(_load, self._folder / key, attach(target)[:nbytes])

    async def delete(self, key: str, rank: int) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folder / key, ignore_errors=True)


def _save(folder: Path, memory: Tensor) -> None:
    try:
        folder.mkdir()  # DCP would make its parents too, in another run's folder if this one's has been renamed.
        with following(folder) as path:
            # The files need not survive a crash, and copying ahead would wait for the trainer's GPU.
            writer = dcp.FileSystemWriter(path, sync_files=False, per_thread_copy_ahead=0)
            dcp.save({"bytes": memory}, storage_writer=writer, no_dist=True)
    except (OSError, dcp.CheckpointException) as error:
        raise RunError(f"the weights cannot be written to {folder}: {_cause(error)}") from None


def _load(folder: Path, memory: Tensor) -> None:
    try:
        dcp.load({"bytes": memory}, storage_reader=TensorReader(folder), no_dist=True)
    except (OSError, UnpicklingError, dcp.CheckpointException) as error:
        raise WeightsError(f"the weights in {folder} are missing or damaged: {_cause(error)}") from None


def _cause(error: BaseException) -> BaseException:
    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
