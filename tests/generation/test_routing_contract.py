"""What every engine must do for router replay."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from forge.errors import RunError
from forge.generation.engine import Request
from forge.generation.vllm.routing import with_routing
from forge.rl.types import Completion
from tests import tiny
from tests.generation.serving import ON_GPU, Serving
from tests.generation.test_engine_contract import LONG_PROMPT, PROMPT, VLLM

# Layers 1 and 3 have experts, and 0 and 2 are dense.
INTERLEAVED = {"num_hidden_layers": 4, "decoder_sparse_step": 2}


def plain_experts(model, ids):
    """[tokens, layers with experts, top_k], from one sequence alone."""
    seen = []
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, args: seen.append(args[1])) for module in modules]
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).numpy()


def assert_routed_as(model, request, episodes):
    same = []
    for episode in episodes:
        assert episode.sample.routing[0] is episodes[0].sample.routing[0]
        assert len(episode.sample.routing[0]) == len(request.prompt_ids)
        actual = np.concatenate(episode.sample.routing)
        expected = plain_experts(model, [*request.prompt_ids, *episode.token_ids[:-1]])
        assert actual.shape == expected.shape
        same.append((np.sort(actual) == np.sort(expected)).all(-1))
    # In bfloat16, rounding decides close choices.
    assert np.concatenate(same).mean() >= (0.85 if ON_GPU else 1), "other experts"


@pytest.mark.parametrize(
    ("engine", "architecture", "settings"),
    [
        *(("torch", architecture, {}) for architecture in tiny.MOE[1:]),
        ("torch", "qwen3_moe", INTERLEAVED),
        pytest.param("vllm", "qwen3_moe", INTERLEAVED, marks=VLLM),
    ],
)
def test_episodes_carry_the_experts_that_their_tokens_went_to(
    model_folder, monkeypatch, engine, architecture, settings
):
    if engine == "vllm" and not ON_GPU:
        # vLLM reports experts only with Triton, here its interpreter. Its workers accept that when CUDA is
        # hidden, but this process has decided at import.
        monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    stop_ids = frozenset(range(10, 20))
    # More rows than the batch holds, leaving at different times, and episodes that are never an input.
    requests = [Request(PROMPT[:n], 4, 2 * n - 1, seed=4 * n, stop_ids=stop_ids, with_routing=True) for n in (1, 3, 5)]
    long = Request(LONG_PROMPT, 2, 3, with_routing=True)
    with Serving(engine, model_folder(architecture, **settings), router_replay=True, max_batch_size=8) as serving:
        old = serving.serve(seed=1)
        *groups, unasked = serving.generate(*requests, Request(PROMPT, 2, 3))
        assert all(episode.sample.routing == () for episode in unasked)
        assert len({len(episode.token_ids) for episode in groups[-1]}) > 1
        for request, episodes in zip(requests, groups, strict=True):
            assert_routed_as(old, request, episodes)
        # The second finds its prompt in vLLM's prefix cache, which must not outlast an update.
        for request in (long, replace(long, temperature=0)):
            assert_routed_as(old, request, *serving.generate(request))
        new = serving.serve(seed=2)
        (episodes,) = serving.generate(long)
    assert_routed_as(new, long, episodes)
    with pytest.raises(AssertionError, match="other experts"):
        assert_routed_as(old, long, episodes)


def test_an_engine_that_does_not_record_refuses_to_be_asked(model_folder):
    with Serving("torch", model_folder("mixtral")) as serving:
        serving.serve()
        with pytest.raises(RuntimeError, match="not started for router replay"):
            serving.generate(Request(PROMPT, 1, 1, with_routing=True))


@pytest.mark.parametrize(
    ("reported", "message"),
    [
        (None, "experts of 0 of 6 tokens"),
        (np.ones((4, 2, 2), np.uint8), "experts of 4 of 6 tokens"),
        (np.zeros((6, 2, 2), np.uint8), "does not report them"),
    ],
)
def test_experts_that_vllm_left_out_are_never_replayed(reported, message):
    with pytest.raises(RunError, match=message):
        with_routing([Completion(tiny.group(3, [4]).samples[0], False)], [reported], prompt_tokens=3, layers=[1])
