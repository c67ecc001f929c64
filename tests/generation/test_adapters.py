"""Engines that are sent only an adapter, against peft's model."""

import asyncio
from dataclasses import replace

import pytest
from peft import PeftModel

from forge.generation.engine import Request
from tests import plain, tiny
from tests.generation.serving import Serving, assert_drawn_from, versions_of
from tests.generation.test_engine_contract import LONG_PROMPT, PROMPT, VLLM
from tests.models.test_lora import LORA, adapted
from tests.training.test_trainer import ALONE

CASES = [
    ("torch", "qwen3"),
    ("torch", "deepseek_v3"),
    pytest.param("vllm", "qwen3", marks=VLLM),
    *(pytest.param("vllm", name, marks=[*VLLM, pytest.mark.large]) for name in ("llama", "mistral", "qwen2")),
]


@pytest.mark.parametrize(("engine", "architecture"), CASES)
def test_each_adapter_replaces_the_last_also_under_a_running_request(model_folder, tmp_path, engine, architecture):
    folder, settings, models, versions = model_folder(architecture), ("trainer.lora.rank=6",), [], []
    adapter = tiny.config(*LORA, *settings).trainer.lora
    for seed in (0, 1):
        trainer = adapted(ALONE, replace(tiny.spec(folder), synced_adapter=adapter), *settings, seed=seed)
        trainer.export(tmp_path / str(seed))
        models.append(PeftModel.from_pretrained(plain.load(folder), tmp_path / str(seed)))
        versions.append({shard.name: shard.tensor for shard in trainer.shards()})
    assert all("lora_" in name for name in versions[0])

    with Serving(engine, folder, adapter=adapter) as serving:
        for model, version in zip(models, versions, strict=True):
            serving.run(serving.send(version))
            request = Request(LONG_PROMPT, 3, 8)
            assert_drawn_from(model, request, *serving.generate(request))

        async def swap_while_decoding():
            running = serving.engine.generate(Request(PROMPT, 2, 500))
            while not running.done():
                await serving.send(versions[1])
                await asyncio.sleep(0.02)
            return await running

        episodes = serving.run(swap_while_decoding())
        assert len(set(versions_of(episodes[0]))) > 1
        assert_drawn_from(models[1], Request(PROMPT, 2, 500), episodes)
