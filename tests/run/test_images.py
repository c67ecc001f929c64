"""Whole runs on images."""

import json
import math

import pytest
import torch
from transformers import AutoProcessor

from forge.cli import main
from forge.images import Image
from tests import pictures, published
from tests.generation.vllm_families import SIZES, kernels_at_hand
from tests.pictures import encoded, noise
from tests.rollouts import looking
from tests.run.command import SAMPLE_REWARDS, Command

pytestmark = pytest.mark.actors


def configured(folder, model, **keys):
    rows = [{"prompt": "w7 w8", "image": f"{seed}.png"} for seed in (0, 1)] + [{"prompt": "w9"}]
    for seed in (0, 1):
        noise(seed).save(folder / f"{seed}.png")
    (data := folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"model": model, "dataset": {"path": str(data)}, "steps": 2, "prompts_per_step": 3, "group_size": 4}
    config |= {"max_res_tokens": 4, "max_policy_age": 0, "trainer": {"optimizer": {"lr": 3e-3}}}
    (folder / "run.yaml").write_text(json.dumps(config | keys))
    return folder / "run.yaml"


def seen_in(line):
    known = {Image.of(encoded(one)).digest: one for one in (noise(0), noise(1), looking.plain("red"))}
    return [known[one["digest"]] for one in line.get("images", ())]


def assert_first_step_is_the_publishers(run, folder, **settings):
    model, own, checked = published.load(folder), pictures.processor(folder, **settings), 0
    for line in run.episodes():
        ids, shown = line["prompt_ids"] + line["token_ids"], line.get("images", ())
        places = sum(stop - start for one in shown for start, stop in one["runs"])
        if line["step"] == 1 and ids.count(model.config.image_token_id) == places:  # transformers takes no other.
            mask = [0] * len(line["prompt_ids"]) + line.get("loss_mask", [1] * len(line["token_ids"]))
            sampled = torch.tensor([value for value in line["logprobs"] if value is not None])
            wanted = pictures.logprobs(model, own, ids, mask, seen_in(line))
            torch.testing.assert_close(sampled, wanted, atol=1e-4, rtol=0)
            checked += bool(shown)
    assert checked > 4
    assert all(row["rl_trainer/gen_kl_error"] < 1e-6 for row in run.metrics() if row["step"])


def test_grpo_trains_the_tower_reports_the_images_and_notices_one_that_has_changed(tmp_path):
    model, settings = pictures.write("idefics3", tmp_path / "model"), {"do_image_splitting": False}
    keys = {"rewards": [f"{looking.__file__}:by_width"], "loss": {"beta": 0.05}, "image_processor_kwargs": settings}
    config = configured(tmp_path, model, eval={"path": str(tmp_path / "data.jsonl")}, **keys)
    with Command(config, tmp_path / "run") as run:
        run.finish()
    assert_first_step_is_the_publishers(run, model, **settings)
    assert all((line["reward"] >= 32) == ("images" in line) for line in run.episodes() + run.episodes("eval"))
    before, after = (published.load(one).model.vision_model.post_layernorm for one in (model, run.folder / "model"))
    assert (before.weight - after.weight).abs().max() > 1e-3
    assert AutoProcessor.from_pretrained(run.folder / "model").image_processor.do_image_splitting is False
    assert len([*run.folder.glob("thumbnails/*.jpg")]) == 2 and '"/9j/' in (run.folder / "report.html").read_text()

    assert main(["export", str(run.folder), "--output", str(tmp_path / "export")]) == 0
    exported, saved = (published.load(one).state_dict() for one in (tmp_path / "export", run.folder / "model"))
    torch.testing.assert_close(exported, saved, atol=0, rtol=0)
    assert AutoProcessor.from_pretrained(tmp_path / "export").image_processor.do_image_splitting is False

    noise(5).save(tmp_path / "1.png")
    with Command(config, run.folder, "steps=3") as again:
        assert "an image file of" in again.finish(2).err


