"""Tiny random sequence classifiers, and what plain transformers makes of one text."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests import tiny

SIZES = {"vocab_size": len(tiny.WORDS), "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.3}
# Unlike the policy's, so that a test can tell which one was applied.
TEMPLATE = "<s>{% for m in messages %} {{ m.role }} w63 {{ m.content }} </s>{% endfor %}"


def save_classifier(folder, family="llama", template=TEMPLATE, **settings):
    torch.manual_seed(1)
    usual = {"num_labels": 1, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
    config = AutoConfig.for_model(family, **SIZES | usual | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


@cache
def _loaded(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder)


def plain_logits(folder, text):
    """`text` has every token, the BOS too."""
    ids = tiny.tokenizer().encode(text, add_special_tokens=False)
    with torch.no_grad():
        return _loaded(folder)(torch.tensor([ids])).logits[0].tolist()
