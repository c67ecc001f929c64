"""Writes Hugging Face folders, a block at a time: a model as `from_pretrained` loads it, or an adapter for peft."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from forge.config import snapshot
from forge.config.model import ModelSpec
from forge.config.paths import following
from forge.config.schema import LoraConfig
from forge.data.chat_format import find_turn_end
from forge.data.tokenizer import load_tokenizer
from forge.errors import RunError
from forge.models import lora
from forge.models.loading import by_block, empty_model

FILE_BYTES = 5 << 30
Weights = Iterable[tuple[str, Tensor]]


def skeleton(spec: ModelSpec) -> Any:
    return empty_model(replace(spec, dtype="float32", fixed_rope=False), torch.device("meta"))


def save_model(weights: Weights, spec: ModelSpec, template: str | None, folder: Path) -> None:
    """Write whole weights, in the model's order, and the tokenizer with the chat template that the run used."""
    model = skeleton(spec)
    model.config.architectures = [type(model).__name__]
    with writing(folder) as folder:
        model.config.save_pretrained(folder)
        _save_weights((revert_weight_conversion(model, block) for block in by_block(weights)), folder)
        # transformers refuses to save some generation configs that it loads, so the original is copied.
        if (original := Path(snapshot.model_folder(spec.folder), "generation_config.json")).is_file():
            (folder / original.name).write_bytes(original.read_bytes())
        else:
            GenerationConfig.from_model_config(model.config).save_pretrained(folder)
        (tokenizer := load_tokenizer(spec.tokenizer_folder, template, spec.trust_remote_code)).save_pretrained(folder)
        _stop_at_end_of_turn(tokenizer, folder / "generation_config.json")


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """The path to write a model to, which a rename of the run's folder does not affect."""
    try:
        folder.mkdir(exist_ok=True)
        with following(folder) as path:
            yield path
            # safetensors 0.8 writes by way of a temporary file, which only its owner may read, whatever the umask.
            (plain := path / ".mode").touch()
            for file in filter(Path.is_file, path.iterdir()):
                if file.stat().st_mode != plain.stat().st_mode:  # Some mounts have one mode, and refuse any chmod.
                    shutil.copymode(plain, file)
            plain.unlink()
    except Exception as error:
        # tokenizers reports a full disk as a bare Exception.
        if isinstance(error, OSError | SafetensorError) or "(os error " in str(error):
            raise RunError(f"{folder} cannot be written: {getattr(error, 'strerror', None) or error}") from None
        raise


def _stop_at_end_of_turn(tokenizer: Any, path: Path) -> None:
    """Training ends every turn with the template's token, which a base model's files may not name."""
    end, settings = next(iter(find_turn_end(tokenizer).token_ids), None), json.loads(path.read_bytes())
    named = settings.get("eos_token_id")
    stops = named if isinstance(named, list) else [] if named is None else [named]
    if end is not None and end not in stops:
        path.write_text(json.dumps(settings | {"eos_token_id": [*stops, end]}, indent=2))


def _save_weights(blocks: Iterable[dict[str, Tensor]], folder: Path) -> None:
    written: list[dict[str, int]] = []
    for tensors in _files(blocks):
        save_file(tensors, folder / f"part-{len(written)}", {"format": "pt"})
        written.append({name: tensor.nbytes for name, tensor in tensors.items()})
    if len(written) == 1:
        (folder / "part-0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for index, sizes in enumerate(written):
        path = (folder / f"part-{index}").rename(folder / f"model-{index + 1:05}-of-{len(written):05}.safetensors")
        places |= dict.fromkeys(sizes, path.name)
    listing = {"metadata": {"total_size": sum(sum(sizes.values()) for sizes in written)}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _files(blocks: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    size = 0
    for name, tensor in (item for block in blocks for item in block.items()):
        if held and size + tensor.nbytes > FILE_BYTES:
            yield held
            held, size = {}, 0
        held[name] = tensor.detach().contiguous()
        size += tensor.nbytes
    yield held


def with_adapters(weights: Weights, adapters: Mapping[str, Tensor], spec: ModelSpec, config: LoraConfig) -> Weights:
    """The starting `weights` in float32, each with its adapter merged in. They have their plain names."""
    model = skeleton(spec)
    for name, tensor in weights:
        a, b = map(adapters.get, lora.factor_names(name))
        if a is not None and b is not None:
            tensor = lora.merged(model, name, tensor, 0, a, b, config)
        yield name, tensor.float() if tensor.is_floating_point() else tensor


def save_adapter(
    adapters: Mapping[str, Tensor], spec: ModelSpec, config: LoraConfig, base: str, template: str | None, folder: Path
) -> None:
    """`base` is the name under which peft finds the starting model."""
    import peft

    model = skeleton(spec)
    settings = lora.peft_config(model, config)
    experts = [name.removesuffix("_lora_A") for name in adapters if name.endswith("_lora_A")]
    settings.target_parameters = experts or None
    layers = sorted(settings.target_modules)
    wrapped = peft.get_peft_model(model, settings)
    # peft 0.22 cuts 20 names or more to their ends, and as it loads would take `down_proj` for the routed experts' too.
    wrapped.active_peft_config.target_modules = layers
    # No folder holds random weights, and peft would put the adapter on the pretrained ones.
    wrapped.active_peft_config.base_model_name_or_path = base if spec.random_seed is None else "init=random"
    tensors = dict(adapters)
    # peft wraps a module of experts once for each of its weights, and has two matrices for all the experts.
    for path, wrapper in model.named_modules():
        if isinstance(wrapper, peft.tuners.lora.ParamWrapper):
            a, b = map(tensors.pop, lora.factor_names(lora.plain_name(f"{path}.{wrapper.parameter_name}")))
            tensors[f"{path}.lora_A.default.weight"] = a.flatten(0, 1)
            tensors[f"{path}.lora_B.default.weight"] = b.permute(1, 2, 0).flatten(1)
    if {name: t.shape for name, t in tensors.items()} != {name: t.shape for name, t in lora.adapters_of(model).items()}:
        raise RuntimeError(f"peft {peft.__version__} lays this adapter out in another way; export it merged")
    state = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    with writing(folder) as folder:
        wrapped.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # A model card with nothing filled in.
        load_tokenizer(spec.tokenizer_folder, template, spec.trust_remote_code).save_pretrained(folder)
