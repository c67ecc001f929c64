import gc
import json
from collections import deque

import pytest
import torch

from benchmarks.shapes import MODELS
from forge.generation.embedded.decoders import BatchingDecoder
from forge.generation.embedded.sampling import Generation
from forge.generation.engine import Request
from forge.models.causal_lm import CausalLM
from forge.models.loading import load_model
from forge.planning.cache import VllmCache, embedded_row_bytes, embedded_token_bytes
from forge.planning.shape import read_shape
from tests import families, tiny

GIB = 1 << 30
NEMOTRON = "NVIDIA-Nemotron-3-Nano-30B-A3B"
ON_VLLM = {
    "Qwen3.5-2B": {},
    "gpt-oss-20b": {"architectures": ["GptOssForCausalLM"]},
    # vLLM 0.32 has no ungated experts on a CPU, and dense layers in their place cache as little.
    NEMOTRON: {
        "architectures": ["NemotronHForCausalLM"],
        "hybrid_override_pattern": MODELS[NEMOTRON]["hybrid_override_pattern"].replace("E", "-"),
    },
}


def shape_of(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    settings = {key: value for key, value in MODELS[name].items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return read_shape(tiny.spec(str(folder)))


@pytest.mark.parametrize(
    ("name", "kib"),
    [("Qwen3.5-35B-A3B", 20), ("gpt-oss-20b", 24), (NEMOTRON, 6), ("DeepSeek-V3", 68.625)],
)
def test_a_long_sequence_grows_only_in_its_layers_of_full_attention(tmp_path, name, kib):
    assert VllmCache.of(shape_of(tmp_path, name), 1, 2, 2, on_gpu=True).token_bytes == kib * 1024


@torch.no_grad()
def held_bytes(lm, samples, tokens):
    """The floats that the embedded engine holds, in any object, one step after a prompt of `tokens`."""

    def floats():
        gc.collect()
        tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and one.is_floating_point())
        return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())

    lm.mixers.mixing = None  # It holds the states of the last pass.
    before, decoder = floats(), BatchingDecoder(lm, 8, tokens + samples)
    request = Request((5,) * tokens, samples=samples, max_tokens=9)
    waiting = deque([[Generation(request, index) for index in range(samples)]])
    for _ in range(2):
        decoder.step(waiting, version=0)
    return floats() - before


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron3_nano", "gemma4_e", "gemma4", "glm4_moe_lite", "deepseek_v4"])
def test_the_embedded_engine_holds_the_planned_bytes_for_each_token_and_each_sequence(tmp_path, name):
    spec = tiny.spec(families.FAMILIES[name](tmp_path, families.word_tokenizer()))
    shape, lm = read_shape(spec), CausalLM(load_model(spec, torch.float32))
    lm.calibrate(512)
    token, row = embedded_token_bytes(shape, 4), embedded_row_bytes(shape, 4)
    one, longer, two = (held_bytes(lm, *sizes) for sizes in [(1, 126), (1, 254), (2, 126)])
    assert longer - one == 128 * token
    # With compressed attention the plan shares none of the prompt, which the one layer without it does share.
    assert row + token <= two - one <= row + (127 if shape.compresses else 1) * token


@pytest.mark.vllm
@pytest.mark.parametrize("name", ON_VLLM)
def test_vllm_has_the_planned_blocks_and_starts_with_the_planned_least(tmp_path, name):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

    pool = VllmCache.of(shape_of(tmp_path, name, **ON_VLLM[name]), 1, 2, 2, not current_platform.is_cpu())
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

    config.cache_config.kv_cache_layout = "LBNHC"  # An engine's workers would choose it.

    def blocks(nbytes):
        return get_kv_cache_configs(config, [dict(specs)], [int(nbytes)])[0].num_blocks

    assert blocks(10 * GIB) == 10 * GIB // pool.block_bytes and blocks(pool.longest(6000))
    with pytest.raises(ValueError, match="To serve at least one request"):
        blocks(0.6 * pool.longest(6000))
