"""Chat templates in the manner of each family of models, and a tokenizer of single bytes for any template."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OPENS_THINK = CHATML + "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NO_END = "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|model|>' }}{{ m.content }}{% endfor %}" + (
    "{% if add_generation_prompt %}<|model|>{% endif %}"
)
_CONTROL = r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"


def byte_tokenizer(template, special=None, extra=()):
    """The template's control tokens are special, unless `special` lists others. Its eos is `</s>`."""
    alphabet = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = re.findall(_CONTROL, template or "") if special is None else special
    backend.add_special_tokens(sorted({"<s>", "</s>", *special, *extra}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def with_tools(call, before="", after="", result="{{ m.content }}"):
    """ChatML that lists tools, writes each call `c` as `call`, and keeps reasoning until the user speaks again."""
    return (
        "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content and 'user' not in messages[loop.index :] | map(attribute='role') %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}"
        + before
        + "{% for one in m.tool_calls %}{% set c = one.function %}"
        + call
        + "{% endfor %}"
        + after
        + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


JSON_CALLS = with_tools("<tool_call>{{ c | tojson }}</tool_call>")
