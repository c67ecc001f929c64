"""Kills, freezes and breaks every role of live runs, checks that they end as if nothing had happened, and times that.

    python -m benchmarks.chaos [--seed 0] [--faults 34] [--only rdma ...] [--folder DIR]

The seed fixes the faults and their order. Where a random one lands also depends on the machine's timing.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.chaos_faults import KINDS, PATIENCE_S, Fault, Saboteur, draw, noticed
from benchmarks.chaos_traps import FOLDER_VARIABLE
from tests.run.command import SAMPLE_REWARDS, Command, read_faults, read_lines, tiny_config

ROLES = ("policy", "ref_model", "reward_actor", "environment", "dataset", "replay_buffer", "storage_volume", "trainer")
STEPS_PER_FAULT = 3
ENVIRONMENT = "environment={fn: tests.environments.samples:Countdown, workers: 1}"
SETTINGS = (
    f"rewards=[{SAMPLE_REWARDS}:unhurried]",
    "dataset.shuffle=false",
    "eval.every=7",
    "checkpoint.every=3",
    "actors.trainer.procs=2",
    "recovery={max_restarts: 1000, backoff_s: 0.001}",
    *(f"{role}.threads=1" for role in ("actors.trainer", "services.policy", "services.ref_model")),
    "services.reward_actor.threads=1",
)


@dataclass(frozen=True)
class Scenario:
    settings: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    age: int = 0

    @property
    def roles(self) -> list[str]:
        used = {"storage_volume": self.env, "environment": ENVIRONMENT in self.settings}
        return [role for role in ROLES if used.get(role, True)]


SCENARIOS = {
    "shared_memory": Scenario(),
    "rpc": Scenario(
        (
            "weight_sync={transport: torchstore, delta: true}",
            "services.policy.num_replicas=2",
            ENVIRONMENT,
            "max_res_tokens=32",
        ),
        {"TORCHSTORE_RDMA_ENABLED": "0"},
        age=1,
    ),
    "rdma": Scenario(env={"TORCHSTORE_RDMA_ENABLED": "1"}),
}


@dataclass(frozen=True)
class Outcome:
    """The times count from the fault."""

    fault: Fault
    noticed_s: float | None
    resumed_s: float | None
    """Until a new step is finished. None where start-up or another fault shares that time."""


def start(config: Path, folder: Path, *settings: str, env: dict[str, str] | None = None) -> Command:
    """`folder` gets the run, its console and its traps."""
    folder.mkdir()
    return Command(
        config,
        folder / "run",
        *settings,
        program=("-m", "benchmarks.chaos_traps"),
        enter=("sh", "-c", 'exec "$@" > "$0" 2>&1', str(folder / "console.txt")),
        env={FOLDER_VARIABLE: str(folder), "CUDA_VISIBLE_DEVICES": "", **(env or {})},
    )


def disturb(
    config: Path, folder: Path, scenario: Scenario, bursts: Sequence[Sequence[Fault]], steps: int, *settings: str
) -> list[Outcome]:
    """Run to the end through the faults, and check what the run has left."""
    settings = (*SETTINGS, *scenario.settings, f"max_policy_age={scenario.age}", f"steps={steps}", *settings)
    outcomes = []
    with start(config, folder, *settings, env=scenario.env) as run, (folder / "hits.jsonl").open("w", 1) as log:
        saboteur = Saboteur(run, folder)
        for burst in bursts:
            print(json.dumps({"next": [*map(asdict, burst)]}), file=log)
            hits, resumed = saboteur.strike(burst)
            for hit in hits:
                when = noticed(run.folder, hit) if hit.fault.leaves_an_event else None
                alone = len(hits) == 1 and hit.fault.moment != "start"
                outcomes.append(Outcome(hit.fault, when and when - hit.time, resumed - hit.time if alone else None))
                print(json.dumps(asdict(hit) | asdict(outcomes[-1])), file=log)
        run.finish(timeout_s=PATIENCE_S)
    check(run, read_lines(config.with_name("data.jsonl")), steps, scenario.age)
    return outcomes


def check(run: Command, rows: Sequence[dict], steps: int, age: int) -> None:
    assert run.status()["state"] == "finished"
    assert [row["step"] for row in run.metrics()] == [*range(steps + 1)], "a step is not logged exactly once"
    episodes = run.episodes()
    trained = [(episode["step"], episode["group"], episode["prompt"]) for episode in episodes]
    expected = [(n // 3 + 1, n % 3, rows[n % len(rows)]["prompt"]) for n in range(3 * steps) for _ in range(4)]
    assert trained == expected, "a prompt was skipped or trained twice"
    assert all(0 <= e["step"] - 1 - version <= age for e in episodes for version in {*e["policy_versions"]} - {None})
    assert not (left := [*run.folder.glob(".*"), *run.folder.glob("*/.*")]), left


def weights(folder: Path) -> bytes:
    return (folder / "run/model/model.safetensors").read_bytes()


def table(outcomes: Sequence[Outcome]) -> Iterator[str]:
    def spread(values: list[float | None]) -> str:
        known = [value for value in values if value is not None]
        return f"{median(known):.1f} / {max(known):.1f}" if known else "-"

    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.fault.role, outcome.fault.kind].append(outcome)
    yield "| Role | Fault | Count | Noticed, s (median / most) | Next new step, s (median / most) |"
    yield "|---|---|---|---|---|"
    for role, kind in ((role, kind) for role in ROLES for kind in KINDS if (role, kind) in groups):
        own = groups[role, kind]
        times = spread([one.noticed_s for one in own]), spread([one.resumed_s for one in own])
        yield f"| `{role}` | {kind} | {len(own)} | {times[0]} | {times[1]} |"


def main() -> None:
    from tests import tiny

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=34, help="in each run")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=[*SCENARIOS], help="the runs to make")
    parser.add_argument("--folder", type=Path, help="a new one, where the runs stay")
    options = parser.parse_args()
    root = (options.folder or Path(tempfile.mkdtemp(prefix="forge-chaos-"))).absolute()
    root.mkdir(exist_ok=True)
    print(f"The runs are in {root}", flush=True)
    tiny.save_model("llama", root / "model")
    config, steps = tiny_config(root, str(root / "model")), STEPS_PER_FAULT * (options.faults + 2)

    def make(name: str) -> list[Outcome]:
        scenario = SCENARIOS.get(name, Scenario())
        bursts = draw(scenario.roles, options.faults, random.Random(f"{options.seed} {name}"))
        return disturb(config, root / name, scenario, bursts if name in SCENARIOS else [], steps)

    exact = [name for name in options.only if not SCENARIOS[name].age]
    with ThreadPoolExecutor(1) as pool:  # In turn, or a run would take the shared memory of another for its leak.
        runs = {name: pool.submit(make, name) for name in [*options.only, *["undisturbed"] * bool(exact)]}
    failures = {name: repr(error) for name, run in runs.items() if (error := run.exception())}
    for name in exact:
        if not {name, "undisturbed"} & failures.keys() and weights(root / name) != weights(root / "undisturbed"):
            failures[name] = "its weights differ from the undisturbed run's"

    outcomes = [outcome for name, run in runs.items() if name not in failures for outcome in run.result()]
    print("", *table(outcomes), "", sep="\n")
    print(f"{len(outcomes)} faults, by moment: {dict(Counter(outcome.fault.moment for outcome in outcomes))}")
    failed = sum(event["kind"] == "failed" for name in runs for event in read_faults(root / name / "run"))
    print(f"{failed} replicas failed. Load average {os.getloadavg()[2]:.1f} on {os.cpu_count()} cores")
    for name in runs:
        print(f"{name}: {failures.get(name, 'passed')}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
