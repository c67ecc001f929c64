"""The models and the summary of gradients that trl_dpo.json was recorded with."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import tiny

RECORD = Path(__file__).with_name("trl_dpo.json")
PROJECTIONS = 3


def recorded():
    return json.loads(RECORD.read_text())


def save_models(folder):
    """The folders of a policy and of its reference, from which it differs by noise."""
    policy, reference = Path(folder, "policy"), Path(folder, "reference")
    for own in (policy, reference):
        tiny.save_model("qwen3", own)
        # Seeded here, since transformers' versions initialise a model in different orders.
        weights = {
            name: name.endswith("norm.weight") + 0.1 * _normal(name, weight) + 0.02 * _normal(own.name + name, weight)
            for name, weight in load_file(own / "model.safetensors").items()
        }
        save_file(weights, own / "model.safetensors", {"format": "pt"})
    return str(policy), str(reference)


def fingerprint(gradients):
    """For each parameter, by transformers' name: its gradient's norm, then projections that are about as large."""
    return {
        name: [gradient.norm().item()]
        + [(gradient.cpu().double() * _normal(f"{n}{name}", gradient)).sum().item() for n in range(PROJECTIONS)]
        for name, gradient in gradients.items()
    }


def _normal(seed, like):
    """NumPy keeps the stream of `RandomState` the same in every version and on every machine."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(seed.encode())).standard_normal(like.shape)).float()
