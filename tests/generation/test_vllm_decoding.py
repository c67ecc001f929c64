"""vLLM's decode steps with Forge's attention backend, and with speculation, against plain transformers."""

import pytest
import torch

from forge.generation.engine import Request
from tests import plain
from tests.generation.serving import TOLERANCE, Serving, assert_drawn_from

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.actors]


def prompt_of(length, start):
    return tuple(7 + (start + index * index) % 50 for index in range(length))


@pytest.mark.parametrize(("architecture", "runner"), [("qwen3", "1"), ("qwen3", "0"), ("mistral", "1")])
def test_ragged_groups_keep_their_logprobs_through_graphs_and_preemption(
    model_folder, monkeypatch, tmp_path, architecture, runner
):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", runner)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sizes = [(300, 8, 100), (130, 3, 250), (64, 11, 40), (5, 1, 300), (300, 2, 20)]
    requests = [Request(prompt_of(prompt, n), samples, tokens, n) for n, (prompt, samples, tokens) in enumerate(sizes)]
    tight = {"num_gpu_blocks_override": 90, "max_model_len": 400}
    with Serving("vllm", model_folder(architecture), max_batch_size=32, engine_args=tight) as serving:
        model = serving.serve()
        for request, episodes in zip(requests, serving.generate(*requests), strict=True):
            assert_drawn_from(model, request, episodes)
    assert list(tmp_path.glob("*/_attend_in_decode.cubin"))


@pytest.mark.parametrize("method", ["ngram", "ngram_gpu"])
def test_speculation_draws_from_the_model_and_gives_its_logprobs(model_folder, monkeypatch, tmp_path, method):
    monkeypatch.setenv("ACCEPTED_DRAFTS", str(accepted := tmp_path / "accepted"))
    drafts = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    arguments = {
        "speculative_config": drafts | {"method": method},
        "scheduler_cls": "tests.generation.counting_scheduler.CountingScheduler",
        "async_scheduling": False,
    }
    compiled = method == "ngram_gpu"  # vLLM 0.26 starts it only so.
    with Serving("vllm", model_folder("qwen3"), compiled=compiled, max_batch_size=32, engine_args=arguments) as serving:
        model, request = serving.serve(), Request(prompt_of(40, 0), 32, 60, temperature=0.3)
        (episodes,) = serving.generate(request)
    assert_drawn_from(model, request, episodes, TOLERANCE / request.temperature)
    assert accepted.stat().st_size > 100

    # A token's surprise, less the entropy where it was drawn, has the mean 0. Drafts that pass too easily move it.
    excess, variance = 0.0, 0.0
    for episode in episodes:
        logs = plain.distributions(model, request.prompt_ids, episode.token_ids, request.temperature)
        entropy = -(logs.exp() * logs).sum(-1)
        excess += (-logs[torch.arange(len(logs)), list(episode.token_ids)] - entropy).sum()
        variance += ((logs.exp() * logs**2).sum(-1) - entropy**2).sum()
    assert abs(excess) < 4 * variance**0.5
