"""The arguments that vLLM starts with."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import vllm
from vllm import AsyncEngineArgs
from vllm.platforms import current_platform

from forge.config.model import ModelSpec, read_model_config
from forge.errors import InputError, suggest
from forge.generation.spec import EngineSpec
from forge.generation.vllm import FP8_ONLY, LEAST_CACHE_BYTES, internals, unquantized_layers
from forge.generation.vllm.adapter import adapter_arguments
from forge.generation.vllm.shared_loader import shared_base_arguments
from forge.models.loading import load_hf_config, remote_class


@contextmanager
def engine_arguments(
    spec: ModelSpec, engine: EngineSpec, max_batch_size: int, engine_args: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Forge's arguments and the user's `engine_args`. vLLM must start within this block."""
    _check_family(read_model_config(spec.folder).get("model_type", ""))
    arguments = {
        "model": spec.weights_folder,
        "dtype": spec.dtype,
        "load_format": "dummy",
        "tokenizer": spec.tokenizer_folder,
        "skip_tokenizer_init": spec.vision == "unused",
        "trust_remote_code": spec.trust_remote_code and bool(remote_class(spec.weights_folder)),
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "worker_extension_cls": "forge.generation.vllm.worker.WorkerExtension",
        "tensor_parallel_size": engine.tensor_parallel,
        "max_model_len": spec.max_tokens,
        "enable_prefix_caching": True,
        "mamba_ssm_cache_dtype": "float32",  # As the trainer keeps a recurrent state.
        "language_model_only": spec.vision == "unused",
        "limit_mm_per_prompt": {"audio": 0, "video": 0},
        "mm_processor_cache_gb": 0,  # It would hold vLLM's own pixels, which Forge replaces.
        "enable_return_routed_experts": engine.router_replay,
        "disable_log_stats": True,
        **(adapter_arguments(spec.synced_adapter) if spec.synced_adapter else {}),
        **(shared_base_arguments(spec) if spec.shared_base else {}),
        **(_fp8_arguments(spec) if engine.quantization else {}),
        **device_defaults(engine, max_batch_size),
        **engine_args,
    }
    if engine_args.get("enable_chunked_prefill") is False and "max_num_batched_tokens" not in engine_args:
        arguments.pop("max_num_batched_tokens", None)  # A pass must then hold the longest sequence.
    if sizes := _sizes_of_gemma4(spec):
        own = dict(engine_args.get("hf_overrides") or {})
        nested = "text_config" in read_model_config(spec.folder)
        arguments["hf_overrides"] = own | {"text_config": sizes | own.get("text_config", {})} if nested else sizes | own
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    if "mm_device_do_normalize" in known:  # vLLM 0.36 would normalize the trainer's pixels a second time.
        arguments["mm_device_do_normalize"] = False
    for key in arguments.keys() - known:
        raise InputError(f"unknown key policy.engine_args.{key}; {suggest(key, known)}")
    with _unquantized_config(spec.weights_folder) as folder:
        try:
            yield arguments | {"hf_config_path": folder}
        finally:
            internals.unregister_configs()


def _check_family(model_type: str) -> None:
    if model_type in FP8_ONLY and (current_platform.is_cpu() or vllm.__version_tuple__ < (0, 32)):
        cause = "on a CPU" if current_platform.is_cpu() else f"unquantized: {FP8_ONLY[model_type]}"
        raise InputError(f"vLLM {vllm.__version__} cannot serve {model_type} {cause}; set policy.engine=torch")


def _fp8_arguments(spec: ModelSpec) -> dict[str, Any]:
    """A scale for each row of a weight and for each token, which fits any width and needs no kernel to be built."""
    if not (current_platform.is_cuda() and current_platform.has_device_capability(89)):
        raise InputError(
            f"policy.quantization=fp8 needs an NVIDIA GPU that computes in FP8 (Ada, Hopper or later), and this is "
            f"{current_platform.get_device_name()}; set it to null"
        )
    ignored = [f"re:{name}" for name in unquantized_layers(read_model_config(spec.folder))]
    # vLLM 0.26's CUTLASS kernel for experts gets new tensors at each load, and its CUDA graphs go on reading the old.
    return {"quantization": "fp8_per_channel", "quantization_config": {"ignore": ignored}, "moe_backend": "triton"}


def _sizes_of_gemma4(spec: ModelSpec) -> dict[str, Any]:
    """vLLM 0.26 reads keys that transformers 5.17 has replaced with a config for each layer."""
    if read_model_config(spec.folder).get("model_type") != "gemma4_text":
        return {}
    text = load_hf_config(spec).get_text_config()
    layer = text.per_layer_config[text.layer_types.index("full_attention")]
    sizes = {"global_head_dim": layer.head_dim, "num_global_key_value_heads": layer.num_key_value_heads}
    if text.enable_moe_block:  # Its recorder of routed experts reads the key that other families have.
        sizes["num_experts_per_tok"] = text.top_k_experts
    return sizes | {"allow_global_per_layer_attribute_access": True}


@contextmanager
def _unquantized_config(folder: str) -> Iterator[str]:
    """A folder with the model's config but no word of quantization, as the trainer sends dequantized weights.

    Its generation config is empty: vLLM's Gemma 4 would apply `suppress_tokens`, and the trainer would not.
    """
    config = json.loads(Path(folder, "config.json").read_bytes())
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key in ("quantization_config", "compression_config"):
            part.pop(key, None)
    with tempfile.TemporaryDirectory(prefix="forge-config-") as own:
        Path(own, "config.json").write_text(json.dumps(config))
        Path(own, "generation_config.json").write_text("{}")
        for code in Path(folder).glob("*.py"):
            Path(own, code.name).symlink_to(code)
        yield own


def device_defaults(engine: EngineSpec, max_batch_size: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"max_num_seqs": max_batch_size}
    cache = engine.cache_bytes or LEAST_CACHE_BYTES
    if current_platform.is_cpu():
        # vLLM 0.36's rotary kernel takes the heads of latent attention for tokens, and so computes another model.
        kernels = {"custom_ops": ["all", "-rotary_embedding"]}
        return defaults | {"enforce_eager": True, "kv_cache_memory_bytes": cache, "compilation_config": kernels}
    defaults["compilation_config"] = {
        "mode": 3 if engine.compiled else 0,
        # Graphs for prefill would lengthen the start, and a group has one prefill for hundreds of decoding steps.
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "max_cudagraph_capture_size": max(max_batch_size, 512),
    }
    if tokens := engine.prefill_tokens(max_batch_size):
        defaults["max_num_batched_tokens"] = tokens
    if engine.separate_worker:
        defaults["distributed_executor_backend"] = "mp"
    if engine.gpu_sharers:
        # vLLM would size its cache by watching free memory, which the other roles change as they start.
        defaults["kv_cache_memory_bytes"] = cache
        defaults["gpu_memory_utilization"] = cache / current_platform.get_device_total_memory()
    return defaults
