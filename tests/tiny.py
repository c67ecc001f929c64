"""Tiny random models, a tokenizer for them, and made-up groups."""

import random

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from forge.config.loading import build, parse_override
from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.data.rows import Row
from forge.rl.types import Episode, Group, Prompt, Sample, Slot

BOS, EOS, END = 1, 2, 3
WORDS = ["<unk>", "<s>", "</s>", "<end>", "system", "user", "assistant", *(f"w{n}" for n in range(7, 64))]
TEMPLATE = (
    "<s>{% for m in messages %} {{ m.role }} {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)

_COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.1,
}
_DECODER = {
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
}
_DEEPSEEK = {
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "q_lora_rank": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
}
_COMPRESSED = {"head_dim": 16, "o_lora_rank": 16, "o_groups": 2, "mlp_layer_types": ["hash_moe", "moe"]}
_MIXED_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}

# Between them: tied and separate heads, sliding windows, soft caps, sinks, scaled logits, learned positions,
# experts, dropout, and kinds that cannot be packed.
ARCHITECTURES = {
    "llama": _DECODER | {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "qwen2": _DECODER | {"hidden_size": 128},  # vLLM takes its heads to divide the width, as all real ones do.
    "qwen3": _DECODER | {"tie_word_embeddings": False},
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma2": _DECODER | _MIXED_WINDOWS | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granite": _DECODER | {"logits_scaling": 3.0, "attention_multiplier": 0.3},
    "gpt2": {"num_attention_heads": 4},
    "gpt_oss": _DECODER | _MIXED_WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": _DECODER | {"num_local_experts": 12, "num_experts_per_tok": 3, "logits_scaling": 2.0},
    "deepseek_v3": _DEEPSEEK | _LATENT | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "deepseek_v4": _DEEPSEEK | _COMPRESSED,
    "bloom": {"num_attention_heads": 4},
    "mamba": {"state_size": 4},
    "rwkv": {},
}
MOE = ("qwen3_moe", "granitemoe", "mixtral", "gpt_oss", "deepseek_v3", "deepseek_v4")
UNPACKABLE = ("bloom", "rwkv")


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=TEMPLATE
    )


def save_model(architecture, folder, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **_COMMON | ARCHITECTURES[architecture] | settings)
    )
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def spec(folder, dtype="float32", max_tokens=512, **options):
    return ModelSpec(folder, folder, dtype, max_tokens, **options)


def config(*overrides, schema=Config):
    required = (
        "model=tiny",
        "dataset.path=task:last_word",
        "rewards=[last_word]",
        "max_req_tokens=256",
        "max_res_tokens=16",
    )
    return build(schema, [parse_override(text, schema) for text in (*required, *overrides)])


def group(prompt_length, episode_lengths, seed=0, slot=None):
    """Random tokens, among them the pad id, with log-probs far enough from any model's that some clip."""
    generator = random.Random(seed)

    def ids(length):
        return tuple(generator.choice([EOS, *generator.sample(range(len(WORDS)), 4)]) for _ in range(length))

    def logprobs(length):
        return tuple(generator.uniform(-5, -3.5) for _ in range(length))

    drawn = [(ids(n), logprobs(n), generator.uniform(-2, 2), logprobs(n)) for n in episode_lengths]
    prompt = ids(prompt_length)
    episodes = [
        episode(prompt, response, sampler, ref_logprobs=reference, advantage=advantage)
        for response, sampler, advantage, reference in drawn
    ]
    return Group(Prompt(slot or Slot(1, seed), Row("", None, {}, "test"), prompt), tuple(episodes))


def episode(prompt_ids, token_ids, logprobs=None, versions=None, ref_logprobs=None, **fields):
    """An episode of one turn. By default version 0 sampled it, with log-probs of 0."""
    zeros = [0] * len(token_ids)
    values = {
        "logprobs": np.array(zeros if logprobs is None else logprobs, np.float32),
        "policy_versions": np.array(zeros if versions is None else versions, np.int32),
    }
    values |= {} if ref_logprobs is None else {"ref_logprobs": np.array(ref_logprobs, np.float32)}
    return Episode((Sample.of(prompt_ids, token_ids, **values),), **fields)


def groups():
    """Uneven lengths, one-token prompts and episodes, and a group of one."""
    return (group(9, [7, 1, 12, 3], 0), group(1, [4, 4, 1], 1), group(14, [6], 2), group(3, [2, 9], 3))


# Groups of episodes of samples. A * follows each token that carries loss.
_TREE = (
    (
        ("7 8 9 10* 11* 12 13 14* 15*", "7 8 9 10 11 12 20 21* 22*"),
        ("7 8 9 10* 11*",),
        ("7 8 9 10* 11*",),
        ("7 8 9 10* 30* 31*", "40 8* 9*", "7 8 9 10 30 31 32 33* 34 35*"),
    ),
    (("7 8 9 10 11 12 13 14 15 16* 17* 18*",), ("7 8* 50* 51*", "7 8*"), ("7 8 9 10 11 12 13 14 15 16* 19* 20*",)),
)


def tree():
    """Samples that share prefixes at several depths and across groups, some of them whole, with gaps in their masks."""
    generator = np.random.default_rng(0)

    def sample(text):
        mask = ["*" in word for word in text.split()]
        drawn = generator.uniform(-5, -3.5, (2, sum(mask))).astype(np.float32)
        values = {"logprobs": drawn[0], "ref_logprobs": drawn[1], "policy_versions": np.zeros(sum(mask), np.int32)}
        return Sample([*map(int, text.replace("*", "").split())], mask, values)

    def episodes(texts):
        return tuple(Episode(tuple(map(sample, own)), advantage=(-1.2) ** n) for n, own in enumerate(texts))

    return tuple(Group(group(1, [], index).prompt, episodes(texts)) for index, texts in enumerate(_TREE))
