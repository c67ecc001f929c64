"""What every engine must do. On a machine with a GPU these run on it, in bfloat16."""

import asyncio
import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch

from forge.errors import InputError
from forge.generation.embedded import engine as torch_engine
from forge.generation.engine import Request
from forge.models.loading import weights_of
from forge.weights.buckets import place
from tests import plain, tiny
from tests.generation.serving import ON_GPU, TOLERANCE, Serving, assert_drawn_from, logprobs_of, versions_of

VLLM = [pytest.mark.vllm, pytest.mark.actors]
ENGINES = ["torch", pytest.param("vllm", marks=VLLM)]
PROMPT = (1, 9, 20, 31, 8)
# Longer than a block of vLLM's prefix cache on any device.
LONG_PROMPT = tuple(7 + index * index % 50 for index in range(300))


@pytest.fixture(scope="module", params=ENGINES)
def serving(request, model_folder):
    with Serving(request.param, model_folder("qwen3"), max_batch_size=16) as serving:
        with pytest.raises(RuntimeError, match="no weights yet"):
            serving.generate(Request(PROMPT, 1, 1))
        yield serving


def test_logprobs_are_those_of_the_tempered_model(serving):
    model = serving.serve()
    requests = [
        Request(PROMPT[:length], 4, 4 * length, seed=length, temperature=temperature)
        for length, temperature in [(1, 0.5), (3, 1.0), (5, 1.5)]
    ]
    for request, episodes in zip(requests, serving.generate(*requests), strict=True):
        assert_drawn_from(model, request, episodes)
        assert {versions_of(episode) for episode in episodes} == {(serving.version,) * request.max_tokens}


def test_tokens_are_drawn_as_often_as_their_logprobs_say(serving):
    model = serving.serve()
    groups = serving.generate(*(Request(PROMPT, 16, 1, seed=16 * n, temperature=0.7) for n in range(64)))
    counts = Counter(episode.token_ids[0] for episodes in groups for episode in episodes)
    expected = 1024 * plain.distributions(model, PROMPT, [0], 0.7)[0].exp()
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected.tolist()) if mean > 3)
    assert chi_square < 2 * (expected > 3).sum()


def test_temperature_zero_takes_the_likeliest_token(serving):
    model, request = serving.serve(), Request(PROMPT, 2, 10, temperature=0)
    (episodes,) = serving.generate(request)
    assert_drawn_from(model, request, episodes)
    best = plain.distributions(model, PROMPT, episodes[0].token_ids).max(-1).values
    torch.testing.assert_close(logprobs_of(episodes[0]), best, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.3}])
def test_truncated_sampling_reports_the_distribution_that_it_drew_from(serving, limit):
    model = serving.serve()
    groups = serving.generate(*(Request(PROMPT, 16, 1, seed=16 * n, **limit) for n in range(16)))
    drawn = {episode.token_ids[0]: logprobs_of(episode)[0] for episodes in groups for episode in episodes}
    full = plain.distributions(model, PROMPT, [0])[0].exp()
    kept = limit.get("top_k") or int((full.sort(descending=True).values.cumsum(0) < limit["top_p"]).sum()) + 1
    assert len(drawn) == kept if not ON_GPU else abs(len(drawn) - kept) <= 1
    assert torch.tensor(list(drawn.values())).exp().sum().item() == pytest.approx(1, abs=1e-3)
    assert full[list(drawn)].min() > 0.8 * full.topk(kept + ON_GPU).values[-1]


def test_each_sample_has_its_own_seed_whatever_shares_the_batch(serving):
    serving.serve()
    request = Request(PROMPT, 4, 6, seed=100)

    def ids(episodes):
        return [episode.token_ids for episode in episodes]

    alone = ids(serving.generate(request)[0])
    assert len(set(alone)) == 4
    assert ids(serving.generate(Request((1, 5), 3, 9), request)[1]) == alone
    assert ids(serving.generate(replace(request, samples=1, seed=102))[0]) == [alone[2]]
    assert not set(ids(serving.generate(replace(request, seed=200))[0])) & set(alone)


def test_every_stop_id_ends_an_episode_and_stays_in_it_and_no_other_does(serving):
    model, stop_ids = serving.serve(), frozenset({tiny.END, 10, 11})
    requests = [Request((1, 7 + n), 8, 24, seed=8 * n, temperature=1.5, stop_ids=stop_ids) for n in range(12)]
    groups = serving.generate(*requests)
    episodes = [episode for group in groups for episode in group]
    for episode in episodes:
        assert not stop_ids & set(episode.token_ids[:-1])
        assert episode.truncated == (episode.token_ids[-1] not in stop_ids)
        assert not episode.truncated or len(episode.token_ids) == 24
    assert {episode.token_ids[-1] for episode in episodes if not episode.truncated} == stop_ids
    assert any(episode.truncated for episode in episodes)
    assert any(tiny.EOS in episode.token_ids[:-1] for episode in episodes)
    # More rows than the batch holds, leaving at different times: none may get another's cache.
    for request, group in zip(requests, groups, strict=True):
        assert_drawn_from(model, request, group)


