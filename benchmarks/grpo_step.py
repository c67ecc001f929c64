"""Times whole GRPO steps of Forge with its default settings, at age 0 and at age 1, and of TRL, on the same inputs.

    python -m benchmarks.grpo_step [--workload NAME] [--only TRAINER] [--chart FILE] [key=value ...]

By default it runs the workloads for this machine's device. Overrides go to Forge's command.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import limits, reward
from benchmarks.watching import Watched, read_lines, watch
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload

TRAINERS = {
    "trl": "TRL",
    "age0": "Forge, age 0",
    "age1": "Forge, age 1",
    "embedded": "Forge, no vLLM",
    "vllm": "Bare vLLM",
}
_OVERRIDES = {"age0": ["max_policy_age=0"], "age1": [], "embedded": ["policy.engine=torch"]}
# Of the mean of random lengths over a few steps: about four standard deviations.
_TOKENS_TOLERANCE = 0.25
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


def run_forge(work: Workload, folder: Path, steps: int, key: str, overrides: list[str]) -> tuple[Watched, list[dict]]:
    """The config states the experiment, and has no key of speed or memory."""
    config = {
        "model": "model",
        "dataset": {"path": "prompts.jsonl"},
        "rewards": [f"{reward.__file__}:checksum"],
        "output_dir": str(output := folder / key),
        # It is stopped, so later steps' roll-outs compete with the last ones too, and nothing is saved.
        "steps": 500,
        "checkpoint": {"keep": 0},
        "prompts_per_step": work.prompts,
        "group_size": GROUP_SIZE,
        "max_req_tokens": work.prompt_tokens,
        "max_res_tokens": work.response_tokens,
        "loss": {"beta": work.beta},
        "policy": {"sampling_params": {"ignore_eos": not work.stops}},
        "trainer": {"optimizer": {"lr": LEARNING_RATE}},
    }
    (path := folder / "forge.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "apps.grpo.main", f"--config={path}", *_OVERRIDES[key], *overrides]
    watched = watch(command, work.on_gpu, output / "metrics.jsonl", first_line=2, last_line=1 + steps)
    rows = read_lines(output / "metrics.jsonl")[1 : steps + 1]
    return watched, [row | {name: row[key] for name, key in _FORGE_ROW.items()} for row in rows]


def run_peer(key: str, name: str, folder: Path, steps: int, settings: str) -> tuple[Watched, list[dict]]:
    module, log = {"trl": "trl_step", "vllm": "bare_vllm"}[key], folder / f"{key}.jsonl"
    command = [sys.executable, "-m", f"benchmarks.{module}", name, str(folder), str(steps), settings]
    return watch(command, WORKLOADS[name].on_gpu, log, first_line=1), read_lines(log)


def compare(name: str, arguments: argparse.Namespace) -> None:
    work, results = WORKLOADS[name], {}
    with tempfile.TemporaryDirectory() as where:
        folder = Path(arguments.keep or where, name)
        work.write_inputs(folder, 2 * arguments.steps + 4)
        floor = work.floor_seconds(folder / "model")
        torch.cuda.empty_cache()
        for key in arguments.only or [key for key in TRAINERS if work.on_gpu or key not in ("embedded", "vllm")]:
            # At age 1 the first two steps are sampled together, and long and short steps take turns, so twice as many
            # are timed. TRL's second step on a GPU can still be compiling.
            factor = 2 if key in ("age1", "embedded") else 1
            warm_up = 2 if key == "trl" and work.on_gpu else factor
            steps = warm_up + factor * arguments.steps
            watched, rows = (
                run_forge(work, folder, steps, key, arguments.overrides)
                if key in _OVERRIDES
                else run_peer(key, name, folder, steps, getattr(arguments, key))
            )
            timed, columns = rows[warm_up:], _FORGE_ROW.keys() & rows[0].keys()
            means = {column: fmean(row[column] for row in timed) for column in columns}
            expected = work.prompts * GROUP_SIZE * work.mean_response_tokens
            if abs(means["tokens"] / expected - 1) > _TOKENS_TOLERANCE * bool(work.stops):
                raise SystemExit(f"{TRAINERS[key]} sampled {[row['tokens'] for row in rows]} tokens in its steps")
            results[TRAINERS[key]] = watched, means
            print(f"{TRAINERS[key]}: {means}; each step: {[row.get('step') for row in rows]}", file=sys.stderr)
    report(name, floor, results, arguments.chart)


def report(name: str, floor: float, results: dict[str, tuple[Watched, dict[str, float]]], path: str | None) -> None:
    work, bare = WORKLOADS[name], results.pop(TRAINERS["vllm"], None)
    lengths = f"{work.prompt_tokens} + {'up to ' * bool(work.stops)}{work.response_tokens} tokens"
    title = f"{work.prompts} × {GROUP_SIZE}, {lengths}, on {limits.device_name()}"
    print(f"\n{name}: {title}. The floor is {floor:.2f} s.")
    print(
        f"{'':15}{'step':>9}{'of TRL':>8}{'tokens':>8}"
        f"{'sampling':>10}{'training':>10}{'memory':>9}{'first step':>12}{'busy':>6}"
    )
    for label, (watched, row) in results.items():
        speed = f"{results['TRL'][1]['step'] / row['step']:.2f}×" if "TRL" in results else ""
        print(
            f"{label:15}{row['step']:7.2f} s{speed:>8}{row['tokens']:8.0f}"
            f"{row['sampling']:8.2f} s{row['training']:8.2f} s"
            f"{watched.peak_bytes / 1e9:6.1f} GB{watched.step_ends[0]:10.0f} s{watched.busy:6.0%}"
            + (f"  mfu {row['mfu']:.0%}, gen_kl_error {row['gen_kl_error']:.1e}" if "mfu" in row else "")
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
    parser.add_argument("--steps", type=int, default=4, help="that are timed after the warm-up; twice as many at age 1")
    parser.add_argument("--keep", metavar="FOLDER", help="for the inputs and the runs; default: a temporary one")
    parser.add_argument("--trl", default="{}", metavar="JSON", help="other GRPOConfig settings to try")
    parser.add_argument("--vllm", default="{}", metavar="JSON", help="other engine arguments to try on bare vLLM")
    parser.add_argument("--chart", metavar="FILE", help="draw the last workload's steps as SVG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given = parser.parse_args()
    for chosen in given.workload or [n for n, w in WORKLOADS.items() if w.on_gpu == torch.cuda.is_available()]:
        compare(chosen, given)
