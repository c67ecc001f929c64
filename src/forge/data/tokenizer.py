"""Loads the tokenizer, and turns a row into the prompt's token ids."""

from typing import Any

from forge.config.paths import expanded
from forge.data.rows import Row
from forge.data.turns import Tools
from forge.errors import InputError


def read_chat_template(path: str) -> str:
    try:
        return expanded(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"chat_template={path} cannot be read as UTF-8 text: {error}") from None


def load_tokenizer(folder: str, chat_template: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # A damaged file can give any error, even a bare Exception.
        raise InputError(f"the tokenizer in {folder} cannot be loaded: {error!r}") from None
    if chat_template:
        tokenizer.chat_template = read_chat_template(chat_template)
    return tokenizer


def unseen_token_ids(tokenizer: Any) -> frozenset[int]:
    """The special tokens that a response's text leaves out. Those around reasoning stay, for the rewards."""
    added = tokenizer.added_tokens_decoder
    special = {index for index, token in added.items() if token.special}
    tags = {index for index, token in added.items() if token.content in ("<think>", "</think>")}
    return frozenset(special.union(tokenizer.all_special_ids) - tags)


def encode_prompt(tokenizer: Any, row: Row, system_prompt: str | None, tools: Tools | None = None) -> tuple[int, ...]:
    """Apply the chat template. A tokenizer that has none takes a text prompt as it is."""
    if not tokenizer.chat_template:
        if system_prompt or not isinstance(row.prompt, str):
            raise InputError(
                f"{row.source}: chat messages and dataset.system_prompt need a chat template, and the "
                "tokenizer has none; set chat_template to a Jinja file"
            )
        return tuple(tokenizer.encode(row.prompt))

    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    if system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    messages, options = tools.offered(messages) if tools else (messages, {})
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(f"{row.source}: the chat template fails on this prompt: {error}") from None
    # The template writes the special tokens itself; the tokenizer would add a second BOS.
    return tuple(tokenizer.encode(text, add_special_tokens=False))
