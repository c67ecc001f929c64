"""The rollout of several turns, between which tools or an environment answer.

    prompt | sampled … stop | observation | sampled … stop | observation | sampled … stop

Each turn's prompt is all the ids so far, so the trainer scores exactly what the engine saw.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from forge.config.schema import Config
from forge.data.rows import Row
from forge.data.templating import tool_name
from forge.environments import Reply
from forge.generation.engine import all_of, derive_seed
from forge.observability import metrics, record_metric
from forge.rl.types import Completion, Episode, Sampler
from forge.rollouts.responder import Dialogue

Answer = Callable[[Dialogue, Reply, bool], Awaitable[tuple[Dialogue, list[dict[str, Any]] | None, metrics.Records]]]
"""The environment role's endpoint."""


@dataclass
class _Conversation:
    """An episode while it may go on."""

    index: int
    turns: list[Completion]
    dialogue: Dialogue
    out_of_room: bool = False


class MultiTurn:
    def __init__(self, config: Config, answer: Answer, in_rounds: bool) -> None:
        """`in_rounds`, a group's episodes wait for each other at each turn, so that the engine's batches repeat."""
        self._config, self._answer, self._in_rounds = config, answer, in_rounds

    async def __call__(self, row: Row, sampler: Sampler) -> list[Episode]:
        values = row.columns | {"prompt": row.prompt, "target": row.target}
        tools = tuple(map(tool_name, row.tools or ()))
        firsts = enumerate(await sampler(row.prompt, n=sampler.group_size))
        group = [_Conversation(index, [first], Dialogue(values, tools=tools)) for index, first in firsts]
        await all_of(self._carry_on(own, sampler) for own in ([group] if self._in_rounds else ([one] for one in group)))
        return [self._episode(one, len(sampler.prompt_ids)) for one in group]

    async def _carry_on(self, going_on: list[_Conversation], sampler: Sampler) -> None:
        limit = min(len(sampler.prompt_ids) + self._config.max_res_tokens, sampler.max_tokens)

        async def take_turn(one: _Conversation, prompt: tuple[int, ...]) -> _Conversation:
            seed = derive_seed(sampler.seed, one.index, len(one.turns))
            one.turns += await sampler(prompt, max_tokens=limit - len(prompt), seed=seed)
            return one

        while going_on:
            prompts = await all_of(self._next_prompt(one, sampler, limit) for one in going_on)
            going_on = await all_of(take_turn(*pair) for pair in zip(going_on, prompts, strict=True) if pair[1])

    async def _next_prompt(self, one: _Conversation, sampler: Sampler, limit: int) -> tuple[int, ...]:
        """What the model has read before its next turn, or nothing if it gets none."""
        turn, is_last = one.turns[-1], len(one.turns) == self._config.environment.max_turns
        one.dialogue.messages.append({"role": "assistant", "content": turn.text})
        if turn.truncated:
            return ()
        one.dialogue, messages, records = await self._answer(one.dialogue, turn.reply, is_last)
        metrics.absorb(records)
        if messages is None:
            return ()
        prompt = () if is_last else await sampler.extend(turn, messages)
        if not len(turn.sample) < len(prompt) < limit:
            one.out_of_room = True
            return ()
        one.dialogue.messages += messages
        return prompt

    def _episode(self, one: _Conversation, prompt_tokens: int) -> Episode:
        reward = one.dialogue.reward if self._config.environment.fn else None
        episode = Episode.of(one.turns, reward, one.dialogue.messages)
        record_metric("environment/avg_turns", len(one.turns))
        record_metric("environment/avg_observed_tokens", len(episode.samples[0]) - prompt_tokens - episode.targets)
        return replace(episode, truncated=episode.truncated or one.out_of_room, environment_failed=one.dialogue.failed)
