"""The roles that a rollout calls, in the test's own process."""

from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

from forge.actors.environment import EnvironmentActor
from forge.actors.policy import PolicyActor
from forge.data.rows import Row
from forge.data.tokenizer import describe_tools, encode_prompt
from forge.rl import Completion, Prompt, Slot
from forge.rollouts.sampler import PolicySampler
from forge.run.episodes import RemoteEpisodes
from forge.run.trial import Local
from forge.weights.channel import ChannelSpec
from tests import tiny
from tests.data.formats import byte_tokenizer


async def sampler_of(prompt, config, spec, engine):
    """A prompt's sampler, on the policy actor with an engine that has started."""
    actor = PolicyActor(config, spec, SimpleNamespace(start=lambda *_: engine), ChannelSpec("shared_memory"))
    await actor.setup()
    return PolicySampler(prompt, config, spec.max_tokens, policy := Local(actor), policy.generate.route)


@asynccontextmanager
async def rollout_of(config, spec, lockstep=None):
    """The rollout of a config with tools, an environment or an agent."""
    environment = EnvironmentActor(config, spec, 2)
    await environment.setup()
    try:
        yield RemoteEpisodes(config, Local(environment), lockstep)
    finally:
        await environment.teardown()


class Script:
    """An engine that says the given turns, or what a function makes of each prompt's text."""

    def __init__(self, tokenizer, turns):
        self._tokenizer, self.requests = tokenizer, []
        self._say = turns if callable(turns) else lambda _, rest=iter(turns): next(rest)  # noqa: B008

    async def generate(self, request):
        self.requests.append(request)
        return [self._completion(request) for _ in range(request.samples)]

    def _completion(self, request):
        whole = self._tokenizer.encode(self._say(self._tokenizer.decode(request.prompt_ids)))
        ids = whole[: request.max_tokens]
        return Completion.of(request.prompt_ids, ids, [0.0] * len(ids), [0] * len(ids), ids != whole)


@asynccontextmanager
async def scripted(folder, template, turns, config, max_tokens=4000, lockstep=None):
    """A function that makes a row's group with a `Script`, which is its attribute `engine`."""
    (tokenizer := byte_tokenizer(template)).save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    spec, engine = tiny.spec(str(folder), max_tokens=max_tokens), Script(tokenizer, turns)
    variables = config.chat_template_kwargs
    tools = describe_tools(tokenizer, config.environment, variables)

    async def group(row=Row("Guess.", "18", {}, "")):  # noqa: B008
        prompt = Prompt(Slot(1, 0), row, encode_prompt(tokenizer, row, None, tools, variables))
        sampler = await sampler_of(prompt, config, spec, engine)
        if lockstep:
            lockstep._policy, sampler._generate = sampler._policy, partial(lockstep.join, prompt.slot)
            lockstep._policy.serving, lockstep.active = [0], {prompt.slot}
        return await rollout(row, sampler)

    group.engine, group.tokenizer = engine, tokenizer
    async with rollout_of(config, spec, lockstep) as rollout:
        yield group
