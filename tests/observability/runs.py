"""Run folders with known contents, and the data in a report."""

import json
import re
from dataclasses import replace

import yaml

from forge.config import env

REWARD = "reward/evaluate_response/avg_total_reward"
TRAINING, ROLLOUTS = "main_perf/continuous_training", "main_perf/continuous_rollouts"
LAUNCHED = 1.8e9


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def episode(group=0, **fields):
    record = {"group": group, "prompt": f"prompt {group}", "target": "4", "response": "It is 4", "truncated": False}
    return record | {"reward": 1.0, "advantage": 0.0, "logprobs": [-1, -3], "policy_versions": [0, 0]} | fields


def step_spans(step, start, generation=1, rewards=1, training=1):
    """One step at age 0."""
    generated, scored = start + generation, start + generation + rewards
    return [
        [f"{ROLLOUTS}/policy_generation", step, start, generated],
        [f"{ROLLOUTS}/reward_evaluation", step, generated, scored],
        [f"{TRAINING}/waiting_for_buffer", step, start, scored],
        [f"{TRAINING}/train_step", step, scored, scored + training],
    ]


def write_run(folder, steps=3, config=None, **status):
    """The reward at step n is n / 10, and a step takes 5 s, of which 3 are generation."""
    rows = [{"step": 0, "eval/avg_reward": 0.25}]
    rows += [{"step": n, REWARD: n / 10, "rl_trainer/entropy": 2 / n} for n in range(1, steps + 1)]
    write_lines(folder / "metrics.jsonl", rows)
    write_lines(folder / "status.json", [{"state": "finished", "step": steps, "error": None} | status])
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": "tiny", "steps": steps} | (config or {})))
    spans = [step_spans(n, 5 * n, generation=3) for n in range(1, steps + 1)]
    write_lines(folder / "timeline.jsonl", [{"launched": LAUNCHED, "spans": own} for own in spans])
    for n in range(1, steps + 1):
        wrong = episode(1, response=f"It is {n}0", reward=0.0, advantage=-1.0)
        write_lines(folder / f"rollouts/step_{n:06}.jsonl", [episode(), episode(), wrong, episode(1, advantage=1.0)])
    return folder


def reported(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])["runs"]


def set_flag(monkeypatch, name):
    """As for a process that starts with it."""
    monkeypatch.setenv(name, "1")
    for flag in ("DISABLE_METRICS", "DISABLE_TIMERS"):
        monkeypatch.setattr(env, flag, replace(getattr(env, flag)))
