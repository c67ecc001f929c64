import gc
import json
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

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

NEMOTRON = "NVIDIA-Nemotron-3-Nano-30B-A3B"
# The real layers, heads and states, around a narrow stream.
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}
ON_VLLM = {
    "Qwen3.5-2B": {"text_config": MODELS["Qwen3.5-2B"]["text_config"] | NARROW},
    "gpt-oss-20b": NARROW | {"architectures": ["GptOssForCausalLM"]},
    # vLLM has no ungated experts on a CPU, and dense layers in their place cache as little.
    NEMOTRON: NARROW
    | {"architectures": ["NemotronHForCausalLM"]}
    | {"hybrid_override_pattern": MODELS[NEMOTRON]["hybrid_override_pattern"].replace("E", "-")},
}


def shape_of(folder, name, **changes):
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


def blocks_of_vllm(folder, tokens, nbytes):
    from vllm import LLM

    plain = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}
    sizes = {
        "max_model_len": tokens,
        "kv_cache_memory_bytes": nbytes,
        "gpu_memory_utilization": 0.1,  # It sizes nothing here, but this much must be free.
        "max_num_seqs": 2,
        "max_num_batched_tokens": 4096,
    }
    llm = LLM(folder, dtype="bfloat16", enable_prefix_caching=True, **plain, **sizes)
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


@pytest.mark.vllm
@pytest.mark.large
@pytest.mark.parametrize("name", ON_VLLM)
def test_vllm_starts_with_the_planned_least_and_has_the_planned_blocks(tmp_path, name):
    pool = VllmCache.of(shape_of(tmp_path, name, **ON_VLLM[name]), 1, 2, 2, torch.cuda.is_available())
    least = int(pool.longest(3000))
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        assert process.submit(blocks_of_vllm, str(tmp_path), 3000, least).result() == least // pool.block_bytes
