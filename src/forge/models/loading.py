"""Builds a `transformers` causal LM from a `ModelSpec`.

Its starting weights come one tensor at a time, so that a rank can keep its own part and drop the rest.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from forge.config import snapshot
from forge.config.model import ModelSpec, importing_code, read_json, read_model_config, refuse_adapter, untrusted_code
from forge.errors import InputError
from forge.models.stored import stored_tensors
from forge.models.towers import drop_unused_towers, language_model_in
from forge.observability import notice

Receiver = Callable[[str, Tensor], object]
"""Gets each parameter and buffer with its name. Tied parameters may come under any of their names."""

_MAPPINGS = (
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
)
MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def give_weights(spec: ModelSpec, config: Any, dtype: torch.dtype, receive: Receiver) -> None:
    """Give `receive` the starting weights, the same in every process. `config` is the model's, from transformers."""
    if spec.random_seed is None:
        _read(spec, config, dtype, receive)
        return
    with torch.device("meta"):
        model = model_class(config, spec.trust_remote_code)._from_config(config, dtype=torch.float32)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(spec.random_seed)
        _draw("", model, model, receive)


def _draw(path: str, module: nn.Module, owner: Any, receive: Receiver) -> None:
    """A block at a time, since a module may initialise its children."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    is_block = isinstance(module, GradientCheckpointingLayer)
    for name, child in () if is_block else module.named_children():
        _draw(f"{path}.{name}".lstrip("."), child, owner, receive)
    module.to_empty(device="cpu", recurse=is_block)
    tensors = dict(chain(module.named_parameters(path, is_block), module.named_buffers(path, is_block)))
    for tensor in tensors.values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    if is_block:
        module.apply(owner._init_weights)
    elif tensors:
        owner._init_weights(module)
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise InputError(f"init=random, but transformers does not initialise {type(owner).__name__}'s {name}")
        receive(name, tensor)
    module.to_empty(device="meta", recurse=is_block)


def _read(spec: ModelSpec, config: Any, dtype: torch.dtype, receive: Receiver) -> None:
    refuse_adapter(folder := spec.weights_folder)
    tensors = stored_tensors(folder, dtype, as_slices=True)
    with _handing_over(receive), _loading_used_parts(spec) as unused:
        model, report = model_class(config, spec.trust_remote_code).from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, expected = mismatched[0]
        raise InputError(f"{folder} holds {name} in the shape {[*stored]}, but its config needs {[*expected]}")
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them at random, and differently in each process.
        raise InputError(f"the weights in {folder} lack {len(missing)} tensors, such as {missing[0]}")
    for name, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if model.get_parameter_or_buffer(name) is not model.get_parameter_or_buffer(source):
            raise InputError(f"{folder} ties {name} to {source}, but they differ; set tie_word_embeddings to false")
    _account_for(folder, model, unused, report["unexpected_keys"])
    for name, buffer in model.named_buffers(remove_duplicate=False):
        receive(name, buffer)


def _account_for(folder: str, model: Any, unused: set[str], undeclared: Collection[str]) -> None:
    """Name the stored tensors that the model does not use. Refuse those without which it computes something else."""
    modules = dict(model.named_modules()) | dict(model.base_model.named_modules())
    settings = read_model_config(folder)
    mtp_layers = max(settings.get(key) or 0 for key in MTP_KEYS)
    if needed := [
        name for name in undeclared if _is_of_a_layer(modules, name) or _is_past_the_end(modules, name, mtp_layers)
    ]:
        raise InputError(
            f"{folder} holds {_summary(modules, needed)}, for which its config.json has no place, so the model would "
            "not compute what the weights were made for; correct config.json, or use unquantized weights"
        )
    if unused:
        notice(f"these tensors of {folder} are not trained, and are exported as they are: {_summary(modules, unused)}")


def _ancestors(name: str) -> list[str]:
    """The outermost first."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _is_of_a_layer(modules: Mapping[str, nn.Module], name: str) -> bool:
    """Whether a tensor is a weight's scale or bias, or of a layer that a block lacks. A vision tower's is neither."""
    if name.endswith("._extra_state"):  # Transformer Engine leaves its bookkeeping beside weights of any type.
        return False
    if (owner := modules.get(name.rpartition(".")[0])) is not None:
        return bool(list(owner.parameters(recurse=False)))  # Old checkpoints hold attention's masks beside no weight.
    return any(isinstance(modules.get(path), GradientCheckpointingLayer) for path in _ancestors(name))


