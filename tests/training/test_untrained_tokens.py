import pytest
import torch

from apps.sft.main import NegativeLogLikelihood
from forge.errors import InputError
from forge.rl.types import Batch, Group
from forge.training.world import World
from tests import plain, tiny
from tests.data.chats import sft_config
from tests.ranks import on_ranks
from tests.trainers import Trainer


def first_step(world, folder, rank, last_token):
    """The refusal, if there is one."""
    config = sft_config("unread", f"trainer.lora.rank={rank}")
    trainer = Trainer(config, tiny.spec(folder), world, NegativeLogLikelihood)
    prompt = tiny.group(4, []).prompt
    try:
        trainer.train_step(Batch(1, (Group(prompt, (tiny.episode(prompt.token_ids, (9, last_token)),)),)))
    except InputError as error:
        return str(error)


@pytest.fixture(params=["llama", "qwen3"], ids=["tied", "untied"])
def base_model(request, model_folder, tmp_path):
    """Its head's row for </s> is nearly that of the last tokens."""
    model = plain.load(model_folder(request.param))
    rows = model.lm_head.weight.data
    rows[-5:] = rows[tiny.EOS] * torch.linspace(0.99, 1.02, 5)[:, None]
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def test_lora_is_refused_only_for_targets_that_its_frozen_head_cannot_tell_apart(base_model):
    alone = World(0, 1, torch.device("cpu"))
    assert "hold </s>, which the model's head cannot tell from" in first_step(alone, base_model, 2, tiny.EOS)
    assert first_step(alone, base_model, 2, tiny.BOS) is None
    assert first_step(alone, base_model, 0, tiny.EOS) is None


@pytest.mark.actors
@pytest.mark.parametrize("base_model", ["llama"], indirect=True)
def test_every_rank_refuses_though_each_holds_a_part_of_the_head(base_model):
    assert all("</s>" in refusal for refusal in on_ranks(2, first_step, base_model, 2, tiny.EOS))
