"""Times whole GRPO steps of Forge, at age 0 and at age 1, and of TRL, on the same model and prompts.

    python -m benchmarks.grpo_step [--workload NAME] [--only TRAINER] [--chart FILE] [key=value ...]

By default it runs the workloads for this machine's device. Overrides go to Forge's command.
"""

import argparse
import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks import limits, reward
from benchmarks.watching import Watched, watch
from benchmarks.workloads import BETA, GROUP_SIZE, LEARNING_RATE, VLLM_ARGUMENTS, WORKLOADS, Workload

WARM_UP_STEPS = 2
TRAINERS = {"trl": "TRL", "age0": "Forge, age 0", "age1": "Forge, age 1", "vllm": "Bare vLLM"}
# Four groups a pass, which take 72 GB: with fewer, the GPU waits for Python. On an 80 GB card, override it with 8192.
_ON_A_GPU = {
    "trainer": {"compile": True, "max_tokens_per_microbatch": 17408, "defer_fsdp_grad_sync": True},
    "policy": {"engine_args": VLLM_ARGUMENTS},
    # A group's pass takes Python longer to launch than the GPU to run, so two take turns.
    "services": {"ref_model": {"num_replicas": 2}},
}
_FORGE_ROW = {
    "step": "main_perf/step/total_duration_avg_s",
    "sampling": "main_perf/continuous_training/waiting_for_buffer/duration_avg_s",
    "training": "main_perf/continuous_training/train_step/duration_avg_s",
    "tokens": "policy/generate/sum_tokens_generated",
    "generating": "policy_perf/generate/total_duration_max_s",
    "pushing": "main_perf/continuous_training/push_weights/duration_avg_s",
    "updating": "main_perf/continuous_training/update_weights/duration_avg_s",
    "paused": "policy/update_weights/paused_s",
    "mfu": "rl_trainer/mfu",
    "gen_kl_error": "rl_trainer/gen_kl_error",
}


