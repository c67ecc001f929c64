"""Draws the chaos benchmark's faults, and makes them in a live run."""

import os
import random
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks import chaos_traps
from tests.processes import alive
from tests.run.command import Command, read_faults

KINDS = ("SIGKILL", "SIGSTOP", "exception")
# They restart without loading torch, so they are drawn twice as often.
LIGHT = ("reward_actor", "replay_buffer")
TRAPPED = ("work", "sync", "read", "save")
# The same error twice in one step of the trainer is taken for a bug, and ends the run.
ERRORS = ("OSError", "MemoryError", "RuntimeError", "ValueError", "ArithmeticError", "EOFError", "BufferError")
PATIENCE_S = 1800


@dataclass(frozen=True)
class Fault:
    role: str
    kind: str
    moment: str
    """`random`; one of `TRAPPED`; `recovery` of another role; or the role's own `start` or its process's `birth`."""
    chance: float = 0.0
    """From 0 to 1. It sets the delay, the process and the place."""

    @property
    def leaves_an_event(self) -> bool:
        """A failed save is only a warning, and a roll-back may replace a volume before its fault is seen."""
        unseen = (self.role, self.moment) == ("storage_volume", "recovery")
        return not unseen and (self.kind, self.moment) != ("exception", "save")

    def pick(self, choices: Sequence):
        return choices[int(self.chance * 1000) % len(choices)]


@dataclass(frozen=True)
class Hit:
    fault: Fault
    time: float
    pid: int


def moments(role: str, kind: str) -> list[str]:
    trapped = [moment for own, moment in chaos_traps.PLACES if own == role and moment != "read"]
    if kind == "exception":
        return trapped
    aimed = [moment for moment in trapped if moment != "work"] + ["read"] * (role == "storage_volume")
    # A new process cannot be told from another yet, and new volumes are born along with a new trainer.
    return ["random", "random", "recovery", "start", *["birth"] * (role != "trainer"), *aimed, *aimed]


def draw(roles: Sequence[str], count: int, rng: random.Random) -> list[list[Fault]]:
    """At least `count` faults, in bursts that the run recovers from as a whole. The first is in its start-up."""

    def deck() -> Iterator[tuple[str, str]]:
        pairs = [(role, kind) for role in (*roles, *LIGHT) for kind in KINDS]
        while True:
            yield from rng.sample(pairs, len(pairs))

    bursts, pairs = [[Fault(rng.choice(roles), "SIGKILL", "start", rng.random())]], deck()
    while sum(map(len, bursts)) < count:
        role, kind = next(pairs)
        fault = Fault(role, kind, rng.choice(moments(role, kind)), rng.random())
        first = (
            rng.choice([other for other in (*roles, *LIGHT) if other != role]) if fault.moment == "recovery" else role
        )
        follows = fault.moment in ("recovery", "start", "birth")
        bursts.append([Fault(first, "SIGKILL", "random", rng.random())] * follows + [fault])
    return bursts


class Saboteur:
    def __init__(self, run: Command, traps: Path) -> None:
        self._run, self._traps = run, traps
        self._controller = psutil.Process(run.process.pid)
        self._errors = 0

    def strike(self, burst: Sequence[Fault]) -> tuple[list[Hit], float]:
        """Make the faults. Returns them, and when the run next finished a step that it had never finished before."""
        veterans = set(self._processes()) if len(burst) > 1 else set()
        hits: list[Hit] = []
        for fault in burst:
            if hits:
                self._until(partial(noticed, self._run.folder, hits[-1]), "no failure was reported")
            hits.append(self._trap(fault) if fault.moment in TRAPPED else self._signal(fault, veterans))
        self._until(lambda: not any(alive(h.pid) for h in hits if h.fault.kind != "exception"), "a victim lives on")
        step = self._step()
        for hit in hits:
            if hit.fault.leaves_an_event:
                self._until(partial(noticed, self._run.folder, hit), f"{hit} was not noticed")
        self._until(lambda: self._step() > step, "no further step was finished")
        resumed = time.time()
        self._until(self._all_serve, "a replica did not come back")
        return hits, resumed

    def _signal(self, fault: Fault, veterans: set[int]) -> Hit:
        def candidates() -> list[int]:
            if fault.moment in ("random", "recovery"):
                return self._processes(fault.role)
            return sorted(set(self._processes(None if fault.moment == "birth" else fault.role)) - veterans)

        time.sleep(0.3 * fault.chance * (fault.moment in ("random", "recovery")))
        while True:
            pids = self._until(candidates, f"there is no process for {fault}")
            time.sleep(0.1 * fault.chance * (fault.moment == "start"))
            with suppress(ProcessLookupError):
                hit = Hit(fault, time.time(), fault.pick(pids))
                os.kill(hit.pid, signal.Signals[fault.kind])
                return hit

    def _trap(self, fault: Fault) -> Hit:
        role = "policy" if fault.moment == "read" else fault.role
        place = replace(fault, chance=fault.chance * 7 % 1).pick(chaos_traps.PLACES[role, fault.moment])
        number = None if fault.kind == "exception" else signal.Signals[fault.kind]
        self._errors += number is None and role == "trainer"
        holder, victim = (fault.pick(self._processes(own)) for own in (role, fault.role))
        chaos_traps.arm(self._traps, place, holder, victim, number, ERRORS[self._errors % len(ERRORS)])
        self._until(lambda: chaos_traps.sprung_at(self._traps) or not alive(holder), f"{place} was not reached")
        if when := chaos_traps.sprung_at(self._traps):
            return Hit(fault, when, victim)
        self._until(self._all_serve, "a replica did not come back")  # A busy machine can make it seem frozen.
        return self._trap(fault)

    def _processes(self, role: str | None = None) -> list[int]:
        """Of a role, known by the log that they print to, as `status.json` lists only those that have started."""
        found = []
        for child in self._controller.children():
            with suppress(OSError, psutil.Error):
                log = Path(os.readlink(f"/proc/{child.pid}/fd/1")).name
                if "bootstrap_main" in " ".join(child.cmdline()) and (not role or log.startswith(f"{role}-")):
                    found.append((log, child.pid))
        return [pid for _, pid in sorted(found)]

    def _step(self) -> int:
        return self._run.status()["step"]

    def _all_serve(self) -> bool:
        latest = {(e["role"], e["replica"]): e["kind"] for e in read_faults(self._run.folder) if e["kind"] != "retried"}
        # A roll-back replaces the volumes without a word, and no step finishes without them.
        return all(kind == "restarted" for (role, _), kind in latest.items() if role != "storage_volume")

    def _until(self, condition, complaint: str):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            assert self._run.process.poll() is None, f"the run has ended, and {complaint}"
            if result := condition():
                return result
            assert time.monotonic() < deadline, f"{complaint} within {PATIENCE_S} s"
            time.sleep(0.05)


def noticed(folder: Path, hit: Hit) -> float | None:
    """When the run first wrote the fault down."""
    raised = hit.fault.kind == "exception"
    for event in read_faults(folder):
        own = event["kind"] == "failed" and event["role"] == hit.fault.role
        if event["time"] >= hit.time and (own or (raised and event["kind"] == "retried")):
            return event["time"]
    return None
