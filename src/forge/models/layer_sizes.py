"""The sizes of what each block does across tokens, for the plan and for counting FLOPs. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Sizes = dict[str, tuple[int, ...]]
Settings = Mapping[str, Any]

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")
_STATE_SIZES = ("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size")


@dataclass(frozen=True)
class AttentionSizes:
    heads: int
    key_heads: int
    key_width: int
    """The width of one head's key, and so of a query too."""
    value_width: int
    window: int | None = None
    borrows: bool = False
    """Whether the layer reads an earlier one's keys and values, as Gemma 4 E's last layers do."""
    latent: int = 0
    """The width of the one vector from which latent attention makes all of a token's keys and values."""
    compression: int = 0
    """In DeepSeek-V4, how many tokens make one more key, which is seen beyond the window."""
    index_heads: int = 0
    """The heads of the indexer, which scores every compressed key and selects `selected` of them."""
    index_width: int = 0
    selected: int | None = None


@dataclass(frozen=True)
class RecurrenceSizes:
    """A gated delta net, a Mamba layer or a short convolution."""

    channels: int
    """The channels of the convolution."""
    kernel: int
    outputs: int
    """The channels before the last projection."""
    state: int
    """How many numbers the recurrent state of one sequence has."""


def settings_of(config: Any) -> Settings:
    """The language model's part of a transformers config, with its defaults, and under the usual names too."""
    text = config.get_text_config()
    return text.to_dict() | {name: getattr(text, name, None) for name in (*text.attribute_map, "layer_types")}


def count_experts(settings: Settings) -> int:
    """0 also for a config that spells the count in another way, which is checked once the model is built."""
    return settings.get("num_local_experts") or settings.get("num_experts") or settings.get("n_routed_experts") or 0


def experts_per_token(settings: Settings) -> int:
    return settings.get("num_experts_per_tok") or settings.get("top_k_experts") or 1


def is_of_experts(name: str) -> bool:
    """Whether a parameter is of routed experts, by its name in the model or in its block."""
    return ".experts." in f".{name}"


def attention_sizes(settings: Settings, layer: int) -> AttentionSizes | None:
    own = {int(index): changes for index, changes in (settings.get("per_layer_config") or {}).items()}
    settings = {**settings, **own.get(layer, {})}
    kinds, heads = settings.get("layer_types") or (), settings.get("num_attention_heads")
    kind = kinds[layer] if layer < len(kinds) else None
    if not heads or kind in _WITHOUT_ATTENTION:
        return None
    width = settings.get("head_dim") or settings["hidden_size"] // heads
    sliding = kind != "full_attention" and settings.get("use_sliding_window", True)
    window = settings.get("sliding_window") if sliding else None
    if rank := settings.get("kv_lora_rank"):
        rotary = settings["qk_rope_head_dim"]
        widths = settings["qk_nope_head_dim"] + rotary, settings["v_head_dim"]
        return AttentionSizes(heads, heads, *widths, latent=rank + rotary)
    if rates := settings.get("compress_rates"):
        index = {"index_heads": "index_n_heads", "index_width": "index_head_dim", "selected": "index_topk"}
        indexer = {name: settings[key] for name, key in index.items() if kind == "compressed_sparse_attention"}
        return AttentionSizes(heads, 1, width, width, window, compression=rates.get(kind, 0), **indexer)
    shared = settings.get("num_kv_shared_layers")
    borrows = bool(shared) and layer >= settings["num_hidden_layers"] - shared
    key_heads = settings.get("num_key_value_heads") or heads
    return AttentionSizes(heads, key_heads, width, settings.get("v_head_dim") or width, window, borrows)


def recurrence_sizes(settings: Settings, block: Sizes) -> RecurrenceSizes | None:
    """`block` has the sizes of a block's parameters, which families name more alike than their settings."""
    for name, size in block.items():
        if name.endswith(("conv1d.weight", "conv.weight")) and len(size) == 3:
            outputs = block.get(f"{name.rsplit('.', 2)[0]}.out_proj.weight", (0, size[0]))[1]
            state = outputs * next(filter(None, map(settings.get, _STATE_SIZES)), 0)
            return RecurrenceSizes(size[0], size[2], outputs, state)
    return None