def _is_past_the_end(modules: Mapping[str, nn.Module], name: str, mtp_layers: int) -> bool:
    """Whether a tensor is of a block after the last. Multi-token prediction layers come there, and change no logit."""
    for path in _ancestors(name):
        parent, _, index = path.rpartition(".")
        if isinstance(blocks := modules.get(parent), nn.ModuleList) and index.isdecimal():
            return int(index) >= len(blocks) + mtp_layers
    return False


def _summary(modules: Mapping[str, nn.Module], names: Collection[str]) -> str:
    """The names, with a * for the number of a block, and for all within a part that the model lacks."""
    parts = (next((path for path in _ancestors(name) if path not in modules), None) for name in names)
    patterns = {
        re.sub(r"\.\d+\.", ".*.", part or name) + ".*" * bool(part) for name, part in zip(names, parts, strict=True)
    }
    return ", ".join(sorted(patterns))


@contextmanager
def _loading_used_parts(spec: ModelSpec) -> Iterator[set[str]]:
    """In this block `from_pretrained` reads no tower that the run leaves out, and prints no report.

    It gives the other stored tensors that went unused. `from_pretrained` does not return those that a model declares
    that it ignores (transformers 5.17, 5.27).
    """
    unused: set[str] = set()
    load = PreTrainedModel._load_pretrained_model

    def load_used(model: Any, *args: Any, **kwargs: Any) -> Any:
        before = set(model.state_dict())
        drop_unused_towers(model, spec)
        report, offloaded = load(model, *args, **kwargs)
        for name, error in report.conversion_errors.items():
            cause = error.strip().splitlines()[-2]
            raise InputError(f"the weights in {spec.weights_folder} cannot be put together as {name}: {cause}")
        report.unexpected_keys -= before
        unused.update(report.unexpected_keys)
        return report, offloaded

    with (
        patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load_used)),
        patch("transformers.modeling_utils.log_state_dict_report"),
    ):
        yield unused


def widen_saved_buffers(module: nn.Module) -> None:
    """Every role holds them in float32, as the trainer does: a router's bias in bfloat16 picks other experts."""
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
            setattr(module, name, buffer.float())


@contextmanager
def _handing_over(receive: Receiver) -> Iterator[None]:
    """In this block `from_pretrained` finds, renames and converts each parameter as always, and keeps none."""
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}

    def note(parent: nn.Module, name: str, module: nn.Module) -> None:
        parents.setdefault(module, (parent, name))
        if module is not None:
            widen_saved_buffers(module)

    def take(module: nn.Module, name: str, parameter: Tensor) -> Any:
        if parameter.is_meta or hasattr(parameter, "forge_stand_in"):
            return None
        while module in parents:
            module, own_name = parents[module]
            name = f"{own_name}.{name}"
        receive(name, parameter.detach())
        # It takes no memory, and transformers can still tell whether two stored tensors are alike enough to tie.
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        # In parts, since a CPU first casts all that it sums, which for a whole tensor takes longer than reading it.
        sums = [part.sum(dtype=torch.float32) for part in values.detach().flatten().split(1 << 21)]
        stand_in: Any = nn.Parameter(torch.stack(sums).sum().expand(parameter.shape))
        stand_in.forge_stand_in = stand_in._is_hf_initialized = True
        return stand_in

    # Its threads would read the whole checkpoint ahead.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with hooks.register_module_module_registration_hook(note), hooks.register_module_parameter_registration_hook(take):
        yield


def load_hf_config(spec: ModelSpec) -> Any:
    """The config of the plain, unquantized model. Only the language model's, if `architectures` names that alone."""
    folder = snapshot.model_folder(spec.folder)
    if (is_remote := bool(remote_class(folder))) and not spec.trust_remote_code:
        raise untrusted_code(f"the model in {folder}")
    try:
        with importing_code(is_remote):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=is_remote)
            chosen = model_class(config, spec.trust_remote_code)
    except (ValueError, OSError, ImportError, StrictDataclassError) as error:
        raise InputError(f"the model in {folder} cannot be loaded: {error}") from None
    if chosen is None:
        raise InputError(f"the model in {folder} is a {config.model_type}, not a causal language model")
    text = config.get_text_config()
    for part in (config, text):  # The weights are dequantized as they are read.
        vars(part).pop("quantization_config", None)
    if chosen.config_class is type(text) is not type(config):
        text.architectures, text.name_or_path, config = [chosen.__name__], config.name_or_path, text
    if spec.fixed_rope:
        _fix_long_rope(text, spec.max_tokens)
    return config


