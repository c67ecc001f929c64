"""Runs inside each of vLLM's workers, which imports this module before it joins its process group."""

import base64
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader import register_model_loader
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from forge.generation.vllm import internals
from forge.generation.vllm.adapter import AdapterLoader
from forge.generation.vllm.loader import ModelLoader, wait_for_gpu
from forge.generation.vllm.shared_loader import LOAD_FORMAT, SharedBaseLoader
from forge.rendezvous import use_offered_store
from forge.weights.manifest import Manifest


class WorkerExtension:
    """vLLM mixes this into its worker class."""

    vllm_config: Any
    get_model: Any
    _forge_loader: ModelLoader | AdapterLoader | None = None
    _forge_manifest: Manifest

    def check_forge_weights(self, message: str) -> float:
        """Do all that needs no pause, and return the seconds that it took."""
        began = time.perf_counter()
        spec, manifest = pickle.loads(base64.b64decode(message))
        self._forge_loader = self._forge_loader or (
            AdapterLoader(spec, spec.synced_adapter, self)
            if spec.synced_adapter
            else ModelLoader(spec, self.get_model(), self.vllm_config)
        )
        self._forge_loader.reader.blocks(manifest)
        self._forge_manifest = manifest
        return time.perf_counter() - began

    @torch.no_grad()
    def load_forge_weights(self) -> None:
        """Load the version that was checked last."""
        assert self._forge_loader
        wait_for_gpu()  # No kernel of the last step, on any stream, still reads the old weights.
        self._forge_loader.load(self._forge_manifest)


def _use_own_logprob_kernel() -> None:
    """vLLM's reads a row twice, 1,024 logits at a time, which is slow however few rows there are."""
    from forge.models.logprob_kernel import logprobs_and_entropy

    internals.use_logprob_kernel(lambda logits, token_ids: logprobs_and_entropy(logits, token_ids)[0])


def _embed_placeholders_as_padding(model: nn.Module, config: Any) -> None:
    """Gemma 4's own class does so with the tokens for an image, a video and a sound, also if they are sampled."""
    if config.model_type != "gemma4":
        return

    def embed(forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        stands_in = (ids == config.image_token_id) | (ids == config.video_token_id) | (ids == config.audio_token_id)
        return forward(ids.masked_fill(stands_in, config.text_config.pad_token_id))

    for name, module in model.named_modules():
        if name.endswith((".embed_tokens", ".embed_tokens_per_layer")):
            module.forward = partial(embed, module.forward)


use_offered_store()
register_model_loader(LOAD_FORMAT)(SharedBaseLoader)
internals.when_built(_embed_placeholders_as_padding)
if current_platform.is_cuda():
    _use_own_logprob_kernel()
    register_backend(AttentionBackendEnum.FLASH_ATTN, "forge.generation.vllm.attention.GroupAttentionBackend")
