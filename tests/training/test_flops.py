import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from forge.models.loading import empty_model, load_model
from forge.models.packing import MicroBatch
from forge.training.flops import FlopCounter
from tests import families, tiny


def counter(folder, name, vision="unused", **settings):
    spec = tiny.spec(families.FAMILIES[name](folder, families.word_tokenizer(), **settings), vision=vision)
    return FlopCounter(empty_model(spec, torch.device("meta")))


def sequence(tokens):
    return MicroBatch().add([5], [[7] * tokens])


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_e", "glm4_moe_lite"])
def test_a_tokens_flops_are_three_times_the_products_of_its_forward_pass(tmp_path, name):
    """One token sees one key, so the model's own attention computes nothing that it masks."""
    count = counter(tmp_path, name, vision="trained")
    model = load_model(tiny.spec(str(tmp_path)), torch.float32)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as real:
        model(torch.tensor([[5]]), use_cache=False)
    assert count(sequence(1)) == pytest.approx(3 * real.get_total_flops(), rel=0.02)


@pytest.mark.parametrize(("name", "channels"), [("qwen3_5", 4 * 32), ("nemotron3_nano", 4 * 16), ("gpt_oss", 4 * 16)])
def test_only_the_one_layer_of_full_attention_costs_more_with_each_token(tmp_path, name, channels):
    first, second, third = map(counter(tmp_path, name), map(sequence, (100, 101, 102)))
    assert (third - second) - (second - first) == 12 * channels