def model_class(config: Any, trust_remote_code: bool = False) -> Any:
    """The class that the config's `architectures` names, if it writes text. A base model's gets a head."""
    if config.is_encoder_decoder:
        return None
    if trust_remote_code and (reference := remote_class(config.name_or_path)):
        return get_class_from_dynamic_module(reference, config.name_or_path)
    whole = [mapping[type(config)] for mapping in _MAPPINGS if type(config) in mapping]
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config.get_text_config()), None)
    named = [one for one in (*whole, text_only) if one and one.__name__ in (config.architectures or ())]
    # Models that also speak, such as Qwen3-Omni, are several models behind one `generate`.
    return next((one for one in named or whole if one.forward is not nn.Module.forward), None)


def remote_class(folder: str) -> str | None:
    """The model's class in the folder's own code, as `module.Class`, unless transformers has that class too."""
    settings = read_json(Path(folder, "config.json"))
    classes = settings.get("auto_map") or {}
    if not (reference := classes.get("AutoModelForCausalLM") or classes.get("AutoModelForImageTextToText")):
        return None
    named = (settings.get("architectures") or [reference.rpartition(".")[2]])[0]
    # transformers spells some in another way than their publishers, such as Phimoe and Mpt.
    is_known = settings.get("model_type") in CONFIG_MAPPING and named.lower() in map(str.lower, dir(transformers))
    return None if is_known else reference


def _fix_long_rope(config: Any, max_tokens: int) -> None:
    """Choose one set of factors as vLLM does. transformers would switch in the middle of a response."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        chosen = "long" if max_tokens > rope["original_max_position_embeddings"] else "short"
        for key in [key for key in rope if key.startswith(("short_", "long_"))]:
            rope[key] = rope[f"{chosen}_{key.partition('_')[2]}"]


@torch.no_grad()
def load_model(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """The starting weights, whole and on the CPU."""
    model = empty_model(replace(spec, dtype=str(dtype).removeprefix("torch.")), torch.device("cpu"))
    own = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    give_weights(spec, model.config, dtype, lambda name, tensor: name in own and own[name].copy_(tensor))
    return rescaled(model)


def rescaled(model: Any) -> Any:
    """RWKV divides some weights in place in its first pass in eval mode. Every role must hold them alike."""
    if hasattr(model.base_model, "_rescale_layers"):
        model.base_model._rescale_layers()
    return model


def stored_scale(config: Any, name: str) -> int:
    """What `rescaled` has divided a weight by."""
    every = getattr(config, "rescale_every", 0)
    found = re.fullmatch(r"rwkv\.blocks\.(\d+)\.(attention\.output|feed_forward\.value)\.weight", name)
    return 2 ** (int(found[1]) // every) if found and every > 0 else 1


def empty_model(spec: ModelSpec, device: torch.device) -> Any:
    """The model without its weights, and without the towers that the run does not use."""
    config, dtype = load_hf_config(spec), getattr(torch, spec.dtype)
    # Buffers such as rotary frequencies are computed on the CPU, as they are for the trainer.
    with no_init_weights(), torch.device("meta" if device.type == "meta" else "cpu"):
        model = model_class(config, spec.trust_remote_code)._from_config(config, dtype=dtype)
    model.tie_weights()
    drop_unused_towers(model, spec)
    return _prepared(model, dtype).to(device)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """What a version of the weights holds: parameters and saved buffers, with tied ones once."""
    weights: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        weights.setdefault(id(tensor), (name, tensor))
    return dict(weights.values())


def shared_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that several modules hold."""
    holders = Counter(one for module in model.modules() for one in module.parameters(recurse=False))
    return {parameter for parameter, count in holders.items() if count > 1}


def by_block(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Tensors that transformers converts together are in one block, and copies of them all might not fit."""
    return (dict(items) for _, items in groupby(weights, lambda item: re.findall(r"^.*?\.\d+\.", item[0])))


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The language model's blocks."""
    for child in [own] if (own := language_model_in(module)) else module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else blocks_of(child)


def _prepared(model: Any, dtype: torch.dtype) -> Any:
    # Not `model.to(dtype)`, which would round the rotary frequencies too.
    for parameter in model.parameters():
        if parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    model.apply(widen_saved_buffers)
    # By default a GPU rounds float32 convolutions, such as a vision tower's patch embedding, to TF32.
    torch.backends.cudnn.allow_tf32 = False
    # Always in eval mode: dropout would make the trainer's policy differ from the sampler's.
    return model.eval()