@pytest.mark.vllm
@pytest.mark.large
def test_a_hybrid_trains_on_images_with_vllm_and_stays_on_policy(tmp_path):
    model = pictures.write("qwen3_5", tmp_path / "model", **SIZES["qwen3_5"])
    keys = {"rewards": [f"{SAMPLE_REWARDS}:even_words"], "steps": 4, "max_res_tokens": 24, "loss": {"beta": 0.05}}
    policy = {"engine": "vllm", "engine_args": kernels_at_hand("qwen3_5")}
    with Command(configured(tmp_path, model, policy=policy, **keys), tmp_path / "run", "trainer.dtype=bfloat16") as run:
        rows = run.finish().metrics()[1:]
    assert max(row["rl_trainer/gen_kl_error"] for row in rows) < 2e-3 and rows[1]["rl_trainer/kl"] > 1e-2
    assert any("images" in line for line in run.episodes())


def test_an_agent_sends_its_rows_image_and_a_later_one(tmp_path):
    model = pictures.write("qwen3_5", tmp_path / "model")
    config = configured(tmp_path, model, agent=f"{looking.__file__}:solve", rewards=["environment"], steps=1)
    with Command(config, tmp_path / "run") as run:
        run.finish()
    assert not run.metrics()[-1]["environment/count_errors"]
    assert {len(line.get("images", ())) for line in run.episodes()} >= {1, 2}
    assert_first_step_is_the_publishers(run, model)


def test_a_teacher_sees_the_images_with_its_own_tower(tmp_path):
    folders = [pictures.write("idefics3", tmp_path / name) for name in ("model", "teacher")]
    pictures.redraw(folders[1], "patch_embedding.bias", (32,))
    config = configured(tmp_path, folders[0], teacher=folders[1], steps=1, max_res_tokens=1)
    with Command(config, tmp_path / "run", program=("-m", "apps.distill.main")) as run:
        run.finish()
    models, own, gaps = [*map(published.load, folders)], pictures.processor(folders[0]), []
    for line in run.episodes():
        ids, mask = line["prompt_ids"] + line["token_ids"], [0] * len(line["prompt_ids"]) + [1]
        new, taught = (pictures.logprobs(model, own, ids, mask, seen_in(line)) for model in models)
        gaps.append(new - taught)
    kl = torch.cat(gaps).mean().item()
    assert abs(kl) > 1e-3 and run.metrics()[-1]["distill/kl"] == pytest.approx(kl, abs=1e-5)


def test_dpo_and_its_reference_see_the_images(tmp_path):
    folder, pair = pictures.write("idefics3", tmp_path / "model"), {"chosen": "w8", "rejected": "w9 w10"}
    noise(0).save(tmp_path / "0.png")
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "w7", "image": "0.png"} | pair))
    config = {"model": folder, "dataset": {"path": str(data)}, "steps": 1, "prompts_per_step": 1}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    with Command(tmp_path / "run.yaml", tmp_path / "run", program=("-m", "apps.dpo.main")) as run:
        run.finish()
    model, own, prompt, sums = published.load(folder), pictures.processor(folder), pictures.said(noise(0), "w7"), []
    start = pictures.inputs(own, [prompt])["input_ids"].shape[1]
    for answer in pair.values():
        ids = pictures.inputs(own, [prompt, pictures.said(answer, role="assistant")], prompt=False)["input_ids"][0]
        sums.append(pictures.logprobs(model, own, ids, torch.arange(len(ids)) >= start, [noise(0)]).sum())
    margin = 0.1 * (sums[0] - sums[1])
    (-torch.nn.functional.logsigmoid(margin - margin.detach())).backward()
    norm = torch.nn.utils.get_total_norm([one.grad for one in model.parameters() if one.grad is not None]).item()
    last = run.metrics()[-1]
    assert [last["dpo/loss"], last["rl_trainer/grad_norm"]] == pytest.approx([math.log(2), norm], rel=1e-5)
