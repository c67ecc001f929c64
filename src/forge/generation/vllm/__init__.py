"""The engine on vLLM. This module says which of its engine arguments are Forge's to set.

It needs no vLLM, so a config is checked early.
"""

from collections.abc import Mapping
from typing import Any

from forge.errors import InputError

LEAST_CACHE_BYTES = 1 << 30
TRY_TORCH = "if this vLLM cannot serve the model, set policy.engine=torch"
FP8_ONLY = {"deepseek_v4": "vLLM keeps DeepSeek-V4's cache in FP8, and before 0.32 needs its weights in FP8 too"}
"""The families that `policy.engine=auto` keeps from vLLM, each with the reason."""

_NARROWEST_ALL_IN_FP8 = 2048

# Each with the config key that does its job, or the reason that it is fixed.
_RESERVED = {
    "model": "set model",
    "tokenizer": "set tokenizer",
    "dtype": "set trainer.dtype, which every role follows",
    "skip_tokenizer_init": "Forge passes token ids",
    "trust_remote_code": "set trust_remote_code",
    "hf_config_path": "set model",
    "mm_device_do_normalize": "vLLM is given the trainer's pixels",
    "load_format": "the weights come from the trainer",
    "worker_extension_cls": "Forge's extension loads the weights",
    "enable_lora": "set trainer.lora",
    "logprobs_mode": "the loss needs the log-probs that tokens were drawn with",
    "enable_return_routed_experts": "set trainer.router_replay",
    "generation_config": "set policy.sampling_params",
    "override_generation_config": "set policy.sampling_params",
    "pipeline_parallel_size": "set services.policy.procs for tensor parallelism",
    "data_parallel_size": "set services.policy.num_replicas",
}


def unquantized_layers(settings: Mapping[str, Any]) -> list[str]:
    """Patterns for the layers of a block that `policy.quantization` leaves alone, given the model's config.json.

    A router that is rounded would choose other experts. In a narrow model, attention's projections and the down
    projection are too small to run faster in FP8, and would make most of its error.
    """
    is_narrow = (settings.get("hidden_size") or 0) < _NARROWEST_ALL_IN_FP8
    return [r".*\.(gate|router)$", *[r".*(attn|attention)\.", r".*\.down_proj$"] * is_narrow]


def check_engine_args(engine_args: Mapping[str, Any]) -> None:
    for key in engine_args:
        if key in _RESERVED:
            raise InputError(f"policy.engine_args.{key} cannot be set: {_RESERVED[key]}")
