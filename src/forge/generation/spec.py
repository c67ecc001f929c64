"""Starts the engine that a run has settled on. Needs no torch until then."""

from dataclasses import dataclass

from forge.config.model import ModelSpec
from forge.config.schema import PolicyConfig
from forge.generation.engine import Engine


@dataclass(frozen=True)
class EngineSpec:
    name: str
    tensor_parallel: int = 1
    gpu_sharers: int = 0
    """0 when each replica has its GPUs to itself, else the most replicas on any one GPU."""
    router_replay: bool = False
    compiled: bool = False

    def start(self, model: ModelSpec, config: PolicyConfig) -> Engine:
        if self.name == "vllm":
            from forge.generation.vllm_engine import VllmEngine

            return VllmEngine(
                model,
                config.max_batch_size,
                self.tensor_parallel,
                self.gpu_sharers,
                config.engine_args,
                self.router_replay,
                self.compiled,
            )

        from forge.generation.torch_engine import TorchEngine

        return TorchEngine(model, config.max_batch_size, self.router_replay, self.compiled)
