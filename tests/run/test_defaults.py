"""What a run does with the keys that the user leaves out."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from apps.grpo.main import ALGORITHM
from forge.errors import InputError
from forge.observability import metrics
from forge.run.plan_report import plan_report
from forge.run.preflight import preflight
from tests import plain, tiny
from tests.run.command import SAMPLE_REWARDS, Command

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def rows(path, *words):
    """A prompt of n words has n + 4 tokens."""
    path.write_text("".join(json.dumps({"prompt": "w7 " * count}) + "\n" for count in words))
    return str(path)


def lengths(model, data, *overrides):
    three_keys = (f"model={model}", f"dataset.path={data}", f"rewards=[{SAMPLE_REWARDS}:constant]")
    plan = preflight(tiny.config(*three_keys, "max_req_tokens=auto", "max_res_tokens=auto", *overrides), ALGORITHM)
    return plan.asked.max_req_tokens, plan.asked.max_res_tokens, plan.model.max_tokens


def test_lengths_take_in_the_prompts_and_leave_room_for_an_answer_within_the_context(model_folder, tmp_path):
    large, small = model_folder(max_position_embeddings=20_000), model_folder()
    data = rows(tmp_path / "data.jsonl", *[3] * 3000, 508, 30_000)
    assert lengths(large, data) == (640, 1024, 1664)
    assert lengths(small, data) == lengths(small, rows(tmp_path / "long.jsonl", 10, 700)) == (512, 512, 1024)
    (tmp_path / "thinks.jinja").write_text(tiny.TEMPLATE + "{# <think> #}")
    assert lengths(large, data, f"chat_template={tmp_path / 'thinks.jinja'}") == (640, 8192, 8832)
    with pytest.raises(InputError, match="has 1024 positions"):
        lengths(small, data, "max_res_tokens=1024")


def test_the_plan_refuses_a_held_out_prompt_that_the_run_would(model_folder, tmp_path):
    data = rows(tmp_path / "data.jsonl", 3, 1030)
    config = tiny.config(f"model={model_folder()}", f"dataset.path={data}", f"eval.path={data}", "max_res_tokens=auto")
    with pytest.raises(InputError, match=r"data.jsonl:2: the held-out prompt has 1034 tokens"):
        plan_report(config)


def test_a_notice_from_measuring_the_prompts_is_left_to_the_console(model_folder, tmp_path, capfd):
    lengths(model_folder(), rows(tmp_path / "data.jsonl", 3), "environment.tools=[calculator]")
    assert any("takes no tools" in text for text in metrics.drain().notices)
    assert "takes no tools" not in capfd.readouterr().err


def test_a_reference_to_a_length_that_is_not_settled_yet_is_refused():
    reward = "rewards=[{fn: length_penalty, options: {max_tokens: '${max_res_tokens}'}}]"
    assert tiny.config(reward, "max_res_tokens=40").rewards[0]["options"] == {"max_tokens": 40}
    with pytest.raises(InputError, match="set max_res_tokens"):
        tiny.config(reward, "max_res_tokens=auto")


@pytest.mark.actors
def test_every_held_out_prompt_is_answered_and_a_run_with_no_gradient_stops_with_the_cause(config, tmp_path):
    held_out = rows(tmp_path / "held_out.jsonl", *[2] * 70, 300, 1018)
    overrides = (f"eval={{path: {held_out}, every: 0}}", f"rewards=[{SAMPLE_REWARDS}:constant]", "loss.beta=0")
    run = Command(config, tmp_path / "run", *overrides, "max_res_tokens=3", "steps=1000", env=NO_GPU).finish(1)
    answered = run.episodes("eval")
    assert len(answered) == 72 and [len(one["prompt_ids"]) for one in answered[-2:]] == [304, 1022]
    assert run.status()["step"] in (30, 31) and "no gradient for max_idle_steps=30 steps" in run.err
    assert "every reward is" in run.err and "truncated at max_res_tokens=3" in run.err


@pytest.mark.actors
def test_a_run_of_the_first_release_resumes_with_the_values_that_it_started_with(tmp_path):
    """It has `three_keys.yaml`, and the `run/` of two steps that release 0.1 made of it."""
    with tarfile.open(Path(__file__).with_name("samples") / "release_0_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = Command("three_keys.yaml", tmp_path / "run", "steps=3", cwd=tmp_path, env=NO_GPU).finish()
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (stored["max_req_tokens"], stored["max_res_tokens"], stored["eval"]["max_prompts"]) == (256, 16, 64)
    assert "going on from the checkpoint of step 2" in run.out and stored["trainer"]["compile"] == "auto"
    assert max(len(episode["token_ids"]) for episode in run.episodes() if episode["step"] == 3) == 16
    assert len(run.episodes("eval")) == 3 * 64


@pytest.mark.actors
def test_running_out_of_memory_changes_no_weight_with_a_split_or_with_a_restart(config, tmp_path):
    def run(name, *overrides):
        loss = f"loss.type={Path(__file__).parents[1] / 'rl' / 'own_losses.py'}:too_large_once"
        settings = (loss, "max_policy_age=0", "steps=1", "loss.beta=0", "eval.path=null", "trainer.optimizer.eps=1.0")
        marked = NO_GPU | {"FORGE_TEST_FAILED_ONCE": str(tmp_path / f"{name}.failed")}
        return Command(config, tmp_path / name, *settings, *overrides, env=marked).finish()

    split, restarted = run("split"), run("restarted", "actors.trainer.procs=2", "trainer.parallelism.cp=2")
    assert split.metrics()[1]["faults/count_microbatch_splits"] == 1 and not split.faults("restarted")
    assert len(restarted.faults("restarted")) == 1 and "ran out of memory" in restarted.out
    norms = [one.metrics()[1]["rl_trainer/grad_norm"] for one in (split, restarted)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and norms[0] > 0
    plain.assert_same_tensors(*(plain.load(one.folder / "model").state_dict() for one in (split, restarted)))


@pytest.mark.actors
def test_a_reference_that_splits_its_tokens_is_restarted_with_smaller_micro_batches(config, tmp_path):
    ranks = ("actors.trainer.procs=2", "services.ref_model.procs=2", "trainer.parallelism.cp=2")
    program = [str(Path(__file__).with_name("small_reference.py"))]
    run = Command(config, tmp_path, *ranks, "steps=1", "eval.path=null", program=program, env=NO_GPU).finish()
    assert {event["role"] for event in run.faults("restarted")} == {"ref_model"} and "ran out of memory" in run.out
    assert run.metrics()[1]["rl_trainer/kl"] < 1e-9
