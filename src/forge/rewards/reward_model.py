"""A reward model's options and files. It needs no torch, so a wrong folder is refused before any process starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from forge.config.keys import Rule, key
from forge.config.model import (
    find_model,
    find_tokenizer,
    is_adapter,
    read_model_config,
    runs_tokenizer_code,
    untrusted_code,
)
from forge.config.schema import TrainingConfig
from forge.errors import InputError, suggest
from forge.rewards.functions import RewardSpec, configured_rewards
from forge.rewards.options import SWITCH, read_options

BATCH_TOKENS = 8192
"""The most tokens in a forward pass, padding included. A longer text goes alone."""

_INPUTS = ("chat", "pair", "text", "response")


@dataclass(frozen=True)
class RewardModelOptions:
    label: str | int | None = key(None, Rule("a label's name or number", lambda value: type(value) in (str, int)))
    input: str | None = key(None, Rule(f"one of {', '.join(_INPUTS)}", lambda value: value in _INPUTS))
    """Default: `chat` if the tokenizer has a template, or else `pair` if it has a separator token, or else `text`."""
    reasoning: bool = key(False, SWITCH)
    system: bool = key(True, SWITCH)


@dataclass(frozen=True)
class RewardModelSpec:
    name: str
    folder: str
    options: RewardModelOptions
    label: int | None
    """The index of the label whose probability is the score. None for a model with one output, which is the score."""
    trust_remote_code: bool = False


def model_rewards(config: TrainingConfig) -> list[RewardSpec]:
    specs = configured_rewards(config.online) if config.online and "reward_model" in config.roles() else []
    return [spec for spec in specs if spec.model]


def find_reward_models(config: TrainingConfig, with_weights: bool = True) -> list[RewardModelSpec]:
    return [find_reward_model(spec, with_weights, config.trust_remote_code) for spec in model_rewards(config)]


def find_reward_model(spec: RewardSpec, with_weights: bool = True, trust_remote_code: bool = False) -> RewardModelSpec:
    """Check a sequence classifier, and download it if it is on the Hugging Face hub."""
    options, name = read_options(RewardModelOptions, spec.options, spec.name), str(spec.model)
    try:
        if is_adapter(name):
            raise InputError(f"{name} is a peft adapter: merge it into its base model, and name that folder")
        folder = find_model(name, with_weights=False)
        labels = _labels(name, read_model_config(folder))
        if has_own_classifier(folder) and not trust_remote_code:
            raise untrusted_code(name)
        if with_weights:
            runs_tokenizer_code(find_tokenizer(name), trust_remote_code)
            _check_head(name, find_model(name, with_weights=True), len(labels))
    except InputError as error:  # Advice after a semicolon is about the keys of the model that is trained.
        raise InputError(f"the reward {spec.name}: {str(error).partition('; set ')[0]}") from None
    return RewardModelSpec(
        spec.name, folder, options, _label_index(spec.name, options.label, labels), trust_remote_code
    )


def has_own_classifier(folder: str) -> bool:
    """Whether the model's class is in the folder's own code."""
    return "AutoModelForSequenceClassification" in (read_model_config(folder).get("auto_map") or ())


def stored_sizes(folder: str) -> dict[str, tuple[int, ...]]:
    """The size of each tensor in the folder's safetensors files, from their headers."""
    sizes: dict[str, tuple[int, ...]] = {}
    try:
        for path in Path(folder).glob("model*.safetensors"):
            with safe_open(path, "numpy") as tensors:
                names = tensors.keys()
                sizes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
    except (SafetensorError, OSError) as error:
        raise InputError(f"the weights in {folder} cannot be read: {error}") from None
    return sizes


def _labels(name: str, settings: dict[str, Any]) -> list[str]:
    classes = settings.get("architectures") or []
    if classes and not any(one.endswith("ForSequenceClassification") for one in classes):
        raise InputError(f"{name} is a {classes[0]}, not a sequence classifier, so its scores would be random")
    if "quantization_config" in settings:
        raise InputError(f"{name} is quantized; use its full-precision weights")
    # transformers leaves its default of two labels out of the file.
    names = settings.get("id2label") or {str(index): f"LABEL_{index}" for index in range(settings.get("num_labels", 2))}
    return [names[index] for index in sorted(names, key=int)]


def _check_head(name: str, folder: str, labels: int) -> None:
    """Heads have many names, and one row for each label. Only the role can read pickled weights, and checks those."""
    sizes = stored_sizes(folder)
    if sizes and not any(len(size) == 2 and size[0] == labels and "embed" not in one for one, size in sizes.items()):
        raise InputError(f"the weights of {name} hold no head for num_labels={labels}, so its scores would be random")


def _label_index(reward: str, label: str | int | None, labels: list[str]) -> int | None:
    if len(labels) == 1 and label is None:
        return None
    if len(labels) == 1:
        raise InputError(f"the reward {reward}: the model has one output, which is the score; remove options.label")
    if label is None:
        raise InputError(f"the reward {reward} needs options.label, the one to reward among {', '.join(labels):.300}")
    if isinstance(label, int) and label in range(len(labels)):
        return label
    if label not in labels:
        raise InputError(f"the reward {reward}: the model has no label {label}; {suggest(str(label), labels):.300}")
    return labels.index(str(label))
