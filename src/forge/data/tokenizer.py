"""Loads the tokenizer, and turns a row, with what tells the model of its tools, into the prompt's token ids."""

import importlib.util
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forge.config import snapshot
from forge.config.model import ModelSpec, importing_code, read_json, runs_tokenizer_code, untrusted_code
from forge.config.schema import EnvironmentConfig
from forge.data.chat_format import ChatFormat
from forge.data.columns import as_messages
from forge.data.image_cells import images_in
from forge.data.processor import Expansion, naming, with_processor
from forge.data.rows import Row
from forge.data.templating import Chat, Template, check_plain, template_of, tool_name, unlisted
from forge.data.tool_format import ToolFormat
from forge.environments import load_tools
from forge.errors import InputError
from forge.observability import notice


@dataclass(frozen=True)
class Tools:
    """The run's tools, and how the model is told of them."""

    schemas: list[dict[str, Any]]
    format: ToolFormat


def describe_tools(
    tokenizer: Any, config: EnvironmentConfig, variables: dict[str, Any] | None = None, parser: str | None = None
) -> Tools | None:
    """The run's tools, if it has any. Also refuses a template or a `parser` with which the turns could not go on."""
    if not (config.in_use or parser):
        return None
    if not tokenizer.chat_template:
        raise InputError("tools and environments need a chat template, and the tokenizer has none; set chat_template")
    tool_format = ToolFormat(chat := ChatFormat(tokenizer, variables, parser=parser))
    if config.fn:
        chat.between_turns((), [{"role": "user", "content": "?"}])
    schemas = [_schema(name, tool) for name, tool in load_tools(config).items()]
    if schemas or parser:
        tool_format.require_readable()
    if not schemas:
        return None
    tool_format.require_turns(schemas)
    if not tool_format.lists_tools:
        notice("the chat template takes no tools, so they are described in the first message")
    return Tools(schemas, tool_format)


