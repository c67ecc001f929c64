"""vLLM's log-probs after images, against plain transformers."""

from contextlib import contextmanager

import pytest
import torch

from forge.data.messages import with_own_images
from forge.data.rows import Row
from forge.data.tokenizer import encode_prompt, load_run_tokenizer
from forge.errors import InputError
from forge.generation.engine import Request
from tests import pictures, plain, published, tiny
from tests.generation.serving import ON_GPU, Serving, logprobs_of
from tests.generation.vllm_families import SIZES, dtype_for, kernels_at_hand, version_of
from tests.pictures import noise, said

pytestmark = pytest.mark.vllm
# Longer than a block of the prefix cache. The first two have equal ids.
REST = " w8" * 140
CHATS = ([said(noise(0), REST)], [said(noise(1), REST)], [said(noise(0), " w9 ", noise(2, (16, 40)))])
LIMITS = {"float32": 1e-3 if ON_GPU else 1e-4, "bfloat16": 0.2}
# vLLM relies on both, and they hold for the published models: a window holds a whole image, and the padding is id 0.
GEMMA = {"sliding_window": 128, "pad_token_id": 0}
# So that positions without M-RoPE would be further off than bfloat16's limit.
QWEN = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
QWEN["rope_parameters"] = SIZES["qwen3_5"]["rope_parameters"] | {
    "rope_theta": 100.0,
    "partial_rotary_factor": 1.0,
    "mrope_section": [11, 11, 10],
}
OWN_SIZES = {"qwen3_5": QWEN, "gemma3": GEMMA, "gemma4": GEMMA, "gemma4_e": GEMMA}


@contextmanager
def serving_images(tmp_path, name, settings):
    """Gemma runs in float32, as rounding would hide whether an image's tokens see each other in both directions."""
    folder = pictures.write(name, tmp_path, **SIZES.get(name, {}) | OWN_SIZES.get(name, {}))
    dtype = "float32" if name.startswith("gemma") else dtype_for(name)
    seeing = {"vision": "trained", "image_processor_kwargs": settings}
    tokenizer = load_run_tokenizer(spec := tiny.spec(folder, dtype, **seeing))
    prompts = [encode_prompt(tokenizer, Row(with_own_images(chat), None, {}, ""), None) for chat in CHATS]
    with Serving("vllm", folder, dtype=dtype, spec=seeing, engine_args=kernels_at_hand(name)) as serving:
        yield serving, spec, prompts


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("idefics3", {"do_image_splitting": False}, id="one_tile"),
        *(pytest.param(name, {}, id=name) for name in ("idefics3", "qwen3_5", "gemma4_e")),
        *(pytest.param(name, {}, id=name, marks=pytest.mark.gpu) for name in ("gemma3", "gemma4")),
    ],
)
@torch.no_grad()
def test_each_image_and_each_version_has_its_own_logprobs(tmp_path, name, settings):
    torch.manual_seed(0)
    with serving_images(tmp_path, name, settings) as (serving, spec, prompts):
        model, own = published.load(serving.folder), pictures.processor(serving.folder, **settings)
        for _ in range(2):
            for key, weight in model.named_parameters():
                weight.copy_((weight + 0.1 * (".vis" in key) * torch.randn_like(weight)).bfloat16())
            serving.run(serving.send(version_of(model, spec)))
            for ids in prompts:
                # transformers would take a sampled image token for the place of an image.
                drawn = [one.sample for one in serving.generate(Request(ids, 16, 4))[0]]
                samples = [one for one in drawn if model.config.image_token_id not in one.target_ids]
                assert len(samples) >= 3
                for sample in samples:
                    gaps = torch.tensor(sample.values["logprobs"]) - pictures.sample_logprobs(model, own, sample)
                    assert gaps.abs().max() < LIMITS[spec.dtype]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_e"])
def test_gemma_4_embeds_a_spelled_or_sampled_placeholder_as_its_publishers_class_does(tmp_path, name):
    model = published.load(folder := pictures.write(name, tmp_path, **SIZES[name]))
    placeholders = {getattr(model.config, f"{kind}_token_id") for kind in ("image", "video", "audio")}
    with Serving("vllm", folder, dtype="float32", engine_args=kernels_at_hand(name)) as serving:
        serving.run(serving.send(version_of(model, tiny.spec(folder))))
        (episodes,) = serving.generate(Request(prompt := (1, 7, *placeholders, 8), 8, 40))
    assert any(placeholders & set(one.token_ids[:-1]) for one in episodes)
    for one in episodes:
        assert (logprobs_of(one) - plain.logprobs(model, prompt, one.token_ids)).abs().max() < LIMITS["float32"]


@pytest.mark.skipif(ON_GPU, reason="its kernels for a GPU can")
def test_images_that_need_attention_in_both_directions_are_refused_on_a_cpu(tmp_path):
    with serving_images(tmp_path, "gemma3", {}) as (serving, spec, prompts):
        serving.run(serving.send(version_of(published.load(serving.folder), spec)))
        assert serving.generate(Request((1, 7, 8), 1, 1))
        with pytest.raises(InputError, match=r"in both directions.* set policy.engine=torch"):
            serving.generate(Request(prompts[0], 1, 1))
