"""The `Sampler` that a rollout is given, and the rollout of a single turn."""

import copy
import operator
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forge.config.schema import Config
from forge.data.messages import with_own_images
from forge.data.rows import Row
from forge.errors import InputError
from forge.generation.engine import derive_seed
from forge.images import identities, images_of, with_images
from forge.observability import Reduce, Tracer, record_metric
from forge.rl.types import Completion, Episode, ModelInput, Prompt, Sampler


@dataclass(frozen=True)
class SamplerCall:
    """One call of a sampler. The policy adds the config's other sampling settings."""

    prompt: tuple[int, ...] | Row
    samples: int
    max_tokens: int
    seed: int
    temperature: float
    """0 is greedy."""
    stop: tuple[str, ...] = ()
    step: int = 0


class PolicySampler:
    def __init__(
        self,
        prompt: Prompt,
        config: Config,
        max_tokens: int,
        policy: Any,
        generate: Callable[[SamplerCall], Awaitable[list[Completion]]],
    ) -> None:
        """`policy` is the service, which `generate` calls now or together with other rollouts' calls."""
        retry = [prompt.attempt] if prompt.attempt else []
        self.prompt_ids, self.max_tokens = prompt.token_ids, max_tokens
        self.group_size, self._temperature = config.group_size, config.policy.sampling_params.temperature
        self.seed = derive_seed(config.seed, prompt.slot.step, prompt.slot.index, *retry)
        if prompt.held_out:  # Its seed has no step in it, so the same weights give the same answers.
            held_out = config.eval.of(prompt.eval_set)
            temperature = self._temperature if held_out.temperature is None else held_out.temperature
            self.group_size, self._temperature = held_out.samples, temperature if held_out.samples > 1 else 0
            self.seed = derive_seed(config.seed, prompt.eval_set, prompt.slot.index)
        self.prompt, self._config, self._policy, self._generate = prompt, config, policy, generate
        self._calls = 0
        self._asked = copy.deepcopy(prompt.row.prompt)  # A rollout may add to the row's messages in place.
        self._illustrated: dict[bytes, tuple[int, ...]] = {}
        """The prompts with images that the rollout has been given."""
        self._note(prompt.token_ids)

    async def __call__(self, prompt: ModelInput, *, n: int = 1, **overrides: Any) -> list[Completion]:
        if unknown := overrides.keys() - {"max_tokens", "stop", "seed"}:
            raise InputError(
                f"a sampler takes max_tokens, stop and seed, and not {min(unknown)}. The trainer follows "
                "policy.sampling_params, so another distribution would make the gradient wrong"
            )
        max_tokens, stop = overrides.get("max_tokens", self._config.max_res_tokens), overrides.get("stop") or ()
        if n < 1 or max_tokens < 1 or not (given := self._input(prompt)):
            raise InputError(f"a sampler needs a prompt, and n={n} and max_tokens={max_tokens} above 0")
        if not all(stops := (stop,) if isinstance(stop, str) else tuple(stop)):
            raise InputError(f"a sampler needs stop strings that are not empty, and got stop={stop}")
        seed = overrides.get("seed", derive_seed(self.seed, self._calls) if self._calls else self.seed)
        self._calls += 1
        call = SamplerCall(given, n, max_tokens, seed, self._temperature, stops, self.prompt.slot.step)
        with Tracer("policy_perf/generate"):
            completions = await self._generate(call)
        if completions[0].sample.images:
            self._note(completions[0].prompt_ids)
        return completions

    def _note(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        images = images_of(ids)
        for count, last in enumerate(images, start=1):
            start = with_images(ids[: last.stop], images[:count])
            self._illustrated[identities(start, images[:count]).tobytes()] = start
        return ids

    def _with_images(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """Ids that a rollout has put together in a list, with the images of the prompt that they continue."""
        known = [one for one in self._illustrated.values() if len(one) < len(ids) and ids[: len(one)] == one]
        images = max(map(images_of, known), key=len, default=())
        if any(images_of(one) != images[: len(images_of(one))] for one in known):
            raise InputError(
                "the rollout's ids continue several prompts that differ only in their images; add tuples to the "
                "prompt's own ids, as in completion.prompt_ids + completion.token_ids"
            )
        return with_images(ids, images)

    def _input(self, prompt: Any) -> tuple[int, ...] | Row:
        if prompt is self.prompt_ids or (isinstance(prompt, str | list) and prompt == self._asked):
            return self.prompt_ids
        if images_of(prompt):
            return prompt
        if isinstance(prompt, Sequence) and prompt and (isinstance(prompt, str) or isinstance(prompt[0], dict)):
            return replace(
                self.prompt.row, prompt=prompt if isinstance(prompt, str) else with_own_images([*prompt]), columns={}
            )
        try:
            ids = tuple(map(operator.index, prompt))
        except TypeError:
            raise InputError(
                f"a sampler takes token ids, text or a list of chat messages, and not {prompt!r:.200}"
            ) from None
        return self._with_images(ids) if self._config.rollout else ids

    async def extend(self, completion: Completion, messages: list[dict[str, Any]]) -> tuple[int, ...]:
        if not messages:
            raise InputError("a sampler needs at least one message to extend a completion with")
        row = self.prompt.row
        said = await self._policy.between_turns.route(
            completion.token_ids, with_own_images(messages), row.tools, row.chat_template_kwargs
        )
        return self._note(completion.prompt_ids + completion.token_ids + said)

    async def encode(self, text: str) -> tuple[int, ...]:
        return await self._policy.encode.route(text)


async def single_turn(row: Row, sampler: Sampler) -> list[Episode]:
    return [Episode.of([completion]) for completion in await sampler(row.prompt, n=sampler.group_size)]


def record_episodes(episodes: Sequence[Episode]) -> None:
    count, tokens = len(episodes), sum(episode.targets for episode in episodes)
    record_metric("policy/generate/count_requests", 1, Reduce.SUM)
    record_metric("policy/generate/avg_tokens_generated", tokens / count, count=count)
    record_metric("policy/generate/sum_tokens_generated", tokens, Reduce.SUM)
    record_metric("policy/generate/truncated_fraction", sum(one.truncated for one in episodes) / count, count=count)
