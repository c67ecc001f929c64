"""Shards a batch over the ranks, and packs samples into micro-batches as a tree, with no padding. It needs no torch.

    samples    p0 p1 a0 a1 a2     p0 p1 b0 b1     p0 p1 b0 c1 c2     q0 d0
    tokens     p0 p1 a0 a1 | b0 | c1 | q0
    positions   0  1  2  3 |  2 |  3 |  0

A prefix that samples share is computed once. Each sample adds at most one span, which attends to that prefix and to
itself. A sample's last token predicts nothing, so it is no input.
"""

import heapq
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from forge.config.schema import TrainerConfig
from forge.images import PlacedImage, identities
from forge.observability import record_metric
from forge.observability.metrics import Records
from forge.rl.objective import Objective, Unit
from forge.rl.types import Batch, Episode, Group, RankBatch, Sample, Slot, Totals

_NO_PREFIX = np.zeros(0, int)


@dataclass(frozen=True, eq=False)
class Span:
    """A run of input tokens that attends to the inputs at `prefix`, and causally to itself."""

    tokens: range
    prefix: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """The places of its whole sequence."""
        return np.concatenate([self.prefix, np.arange(self.tokens.start, self.tokens.stop)])


class Member(NamedTuple):
    place: tuple[int, int]
    """The index of its group, and its own among that group's samples."""
    episode: Episode
    sample: Sample


