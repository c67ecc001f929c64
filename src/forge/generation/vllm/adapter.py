"""Serves a LoRA adapter through vLLM's own support. Each version takes the last one's place, under running requests."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from forge.config.model import VLLM_RANKS, ModelSpec, lora_alpha
from forge.config.schema import LoraConfig
from forge.models.loading import empty_model
from forge.models.lora import adapters_of, add_adapters
from forge.weights.buckets import Reader
from forge.weights.manifest import Manifest, WeightsError

# vLLM reads the path only if it lacks the adapter, and should then fail. It would look for a relative one on the hub.
ADAPTER = LoRARequest("forge", 1, "/dev/null/forge")


def adapter_arguments(config: LoraConfig) -> dict[str, Any]:
    rank = min(rank for rank in VLLM_RANKS if rank >= config.rank)
    return {"load_format": "auto", "enable_lora": True, "max_loras": 1, "max_lora_rank": rank}


class AdapterLoader:
    """Runs in each of vLLM's workers."""

    def __init__(self, spec: ModelSpec, config: LoraConfig, worker: Any) -> None:
        skeleton = empty_model(spec, torch.device("meta"))
        add_adapters(skeleton, config, torch.float32)
        self.reader = Reader({name: tensor.shape for name, tensor in adapters_of(skeleton).items()})
        targets = sorted(skeleton.peft_config["default"].target_modules)
        self._settings = json.dumps({"r": config.rank, "lora_alpha": lora_alpha(config), "target_modules": targets})
        self._worker = worker

    def load(self, manifest: Manifest) -> None:
        """A folder is vLLM's only public way in."""
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": tensor.to("cpu", copy=True)
            for name, tensor in self.reader.tensors(manifest)
        }
        self.reader.finish(manifest)
        with tempfile.TemporaryDirectory(prefix="forge-adapter-") as folder:
            save_file(tensors, Path(folder, "adapter_model.safetensors"))
            Path(folder, "adapter_config.json").write_text(self._settings)
            self._worker.remove_lora(ADAPTER.lora_int_id)
            if not self._worker.add_lora(LoRARequest(ADAPTER.lora_name, ADAPTER.lora_int_id, folder)):
                raise WeightsError(f"vLLM did not take the adapter of version {manifest.version}")
