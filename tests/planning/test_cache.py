import json

import pytest
import torch

from benchmarks.shapes import MODELS
from forge.planning.cache import VllmCache
from forge.planning.shape import read_shape
from tests import tiny

GIB = 1 << 30


def shape_of(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    settings = {key: value for key, value in MODELS[name].items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return read_shape(tiny.spec(str(folder)))


@pytest.mark.parametrize(
    ("name", "kib"),
    [("Qwen3.5-35B-A3B", 20), ("gpt-oss-20b", 24), ("NVIDIA-Nemotron-3-Nano-30B-A3B", 6), ("DeepSeek-V3", 68.625)],
)
def test_a_long_sequence_grows_only_in_its_layers_of_full_attention(tmp_path, name, kib):
    assert VllmCache.of(shape_of(tmp_path, name), 1, 2, 2, on_gpu=True).token_bytes == kib * 1024


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("Qwen3.5-2B", "Qwen3_5ForConditionalGeneration"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B", "NemotronHForCausalLM"),
        ("gpt-oss-20b", "GptOssForCausalLM"),
    ],
)
def test_vllm_has_the_planned_blocks_and_starts_with_the_planned_least(tmp_path, name, architecture):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

    pool = VllmCache.of(shape_of(tmp_path, name, architectures=[architecture]), 1, 2, 2, not current_platform.is_cpu())
    plain = {"skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True, "dtype": "bfloat16"}
    config = EngineArgs(str(tmp_path), max_model_len=6000, enable_prefix_caching=True, **plain).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        try:
            initialize_model_parallel()
            with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
                initialize_model(config)
            current_platform.update_block_size_for_backend(config)
            layers = config.compilation_config.static_forward_context.items()
            specs = {key: one.get_kv_cache_spec(config) for key, one in layers if hasattr(one, "get_kv_cache_spec")}
        finally:
            cleanup_dist_env_and_memory()

    def blocks(nbytes):
        return get_kv_cache_configs(config, [dict(specs)], [int(nbytes)])[0].num_blocks

    assert blocks(10 * GIB) == 10 * GIB // pool.block_bytes and blocks(pool.longest(6000))
    with pytest.raises(ValueError, match="To serve at least one request"):
        blocks(0.6 * pool.longest(6000))
