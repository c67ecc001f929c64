"""Whole runs on images."""

import json

import pytest
import torch
from transformers import AutoProcessor

from forge.cli import main
from forge.images import Image
from tests import pictures, published
from tests.pictures import encoded, noise
from tests.rollouts import looking
from tests.run.command import Command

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


def assert_first_step_is_the_publishers(run, folder, **settings):
    known = {Image.of(encoded(one)).digest: one for one in (noise(0), noise(1), looking.plain("red"))}
    model, own, checked = published.load(folder), pictures.processor(folder, **settings), 0
    for line in run.episodes():
        ids, shown = line["prompt_ids"] + line["token_ids"], line.get("images", ())
        places = sum(stop - start for one in shown for start, stop in one["runs"])
        if line["step"] == 1 and ids.count(model.config.image_token_id) == places:  # transformers takes no other.
            mask = [0] * len(line["prompt_ids"]) + line.get("loss_mask", [1] * len(line["token_ids"]))
            seen = [known[one["digest"]] for one in shown]
            sampled = torch.tensor([value for value in line["logprobs"] if value is not None])
            torch.testing.assert_close(sampled, pictures.logprobs(model, own, ids, mask, seen), atol=1e-4, rtol=0)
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


def test_an_agent_sends_its_rows_image_and_a_later_one(tmp_path):
    model = pictures.write("qwen3_5", tmp_path / "model")
    config = configured(tmp_path, model, agent=f"{looking.__file__}:solve", rewards=["environment"], steps=1)
    with Command(config, tmp_path / "run") as run:
        run.finish()
    assert not run.metrics()[-1]["environment/count_errors"]
    assert {len(line.get("images", ())) for line in run.episodes()} >= {1, 2}
    assert_first_step_is_the_publishers(run, model)
