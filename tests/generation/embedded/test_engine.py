from itertools import product

import pytest
import torch

from forge.generation.embedded.decoders import rounded_up
from forge.generation.engine import Request, derive_seed, stop_token_ids
from forge.observability import metrics
from tests import plain, tiny
from tests.generation.serving import ON_GPU, Serving, assert_drawn_from, logprobs_of

watches_each_step = pytest.mark.skipif(ON_GPU, reason="a CUDA graph calls no hook")


def watch_inputs(serving):
    shapes = []
    embedding = serving.engine.lm.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@watches_each_step
def test_a_group_and_what_prompts_start_with_are_prefilled_once_and_finished_rows_leave(model_folder):
    with Serving("torch", model_folder()) as serving:
        serving.serve()
        shapes = watch_inputs(serving)
        serving.generate(Request((1,) * 7, 4, 2), Request((1,) * 5, 3, 4))
    # Four tokens for both, and each prompt's last is always its own.
    assert shapes == [(1, 4 + 3 + 1), (7, 1), (3, 1), (3, 1)]


@watches_each_step
def test_a_waiting_group_joins_as_soon_as_there_is_room(model_folder):
    with Serving("torch", model_folder(), max_batch_size=4) as serving:
        serving.serve()
        shapes = watch_inputs(serving)
        serving.generate(Request((1,) * 2, 2, 2), Request((4,) * 3, 2, 4), Request((1,) * 9, 2, 2))
    assert shapes == [(1, 5), (4, 1), (1, 9), (4, 1), (2, 1)]


def test_the_cache_holds_a_prompt_once_and_only_the_tokens_that_were_drawn(model_folder):
    request = Request((1, *range(7, 46)), 8, 900, stop_ids=frozenset(range(10, 26)))
    with Serving("torch", model_folder()) as serving:
        serving.serve()
        (episodes,) = serving.generate(request)
        cache = serving.engine._decoder.cache
    assert cache.capacity <= 2 * (40 + sum(len(episode.token_ids) for episode in episodes)) < 8 * 40


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe"])
def test_a_full_cache_makes_samples_wait_and_changes_none(model_folder, architecture):
    routed = architecture == "qwen3_moe"
    requests = [Request((1, 9, 20 + n), 3, 150, seed=10 * n, with_routing=routed) for n in range(3)]
    results = []
    for limit in (None, 400):
        with Serving("torch", model_folder(architecture), 1, routed, dtype="float32", cache_tokens=limit) as serving:
            model = serving.serve()
            results.append(serving.generate(*requests))
            capacity = serving.engine._decoder.cache.capacity
    assert capacity == 400 and metrics.drain().results()["policy/generate/count_preemptions"] > 0
    for request, free, limited in zip(requests, *results, strict=True):
        assert_drawn_from(model, request, limited, tolerance=1e-4)
        assert [(e.token_ids, [part.tolist() for part in e.sample.routing]) for e in free] == [
            (e.token_ids, [part.tolist() for part in e.sample.routing]) for e in limited
        ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "dtype", "compiled"),
    [
        *product(["qwen3", "mistral", "gemma2"], ["float32", "bfloat16"], [False]),
        *product(["qwen3_moe"], ["bfloat16"], [False, True]),
        ("qwen3", "float32", True),
    ],
)
def test_graphs_serve_rows_that_come_and_go_a_cache_that_grows_and_new_weights(
    model_folder, architecture, dtype, compiled
):
    requests = [Request((1, 9, 20)[: 1 + n % 3], 1 + n, 10 + 9 * n, seed=100 * n) for n in range(6)]
    requests.append(Request(tuple(range(7, 57)) * 2, 2, 120))
    with Serving("torch", model_folder(architecture), dtype=dtype, compiled=compiled, max_batch_size=11) as serving:
        shapes = watch_inputs(serving)
        for seed in (0, 1):
            model = serving.serve(seed)
            shapes.clear()
            for request, episodes in zip(requests, serving.generate(*requests), strict=True):
                for episode in episodes:
                    expected = plain.logprobs(model, request.prompt_ids, episode.token_ids, 1)
                    errors = (logprobs_of(episode) - expected).abs()
                    assert errors.max() < 1e-4 if dtype == "float32" else errors.mean() < 0.05
    assert hasattr(serving.engine.lm.model.model.layers[0].forward, "_torchdynamo_orig_callable") == compiled
    assert len(shapes) < 20  # Of more than 120 steps, Python ran only the prefills and the new sizes.


@pytest.mark.gpu
def test_a_model_that_waits_for_the_device_is_decoded_without_graphs_and_says_so(model_folder):
    request = Request((1, 8, 9), 3, 10)
    with Serving("torch", model_folder()) as serving:
        model = serving.serve()
        serving.engine.lm.model.model.norm.register_forward_hook(lambda *given: given[2] + 0 * given[2].sum().item())
        assert_drawn_from(model, request, *serving.generate(request))
    assert "without CUDA graphs" in str(metrics.drain())


def test_a_few_sizes_of_graph_serve_every_count():
    sizes = [rounded_up(count) for count in range(1, 257)]
    assert all(count <= size < 1.5 * count for count, size in enumerate(sizes, 1)) and len(set(sizes)) == 16


@pytest.mark.parametrize("architecture", [*tiny.UNPACKABLE, "deepseek_v4", "mamba"])
def test_a_model_with_its_own_cache_stops_each_sample_apart(model_folder, architecture):
    request = Request((1, 8, 9), 8, 20, temperature=1.5, stop_ids=frozenset(range(10, 16)))
    # In bfloat16 a near tie can send a token to another expert.
    with Serving("torch", model_folder(architecture), dtype="float32") as serving:
        model = serving.serve()
        (episodes,) = serving.generate(request)
    assert_drawn_from(model, request, episodes, tolerance=1e-4)
    assert len({len(episode.token_ids) for episode in episodes}) > 2
    assert all(not request.stop_ids & set(episode.token_ids[:-1]) for episode in episodes)


def test_every_tensor_equals_the_published_one_and_ties_hold(model_folder):
    with Serving("torch", model_folder("llama")) as serving:
        served = serving.engine.lm.model
        for parameter in served.parameters():
            parameter.fill_(torch.nan)
        expected = serving.serve().state_dict()
    assert all(torch.equal(tensor.float().cpu(), expected[name]) for name, tensor in served.state_dict().items())
    assert served.lm_head.weight is served.model.embed_tokens.weight


def test_broken_weights_fail_the_requests_and_the_engine_goes_on(model_folder):
    request = Request((1, 8), 2, 3)
    with Serving("torch", model_folder()) as serving:
        weights = serving.serve().named_parameters()
        serving.run(serving.send({name: tensor * torch.nan for name, tensor in weights}))
        with pytest.raises(FloatingPointError, match="version 1"):
            serving.generate(request)
        assert_drawn_from(serving.serve(), request, *serving.generate(request))


def test_stop_ids_come_from_the_model_its_generation_config_and_the_tokenizer(model_folder):
    assert stop_token_ids(model_folder(), tokenizer_eos=9) == {tiny.EOS, tiny.END, 9}


def test_no_two_samples_of_a_run_share_a_seed():
    seeds = [derive_seed(0, step, index) + sample for step in range(50) for index in range(16) for sample in range(16)]
    assert len(set(seeds)) == len(seeds)
