"""Runs inside each of vLLM's workers, which imports this module before it joins its process group."""

import base64
import pickle
import socket
import time
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.platforms import current_platform

from forge.config.model import ModelSpec
from forge.generation.vllm.adapter import AdapterLoader
from forge.models.loading import by_block, empty_model, weights_of
from forge.weights.buckets import Reader
from forge.weights.manifest import Manifest, WeightsError

# Their `load_weights` only copies into parameters, and their attention derives nothing from one (vLLM 0.26, 0.32).
_PLAIN_MODELS = {"LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
# On CUDA these use a parameter as it was loaded. On a CPU they repack it.
_PLAIN_METHODS = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}


class _Loader:
    def __init__(self, spec: ModelSpec, model: Any, vllm_config: Any) -> None:
        self._model = model
        self._vllm_config = vllm_config
        self._skeleton = empty_model(spec, torch.device("meta"))
        weights = weights_of(self._skeleton)
        self.reader = Reader({name: tensor.shape for name, tensor in weights.items()}, _staging_device(weights))
        self._expected = _spelled_alike(name for name, _ in model.named_parameters())
        self._in_place = current_platform.is_cuda() and _is_plain(model, vllm_config)
        self._unconverted: set[tuple[str, ...]] = set()

    def load(self, manifest: Manifest) -> None:
        tensors = self._checkpoint_tensors(self.reader.tensors(manifest))
        loaded = self._model.load_weights(tensors) if self._in_place else self._reload(tensors)
        if loaded is not None and (missing := self._expected - _spelled_alike(loaded)):
            raise WeightsError(f"version {manifest.version} left vLLM's {', '.join(sorted(missing)[:8])} unset")
        _wait_for_gpu()
        self.reader.finish(manifest)

    def _reload(self, tensors: Iterator[tuple[str, Tensor]]) -> Any:
        """Kernels may keep weights repacked; this has each layer repacked again, into the same memory."""
        if current_platform.is_cpu():
            _forget_expert_kernels(self._model)
        with set_current_vllm_config(self._vllm_config):
            initialize_layerwise_reload(self._model)
            loaded = self._model.load_weights(tensors)
            finalize_layerwise_reload(self._model, self._vllm_config.model_config)
        return loaded

    def _checkpoint_tensors(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """vLLM knows the names of a checkpoint, which transformers changes as it loads some models."""
        for block in by_block(tensors):
            converted = block
            if (names := tuple(block)) not in self._unconverted:
                converted = revert_weight_conversion(self._skeleton, dict(block))
                if converted.keys() == block.keys() and all(converted[name] is block[name] for name in names):
                    self._unconverted.add(names)
            yield from converted.items()


class WorkerExtension:
    """vLLM mixes this into its worker class."""

    vllm_config: Any
    get_model: Any
    _forge_loader: _Loader | AdapterLoader | None = None
    _forge_manifest: Manifest

    def check_forge_weights(self, message: str) -> float:
        """Do all that needs no pause, and return the seconds that it took."""
        began = time.perf_counter()
        spec, manifest = pickle.loads(base64.b64decode(message))
        self._forge_loader = self._forge_loader or (
            AdapterLoader(spec, spec.synced_adapter, self)
            if spec.synced_adapter
            else _Loader(spec, self.get_model(), self.vllm_config)
        )
        self._forge_loader.reader.blocks(manifest)
        self._forge_manifest = manifest
        return time.perf_counter() - began

    @torch.no_grad()
    def load_forge_weights(self) -> None:
        """Load the version that was checked last."""
        assert self._forge_loader
        _wait_for_gpu()  # No kernel of the last step, on any stream, still reads the old weights.
        self._forge_loader.load(self._forge_manifest)


def _staging_device(weights: dict[str, Tensor]) -> torch.device | None:
    """The GPU, if it has room for whole blocks: the last, this one, and their conversions. Else they stay put."""
    if not current_platform.is_cuda():
        return None
    largest = max(sum(tensor.nbytes for tensor in block.values()) for block in by_block(weights.items()))
    return torch.device("cuda", torch.cuda.current_device()) if 4 * largest < torch.cuda.mem_get_info()[0] else None


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _is_plain(model: Any, vllm_config: Any) -> bool:
    """Whether copying into the parameters is all that a load takes, which is several times faster than a reload."""
    methods = {
        type(module.quant_method).__name__ for module in model.modules() if getattr(module, "quant_method", None)
    }
    return (
        type(model).__name__ in _PLAIN_MODELS
        and methods <= _PLAIN_METHODS
        and vllm_config.quant_config is None
        and vllm_config.lora_config is None
        and all(parameter.is_cuda for parameter in model.parameters())
    )


def _spelled_alike(names: Iterable[str]) -> set[str]:
    """vLLM 0.26 reports loaded experts without the innermost module's name."""
    return {name.replace(".routed_experts.", ".") for name in names}


def _forget_expert_kernels(model: torch.nn.Module) -> None:
    """vLLM 0.32 repacks a CPU's experts only as it builds their kernel; without that, results are silently wrong."""
    for module in model.modules():
        if getattr(method := getattr(module, "quant_method", None), "moe_kernel", None):
            method.moe_kernel = None  # type: ignore[union-attr]


def _keep_rendezvous_on_loopback() -> None:
    """vLLM 0.26 meets over `tcp://127.0.0.1`, for which torch would listen on every interface."""
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    original = handlers["tcp"]

    def handler(url: str, **options: Any) -> Iterator[Any]:
        parts = urlparse(url)
        if parts.hostname == "127.0.0.1" and parts.port and parse_qs(parts.query)["rank"] == ["0"]:
            listener = socket.create_server((parts.hostname, parts.port)).detach()
            # The store that torch opens next shares this one's server.
            _server = torch.distributed.TCPStore(
                parts.hostname, parts.port, is_master=True, multi_tenant=True, master_listen_fd=listener
            )
        yield from original(url, **options)

    handlers["tcp"] = handler


def _use_own_logprob_kernel() -> None:
    """vLLM's reads a row twice, 1,024 logits at a time, which is slow however few rows there are."""
    from vllm.v1.worker.gpu.sample import logprob

    from forge.models.logprob_kernel import logprobs_and_entropy

    original = logprob.compute_token_logprobs

    def compute(logits: Tensor, token_ids: Tensor) -> Tensor:
        if token_ids.shape[1] != 1:  # As vLLM's warm-up asks.
            return original(logits, token_ids)
        return logprobs_and_entropy(logits, token_ids[:, 0])[0][:, None]

    logprob.compute_token_logprobs = compute


_keep_rendezvous_on_loopback()
if current_platform.is_cuda():
    _use_own_logprob_kernel()
