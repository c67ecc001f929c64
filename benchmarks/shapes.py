"""The sizes of public models, as keys of their config.json."""

from typing import Any


def _qwen3(hidden: int, inner: int, layers: int, heads: int, key_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 151936}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 128}
    return {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_theta": 1e6, **sizes, **attention, **others}


def _smol(hidden: int, inner: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 49152}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 8192}
    return {"model_type": "llama", "tie_word_embeddings": True, **sizes, **attention}


def _qwen3_5(kind: str, layers: int, heads: int, tower: tuple[int, int, int], tied: bool, **own: Any) -> dict[str, Any]:
    """Three gated delta nets to each layer of attention. `tower` is the vision tower's depth and two widths."""
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text = {"model_type": f"{kind}_text", "hidden_size": 2048, "num_hidden_layers": layers, "vocab_size": 248320}
    text |= {"num_attention_heads": heads, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": tied}
    text |= {"max_position_embeddings": 262144, "rope_parameters": {"rope_type": "default", **rope}}
    text |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * (layers // 4), "mamba_ssm_dtype": "float32"}
    text |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    text |= {"linear_conv_kernel_dim": 4, **own}
    vision = dict(zip(("depth", "hidden_size", "intermediate_size"), tower, strict=True))
    vision |= {"num_heads": 16, "out_hidden_size": 2048, "num_position_embeddings": 2304, "patch_size": 16}
    names = {"model_type": kind, "architectures": [f"Qwen3_5{'Moe' * ('moe' in kind)}ForConditionalGeneration"]}
    return {**names, "tie_word_embeddings": tied, "text_config": text, "vision_config": vision}


def _latent(hidden: int, inner: int, layers: int, heads: int, vocabulary: int, **own: Any) -> dict[str, Any]:
    """DeepSeek-V3's architecture: latent attention, and experts after the first layers."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads, "kv_lora_rank": 512}
    attention |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return {"model_type": "deepseek_v3", "first_k_dense_replace": 1, **sizes, **attention, **own}


def _experts(routed: int, top_k: int, inner: int, shared: int = 1) -> dict[str, Any]:
    counts = {"n_routed_experts": routed, "num_experts_per_tok": top_k, "n_shared_experts": shared}
    return {"moe_intermediate_size": inner, "n_group": 1, "topk_group": 1, **counts}


_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_QWEN3_5_EXPERTS |= {"shared_expert_intermediate_size": 512}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": _smol(576, 1536, 30, 9, 3),
    "SmolLM2-360M": _smol(960, 2560, 32, 15, 5),
    "SmolVLM-256M": {
        "model_type": "idefics3",
        "image_token_id": 49190,
        "pad_token_id": 2,
        "scale_factor": 4,
        "tie_word_embeddings": False,
        "text_config": _smol(576, 1536, 30, 9, 3) | {"vocab_size": 49280, "tie_word_embeddings": False},
        "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
    },
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    "Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, 8, tie_word_embeddings=True),
    "Qwen3-8B": _qwen3(4096, 12288, 36, 32, 8),
    "Qwen3-32B": _qwen3(5120, 25600, 64, 64, 8),
    "Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32, 4, **_EXPERTS),
    "Qwen3.5-2B": _qwen3_5("qwen3_5", 24, 8, (24, 1024, 4096), True, intermediate_size=6144, linear_num_value_heads=16),
    "Qwen3.5-35B-A3B": _qwen3_5(
        "qwen3_5_moe", 40, 16, (27, 1152, 4304), False, linear_num_value_heads=32, **_QWEN3_5_EXPERTS
    ),
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "max_position_embeddings": 131072,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "NVIDIA-Nemotron-3-Nano-30B-A3B": {
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 2688,
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME",
        "moe_shared_expert_intermediate_size": 3712,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "chunk_size": 128,
        "max_position_embeddings": 262144,
        **_experts(128, 6, 1856),
    },
    "GLM-4.7-Flash": _latent(2048, 10240, 47, 20, 154880, q_lora_rank=768, max_position_embeddings=202752)
    | {"model_type": "glm4_moe_lite", "qk_nope_head_dim": 192, "v_head_dim": 256, **_experts(64, 4, 1536)},
    "Moonlight-16B-A3B": _latent(2048, 11264, 27, 16, 163840, q_lora_rank=None, max_position_embeddings=8192)
    | _experts(64, 6, 1408, shared=2),
    "DeepSeek-V3": _latent(7168, 18432, 61, 128, 129280, q_lora_rank=1536, max_position_embeddings=163840)
    | _experts(256, 8, 2048)
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "quantization_config": _FP8},
    "DeepSeek-V4-Flash": {
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "num_hash_layers": 3,
        "hc_mult": 4,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "max_position_embeddings": 1048576,
        "quantization_config": _FP8,
        **_experts(256, 6, 2048),
    },
}
