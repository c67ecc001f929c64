import asyncio
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from forge.errors import RunError
from forge.weights.dcp import DcpStore, TensorReader
from forge.weights.manifest import WeightsError
from forge.weights.segments import Segment

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_the_reader_loads_what_torch_saves(tmp_path):
    saved = {"a": {"b": torch.randn(3, 2).bfloat16()}, "step": torch.tensor(4)}
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    loaded = {"a": {"b": torch.zeros(3, 2).bfloat16()}, "step": torch.tensor(0)}
    dcp.load(loaded, storage_reader=TensorReader(tmp_path), no_dist=True)
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


def test_metadata_that_would_call_a_function_is_refused_and_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(pickle.UnpicklingError, match=r"io\.open"):
        TensorReader(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_with_a_pickled_value_or_a_path_out_of_its_folder_is_refused(tmp_path):
    dcp.save({"text": "any object"}, checkpoint_id=tmp_path / "object", no_dist=True)
    with pytest.raises(pickle.UnpicklingError, match="only tensors are allowed"):
        TensorReader(tmp_path / "object")
    metadata = dcp.save({"t": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    next(iter(metadata.storage_data.values())).relative_path = "../other"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(pickle.UnpicklingError, match="outside its folder"):
        TensorReader(tmp_path)


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
def test_a_file_that_is_cut_short_is_named(tmp_path, pattern):
    store, segment = DcpStore(tmp_path), Segment(4096, on_gpu=False)
    asyncio.run(store.put("key", 0, segment.ref, 4096))
    (path,) = (tmp_path / "key").glob(pattern)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(WeightsError, match="key are missing or damaged"):
        asyncio.run(store.get("key", 0, segment.ref, 4096))


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    segment = Segment(4096, on_gpu=False)
    with pytest.raises(RunError, match="cannot be written to"):
        asyncio.run(DcpStore(tmp_path / "file").put("key", 0, segment.ref, 4096))


def test_a_store_whose_folder_has_been_renamed_writes_nothing_under_the_old_name(tmp_path):
    segment = Segment(4096, on_gpu=False)
    with pytest.raises(RunError, match="cannot be written to"):
        asyncio.run(DcpStore(tmp_path / ".weight_sync/store").put("key", 0, segment.ref, 4096))
    assert not [*tmp_path.iterdir()]
