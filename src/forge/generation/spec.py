"""Starts the engine that a run has settled on. Needs no torch until then."""

from dataclasses import dataclass

from forge.config.keys import given
from forge.config.model import ModelSpec
from forge.config.schema import PolicyConfig
from forge.generation.engine import Engine

USUAL_BATCH_SIZE = 256
SMALL_BATCH_SIZE, _SHORT_PREFILL_TOKENS = 64, 2048


@dataclass(frozen=True)
class EngineSpec:
    name: str
    tensor_parallel: int = 1
    gpu_sharers: int = 0
    """0 when each replica has its GPUs to itself, else the most replicas on any one GPU."""
    router_replay: bool = False
    compiled: bool = False
    cache_bytes: int | None = None
    """The size of each rank's KV cache. Without it vLLM fills its GPU, and the embedded engine has no limit."""
    cache_tokens: int | None = None
    """How many tokens that is."""
    separate_worker: bool = False
    """vLLM's core schedules the next token while another process launches this one."""
    shares_base: bool = False
    """Whether it computes with the trainer's frozen weights, which `ModelSpec.shared_base` then names."""
    quantization: str | None = None

    def prefill_tokens(self, max_batch_size: int) -> int | None:
        """A limit for one pass of vLLM's, where the plan has made the batch small to leave memory for the KV cache."""
        return _SHORT_PREFILL_TOKENS if self.shares_base and max_batch_size <= SMALL_BATCH_SIZE else None

    def start(self, model: ModelSpec, config: PolicyConfig) -> Engine:
        max_batch_size = given(config.max_batch_size, USUAL_BATCH_SIZE)
        if self.name == "vllm":
            from forge.generation.vllm.engine import VllmEngine

            return VllmEngine(model, self, max_batch_size, config.engine_args)

        from forge.generation.embedded.engine import TorchEngine

        return TorchEngine(model, max_batch_size, self.router_replay, self.compiled, self.cache_tokens)
