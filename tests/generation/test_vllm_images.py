"""vLLM's log-probs after images, against plain transformers."""

import pytest
import torch

from forge.data.messages import with_own_images
from forge.data.rows import Row
from forge.data.tokenizer import encode_prompt, load_run_tokenizer
from forge.generation.engine import Request
from forge.models.loading import weights_of
from tests import pictures, published, tiny
from tests.generation.serving import TOLERANCE, Serving
from tests.pictures import noise, said

pytestmark = pytest.mark.vllm
# Longer than a block of the prefix cache. The first two have equal ids.
REST = " w8" * 140
CHATS = ([said(noise(0), REST)], [said(noise(1), REST)], [said(noise(0), " w9 ", noise(2, (16, 40)))])


@pytest.mark.parametrize("settings", [{}, {"do_image_splitting": False}], ids=["tiles", "whole"])
def test_each_image_and_each_version_has_its_own_logprobs(tmp_path, settings):
    folder = pictures.write("idefics3", tmp_path)
    seeing = {"vision": "trained", "image_processor_kwargs": settings}
    tokenizer = load_run_tokenizer(tiny.spec(folder, **seeing))
    prompts = [encode_prompt(tokenizer, Row(with_own_images(chat), None, {}, ""), None) for chat in CHATS]
    model, own = published.load(folder), pictures.processor(folder, **settings)
    with Serving("vllm", folder, spec=seeing) as serving, torch.no_grad():
        for _ in range(2):
            for name, weight in model.named_parameters():
                weight.copy_((weight + 0.1 * (".vision_model" in name) * torch.randn_like(weight)).bfloat16())
            serving.run(serving.send(weights_of(model)))
            for ids in prompts:
                # transformers would take a sampled image token for the place of an image.
                drawn = [one.sample for one in serving.generate(Request(ids, 12, 4))[0]]
                samples = [one for one in drawn if model.config.image_token_id not in one.target_ids]
                assert len(samples) >= 3
                for sample in samples:
                    wanted = pictures.sample_logprobs(model, own, sample)
                    torch.testing.assert_close(torch.tensor(sample.values["logprobs"]), wanted, atol=TOLERANCE, rtol=0)
