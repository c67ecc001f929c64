"""A trainer and an engine on one copy of the frozen weights, against peft's model and a trainer with its own."""

import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from forge.generation.engine import Request
from forge.models.shared_base import SharedBase, use_weights
from forge.weights.manifest import WeightsError
from tests import plain, tiny
from tests.generation.serving import DTYPE, ON_GPU, Serving, assert_drawn_from
from tests.generation.test_engine_contract import LONG_PROMPT, VLLM
from tests.models.test_lora import LORA, adapted
from tests.trainers import gradients_of
from tests.training.test_trainer import ALONE

ADAPTER = tiny.config(*LORA).trainer.lora
WORLD = replace(ALONE, device=torch.device("cuda", 0)) if ON_GPU else ALONE
CASES = [
    *(("torch", name) for name in ("llama", "qwen2")),
    pytest.param("vllm", "qwen2", marks=VLLM),
    *(pytest.param("vllm", name, marks=[*VLLM, pytest.mark.large]) for name in ("llama", "mistral", "qwen3")),
]


def shared(folder, **options):
    return tiny.spec(folder, DTYPE, synced_adapter=ADAPTER, shared_base=f"forge-test-{uuid.uuid4().hex}", **options)


@pytest.mark.parametrize(("engine", "architecture"), CASES)
def test_an_engine_serves_the_base_that_the_trainer_loaded(model_folder, tmp_path, engine, architecture):
    # vLLM pads this vocabulary. Biases and norms must differ too, for their order to matter.
    folder = str(shutil.copytree(model_folder(architecture, vocab_size=70), tmp_path / "model"))
    stored = load_file(file := Path(folder, "model.safetensors"))
    save_file({name: one + 0.2 * torch.randn_like(one) * (one.ndim == 1) for name, one in stored.items()}, file)
    trainer = adapted(WORLD, spec := shared(folder))
    trainer.export(tmp_path / "adapter")
    model = PeftModel.from_pretrained(plain.load(folder), tmp_path / "adapter", torch_device="cpu")
    file.unlink()  # So the engine has only the trainer's memory to take them from.

    with Serving(engine, folder, adapter=ADAPTER, spec={"shared_base": spec.shared_base}) as serving:
        serving.run(serving.send({shard.name: shard.tensor for shard in trainer.shards()}))
        request = Request(LONG_PROMPT, 3, 8)
        assert_drawn_from(model, request, *serving.generate(request))


@pytest.mark.parametrize("random_seed", [None, 3])
def test_a_trainer_has_the_same_gradients_as_with_its_own_base(model_folder, random_seed):
    spec = shared(model_folder("llama"), random_seed=random_seed)
    trainers = [adapted(WORLD, one) for one in (spec, replace(spec, shared_base=None))]
    for trainer in trainers:
        trainer.backward(tiny.groups())
    ours, expected = (gradients_of(trainer, WORLD) for trainer in trainers)
    plain.assert_same_tensors(ours, expected, 2e-2 if ON_GPU else 1e-9)


def test_a_model_that_holds_its_weights_in_another_way_is_refused(model_folder):
    base = SharedBase(shared(folder := model_folder("qwen3")), WORLD.device)
    with pytest.raises(WeightsError, match=r"does not hold model\.layers\.0\.mlp\.gate_proj\.weight"):
        use_weights(plain.load(folder).to(getattr(torch, DTYPE)), base.fused())


@pytest.mark.gpu
def test_a_trainer_on_a_shared_base_never_allocates_the_weights(model_folder):
    folder = model_folder("qwen3", num_hidden_layers=16, intermediate_size=65536)
    weights = Path(folder, "model.safetensors").stat().st_size // 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    adapted(WORLD, shared(folder), "trainer.lora.target_modules=[q_proj]")
    assert torch.cuda.max_memory_allocated() - before < weights / 2