def test_a_stop_string_ends_an_episode_with_the_token_that_completes_it(serving):
    # One starts within a token, one ends within a token, and one is a special token.
    model, strings, decode = serving.serve(), ("7 w1", "w30", "</s>"), tiny.tokenizer().decode
    free = [Request((1, 7 + n), 8, 12, seed=8 * n, temperature=1.5) for n in range(8)]
    groups = serving.generate(*(replace(request, stop_strings=strings) for request in free))
    episodes = [episode for group in groups for episode in group]
    for episode in episodes:
        assert not any(string in decode(episode.token_ids[:-1]) for string in strings)
        assert episode.truncated != any(string in decode(episode.token_ids) for string in strings)
        assert not episode.truncated or len(episode.token_ids) == 12
    assert all(any(string in decode(episode.token_ids) for episode in episodes) for string in strings)
    assert any(episode.truncated for episode in episodes)
    for request, group in zip(free, groups, strict=True):
        assert_drawn_from(model, request, group)

    # With the last token that is allowed, too.
    greedy = Request(PROMPT, 1, 1, temperature=0)
    ((first,),) = serving.generate(greedy)
    ((again,),) = serving.generate(replace(greedy, stop_strings=(decode(first.token_ids),)))
    assert first.truncated and not again.truncated


def assert_an_update_replaces_everything(serving):
    request = Request(LONG_PROMPT, 2, 5)
    old = serving.serve(seed=1)
    assert_drawn_from(old, request, *serving.generate(request))
    serving.run(serving.send(weights_of(old) | {name: tensor * torch.nan for name, tensor in old.named_parameters()}))
    new = serving.serve(seed=2)
    (episodes,) = serving.generate(request)
    assert_drawn_from(new, request, episodes)
    with pytest.raises(AssertionError):
        assert_drawn_from(old, request, episodes)


def test_an_update_replaces_every_tensor_and_outdates_the_prefix_cache(serving):
    assert_an_update_replaces_everything(serving)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda weights: weights.pop("model.layers.1.self_attn.k_proj.weight"), "lacks tensors: .*k_proj"),
        (lambda weights: weights.update(stranger=torch.ones(3)), "has extra tensors: stranger"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), "model.norm.weight in the shape"),
    ],
)
def test_a_wrong_version_is_refused_whole(serving, fault, message):
    model, request = serving.serve(), Request(PROMPT, 2, 5)
    weights = {name: torch.zeros_like(tensor) for name, tensor in model.named_parameters()}
    fault(weights)
    with pytest.raises(Exception, match=message):
        serving.run(serving.send(weights))
    (episodes,) = serving.generate(request)
    assert_drawn_from(model, request, episodes)
    assert set(versions_of(episodes[0])) == {serving.version}


def test_a_version_that_is_freed_after_its_check_is_not_served_and_the_next_one_is(serving, monkeypatch):
    model, request = serving.serve(), Request(PROMPT, 2, 5)
    with monkeypatch.context() as patch:
        if isinstance(serving.engine, torch_engine.TorchEngine):

            def free_and_copy(*arguments):
                asyncio.run(serving.channel.release())
                return place(*arguments)

            patch.setattr(torch_engine, "place", free_and_copy)
        else:
            core = serving.engine._llm.engine_core

            async def free_and_pause(pause=core.pause_scheduler_async, **options):
                await serving.channel.release()
                await pause(**options)

            patch.setattr(core, "pause_scheduler_async", free_and_pause)
        with pytest.raises(Exception, match="no longer holds version"):
            serving.run(serving.send(weights_of(model)))
    with pytest.raises(RuntimeError, match="no weights yet"):
        serving.generate(request)
    assert_drawn_from(serving.serve(seed=3), request, *serving.generate(request))


