"""A model's sizes, block by block, from the names and sizes of its parameters as transformers builds it.

Importing transformers takes seconds, which a run's controller does not spend. So the common families are listed here,
and a test holds each list to transformers' own model.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import LoraConfig
from forge.errors import InputError, suggest
from forge.models.layer_sizes import (
    AttentionSizes,
    RecurrenceSizes,
    Settings,
    Sizes,
    attention_sizes,
    count_experts,
    experts_per_token,
    is_of_experts,
    recurrence_sizes,
    settings_of,
)

FAMILIES = ("deepseek_v3", "granite", "granitemoe", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")

_IN_A_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.*)")
_ROUTERS = ("gate", "router")


def listed_parameters(settings: Settings) -> Sizes | None:
    """A listed family's parameters. None for another, and for a config that leaves a size to transformers."""
    if settings.get("model_type") not in FAMILIES or "text_config" in settings:
        return None
    try:
        hidden = settings["hidden_size"]
        table = (settings["vocab_size"], hidden)
        sizes: Sizes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
        sizes |= {} if settings.get("tie_word_embeddings") else {"lm_head.weight": table}
        for layer in range(settings["num_hidden_layers"]):
            block = _attention(settings) | _feed_forward(settings, layer)
            block |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
            sizes |= {f"model.layers.{layer}.{name}": size for name, size in block.items()}
    except (KeyError, TypeError, ZeroDivisionError):
        return None
    return sizes if all(type(n) is int and n > 0 for size in sizes.values() for n in size) else None


def _linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Sizes:
    return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}


def _attention(settings: Settings) -> Sizes:
    family, hidden, heads = settings["model_type"], settings["hidden_size"], settings["num_attention_heads"]
    bias = bool(settings.get("attention_bias")) and family not in ("mistral", "mixtral", "qwen2")
    if family == "deepseek_v3":
        return _latent_attention(settings, bias)
    width = settings["head_dim"] if family == "qwen3" else settings.get("head_dim") or hidden // heads
    sizes = _linear("self_attn.o_proj", heads * width, hidden, bias)
    for name, count in {"q": heads, "k": settings["num_key_value_heads"], "v": settings["num_key_value_heads"]}.items():
        sizes |= _linear(f"self_attn.{name}_proj", hidden, count * width, bias or family == "qwen2")
    if family.startswith("qwen3"):
        sizes |= {"self_attn.q_norm.weight": (width,), "self_attn.k_norm.weight": (width,)}
    return sizes


def _latent_attention(settings: Settings, bias: bool) -> Sizes:
    hidden, heads, latent = settings["hidden_size"], settings["num_attention_heads"], settings["kv_lora_rank"]
    rotary, plain, value = settings["qk_rope_head_dim"], settings["qk_nope_head_dim"], settings["v_head_dim"]
    if rank := settings["q_lora_rank"]:
        sizes = _linear("self_attn.q_a_proj", hidden, rank, bias) | {"self_attn.q_a_layernorm.weight": (rank,)}
        sizes |= _linear("self_attn.q_b_proj", rank, heads * (rotary + plain))
    else:
        sizes = _linear("self_attn.q_proj", hidden, heads * (rotary + plain))
    sizes |= _linear("self_attn.kv_a_proj_with_mqa", hidden, latent + rotary, bias)
    sizes |= {"self_attn.kv_a_layernorm.weight": (latent,)}
    sizes |= _linear("self_attn.kv_b_proj", latent, heads * (plain + value))
    return sizes | _linear("self_attn.o_proj", heads * value, hidden, bias)


def _feed_forward(settings: Settings, layer: int) -> Sizes:
    family, hidden = settings["model_type"], settings["hidden_size"]
    if family == "granitemoe":
        return _experts(settings, "block_sparse_moe", "router", settings["intermediate_size"])
    if family == "mixtral":
        return _experts(settings, "mlp", "gate", settings["intermediate_size"])
    if family == "deepseek_v3" and layer >= settings["first_k_dense_replace"]:
        inner = settings["moe_intermediate_size"]
        shared = _gated("mlp.shared_experts", hidden, inner * settings["n_shared_experts"])
        return _experts(settings, "mlp", "gate", inner) | shared
    on_its_step = (layer + 1) % settings.get("decoder_sparse_step", 1) == 0
    if family == "qwen3_moe" and on_its_step and layer not in (settings.get("mlp_only_layers") or ()):
        return _experts(settings, "mlp", "gate", settings["moe_intermediate_size"])
    bias = bool(settings.get("mlp_bias")) and family in ("granite", "llama")
    return _gated("mlp", hidden, settings["intermediate_size"], bias)


