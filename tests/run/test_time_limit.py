"""When to stop and whether to requeue. tests/cluster/test_slurm.py has runs meet real limits."""

import asyncio
import time

import pytest

from forge.cluster.launchers import Deadline
from forge.cluster.launchers.slurm_commands import own_deadline, own_job
from forge.config.paths import following
from forge.config.schema import SlurmConfig
from forge.errors import RunError
from forge.run.time_limit import TimeLimit


def stops(limit, answers, warn=print):
    """Whether it stops at once, when the scheduler gives these answers and then repeats the last."""

    async def look():
        if isinstance(answer := answers.pop(0) if len(answers) > 1 else answers[0], Exception):
            raise answer
        return answer

    async def watch():
        done, _ = await asyncio.wait([asyncio.ensure_future(limit.watch(look, warn))], timeout=len(answers) - 0.9)
        return bool(done and done.pop().result())

    return asyncio.run(watch())


def job(limit_s, left_s):
    return Deadline("job 7", time.time() + left_s - limit_s, time.time() + left_s)


@pytest.mark.parametrize(("margin_s", "limit_s", "expected_s"), [(None, 900, 90), (None, 86400, 600), (200, 900, 200)])
def test_the_margin_is_a_tenth_of_the_limit_up_to_ten_minutes_unless_it_is_set(tmp_path, margin_s, limit_s, expected_s):
    limit = TimeLimit(SlurmConfig(margin_s=margin_s), tmp_path)
    assert not stops(limit, [job(limit_s, expected_s + 10)])
    assert stops(limit, [job(limit_s, expected_s - 1)])


def test_a_limit_that_is_raised_is_followed_and_a_silent_scheduler_leaves_the_last_one(tmp_path):
    limit, warnings = TimeLimit(SlurmConfig(margin_s=60), tmp_path), []
    assert not stops(limit, [job(900, 60.3), job(9000, 8000)])
    assert stops(limit, [job(900, 60.3), RunError("squeue failed")], warnings.append) and not warnings
    assert not stops(limit, [RunError("squeue failed")], warnings.append)
    assert warnings == ["the time limit is not known, so the run may be ended without a checkpoint: squeue failed"]


@pytest.mark.parametrize("requeue", [True, False])
def test_only_a_run_with_a_new_checkpoint_is_requeued(tmp_path, requeue):
    (tmp_path / "checkpoints" / "step_4").mkdir(parents=True)
    limit = TimeLimit(SlurmConfig(requeue=requeue), tmp_path)
    assert stops(limit, [job(900, 30)])
    assert not limit.requeues and "saved no new checkpoint" in limit.message()
    (tmp_path / "checkpoints" / "step_5").mkdir()
    assert limit.requeues == requeue == limit.message().endswith("queued again, to go on from step 5")


def test_a_run_whose_folder_is_renamed_is_not_requeued_under_the_old_name(tmp_path):
    (run := tmp_path / "run").mkdir()
    with following(run) as folder:
        limit = TimeLimit(SlurmConfig(requeue=True), folder)
        limit.reason = "the job ends"
        (run / "checkpoints/step_1").mkdir(parents=True)
        assert limit.requeues
        run.rename(tmp_path / "renamed")
        assert not limit.requeues and "has been renamed, so it is not queued again" in limit.message()


def test_a_job_of_an_array_names_itself_alone_and_knows_its_limit_without_squeue(monkeypatch):
    variables = {"JOB_ID": 7, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 3, "JOB_START_TIME": 100, "JOB_END_TIME": 900}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PATH", "")
    assert own_job() == "7_3" and own_deadline() == Deadline("SLURM job 7_3", 100, 900)
    monkeypatch.delenv("SLURM_JOB_END_TIME")
    with pytest.raises(RunError, match="squeue cannot be run"):
        own_deadline()
