"""Whole runs of today's models as they are published, against their publishers' classes."""

import numpy as np
import pytest
import torch

from forge.rl.types import Episode, Group, Sample
from forge.training import checkpoint
from forge.weights.buckets import Shard
from tests import families, plain, published, tiny
from tests.run.command import Command, tiny_config

# After one step without clipping, Adam's first moment is a tenth of the raw gradient.
ONE_STEP = ("steps=1", "max_policy_age=0", "trainer.optimizer.max_grad_norm=1e9", "max_res_tokens=24", "eval.path=null")
LAYOUTS = {"packed": (), "cp": ("actors.trainer.procs=2", "trainer.parallelism.cp=2")}
LAYOUTS["ep"] = ("actors.trainer.procs=2", "trainer.parallelism.ep=2")
CASES = [
    pytest.param(name, layout, marks=() if (name, layout) == ("qwen3_5_moe", "cp") else pytest.mark.large)
    for name in families.FAMILIES
    for layout in LAYOUTS
    if layout != "ep" or name in published.WITH_EXPERTS
]


def first_moments(folder, like):
    moments = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    names = {name: f"{checkpoint.OPTIMIZER}{name}.exp_avg" for name in like}
    shards = [Shard(names[name], one, (0,) * one.ndim, tuple(one.shape), one.dtype) for name, one in moments.items()]
    checkpoint.CheckpointReader(folder).fill(shards)
    return moments


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_logprobs_and_raw_gradients_are_the_publishers_and_the_export_is_whole(tmp_path, name, layout):
    folder, plain_folder = published.write(name, tmp_path)
    settings = (*ONE_STEP, *LAYOUTS[layout], "trainer.dtype=float32", "policy.engine=torch")
    with Command(tiny_config(tmp_path, folder), tmp_path / "run", *settings) as run:
        run.finish()
    assert "cannot be packed" not in run.out + run.err
    model, episodes = published.load(plain_folder), []
    for row in run.episodes():
        expected = plain.logprobs(model, row["prompt_ids"], row["token_ids"]).numpy()
        np.testing.assert_allclose(row["logprobs"], expected, atol=1e-4, rtol=0)
        sample = Sample.of(row["prompt_ids"], row["token_ids"], logprobs=row["logprobs"], ref_logprobs=expected)
        episodes.append(Episode((sample,), advantage=row["advantage"]))
    assert any(episode.advantage for episode in episodes)
    gradients = plain.dapo_backward(model, [Group(tiny.group(1, [1]).prompt, tuple(episodes))], beta=0.05)[1]
    moments = first_moments(run.folder / "checkpoints/step_1", gradients)
    plain.assert_same_tensors({key: 10 * moment for key, moment in moments.items()}, gradients)

    exported, report = type(model).from_pretrained(run.folder / "model", output_loading_info=True)
    assert exported.config.architectures == [type(model).__name__]
    assert not report["missing_keys"] and not report["mismatched_keys"]
