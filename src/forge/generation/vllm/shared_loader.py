"""Builds vLLM's model on the frozen weights that it shares with the trainer, with no copy of its own at any time."""

import base64
import pickle
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.model_executor.model_loader import BaseModelLoader

from forge.config.model import ModelSpec
from forge.models.shared_base import SharedBase, use_weights

LOAD_FORMAT = "forge_shared_base"


def shared_base_arguments(spec: ModelSpec) -> dict[str, Any]:
    message = base64.b64encode(pickle.dumps(spec)).decode()  # vLLM takes only plain data here.
    return {"load_format": LOAD_FORMAT, "model_loader_extra_config": {"spec": message}}


class SharedBaseLoader(BaseModelLoader):
    """Runs in vLLM's worker."""

    def download_model(self, model_config: Any) -> None:
        """The model's files are there already."""

    def load_model(self, vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        spec = pickle.loads(base64.b64decode(self.load_config.model_loader_extra_config["spec"]))
        self._weights = SharedBase(spec, torch.device(vllm_config.device_config.device)).fused()
        self._emptying = register_module_parameter_registration_hook(_give_up_memory)
        with self._emptying:
            return super().load_model(vllm_config, *args, **kwargs)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self._emptying.remove()
        use_weights(model, self._weights)
        torch.cuda.empty_cache()


def _give_up_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """On the meta device vLLM's buffers, such as its rotary tables, would get no values."""
    parameter.data = parameter.data.new_empty(()).expand(parameter.shape)
