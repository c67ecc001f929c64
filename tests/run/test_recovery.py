"""A run that is disturbed ends as one that was not."""

import os
import signal
import statistics
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.processes import alive, wait_until
from tests.run.command import SAMPLE_REWARDS, Command

pytestmark = pytest.mark.actors

PACED = (f"rewards=[{SAMPLE_REWARDS}:unhurried]", "services.reward_actor.threads=1", "eval.every=7")
PACED += ("max_idle_steps=null",)  # While a replica restarts, the model may learn all that there is to learn.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_at_age_0_kills_stops_and_resumes_change_no_bit(config, tmp_path):
    # With a micro-batch for each episode, the killed rank's peer is often inside a collective.
    settings = (*PACED, "max_policy_age=0", "actors.trainer.procs=2", "trainer.max_tokens_per_microbatch=1")
    settings += ("checkpoint.every=4", "steps=36")
    calm = Command(config, tmp_path / "calm", *settings, env=NO_GPU).finish()
    settings += ("weight_sync={transport: torchstore, delta: true}",)

    def start():
        return Command(config, tmp_path / "disturbed", *settings, env=NO_GPU)

    victims = ["policy", "ref_model", "reward_actor", "dataset", "replay_buffer", "storage_volume", "trainer"]
    with start() as run:
        run.wait_for_step(1)
        for role in victims:
            engine, survivor = run.pid("policy"), run.pid("trainer")
            run.outlive(signal.SIGKILL, role, rank=int(role == "trainer"))
        assert run.pid("policy") == engine and not alive(survivor)
        run.process.send_signal(signal.SIGTERM)
        run.finish(128 + signal.SIGTERM, timeout_s=60)
    stopped_at = run.status()["step"]
    assert run.status()["state"] == "stopped" and (run.folder / f"checkpoints/step_{stopped_at}").is_dir()
    assert [event["role"] for event in run.faults("failed")] == victims
    assert sum(row["faults/count_restarts"] for row in run.metrics()) == len(victims)

    with start() as run:
        run.wait_for_step(stopped_at + 2)
        sockets = psutil.Process(run.pid("dataset")).net_connections("unix")
        (left,) = {Path(one.laddr).parents[1] for one in sockets if "/forge-sockets-" in one.laddr}
        run.process.kill()
        run.finish(-signal.SIGKILL)
    for partial in (".weight_sync/store/key", ".model.partial/config.json", "rollouts/.step_000099.jsonl.partial"):
        (run.folder / partial).parent.mkdir(parents=True, exist_ok=True)
        (run.folder / partial).touch()
    assert f"going on from the checkpoint of step {stopped_at}" in run.out
    run = start().finish()

    assert len({(one.folder / "model/model.safetensors").read_bytes() for one in (calm, run)}) == 1
    assert run.episodes() == calm.episodes() and run.episodes("eval") == calm.episodes("eval")
    keys = ("step", "rl_trainer/grad_norm", "reward/evaluate_response/sum_unhurried_reward", "eval/avg_reward")
    assert [[*map(row.get, keys)] for row in run.metrics()] == [[*map(row.get, keys)] for row in calm.metrics()]
    assert not [*run.folder.glob(".*"), *run.folder.glob("*/.*")] and not left.exists()
    assert "has finished its 36 steps" in start().finish().out


