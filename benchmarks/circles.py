"""Runs the recipe circles_smolvlm, and scores the starting model and the export with plain transformers.

    python -m benchmarks.circles FOLDER [model=...] [key=value ...]

It prints one JSON object. Both models answer greedily, on the held-out pictures. The starting model's processor is
given the run's settings, and the export's is loaded as it is. Each model computes in the type of its own files.
"""

import argparse
import io
import json
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import PIL.Image
import torch
import yaml
from transformers import AutoModelForImageTextToText, AutoProcessor

from forge.data.sources import task_records
from forge.rewards.builtin import count_reward

BATCH = 32


@torch.no_grad()
def accuracy(name: str, rows: list[dict[str, Any]], max_tokens: int, settings: dict[str, Any]) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(name, **settings)
    model = AutoModelForImageTextToText.from_pretrained(name).to(device)
    scores, rest = [], iter(rows)
    while batch := list(islice(rest, BATCH)):  # All prompts have one length.
        chats = [[{"role": "user", "content": _parts(row)}] for row in batch]
        inputs = processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(device, model.dtype)
        ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        texts = processor.batch_decode(ids, skip_special_tokens=True)
        scores += [count_reward(row["prompt"], text, row["target"]) for row, text in zip(batch, texts, strict=True)]
    return mean(scores)


def _parts(row: dict[str, Any]) -> list[dict[str, Any]]:
    picture = PIL.Image.open(io.BytesIO(row["image"])).convert("RGB")
    return [{"type": "image", "image": picture}, {"type": "text", "text": row["prompt"]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the run's output_dir")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given, began = parser.parse_args(), time.perf_counter()
    command = [sys.executable, "-m", "apps.grpo.main", "--config=circles_smolvlm", f"output_dir={given.folder}"]
    subprocess.run([*command, *given.overrides], stdout=sys.stderr, check=True)
    seconds = time.perf_counter() - began

    config = yaml.safe_load((given.folder / "config.yaml").read_text())
    metrics = [json.loads(line) for line in (given.folder / "metrics.jsonl").read_text().splitlines()]
    rows, max_tokens = task_records("task:circles", "test")[: config["eval"]["max_prompts"]], config["max_res_tokens"]

    def curve(name: str) -> dict[int, float]:
        return {row["step"]: row[name] for row in metrics if name in row}

    found = {
        "seconds": round(seconds, 1),
        "seconds_in_steps": round(sum(curve("main_perf/step/total_duration_avg_s").values()), 1),
        "mean_gen_kl_error": mean(curve("rl_trainer/gen_kl_error").values()),
        "held_out_pictures": len(rows),
        "accuracy_in_the_run": curve("eval/avg_reward"),
        "transformers_before": accuracy(config["model"], rows, max_tokens, config["image_processor_kwargs"]),
        "transformers_after": accuracy(str(given.folder / "model"), rows, max_tokens, {}),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
