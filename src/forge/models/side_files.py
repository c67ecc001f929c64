"""Writes what an export holds beside its weights: configs, the tokenizer, the processor, remote code and the licence.

They are the publisher's own files where that is possible. Only known kinds are copied, since the starting model's
folder may also hold logs, optimizer states or secrets.
"""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from forge.config import snapshot
from forge.config.model import LICENCE_FILES, ModelSpec, read_json
from forge.data.chat_format import find_turn_end
from forge.data.tokenizer import load_tokenizer

_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TOKENIZER = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json", "tokenizer.*.json"),
    *("tokenizer.model", "tiktoken.model", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_QUANTIZATION = ("quantization_config", "compression_config", "expert_dtype")
_DTYPES = ("dtype", "torch_dtype")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+([\w, ]+))", re.MULTILINE)


def save_configs(model: Any, spec: ModelSpec, dtype: str, changes: dict[str, Any], folder: Path) -> None:
    """The generation config, and `config.json` with no other change than `changes` and how the weights are stored."""
    source = Path(snapshot.model_folder(spec.folder))
    config = _retyped(read_json(source / "config.json"), dtype)
    for part in (config, config.get("text_config") or {}):
        part.update(changes)
    if not config.keys() & _DTYPES:
        config["dtype"] = dtype
    if type(model).__name__ not in (config.get("architectures") or ()):  # It named a base model, or nothing.
        config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _copy_code(source, folder, config)
    # transformers refuses to save some generation configs that it loads, so the original is copied.
    if not _copy(source, folder, ["generation_config.json"]):
        GenerationConfig.from_model_config(model.config).save_pretrained(folder)


def _retyped(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    return {
        key: _retyped(value, dtype) if isinstance(value, dict) else dtype if key in _DTYPES else value
        for key, value in config.items()
        if key not in _QUANTIZATION
    }


def save_processor_and_licence(spec: ModelSpec, folder: Path) -> None:
    source = Path(snapshot.model_folder(spec.folder))
    _copy(source, folder, LICENCE_FILES)
    for path in _copy(source, folder, _PROCESSOR):
        _copy_code(source, folder, settings := read_json(path))
        of_images = settings if path.name == "preprocessor_config.json" else settings.get("image_processor")
        if of_images and spec.image_processor_kwargs:
            of_images |= spec.image_processor_kwargs
            path.write_text(json.dumps(settings, indent=2))


def save_tokenizer(spec: ModelSpec, template: str | None, folder: Path) -> None:
    """With the chat template that the run used. It comes last, as it corrects the other files."""
    source = Path(snapshot.model_folder(spec.tokenizer_folder))
    tokenizer = load_tokenizer(spec.tokenizer_folder, template, spec.trust_remote_code)
    if template or spec.tokenizer_folder != spec.folder:  # Copied, it might take its class from another config.json.
        tokenizer.save_pretrained(folder)
        if (path := folder / _PROCESSOR[0]).is_file() and (settings := read_json(path)).pop("chat_template", None):
            path.write_text(json.dumps(settings, indent=2))  # A processor would prefer that template to the run's.
        _copy_code(source, folder, tokenizer.init_kwargs)
    else:
        copy_tokenizer(source, folder, tokenizer.vocab_files_names.values())
    if (path := folder / "generation_config.json").is_file():
        _stop_at_end_of_turn(tokenizer, path)


def copy_tokenizer(source: Path, folder: Path, vocabulary_files: Iterable[str] = ()) -> None:
    """Those of its files that `source` has, with the chat templates."""
    _copy(source, folder, [*_TOKENIZER, *vocabulary_files, "chat_template.json"])
    if (path := source / _TOKENIZER[0]).is_file():
        _copy_code(source, folder, read_json(path))


def _copy(source: Path, folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Returns the copies."""
    copies = {
        path: folder / path.relative_to(source) for one in patterns for path in source.glob(one) if path.is_file()
    }
    for path, copy in copies.items():
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    return list(copies.values())


def _copy_code(source: Path, folder: Path, settings: dict[str, Any]) -> None:
    """The modules that `auto_map` names, and those that they import from beside them."""
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(settings.get("auto_map")))
    for module in modules:
        for path in _copy(source, folder, [f"{module}.py"]):
            imports = _RELATIVE_IMPORT.findall(path.read_text("utf-8", "replace"))
            modules += {name for found in imports for name in re.findall(r"\w+", "".join(found))} - set(modules)


def _stop_at_end_of_turn(tokenizer: Any, path: Path) -> None:
    """Training ends every turn with the template's token, which a base model's files may not name."""
    end, settings = next(iter(find_turn_end(tokenizer).token_ids), None), json.loads(path.read_bytes())
    named = settings.get("eos_token_id")
    stops = named if isinstance(named, list) else [] if named is None else [named]
    if end is not None and end not in stops:
        path.write_text(json.dumps(settings | {"eos_token_id": [*stops, end]}, indent=2))
