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