def _gated(name: str, hidden: int, inner: int, bias: bool = False) -> Sizes:
    sizes = _linear(f"{name}.gate_proj", hidden, inner, bias) | _linear(f"{name}.up_proj", hidden, inner, bias)
    return sizes | _linear(f"{name}.down_proj", inner, hidden, bias)


def _experts(settings: Settings, name: str, router: str, inner: int) -> Sizes:
    experts, hidden = count_experts(settings), settings["hidden_size"]
    return {
        f"{name}.{router}.weight": (experts, hidden),
        f"{name}.experts.gate_up_proj": (experts, 2 * inner, hidden),
        f"{name}.experts.down_proj": (experts, hidden, inner),
    }


@dataclass(frozen=True)
class Count:
    """A number of parameters."""

    dense: int = 0
    experts: int = 0
    """The parameters in routed experts, which `ep` splits."""

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Block:
    sizes: tuple[tuple[str, tuple[int, ...]], ...]
    """The size of each parameter, by its name within the block."""
    attention: AttentionSizes | None
    recurrence: RecurrenceSizes | None
    unadapted: frozenset[str]
    """The linear layers that cannot take an adapter."""

    @cached_property
    def parameters(self) -> Count:
        experts = sum(math.prod(size) for name, size in self.sizes if is_of_experts(name))
        return Count(sum(math.prod(size) for _, size in self.sizes) - experts, experts)

    @cached_property
    def linears(self) -> dict[str, tuple[int, ...]]:
        """Outputs and inputs of each linear layer but the router."""
        matrices = ((name.rpartition("."), size) for name, size in self.sizes if len(size) == 2)
        found = {name: size for (name, _, last), size in matrices if last == "weight" and not is_of_experts(name)}
        return {name: size for name, size in found.items() if set(name.split(".")).isdisjoint(_ROUTERS)}

    @cached_property
    def expert_matrices(self) -> list[tuple[int, ...]]:
        return [size for name, size in self.sizes if is_of_experts(name) and len(size) == 3]

    def adapted(self, lora: LoraConfig) -> dict[str, tuple[int, ...]]:
        """The linear layers that get an adapter."""
        ends = tuple(f".{end}" for end in lora.target_modules) or ""
        eligible = self.linears.keys() - self.unadapted if lora.rank else ()
        return {name: self.linears[name] for name in eligible if f".{name}".endswith(ends)}

    def adapters(self, lora: LoraConfig) -> Count:
        experts = sum(count * (rows + columns) for count, rows, columns in self.expert_matrices) if lora.experts else 0
        return Count(lora.rank * sum(map(sum, self.adapted(lora).values())), lora.rank * experts)


