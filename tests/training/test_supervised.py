import pytest
import torch
from transformers import AutoTokenizer

from apps.sft.main import NegativeLogLikelihood
from forge.cli import main
from forge.config.model import find_model
from forge.rl.datasets import Conversations
from forge.rl.types import Batch
from forge.training.world import World
from tests import plain, tiny
from tests.data.chats import TINY_WITH_MARKS, chat, plain_loss, random_chats, rows_of, sft_config
from tests.data.files import saved
from tests.trainers import Trainer

SMOL_WITH_MARKS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}"
)


def assert_as_plain_transformers(tmp_path, folder, records, template):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), plain.load(folder)
    (loss := plain_loss(model, tokenizer, records, template)).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}

    raw, packed = saved(tmp_path / "raw.jsonl", records).path, str(tmp_path / "packed.arrow")
    assert main(["data", "prepare", raw, packed, f"model={folder}", "max_sequence_tokens=64", "--pack=128"]) == 0
    for path, budget in [(raw, 1), (raw, 8192), (packed, 128)]:
        config = sft_config(path, f"trainer.max_tokens_per_microbatch={budget}")
        trainer = Trainer(config, tiny.spec(folder), World(0, 1, torch.device("cpu")), NegativeLogLikelihood)
        rows = rows_of(path, tokenizer=tokenizer)
        groups = Conversations(config, tiny.spec(folder))._as_groups(rows, 1, held_out=False)
        found = trainer.backward(groups)[2]
        validation = trainer.evaluate(Batch(0, groups)).results()["avg_loss"]
        print(f"{path} at {budget}: {found:.7f}, validation {validation:.7f}, plain {loss.item():.7f}")
        assert [found, validation] == pytest.approx([loss.item()] * 2, abs=1e-4)
        plain.assert_same_tensors({name: p.grad for name, p in trainer.lm.model.named_parameters()}, gradients)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_the_loss_and_its_gradient_equal_plain_transformers_packed_or_not(tmp_path, model_folder, architecture):
    assert_as_plain_transformers(tmp_path, model_folder(architecture), random_chats(9), TINY_WITH_MARKS)


@pytest.mark.large
def test_so_do_those_of_a_real_model_with_its_own_template(tmp_path):
    chats = [
        chat("What is the capital of France?", "Paris.", "And of Japan?", "Tokyo, or 東京."),
        chat("Add 17 and 25.", "17 + 25 = 42"),
        chat("Square x in Python.", "```python\ndef square(x):\n    return x * x\n```\n"),
        chat("Say hi.", " Hi! 🙂"),
    ]
    records = [{"messages": [{"role": "system", "content": "Be brief."}, *turns]} for turns in chats]
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=True)
    assert_as_plain_transformers(tmp_path, folder, records, SMOL_WITH_MARKS)
