"""Times whole GRPO steps of Forge with its default settings, and of its peers at their best, on the same inputs.

    python -m benchmarks.grpo_step [--workload NAME[:ROW,ROW]] [--only ROW] [--chart FILE] [key=value ...]

By default it runs all rows of the workloads for this machine's device. Overrides go to Forge's command. Each row is
printed as a line of JSON as soon as it ends, and one that fails does not stop the others.

On a GPU the peers import, and the compile caches are filled, side by side before the first row. Nothing else runs
beside a row. With --cold each row does all of that itself, so the time to its first step is a user's.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from benchmarks import limits
from benchmarks.peer import LOCAL_ONLY
from benchmarks.warming import fill_caches
from benchmarks.watching import Watched, launch, read_lines, stop, watch
from benchmarks.workloads import GROUP_SIZE, WORKLOADS, Workload


@dataclass(frozen=True)
class Trainer:
    label: str
    module: str = ""
    """The program of a peer."""
    overrides: list[str] = field(default_factory=list)
    """Of Forge's config."""
    runs_ahead: bool = False
    """The first two steps are sampled together, and long and short steps take turns, so twice as many are timed."""


TRAINERS = {
    "trl": Trainer("TRL", "trl_step"),
    "trl-async": Trainer("TRL, async", "trl_async_step", runs_ahead=True),
    "verl": Trainer("verl", "verl_step"),
    "age0": Trainer("Forge, age 0", overrides=["max_policy_age=0"]),
    "age1": Trainer("Forge, age 1", runs_ahead=True),
    "embedded": Trainer("Forge, no vLLM", overrides=["policy.engine=torch"], runs_ahead=True),
    "vllm": Trainer("Bare vLLM", "bare_vllm"),
}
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

_REMARKS = {"mfu": ".0%", "gen_kl_error": ".1e", "episodes": ".0f", "dropped": ".1f"}
_PEERS_SETTINGS = {
    "trl": "settings of GRPOConfig",
    "trl-async": "settings of AsyncGRPOConfig",
    "verl": "keys of verl's config, with dots",
    "vllm": "engine arguments of bare vLLM",
}


def _forge_step(line: dict[str, Any]) -> dict[str, float]:
    return {name: line[key] for name, key in _FORGE_ROW.items() if key in line}


def _verl_step(line: dict[str, Any], work: Workload) -> dict[str, float]:
    data = line["data"]
    if not data["prompt_length/min"] == data["prompt_length/max"] == work.prompt_tokens:
        raise SystemExit(f"verl's prompts had {data['prompt_length/mean']} tokens")
    step, training = data["timing_s/step"], data["timing_s/update_actor"]
    tokens = data["perf/total_num_tokens"] - work.prompts * GROUP_SIZE * work.prompt_tokens
    parts = {"generating": "gen", "reference": "ref", "updating": "update_weights"}
    row = {name: data.get(f"timing_s/{key}", 0) for name, key in parts.items()}
    return row | {"step": step, "sampling": step - training, "training": training, "tokens": tokens}


def check_work(work: Workload, means: dict[str, float]) -> None:
    """A trainer that fills its steps with tokens also says how many episodes those were."""
    episodes = work.prompts * GROUP_SIZE
    for name, expected in {"tokens": episodes * work.mean_response_tokens, "episodes": episodes}.items():
        if abs(means.get(name, expected) / expected - 1) > _TOKENS_TOLERANCE * bool(work.stops):
            raise SystemExit(f"its steps had {means[name]:.0f} {name}, and the workload's have {expected}")


