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


_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": _smol(576, 1536, 30, 9, 3),
    "SmolLM2-360M": _smol(960, 2560, 32, 15, 5),
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    "Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, 8, tie_word_embeddings=True),
    "Qwen3-8B": _qwen3(4096, 12288, 36, 32, 8),
    "Qwen3-32B": _qwen3(5120, 25600, 64, 64, 8),
    "Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32, 4, **_EXPERTS),
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
    },
}
