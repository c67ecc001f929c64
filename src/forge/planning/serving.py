"""What one rank of the policy holds, and what a sync moves."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forge.config.keys import given
from forge.config.model import sends_adapter
from forge.config.schema import Config
from forge.generation.spec import USUAL_BATCH_SIZE, EngineSpec
from forge.generation.vllm import LEAST_CACHE_BYTES, unquantized_layers
from forge.planning.cache import PREFILL_TOKENS, VllmCache, embedded_row_bytes, embedded_token_bytes
from forge.planning.memory import GIB, Compute, Memory
from forge.planning.shape import Shape
from forge.weights.channel import ChannelSpec

MERGED = "merged weights"
_VLLM_UTILIZATION = 0.9
_HEADROOM_TOKENS = 16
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


def _sends_adapter(config: Config, shape: Shape, engine: EngineSpec) -> bool:
    model_type, is_quantized = shape.settings.get("model_type", ""), "quantization_config" in shape.settings
    return sends_adapter(config, engine.name, model_type, is_quantized, engine.shares_base)


def plan_sync(config: Config, shape: Shape, compute: Compute, engine: EngineSpec, channel: ChannelSpec) -> Sync:
    if _sends_adapter(config, shape, engine):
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
    to_start: float = 0
    """What the engine needs for its batch size, however short the sequences."""
    group: float = 0
    """What one group of the longest sequences needs."""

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
    lengths = config.max_req_tokens, config.max_res_tokens
    if engine.name == "torch":
        each = max(1, embedded_token_bytes(shape, compute.width))
        in_flight = rows * (lengths[0] / (1 if shape.compresses else sharers) + lengths[1] + _HEADROOM_TOKENS)
        needed: dict[str, float] = {"longest": each * max_tokens, "group": each * in_flight * config.group_size / rows}
        return CacheNeeds(each, each * max_tokens, each * max(max_tokens, in_flight), "", **needed)

    arguments = config.policy.engine_args
    cache_width = 1 if str(arguments.get("kv_cache_dtype")).startswith("fp8") else compute.width
    pool = VllmCache.of(shape, engine.tensor_parallel, compute.width, cache_width, compute.on_gpu)
    each, longest = max(1, pool.token_bytes), pool.longest(max(max_tokens, _number(arguments, "max_model_len") or 0))
    # With recurrent layers it captures its CUDA graphs only if it has a block for each sequence of a full batch.
    graphed = (_number(arguments, "max_num_seqs") or batch) + 1 if pool.state_groups and compute.on_gpu else 0
    needed = {"longest": longest, "to_start": graphed * pool.block_bytes}
    share = _number(arguments, "gpu_memory_utilization") if compute.on_gpu else None
    if fixed := _number(arguments, "kv_cache_memory_bytes") or (share and engine.gpu_sharers and share * capacity):
        return CacheNeeds(each, fixed, fixed, "as configured", **needed)
    if compute.on_gpu and not engine.gpu_sharers:
        rest = max(
            0, (share or _VLLM_UTILIZATION) * capacity - sum(_beside_the_cache(config, shape, compute, engine).values())
        )
        return CacheNeeds(each, rest, rest, "as vLLM fills a GPU of its own", **needed)
    least = max(*needed.values(), LEAST_CACHE_BYTES)
    running = pool.running(*lengths, sharers)
    wanted = max(least, rows * running) if compute.on_gpu else least
    return CacheNeeds(each, least, wanted, "", **needed, group=config.group_size * running)


def policy_memory(
    config: Config, shape: Shape, compute: Compute, engine: EngineSpec, needs: CacheNeeds, cache_bytes: float
) -> Memory:
    others = _beside_the_cache(config, shape, compute, engine)
    needed = max(needs.longest, needs.to_start)
    parts = {"weights": others["weights"], "KV cache": max(cache_bytes, needed)} | others
    lacking = max(0, needed - cache_bytes)
    return Memory(parts, others["weights"], lacking=lacking, cached_sequences=int(cache_bytes // (needs.longest or 1)))


def _beside_the_cache(config: Config, shape: Shape, compute: Compute, engine: EngineSpec) -> dict[str, float]:
    rows, tokens = given(config.policy.max_batch_size, USUAL_BATCH_SIZE), PREFILL_TOKENS
    if engine.name == "torch":
        rows = rows if config.eval.names else min(rows, sequences_in_flight(config))
        tokens = max(min(tokens, rows * config.max_req_tokens), config.batch_shape().longest)
    else:
        tokens = engine.prefill_tokens(rows) or tokens
    states = rows * embedded_row_bytes(shape, compute.width) if engine.name == "torch" else 0
    return {
        **({"states of running sequences": states} if states else {}),
        "weights": _weight_bytes(config, shape, compute, engine) / engine.tensor_parallel,
        "activations": _pass(shape, tokens, rows, compute.width) + _GRAPHS * compute.on_gpu,
    }


def _weight_bytes(config: Config, shape: Shape, compute: Compute, engine: EngineSpec) -> int:
    """A base that is shared counts as the trainer's."""
    adapter = shape.adapters(config.trainer.lora).total if _sends_adapter(config, shape, engine) else 0
    base = 0 if engine.shares_base else shape.parameters.total
    in_fp8 = _quantized_parameters(shape) if engine.quantization else 0
    return (adapter + base - in_fp8) * compute.width + in_fp8


def _quantized_parameters(shape: Shape) -> int:
    left_alone = re.compile("|".join(unquantized_layers(shape.settings)))
    return shape.parameters.experts + sum(
        count * math.prod(size)
        for block, count in shape.blocks.items()
        for name, size in block.linears.items()
        if not left_alone.match(f".{name}")
    )


def _number(arguments: Mapping[str, Any], key: str) -> float | None:
    """vLLM refuses a value of another type, by its name."""
    return value if isinstance(value := arguments.get(key), int | float) else None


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