class Row:
    """One trainer on the workload whose inputs are in `folder`."""

    def __init__(self, key: str, folder: Path, work: Workload, arguments: argparse.Namespace) -> None:
        self.key, self.folder, self.trainer = key, folder, TRAINERS[key]
        self._work, self._arguments = work, arguments
        self._peer: psutil.Popen | None = None
        self._imported = folder / f"{key}.imported"

    def launch_peer(self) -> psutil.Popen:
        """It imports, and then sleeps until `run`."""
        own = [self._arguments.verl_packages] * (self.key == "verl")
        path = os.pathsep.join(filter(None, [*own, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", f"benchmarks.{self.trainer.module}", str(self._imported)]
        self._peer = launch(command, self._work.on_gpu, LOCAL_ONLY | {"PYTHONPATH": path})
        return self._peer

    def is_importing(self) -> bool:
        return bool(self._peer and self._peer.poll() is None and not self._imported.exists())

    def run(self) -> dict[str, Any]:
        """The means of the timed steps, and what was seen from outside."""
        work, factor = self._work, 2 if self.trainer.runs_ahead else 1
        # TRL's second step on a GPU can still be compiling.
        warm_up = 2 if self.key == "trl" and work.on_gpu else factor
        count = warm_up + factor * work.steps
        watched, steps = self._run_peer(count) if self.trainer.module else self._run_forge(count)
        timed = steps[warm_up:count]
        means = {name: fmean(step[name] for step in timed) for name in timed[0] if all(name in one for one in timed)}
        check_work(work, means)
        outside = {"peak_gb": watched.peak_bytes / 1e9, "first_step": watched.step_ends[0], "busy": watched.busy}
        return means | outside | {"each_step": [round(step.get("step") or step["generating"], 3) for step in steps]}

    def _run_forge(self, count: int) -> tuple[Watched, list[dict]]:
        config, output = self._work.write_forge_config(self.folder), self.folder / self.key
        command = [sys.executable, "-m", "apps.grpo.main", f"--config={config}", f"output_dir={output}"]
        command += [*self.trainer.overrides, *self._arguments.overrides]
        log = output / "metrics.jsonl"
        watched = watch(command, self._work.on_gpu, log, 2, 1 + count, self._arguments.row_seconds)
        return watched, [_forge_step(line) for line in read_lines(log)[1 : 1 + count]]

    def _run_peer(self, count: int) -> tuple[Watched, list[dict]]:
        peer, log = self._peer or self.launch_peer(), self.folder / f"{self.key}.jsonl"
        if peer.poll() is not None:
            raise SystemExit("its imports have failed")
        log.unlink(missing_ok=True)
        order = [str(self.folder), count, getattr(self._arguments, self.key.replace("-", "_"))]
        peer.stdin.write(json.dumps(order).encode() + b"\n")
        peer.stdin.flush()
        watched, lines = watch(peer, self._work.on_gpu, log, 1, count, self._arguments.row_seconds), read_lines(log)
        return watched, [_verl_step(line, self._work) for line in lines] if self.key == "verl" else lines


def prepare(workloads: dict[Path, Workload], arguments: argparse.Namespace, warms_up: bool) -> dict[Path, float]:
    """Write each workload's inputs to its folder, and measure its floor."""
    floors, written = {}, {}
    for folder, work in workloads.items():
        sizes = json.dumps(work.sizes)
        # An asynchronous peer samples more prompts than it trains on, if it drops stale ones.
        work.write_inputs(folder, 4 * work.steps + 8, written.get(sizes))
        written[sizes], floors[folder] = folder, work.floor_seconds(folder / "model")
    if warms_up:
        fill_caches(workloads, arguments.overrides, arguments.trl)
    return floors


def compare(workloads: dict[str, Workload], arguments: argparse.Namespace) -> bool:
    """Whether every row has run."""
    with tempfile.TemporaryDirectory() as where, ExitStack() as peers:
        folders = {name: Path(arguments.keep or where, name).absolute() for name in workloads}
        rows = [Row(key, folders[name], work, arguments) for name, work in workloads.items() for key in work.rows]
        starts_early = not arguments.cold and all(work.on_gpu for work in workloads.values())
        for row in rows:
            row.folder.mkdir(parents=True, exist_ok=True)
            if starts_early and row.trainer.module:
                peers.callback(stop, row.launch_peer())
        # In a process that ends, so that its CUDA context takes no memory from the rows.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            by_folder = {folders[name]: work for name, work in workloads.items()}
            floors = pool.submit(prepare, by_folder, arguments, starts_early).result()
        while any(row.is_importing() for row in rows):
            time.sleep(0.1)
        has_failed = False
        for name, work in workloads.items():
            results = {row.key: _printed(row) for row in rows if row.folder == folders[name]}
            has_failed |= any("error" in result for result in results.values())
            report(name, work, floors[folders[name]], results, arguments.chart)
    return not has_failed


def _printed(row: Row) -> dict[str, Any]:
    began = time.perf_counter()
    try:
        result = row.run()
    except (Exception, SystemExit) as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    names = {"workload": row.folder.name, "row": row.key, "device": limits.device_name()}
    print(json.dumps(names | result | {"row_seconds": round(time.perf_counter() - began)}), flush=True)
    return result


def report(name: str, work: Workload, floor: float, results: dict[str, dict[str, Any]], path: str | None) -> None:
    lengths = f"{work.prompt_tokens} + {'up to ' * bool(work.stops)}{work.response_tokens} tokens"
    title = f"{work.prompts} × {GROUP_SIZE}, {lengths}{', LoRA' * bool(work.lora_rank)}, on {limits.device_name()}"
    rows = {TRAINERS[key].label: row for key, row in results.items() if "step" in row}
    trl = next((row for label, row in rows.items() if label.startswith("TRL")), None)
    print(f"\n{name}: {title}. The floor is {floor:.2f} s.")
    print(
        f"{'':15}{'step':>9}{'of TRL':>8}{'tokens':>8}"
        f"{'sampling':>10}{'training':>10}{'memory':>9}{'first step':>12}{'busy':>6}"
    )
    for label, row in rows.items():
        speed = f"{trl['step'] / row['step']:.2f}×" if trl else ""
        print(
            f"{label:15}{row['step']:7.2f} s{speed:>8}{row['tokens']:8.0f}"
            + "".join(f"{row[part]:8.2f} s" if part in row else " " * 10 for part in ("sampling", "training"))
            + f"{row['peak_gb']:6.1f} GB{row['first_step']:10.0f} s{row['busy']:6.0%}"
            + "".join(f"  {key} {row[key]:{style}}" for key, style in _REMARKS.items() if key in row)
        )
    for key, row in results.items():
        label = TRAINERS[key].label
        if "error" in row:
            print(f"{label} has failed: {row['error']}")
        elif key == "vllm":
            print(f"Bare vLLM samples a step in {row['generating']:.2f} s.")
        elif row.keys() >= {"pushing", "updating", "paused", "generating"}:
            print(
                f"{label}: the weights are served {row['pushing'] + row['updating']:.3f} s after the optimizer's step, "
                f"with a pause of {row['paused']:.3f} s. Sampling a step takes {row['generating']:.2f} s."
            )
    print(flush=True)
    if path:
        bars = {label: row["step"] for label, row in rows.items()} | {"The floor": floor}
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


def parse(argv: list[str] | None = None) -> tuple[dict[str, Workload], argparse.Namespace]:
    """The chosen workloads, each with its chosen rows, and the other arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", action="append", metavar="NAME[:ROW,ROW]", help=", ".join(WORKLOADS))
    parser.add_argument("--only", action="append", choices=TRAINERS, help="of each workload's rows")
    parser.add_argument("--steps", type=int, help="that are timed after the warm-up; twice as many at age 1")
    parser.add_argument("--cold", action="store_true", help="import and compile in each row")
    parser.add_argument("--row-seconds", type=float, default=1800, metavar="S", help="after which a row has failed")
    parser.add_argument("--keep", metavar="FOLDER", help="for the inputs and the runs; default: a temporary one")
    for key, what in _PEERS_SETTINGS.items():
        parser.add_argument(f"--{key}", type=json.loads, default={}, metavar="JSON", help=f"other {what} to try")
    parser.add_argument("--verl-packages", default=str(Path(sys.prefix, "verl")), metavar="FOLDER")
    parser.add_argument("--chart", metavar="FILE", help="draw the last workload's steps as SVG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given, chosen = parser.parse_args(argv), {}
    for text in given.workload or [n for n, w in WORKLOADS.items() if w.on_gpu == torch.cuda.is_available()]:
        name, _, listed = text.partition(":")
        if name not in WORKLOADS or not set(rows := listed.split(",") if listed else WORKLOADS[name].rows) <= {
            *TRAINERS
        }:
            parser.error(
                f"--workload {text}: the workloads are {', '.join(WORKLOADS)}, and the rows {', '.join(TRAINERS)}"
            )
        if rows := tuple(key for key in rows if key in (given.only or TRAINERS)):
            chosen[name] = replace(WORKLOADS[name], rows=rows, steps=given.steps or WORKLOADS[name].steps)
    if not chosen:
        parser.error("none of these workloads has those rows; name them as in --workload NAME:ROW")
    return chosen, given


if __name__ == "__main__":
    sys.exit(not compare(*parse()))
