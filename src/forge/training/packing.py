"""Packs episodes into micro-batches without padding, with each prompt computed once.

    tokens    p0 p1 p2 | a0 a1 | b0 b1 b2 | q0 q1 | c0       p, q: prompts; a, b, c: episodes
    positions  0  1  2 |  3  4 |  3  4  5 |  0  1 |  2

An episode attends to its prompt and to itself. Its last token predicts nothing, so it is no input.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from forge.rl.routing import Routing
from forge.rl.types import Episode, Group


@dataclass(frozen=True)
class Span:
    """A run of input tokens that attends to `prefix`, and causally to itself."""

    tokens: range
    prefix: range = range(0)


class MicroBatch:
    """Inputs, and for each sampled token the input that predicts it."""

    def __init__(self) -> None:
        self.input_ids: list[int] = []
        self.positions: list[int] = []
        self.spans: list[Span] = []
        self.predictors: list[int] = []
        self.target_ids: list[int] = []
        self.episodes: list[tuple[int, int]] = []
        """Group and episode, by index, in the order of `target_ids`."""
        self.routing: list[Routing | None] = []
        """The sampler's for each prompt and episode, in the order of `input_ids`."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def add(self, prompt_ids: Sequence[int], responses: Sequence[Sequence[int] | Episode]) -> "MicroBatch":
        """Every token of a plain response is a target, and of an episode the sampled ones."""
        prompt = self.append(prompt_ids, range(0))
        for response in responses:
            episode = response if isinstance(response, Episode) else Episode(tuple(response), (), ())
            predictors = [prompt[-1], *self.append(episode.sequence()[:-1], prompt)]
            self.predictors += compress(predictors, episode.loss_mask())
            self.target_ids += episode.token_ids
        return self

    def attended_pairs(self) -> int:
        """How many query-key products causal attention needs."""
        return sum(len(s.tokens) * (2 * len(s.prefix) + len(s.tokens) + 1) // 2 for s in self.spans)

    def append(self, token_ids: Sequence[int], prefix: range) -> range:
        """Add inputs that follow those at `prefix`, and return their own places."""
        tokens = range(len(self), len(self) + len(token_ids))
        if tokens:
            self.input_ids += token_ids
            self.positions += range(len(prefix), len(prefix) + len(tokens))
            self.spans.append(Span(tokens, prefix))
        return tokens


@dataclass(frozen=True)
class _Part:
    """Episodes of one group that stay together."""

    group: int
    episodes: tuple[int, ...]
    tokens: int


def divide(groups: Sequence[Group], budget: int, ranks: int) -> list[tuple[Group, ...]]:
    """Each rank's groups, with about as many tokens as the others'. One over `budget` may be cut between ranks."""
    return [tuple(_cut(groups[part.group], part) for part in own) for own in _spread(groups, budget, ranks)]


def pack(groups: Sequence[Group], budget: int, ranks: int = 1) -> list[list[MicroBatch]]:
    """Micro-batches for each rank, of at most `budget` input tokens unless one sequence is longer.

    A budget of 0 gives every episode a pass of its own.
    """
    by_rank = []
    for own in _spread(groups, budget, ranks):
        bins: list[list[_Part]] = []
        for part in own:
            room = next((held for held in bins if sum(p.tokens for p in held) + part.tokens <= budget), None)
            if room is None:
                bins.append([part])
            else:
                room.append(part)
        by_rank.append([_build(held, groups) for held in bins])
    return [padded(own, max(map(len, by_rank))) for own in by_rank]


def padded(microbatches: list[MicroBatch], count: int) -> list[MicroBatch]:
    """Every rank needs as many, since each joins the others' collectives."""
    return microbatches + [filler() for _ in range(count - len(microbatches))]


def filler() -> MicroBatch:
    """A micro-batch of one token, and no episode."""
    return MicroBatch().add([0], [[0]])


def _spread(groups: Sequence[Group], budget: int, ranks: int) -> list[list[_Part]]:
    """The longest first, each to the rank with the fewest tokens."""
    parts = [part for index, group in enumerate(groups) for part in _split(index, group, budget)]
    by_rank: list[list[_Part]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(parts, key=lambda part: -part.tokens):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + part.tokens, rank))
        by_rank[rank].append(part)
    return by_rank


def _cut(group: Group, part: _Part) -> Group:
    return replace(group, episodes=tuple(group.episodes[number] for number in part.episodes))


def episodes_of(microbatch: MicroBatch, groups: Sequence[Group]) -> list[Episode]:
    return [groups[group].episodes[episode] for group, episode in microbatch.episodes]


def _split(index: int, group: Group, budget: int) -> Iterator[_Part]:
    """A group over the budget is split, and each part repeats the prompt."""
    prompt = len(group.prompt.token_ids)
    chosen: list[int] = []
    tokens = prompt
    for number, episode in enumerate(group.episodes):
        inputs = len(episode.sequence()) - 1
        if chosen and tokens + inputs > budget:
            yield _Part(index, tuple(chosen), tokens)
            chosen, tokens = [], prompt
        chosen.append(number)
        tokens += inputs
    yield _Part(index, tuple(chosen), tokens)


def _build(parts: Sequence[_Part], groups: Sequence[Group]) -> MicroBatch:
    microbatch = MicroBatch()
    for part in parts:
        group = groups[part.group]
        episodes = [group.episodes[number] for number in part.episodes]
        microbatch.add(group.prompt.token_ids, episodes)
        microbatch.routing += [episodes[0].prompt_routing, *(episode.routing for episode in episodes)]
        microbatch.episodes += [(part.group, number) for number in part.episodes]
    return microbatch
