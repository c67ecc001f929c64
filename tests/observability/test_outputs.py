import io
import json
import time

import pytest

from forge.config.schema import Config
from forge.errors import InputError
from forge.observability.console import Console, step_line
from forge.observability.sinks import enabled_sinks, open_sinks
from forge.run.evaluation import HeldOutAnswers
from tests import tiny

TRAINING = "main_perf/continuous_training"
STEP = {
    "reward/evaluate_response/avg_total_reward": 0.625,
    "rl_trainer/kl": 0.0123,
    "rl_trainer/tokens_per_s": 12345.6,
    f"{TRAINING}/total_duration_avg_s": 4.0,
    f"{TRAINING}/waiting_for_buffer/duration_avg_s": 1.0,
    f"{TRAINING}/train_step/duration_avg_s": 2.5,
    f"{TRAINING}/push_weights/duration_avg_s": 0.2,
    f"{TRAINING}/update_weights/duration_avg_s": 0.3,
}
LINE = "step  3/20  reward 0.625  kl 0.0123  12,346 tok/s  4.0 s (wait 1.0, train 2.5, sync 0.5)"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(file):
    console = Console(file, steps=20)
    console.step(3, STEP)
    for _ in range(2):
        console.warn("[red]\x1b]0;title\x07")
    console.close()
    return file.getvalue()


def test_a_pipe_gets_plain_lines_and_each_warning_once():
    assert shown(io.StringIO()) == f"{LINE}\nwarning: [red]\\x1b]0;title\\x07\n"


def test_a_terminal_gets_a_progress_bar_too(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    text = shown(Terminal())
    assert LINE in text and "━" in text and "\x1b]0;" not in text


def test_a_mean_reward_shows_its_failures_and_evaluation_counts_every_prompt():
    failures = {"reward/evaluate_response/count_errors": 2, "eval/reward/evaluate_response/count_timeouts": 30}
    line = step_line(STEP | failures | {"eval/avg_reward": 1.0})
    assert line.startswith("reward 0.625 (2 failed)  kl") and line.endswith("eval 1.000 (30 failed)")
    line = step_line(STEP | {"environment/count_errors": 11, "eval/environment/count_errors": 3, "eval/avg_reward": 0})
    assert line.startswith("reward 0.625 (11 failed)  kl") and line.endswith("eval 0.000 (3 failed)")
    groups = [tiny.group(1, [1]).with_each("reward", [reward]) for reward in (1.0, None, None)]
    assert HeldOutAnswers(groups).describe() == "held-out reward 0.333 (3 prompts)"


def test_the_largest_pass_at_k_follows_the_held_out_reward():
    held_out = {"eval/avg_reward": 0.25, "eval/pass@1": 0.25}
    assert step_line(held_out) == "eval 0.250"
    more = {"eval/pass@16": 0.75, "eval/pass@8": 0.5, "eval/pass@16_stderr": 0.1, "eval/hard/pass@32": 1}
    assert step_line(held_out | more) == "eval 0.250  pass@16 0.750"


def write_two_steps(folder, metric_logging):
    for sink in open_sinks(folder, Config(metric_logging=metric_logging)):
        sink.write(0, {"eval/avg_reward": 0.25})
        sink.write(1, {"eval/avg_reward": 0.75, "broken": float("nan")})
        sink.close()


def test_metrics_are_always_written_as_valid_json(tmp_path):
    write_two_steps(tmp_path, {})
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rows == [{"step": 0, "eval/avg_reward": 0.25}, {"step": 1, "eval/avg_reward": 0.75, "broken": None}]


def resume(folder, metric_logging, step, values):
    (folder / "checkpoints/step_0").mkdir(parents=True, exist_ok=True)
    for sink in open_sinks(folder, Config(metric_logging=metric_logging)):
        sink.roll_back(step)
        for later, value in enumerate(values, start=step + 1):
            sink.write(later, {"eval/avg_reward": value})
        sink.close()


@pytest.mark.parametrize("tail", ["", '{"step": 2, "eval/av', '{"step": 1}', "\0\0\0\n"])
@pytest.mark.parametrize(("step", "values"), [(-1, [1, 2]), (0, [0.25, 1, 2]), (1, [0.25, 0.75, 1, 2])])
def test_each_step_has_one_row_after_a_roll_back(tmp_path, tail, step, values):
    write_two_steps(tmp_path, {})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(tail)
    resume(tmp_path, {}, step, [1, 2])
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["eval/avg_reward"]) for row in rows] == list(enumerate(values))


def test_tensorboard_reads_what_was_written_and_not_what_was_rolled_back(tmp_path):
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    def scalars():
        events = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("eval/avg_reward")
        served = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        assert [event.step for event in served.Tensors("eval/avg_reward")] == [event.step for event in events]
        return [(event.step, event.value) for event in events]

    write_two_steps(tmp_path, {"tensorboard": {}})
    assert scalars() == [(0, 0.25), (1, 0.75)]
    resume(tmp_path, {"tensorboard": {}}, 0, [0.5, 1])
    assert scalars() == [(0, 0.25), (1, 0.5), (2, 1)]


def test_wandb_records_each_step_once_offline_and_in_one_run(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    write_two_steps(tmp_path, {"wandb": {"mode": "offline", "project": "mine"}})
    time.sleep(1)  # Its folders are named by the second.
    resume(tmp_path, {"wandb": {"mode": "offline", "project": "mine"}}, 0, [0.5, 1.5])
    wandb.teardown()
    records = []
    for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")):
        # After the file's header, each record follows a checksum, its length and its kind: 7 bytes each.
        data = path.read_bytes()[7:]
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7:end]))
            data = data[end:]
    history = [{"/".join(i.nested_key) or i.key: i.value_json for i in r.history.item} for r in records]
    logged = [(row["_step"], row["eval/avg_reward"]) for row in history if row]
    assert logged == [("0", "0.25"), ("1", "0.75"), ("2", "1.5")]
    assert len({record.run.run_id for record in records} - {""}) == 1
    assert any(record.run.project == "mine" for record in records)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"tensorbord": {}}, "did you mean tensorboard"),
        ({"tensorboard": {"logdir": "x"}}, "tensorboard.logdir; did you mean log_dir"),
        ({"wandb": {"projct": "x"}}, "did you mean project"),
        ({"console": "loud"}, "must hold options"),
    ],
)
def test_a_wrong_sink_or_option_is_named(section, message):
    with pytest.raises(InputError, match=message):
        enabled_sinks(section)
