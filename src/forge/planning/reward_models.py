"""What a replica of the role `reward_model` holds: every model's weights, and one forward pass at a time."""

import math
from collections.abc import Sequence
from functools import cache

from forge.config.model import find_model, read_model_config
from forge.errors import InputError
from forge.planning.memory import WIDTHS, Compute, Memory
from forge.planning.workload import context_length
from forge.rewards.functions import RewardSpec
from forge.rewards.reward_model import BATCH_TOKENS, has_own_classifier, stored_sizes


def reward_model_memory(
    specs: Sequence[RewardSpec], compute: Compute, longest: int, trust_remote_code: bool = False
) -> Memory:
    """A text is taken to have at most as many tokens as the policy's `longest` sequence."""
    width = compute.width if compute.on_gpu else WIDTHS["float32"]
    folders = [_folder_of(spec.model) for spec in specs]
    weights = width * sum(_parameters(folder, trust_remote_code) for folder in folders)
    activations = width * max(_activations(folder, longest) for folder in folders)
    return Memory({"weights": weights, "activations": activations}, certain=weights)


@cache
def _folder_of(name: str) -> str:
    """The search for remedies makes many plans, and the hub is asked once."""
    return find_model(name, with_weights=False)


def _activations(folder: str, longest: int) -> int:
    """As in a Llama's block: three of the feed-forward layer's tensors, four of the stream, and the padding's mask."""
    settings = read_model_config(folder)
    longest = min(longest, max(context_length(settings) or 0, 0) or longest)
    hidden = next(filter(None, map(settings.get, ("hidden_size", "n_embd", "d_model", "dim"))), 0)
    inner = settings.get("intermediate_size") or 4 * hidden
    return max(BATCH_TOKENS, longest) * (3 * inner + 4 * hidden) + BATCH_TOKENS * min(longest, BATCH_TOKENS // 2)


def _parameters(folder: str, trust_remote_code: bool) -> int:
    runs_code = trust_remote_code and has_own_classifier(folder)
    return sum(map(math.prod, stored_sizes(folder).values())) or _built_parameters(folder, runs_code)


@cache
def _built_parameters(folder: str, runs_code: bool) -> int:
    """For a plan without weights. Importing transformers takes seconds, which a run's controller is spared."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=runs_code)
            return AutoModelForSequenceClassification.from_config(config, trust_remote_code=runs_code).num_parameters()
    except Exception as error:  # A config that is not valid can give any error.
        raise InputError(f"the reward model in {folder} cannot be built: {error}") from None