class MicroBatch:
    """Inputs, and for each target the input that predicts it."""

    def __init__(self) -> None:
        self.input_ids: list[int] = []
        self.positions: list[int] = []
        self.spans: list[Span] = []
        self.predictors: list[int] = []
        self.target_ids: list[int] = []
        self.routing: list[np.ndarray] = []
        """The sampler's experts, in the order of `input_ids`."""
        self.images: list[PlacedImage] = []
        """With their places among `input_ids`. Each lies within one span."""
        self.members: list[Member] = []
        """In the order of `target_ids`."""
        self.units = 0

    def __len__(self) -> int:
        return len(self.input_ids)

    def add(self, prompt_ids: Sequence[int], responses: Sequence[Sequence[int]]) -> "MicroBatch":
        """Add responses to one prompt, all of whose tokens are targets."""
        return self.add_samples([Sample.of(prompt_ids, response) for response in responses])

    def add_samples(self, samples: Sequence[Sample], share: bool = True) -> "MicroBatch":
        """In sorted order, a sample has the most in common with the one before it."""
        inputs, places = [_inputs(sample) for sample in samples], dict[int, np.ndarray]()
        previous, path = None, _NO_PREFIX
        for index in sorted(range(len(samples)), key=lambda index: inputs[index].tobytes()):
            shared = _common_prefix(previous, inputs[index]) if share and previous is not None else 0
            own = samples[index]
            shared = before_image(shared, own.images)
            path = places[index] = self.append(own.token_ids[shared:-1].tolist(), path[:shared], own.images).places
            previous = inputs[index]
            if routing := samples[index].routing:
                self.routing.append(np.concatenate(routing)[shared:])
        for index, sample in enumerate(samples):
            self.predictors += places[index][sample.loss_mask[1:]].tolist()
            self.target_ids += sample.target_ids.tolist()
        return self

    def append(
        self, token_ids: Sequence[int], prefix: np.ndarray = _NO_PREFIX, images: Sequence[PlacedImage] = ()
    ) -> Span:
        """Add inputs that follow those at `prefix`. The `images` are those of their whole sequence."""
        own = range(len(prefix), len(prefix) + len(token_ids))
        self.images += [one.moved(len(self) - own.start) for one in images if one.start in own]
        span = Span(range(len(self), len(self) + len(token_ids)), prefix)
        if token_ids:
            self.input_ids += token_ids
            self.positions += own
            self.spans.append(span)
        return span

    def attended_pairs(self) -> int:
        """How many query-key products causal attention needs."""
        return sum(len(s.tokens) * (2 * len(s.prefix) + len(s.tokens) + 1) // 2 for s in self.spans)


def before_image(shared: int, images: Sequence[PlacedImage]) -> int:
    """The length of a shared prefix, less any image that it would cut."""
    return next((one.start for one in images if one.start < shared < one.stop), shared)


def filler() -> MicroBatch:
    """A micro-batch of one token, and no member."""
    return MicroBatch().add([0], [[0]])


def _inputs(sample: Sample) -> np.ndarray:
    """A row for each input: its identity and, with router replay, its experts. Sharing needs both alike."""
    ids = identities(sample.token_ids, sample.images)[:-1, None]
    return np.hstack([ids, np.concatenate(sample.routing).reshape(len(ids), -1)]) if sample.routing else ids


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    differs = (first[: len(second)] != second[: len(first)]).any(1)
    return int(differs.argmax()) if differs.any() else len(differs)


@dataclass
class _Part:
    """Units of one group that stay together."""

    members: list[Member]
    units: int
    tokens: int


def shard_batch(
    batch: Batch,
    objective: Objective,
    config: TrainerConfig,
    ranks: int,
    updates: int = 1,
    done: Set[Slot] = frozenset(),
    parts_before: int = 0,
) -> list[list[RankBatch]]:
    """For each rank, its part of each update, less the groups that are `done` in the parts that went ahead."""
    by_update, computed = [], []
    for start, stop in pairwise(np.linspace(0, len(batch.groups), updates + 1).round().astype(int)):
        groups = batch.groups[start:stop]
        computed += (kept := _with_gradient(groups, objective))
        shards = _divide([group for group in kept if group.prompt.slot not in done], config, ranks, objective.unit)
        totals = _totals(groups, objective)
        by_update.append([RankBatch(batch.step, own, totals, parts_before) for own in shards])
    record_metric("rl_trainer/skipped_token_fraction", 1 - _targets(computed) / (_targets(batch.groups) or 1))
    if ahead := [group for group in computed if group.prompt.slot in done]:
        record_metric("rl_trainer/ahead_token_fraction", _targets(ahead) / _targets(computed))
    return [list(own) for own in zip(*by_update, strict=True)]


def shard_part(part: Batch, objective: Objective, config: TrainerConfig, ranks: int, before: int) -> list[RankBatch]:
    """Each rank's share of some groups that go ahead of their batch, after so many parts `before` them."""
    shards = _divide(_with_gradient(part.groups, objective), config, ranks, objective.unit)
    totals = _totals(part.groups, objective)
    return [RankBatch(part.step, own, totals, before) for own in shards]


def _totals(groups: Sequence[Group], objective: Objective) -> Totals:
    episodes = [episode for group in groups for episode in group.episodes]
    return Totals(len(groups), len(episodes), sum(one.targets for one in episodes if not objective.is_masked(one)))


def _targets(groups: Sequence[Group]) -> int:
    return sum(sample.targets for group in groups for sample in group.samples)


def _with_gradient(groups: Sequence[Group], objective: Objective) -> list[Group]:
    """The groups, with only the episodes that can move the gradient. A group that is the unit stays whole.

    If none can, one is computed all the same. That gives the step its metrics, and every parameter a gradient
    of 0, without which AdamW would leave out its momentum, its decay and its count of steps.
    The prompts' metrics stay here.
    """
    sampled = ((group.prompt, tuple(one for one in group.episodes if one.samples)) for group in groups)
    if not (groups := [Group(replace(prompt, metrics=Records()), own) for prompt, own in sampled if own]):
        return []
    kept = [Group(group.prompt, tuple(filter(objective.has_gradient, group.episodes))) for group in groups]
    if objective.unit == "group":
        return [group for group, own in zip(groups, kept, strict=True) if own.episodes] or [groups[0]]
    longest = max(groups[0].episodes, key=lambda episode: episode.targets)
    return [group for group in kept if group.episodes] or [replace(groups[0], episodes=(longest,))]


def _divide(groups: Sequence[Group], config: TrainerConfig, ranks: int, unit: Unit) -> list[tuple[Group, ...]]:
    """Each rank's groups, with about as many tokens as the others'. Ranks that split their tokens get the same.

    A group that is larger than a micro-batch may be cut between episodes.
    """

    def cut(part: _Part) -> Group:
        episodes = (member.episode for member in part.members if member.sample is member.episode.samples[0])
        return Group(groups[part.members[0].place[0]].prompt, tuple(episodes))

    if ranks == (cp := config.parallelism.cp):
        return [tuple(groups)] * cp
    budget = config.resolved().max_tokens_per_microbatch * cp
    shards = _spread(groups, budget, ranks // cp, unit if unit == "group" else "episode")
    return [tuple(map(cut, own)) for own in shards for _ in range(cp)]


def pack(
    groups: Sequence[Group], budget: int, ranks: int = 1, rank: int = 0, unit: Unit = "sample"
) -> list[MicroBatch]:
    """One rank's micro-batches, of at most `budget` input tokens unless one `unit` has more.

    A budget of 0 gives every unit a micro-batch of its own, in which nothing is shared.
    """
    bins: list[_Part] = []
    for part in _spread(groups, budget, ranks, unit)[rank]:
        if room := next((held for held in bins if held.tokens + part.tokens <= budget), None):
            room.members += part.members
            room.units, room.tokens = room.units + part.units, room.tokens + part.tokens
        else:
            bins.append(part)
    microbatches = [MicroBatch().add_samples([one.sample for one in held.members], bool(budget)) for held in bins]
    for microbatch, held in zip(microbatches, bins, strict=True):
        microbatch.members, microbatch.units = held.members, held.units
    return microbatches


def _spread(groups: Sequence[Group], budget: int, ranks: int, unit: Unit) -> list[list[_Part]]:
    """The longest first, each to the rank with the fewest tokens."""
    parts = [part for index, group in enumerate(groups) for part in _split(index, group, budget, unit) if part.members]
    by_rank: list[list[_Part]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(parts, key=lambda part: -part.tokens):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + part.tokens, rank))
        by_rank[rank].append(part)
    return by_rank


def _split(index: int, group: Group, budget: int, unit: Unit) -> Iterator[_Part]:
    """A group over the budget is split between its units, and each part repeats what they share."""
    whole = [Member((index, 0), episode, sample) for episode in group.episodes for sample in episode.samples]
    whole = [member._replace(place=(index, number)) for number, member in enumerate(whole)]
    sizes = {"sample": [1] * len(whole), "episode": [len(one.samples) for one in group.episodes], "group": [len(whole)]}
    part = _Part([], 0, 0)
    for start, stop in pairwise([0, *accumulate(sizes[unit])]):
        members = whole[start:stop]
        tokens = _cost(members, part.members[-1:])
        if part.members and part.tokens + tokens > budget:
            yield part
            part, tokens = _Part([], 0, 0), _cost(members, [])
        part = _Part(part.members + members, part.units + 1, part.tokens + tokens)
    yield part


def _cost(members: list[Member], before: list[Member]) -> int:
    """At least the inputs that `members` add. Shared targets count too, as each sample has its own keys and logits."""
    samples = [member.sample for member in (*before, *members)]
    added = (
        max(len(sample) - 1 - _common_prefix(_inputs(previous), _inputs(sample)), sample.targets - 1)
        for previous, sample in pairwise(samples)
    )
    return sum(added) + (0 if before else len(samples[0]) - 1)