def test_each_token_carries_the_version_that_drew_it(serving):
    # Only the head changes, so the cache stays exact and each version's log-probs can be checked.
    first = serving.serve()
    models, request = {serving.version: first}, Request(PROMPT, 3, 500)
    # Publishing waits for the GPU, which no thread may do while this process captures a graph. A trainer has its own.
    serving.generate(request)

    async def swap_while_generating():
        running = serving.engine.generate(request)
        while not running.done():
            model = copy.deepcopy(first)
            model.lm_head.weight.data = first.lm_head.weight.roll(len(models), 0)
            await asyncio.sleep(0.03)
            models[await serving.send(dict(model.named_parameters()))] = model
        return running.result()

    for episode in serving.run(swap_while_generating()):
        versions = torch.tensor(versions_of(episode))
        assert len(versions.unique()) > 1 and (versions.diff() >= 0).all()
        for version in versions.unique().tolist():
            expected = plain.logprobs(models[version], PROMPT, episode.token_ids)[versions == version]
            actual = logprobs_of(episode)[versions == version]
            torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


def test_a_paused_engine_takes_requests_and_weights_and_draws_nothing_until_it_goes_on(serving):
    first = serving.serve()
    before, second = serving.version, copy.deepcopy(first)
    second.lm_head.weight.data = first.lm_head.weight.roll(1, 0)
    requests = Request(PROMPT, 2, 400), Request(PROMPT[:3], 2, 1)

    async def pause_while_generating():
        running = [serving.engine.generate(requests[0])]
        await asyncio.sleep(0.05)
        await serving.engine.set_paused(True)
        running.append(serving.engine.generate(requests[1]))
        await asyncio.sleep(0.3)
        version = await serving.send(dict(second.named_parameters()))
        assert not (await asyncio.wait(running, timeout=0.5))[0]
        await serving.engine.set_paused(False)
        return version, *await asyncio.gather(*running)

    after, interrupted, queued = serving.run(pause_while_generating())
    assert_drawn_from(second, requests[1], queued)
    assert {versions_of(episode) for episode in queued} == {(after,)}
    for episode in interrupted:
        old, new = (plain.logprobs(model, PROMPT, episode.token_ids) for model in (first, second))
        expected = old.where(torch.tensor(versions_of(episode)) == before, new)
        torch.testing.assert_close(logprobs_of(episode), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("engine", "architecture", "ranks"),
    [
        *(("torch", architecture, 1) for architecture in tiny.ARCHITECTURES),
        pytest.param("vllm", "llama", 1, marks=VLLM),
        pytest.param("vllm", "llama", 2, marks=VLLM),
        pytest.param("vllm", "qwen3_moe", 1, marks=VLLM),
    ],
)
def test_updates_reach_every_architecture_and_layout(model_folder, engine, architecture, ranks):
    if ON_GPU and ranks > torch.cuda.device_count():
        pytest.skip("needs a GPU for each rank")
    with Serving(engine, model_folder(architecture), ranks) as serving:
        assert_an_update_replaces_everything(serving)


@pytest.mark.vllm
@pytest.mark.actors
@pytest.mark.parametrize(
    "scheduler", [{}, {"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler", "async_scheduling": False}]
)
def test_samples_that_vllm_preempts_keep_their_logprobs_also_with_a_users_scheduler(model_folder, scheduler):
    # Each sample grows to three blocks of the five that are free.
    tight = {"block_size": 128, "num_gpu_blocks_override": 6, "max_model_len": 384}
    request = Request(PROMPT, 4, 300, temperature=0.7)
    with Serving("vllm", model_folder(), max_batch_size=4, engine_args=tight | scheduler) as serving:
        assert_drawn_from(serving.serve(), request, *serving.generate(request))


@pytest.mark.vllm
def test_a_setting_that_vllm_refuses_is_named(model_folder):
    with pytest.raises(InputError, match="vLLM refuses its settings: gpu_memory_utilization: "):
        Serving("vllm", model_folder(), engine_args={"gpu_memory_utilization": 2.0})


def test_prompts_that_start_alike_or_are_equal_keep_their_own_logprobs(serving):
    model = serving.serve()
    for prompts in ([PROMPT, PROMPT], [PROMPT, PROMPT[:3], (*PROMPT[:4], 7, 7, 7)], [PROMPT, (9, 9)]):
        requests = [Request(prompt, 2, 4) for prompt in prompts]
        for request, episodes in zip(requests, serving.generate(*requests), strict=True):
            assert_drawn_from(model, request, episodes)


def test_a_full_batch_takes_the_earliest_steps_requests_first(serving):
    serving.serve()

    async def order_of_ends():
        await serving.engine.set_paused(True)
        steps, ended = [2, 3, 2, 1], []
        running = [serving.engine.generate(Request(PROMPT, 16, 20, step=step)) for step in steps]
        for step, future in zip(steps, running, strict=True):
            future.add_done_callback(lambda _, step=step: ended.append(step))
        await asyncio.sleep(1)  # They have all reached vLLM's core.
        await serving.engine.set_paused(False)
        await asyncio.gather(*running)
        return ended

    assert serving.run(order_of_ends()) == [1, 2, 2, 3]
