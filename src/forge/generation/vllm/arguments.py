"""The arguments that vLLM starts with."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.platforms import current_platform

from forge.config.model import ModelSpec
from forge.errors import InputError, suggest
from forge.generation.spec import EngineSpec
from forge.generation.vllm import LEAST_CACHE_BYTES
from forge.generation.vllm.adapter import adapter_arguments


@contextmanager
def engine_arguments(
    spec: ModelSpec, engine: EngineSpec, max_batch_size: int, engine_args: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Forge's arguments and the user's `engine_args`. vLLM must start within this block."""
    arguments = {
        "model": spec.weights_folder,
        "dtype": spec.dtype,
        "load_format": "dummy",
        "tokenizer": spec.tokenizer_folder,
        "skip_tokenizer_init": spec.vision == "unused",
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
        **device_defaults(engine, max_batch_size),
        **engine_args,
    }
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for key in arguments.keys() - known:
        raise InputError(f"unknown key policy.engine_args.{key}; {suggest(key, known)}")
    with _unquantized_config(spec.weights_folder) as folder:
        yield arguments | {"hf_config_path": folder}


@contextmanager
def _unquantized_config(folder: str) -> Iterator[str]:
    """A folder with the model's config but no word of quantization, as the trainer sends dequantized weights.

    It lacks generation_config.json too, whose `suppress_tokens` vLLM's Gemma 4 would apply and the trainer would not.
    """
    config = json.loads(Path(folder, "config.json").read_bytes())
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key in ("quantization_config", "compression_config"):
            part.pop(key, None)
    with tempfile.TemporaryDirectory(prefix="forge-config-") as own:
        Path(own, "config.json").write_text(json.dumps(config))
        for code in Path(folder).glob("*.py"):
            Path(own, code.name).symlink_to(code)
        yield own


def device_defaults(engine: EngineSpec, max_batch_size: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"max_num_seqs": max_batch_size}
    cache = engine.cache_bytes or LEAST_CACHE_BYTES
    if current_platform.is_cpu():
        return defaults | {"enforce_eager": True, "kv_cache_memory_bytes": cache}
    defaults["compilation_config"] = {
        "mode": 3 if engine.compiled else 0,
        # Graphs for prefill would lengthen the start, and a group has one prefill for hundreds of decoding steps.
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "max_cudagraph_capture_size": max(max_batch_size, 512),
    }
    if engine.separate_worker:
        defaults["distributed_executor_backend"] = "mp"
    if engine.gpu_sharers:
        # vLLM would size its cache by watching free memory, which the other roles change as they start.
        defaults["kv_cache_memory_bytes"] = cache
        defaults["gpu_memory_utilization"] = cache / current_platform.get_device_total_memory()
    return defaults