def run_forge(work: Workload, folder: Path, steps: int, age: int, overrides: list[str]) -> tuple[Watched, list[dict]]:
    config = {
        "model": "model",
        "dataset": {"path": "prompts.jsonl"},
        "rewards": [f"{reward.__file__}:checksum"],
        "output_dir": str(output := folder / f"age{age}"),
        # It is stopped, so later steps' roll-outs compete with the last ones too, and no model is written.
        "steps": 100 * steps,
        "prompts_per_step": work.prompts,
        "group_size": GROUP_SIZE,
        "max_req_tokens": work.prompt_tokens,
        "max_res_tokens": work.response_tokens,
        "max_policy_age": age,
        "loss": {"beta": BETA},
        "policy": {"sampling_params": {"ignore_eos": True}},
        "trainer": {"optimizer": {"lr": LEARNING_RATE}},
        "checkpoint": {"keep": 0},
        "services": {"reward_actor": {"threads": 1}},
    }
    for section, settings in _ON_A_GPU.items() if work.on_gpu else ():
        config[section] |= settings
    (folder / "forge.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "apps.grpo.main", f"--config={folder / 'forge.yaml'}", *overrides]
    watched = watch(command, work.on_gpu, output / "metrics.jsonl", first_line=2, last_line=1 + steps)
    rows = _lines(output / "metrics.jsonl")[1 : steps + 1]
    return watched, [row | {name: row[key] for name, key in _FORGE_ROW.items()} for row in rows]


def run_peer(key: str, name: str, folder: Path, steps: int, settings: str) -> tuple[Watched, list[dict]]:
    module, log = {"trl": "trl_step", "vllm": "bare_vllm"}[key], folder / f"{key}.jsonl"
    command = [sys.executable, "-m", f"benchmarks.{module}", name, str(folder), str(steps), settings]
    return watch(command, WORKLOADS[name].on_gpu, log, first_line=1), _lines(log)


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def over_pairs(values: list[float]) -> float:
    """The median over pairs of neighbouring steps, for age 1, at which long and short steps can take turns."""
    return median(map(fmean, pairwise(values))) if len(values) > 1 else values[0]


def compare(name: str, arguments: argparse.Namespace) -> None:
    work, steps, results = WORKLOADS[name], WARM_UP_STEPS + arguments.steps, {}
    with tempfile.TemporaryDirectory() as where:
        work.write_inputs(folder := Path(where), steps + 1)
        floor = work.floor_seconds(folder / "model")
        torch.cuda.empty_cache()
        for key in arguments.only or [key for key in TRAINERS if work.on_gpu or key != "vllm"]:
            watched, rows = (
                run_forge(work, folder, steps, int(key[-1]), arguments.overrides)
                if key.startswith("age")
                else run_peer(key, name, folder, steps, getattr(arguments, key))
            )
            if {row["tokens"] for row in rows} != {work.prompts * GROUP_SIZE * work.response_tokens}:
                raise SystemExit(f"{TRAINERS[key]} sampled {[row['tokens'] for row in rows]} tokens in its steps")
            columns, timed = _FORGE_ROW.keys() & rows[0].keys(), rows[WARM_UP_STEPS:]
            typical = over_pairs if key == "age1" else median
            results[TRAINERS[key]] = watched, {k: typical([row[k] for row in timed]) for k in columns}
            print(f"{TRAINERS[key]}: {results[TRAINERS[key]]}", file=sys.stderr)
    report(name, floor, results, arguments.chart)


def report(name: str, floor: float, results: dict[str, tuple[Watched, dict[str, float]]], path: str | None) -> None:
    work, bare = WORKLOADS[name], results.pop(TRAINERS["vllm"], None)
    lengths = f"{work.prompt_tokens} + {work.response_tokens} tokens"
    title = f"{work.prompts} × {GROUP_SIZE}, {lengths}, on {limits.device_name()}"
    print(f"\n{name}: {title}. The floor is {floor:.2f} s.")
    print(f"{'':14}{'step':>9}{'of TRL':>8}{'sampling':>10}{'training':>10}{'memory':>9}{'first step':>12}{'busy':>6}")
    for label, (watched, row) in results.items():
        speed = f"{results['TRL'][1]['step'] / row['step']:.2f}×" if "TRL" in results else ""
        print(
            f"{label:14}{row['step']:7.2f} s{speed:>8}{row['sampling']:8.2f} s{row['training']:8.2f} s"
            f"{watched.peak_bytes / 1e9:6.1f} GB{watched.first_step_s:10.0f} s{watched.busy:6.0%}"
            + (f"  mfu {row['mfu']:.0%}, gen_kl_error {row['gen_kl_error']:.0e}" if "mfu" in row else "")
        )
    for label, (_, row) in results.items():
        if "paused" in row:
            print(
                f"{label}: the weights are served {row['pushing'] + row['updating']:.3f} s after the optimizer's step, "
                f"with a pause of {row['paused']:.3f} s. Sampling a step takes {row['generating']:.2f} s."
            )
    if bare:
        print(f"Bare vLLM samples a step in {bare[1]['generating']:.2f} s.")
    if path:
        bars = {label: row["step"] for label, (_, row) in results.items()} | {"The floor": floor}
        Path(path).write_text(chart(f"Seconds a step: {title}", bars))


def chart(title: str, bars: dict[str, float]) -> str:
    parts = [f'<rect width="100%" height="100%" fill="white"/><text x="10" y="22" font-weight="bold">{title}</text>']
    for index, (label, seconds) in enumerate(bars.items()):
        y, width = 40 + 30 * index, round(440 * seconds / max(bars.values()))
        colour = "#2a6fdb" if label.startswith("Forge") else "#9aa1ab"
        parts.append(
            f'<text x="10" y="{y + 16}">{label}</text><rect x="120" y="{y}" width="{width}" height="22" '
            f'fill="{colour}"/><text x="{width + 128}" y="{y + 16}">{seconds:.1f}</text>'
        )
    size = f'width="620" height="{45 + 30 * len(bars)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--only", action="append", choices=TRAINERS)
    parser.add_argument("--steps", type=int, default=4, help="that are timed, after the warm-up")
    parser.add_argument("--trl", default="{}", metavar="JSON", help="other GRPOConfig settings to try")
    parser.add_argument("--vllm", default="{}", metavar="JSON", help="other engine arguments to try on bare vLLM")
    parser.add_argument("--chart", metavar="FILE", help="draw the last workload's steps as SVG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given = parser.parse_args()
    for chosen in given.workload or [n for n, w in WORKLOADS.items() if w.on_gpu == torch.cuda.is_available()]:
        compare(chosen, given)
