"""The images that a rollout or an environment brings, on the policy actor."""

import asyncio

import pytest

from forge.data.messages import with_own_images
from forge.data.rows import Row
from forge.data.tokenizer import encode_prompt, load_run_tokenizer
from forge.environments import ToolCall
from forge.environments.handlers import EnvironmentCode
from forge.errors import InputError
from forge.images import images_of
from forge.rl.types import Completion, Episode, Prompt, Slot
from tests import pictures, tiny
from tests.pictures import encoded, noise, said
from tests.rollouts import looking
from tests.rollouts.roles import rollout_of, sampler_of

ROW = Row("w7", None, {}, "row")


class Engine:
    async def generate(self, request):
        return [Completion.of(request.prompt_ids, [20, tiny.END], [0, 0], [0, 0])] * request.samples


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny.spec(pictures.write("smolvlm", tmp_path_factory.mktemp("smolvlm")), vision="frozen")


def sampler_for(spec, config):
    return sampler_of(
        Prompt(Slot(1, 0), ROW, encode_prompt(load_run_tokenizer(spec), ROW, None)), config, spec, Engine()
    )


def corners(sample):
    return [one.image.open().getpixel((0, 0)) for one in sample.images]


def test_a_rollouts_ids_keep_their_images_unless_they_could_be_anothers(spec):
    async def rollout():
        sampler = await sampler_for(spec, tiny.config("rollout=mine.py:run"))
        (first,) = await sampler([said(noise(0), "w7")])
        longer = await sampler.extend(first, [said("w8", noise(1))])
        chat = [said(noise(0), "w7"), said("w20", role="assistant"), said("w8", noise(1))]
        assert [*longer] == pictures.inputs(pictures.processor(spec.folder), chat)["input_ids"][0].tolist()
        (second,) = await sampler([*longer, 9])
        (sample,) = Episode.of([first, second]).samples
        assert corners(sample) == [noise(seed).getpixel((0, 0)) for seed in (0, 1)]

        await sampler([said(noise(2), "w7")])
        assert (await sampler(first.prompt_ids + first.token_ids))[0].sample.images == images_of(first.prompt_ids)
        with pytest.raises(InputError, match="differ only in their images"):
            await sampler([*first.prompt_ids, 9])

    asyncio.run(rollout())


def test_a_tool_returns_an_image():
    code = EnvironmentCode(tiny.config(f"environment.tools=['{looking.__file__}:zoom']").environment)
    result = asyncio.run(code.call_tool(ToolCall("zoom", {})))
    (message,) = with_own_images([{"role": "tool", "content": result.say}])
    assert (message["content"], message["images"][0].open().getpixel((0, 0))) == ("<image>w9", (255, 0, 0))


@pytest.mark.actors
def test_an_environment_shows_images_but_no_file(spec, tmp_path):
    config = tiny.config(f"environment={{fn: '{looking.__file__}:Screen', max_turns: 2}}", "max_res_tokens=200")
    (tmp_path / "a.png").write_bytes(encoded(noise(0)))

    async def groups():
        async with rollout_of(config, spec) as rollout:
            rows = (ROW, Row("w7", None, {"shown": str(tmp_path / "a.png")}, "row"))
            return [await rollout(row, await sampler_for(spec, config)) for row in rows]

    shown, named = asyncio.run(groups())
    assert [corners(sample) for sample in shown[0].samples] == [[(255, 0, 0), (0, 0, 255)]]
    assert all(episode.environment_failed and not episode.samples for episode in named)
