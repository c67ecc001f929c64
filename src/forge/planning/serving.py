"""What one rank of the policy holds, and what a sync moves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forge.config.keys import given
from forge.config.model import sends_adapter
from forge.config.schema import Config
from forge.generation.spec import USUAL_BATCH_SIZE, EngineSpec
from forge.generation.vllm import LEAST_CACHE_BYTES
from forge.planning.memory import GIB, Compute, Memory
from forge.planning.shape import Shape
from forge.weights.channel import ChannelSpec

MERGED = "merged weights"
_VLLM_UTILIZATION = 0.9
# Its cache is in blocks, of which it keeps one empty.
_VLLM_BLOCK_TOKENS, _VLLM_SPARE_TOKENS = 16, 256
_UNKNOWN_CACHE_SHARE = 0.12
_PREFILL_TOKENS = 8192
_GRAPHS = GIB


@dataclass(frozen=True)
class Sync:
    bytes: int
    """The bytes that go to each of the policy's hosts."""
    holds: str
    rate: float
    """Bytes a second."""
    link: str

    @property
    def seconds(self) -> float:
        return self.bytes / self.rate


def plan_sync(config: Config, shape: Shape, compute: Compute, engine: EngineSpec, channel: ChannelSpec) -> Sync:
    if sends_adapter(
        config, engine.name, shape.settings.get("model_type", ""), "quantization_config" in shape.settings
    ):
        count, holds = shape.adapters(config.trainer.lora), "the adapter"
    else:
        count, holds = shape.parameters, MERGED if config.trainer.lora.rank else "all weights"
    gigabytes, link = _assumed_link(channel, compute)
    return Sync(count.total * compute.width, holds, gigabytes * 1e9, link)


@dataclass(frozen=True)
class CacheNeeds:
    """Bytes of the KV cache of one rank."""

    token_bytes: int
    least: float
    wanted: float
    """More could not be used."""
    fixed_by: str = ""
    """Why the plan has no choice."""
    longest: float = 0
    """What the longest sequence needs."""

    def within(self, nbytes: float) -> float:
        return max(self.least, min(self.wanted, nbytes))


def sequences_in_flight(config: Config) -> int:
    """How many sequences one replica samples at once."""
    groups = config.prompts_per_step * (config.max_policy_age + 1) / config.services.policy.num_replicas
    return math.ceil(groups) * config.group_size


def cache_needs(
    config: Config, shape: Shape, compute: Compute, engine: EngineSpec, capacity: int, max_tokens: int
) -> CacheNeeds:
    """`capacity` is the memory of its device."""
    batch = given(config.policy.max_batch_size, USUAL_BATCH_SIZE)
    rows = max(config.group_size, batch if config.eval.names else min(batch, sequences_in_flight(config)))
    sharers = 1 if config.agent else config.group_size  # An agent writes its own prompts.
    in_flight = rows * (config.max_req_tokens / sharers + config.max_res_tokens + _VLLM_BLOCK_TOKENS)
    if engine.name == "torch":
        each = _cached_numbers(shape, 1) * compute.width
        return CacheNeeds(each, each * max_tokens, each * max(max_tokens, in_flight), longest=each * max_tokens)

    # vLLM keeps latent attention's compressed form, and does not start unless the longest sequence fits.
    arguments, latent = config.policy.engine_args, shape.settings.get("kv_lora_rank")
    ranks = engine.tensor_parallel
    numbers = shape.layers * (latent + shape.settings["qk_rope_head_dim"]) if latent else _cached_numbers(shape, ranks)
    each = numbers * (1 if str(arguments.get("kv_cache_dtype")).startswith("fp8") else compute.width)
    longest = each * (max(max_tokens, _number(arguments, "max_model_len") or 0) + _VLLM_SPARE_TOKENS)
    share = _number(arguments, "gpu_memory_utilization") if compute.on_gpu else None
    if fixed := _number(arguments, "kv_cache_memory_bytes") or (share and engine.gpu_sharers and share * capacity):
        return CacheNeeds(each, fixed, fixed, "as configured", longest)
    if compute.on_gpu and not engine.gpu_sharers:
        rest = max(
            0, (share or _VLLM_UTILIZATION) * capacity - sum(_beside_the_cache(config, shape, compute, engine).values())
        )
        return CacheNeeds(each, rest, rest, "as vLLM fills a GPU of its own", longest)
    least = max(longest, LEAST_CACHE_BYTES)
    # A family that the plan does not know may keep a state for each sequence, beside its tokens.
    wanted = max(least, each * in_flight, _UNKNOWN_CACHE_SHARE * capacity * (not shape.listed))
    return CacheNeeds(each, least, wanted if compute.on_gpu else least, longest=longest)


def policy_memory(
    config: Config, shape: Shape, compute: Compute, engine: EngineSpec, needs: CacheNeeds, cache_bytes: float
) -> Memory:
    others = _beside_the_cache(config, shape, compute, engine)
    parts = {"weights": others["weights"], "KV cache": max(cache_bytes, needs.longest)} | others
    lacking = max(0, needs.longest - cache_bytes)
    return Memory(parts, others["weights"], lacking=lacking, cached_sequences=int(cache_bytes // needs.longest))


def _beside_the_cache(config: Config, shape: Shape, compute: Compute, engine: EngineSpec) -> dict[str, float]:
    rows, tokens = given(config.policy.max_batch_size, USUAL_BATCH_SIZE), _PREFILL_TOKENS
    if engine.name == "torch":
        rows = rows if config.eval.names else min(rows, sequences_in_flight(config))
        tokens = max(min(tokens, rows * config.max_req_tokens), config.batch_shape().longest)
    return {
        "weights": shape.parameters.total * compute.width / engine.tensor_parallel,
        "activations": _pass(shape, tokens, rows, compute.width) + _GRAPHS * compute.on_gpu,
    }


def _number(arguments: Mapping[str, Any], key: str) -> float | None:
    """vLLM refuses a value of another type, by its name."""
    return value if isinstance(value := arguments.get(key), int | float) else None


def _cached_numbers(shape: Shape, ranks: int) -> int:
    """How many numbers a rank caches for each token. Ranks that outnumber the key heads repeat them."""
    return max(1, shape.layers) * max(1, shape.key_heads // ranks) * (shape.key_width + shape.value_width)


def _pass(shape: Shape, tokens: int, rows: int, width: int) -> int:
    """A rough figure: one block's tensors for `tokens`, and the logits of `rows` while they are sampled."""
    return tokens * 16 * shape.hidden * width + rows * shape.vocabulary * 16


def _assumed_link(channel: ChannelSpec, compute: Compute) -> tuple[float, str]:
    """GB/s, and of what."""
    if channel.on_gpu:
        return 500, "copies within a GPU"
    if channel.transport == "shared_memory":
        return (25, "a GPU's PCIe link") if compute.on_gpu else (10, "copies within a host")
    if channel.transport == "dcp":
        return 2, "a shared file system"
    return (25, "one 200 Gb/s RDMA link") if channel.rdma else (1, "TCP")
