"""Conversations for the tiny tokenizer, and SFT's loss on them by plain transformers."""

import random

import torch

from apps.sft.main import SftConfig
from forge.config.loading import build, parse_override
from forge.data.examples import load_rows
from tests import tiny


def chat(*contents):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def random_chats(count, seed=0):
    generator = random.Random(seed)

    def words():
        return " ".join(generator.choices(tiny.WORDS[7:], k=generator.randint(1, 6)))

    return [{"messages": chat(*(words() for _ in range(2 * generator.randint(1, 3))))} for _ in range(count)]


def sft_config(path, *overrides):
    settings = ("model=tiny", f"dataset.path={path}", "max_sequence_tokens=64", *overrides)
    return build(SftConfig, [parse_override(text, SftConfig) for text in settings])


def rows_of(path, *overrides, tokenizer=None, vocabulary=None):
    config = sft_config(path, *overrides)
    rows = load_rows(config.dataset, config, tokenizer or tiny.tokenizer(), vocabulary)
    return [rows[index] for index in range(len(rows))]


def marked(rows, tokenizer=None):
    """Each sequence's tokens, with a * after those that carry loss."""
    names = (tokenizer or tiny.tokenizer()).convert_ids_to_tokens
    return [
        " ".join(
            name + "*" * int(loss) for name, loss in zip(names(one.token_ids.tolist()), one.loss_mask, strict=True)
        )
        for row in rows
        for one in row
    ]


TINY_WITH_MARKS = (
    "<s>{% for m in messages %} {{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} <end>{% endgeneration %}{% else %}{{ m.content }} <end>{% endif %}{% endfor %}"
)


def plain_loss(model, tokenizer, records, template=TINY_WITH_MARKS):
    """The model's own loss on one padded batch, with the mask that transformers takes from `{% generation %}`."""
    batch = tokenizer.apply_chat_template(
        [record["messages"] for record in records],
        chat_template=template,
        return_assistant_tokens_mask=True,
        padding=True,
        return_tensors="pt",
    )
    labels = torch.where(batch["assistant_masks"].bool(), batch["input_ids"], -100)
    return model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels, use_cache=False).loss