@dataclass(frozen=True)
class Shape:
    model: ModelSpec
    settings: Settings
    blocks: Counter[Block]
    """Each kind, with how many of it there are."""
    outside: int
    """Parameters in no block: the embeddings, the last norm, the head and the towers."""
    listed: bool
    """Whether the family is among `FAMILIES`, whose estimates have been checked on a GPU."""
    frozen: int = 0
    """Those of `outside` that are in towers which are never trained."""

    @staticmethod
    def of(model: ModelSpec, sizes: Sizes, settings: Settings, adaptable: Collection[str] | None = None) -> "Shape":
        """`adaptable` names the layers that can take an adapter, for a family that is not listed."""
        named: dict[tuple[str, int], Sizes] = defaultdict(dict)
        outside = 0
        for name, size in sizes.items():
            if found := _IN_A_BLOCK.fullmatch(name):
                named[found[1], int(found[2])][found[3]] = size
            else:
                outside += math.prod(size)
        blocks: Counter[Block] = Counter()
        for (path, layer), own in named.items():
            mixers = attention_sizes(settings, layer), recurrence_sizes(settings, own)
            block = Block(tuple(sorted(own.items())), *mixers, frozenset())
            others = (n for n in block.linears if adaptable is not None and f"{path}.{layer}.{n}" not in adaptable)
            blocks[replace(block, unadapted=frozenset(others))] += 1
        return Shape(model, settings, blocks, outside, listed=adaptable is None)

    @cached_property
    def parameters(self) -> Count:
        return self._summed({block: block.parameters for block in self.blocks}, self.outside)

    def adapters(self, lora: LoraConfig) -> Count:
        return self._summed({block: block.adapters(lora) for block in self.blocks})

    def trained(self, lora: LoraConfig) -> Count:
        whole = self.parameters
        return self.adapters(lora) if lora.rank else Count(whole.dense - self.frozen, whole.experts)

    @property
    def active(self) -> int:
        """The parameters that a token is multiplied by: those of the head, and of the blocks with its own experts."""
        whole = self.parameters
        routed = whole.experts * self.top_k // (count_experts(self.settings) or self.top_k)
        return whole.dense - self.outside + routed + self.vocabulary * self.hidden

    def check_targets(self, lora: LoraConfig) -> None:
        names = {name for block in self.blocks for name in block.linears.keys() - block.unadapted}
        for wanted in lora.target_modules if lora.rank else ():
            # A target may also name the block, which the plan does not follow.
            if wanted.rpartition(".")[2] not in (known := {name.rpartition(".")[2] for name in names}):
                raise InputError(
                    f"trainer.lora.target_modules: no block has a linear {wanted}; {suggest(wanted, known)}"
                )

    def _summed(self, each: dict[Block, Count], outside: int = 0) -> Count:
        dense = sum(each[block].dense * count for block, count in self.blocks.items())
        return Count(dense + outside, sum(each[block].experts * count for block, count in self.blocks.items()))

    @property
    def layers(self) -> int:
        return sum(self.blocks.values())

    @property
    def hidden(self) -> int:
        return self.settings["hidden_size"]

    @property
    def vocabulary(self) -> int:
        return self.settings["vocab_size"]

    @property
    def top_k(self) -> int:
        return experts_per_token(self.settings)

    @cached_property
    def attention(self) -> Counter[AttentionSizes]:
        return Counter(block.attention for block in self.blocks.elements() if block.attention)

    @cached_property
    def recurrence(self) -> Counter[RecurrenceSizes]:
        return Counter(block.recurrence for block in self.blocks.elements() if block.recurrence)

    @property
    def compresses(self) -> bool:
        """Whether the model has compressed attention, whose cache is each sequence's own."""
        return any(layer.compression for layer in self.attention)


def listed_shape(model: ModelSpec) -> Shape | None:
    """A model's shape without importing torch, and so only for the listed `FAMILIES`."""
    settings = read_model_config(model.folder)
    sizes = listed_parameters(settings)
    return Shape.of(model, sizes, settings) if sizes else None


def built_shape(spec: ModelSpec) -> Shape:
    """Any model's shape, as transformers builds it on the meta device, with the towers that the run keeps."""
    import torch

    from forge.models.loading import empty_model
    from forge.models.lora import adaptable_layers
    from forge.models.towers import freeze_untrained_towers, towers_of

    model = empty_model(spec, torch.device("meta"))
    freeze_untrained_towers(model, spec)
    towers = {parameter for tower in towers_of(model).values() for parameter in tower.parameters()}
    sizes = {name: tuple(one.shape) for name, one in model.named_parameters() if one not in towers}
    shape = Shape.of(spec, sizes, settings_of(model.config), adaptable_layers(model))
    frozen = sum(one.numel() for one in towers if not one.requires_grad)
    return replace(shape, outside=shape.outside + sum(one.numel() for one in towers), frozen=frozen)


def read_shape(model: ModelSpec) -> Shape:
    return listed_shape(model) or built_shape(model)
