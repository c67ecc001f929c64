"""Forge's backend in the place of vLLM's FlashAttention. Only decode steps differ, which `DecodeAttention` takes."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends import flash_attn

from forge.generation.decode_attention import DecodeAttention
from forge.models.attention import Layer


class GroupAttentionImpl(flash_attn.FlashAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self._decodes = (
            config.attention_config.backend is None  # A user who names a backend gets vLLM's own.
            and self.attn_type == AttentionType.DECODER
            and self.kv_cache_dtype in ("auto", "bfloat16", "float16")
            and self.alibi_slopes is None
            and self.dcp_world_size == 1
            and not envs.VLLM_BATCH_INVARIANT
            and not (config.model_config.is_mm_prefix_lm or config.model_config.rswa_window)
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step, scales = attn_metadata, (output_scale, output_block_scale)
        if not self._decodes or step is None or step.max_query_len != 1 or scales != (None, None):
            return super().forward(layer, query, key, value, kv_cache, step, output, *scales)
        # The first layer begins anew in every pass, also in one that is captured with the metadata of its warm-up.
        if vars(step).setdefault("forge_first_layer", self) is self:
            step.forge_attention = DecodeAttention(step.block_table, step.seq_lens)
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, -1)
        behind, rows = self.sliding_window[0], len(step.seq_lens)
        settings = Layer(self.scale, behind + 1 if behind >= 0 else None, self.logits_soft_cap or None, self.sinks)
        step.forge_attention(query[:rows], keys, values, settings, output[:rows])
        return output


class GroupAttentionMetadataBuilder(flash_attn.FlashAttentionMetadataBuilder):
    # A graph that is captured with one token for each request must not be replayed for a prefill.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH


class GroupAttentionBackend(flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[GroupAttentionImpl]:
        return GroupAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[GroupAttentionMetadataBuilder]:
        return GroupAttentionMetadataBuilder
