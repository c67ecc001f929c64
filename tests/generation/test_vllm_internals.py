"""Names what a new vLLM has changed of the private parts that Forge uses. The engine's tests check what they do."""

import inspect
from pkgutil import resolve_name

import pytest

pytestmark = pytest.mark.vllm

# Each class or function, with the words of its source that `internals`, `scheduler` and `attention` rely on.
USED = {
    "v1.engine.async_llm:AsyncLLM": "self.engine_core self.output_processor VLLM_V1_OUTPUT_PROC_CHUNK_SIZE",
    "v1.engine.core_client:AsyncMPClient": "self.outputs_queue pause_scheduler_async clear_cache",
    "v1.engine.output_processor:OutputProcessor": "self.request_states",
    "v1.engine.output_processor:RequestState": ".parent_req .external_req_id .request_index .detokenizer",
    "v1.engine.detokenizer:IncrementalDetokenizer": "num_output_tokens",
    "v1.core.sched.scheduler:Scheduler": "update_from_output self._update_request_with_output self.running.pop()",
    "v1.core.sched.request_queue:FCFSRequestQueue": "add_request remove_requests popleft",
    "v1.attention.backends.flash_attn:FlashAttentionMetadata": "max_query_len: seq_lens: block_table:",
    "v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder": "_cudagraph_support",
    "v1.attention.backends.flash_attn:FlashAttentionImpl": "kv_cache.transpose(1, 2).split(self.head_size, self.sinks "
    "self.sliding_window self.logits_soft_cap self.alibi_slopes self.attn_type self.kv_cache_dtype self.dcp_world_size",
    "v1.outputs:ModelRunnerOutput": "req_ids: logprobs:",
    "v1.outputs:LogprobsLists": "cu_num_generated_tokens",
    "model_executor.model_loader.dummy_loader:DummyModelLoader": "load_weights model_config:",
    "model_executor.model_loader.reload.layerwise:make_online_process_loader": "get_numel_loaded",
    "model_executor.model_loader.reload.meta:CopyCounter": "TorchDispatchMode",
    "model_executor.layers.fused_moe.config:FusedMoEConfig": "hidden_dim_unpadded per_partition_unpadded",
    "model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod": "self.moe_kernel",
    "model_executor.models.gemma4:Gemma4Attention": "self.is_kv_shared_layer self.k_norm",
}


@pytest.mark.parametrize("name", USED)
def test_vllm_has_the_private_names_that_forge_uses(name):
    source = inspect.getsource(resolve_name(f"vllm.{name}"))
    assert not [word for word in USED[name].split() if word not in source]


def test_the_models_that_load_in_place_derive_nothing_from_their_weights():
    """Only a GPU takes that way."""
    from vllm import ModelRegistry
    from vllm.model_executor.layers import linear, vocab_parallel_embedding

    from forge.generation.vllm import internals

    assert set(vars(linear) | vars(vocab_parallel_embedding)) >= internals._PLAIN_METHODS
    for name in internals._PLAIN_MODELS:
        model = ModelRegistry.models[name].load_model_cls()
        assert "process_weights_after_loading" not in inspect.getsource(inspect.getmodule(model))
