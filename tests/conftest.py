import gc
import os
import pickle
import shutil
from importlib.util import find_spec

import pytest
from hypothesis import settings

from forge.cluster.hosts import usable_gpus
from forge.observability import metrics
from tests import stored_scan

# Test files run side by side, and torch's idle threads would spin on the cores that the other file needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if not usable_gpus():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("forge", deadline=None, derandomize=True, database=None)
settings.load_profile("forge")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all of torch and transformers.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not usable_gpus():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vLLM")
    if item.get_closest_marker("verifiers") and not find_spec("verifiers"):
        pytest.skip("needs verifiers")
    if item.get_closest_marker("large") and "large" not in item.config.option.markexpr:
        pytest.skip("runs with -m large")


@pytest.fixture(scope="session", autouse=True)
def quick_imports_of_transformers(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("site")
    scan = transformers.utils.import_utils.create_import_structure_from_path(f"{transformers.__path__[0]}/models")
    (folder / stored_scan.FILE).write_bytes(pickle.dumps(scan))
    shutil.copy(stored_scan.__file__, folder / "sitecustomize.py")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def no_metrics_from_earlier_tests():
    metrics.drain()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model of an architecture in `tiny.ARCHITECTURES`."""
    from tests import tiny  # With torch 2.11 it imports Triton, which must come after TRITON_INTERPRET is set.

    root = tmp_path_factory.mktemp("models")

    def folder(architecture="llama", **settings):
        path = root / "-".join([architecture, *map(str, settings.values())])
        if not path.exists():
            tiny.save_model(architecture, path, **settings)
        return str(path)

    return folder