@pytest.mark.parametrize("pauses", [False, pytest.param(True, marks=pytest.mark.large)])
def test_with_replicas_and_overlap_no_prompt_is_skipped_or_trained_twice(config, tmp_path, pauses):
    settings = (*PACED, "loss.beta=0", "services.policy.num_replicas=2", "checkpoint.every=5", "dataset.shuffle=false")
    settings += (f"policy.pause_for_training={pauses}",)
    with Command(config, tmp_path, *settings, "steps=100000") as run:
        run.wait_for_step(2)
        run.outlive(signal.SIGKILL, "policy", replica=1)
        frozen = run.pid("policy")
        run.outlive(signal.SIGSTOP, "policy")
        assert not alive(frozen)
        run.outlive(signal.SIGKILL, "replay_buffer")
        run.outlive(signal.SIGKILL, "trainer")
        run.process.send_signal(signal.SIGINT)
        run.finish(128 + signal.SIGINT, timeout_s=60)
    steps = run.status()["step"] + 3
    run = Command(config, tmp_path, *settings, f"steps={steps}").finish()

    prompts = ["w7 w8", "w9", "w10 w11 w12 w13", "w9", "w14 w15 w16"]
    trained = [(e["step"], e["group"], e["prompt"]) for e in run.episodes()[::4]]
    assert trained == [(n // 3 + 1, n % 3, prompts[n % 5]) for n in range(3 * steps)]
    assert all(0 <= e["step"] - 1 - version <= 1 for e in run.episodes() for version in e["policy_versions"])
    assert [row["step"] for row in run.metrics()] == [*range(steps + 1)]
    # Also for the groups that were sampled again, and those that waited in a checkpoint.
    assert {row["policy/generate/count_requests"] for row in run.metrics()[1:]} == {3}


@pytest.mark.vllm
def test_vllm_recovers_from_the_death_of_its_actor_or_its_core_and_outlives_the_trainer(config, tmp_path):
    with Command(
        config, tmp_path, *PACED, "loss.beta=0", "policy.engine=vllm", "max_policy_age=0", "steps=9999"
    ) as run:
        run.wait_for_step(2)
        own = set()
        before = gpu_memory_of(run, own)
        run.outlive(signal.SIGKILL, "policy")
        children = psutil.Process(run.pid("policy")).children(recursive=True)
        max(children, key=lambda child: child.memory_info().rss).kill()
        wait_until(lambda: len(run.faults("restarted")) == 2, 600)
        engine = run.pid("policy")
        run.outlive(signal.SIGKILL, "trainer")
        after = gpu_memory_of(run, own)
        print(f"GPU memory: {before / 1e6:.0f} MB before, {after / 1e6:.0f} MB after")
        # The CUDA context of one process that stayed would be more.
        assert run.pid("policy") == engine and after <= before + 300e6
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)
    assert all(row["rl_trainer/gen_kl_error"] < 2e-3 for row in run.metrics()[1:])


def gpu_memory_of(run, own):
    """All that no other program holds, so what the dead left counts too. `own` collects the run's processes."""
    own.update(run.pids(), (child.pid for child in psutil.Process(run.process.pid).children(recursive=True)))
    if not torch.cuda.device_count():
        return 0
    import pynvml

    def sample():
        time.sleep(0.2)
        cards = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        users = [user for card in cards for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
        used = sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)
        # In a container the driver may name processes by other ids, and then none can be told apart.
        told_apart = any(user.pid in own for user in users)
        return used - sum(user.usedGpuMemory for user in users if told_apart and user.pid not in own)

    pynvml.nvmlInit()
    return statistics.median(sample() for _ in range(15))


def test_past_the_cap_the_run_saves_and_fails_with_the_first_cause(config, tmp_path):
    with Command(config, tmp_path, *PACED, "loss.beta=0", "steps=9999", "recovery.max_restarts=2") as run:
        run.wait_for_step(2)
        run.outlive(signal.SIGKILL, "reward_actor")
        run.outlive(signal.SIGABRT, "reward_actor")
        os.kill(run.pid("reward_actor"), signal.SIGABRT)
        run.finish(1, timeout_s=30)
    assert run.err.startswith("error: reward_actor failed") and "sig=9" in run.err and "failed 3 times" in run.err
    assert run.status()["state"] == "failed" and (tmp_path / f"checkpoints/step_{run.status()['step']}").is_dir()
    failed, restarted = ([event["time"] for event in run.faults(kind)] for kind in ("failed", "restarted"))
    assert restarted[1] - failed[1] > 2


# Each of these raises once in step 2, in whichever process it runs. The dataset does so every time in step 4.
RAISING = """
import os, sys
from apps.grpo import main
from forge import concurrent_endpoint, endpoint
from forge.run import roles

def once(name, step):
    if step == 2 and not os.path.exists(path := f"{FOLDER}/{name}.raised"):
        open(path, "w").close()
        raise OSError(f"{name} hiccups")

class Dataset(roles.DatasetActor):
    @endpoint
    async def prompts(self, step):
        if step == 4:
            raise LookupError("this row is cursed")
        once("dataset", step)
        return await super().prompts._method(self, step)

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        train_step = self._trainer.train_step
        self._trainer.train_step = lambda batch: (train_step(batch), once("trainer", batch[0].step))

FOLDER = sys.argv[2].partition("=")[2]
roles.DatasetActor, roles.TrainerActor = Dataset, Trainer
main.launch(main.grpo)
"""


def test_a_requests_own_error_is_no_dead_replica_but_the_trainers_is(config, tmp_path):
    run = Command(config, tmp_path, "loss.beta=0", "max_policy_age=0", program=("-c", RAISING)).finish(1)
    assert run.err.startswith("error: dataset failed in prompt") and "LookupError: this row is cursed" in run.err
    (failure,) = run.faults("failed")
    assert failure["role"] == "trainer" and "trainer hiccups" in failure["text"]
    assert "dataset.prompts is tried again, after OSError('dataset hiccups')" in run.out
    assert [row["step"] for row in run.metrics()] == [0, 1, 2, 3] and (tmp_path / "checkpoints/step_3").is_dir()


# The trainer dies in step 2, while requests of step 3 wait in a paused policy.
DYING = """
import asyncio, os, sys, time
from pathlib import Path
from apps.grpo import main
from forge.run import Run, roles

generate = Run.generate

async def noted(run, prompt):
    while prompt.slot.step == 3 and not (FOLDER / "training").exists():
        await asyncio.sleep(0.01)
    group = await generate(run, prompt)
    if not prompt.held_out:
        (FOLDER / f"sampled{prompt.slot.step}").touch()
    return group

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        train_step = self._trainer.train_step
        self._trainer.train_step = lambda batch: (die_once(batch[0].step), train_step(batch))

def die_once(step):
    if step == 2 and not (FOLDER / "training").exists():
        (FOLDER / "training").touch()
        time.sleep(3)
        (FOLDER / "seen").write_text(" ".join(sorted(path.name for path in FOLDER.glob("sampled*"))))
        os._exit(1)

FOLDER = Path(sys.argv[2].partition("=")[2])
Run.generate, roles.TrainerActor = noted, Trainer
main.launch(main.grpo)
"""


def test_a_policy_that_pauses_for_training_goes_on_when_the_trainer_dies(config, tmp_path):
    settings = ("loss.beta=0", "policy.pause_for_training=true", "steps=4")
    run = Command(config, tmp_path, *settings, program=("-c", DYING)).finish()
    assert (tmp_path / "seen").read_text() == "sampled1 sampled2"
    assert [event["role"] for event in run.faults("failed")] == ["trainer"]
    assert [row["step"] for row in run.metrics()] == [0, 1, 2, 3, 4]


DOOMED = """
import os
from apps.grpo import main
from forge.run import roles

class Trainer(roles.TrainerActor):
    def setup(self):
        super().setup()
        train_step = self._trainer.train_step
        self._trainer.train_step = lambda batch: os._exit(1) if batch[0].step == 3 else train_step(batch)

roles.TrainerActor = Trainer
main.launch(main.grpo)
"""


def test_a_trainer_that_always_dies_in_one_step_ends_the_run_though_each_round_outlasts_the_window(config, tmp_path):
    settings = ("loss.beta=0", "max_policy_age=0", "recovery={max_restarts: 1, window_s: 0.001}")
    run = Command(config, tmp_path, *settings, program=("-c", DOOMED)).finish(1)
    assert run.err.startswith("error: trainer failed") and "failed 2 times without finishing step 3" in run.err
