"""The independent reference for a folder of `tests.families`: its publisher's class in plain transformers."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families, tiny

QUANTIZED = ("gpt_oss", "deepseek_v3", "deepseek_v4", "llama_modelopt_fp8")
WITH_EXPERTS = ("qwen3_5_moe", "gpt_oss", "gemma4_moe", "nemotron3_nano", "glm4_moe_lite", "moonlight")
WITH_EXPERTS += ("deepseek_v3", "deepseek_v4")


def write(name, root, **settings):
    """The folder as it is published, and one with the same values that plain transformers loads."""
    if name == "deepseek_v4":  # With few heads its indexer's scores tie at 0, and torch's choice depends on the length.
        settings = {"index_n_heads": 32} | settings
    folder = families.FAMILIES[name](root / name, tiny.tokenizer(), **settings)
    if name in QUANTIZED:
        return folder, families.FAMILIES[name](root / f"{name}-plain", tiny.tokenizer(), quantized=False, **settings)
    remember_long(folder)
    return folder, folder


def remember_long(folder):
    """Random gates forget within a few tokens, which would hide a leak. These keep most of a state for a hundred."""
    tensors = load_file(path := Path(folder, "model.safetensors"))
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-7, -4, tensor.numel()).view_as(tensor))
        elif name.endswith("dt_bias"):
            tensor.fill_(0.25)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


def load(folder):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, **eager).eval()


def qwen3_vl_moe(folder, transposed=True):
    """Its publisher stores the experts `transposed`, and transformers saves them the other way round."""
    text = {"vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64, "initializer_range": 0.1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32, "moe_intermediate_size": 32}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]})
    torch.manual_seed(0)
    transformers.Qwen3VLMoeForConditionalGeneration(config).save_pretrained(folder)
    families.word_tokenizer().save_pretrained(folder)
    tensors = load_file(path := Path(folder, "model.safetensors"))
    turned = {name: (one.mT if transposed and ".experts." in name else one) for name, one in tensors.items()}
    save_file({name: one.contiguous().clone() for name, one in turned.items()}, path, {"format": "pt"})
    return str(folder)
