"""Trains a large shape with LoRA on one GPU, with no key of speed or memory, and gives its step times and peak memory.

    python -m benchmarks.largest_lora [--model NAME] [--layers N] [--prompts N] [--steps N] [key=value ...]

Every prompt and answer has the full length. All blocks start from the same random weights, which the model's file
holds once, so it takes 4 GB of disk. On the GPU each block has its own.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import reward
from benchmarks.shapes import MODELS
from benchmarks.watching import read_lines, watch
from forge.planning.shape import listed_parameters

_COLUMNS = {
    "step": "main_perf/step/total_duration_avg_s",
    "sampling": "main_perf/continuous_training/waiting_for_buffer/duration_avg_s",
    "training": "main_perf/continuous_training/train_step/duration_avg_s",
    "tokens": "policy/generate/sum_tokens_generated",
    "gen_kl_error": "rl_trainer/gen_kl_error",
    "grad_norm": "rl_trainer/grad_norm",
}


def write_model(settings: dict, folder: Path) -> int:
    """Returns the bytes of the loaded weights. A pickle, unlike safetensors, lets tensors share values."""
    sizes = listed_parameters(settings) or {}
    kinds = {name: re.sub(r"\d+", "", name) for name in sizes}
    values = {kinds[name]: torch.ones(size, dtype=torch.bfloat16) for name, size in sizes.items()}

    def draw(seed: str, rows: torch.Tensor) -> None:
        generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
        rows.copy_(torch.empty(rows.shape).normal_(std=0.02, generator=generator))

    matrices = {kind: tensor.split(1024) for kind, tensor in values.items() if tensor.ndim == 2}
    parts = {f"{kind}/{index}": rows for kind, split in matrices.items() for index, rows in enumerate(split)}
    with ThreadPoolExecutor() as threads:
        list(threads.map(draw, parts, parts.values()))
    folder.mkdir(parents=True)
    torch.save({name: values[kind] for name, kind in kinds.items()}, folder / "pytorch_model.bin")
    names = {"architectures": [f"{settings['model_type'].capitalize()}ForCausalLM"], "eos_token_id": 1}
    names["transformers_version"] = version("transformers")  # Without it, it suspects a faulty tokenizer of Mistral's.
    (folder / "config.json").write_text(json.dumps(settings | names))
    tokenizer = Tokenizer(models.WordLevel({f"t{index}": index for index in range(settings["vocab_size"])}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return sum(values[kind].nbytes for kind in kinds.values())


def main(given: argparse.Namespace, folder: Path) -> None:
    settings = MODELS[given.model] | ({"num_hidden_layers": given.layers} if given.layers else {})
    base_bytes, generator = write_model(settings, folder / "model"), random.Random(0)
    # No word begins with the end token's text, which the tokenizer would split off.
    words = [f"t{index}" for index in range(2000, 10_000)]
    prompts = (generator.choices(words, k=given.prompt_tokens) for _ in range(given.steps * given.prompts))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": " ".join(one)}) + "\n" for one in prompts))
    config = {
        "model": "model",
        "dataset": {"path": "prompts.jsonl"},
        "rewards": [f"{reward.__file__}:checksum"],
        "output_dir": str(folder / "run"),
        "steps": given.steps,
        "checkpoint": {"keep": 0},
        "prompts_per_step": given.prompts,
        "group_size": given.group_size,
        "max_req_tokens": given.prompt_tokens,
        "max_res_tokens": given.response_tokens,
        "policy": {"sampling_params": {"ignore_eos": True}},
        "trainer": {"lora": {"rank": 32}, "optimizer": {"lr": 1e-5}},
    }
    (folder / "forge.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "apps.grpo.main", f"--config={folder / 'forge.yaml'}", *given.overrides]
    # The run prints the plan's settings, each with its reason.
    watched = watch(command, torch.cuda.is_available(), log := folder / "run/metrics.jsonl", first_line=1)
    print(
        f"{given.model}, {settings['num_hidden_layers']} layers, {given.prompts} × {given.group_size}, "
        f"{given.prompt_tokens} + {given.response_tokens} tokens: {base_bytes / 1e9:.1f} GB of frozen weights, "
        f"a peak of {watched.peak_bytes / 1e9:.1f} GB, ready after {watched.step_ends[0]:.0f} s"
    )
    for row in read_lines(log)[1:]:
        print(", ".join(f"{name} {row[key]:.5g}" for name, key in _COLUMNS.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="Qwen3-32B", choices=[n for n in MODELS if MODELS[n]["model_type"] == "qwen3"]
    )
    parser.add_argument("--layers", type=int, help="default: the model's own")
    for option, default in {"prompts": 1, "group-size": 8, "prompt-tokens": 1024, "response-tokens": 3072}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--keep", metavar="FOLDER", help="for the inputs and the run; default: a temporary one")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments, Path(arguments.keep or temporary).absolute())
