"""The work that `grpo_step` gives each trainer, and the least time that this machine could take for it."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import limits
from benchmarks.shapes import MODELS
from forge.config.model import ModelSpec
from forge.models.loading import empty_model
from forge.models.packing import MicroBatch
from forge.training.flops import FlopCounter, matmul_rate

GROUP_SIZE, LEARNING_RATE = 8, 1e-6
_END = 2
SMOLLM2_135M = AutoConfig.for_model(**MODELS["SmolLM2-135M"])
QWEN3_1_7B = AutoConfig.for_model(**MODELS["Qwen3-1.7B"])


@dataclass(frozen=True)
class Workload:
    shape: Any
    on_gpu: bool
    prompts: int
    prompt_tokens: int
    response_tokens: int
    trl: dict[str, Any]
    """TRL's fastest settings: on a GPU, the best of `trl_sweep` with 80 GB."""
    beta: float = 0.04
    stops: int = 0
    """How many ids end an answer, which a random model draws as often as any other. With 0 all have the full length."""

    @property
    def stop_ids(self) -> list[int]:
        return list(range(_END, _END + self.stops))

    @property
    def mean_response_tokens(self) -> int:
        return round(self.shape.vocab_size / self.stops) if self.stops else self.response_tokens

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"

    def write_inputs(self, folder: Path, steps: int) -> None:
        """A random model/ whose tokens are words, and prompts.jsonl, in which every prompt has the full length."""
        words = ["t0", "<pad>", "<end>", *(f"t{index}" for index in range(3, self.shape.vocab_size))]
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="t0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
        tokenizer.save_pretrained(folder / "model")
        with limits.device():
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(self.shape, dtype=torch.bfloat16)
        model.generation_config.eos_token_id = self.stop_ids or None
        model.save_pretrained(folder / "model")
        generator = random.Random(0)
        prompts = (" ".join(generator.choices(words[3:], k=self.prompt_tokens)) for _ in range(steps * self.prompts))
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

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
        return ((3 + bool(self.beta)) * whole + prefill) / rate + max(
            read / limits.copy_rate(), (whole - prefill) / rate
        )


_MICROBATCH = "per_device_train_batch_size"
_COMPILED = {"torch_compile": True, "use_liger_kernel": False}
WORKLOADS = {
    "gpu": Workload(QWEN3_1_7B, True, 16, 256, 512, _COMPILED | {_MICROBATCH: 8, "bf16_reference": True}),
    "gpu-long": Workload(QWEN3_1_7B, True, 16, 2048, 256, _COMPILED | {_MICROBATCH: 4, "bf16_reference": True}),
    "gpu-random": Workload(QWEN3_1_7B, True, 16, 256, 4096, _COMPILED | {_MICROBATCH: 2}, beta=0, stops=297),
    "cpu": Workload(SMOLLM2_135M, False, 2, 150, 32, {_MICROBATCH: 4}),
}
