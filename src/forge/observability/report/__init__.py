"""Runs as one HTML file, with their data, the style and the scripts.

It reads a bounded sample of a run's folder, so it takes about as long for any run.
"""

import base64
import hashlib
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from forge.clock import Stopwatch
from forge.observability.console import WARNINGS
from forge.observability.report.advice import bottleneck
from forge.observability.report.facts import RunFacts
from forge.observability.report.groups import read_groups
from forge.observability.report.sampling import clipped, finite, read_curves
from forge.observability.report.timeline import read_timeline
from forge.observability.run_files import PLACEMENT, Row, read_config, read_object, read_status, read_tail

_MAX_EVENT_BYTES = 200_000
# People pass a report on, and these may hold credentials.
_PRIVATE = ("provisioner", "metric_logging", "policy.engine_args")

FILE = "report.html"
EXIT_WAIT_S = 10
_SCRIPTS = ("common.js", "curves.js", "timeline.js", "conversations.js", "groups.js", "main.js")


def summarise(folder: Path, name: str) -> Row:
    status, config = read_status(folder), read_config(folder)
    faults, faults_cut = _events(folder / "faults.jsonl")
    warnings, warnings_cut = _events(folder / WARNINGS)
    curves = read_curves(folder)
    facts = RunFacts(config, read_object(folder / PLACEMENT), curves)
    timeline = read_timeline(folder, facts)
    return {
        "name": name,
        "state": clipped(status.get("state", "unknown")),
        "step": finite(status.get("step")),
        "error": status.get("error") and clipped(status["error"]),
        "settings": dict(_settings(config, "")),
        "curves": curves,
        "timeline": timeline | bottleneck(facts.since(timeline["first_step"]), timeline["shares"]),
        "faults": faults,
        "warnings": list({warning["text"]: warning for warning in warnings}.values()),
        "events_cut": faults_cut or warnings_cut,
        "samples": read_groups(folder),
    }


def _events(path: Path) -> tuple[list[Row], bool]:
    rows, cut = read_tail(path, _MAX_EVENT_BYTES)
    return [
        {key: finite(row.get(key)) for key in ("time", "step")}
        | {key: clipped(row.get(key, "")) for key in ("kind", "role", "text")}
        for row in rows
    ], cut


def _settings(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if (key := f"{prefix}{name}") in _PRIVATE:
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{key}.")
        else:
            yield key, clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def write_report(folders: Sequence[Path], output: Path) -> None:
    runs = [summarise(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    page = _render({"written": time.time(), "runs": runs})
    if output.exists() and not output.is_file():  # Such as /dev/stdout, which must not be replaced.
        output.write_bytes(page)
        return
    partial = output.with_name(f".report.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.write_bytes(page)
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


def write_at_exit(folder: Path) -> str | None:
    """Write a run's own report, or return why not. A file system that hangs cannot hold up the exit."""
    outcome: Future[str | None] = Future()

    def write() -> None:
        try:
            write_report([folder], folder / FILE)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_result(f"{type(error).__name__}: {error}")

    thread, waited = threading.Thread(target=write, name="forge-report", daemon=True), Stopwatch()
    thread.start()
    while thread.is_alive() and waited.elapsed() < EXIT_WAIT_S:
        thread.join(0.1)
    return outcome.result() if outcome.done() else f"it took more than {EXIT_WAIT_S} s"


def _names(folders: Sequence[Path]) -> list[str]:
    """The runs' names: as little of each path as tells the runs apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [os.path.join(*parts[-depth:]) for parts in paths]


def _render(data: object) -> bytes:
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    # Without `<`, no text can end the element that holds it. The scripts put text into the page only as text nodes.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    parts = {"style": style, "style_hash": _hash(style), "script": script, "script_hash": _hash(script), "data": text}
    return Template(_asset("page.html")).substitute(parts).encode()


def _asset(name: str) -> str:
    return (files("forge.observability.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
