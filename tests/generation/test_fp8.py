"""vLLM with `policy.quantization: fp8`, against transformers in float32."""

import pytest
import torch
from peft import PeftModel

from forge.generation.engine import Request
from tests import plain, tiny
from tests.generation.serving import Serving, logprobs_of
from tests.generation.test_engine_contract import LONG_PROMPT, VLLM
from tests.models.test_lora import LORA, adapted
from tests.training.test_trainer import ALONE

pytestmark = [pytest.mark.gpu, *VLLM]

# SmolLM2-360M's widths, which are no multiples of 128.
SMOL = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
SMOL |= {"head_dim": 64, "initializer_range": 0.02}
WIDE = {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 128, "initializer_range": 0.02}
REQUEST = Request(LONG_PROMPT, 8, 24)


def gap(model, episodes):
    expected = [plain.logprobs(model, LONG_PROMPT, one.token_ids) for one in episodes]
    return (torch.cat([*map(logprobs_of, episodes)]) - torch.cat(expected)).abs().mean().item()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", SMOL), ("qwen2", WIDE), pytest.param("qwen3_moe", {}, marks=pytest.mark.large)],
)
def test_each_sync_is_quantized_and_served(model_folder, architecture, settings):
    with Serving("vllm", model_folder(architecture, **settings), quantization="fp8", max_batch_size=8) as serving:
        last = serving.serve(0, 0.01 if settings else 0.05)
        for seed in (1, 2):
            model = serving.serve(seed, 0.01 if settings else 0.05)
            (episodes,) = serving.generate(REQUEST)
            assert gap(model, episodes) < gap(last, episodes) / 4
            last = model


@pytest.mark.large
def test_an_adapter_is_served_on_a_quantized_base(model_folder, tmp_path):
    folder, adapter = model_folder("qwen3"), tiny.config(*LORA).trainer.lora
    trainer = adapted(ALONE, tiny.spec(folder, synced_adapter=adapter))
    trainer.export(tmp_path)
    with Serving("vllm", folder, adapter=adapter, quantization="fp8", max_batch_size=8) as serving:
        serving.run(serving.send({shard.name: shard.tensor for shard in trainer.shards()}))
        (episodes,) = serving.generate(REQUEST)
    model = PeftModel.from_pretrained(plain.load(folder), tmp_path, torch_device="cpu")
    assert gap(model, episodes) < gap(plain.load(folder), episodes) / 4