def _schema(name: str, tool: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # It has several kinds of its own.
        raise InputError(
            f"the tool {name} needs type hints, and a docstring with Args for the model: {error}"
        ) from None


def read_chat_template(path: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(snapshot.read(path)), "utf-8-sig").read()
    except (OSError, UnicodeError) as error:
        raise InputError(f"chat_template={path} cannot be read as UTF-8 text: {error}") from None


def hide_torch_from_transformers() -> None:
    """For a process that only tokenises, which then starts in a third of the time. Other code can still import torch.

    transformers 5 looks for torch once, as it is imported, and has no switch. `sys.modules["torch"] = None` would break
    Monarch 0.7, which takes the key for a loaded torch.
    """
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # It would advise installing torch.
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: None if name == "torch" else find_spec(name, package)
    try:
        importlib.import_module("transformers")
    finally:
        importlib.util.find_spec = find_spec


def load_tokenizer(folder: str, chat_template: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    runs_code = runs_tokenizer_code(folder := snapshot.model_folder(folder), trust_remote_code)
    try:
        # Given no config, it would run the model's code too, to read config.json.
        config = PreTrainedConfig() if runs_code else _config_of_unknown(folder)
        with importing_code(runs_code):
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=runs_code)
    except Exception as error:  # A damaged file can give any error, even a bare Exception.
        if "trust_remote_code=True" in str(error):
            raise untrusted_code(f"the tokenizer in {folder}") from None
        raise InputError(f"the tokenizer in {folder} cannot be loaded: {error!r}") from None
    if chat_template:
        tokenizer.chat_template = read_chat_template(chat_template)
    return tokenizer


def _config_of_unknown(folder: str) -> Any:
    """For a model that transformers lacks: 5.27 would read config.json into its base class, and fail on scaled RoPE."""
    from transformers import PreTrainedConfig
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    stored = read_json(path) if (path := Path(folder, "config.json")).is_file() else {}
    if stored.get("model_type") in CONFIG_MAPPING_NAMES or not stored.get("auto_map"):
        return None
    named = {key: stored[key] for key in ("model_type", "model_name", "tokenizer_class") if key in stored}
    return PreTrainedConfig.from_dict(named | {"name_or_path": folder})


def load_run_tokenizer(spec: ModelSpec, chat_template: str | None = None) -> Any:
    """The tokenizer for a run's messages, which may have images."""
    return with_processor(
        load_tokenizer(spec.tokenizer_folder, chat_template, spec.trust_remote_code), spec, chat_template
    )


def require_same_vocabulary(spec: ModelSpec, name: str) -> None:
    """Refuse the model `name`, of `spec.folder`, unless its tokenizer has each token of the run's under the same id."""
    folders = (spec.tokenizer_folder, spec.folder)
    ours, theirs = (load_tokenizer(folder, None, spec.trust_remote_code).get_vocab() for folder in folders)
    if differing := sorted((index, token) for token, index in ours.items() if theirs.get(token) != index):
        index, token = differing[0]
        raise InputError(
            f"{name} has another tokenizer than the model that is trained, so it cannot score that one's tokens: "
            f"{len(differing):,} differ, the first being {token!r} with the id {index}"
        )


def encode_prompt(
    tokenizer: Any,
    row: Row,
    system_prompt: str | None,
    tools: Tools | None = None,
    variables: Mapping[str, Any] | None = None,
) -> tuple[int, ...]:
    """Apply the chat template, with the run's `tools` and `variables`. A tokenizer with none takes text as it is."""
    chat = _fitted(row, system_prompt, tools, variables)
    return encode_text(tokenizer, prompt_text(tokenizer, chat), chat)


def prompt_text(tokenizer: Any, chat: Chat, continues: bool = True) -> str:
    """The text after which the model speaks. If it `continues`, that is within a final turn of the assistant."""
    if not tokenizer.chat_template:
        check_plain(chat)
        return chat.messages[0]["content"]
    (template := template_of(tokenizer)).check_role(chat, len(chat.messages) - 1)
    return template.prompt(chat, continues)


def encode_text(tokenizer: Any, prompt: str, chat: Chat) -> tuple[int, ...]:
    """The ids of the template's text for `chat`, with its images."""
    expansion = Expansion.of(tokenizer, prompt, chat.messages, chat.source)
    special = needs_special_tokens(tokenizer, prompt)
    return expansion.with_images(tokenizer.encode(expansion.text, add_special_tokens=special))


def checked_prompts(
    tokenizer: Any,
    rows: Iterable[Row],
    system_prompt: str | None,
    tools: Tools | None,
    variables: Mapping[str, Any] | None,
) -> Iterator[Row]:
    """Refuse what is a row's own, if a part of it would not reach the model. It is quick enough for every row."""
    template = template_of(tokenizer) if tokenizer.chat_template else None
    check = template.check if template else check_plain
    passed: set[tuple[str, ...]] = set()
    for row in rows:
        if (shape := _plain_shape(row, template)) not in passed:
            check(_fitted(row, system_prompt, tools, variables))
            if shape:
                passed.add(shape)
            with naming(row.source):
                for image in images_in(row.prompt):
                    image.checked_size()
        yield row


def _plain_shape(row: Row, template: Template | None) -> tuple[str, ...] | None:
    """The roles of a row that is only ordinary text, on which alone its check depends. None for any other row."""
    if row.system or row.tools or row.chat_template_kwargs:
        return None
    if isinstance(row.prompt, str):
        return None if template and template.may_be_applied(row.prompt) else ("user",)
    for message in row.prompt:
        text = message["content"]
        if len(message) > 2 or not text.strip() or (template and template.may_be_applied(text)):
            return None
    return None if row.prompt[-1]["role"] == "assistant" else tuple([message["role"] for message in row.prompt])


def needs_special_tokens(tokenizer: Any, text: str) -> bool:
    """Whether the tokenizer is to add its own. After a template, or to text that has a BOS, it would add a second."""
    return not (tokenizer.chat_template or (tokenizer.bos_token and text.startswith(tokenizer.bos_token)))


def row_chat(row: Row, system_prompt: str | None, tools: Tools | None, variables: Mapping[str, Any] | None) -> Chat:
    messages = as_messages(row.prompt, row.system or system_prompt)
    schemas = unlisted(row.tools, messages)
    if tools and row.tools:
        if unknown := set(map(tool_name, row.tools)) - set(map(tool_name, tools.schemas)):
            raise InputError(f"{row.source}: the row offers the tool {min(unknown)}, which environment.tools lacks")
    elif tools:
        schemas = tools.schemas
    return Chat(messages, row.source, schemas, {**(variables or {}), **row.chat_template_kwargs})


def _fitted(row: Row, system_prompt: str | None, tools: Tools | None, variables: Mapping[str, Any] | None) -> Chat:
    chat = row_chat(row, system_prompt, tools, variables)
    return tools.format.fitted(chat) if tools else chat
