"""The work that `grpo_step` gives each trainer, and the least time that this machine could take for it."""

import json
import math
import random
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from benchmarks import limits, reward
from benchmarks.peer import GROUP_SIZE, LEARNING_RATE
from benchmarks.shapes import MODELS
from forge.config.model import ModelSpec
from forge.models.loading import empty_model
from forge.models.packing import MicroBatch
from forge.training.flops import FlopCounter, matmul_rate

_END = 2
_WEIGHTS = "model.safetensors"
QWEN3_1_7B = AutoConfig.for_model(**MODELS["Qwen3-1.7B"])


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, Any]
    """The keys of the model's config.json."""
    on_gpu: bool
    prompts: int
    prompt_tokens: int
    response_tokens: int
    rows: tuple[str, ...]
    """The trainers that `grpo_step` compares on it."""
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of each peer's settings that depend on the workload, for 80 GB. `trl_sweep` finds TRL's."""
    beta: float = 0.04
    stops: int = 0
    """How many ids end an answer, which a random model draws as often as any other. With 0 all have the full length."""
    lora_rank: int = 0
    steps: int = 3
    """How many are timed."""

    @property
    def shape(self) -> Any:
        return AutoConfig.for_model(**self.sizes)

    @property
    def stop_ids(self) -> list[int]:
        return list(range(_END, _END + self.stops))

    @property
    def mean_response_tokens(self) -> int:
        return round(self.sizes["vocab_size"] / self.stops) if self.stops else self.response_tokens

    def response_length(self, generator: random.Random) -> int:
        """The length of one answer, drawn as a random model's would be."""
        drawn = 1 + int(generator.expovariate(self.stops / self.sizes["vocab_size"])) if self.stops else math.inf
        return int(min(drawn, self.response_tokens))

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"

    @staticmethod
    def read(folder: Path) -> "Workload":
        return Workload(**json.loads((folder / "workload.json").read_text()))

    def with_sizes(self, **sizes: int) -> "Workload":
        return replace(self, sizes=self.sizes | sizes)

    def write_inputs(self, folder: Path, steps: int, weights_from: Path | None = None) -> None:
        """A random model/ whose tokens are words, prompts.jsonl with prompts of the full length, and workload.json.

        `weights_from` is the folder of an earlier workload of the same sizes, whose weights are then linked to.
        """
        # verl 0.9.1 refuses a Qwen whose tokenizer lacks these two.
        for_verl = ["\n", "<|im_end|>"]
        usable = [f"t{index}" for index in range(3, self.sizes["vocab_size"] - len(for_verl))]
        words = ["t0", "<pad>", "<end>", *usable, *for_verl]
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="t0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.add_tokens(for_verl)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
        tokenizer.save_pretrained(folder / "model")
        if weights_from:
            for name in ("config.json", _WEIGHTS):
                (folder / "model" / name).hardlink_to(weights_from / "model" / name)
        else:
            with limits.device():
                torch.manual_seed(0)
                model = AutoModelForCausalLM.from_config(self.shape, dtype=torch.bfloat16)
            model.save_pretrained(folder / "model")
        GenerationConfig(eos_token_id=self.stop_ids or None).save_pretrained(folder / "model")
        generator = random.Random(0)
        prompts = (" ".join(generator.choices(usable, k=self.prompt_tokens)) for _ in range(steps * self.prompts))
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        (folder / "workload.json").write_text(json.dumps(asdict(self)))

    def write_forge_config(self, folder: Path) -> Path:
        """The config states the experiment, and has no key of speed or memory."""
        config = {
            "model": "model",
            "dataset": {"path": "prompts.jsonl"},
            "rewards": [f"{reward.__file__}:checksum"],
            # It is stopped, so later steps' roll-outs compete with the last ones too, and nothing is saved.
            "steps": 500,
            "checkpoint": {"keep": 0},
            "prompts_per_step": self.prompts,
            "group_size": GROUP_SIZE,
            "max_req_tokens": self.prompt_tokens,
            "max_res_tokens": self.response_tokens,
            "loss": {"beta": self.beta},
            "policy": {"sampling_params": {"ignore_eos": not self.stops}},
            "trainer": {"optimizer": {"lr": LEARNING_RATE}, "lora": {"rank": self.lora_rank}},
        }
        (path := folder / "forge.yaml").write_text(json.dumps(config))
        return path

    def floor_seconds(self, folder: Path) -> float:
        """Prefill, reference and training at the matmul rate; decoding at that or the copy rate, if it is slower."""
        dtype, shape = getattr(torch, self.dtype), self.shape
        model = empty_model(ModelSpec(str(folder), str(folder), self.dtype), torch.device("meta"))
        count, prompt, response = FlopCounter(model), [0] * self.prompt_tokens, [0] * self.mean_response_tokens
        # A forward pass is a third of training. Responses that began alike would be computed once.
        whole = self.prompts * count(MicroBatch().add(prompt, [[n, *response[1:]] for n in range(GROUP_SIZE)])) / 3
        prefill = self.prompts * count(MicroBatch().add(prompt, [[0]])) / 3

        token_values = 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim
        cached = self.prompts * (len(prompt) + GROUP_SIZE * len(response) / 2)
        read = len(response) * (model.num_parameters() + cached * token_values) * dtype.itemsize
        rate = matmul_rate(limits.device(), dtype)
        # Frozen weights get no gradient, which saves one of the backward pass's two products.
        passes = (2 if self.lora_rank else 3) + bool(self.beta)
        return (passes * whole + prefill) / rate + max(read / limits.copy_rate(), (whole - prefill) / rate)


def _settings(episodes: int) -> dict[str, dict[str, Any]]:
    """For that many episodes in a backward pass."""
    compiled = {"torch_compile": True, "use_liger_kernel": False, "bf16_reference": True}
    return {
        "trl": compiled | {"per_device_train_batch_size": episodes},
        "verl": {"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": episodes},
    }


_QWEN3, _FIXED = MODELS["Qwen3-1.7B"], ("trl", "age1", "verl", "age0", "embedded", "vllm")
_RANDOM = Workload(_QWEN3, True, 16, 256, 4096, ("trl", "age1", "age0", "embedded", "vllm"), _settings(2), 0, 297)
WORKLOADS = {
    "gpu": Workload(_QWEN3, True, 16, 256, 512, _FIXED, _settings(8), steps=2),
    "gpu-long": Workload(_QWEN3, True, 16, 2048, 256, _FIXED, _settings(4), steps=2),
    "gpu-random": _RANDOM,
    "gpu-lora": replace(_RANDOM, rows=("trl-async", "age1"), lora_rank=32),
    "cpu": Workload(
        MODELS["SmolLM2-135M"], False, 2, 150, 32, ("trl", "age0", "age1"), {"trl": {"per_device_train_batch_size": 4}}
    ),
}
