"""The uses of vLLM that its public interface does not cover. tests/generation/test_vllm_internals.py guards them.

Three modules have their own: `scheduler` and `attention` extend private classes, and `images` builds a request.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
from vllm.platforms import current_platform

# Their `load_weights` only copies into parameters, and their attention derives nothing from one (vLLM 0.26 to 0.36).
_PLAIN_MODELS = {"LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
# On CUDA these use a parameter as it was loaded. On a CPU they repack it.
_PLAIN_METHODS = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}


def unregister_configs() -> None:
    """vLLM 0.26 puts its own classes in `AutoConfig`, and transformers cannot build Qwen3.5 from them."""
    for name, config_class in list(CONFIG_MAPPING._extra_content.items()):
        if config_class.__module__.startswith("vllm."):
            del CONFIG_MAPPING._extra_content[name]


async def pause(llm: Any) -> None:
    """Not the public `pause_generation`, which sleeps for 20 ms; `tokens_drawn` waits for what that is meant to."""
    await llm.engine_core.pause_scheduler_async(mode="keep", clear_cache=False)


async def tokens_drawn(llm: Any) -> list[tuple[str, int, int]]:
    """For each running sample of a paused engine: its request's name, its index, and how many tokens it has."""
    # The last tokens came before the pause's reply, but may still wait in the client's queue.
    while not llm.engine_core.outputs_queue.empty():
        await asyncio.sleep(0.001)
    # The client takes the last message a chunk at a time, and yields in between.
    for _ in range(2 + len(llm.output_processor.request_states) // envs.VLLM_V1_OUTPUT_PROC_CHUNK_SIZE):
        await asyncio.sleep(0)
    return [
        ((state.parent_req or state).external_req_id, state.request_index, state.detokenizer.num_output_tokens())
        for state in llm.output_processor.request_states.values()
    ]


def loads_in_place(model: nn.Module, vllm_config: Any) -> bool:
    """Whether copying into the parameters is all that a load takes, which is several times faster than a reload."""
    return (
        type(model).__name__ in _PLAIN_MODELS
        and {type(method).__name__ for method in _methods(model)} <= _PLAIN_METHODS
        and vllm_config.quant_config is None
        and vllm_config.lora_config is None
        and all(parameter.is_cuda for parameter in model.parameters())
    )


def _methods(model: nn.Module) -> list[Any]:
    return [method for module in model.modules() if (method := getattr(module, "quant_method", None))]


@contextmanager
def reloading(model: nn.Module, vllm_config: Any) -> Iterator[None]:
    """Kernels may keep weights repacked; a load in this block has each layer repacked again, into the same memory.

    Meanwhile the parameters are on the meta device, and vLLM replays the calls of their `weight_loader`.
    """
    for method in _methods(model) if current_platform.is_cpu() else ():
        # vLLM 0.32 repacks a CPU's experts only as it builds their kernel; without that, results are silently wrong.
        if getattr(method, "moe_kernel", None):
            method.moe_kernel = None
    # It reports "Failed to load weights" for each layer that has only a cache or tied weights, at every load.
    logging.getLogger(make_online_process_loader.__module__).setLevel(logging.ERROR)
    with set_current_vllm_config(vllm_config):
        initialize_layerwise_reload(model)
        yield
        finalize_layerwise_reload(model, vllm_config.model_config)


def replay_in_reload(layer: nn.Module, name: str, part: Tensor, values: Tensor) -> None:
    """Have a reload copy `values` to `part`, a view of a layer's parameter on the meta device."""

    def write(param: Tensor, loaded_weight: Tensor, view: tuple[Any, ...]) -> None:
        param.data.as_strided(*view).copy_(loaded_weight)

    parameter = getattr(layer, name)
    parameter.weight_loader = write
    make_online_process_loader(layer, name)(parameter, values, (part.shape, part.stride(), part.storage_offset()))


def needed_elements(model: nn.Module, name: str, tensor: Tensor) -> int:
    """How many elements of one of the model's tensors a load must write."""
    path = name.split(".")[:-1]
    layer, parent = (model.get_submodule(".".join(steps)) for steps in (path, path[:-1]))
    if getattr(parent, "is_kv_shared_layer", False):  # Gemma 4 keeps weights for keys and values that it never uses.
        if path[-1] == "k_norm":
            return 0
        if path[-1] == "qkv_proj":
            return 1
    if experts := getattr(layer, "moe_config", None):  # Some kernels pad the experts, and no load writes there.
        sizes = experts.hidden_dim, experts.intermediate_size_per_partition
        if sizes != (experts.hidden_dim_unpadded, experts.intermediate_size_per_partition_unpadded):
            return 1
    return tensor.numel()


def when_built(adjust: Callable[[nn.Module, Any], None]) -> None:
    """Have `adjust` see each model and its transformers config, before vLLM compiles it or captures its graphs."""
    original = DummyModelLoader.load_weights

    def load_weights(loader: Any, model: nn.Module, model_config: Any) -> None:
        adjust(model, model_config.hf_config)
        original(loader, model, model_config)

    DummyModelLoader.load_weights = load_weights


def use_logprob_kernel(kernel: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`kernel` gives the log-prob of one token for each row of logits."""
    from vllm.v1.worker.gpu.sample import logprob

    original = logprob.compute_token_logprobs

    def compute(logits: Tensor, token_ids: Tensor) -> Tensor:
        if token_ids.shape[1] != 1:  # As vLLM's warm-up asks.
            return original(logits, token_ids)
        return kernel(logits, token_ids[:, 0])[:, None]

    logprob.compute_token_logprobs = compute
