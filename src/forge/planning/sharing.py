"""Decides whether the trainer and the policy of a LoRA run compute with one copy of the frozen weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from forge.cluster.hosts import HostAllocation
from forge.config.model import adapter_obstacle
from forge.config.schema import Config
from forge.errors import InputError
from forge.generation.spec import EngineSpec

# Both engines use each parameter of these as it is stored, and they have no saved buffers.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# With these vLLM may build another model, or a second one, or keep its weights in another form or place.
_OTHER_WEIGHTS = (
    "quantization",
    "cpu_offload",
    "offload_",
    "model_impl",
    "model_loader",
    "hf_overrides",
    "speculative",
)


def choose_sharing(
    config: Config,
    settings: Mapping[str, Any],
    engine: EngineSpec,
    trainer: Sequence[HostAllocation],
    policy: Sequence[HostAllocation],
) -> tuple[bool, str]:
    """Whether they do and why, given the model's config.json and the allocations of both roles."""
    asked = config.trainer.lora.share_base
    if asked is False:
        return False, "false, as configured"
    if obstacle := _obstacle(config, settings, engine, [*trainer, *policy]):
        if asked is True:
            raise InputError(f"trainer.lora.share_base=true, but {obstacle}; set it to auto")
        return False, f"false, as {obstacle}"
    return True, "true, so the policy computes with the trainer's frozen weights"


def _obstacle(
    config: Config, settings: Mapping[str, Any], engine: EngineSpec, allocations: Sequence[HostAllocation]
) -> str:
    # The GPUs of a host that is only assumed have no memory, and may turn out to be one.
    devices = {(one.host.name, *(gpu.id if gpu.memory else None for gpu in one.gpus)) for one in allocations}
    on_vllm, model_type = engine.name == "vllm", settings.get("model_type", "")
    is_listed = model_type in FAMILIES and not settings.keys() & {"text_config", "vision_config"}
    arguments = [key for key in config.policy.engine_args if on_vllm and key.startswith(_OTHER_WEIGHTS)]
    obstacles = {
        "the trainer's ranks shard the weights": config.actors.trainer.ranks > 1,
        "the trainer and the policy are not on one device": len(devices) > 1 or engine.tensor_parallel > 1,
        "trainer.offload.state keeps the weights elsewhere": config.trainer.offload.state is True,
        "the policy is sent merged weights": config.trainer.lora.sync == "merged",
        "the policy's weights are quantized": engine.quantization,
        f"only {', '.join(FAMILIES)} are known to have the same weights in both roles": not is_listed,
        "the model may have code of its own": config.trust_remote_code and settings.get("auto_map"),
        "vLLM repacks its weights on a CPU": on_vllm and not allocations[0].gpu_ids,
        f"policy.engine_args has {', '.join(arguments)}": arguments,
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    return obstacle or adapter_obstacle(config, engine.name, model_type, is_quantized=False, shares_base=True)
