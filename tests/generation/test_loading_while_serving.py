"""Above age 0, prompts reach an engine at any moment of a load."""

import asyncio

import psutil
import pytest

from forge.errors import BrokenReplica
from forge.generation.embedded import engine
from forge.generation.engine import Request
from forge.models.loading import weights_of
from tests.generation.serving import Serving, assert_drawn_from, versions_of


def test_a_request_that_arrives_during_a_load_is_served_by_the_new_weights(model_folder, monkeypatch):
    request, answers, place = Request((1, 9, 20), 2, 5), [], engine.place

    async def running_loop():
        return asyncio.get_running_loop()

    async def ask():
        answers.append(serving.engine.generate(request))

    def ask_and_place(*arguments):
        if not answers:
            asyncio.run_coroutine_threadsafe(ask(), loop).result()
        place(*arguments)

    with Serving("torch", model_folder()) as serving:
        serving.serve()
        loop = serving.run(running_loop())
        monkeypatch.setattr(engine, "place", ask_and_place)
        model = serving.serve(seed=1)
        episodes = serving.run(asyncio.wait_for(answers[0], 60))
    assert_drawn_from(model, request, episodes)
    assert set(versions_of(episodes[0])) == {serving.version}


@pytest.mark.vllm
@pytest.mark.actors
def test_a_core_that_dies_during_a_load_fails_the_load_and_the_requests(model_folder):
    async def die_during_a_load(model):
        (core,) = (
            psutil.Process(own.pid) for own in serving.engine._llm.engine_core.resources.engine_manager.processes
        )
        process_tree = [core, *core.children(recursive=True)]
        core.suspend()
        calls = [asyncio.ensure_future(serving.send(weights_of(model))), serving.engine.generate(Request((1,), 1, 2))]
        await asyncio.sleep(1)
        for process in process_tree:
            process.kill()
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)

    with Serving("vllm", model_folder()) as serving:
        errors = serving.run(die_during_a_load(serving.serve()))
    assert list(map(type, errors)) == [BrokenReplica] * 2
