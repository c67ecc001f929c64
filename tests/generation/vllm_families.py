"""The families in sizes that vLLM's kernels take, on a CPU and on a GPU."""

from importlib.util import find_spec

import torch

from forge.models.loading import empty_model, weights_of
from tests.families import FAMILIES, word_tokenizer

_HEADS = {"head_dim": 64}
_DELTA_NET = _HEADS | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DELTA_NET["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
_GEMMA4 = _HEADS | {"global_head_dim": 128}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SIZES = {
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET,
    "smolvlm": {"hidden_size": 128},
    "gpt_oss": _HEADS,
    "gemma4_e": _GEMMA4,
    "gemma4": _GEMMA4,
    "gemma4_moe": _GEMMA4,
    "gemma3": _HEADS | {"query_pre_attn_scalar": 64},
    "nemotron3_nano": _HEADS | {"mamba_head_dim": 64, "ssm_state_size": 32, "chunk_size": 32},
    "glm4_moe_lite": _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "deepseek_v3": _LATENT,
    "moonlight": _LATENT,
    "llama3_2": _HEADS,
    "llama_modelopt_fp8": _HEADS,
    "phi4_mini": {"hidden_size": 128, "partial_rotary_factor": 0.375},
    "gpt2": {"n_head": 2},
}


def save_family(name, folder, **settings):
    """No image token can be sampled, as transformers would read it as a place for an image."""
    tokenizer = word_tokenizer()
    return FAMILIES[name](folder, tokenizer, **SIZES[name] | {"vocab_size": len(tokenizer)} | settings)


def dtype_for(name):
    """vLLM's gated delta net has no kernels for float32."""
    return "bfloat16" if torch.cuda.is_available() or name.startswith("qwen3_5") else "float32"


def version_of(model, spec):
    """The tensors that a trainer would send."""
    own = weights_of(model)
    return {
        name: own[name].detach().to(like.dtype)
        for name, like in weights_of(empty_model(spec, torch.device("meta"))).items()
    }


def kernels_at_hand(name):
    """Engine arguments for a GPU host that lacks packages whose kernels vLLM 0.26 chooses without asking."""
    if name.startswith("qwen3_5") and torch.cuda.is_available() and not find_spec("flashinfer"):
        return {"gdn_prefill_backend": "triton"}
    if name.startswith("gemma4") and torch.cuda.is_available() and not find_spec("cutlass"):
        return {"attention_backend": "TRITON_ATTN"}
    return {}
