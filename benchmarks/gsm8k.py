"""Trains SmolLM2 on GSM8K with the bundled recipe, then with TRL on the same settings, and draws both rewards.

    python -m benchmarks.gsm8k FOLDER [--trl-seconds N] [--chart FILE] [key=value ...]

FOLDER gets the runs and curves.json. If it has that file already, only the chart is drawn. Overrides go to the recipe.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import limits
from benchmarks.watching import read_lines, watch

_COLOURS = {"Forge": "#2a6fdb", "TRL": "#8a919b"}
_SMOOTHED_STEPS = 5
_LEFT, _TOP, _WIDTH, _HEIGHT = 55, 40, 540, 230


def measure(folder: Path, trl_seconds: float | None, overrides: list[str]) -> dict[str, Any]:
    """Each trainer's clock starts with its command, so it counts imports, compiling and Forge's evaluations."""
    run, on_gpu, began = folder / "forge", limits.device().type == "cuda", time.perf_counter()
    command = [sys.executable, "-m", "apps.grpo.main", "--config=gsm8k_smollm2", f"output_dir={run}", *overrides]
    ends = watch(command, on_gpu, run / "metrics.jsonl", first_line=2).step_ends
    seconds, rows = time.perf_counter() - began, read_lines(run / "metrics.jsonl")
    rewards = [row["reward/evaluate_response/avg_total_reward"] for row in rows[1:]]
    curves = {"Forge": list(zip(ends, rewards, strict=True))}
    found = {
        "device": limits.device_name(),
        "seconds": seconds,
        "prompts": len(read_lines(run / "eval" / "step_000000.jsonl")),
        "accuracy": [rows[0]["eval/avg_reward"], rows[-1]["eval/avg_reward"]],
        "curves": curves,
    }
    if trl_seconds != 0:
        arguments = (run / "config.yaml", folder, trl_seconds or seconds)
        command = [sys.executable, "-m", "benchmarks.trl_gsm8k", *map(str, arguments)]
        ends = watch(command, on_gpu, folder / "trl.jsonl", first_line=1).step_ends
        curves["TRL"] = [(end, row["reward"]) for end, row in zip(ends, read_lines(folder / "trl.jsonl"), strict=True)]
    return found


def report(found: dict[str, Any]) -> None:
    before, after = found["accuracy"]
    print(f"On {found['device']}, in {found['seconds']:.0f} s, greedy accuracy on {found['prompts']:,} problems")
    print(f"went from {before:.1%} to {after:.1%}.")
    for name, curve in found["curves"].items():
        each = (curve[-1][0] - curve[0][0]) / max(1, len(curve) - 1)
        first, last = (fmean(reward for _, reward in part) for part in (curve[:5], curve[-5:]))
        print(f"{name}: {len(curve)} steps of {each:.2f} s from {curve[0][0]:.0f} s; reward {first:.3f} to {last:.3f}")


def _smoothed(curve: list[tuple[float, float]]) -> list[tuple[float, float]]:
    windows = (curve[max(0, end - _SMOOTHED_STEPS) : end] for end in range(1, len(curve) + 1))
    return [(window[-1][0], fmean(reward for _, reward in window)) for window in windows]


def chart(found: dict[str, Any]) -> str:
    curves = {name: _smoothed(curve) for name, curve in found["curves"].items()}
    points = [point for curve in curves.values() for point in curve]
    minutes, twentieths = math.ceil(max(s for s, _ in points) / 60), math.ceil(max(r for _, r in points) * 20) or 1

    def place(seconds: float, reward: float) -> tuple[int, int]:
        return _LEFT + round(_WIDTH * seconds / 60 / minutes), _TOP + round(_HEIGHT * (1 - reward * 20 / twentieths))

    def text(x: float, y: float, words: str, anchor: str = "middle", fill: str = "black") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{fill}">{words}</text>'

    title = f"Training reward on GSM8K, the mean of {_SMOOTHED_STEPS} steps, on one {found['device']}"
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(10, 22, title, "start")]
    for level in (n / 20 for n in range(twentieths + 1)):
        x, y = place(0, level)
        parts += [f'<path d="M{x} {y}h{_WIDTH}" stroke="#e3e5e8"/>', text(x - 8, y + 5, f"{level:.2f}", "end")]
    parts += [text(place(60 * n, 0)[0], _TOP + _HEIGHT + 20, str(n)) for n in range(minutes + 1)]
    parts.append(text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 40, "Minutes from the start of the command"))
    for name, curve in curves.items():
        line = [place(*point) for point in curve]
        path = " ".join(f"{x},{y}" for x, y in line)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{_COLOURS[name]}" stroke-width="2"/>')
        parts.append(text(line[-1][0] + 6, line[-1][1] + 5, f"{name}, {len(curve)} steps", "start", _COLOURS[name]))
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="322" font-family="sans-serif" font-size="14">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--trl-seconds", type=float, metavar="N", help="default: as long as Forge took; 0: no TRL")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the curves as SVG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given = parser.parse_intermixed_args()
    if not (kept := given.folder / "curves.json").exists():
        kept.write_text(json.dumps(measure(given.folder, given.trl_seconds, given.overrides)))
    report(results := json.loads(kept.read_text()))
    if given.chart:
        given.chart.write_text(chart(results))
