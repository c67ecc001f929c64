"""The roles that a rollout calls, in the test's own process."""

import inspect
from functools import partial
from types import SimpleNamespace

from forge.actors.policy import PolicyActor
from forge.rollouts.sampler import PolicySampler
from forge.weights.channel import ChannelSpec


class Local:
    """Calls an actor's endpoints as a service does."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        endpoint = getattr(type(self._actor), name)
        return SimpleNamespace(route=partial(inspect.unwrap(endpoint._method), self._actor))


async def sampler_of(prompt, config, spec, engine):
    """A prompt's sampler, on the policy actor with an engine that has started."""
    actor = PolicyActor(config, spec, SimpleNamespace(start=lambda *_: engine), ChannelSpec("shared_memory"))
    await actor.setup()
    return PolicySampler(prompt, config, spec.max_tokens, policy := Local(actor), policy.generate.route)
